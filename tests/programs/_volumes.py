"""Layers that read the activations as one volume, for plans with slabs."""

import jax.numpy as jnp
from volumes import EXTREMES, LAYERS, POOLS, conv

_CHANNELS = 4


def _on_a_volume(layer, rank):
    def run(h, w, scope):
        sides = ((), (h.shape[1] // _CHANNELS,), (5, h.shape[1] // _CHANNELS))[rank - 1]
        x = h[: len(h) // 5 * 5].reshape(-1, *sides, _CHANNELS)
        w = w * len(w) ** 0.5
        y = jnp.tanh(conv(layer(jnp.tanh(conv(x, w) + 0.25), w[1:]), w[2:])).ravel()[: h.size]
        return h / 2 + jnp.pad(y, (0, h.size - y.size)).reshape(h.shape)

    return run


def _named(names):
    """A resize along a line has a matrix of its length squared."""
    pairs = (
        (name, rank)
        for name in LAYERS
        for rank in (1, 2, 3)
        if name in names and (name, rank) != ("linear", 1)
    )
    return {f"{name} in {rank}-D": _on_a_volume(LAYERS[name], rank) for name, rank in pairs}


VOLUMES = _named(LAYERS)
POOLED_VOLUMES, KINKED_VOLUMES = set(_named(POOLS)), set(_named(EXTREMES))
