"""Results that are only an argument handed back, such as frozen weights.

An executable gives each result a buffer of its own, so it would hold those twice. They are left out of it,
and the caller gets the argument's array, as from a Python function.

One is still copied if the step returns it twice, or beside its new value, as in `return new, old`. So is one
array that is given twice, one that becomes part of a donated state, and one whose result has another sharding
or layout. `step.trace`, `jax.export` and `serialize_executable` make every result, since their programs must
stand alone. Those copies come on top of the budget, unless the argument is donated.
"""

import re
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from jax.experimental.layout import Format

from autofit.graph import Graph, Var, is_on_host, successors

T = TypeVar("T")


class Leaf(NamedTuple):
    """An array's path in its argument or in the result, and its sharding or `Format` if it has one."""

    path: str
    place: Any


def unchanged_results(
    graph: Graph, donated: Sequence[bool], arguments: Sequence[Leaf], results: Sequence[Leaf]
) -> dict[int, int]:
    """For the position of each such output, in order, the position of its input.

    A result stays in the executable if:

    - its argument is donated, or a donated buffer is left over for it, so that it costs nothing;
    - it is part of the new value of a donated argument, so that the next call would delete it;
    - it is to lie elsewhere than its argument, or is a scalar;
    - it is a snapshot: the step also returns a new value for the argument, or returns it a second time.
      The caller may then donate one of the two, and keep the other.
    """
    inputs = {v: i for i, v in enumerate(graph.inputs) if v.shape and not donated[i]}
    found = {}
    for j, v in enumerate(graph.outputs):
        if v in inputs and _stays(arguments[inputs[v]].place, results[j].place, len(v.shape)):
            found[j] = inputs.pop(v)
    if not found:
        return found
    updated = successors(graph.replace(outputs=computed(graph.outputs, found)))
    spare = {_type(v) for i, v in enumerate(graph.inputs) if donated[i] and i not in updated}
    own = {j for j, i in found.items() if i in updated or _type(graph.inputs[i]) in spare}
    own |= _donated_next(graph, donated, arguments, results)
    return {j: i for j, i in found.items() if j not in own}


def _donated_next(
    graph: Graph, donated: Sequence[bool], arguments: Sequence[Leaf], results: Sequence[Leaf]
) -> set[int]:
    """The outputs that a loop would pass to a donated argument, such as a batch that is kept in the state.

    An output at `[0].mu['w']` is taken for the input of its type with the longest such ending, as `.mu['w']`.
    Equal ones are paired in order. If that input is donated, then so is all that lies under `[0]`.
    """
    waiting = defaultdict[object, deque[int]](deque)
    for i, (v, leaf) in enumerate(zip(graph.inputs, arguments, strict=True)):
        waiting[_type(v), _keys(leaf.path)].append(i)
    paths, roots = [_keys(leaf.path) for leaf in results], set()
    for v, keys in zip(graph.outputs, paths, strict=True):
        for depth in range(len(keys) + 1):
            if alike := waiting.get((_type(v), keys[depth:])):
                if donated[alike.popleft()]:
                    roots.add(keys[:depth])
                break
    return {j for j, keys in enumerate(paths) if any(keys[: len(root)] == root for root in roots)}


def _keys(path: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[.\[][^.\[]*", path))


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
