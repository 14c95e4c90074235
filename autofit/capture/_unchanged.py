"""Results that are only an argument handed back, such as frozen weights.

An executable gives each result a buffer of its own, so it would hold those twice. They are left out of it,
and the caller gets the argument's array, as from a Python function.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from jax.experimental.layout import Format

from autofit.graph import Graph, Var, is_on_host, successors

T = TypeVar("T")


def unchanged_results(
    graph: Graph, donated: Sequence[bool], in_places: Sequence[Any], out_places: Sequence[Any]
) -> dict[int, int]:
    """For the position of each such output, in order, the position of its input.

    A place is a sharding, a `Format`, or None. A result stays in the executable if:

    - its argument is donated, or a donated buffer is left over for it, so that it costs nothing;
    - it is to lie elsewhere than its argument, or is a scalar;
    - it is a snapshot: the step also returns a new value for the argument, or returns it a second time.
      The caller may then donate one of the two, and keep the other.
    """
    inputs = {v: i for i, v in enumerate(graph.inputs) if v.shape and not donated[i]}
    found = {}
    for j, v in enumerate(graph.outputs):
        if v in inputs and _stays(in_places[inputs[v]], out_places[j], len(v.shape)):
            found[j] = inputs.pop(v)
    if not found:
        return found
    updated = successors(graph.replace(outputs=computed(graph.outputs, found)))
    spare = {_type(v) for i, v in enumerate(graph.inputs) if donated[i] and i not in updated}
    return {j: i for j, i in found.items() if i not in updated and _type(graph.inputs[i]) not in spare}


def computed(results: Sequence[T], unchanged: Mapping[int, int]) -> list[T]:
    """Those of a step's results that its executable gives."""
    return [x for j, x in enumerate(results) if j not in unchanged]


def _stays(given: Any, asked: Any, rank: int) -> bool:
    """Unless it is told otherwise, `jax.jit` returns an array on the device and in the default layout."""
    if isinstance(given, Format) or isinstance(asked, Format):
        return False
    if asked is None:
        return not is_on_host(given)
    return given is not None and given.is_equivalent_to(asked, rank)


def _type(v: Var) -> object:
    return v.shape, v.dtype
