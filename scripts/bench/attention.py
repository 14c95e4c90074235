"""Estimated times of attention against measured ones, in fused kernels and written plainly."""

import csv
import functools
import pathlib
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from autofit import graph, targets
from autofit.cost import AttentionCall, CostModel
from bench.results import Row
from bench.settings import Settings

TABLE = "Estimated against measured time of attention"
ALL = "all"
PLAIN = "xla"
_TIMES = pathlib.Path(__file__).with_name("attention_times.csv")
# These lengths set no constant, and nor do grouped keys. The longer is past all that do.
_HELD_OUT_LENGTHS = (2048, 16_384)


class Measured(NamedTuple):
    target: str
    implementation: str
    batch: int
    length: int
    heads: int
    key_heads: int
    width: int
    causal: bool
    backward: bool
    seconds: float

    @property
    def is_held_out(self) -> bool:
        return self.length in _HELD_OUT_LENGTHS or self.key_heads < self.heads


def run(settings: Settings) -> Iterator[Row]:
    groups: dict[tuple[str, str, bool], list[float]] = {}
    for row in measurements():
        error = 100 * (estimate(row) / row.seconds - 1)
        kind = PLAIN if row.implementation == PLAIN else "kernels"
        for group in ((row.implementation, row.target), (kind, ALL)):
            groups.setdefault((*group, row.is_held_out), []).append(error)
    for (implementation, target, is_held_out), errors in sorted(groups.items()):
        figures = {
            "times": len(errors),
            "median error, %": statistics.median(map(abs, errors)),
            "lowest, %": min(errors),
            "highest, %": max(errors),
        }
        case = {"attention": implementation, "target": target, "held out": is_held_out}
        yield Row(TABLE, case, figures, "estimated here, against times that others ran")


def measurements() -> Iterator[Measured]:
    lines = [line for line in _TIMES.read_text().splitlines() if not line.startswith("#")]
    for target, implementation, *sizes, causal, forward, backward in csv.reader(lines[1:]):
        for is_backward, ms in ((False, forward), (True, backward)):
            if ms:
                yield Measured(
                    target, implementation, *map(int, sizes), causal == "1", is_backward, float(ms) / 1e3
                )


def estimate(row: Measured) -> float:
    cost = CostModel.of(targets.resolve(row.target))
    if row.implementation == PLAIN:
        return cost.seconds(plain_graph(row._replace(target="", seconds=0)))
    shape = row.batch * row.heads, row.length, row.length, row.width
    return cost.attention_seconds(
        AttentionCall(row.implementation, *shape, row.causal, backward=row.backward)
    )


@functools.cache
def plain_graph(row: Measured) -> graph.Graph:
    """What was measured: float32 scores, which the backward pass makes again from the rows' statistics."""

    def product(formula: str, left: jax.Array, right: jax.Array) -> jax.Array:
        in_bf16 = jax.lax.DotAlgorithmPreset.BF16_BF16_F32
        return jnp.einsum(formula, left, right, precision=in_bf16, preferred_element_type=jnp.float32)

    def scores(query: jax.Array, key: jax.Array) -> jax.Array:
        key = jnp.repeat(key, row.heads // row.key_heads, axis=2)
        found = product("bqhd,bkhd->bhqk", query, key) * row.width**-0.5
        return jnp.where(jnp.tri(row.length, dtype=bool), found, -1e30) if row.causal else found

    def mix(weights: jax.Array, value: jax.Array) -> jax.Array:
        value = jnp.repeat(value, row.heads // row.key_heads, axis=2)
        return product("bhqk,bkhd->bqhd", weights, value).astype(value.dtype)

    def forward(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        return mix(jax.nn.softmax(scores(query, key)), value)

    def backward(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        query, key, value, cotangent, totals = arrays
        found, to_query_and_key = jax.vjp(scores, query, key)
        weights = jnp.exp(found - totals)
        of_weights, of_value = jax.vjp(mix, weights, value)[1](cotangent)
        of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdims=True))
        return *to_query_and_key(of_scores), of_value

    query, key = (
        jax.ShapeDtypeStruct((row.batch, row.length, heads, row.width), jnp.bfloat16)
        for heads in (row.heads, row.key_heads)
    )
    totals = jax.ShapeDtypeStruct((row.batch, row.heads, row.length, 1), jnp.float32)
    if row.backward:
        return graph.trace(backward, query, key, key, query, totals)
    return graph.trace(forward, query, key, key)
