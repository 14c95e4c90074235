"""The search against brute force: a grid of forced plans is compiled, and each gives the planner a budget.

A budget is a grid plan's compiled bytes plus 2%, so some plan is known to fit. Each tuning starts with an
empty cache. A plan that several of them try is compiled once, and counts as a compile in each.
"""

import contextlib
import itertools
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

import autofit
from autofit.capture import Step, capture
from autofit.planner import Probe, Prober, Settings, TargetedStep, tune
from autofit.rewrite import Plan
from autofit.targets import Memory
from bench import settings as bench
from bench.compiling import cold_plan_cache
from bench.recipes import make_step
from bench.results import Row
from bench.timing import sample_seconds, typical, without_drift
from bench.workloads import LARGE, SMALL, Workload

TABLE = "The search against a grid of forced plans"
_RUN = "median over the grid, run"
_SLACK, _AS_FAST = 1.02, 1.03
DEVICES = 4
_SHARDING = Settings(target=f"cpu:{DEVICES}", placement="allow-shard")
_TILES = {"attention": 8, "loss": 8, "hidden layers": 4, "other wide values": 8}


class Case(NamedTuple):
    """A step, the types of its arguments, and the workload whose arrays it is run on, if it is."""

    step: Callable[..., Any]
    args: Any
    batch_size: int
    settings: Settings
    runs: Workload | None = None


def _small(name: str) -> Case:
    workload = SMALL[name]
    size = workload.batch_size
    return Case(make_step(workload), workload.shapes(size), size, Settings(target="cpu:1"), workload)


def _large(name: str, depth: int) -> Case:
    workload = LARGE[name].with_depth(depth)
    size = workload.batch_size
    return Case(make_step(workload), workload.shapes(size), size, Settings(target="h100"))


def _data_parallel() -> Case:
    case = _small("decoder")
    mesh = jax.make_mesh((DEVICES,), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
    places = jax.NamedSharding(mesh, jax.P()), jax.NamedSharding(mesh, jax.P("rows"))
    args = [jax.tree.map(lambda x, to=to: x.update(sharding=to), arg) for arg, to in zip(case.args, places)]
    return Case(case.step, args, case.batch_size // DEVICES, Settings(target=f"cpu:{DEVICES}"))


CASES: dict[str, Callable[[], Case]] = {
    **{f"small {name}": lambda name=name: _small(name) for name in SMALL},
    "small decoder on a mesh": _data_parallel,
    "decoder": lambda: _large("decoder", 3),
    "small ViT, allow-shard": lambda: _small("vit")._replace(settings=_SHARDING, runs=None),
}


def grid(case: Case) -> list[Plan]:
    if case.settings.placement != "keep":
        rungs = (Plan(shard=rung, shard_devices=DEVICES) for rung in ("batch", "optimizer", "weights"))
        extras = {}, {"microbatches": 4}, {"remat": "blocks"}, {"microbatches": 4, "remat": "max"}
        return [rung.replace(**extra) for rung in rungs for extra in extras]
    counts = dict.fromkeys(min(count, case.batch_size) for count in (1, 2, 4, 16))
    plans = [Plan(count, remat) for count in counts for remat in (None, "blocks")]
    plans += [Plan(remat=remat) for remat in (0.5, 0.25, "elementwise", "max")]
    return [*plans, Plan(tiles=_TILES), Plan(remat="blocks", tiles=_TILES), Plan(max(counts), "max")]


class Replaying(Prober):
    def __init__(self, budget: int, recorded: dict[Plan, Memory]) -> None:
        super().__init__(budget, progress=lambda *_: None)
        self._recorded = recorded

    def _compiled(self, step: TargetedStep, plan: Plan, fresh: bool) -> Memory:
        if plan not in self._recorded:
            self._recorded[plan] = super()._compiled(step, plan, fresh)
        return self._recorded[plan]


class Trial(NamedTuple):
    """One budget: the planner's choice or None, its compiles, and the grid's plans that fit."""

    budget: int
    chosen: Probe | None
    probes: list[Probe]
    fitting: list[Probe]

    @property
    def over_the_grid(self) -> float:
        """A step that fits untouched is left so by contract, even if a plan would be faster."""
        if self.chosen is None or self.chosen.plan == Plan():
            return 1.0 if self.chosen else float("inf")
        return self.chosen.seconds / min(probe.seconds for probe in self.fitting)


def trials(case: Case, recorded: dict[Plan, Memory]) -> list[Trial]:
    """From the smallest budget up."""
    step = TargetedStep.of(capture(Step(case.step), case.args, {})[1], case.settings)
    forced, found = [], []
    for plan in grid(case):
        try:
            forced.append(Replaying(0, recorded).probe(step, plan))
        except autofit.CannotSplitError:
            continue
    for budget in sorted({int(_SLACK * probe.peak_bytes) for probe in forced}):
        prober, chosen = Replaying(budget, recorded), None
        with cold_plan_cache(), contextlib.suppress(autofit.DoesNotFitError):
            chosen = tune(step, prober, executable=False)
        found.append(Trial(budget, chosen, prober.probes, [p for p in forced if p.peak_bytes <= budget]))
    return found


def figures(found: list[Trial]) -> dict[str, Any]:
    rewritten = [trial.chosen for trial in found if trial.chosen and trial.chosen.plan != Plan()]
    inversions = (
        larger.seconds / smaller.seconds for smaller, larger in itertools.combinations(rewritten, 2)
    )
    return {
        "budgets": len(found),
        "refused": sum(trial.chosen is None for trial in found),
        "within 3% of the grid": sum(trial.over_the_grid <= _AS_FAST for trial in found),
        "worst over the grid": max(trial.over_the_grid for trial in found),
        "worst over a smaller budget": max([1.0, *inversions]),
        "at most 2 compiles": sum(len(trial.probes) <= 2 for trial in found),
        "most compiles": max(len(trial.probes) for trial in found),
    }


def _run_over_the_grid(case: Case, found: list[Trial], rounds: int) -> list[float]:
    """For each budget, the choice's measured time, over the fastest of the grid's that fit."""
    assert case.runs is not None
    plans = {probe.plan for trial in found for probe in (*trial.fitting, trial.chosen) if probe}
    steps = {plan: autofit.apply(case.step, plan, target="cpu:1") for plan in plans}
    samples = without_drift(sample_seconds(steps, *case.runs.arrays(case.batch_size), rounds))
    seconds = {plan: typical(times) for plan, times in samples.items()}
    return [
        seconds[trial.chosen.plan] / min(seconds[probe.plan] for probe in trial.fitting)
        for trial in found
        if trial.chosen
    ]


def run(settings: bench.Settings) -> Iterator[Row]:
    everywhere = []
    for name, make in CASES.items():
        case = make()
        found = trials(case, {})
        row, basis = figures(found), f"times estimated, bytes {bench.compiled_for(case.settings.target)}"
        if case.runs:
            everywhere += (ratios := _run_over_the_grid(case, found, settings.rounds))
            row[_RUN] = statistics.median(ratios)
        yield Row(TABLE, {"model": name}, row, basis)
    yield Row(TABLE, {"model": "all that ran"}, {_RUN: statistics.median(everywhere)}, bench.run_here())
