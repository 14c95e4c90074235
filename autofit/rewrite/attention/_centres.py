"""Taking a common offset out of the values and the keys, which changes nothing but rounding.

A kernel's backward pass starts from `sum(cotangent * output)`, with the output rounded. So a row of the
scores' gradient sums to an error that grows with the values' offset, and the query gets that error times the
keys' offset. Plain attention has no such term. A row's weights sum to one, so the values' offset can be added
after the kernel, and the keys' only shifts the log-sum-exp.
"""

import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import lax

from autofit.rewrite.attention._formula import Mask, paired
from autofit.rewrite.attention._kernel import Call

# With so few bits in a centre, most subtractions are exact, and at most a 32nd of the offset is left.
_MANTISSA = 4
# The subtraction may move the scores by this share of an epsilon, about as far as rounding moves a weight.
_MOST_MOVED = 1 / 3
# A smaller mean than this share of a channel's typical entry does less harm than subtracting it.
_LEAST_OFFSET = 1 / 4


def of_values(call: Call) -> Any:
    """For each head, as much of the values' mean as makes none of them longer.

    No row of the output then gets longer either, whatever the mask. An outlier or a NaN leaves little or none
    of the mean, unless it is padding.
    """
    wide, is_real = call.value.astype(jnp.float32), _is_real(call)
    mean = wide.mean(1, keepdims=True, where=is_real)
    least = (wide * mean).sum(3, keepdims=True).min(1, keepdims=True, initial=math.inf, where=is_real)
    share = jnp.minimum(2 * least / jnp.square(mean).sum(3, keepdims=True), 1)
    return _coarse(jnp.where(share > 0, share * mean, 0), call.value.dtype)


def with_keys_centred(call: Call, statistics: Any) -> tuple[Call, Any]:
    """For a backward pass. A head is left alone if its weights would no longer be the forward pass's."""
    if call.formula.cap is not None:  # It would see the shift.
        return call, statistics
    wide, kind, scale = call.key.astype(jnp.float32), jnp.finfo(call.key.dtype), call.formula.scale
    average = functools.partial(jnp.mean, axis=1, keepdims=True, where=_is_real(call))
    mean = average(wide)
    offset = _coarse(jnp.where(abs(mean) > _LEAST_OFFSET * average(abs(wide)), mean, 0), kind.dtype)
    lost = average(jnp.square(wide - offset - lax.reduce_precision(wide - offset, kind.nexp, kind.nmant)))
    squares = jnp.square(call.query.astype(jnp.float32)).mean(1)
    squares = squares.reshape(*lost.shape[:3], -1, lost.shape[3]).max(3)
    moved = scale * jnp.sqrt((lost * squares).sum(3, keepdims=True))
    offset = jnp.where(moved < _MOST_MOVED * float(kind.eps), offset, 0)
    return call._replace(key=call.key - offset), statistics - scale * paired(call.query, offset)[..., 0]


def _is_real(call: Call) -> Any:
    """False for the keys that are padding, in their own layout."""
    padding = Mask(0, flags=tuple(i for i in call.mask.flags if call.extras[i].shape[1:3] == (1, 1)))
    return call.seen(padding).transpose(0, 3, 1, 2)


def _coarse(x: Any, dtype: Any) -> Any:
    return lax.reduce_precision(x, jnp.finfo(dtype).nexp, _MANTISSA).astype(dtype)


def copied_bytes(call: Call, backward: bool) -> int:
    arrays = (call.value, call.key) if backward and call.formula.cap is None else (call.value,)
    return sum(2 * math.prod(x.shape) for x in arrays)


def moved_bytes(call: Call, backward: bool) -> int:
    """A copy is a read and a write. Finding a centre takes two reads, and for keys two of the queries too."""
    query, key, value = (2 * math.prod(x.shape) for x in call[1:4])
    read = (query + key if call.formula.cap is None else 0) if backward else value
    return 2 * (copied_bytes(call, backward) + read)
