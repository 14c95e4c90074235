"""What a call of a fitted step costs over `jax.jit`, on a step with almost no work."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp

import autofit
from bench.compiling import cold_plan_cache
from bench.results import Row
from bench.settings import Settings, run_here
from bench.timing import best_seconds

TABLE = "Call overhead"
LEAVES = (10, 100, 1000)


def _step(state: dict[str, jax.Array], x: jax.Array) -> tuple[dict[str, jax.Array], jax.Array]:
    return {name: leaf + x for name, leaf in state.items()}, x.sum()


def run(settings: Settings) -> Iterator[Row]:
    return map(functools.partial(_row, settings), () if settings.hand_only else LEAVES)


def _row(settings: Settings, leaves: int) -> Row:
    jitted = jax.jit(_step, donate_argnums=0)
    steps = {"jit": jitted, "fitted": autofit.fit_memory(budget="1GiB")(jitted)}
    state = {f"leaf_{i}": jnp.zeros(4) for i in range(leaves)}
    with cold_plan_cache():
        seconds = best_seconds(steps, state, jnp.ones(4), rounds=2 * settings.rounds, calls=20)
    figures = {f"{name} µs": 1e6 * value for name, value in seconds.items()}
    return Row(TABLE, {"leaves": leaves}, figures | {"ratio": seconds["fitted"] / seconds["jit"]}, run_here())
