"""The rows in which a kernel and the step would differ.

A kernel leaves hidden keys out, where the step gives them a fill. That is the same in a row whose
log-sum-exp lies far above the fill. The others are found at run time, and get the step's own result:

- A row that sees no key, as under left padding, has the fill everywhere. It gets the mean of all values.
- Under an added mask, a weak fill or a bias, such a row has no closed form. A loop computes it plainly, a few
  queries at a time, and makes no trip on usual inputs.

The statistics that are kept mark both kinds with a huge number, so the kernel's backward pass gives them no
weight.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from autofit.rewrite.attention import _centres as centres
from autofit.rewrite.attention._formula import VANISHING_FILL, WEAKEST_FILL
from autofit.rewrite.attention._kernel import Arrays, Call, Kernel

_EMPTY, _REDONE = 2.0**100, 2.0**101
# Within this, a log-sum-exp in float32 still gives the weights to 16 bits, and the weakest fill vanishes.
_ORDINARY = -WEAKEST_FILL / 2 - 100
# The queries that one trip takes, and how many float32 copies of their scores it holds.
_QUERIES, _COPIES = 32, 3


def forward(kernel: Kernel, call: Call) -> Arrays:
    """The output less the values' centre, the statistics, and that centre as `[batch, heads, width]`."""
    offset, group = centres.of_values(call), call.shape[1] // call.key.shape[2]
    output, statistics = kernel.forward(call._replace(value=call.value - offset))
    offset = jnp.repeat(offset, group, 2)
    output = output.astype(call.query.dtype)
    if _may_be_empty(call):
        statistics = jnp.where(_may_see(call), statistics, -jnp.inf)
        if _is_closed_form(call):
            statistics = jnp.where(statistics < VANISHING_FILL, _EMPTY, statistics)
            mean = jnp.repeat(call.value.mean(1, jnp.float32, keepdims=True), group, 2)
            empty = (0 if call.formula.zeroes_hidden else mean) - offset
            output = jnp.where(_by_query(statistics == _EMPTY), empty.astype(output.dtype), output)
    if not _needs_loop(kernel, call):
        return output, statistics, offset[:, 0]

    def redo(output: Any, start: Any, chosen: Any, operands: Arrays) -> Any:
        plain = call.formula.plain(*operands, start=start) - offset
        return _updated(output, start, 1, lambda old: jnp.where(chosen, plain, old))

    is_right = (statistics == _EMPTY) | ((abs(statistics) < _ORDINARY) & _fills_vanish(call))
    return _loop(call, ~is_right, redo, output), jnp.where(is_right, statistics, _REDONE), offset[:, 0]


def backward(kernel: Kernel, call: Call, output: Any, statistics: Any, offset: Any, cotangent: Any) -> Arrays:
    offset = offset[:, None, :: call.shape[1] // call.key.shape[2]]
    centred, shifted = centres.with_keys_centred(call._replace(value=call.value - offset), statistics)
    usual, has_loop = (output, shifted, cotangent), _needs_loop(kernel, call)
    if has_loop or _may_be_empty(call):
        is_mended = _by_query(statistics >= _EMPTY)
        usual = jnp.where(is_mended, 0, output), shifted, jnp.where(is_mended, 0, cotangent)
    gradients = list(kernel.backward(centred, *usual)[: 3 + call.gives_bias])
    if _may_be_empty(call) and _is_closed_form(call) and not call.formula.zeroes_hidden:
        batch, keys, key_heads, width = call.value.shape
        sums = jnp.where(_by_query(statistics == _EMPTY), cotangent, 0).sum(1, jnp.float32)
        gradients[2] += sums.reshape(batch, 1, key_heads, -1, width).sum(3) / keys

    def redo(totals: Arrays, start: Any, chosen: Any, operands: Arrays) -> Arrays:
        varied, fixed = [x.astype(jnp.float32) for x in operands[: len(totals)]], operands[len(totals) :]
        if call.gives_bias:
            varied[3] = jnp.broadcast_to(varied[3], (*call.shape[:2], chosen.shape[1], call.shape[3]))
        _, pull_back = jax.vjp(lambda *xs: call.formula.plain(*xs, *fixed, start=start), *varied)
        parts = pull_back(jnp.where(chosen, _part(cotangent, start, 1), 0).astype(jnp.float32))
        return [
            total + part if axis is None else _updated(total, start, axis, part.__add__)
            for total, part, axis in zip(totals, parts, (1, None, None, 2))
        ]

    if has_loop:
        gradients[1:3] = (x.astype(jnp.float32) for x in gradients[1:3])
        gradients = _loop(call, statistics == _REDONE, redo, gradients)
    return [x.astype(like.dtype) for x, like in zip(gradients, (*call[1:4], *call.extras))]


def workspace(kernel: Kernel, call: Call, backward: bool) -> int:
    """An estimate of what a pass takes in all, besides its operands and results."""
    batch, heads, queries, keys = call.shape
    size = kernel.workspace(call, backward) + sum(x.size * x.dtype.itemsize for x in kernel.dense(call))
    size += centres.copied_bytes(call, backward)
    has_loop = _needs_loop(kernel, call)
    if backward and (has_loop or _may_be_empty(call)):  # Copies of the output and its cotangent.
        size += 2 * 2 * batch * heads * queries * call.value.shape[3]
    sums = 4 * (math.prod(call.key.shape) + math.prod(call.value.shape)) if backward else 0
    return max(size, sums + _COPIES * 4 * batch * heads * _QUERIES * keys) if has_loop else size


def moved_bytes(kernel: Kernel, call: Call, backward: bool) -> int:
    """What a pass reads and writes outside its kernel. Mending copies the output and any cotangent."""
    output = 2 * math.prod(call.shape[:3]) * call.value.shape[3]
    copies = 1 + backward if _may_be_empty(call) or _needs_loop(kernel, call) else 0
    return 2 * copies * output + centres.moved_bytes(call, backward)


def _may_be_empty(call: Call) -> bool:
    mask, (*_, queries, keys) = call.formula.mask, call.shape
    return bool(mask.flags or mask.ids) or mask.ahead < 0 or mask.behind < max(queries - keys, -mask.ahead)


def _may_see(call: Call) -> Any:
    """False for the rows that are hidden whole, and for those whose window lies beyond the keys."""
    mask, positions = call.formula.mask, jnp.arange(call.shape[2])
    found = (positions >= -mask.ahead) & (positions < call.shape[3] + mask.behind)
    for i in sorted(set(mask.flags) - set(call.mask.flags)):
        found &= call.extras[i][..., 0]
    return found


def _is_closed_form(call: Call) -> bool:
    formula, fills = call.formula, {mask.fill for mask in call.formula.masks}
    if formula.has_bias or any(mask.is_added or mask.fill > VANISHING_FILL for mask in formula.masks):
        return False
    return formula.zeroes_hidden or (len(fills) == 1 and math.isfinite(*fills))


def _needs_loop(kernel: Kernel, call: Call) -> bool:
    is_weak = any(mask.fill > VANISHING_FILL for mask in call.formula.masks)
    has_odd_rows = _may_be_empty(call) and not _is_closed_form(call)
    return call.formula.has_bias or is_weak or has_odd_rows or kernel.fails_rows(call)


def _fills_vanish(call: Call) -> Any:
    """A large score could outweigh an added fill. The Cauchy-Schwarz inequality bounds the scores."""
    fills = [mask.fill for mask in call.formula.masks if mask.is_added]
    if not fills:
        return True
    query, key = (jnp.linalg.norm(x.astype(jnp.float32), axis=3) for x in (call.query, call.key))
    most = call.formula.scale * query.mT * key.max((1, 2), keepdims=True)
    most += call.extras[0].max(3) if call.formula.has_bias else 0
    return most + max(fills) < WEAKEST_FILL + _ORDINARY


def _loop(call: Call, rows: Any, redo: Callable[..., Any], totals: Any) -> Any:
    """Calls `redo` on each block of queries that holds any of `rows`."""

    def trip(state: tuple[Any, Any]) -> tuple[Any, Any]:
        pending, totals = state
        start = jnp.minimum(pending.any((0, 1)).argmax(), max(call.shape[2] - _QUERIES, 0))
        extras = (_part(x, start, 2) if x.shape[2] > 1 else x for x in call.extras)
        operands = _part(call.query, start, 1), call.key, call.value, *extras
        totals = redo(totals, start, _by_query(_part(pending, start, 2)), operands)
        return _updated(pending, start, 2, jnp.zeros_like), totals

    return lax.while_loop(lambda state: state[0].any(), trip, (rows, totals))[1]


def _by_query(rows: Any) -> Any:
    """From the layout of the statistics to that of the output."""
    return rows.mT[..., None]


def _part(x: Any, start: Any, axis: int) -> Any:
    return lax.dynamic_slice_in_dim(x, start, min(_QUERIES, x.shape[axis]), axis)


def _updated(x: Any, start: Any, axis: int, update: Callable[[Any], Any]) -> Any:
    return lax.dynamic_update_slice_in_dim(x, update(_part(x, start, axis)).astype(x.dtype), start, axis)
