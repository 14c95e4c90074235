"""Layers whose inside is far wider than their rows, for plans with tiles."""

import math

import jax
import jax.numpy as jnp
from attentions import HEADS, LENGTH, LOOK_ALIKES, WAYS, example_ids
from jax import lax

# Masked keys are skipped from this length up.
_LENGTH = 1024
# A square weight of this size is wide.
_STATE = 512


def _kernel(h, w, scope):
    """One array on both sides of a pairwise matrix."""
    z = (h @ w)[:, :4]
    return h / 2 + jnp.exp(-((z[:, None] - z) ** 2).sum(-1)) @ jnp.tanh(h) / 16


def _sweeps(h, w, scope):
    """Sums along the rows and the columns in turn, in a loop."""
    z = (h @ w)[:, :8]
    costs = ((z[:, None, :4] - z[:, 4:]) ** 2).sum(-1) / 4

    def sweep(g, _):
        f = -jax.nn.logsumexp(g - costs, axis=1)
        return -jax.nn.logsumexp(f[:, None] - costs, axis=0), None

    return h / 2 + jnp.tanh(lax.scan(sweep, jnp.zeros(len(h)), length=2)[0])[:, None] / 4


def _logits(h, w, scope):
    picked = jax.nn.log_softmax(h @ w @ scope.up)[jnp.arange(len(h)), jnp.arange(len(h)) * 3]
    return h / 2 + jnp.tanh(picked / 8)[:, None] / 2


def _gated(h, w, scope):
    return h / 2 + (jax.nn.silu(h @ scope.up) * jnp.tanh(h @ w @ scope.up)) @ scope.up.T / 32


def _pooled(h, w, scope):
    """A tie on a wide value."""
    return h / 2 + jnp.tanh(h @ w @ scope.up / 4).max(1, keepdims=True) / 2


def _recurrence(dtype):
    """A wide weight is made in `dtype`, and a loop adds up its cotangent in float32."""

    def layer(h, w, scope):
        factor = jnp.resize(w, (_STATE, 4)).astype(dtype)
        weight = (factor @ factor[::-1].T).astype(h.dtype) / 8
        forces = 1 + jnp.resize(h, (len(h), _STATE)) / 4
        _, states = lax.scan(lambda c, x: (jnp.tanh(c @ weight + x),) * 2, forces[0], forces)
        return _gated(h / 2 + states[:, : len(w)], w, scope)

    return layer


def _products(x, is_token):
    return x @ x.T / 4


def _products_with_padding(x, is_token):
    """The padding is one more column of the keys."""
    return jnp.c_[x / 4, jnp.ones(_LENGTH)] @ jnp.c_[x, jnp.where(is_token, 0, -1e30)].T


def _same_segment(back, is_token):
    """Padding belongs to no segment."""
    segments = jnp.cumsum(is_token) // 300
    return (back >= 0) & (segments[:, None] == segments) & is_token[:, None] & is_token


def _masked(visible, products=_products):
    """Only at run time is it known which tokens are padding. Their rows may see no key at all."""

    def attention(h, w, scope):
        x = (h @ w).ravel()[: 4 * _LENGTH].reshape(_LENGTH, 4)
        positions = jnp.arange(_LENGTH)
        is_token = positions >= jnp.where(w[0, 0] > 0, 100, 300)
        scores = jnp.where(visible(positions[:, None] - positions, is_token), products(x, is_token), -1e30)
        mixed = (jax.nn.softmax(scores) @ jnp.tanh(x)).ravel()
        return h / 2 + jnp.pad(mixed, (0, h.size - mixed.size)).reshape(h.shape)

    return attention


WIDE_LAYERS = {
    "kernel": _kernel,
    "sweeps": _sweeps,
    "logits": _logits,
    "gated": _gated,
    "wide maximum": _pooled,
    "causal attention": _masked(lambda back, _: back >= 0),
    "windowed attention": _masked(lambda back, _: (back >= 0) & (back < 130)),
    "left padding": _masked(lambda back, is_token: (back >= 0) & is_token),
    "padding in the product": _masked(lambda back, _: back >= 0, _products_with_padding),
    "segments": _masked(_same_segment),
    "bf16 recurrence": _recurrence(jnp.bfloat16),
    "f16 recurrence": _recurrence(jnp.float16),
}


def _heads(attend):
    """Attention among the entries of the first rows."""

    def layer(h, w, scope):
        shape = 2, LENGTH, HEADS, 8
        q, k, v = (x.ravel()[: math.prod(shape)].reshape(shape) for x in (h @ w, jnp.tanh(h), h @ w.T))
        mixed = attend(q, k, v, jnp.asarray(example_ids())).ravel()
        return h / 2 + jnp.pad(mixed, (0, h.size - mixed.size)).reshape(h.shape)

    return layer


# For plans with kernels. A cast to eight bits makes any result jump.
ATTENTIONS = {f"fusable {name}": _heads(attend) for name, (attend, _) in WAYS.items() if "bf16" not in name}
ATTENTIONS |= {
    f"unfusable {name}": _heads(attend) for name, attend in LOOK_ALIKES.items() if name != "eight bits"
}
