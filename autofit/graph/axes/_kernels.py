"""Whether the steps of a Pallas kernel along one grid axis know nothing of each other.

A step could tell where it is by `program_id`, in the kernel or in an index map. It could hear from an earlier
one through scratch memory, a shared operand, or the device: its random state, semaphores and DMAs.
`num_programs` is harmless, as the kernel holds it as a number that slicing leaves alone.
"""

import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
from jax.extend import core

from autofit import _compat as compat
from autofit.graph.axes._follow import REGROUPING
from autofit.graph.axes._table import RULES

# With the primitives that have a rule, these touch nothing but their operands. Any other may.
_SELF_CONTAINED = frozenset(
    """get swap addupdate masked_load masked_swap run_scoped cond scan while jit closed_call custom_jvp_call
    custom_vjp_call remat2 name stop_gradient pvary optimization_barrier program_id num_programs multiple_of
    broadcast_to reciprocal roll bitcast debug_barrier debug_barrier_p""".split()  # noqa: SIM905
)
# Enough to decide `pl.when((j == 0) & (k == 0))`.
_FOLDS: dict[str, Callable[..., int]] = {
    "eq": operator.eq,
    "and": operator.and_,
    "convert_element_type": lambda x: x,
}


def steps_are_independent(kernel: compat.Kernel, axis: int, shared: Collection[Any]) -> bool:
    """`shared` are the kernel's refs to operands that are the same all along `axis`."""
    index_maps = (window.index_map for window in kernel.windows if window)
    for jaxpr in (inner for outer in (kernel.jaxpr, *index_maps) for inner in _jaxprs(outer)):
        for eqn in jaxpr.eqns:
            op = eqn.primitive.name
            if op not in RULES and op not in REGROUPING and op not in _SELF_CONTAINED:
                return False
            if op == "program_id" and kernel.program_ids[eqn.params["axis"]] == axis and _is_read(eqn, jaxpr):
                return False
    if not kernel.written.isdisjoint(shared):
        return False
    # Later axes run faster. So all of them are at 0 each time that `axis` moves on.
    restarted = {i for i, other in enumerate(kernel.program_ids) if other > axis}
    return axis in kernel.parallel or all(_resets(kernel.jaxpr, ref, restarted, {}) for ref in kernel.scratch)


def _jaxprs(jaxpr: Any) -> Iterator[Any]:
    yield jaxpr
    for eqn in jaxpr.eqns:
        for inner in core.jaxprs_in_params(eqn.params):
            yield from _jaxprs(inner)


def _is_read(eqn: Any, jaxpr: Any) -> bool:
    atoms = [*jaxpr.outvars, *(atom for reader in jaxpr.eqns for atom in reader.invars)]
    return any(atom is v for v in eqn.outvars for atom in atoms)


def _resets(jaxpr: Any, ref: Any, restarted: Collection[int], given: Mapping[Any, int]) -> bool:
    """Whether `ref` is first used to overwrite all of it, when the `restarted` program ids are 0.

    `given` are inputs that are known to be 0 or 1.
    """
    known = dict(given)

    def value(atom: Any) -> int | None:
        if isinstance(atom, core.Literal):
            return int(atom.val) if _is_number(atom) and atom.val in (0, 1) else None
        return known.get(atom)

    for eqn in jaxpr.eqns:
        op, values = eqn.primitive.name, list(map(value, eqn.invars))
        uses = [i for i, atom in enumerate(eqn.invars) if atom is ref]
        if op == "program_id" and eqn.params["axis"] in restarted:
            known[eqn.outvars[0]] = 0
        elif op in _FOLDS and None not in values:
            known[eqn.outvars[0]] = int(_FOLDS[op](*values))
        elif op == "cond" and len(uses) == 1 and values[0] is not None:
            branch, _ = compat.open_jaxpr(eqn.params["branches"][values[0]])
            inside = {v: x for v, x in zip(branch.invars, values[1:]) if x is not None}
            return _resets(branch, branch.invars[uses[0] - 1], restarted, inside)
        elif uses:
            return op == "swap" and _covers(*eqn.invars) and not _is_read(eqn, jaxpr)
    return False


def _covers(ref: Any, value: Any, *indices: Any) -> bool:
    as_large = (value.aval.size, value.aval.dtype) == (ref.aval.size, ref.aval.dtype)
    return as_large and all(map(_is_number, indices))


def _is_number(atom: Any) -> bool:
    return isinstance(atom, core.Literal) and np.ndim(atom.val) == 0
