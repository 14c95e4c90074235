"""Layers that read their neighbours, for slabs. Each maps one example, (*space, channels), to another."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def conv(x, w, taps=3, stride=1, padding="SAME", dilation=1, spread=1, groups=1):
    """`w` is any array of numbers, from which the kernel is filled."""
    rank, channels = x.ndim - 1, x.shape[-1]
    shape = (*[taps] * rank, channels // groups, channels)
    kernel = jnp.resize(w, shape) / math.sqrt(math.prod(shape[:-1]))
    letters = "DHW"[:rank]
    return lax.conv_general_dilated(
        x[None],
        kernel.astype(x.dtype),
        [stride] * rank,
        padding if isinstance(padding, str) else [padding] * rank,
        [spread] * rank,
        [dilation] * rank,
        (f"N{letters}C", f"{letters}IO", f"N{letters}C"),
        groups,
    )[0]


def _pool(x, start, op, size, stride, padding):
    rank = x.ndim - 1
    return lax.reduce_window(x, start, op, (*[size] * rank, 1), (*[stride] * rank, 1), padding)


def _padded(x, mode, edges=(1, 1), **settings):
    return jnp.pad(x, [edges] * (x.ndim - 1) + [(0, 0)], mode, **settings)


def _resized(x, method):
    return jax.image.resize(x, (*(2 * n + 1 for n in x.shape[:-1]), x.shape[-1]), method)


def _pairs(x):
    return x[: len(x) // 2 * 2].reshape(-1, 2, *x.shape[1:])


def _group_norm(x, w):
    """With the channels first, so that a reshape merges the rows with some of them."""
    first = jnp.moveaxis(x, -1, 0)
    return jnp.moveaxis(jax.nn.standardize(first.reshape(2, -1)).reshape(first.shape), 0, -1)


def _skip(x, w):
    coarse = conv(jnp.tanh(conv(x, w, stride=2)), w[::-1], 2, padding=(1, 1), spread=2)
    fine = coarse[tuple(map(slice, x.shape))]
    return conv(jnp.concatenate([x, fine], -1), w)[..., 1::2]


def _laplacian(x, w):
    padded = _padded(x, "constant", constant_values=0.5)
    inner = (slice(1, -1),) * (x.ndim - 2)
    return x + (padded[(slice(2, None), *inner)] + padded[(slice(None, -2), *inner)] - 2 * x) / 4


def _dropout(x, w):
    return jnp.where(jax.random.bernoulli(jax.random.key(3), 0.8, x.shape), x, 0)


def _undefined(x, w):
    """The root is NaN for the rows before the first, and for those after the last."""
    row = lax.broadcasted_iota(np.int32, x.shape, 0)
    return conv(x * jnp.sqrt((row + 0.5) * (len(x) - row - 0.5)) / len(x), w)


LAYERS = {
    "same": conv,
    "valid": lambda x, w: conv(x, w, padding="VALID"),
    "even kernel": lambda x, w: conv(x, w, 4),
    "causal": lambda x, w: conv(x, w, 2, padding=(3, 0), dilation=3),
    "cropping": lambda x, w: conv(x, w, padding=(-1, 2)),
    "strided": lambda x, w: conv(x, w, stride=2),
    "sparse stride": lambda x, w: conv(x, w, 2, stride=3),
    "dilated": lambda x, w: conv(x, w, dilation=2),
    "transposed": lambda x, w: conv(x, w, 3, padding=(2, 1), spread=2),
    "resampled": lambda x, w: conv(x, w, 3, stride=2, padding=(1, 2), spread=3),
    "depthwise": lambda x, w: conv(x, w, groups=x.shape[-1]),
    "max pool": lambda x, w: _pool(x, -np.inf, lax.max, 2, 2, "VALID"),
    "padded max pool": lambda x, w: _pool(x - 2, -np.inf, lax.max, 2, 2, "SAME"),
    "overlapping max pool": lambda x, w: _pool(x - 2, -np.inf, lax.max, 3, 2, "SAME"),
    "min pool": lambda x, w: _pool(x + 2, np.inf, lax.min, 3, 1, "SAME"),
    "mean pool": lambda x, w: _pool(x, 0.0, lax.add, 3, 2, "SAME") / 4,
    "maximum of pairs": lambda x, w: _pairs(x).max(1),
    "repeated": lambda x, w: x.repeat(2, 0),
    "nearest": lambda x, w: _resized(x, "nearest"),
    "nearest, doubled": lambda x, w: jax.image.resize(
        x, (*(2 * n for n in x.shape[:-1]), x.shape[-1]), "nearest"
    ),
    "linear": lambda x, w: _resized(x, "linear"),
    "reflected": lambda x, w: conv(_padded(x, "reflect", (2, 1)), w, padding="VALID"),
    "periodic": lambda x, w: conv(_padded(x, "wrap"), w, padding="VALID"),
    "rolled": lambda x, w: x - jnp.roll(x, 1, 0) / 2,
    "laplacian": _laplacian,
    "instance norm": lambda x, w: jax.nn.standardize(x, tuple(range(x.ndim - 1))),
    "group norm": _group_norm,
    "skip": _skip,
    "checkpoint": jax.checkpoint(lambda x, w: x + conv(jnp.tanh(conv(x, w)), w)),
    "dropout": _dropout,
    "positions": lambda x, w: x * jnp.cos(lax.broadcasted_iota(x.dtype, x.shape, 0)),
    "undefined beyond the ends": _undefined,
    "strongest channel": lambda x, w: x - x.max(-1, keepdims=True) / 2,
    "peak": lambda x, w: x / x.max(),
    "flipped": lambda x, w: x + x[::-1] / 2,
    "running sum": lambda x, w: x.cumsum(0) / 8,
}
# Their gradients jump, and JAX has no second derivative for the first four.
POOLS = {"max pool", "padded max pool", "overlapping max pool", "min pool"}
EXTREMES = POOLS | {"maximum of pairs", "strongest channel", "peak"}
