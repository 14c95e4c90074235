"""Calls autofit on a workload, and turns its reports into rows."""

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import autofit
from autofit import cost, graph, targets
from bench.compiling import cold_plan_cache
from bench.recipes import make_step
from bench.results import GIB, Row
from bench.workloads import Workload

COMPILES = "Compiles"
ESTIMATES = "Memory estimate against the compiler"


@functools.cache
def search_largest(
    workload: Workload, target: str, budget: int, precision: str, max_slowdown: float | None = None
) -> "autofit.Report":
    """autofit's largest batch for the untouched step, from an empty plan cache. Sections share the answer."""
    config = types.SimpleNamespace(train_step=make_step(workload), example_args=workload.shapes)
    with cold_plan_cache():
        return autofit.search(
            config,
            budget=budget,
            target=target,
            batch_size="max",
            precision=precision,
            max_slowdown=max_slowdown,
            _frontier=False,
        )


def plan_figures(tune: Callable[[], "autofit.Report"]) -> dict[str, Any]:
    """What `tune` finds from an empty plan cache, or the least memory if it refuses."""
    try:
        with cold_plan_cache():
            report = tune()
    except autofit.DoesNotFitError as error:
        return {"peak GiB": error.least_bytes / GIB, "fits": False}
    return ({"tokens": report.maximized["length"]} if "length" in report.maximized else {}) | {
        "plan": report.plan.describe(),
        "peak GiB": report.peak_bytes / GIB,
        "fits": True,
        "estimated s": report.seconds,
        "host GiB": report.host_bytes / GIB,
        "compiles": report.compiles,
    }


def count_flops(step: Callable[..., Any], args: Any) -> float:
    return cost.flops(graph.trace(step, *args))


def estimate_seconds(step: Callable[..., Any], args: Any, target: str) -> float:
    return cost.CostModel.of(targets.resolve(target)).seconds(graph.trace(step, *args))


def evidence(report: "autofit.Report", mode: str, case: str, target: str) -> Iterator[Row]:
    """What a tuning cost, and how well the memory model foresaw its first two compiles."""
    seconds = {"compile s": report.compile_seconds, "planning s": report.planning_seconds}
    where = {"mode": mode, "case": case, "target": target}
    yield Row(COMPILES, where, {"compiles": report.compiles, **seconds}, "counted and timed on the host")
    if mode == "warm cache" or not report.probes:
        return
    first, *later = report.probes
    errors = {
        "error before, %": 100 * (first.model_bytes / first.peak_bytes - 1),
        "error after one compile, %": 100 * (later[0].predicted_bytes / later[0].peak_bytes - 1)
        if later
        else None,
    }
    yield Row(ESTIMATES, where, errors, "estimated bytes against compiled bytes")
