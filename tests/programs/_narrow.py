"""Layers that compute in narrow types, and statistics of the batch that a sloppy partial sum would change."""

import jax.numpy as jnp
from jax import lax

from programs._kinked import features


def _in_type(dtype, f):
    def layer(h, w, scope):
        z = features(h.astype(dtype), w.astype(dtype)) * scope.gain
        assert z.dtype == dtype, "A Python number has lost its weak type."
        return f(z).astype(h.dtype)

    return layer


def _int8_dense(h, w, scope):
    """A quantised product, with the float product's gradient."""
    a, b = (jnp.clip(jnp.round(lax.stop_gradient(v)), -127, 127).astype(jnp.int8) for v in (32 * h, 128 * w))
    exact = h @ w
    quantised = jnp.dot(a, b, preferred_element_type=jnp.int32) / (32 * 128)
    return jnp.tanh(exact + lax.stop_gradient(quantised - exact))


# Each layer, with the type whose rounding its results are good to.
NARROW = {
    "bf16 dense": (_in_type(jnp.bfloat16, jnp.tanh), jnp.bfloat16),
    "bf16 batch mean": (_in_type(jnp.bfloat16, lambda z: z - z.mean(0) / 2), jnp.bfloat16),
    "bf16 batch max": (_in_type(jnp.bfloat16, lambda z: z / 2 + z.max(0) / 4), jnp.bfloat16),
    "bf16 row max": (_in_type(jnp.bfloat16, lambda z: z / 2 + z.max(1, keepdims=True) / 4), jnp.bfloat16),
    "f16 dense": (_in_type(jnp.float16, jnp.tanh), jnp.float16),
    "f16 amax scaling": (_in_type(jnp.float16, lambda z: 3 * z / jnp.abs(z).max()), jnp.float16),
    "int8 dense": (_int8_dense, jnp.float16),
}
# The same for every layer that has a narrow type in it.
ROUNDED_TO = {name: dtype for name, (_, dtype) in NARROW.items()} | {
    "cast around a loop": jnp.bfloat16,
    "bf16 recurrence": jnp.bfloat16,
    "f16 recurrence": jnp.float16,
}


def _first_half(z):
    return (jnp.arange(len(z)) < len(z) // 2)[:, None]


def _f16_product(a, b):
    """Its bits, since XLA may skip a rounding that a cast to float32 follows."""
    return lax.bitcast_convert_type(a.astype(jnp.float16).T @ b.astype(jnp.float16), jnp.int16)


def _int8_product(z, zero):
    signs = jnp.where(z > 0, 100, -100).astype(jnp.int8)
    return jnp.dot(signs.T, signs, preferred_element_type=jnp.int32)


# The sums are of small whole numbers times a power of two, so in float32 they are exact in any order.
METRICS = {
    "int8 sum that wraps": lambda z, zero: (3 * (z > 0)).astype(jnp.int8).sum(0, jnp.int8).astype(float),
    "int8 product": _int8_product,
    "bf16 count": lambda z, zero: (1 + (z > 0)).astype(jnp.bfloat16).sum(0),
    "f16 halves that overflow": lambda z, zero: _f16_product(1 + (z > 0), 1024 * (2 * _first_half(z) - 1)),
    "f16 terms that underflow": lambda z, zero: _f16_product((z > 0) / 2**14, (z < 1) / 2**14),
    "float8 max": lambda z, zero: jnp.round(z).astype(jnp.float8_e4m3fn).max(0).astype(float),
    "sum over zero": lambda z, zero: jnp.where(_first_half(z), z * z, 0).sum(0) / zero,
    "floor of a mean": lambda z, zero: (z > 0).sum(0) // 7,
    "truncated sum": lambda z, zero: ((z > 0) / 4).sum(0).astype(jnp.int32),
    "argmax": lambda z, zero: z.argmax(0),
    "count of maxima": lambda z, zero: (z == z.max(0)).sum(0),
}
