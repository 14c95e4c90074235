"""Layers whose results or gradients jump, or that reach the edge of a function's domain.

Each acts on a value that is cheap to compute again, and whose last bit depends on how XLA fuses it. A rewrite
that joins two copies of that value, such as a maximum of one with a comparison on the other, goes wrong.
"""

import jax
import jax.numpy as jnp
from jax import lax


def features(h, w):
    """XLA may or may not contract this into a fused multiply-add."""
    scale = 1 + w[0]
    return (h @ w) * scale + 0.3 * scale


def _through(z, rounded):
    return z + lax.stop_gradient(rounded - z)


def _custom_max(axis):
    """A rule that compares its two residuals."""
    top = jax.custom_vjp(lambda z: z.max(axis, keepdims=True))
    top.defvjp(lambda z: (m := top(z), (z, m)), lambda kept, g: (g * (kept[0] == kept[1]),))
    return lambda z: z / 2 + top(z) / 4


def _softmax(axis):
    """With no `stop_gradient`, so that the maximum's gradient must cancel."""

    def softmax(z):
        weights = jnp.exp(z - z.max(axis, keepdims=True))
        return jnp.tanh(z.shape[axis] * weights / weights.sum(axis, keepdims=True))

    return softmax


def _best(axis):
    return lambda z: z / 2 + jnp.take_along_axis(jnp.sin(z), z.argmax(axis, keepdims=True), axis) / 2


def _top_k(z):
    values, indices = lax.top_k(z, 2)
    return z / 2 + (values * jnp.take_along_axis(jnp.cos(z), indices, 1)).mean(1, keepdims=True) / 2


def _hardest_rows(z):
    scores = z.mean(1)
    return z * (scores >= lax.top_k(scores, 32)[0][-1])[:, None]


def _median(z):
    """Of an odd count, so that the threshold is one of the values."""
    return z * (z > lax.stop_gradient(jnp.sort(z[:, :7], axis=1)[:, 3:4]))


def _interpolate(z):
    """Continuous, but only if the floor and the fraction are of the same copy."""
    below = jnp.floor(4 * z)
    fraction = 4 * z - below
    return (1 - fraction) * jnp.sin(below / 4) + fraction * jnp.sin((below + 1) / 4)


def _window_max(z):
    return lax.reduce_window(z, -jnp.inf, lax.max, (1, 3), (1, 1), "SAME") / 2


def _pairs_max(z):
    return z / 2 + jnp.tile(z.reshape(len(z), -1, 4).max(2), 4) / 4


_OF_FEATURES = {
    "row max": lambda z: z / 2 + z.max(1, keepdims=True) / 4,
    "row min": lambda z: z / 2 + z.min(1, keepdims=True) / 4,
    "batch max": lambda z: z / 2 + z.max(0) / 4,
    "batch min": lambda z: z / 2 + z.min(0) / 4,
    "whole max": lambda z: z / 2 + z.max() / 8,
    "amax scaling": lambda z: 3 * z / jnp.abs(z).max(),
    "row amax scaling": lambda z: 2 * z / jnp.abs(z).max(1, keepdims=True),
    "custom row max": _custom_max(1),
    "custom batch max": _custom_max(0),
    "row softmax by hand": _softmax(1),
    "batch softmax by hand": _softmax(0),
    "relu": lambda z: jnp.maximum(z, z / 4),
    "clip": lambda z: jnp.clip(z, -1, 0.5),
    "abs": lambda z: jnp.abs(z) - 1,
    "row argmax": _best(1),
    "batch argmax": _best(0),
    "one-hot by equality": lambda z: z / 2 + (z == z.max(1, keepdims=True)),
    "top-k": _top_k,
    "sort": lambda z: jnp.sort(z, axis=1),
    "argsort of the batch": lambda z: z[jnp.argsort(z[:, 0])],
    "top-k threshold": lambda z: z * (z >= lax.top_k(z, 8)[0][:, -1:]),
    "hardest rows": _hardest_rows,
    "median threshold": _median,
    "round": lambda z: _through(z, jnp.round(4 * z) / 4),
    "floor and fraction": _interpolate,
    "max pooling": _window_max,
    "max pooling by reshape": _pairs_max,
}


def _shifted(curve, axis):
    """The least entry lands on the edge of the curve's domain, where the slope may be infinite."""

    def layer(z):
        frozen = lax.stop_gradient(z)
        return z / 2 + z * jnp.tanh(curve(frozen - frozen.min(axis, keepdims=True)) / 16) / 2

    return layer


_CURVES = {
    "log": lambda u: jnp.log(u + 1e-9),
    "root": lambda u: 16 * jnp.sqrt(2 * jnp.tanh(u)),
    "reciprocal": lambda u: 1e-8 / (u + 1e-9) + lax.rsqrt(1 + u),
    "lgamma": lambda u: lax.lgamma(u + 1e-9),
    "acosh": lambda u: 4 * jnp.arccosh(1 + 64 * u),
}
_AT_EDGES = {
    f"{name} above the {least} minimum": _shifted(curve, axis)
    for name, curve in _CURVES.items()
    for axis, least in enumerate(("batch", "row"))
} | {
    "power above the batch minimum": lambda z: (z - lax.stop_gradient(z.min(0))) ** 1.5 / 8 - 1,
    "power below the row maximum": lambda z: (z.max(1, keepdims=True) - z) ** 1.5 / 8 - 1,
}


def _on_features(f):
    return lambda h, w, scope: f(features(h, w))


EDGES = {name: _on_features(f) for name, f in _AT_EDGES.items()}
KINKED = {name: _on_features(f) for name, f in _OF_FEATURES.items()} | {
    "best match": lambda h, w, scope: h / 2 + (h @ w @ scope.up * (1 + scope.up[0]) + 0.3).max(1)[:, None] / 8
}
