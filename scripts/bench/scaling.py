"""How the time to plan grows with the step. Nothing is compiled."""

import gc
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from autofit import cost, graph, planner, rewrite
from bench.recipes import make_step
from bench.results import Row
from bench.settings import Settings, run_here
from bench.workloads import LARGE

TABLE = "Planning time by size"
GROWTH = 10
# The planner is asked for this share of the untouched step's working memory, which takes every technique.
_SHARE = 0.2
# A run is repeated until this many seconds are spent, and the fastest counts.
_SECONDS = 20
_EXACT = [t for t in rewrite.TECHNIQUES if not t.needs and t.stage is not rewrite.Stage.COMPILER]

Case = tuple[Callable[..., Any], Any]


def _shape(*sizes: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(sizes, jnp.float32)


def _transformer(layers: int) -> Case:
    workload = LARGE["vit"].with_depth(layers)
    return make_step(workload), workload.shapes(workload.batch_size)


def _batch_norm(layers: int) -> Case:
    def loss(weights: Any, h: jax.Array) -> jax.Array:
        for up, down in weights:
            z = h @ up
            h = h + jax.nn.gelu((z - z.mean(0)) * jax.lax.rsqrt(z.var(0) + 1e-5)) @ down
        return jnp.mean(h**2)

    return jax.grad(loss), ([(_shape(64, 256), _shape(256, 64))] * layers, _shape(8192, 64))


def _stack(leaves: int) -> Case:
    def loss(weights: Any, x: jax.Array) -> jax.Array:
        return jnp.mean(jnp.tanh((x + jnp.stack(weights[1]).sum(0)) @ weights[0]) ** 2)

    return jax.grad(loss), ((_shape(64, 256), [_shape(64)] * leaves), _shape(8192, 64))


CASES = {"layers": (_transformer, 24), "BatchNorm layers": (_batch_norm, 24), "stacked leaves": (_stack, 400)}


def _planning_seconds(jaxpr: Any) -> float:
    """From a jaxpr to the fastest plan, as `fit_memory` does before its first compile of a rewrite."""
    gc.collect()
    start = time.process_time()
    costing = planner.Costing(rewrite.Rewriter(graph.Program.of(graph.from_jaxpr(jaxpr))), cost.REFERENCE, {})
    room = _SHARE * costing.estimate(rewrite.Plan()).working
    planner.Options(costing, rewrite.Plan(), _EXACT).fastest(lambda plan: room)
    return time.process_time() - start


def run(settings: Settings) -> Iterator[Row]:
    if settings.hand_only:
        return
    for name, (make, small) in CASES.items():
        seconds = []
        for size in (small, GROWTH * small):
            step, args = make(size)
            jaxpr, runs = jax.make_jaxpr(step)(*args), list[float]()
            while sum(runs) < _SECONDS:
                runs.append(_planning_seconds(jaxpr))
            seconds.append(min(runs))
        figures = {
            "size": small,
            "s": seconds[0],
            f"s at {GROWTH}x": seconds[1],
            "ratio": seconds[1] / seconds[0],
        }
        yield Row(TABLE, {"grows in": name}, figures, f"processor time, {run_here()}")
