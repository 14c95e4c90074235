"""A natural gradient by minSR, whose per-example gradients are read only by products."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

import autofit
from bench.compiling import cold_plan_cache
from bench.results import GIB, Row
from bench.settings import Settings, compiled_for

TABLE = "A natural gradient"
SAMPLES, SITES, WIDTH, DEPTH = 8192, 100, 896, 3
ROWS_BY_HAND = 512
RATE, SHIFT = 0.01, 1e-3


def log_amplitude(params: Any, spins: jax.Array) -> jax.Array:
    for weights, bias in params:
        spins = jnp.tanh(spins @ weights + bias)
    return spins.sum()


def jacobian(params: Any, samples: jax.Array) -> jax.Array:
    return jax.vmap(lambda spins: ravel_pytree(jax.grad(log_amplitude)(params, spins))[0])(samples)


def _updated(params: Any, gram: jax.Array, energies: jax.Array, project: Callable[..., jax.Array]) -> Any:
    weights = jnp.linalg.solve(gram / SAMPLES + SHIFT * jnp.eye(SAMPLES), energies - energies.mean())
    flat, unravel = ravel_pytree(params)
    return unravel(flat - RATE * project(weights) / SAMPLES)


@jax.jit
def train_step(params: Any, samples: jax.Array, energies: jax.Array) -> Any:
    rows = jacobian(params, samples)
    rows -= rows.mean(0)
    return _updated(params, rows @ rows.T, energies, lambda weights: rows.T @ weights)


@jax.jit
def by_hand(params: Any, samples: jax.Array, energies: jax.Array) -> Any:
    tiles, rows = samples.reshape(-1, ROWS_BY_HAND, SITES), functools.partial(jacobian, params)
    mean = lax.map(lambda tile: rows(tile).mean(0), tiles).mean(0)

    def against_all(tile: jax.Array) -> jax.Array:
        left = rows(tile) - mean
        return jnp.hstack(lax.map(lambda other: left @ (rows(other) - mean).T, tiles))

    def project(weights: jax.Array) -> jax.Array:
        parts = tiles, weights.reshape(len(tiles), -1)
        return lax.map(lambda part: part[1] @ (rows(part[0]) - mean), parts).sum(0)

    return _updated(params, jnp.vstack(lax.map(against_all, tiles)), energies, project)


def example_args() -> Any:
    params = [(jnp.zeros((inputs, WIDTH)), jnp.zeros(WIDTH)) for inputs in (SITES, *[WIDTH] * (DEPTH - 1))]
    return params, jnp.zeros((SAMPLES, SITES)), jnp.zeros(SAMPLES)


def run(settings: Settings) -> Iterator[Row]:
    """autofit's budget is what the step takes in tiles by hand."""
    args, basis = jax.eval_shape(example_args), f"{compiled_for('h100')}; times are estimated"
    untouched = settings.cache.peak_bytes("h100", train_step, args)
    yield Row(TABLE, {"step": "untouched"}, {"peak GiB": untouched / GIB}, basis)
    budget: Any = "auto"
    for name, step in (("by hand", by_hand), ("autofit", train_step)):
        with cold_plan_cache():
            report = autofit.fit_memory(step, budget=budget, target="h100").tune(*args)
        budget = report.peak_bytes
        figures = {"plan": report.plan.describe(), "peak GiB": budget / GIB, "estimated s": report.seconds}
        yield Row(TABLE, {"step": name}, figures | {"compiles": report.compiles}, basis)
