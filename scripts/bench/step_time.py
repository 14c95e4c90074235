"""Real step times on the attached device: autofit against every hand recipe that fits the same memory.

A few rounds of every hand recipe find those that could be the fastest within some budget. These and autofit's
plans are then timed afresh, in two passes. The same runs say whether the estimates put them in order.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import jax

import autofit
from bench import expert
from bench.compiling import cold_plan_cache, compiled_bytes
from bench.recipes import PER_BLOCK, UNTOUCHED, Recipe, make_step
from bench.results import MIB, Row
from bench.settings import Settings, run_here
from bench.timing import best_seconds, sample_seconds, typical, without_drift
from bench.tuning import evidence
from bench.workloads import LARGE, SMALL

RECIPES = "Step time of the hand recipes"
TABLE = "Step time at equal memory"
PLANS = "Step time of autofit's plans, each timed twice"
ORDER = "Order of two plans whose run times differ by over 10%"
SHARES = (75, 50, 25, 12)
PER_BLOCK_BUDGET = "per-block's"
_AMPLE_BUDGET = "ample"
_CLEARLY_SLOWER = 1.1
# A hand recipe is timed in full if these rounds put it within this factor of the fastest for a budget.
_FIRST_ROUNDS, _CONTENDS = 3, 1.15


def run(settings: Settings) -> Iterator[Row]:
    for model in settings.models:
        yield from _compare(settings, model)


def contenders(
    seconds: Mapping[Recipe, float], peaks: Mapping[Recipe, int], budgets: Iterable[int]
) -> set[Recipe]:
    """The recipes that are the fastest within one of `budgets`, or nearly."""
    found = set()
    for budget in budgets:
        within = {recipe: seconds[recipe] for recipe in seconds if peaks[recipe] <= budget}
        found |= {recipe for recipe in within if within[recipe] <= _CONTENDS * min(within.values())}
    return found


def ordered_pairs(
    model: str, run: Mapping[object, float], estimated: Mapping[object, float], basis: str
) -> Iterator[Row]:
    """A row for each two plans of which one clearly ran faster. Equal estimates count as the wrong order."""
    for faster, slower in itertools.combinations(sorted(estimated, key=run.__getitem__), 2):
        if run[slower] > _CLEARLY_SLOWER * run[faster]:
            figures = {
                "ratio, run": run[slower] / run[faster],
                "ratio, estimated": estimated[slower] / estimated[faster],
                "right": bool(estimated[slower] > estimated[faster]),
            }
            yield Row(ORDER, {"model": model, "faster": str(faster), "slower": str(slower)}, figures, basis)


def _passes(seconds: Sequence[float]) -> tuple[float, float]:
    half = len(seconds) // 2
    return typical(seconds[:half]), typical(seconds[half:])


def _compare(settings: Settings, model: str) -> Iterator[Row]:
    workload = (SMALL if jax.default_backend() == "cpu" else LARGE)[model]
    shapes = workload.shapes(workload.batch_size)
    hand = {
        recipe: settings.cache.executable(make_step(workload, recipe), shapes)
        for recipe in expert.rivals(workload)
    }
    peaks = {recipe: compiled_bytes(executable) for recipe, executable in hand.items()}
    first = best_seconds(hand, *workload.arrays(workload.batch_size), min(_FIRST_ROUNDS, settings.rounds))
    for recipe in hand:
        figures = {"peak MiB": peaks[recipe] / MIB, "ms": 1e3 * first[recipe]}
        basis = f"times {run_here()}, best of a few interleaved rounds; memory compiled"
        yield Row(RECIPES, {"model": model, "step": str(recipe)}, figures, basis)
    if settings.hand_only:
        return

    budgets = {f"{share}%": peaks[UNTOUCHED] * share // 100 for share in SHARES}
    budgets[PER_BLOCK_BUDGET] = peaks[PER_BLOCK]
    fitted, reports = {}, {}
    for label, budget in (budgets | {_AMPLE_BUDGET: 2 * peaks[UNTOUCHED]}).items():
        step = autofit.fit_memory(budget=budget)(make_step(workload))
        try:
            with cold_plan_cache():
                reports[label] = step.tune(*shapes)
        except autofit.DoesNotFitError:
            continue
        fitted[reports[label].plan] = step
        if label in budgets:
            yield from evidence(reports[label], "decorator", f"{model} at {label} memory", "attached")

    close = contenders(first, peaks, (budgets[f"{share}%"] for share in SHARES)) | {PER_BLOCK}
    hand = {recipe: executable for recipe, executable in hand.items() if recipe in close}
    clocked = sample_seconds({**hand, **fitted}, *workload.arrays(workload.batch_size), 2 * settings.rounds)
    samples = without_drift(clocked)
    seconds = {name: typical(times) for name, times in samples.items()}
    basis = f"times {run_here()}, in two passes of {settings.rounds} interleaved rounds; memory compiled"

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
            "autofit ms": 1e3 * seconds[report.plan] if report else None,
            "ratio": seconds[report.plan] / seconds[rival] if report and rival else None,
        }
        yield Row(TABLE, {"model": model, "memory": label}, figures, basis)

    estimated = {report.plan: report.seconds for report in reports.values()}
    for plan in fitted:
        once, again = _passes(samples[plan])
        figures = {
            "estimated ms": 1e3 * estimated[plan],
            "first ms": 1e3 * once,
            "second ms": 1e3 * again,
            "spread, %": 100 * (max(once, again) / min(once, again) - 1),
            "with the machine's drift, %": 100
            * (max(_passes(clocked[plan])) / min(_passes(clocked[plan])) - 1),
        }
        yield Row(PLANS, {"model": model, "plan": str(plan)}, figures, basis)
    yield from ordered_pairs(model, seconds, estimated, basis)
