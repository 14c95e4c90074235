"""The largest exact batch without accumulation: by hand, and by autofit."""

from collections.abc import Iterator

import autofit
from autofit import targets
from bench import secant
from bench.compiling import tree_bytes
from bench.recipes import PER_BLOCK, POLICIES, UNTOUCHED, Recipe, make_step
from bench.results import GIB, Row
from bench.settings import BUDGETS, Settings, compiled_for
from bench.tuning import count_flops, evidence, search_largest
from bench.workloads import LARGE, Workload

TABLE = "Largest batch without accumulation"
TIGHTNESS = "The batch found, against the largest that its plan fits"
TOLERANCE = 0.03


def run(settings: Settings) -> Iterator[Row]:
    for model in settings.models:
        yield from _compare(settings, model, "h100", [UNTOUCHED, *map(Recipe, POLICIES)])
    for model in settings.tpu_models:
        yield from _compare(settings, model, "tpu-v5e", [UNTOUCHED, PER_BLOCK])


def by_hand(settings: Settings, workload: Workload, recipe: Recipe, target: str) -> secant.Largest:
    step = make_step(workload, recipe)
    return secant.largest_batch(
        lambda size: settings.cache.peak_bytes(target, step, workload.shapes(size)),
        BUDGETS[target],
        start=workload.batch_size,
        fixed_bytes=tree_bytes(workload.shapes(1)[0]),
        # The goals are judged against per-block remat, so that one is worth more compiles.
        tolerance=0.01 if recipe.policy == PER_BLOCK.policy else TOLERANCE,
    )


def _compare(settings: Settings, model: str, target: str, recipes: list[Recipe]) -> Iterator[Row]:
    workload = LARGE[model]
    baseline = by_hand(settings, workload, PER_BLOCK, target).batch_size

    def row(step: str, batch_size: int, peak_bytes: int, compiles: int, **more: object) -> Row:
        figures = {
            "batch": batch_size,
            "against per-block": batch_size / baseline,
            "peak GiB": peak_bytes / GIB,
            "budget GiB": BUDGETS[target] / GIB,
            "compiles": compiles,
            "plain bisection": secant.bisection_compiles(batch_size, TOLERANCE),
        }
        basis = f"{compiled_for(target)}; FLOPs and plain bisection's compiles are counted"
        return Row(TABLE, {"model": model, "target": target, "step": step}, figures | more, basis)

    args = workload.shapes(workload.batch_size)
    untouched_flops = count_flops(make_step(workload), args)
    for recipe in recipes:
        flops = count_flops(make_step(workload, recipe), args) / untouched_flops
        yield row(str(recipe), *by_hand(settings, workload, recipe, target), FLOPs=flops)
    if settings.hand_only:
        return

    report = search_largest(workload, target, BUDGETS[target], "exact")
    flops = report.flops / report.untouched_flops
    yield row(
        "autofit", report.batch_size, report.peak_bytes, report.compiles, FLOPs=flops, plan=str(report.plan)
    )
    yield from evidence(report, "largest batch", model, target)

    beyond = int(report.batch_size * (1 + TOLERANCE)) + 1
    lowered = autofit.apply(make_step(workload), report.plan, target=target).lower(*workload.shapes(beyond))
    peak = targets.measure(lowered)[0].total
    figures = {
        "batch found": report.batch_size,
        "batch tried": beyond,
        "its peak GiB": peak / GIB,
        "within 3%": peak > report.budget_bytes,
    }
    yield Row(TIGHTNESS, {"model": model, "target": target}, figures, compiled_for(target))
