"""Real step times on the attached device: autofit against every hand recipe that fits the same memory."""

from collections.abc import Iterator

import autofit
from bench.compiling import cold_plan_cache, compiled_bytes
from bench.recipes import PER_BLOCK, POLICIES, UNTOUCHED, Recipe, make_step
from bench.results import MIB, Row
from bench.settings import Settings, run_here
from bench.timing import best_seconds
from bench.tuning import evidence
from bench.workloads import SMALL, Workload

RECIPES = "Step time of the hand recipes"
TABLE = "Step time at equal memory"
SHARES = (75, 50, 25, 12)
PER_BLOCK_BUDGET = "per-block's"


def run(settings: Settings) -> Iterator[Row]:
    for model in settings.models:
        yield from _compare(settings, model)


def _recipes(workload: Workload) -> list[Recipe]:
    recipes = [UNTOUCHED, *map(Recipe, POLICIES)]
    if workload.splittable:
        recipes += [Recipe(slices=slices) for slices in (2, 4, 8, 16)]
        for slices in (4, 16):
            recipes += [Recipe(slices=slices, optax_microbatch=True), Recipe(PER_BLOCK.policy, slices)]
    return recipes


def _compare(settings: Settings, model: str) -> Iterator[Row]:
    workload = SMALL[model]
    shapes = workload.shapes(workload.batch_size)
    hand = {
        recipe: settings.cache.executable(make_step(workload, recipe), shapes)
        for recipe in _recipes(workload)
    }
    peaks = {recipe: compiled_bytes(executable) for recipe, executable in hand.items()}
    budgets = {f"{share}%": peaks[UNTOUCHED] * share // 100 for share in SHARES}
    budgets[PER_BLOCK_BUDGET] = peaks[PER_BLOCK]

    fitted, reports = {}, {}
    for label, budget in ({} if settings.hand_only else budgets).items():
        step = autofit.fit_memory(budget=budget)(make_step(workload))
        try:
            with cold_plan_cache():
                reports[label] = step.tune(*shapes)
        except autofit.DoesNotFitError:
            continue
        fitted[label] = step
        yield from evidence(reports[label], "decorator", f"{model} at {label} memory", "attached")

    seconds = best_seconds({**hand, **fitted}, *workload.arrays(workload.batch_size), settings.rounds)
    basis = f"times {run_here()}, best of {settings.rounds} interleaved rounds; memory compiled"
    for recipe in hand:
        figures = {"peak MiB": peaks[recipe] / MIB, "ms": 1e3 * seconds[recipe]}
        yield Row(RECIPES, {"model": model, "step": str(recipe)}, figures, basis)
    if settings.hand_only:
        return

    for label, budget in budgets.items():
        within = [recipe for recipe in hand if peaks[recipe] <= budget]
        rival = PER_BLOCK if label == PER_BLOCK_BUDGET else min(within, key=seconds.__getitem__, default=None)
        report = reports.get(label)
        figures = {
            "budget MiB": budget / MIB,
            "splittable": workload.splittable,
            "by hand": str(rival) if rival else "nothing fits",
            "hand ms": 1e3 * seconds[rival] if rival else None,
            "autofit": str(report.plan) if report else "nothing fits",
            "autofit MiB": report.peak_bytes / MIB if report else None,
            "autofit ms": 1e3 * seconds[label] if report else None,
            "ratio": seconds[label] / seconds[rival] if report and rival else None,
        }
        yield Row(TABLE, {"model": model, "memory": label}, figures, basis)
