"""How long a tuning takes from an empty cache, on steps that are hard to plan, and what a refusal costs."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import autofit
from bench.compiling import cold_plan_cache
from bench.long_context import CONFIG, load_model
from bench.recipes import make_step
from bench.results import Row
from bench.settings import Settings, run_here
from bench.workloads import LARGE

TABLE = "Time to tune"


class Case(NamedTuple):
    step: Callable[..., Any]
    args: Any
    target: str
    budget: str = "auto"


def _shape(*sizes: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(sizes, jnp.float32)


def _decoder(budget: str) -> Case:
    workload = LARGE["decoder"].with_depth(3)
    return Case(make_step(workload), workload.shapes(workload.batch_size), "h100", budget)


def _qwen() -> Case:
    model = load_model(CONFIG.with_name("qwen3_8b_lora.py"))
    return Case(model.train_step, jax.eval_shape(lambda: model.example_args(1, 32_768)), "h100")


def _scans() -> Case:
    def loss(weights: Any, x: jax.Array) -> jax.Array:
        for w, u in weights:
            x += jax.lax.scan(lambda h, row, w=w, u=u: (jnp.tanh(row @ w + h @ u),) * 2, x[0], x)[1]
        return jnp.mean(x**2)

    args = [(_shape(64, 64), _shape(64, 64))] * 64, _shape(32, 128, 64)
    return Case(jax.jit(jax.grad(loss)), args, "cpu:1", "80MiB")


def _iterations() -> Case:
    def loss(weights: Any, x: jax.Array) -> jax.Array:
        for _ in range(60):
            h = jnp.clip(x @ weights[0], -3, 3)
            x += jnp.maximum(h - h.max(-1, keepdims=True), -1) @ weights[1]
        return jnp.mean(x**2)

    args = (_shape(64, 256), _shape(256, 64)), _shape(2048, 64)
    return Case(jax.jit(jax.grad(loss)), args, "cpu:1", "80MiB")


CASES: dict[str, Callable[[], Case]] = {
    "a decoder with room": lambda: _decoder("4GiB"),
    "the same, just fitting": lambda: _decoder("756MiB"),
    "the same, refused": lambda: _decoder("460MiB"),
    "Qwen3 8B at 32,768 tokens": _qwen,
    "64 unrolled scans": _scans,
    "60 iterations on shared weights": _iterations,
}


def _figures(case: Case) -> dict[str, Any]:
    """Processor time, which other work on the machine does not add to."""
    fitted, start = autofit.fit_memory(case.budget, target=case.target)(case.step), time.process_time()
    with cold_plan_cache(), contextlib.suppress(autofit.DoesNotFitError):
        report = fitted.tune(*case.args)
        whole, one = (
            report.planning_seconds + report.compile_seconds,
            report.compile_seconds / report.compiles,
        )
        return {
            "s": time.process_time() - start,
            "compiles": report.compiles,
            "over one compile": whole / one,
        }
    return {"s": time.process_time() - start, "refused": True}


def run(settings: Settings) -> Iterator[Row]:
    for name, make in () if settings.hand_only else CASES.items():
        yield Row(TABLE, {"step": name}, _figures(make()), f"processor time, {run_here()}")
