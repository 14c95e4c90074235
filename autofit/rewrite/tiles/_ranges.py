"""Bounds on a region's values, over a convex set of (query, key) positions.

A bound is an affine function of the position, held as its values at the set's corners. So `q - k` is exact,
and a comparison holds all over the set if it holds at each corner. What is not affine is flattened first.

As in every attention kernel, zero times anything is zero: an infinity or a NaN at a masked key goes unseen.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from autofit.graph import BARRIER, Node, Var, kinds
from autofit.rewrite.split._known import known_value

# `exp` is zero from here down, in every type.
VANISHING = -1e3
# Integers up to these are exact in float32, and in the float64 that holds a bound.
_EXACT, _EXACT_IN_BOUNDS = 2**24, 2**53
MOVES = kinds.VIEWS | {"broadcast_in_dim", BARRIER}


class Range(NamedTuple):
    """The least and the most at each corner. A single entry holds for all corners."""

    low: np.ndarray
    high: np.ndarray

    @classmethod
    def between(cls, low: float, high: float) -> "Range":
        return cls(np.float64(low)[None], np.float64(high)[None])

    @property
    def ends(self) -> tuple[float, float]:
        return float(self.low.min()), float(self.high.max())

    @property
    def is_zero(self) -> bool:
        return self.ends == (0, 0)

    @property
    def is_integral(self) -> bool:
        return all((np.round(bound) == bound).all() for bound in self)


ANY, ZERO, EITHER = Range.between(-np.inf, np.inf), Range.between(0, 0), Range.between(0, 1)


def of_input(v: Var) -> Range:
    value = None if v.shape else known_value(v)
    if value is None or not _is_real(v):
        return EITHER if v.dtype == bool else ANY
    return _checked(Range.between(float(value), float(value)), v)


def of_result(node: Node, operands: Sequence[Range]) -> Range:
    """What is known of `node`'s results, where it works entry by entry or sums."""
    out = node.outputs[0]
    if len(node.outputs) > 1 or not all(_is_real(v) for v in (*node.inputs, out)):
        return ANY
    with np.errstate(all="ignore"):
        if node.op in MOVES:
            return operands[0]
        if node.op == "convert_element_type":
            return _converted(operands[0], out)
        if node.op in ("dot_general", "reduce_sum"):
            return ZERO if any(x.is_zero for x in operands) else ANY
        if node.op in ("and", "or", "not") and out.dtype != bool:
            return ANY
        return _checked(_RULES[node.op](*operands), out) if node.op in _RULES else of_input(out)


def _is_real(v: Var) -> bool:
    return v.is_float or v.dtype == bool or jnp.issubdtype(v.dtype, jnp.integer)


def _checked(x: Range, out: Var) -> Range:
    """`x` as the type of `out` holds it: integers may wrap around, and floats round."""
    low, high = x.ends
    if np.isnan(low) or np.isnan(high):
        return EITHER if out.dtype == bool else ANY
    if out.dtype == bool:
        return x
    if not out.is_float:
        limits = jnp.iinfo(out.dtype)
        least, most = max(limits.min, -_EXACT_IN_BOUNDS), min(limits.max, _EXACT_IN_BOUNDS)
        return x if least <= low and high <= most else ANY
    if x.is_integral and out.dtype.itemsize >= 4 and -_EXACT <= low <= high <= _EXACT and x.low.size > 1:
        return x
    if out.dtype.itemsize < 2:
        return ZERO if x.is_zero else ANY
    return Range.between(*(float(np.float64(end).astype(out.dtype)) for end in (low, high)))


def _converted(x: Range, out: Var) -> Range:
    if out.dtype == bool:
        return _not(_equal(x, ZERO))
    return _checked(x if out.is_float or x.is_integral else ANY, out)


def _truth(always: bool, never: bool) -> Range:
    return Range.between(1, 1) if always else ZERO if never else EITHER


def _less(a: Range, b: Range) -> Range:
    return _truth(bool((a.high < b.low).all()), bool((a.low >= b.high).all()))


def _equal(a: Range, b: Range) -> Range:
    apart = (a.high < b.low).all() or (b.high < a.low).all()
    return _truth(bool((a.low >= b.high).all() and (b.low >= a.high).all()), bool(apart))


def _not(x: Range) -> Range:
    return Range(1 - x.high, 1 - x.low)


def _negative(x: Range) -> Range:
    return Range(-x.high, -x.low)


def _add(a: Range, b: Range) -> Range:
    return Range(a.low + b.low, a.high + b.high)


def _multiply(a: Range, b: Range) -> Range:
    if a.is_zero or b.is_zero:
        return ZERO
    corners = np.outer(a.ends, b.ends)
    return Range.between(corners.min(), corners.max())


def _divide(a: Range, b: Range) -> Range:
    low, high = b.ends
    if a.is_zero or low <= 0 <= high:
        return ZERO if a.is_zero else ANY
    low, high = _multiply(a, Range.between(1 / high, 1 / low)).ends
    return Range.between(np.floor(low) - (low > 0), np.ceil(high) + (high < 0))  # Integers round.


def _absolute(x: Range) -> Range:
    low, high = x.ends
    return x if low >= 0 else _negative(x) if high <= 0 else Range.between(0, max(-low, high))


def _monotonic(fn: Callable[..., float]) -> Callable[..., Range]:
    return lambda *operands: Range.between(*(fn(*ends) for ends in zip(*(x.ends for x in operands))))


def _select(which: Range, *cases: Range) -> Range:
    low, high = which.ends
    if low == high and 0 <= low < len(cases):
        return cases[int(low)]
    return Range.between(min(x.ends[0] for x in cases), max(x.ends[1] for x in cases))


_RULES: Mapping[str, Callable[..., Range]] = {
    "add": _add,
    "add_any": _add,
    "sub": lambda a, b: _add(a, _negative(b)),
    "neg": _negative,
    "abs": _absolute,
    "mul": _multiply,
    "div": _divide,
    "max": _monotonic(max),
    "min": _monotonic(min),
    "or": _monotonic(max),
    "and": _monotonic(min),
    "not": _not,
    "lt": _less,
    "gt": lambda a, b: _less(b, a),
    "ge": lambda a, b: _not(_less(a, b)),
    "le": lambda a, b: _not(_less(b, a)),
    "eq": _equal,
    "ne": lambda a, b: _not(_equal(a, b)),
    "select_n": _select,
    "tanh": lambda x: ZERO if x.is_zero else Range.between(-1, 1),
    "exp": lambda x: ZERO if x.ends[1] <= VANISHING else Range.between(0, np.inf),
}
