"""How far fused attention rounds from float32, over how far the untouched attention does, on hard inputs.

It runs on the attached device's kernel, or on a CPU on the reference that stands for all kernels.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import autofit
from bench.comparing import relative_error
from bench.results import Row
from bench.settings import Settings, run_here

TABLE = "The error of fused attention, over the untouched attention's"
_LENGTH, _HEADS, _WIDTH, _CAP = 2048, 2, 64, 50


class Inputs(NamedTuple):
    """The scores' standard deviation, and offsets in those of a key. A sink takes most of the weight."""

    spread: float = 1
    key_offset: float = 0
    value_offset: float = 0
    first_lacks: bool = False
    first_is_sink: bool = False

    def arrays(self) -> list[jax.Array]:
        """The query, the key, the value and the output's cotangent."""
        random = np.random.default_rng(0)
        query, key, value, cotangent = random.standard_normal((4, 1, _LENGTH, _HEADS, _WIDTH))
        shared, *offsets = random.standard_normal((3, _HEADS, _WIDTH))
        key[:, self.first_lacks :] += self.key_offset * offsets[0]
        value[:, self.first_lacks :] += self.value_offset * offsets[1]
        if self.first_is_sink:
            query, key[:, 0] = query + shared, 1.25 * shared
        return [jnp.asarray(x, jnp.bfloat16) for x in (self.spread * query, key, value, cotangent)]


INPUTS = {
    "Unit variance": Inputs(),
    "Scores of standard deviation 4": Inputs(4),
    "Nearly one-hot: standard deviation 16": Inputs(16),
    "Keys and values offset by 4": Inputs(1, 4, 4),
    "Standard deviation 4, and offsets of 4": Inputs(4, 4, 4),
    "Offsets of 1 that the first token lacks": Inputs(1, 1, 1, first_lacks=True),
    "The same, and it takes most of the weight": Inputs(1, 1, 1, first_lacks=True, first_is_sink=True),
    "Offsets of 4 that the first token lacks": Inputs(1, 4, 4, first_lacks=True),
}


def _by_hand(query: jax.Array, key: jax.Array, value: jax.Array, capped: bool) -> jax.Array:
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key, preferred_element_type=jnp.float32 if capped else None)
    scores = scores.astype(jnp.float32) * _WIDTH**-0.5
    scores = _CAP * jnp.tanh(scores / _CAP) if capped else scores
    weights = jax.nn.softmax(jnp.where(jnp.tri(_LENGTH, dtype=bool), scores, -1e9))
    return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(value.dtype), value)


WAYS: dict[str, Callable[..., jax.Array]] = {
    "16-bit scores": functools.partial(_by_hand, capped=False),
    "jax.nn": functools.partial(jax.nn.dot_product_attention, is_causal=True),
    "float32 scores, soft cap": functools.partial(_by_hand, capped=True),
}


def _both_passes(attend: Callable[..., jax.Array], *arrays: jax.Array) -> tuple[jax.Array, ...]:
    output, pull_back = jax.vjp(attend, *arrays[:-1])
    return output, *pull_back(arrays[-1])


def run(settings: Settings) -> Iterator[Row]:
    """Each figure is the worst among the output and the three gradients.

    XLA may skip a rounding that a step asks for, which flatters the untouched one. Only the last lets it.
    """
    passes = {way: functools.partial(_both_passes, attend) for way, attend in WAYS.items()}
    strict = {"xla_allow_excess_precision": False}
    steps = {way: jax.jit(each, compiler_options=strict) for way, each in passes.items()}
    steps["jax.nn, roundings skipped"] = jax.jit(passes["jax.nn"])
    fused = {way: autofit.apply(step, autofit.Plan(kernels=True)) for way, step in steps.items()}
    for name, inputs in INPUTS.items():
        arrays, figures, worst = inputs.arrays(), {}, 0.0
        for way, step in steps.items():
            with jax.default_matmul_precision("highest"):
                exact = step(*(x.astype(jnp.float32) for x in arrays))
            ours, own = (
                np.array([relative_error(*map(np.float64, pair)) for pair in zip(each(*arrays), exact)])
                for each in (fused[way], step)
            )
            figures[way], worst = float((ours / own).max()), max(worst, ours.max())
        yield Row(TABLE, {"inputs": name}, figures | {"worst error, %": 100 * worst}, run_here())
