"""Planning at several batch sizes: the plan for one, the largest of all, and the frontier beside either."""

from collections.abc import Callable
from typing import NamedTuple

from autofit._base.errors import DoesNotFitError, InputError
from autofit.planner import _cache
from autofit.planner._batch import BatchSearch
from autofit.planner._goal import Goal, exact_techniques, precision_plans
from autofit.planner._ladder import ladder, leanest_rung
from autofit.planner._prober import Prober
from autofit.planner._propose import ranked
from autofit.planner._refusal import probes_of
from autofit.planner._results import Probe, Row
from autofit.planner._step import TargetedStep
from autofit.planner._tune import tune
from autofit.rewrite import Plan

# Runs a plan at a batch size on the attached device, and gives the seconds of one step.
Timer = Callable[[Plan, int], float]
# What a light row of the frontier may cost, over the untouched step's time.
_LIGHT_SLOWDOWN = 1.1
# How many candidates are timed.
_MEASURED = 3


def rivals(step: TargetedStep, goal: Goal, prober: Prober, chosen: Plan) -> list[Plan]:
    """The plans to time against `chosen`: the fastest few of the others that are expected to fit."""
    room = prober.room(step)
    missed = {probe.plan for probe in probes_of(step, prober) if not probe.fits}
    others = [p for p in ranked(step.costing, goal, room, prober.budget) if p not in {chosen, *missed}]
    return [plan for plan in others if step.costing.estimate(plan).working <= room(plan)][: _MEASURED - 1]


class _Way(NamedTuple):
    """One row of the frontier, before it has a batch size. With no `slowdown`, `base` is left as it is."""

    label: str
    base: Plan
    slowdown: float | None
    is_allowed: bool


class Search:
    """`slowdown` is the most time to pay for a larger batch. With a `timer`, the best few are run.

    `on_answer` is told of the choice before the frontier is estimated, which may take longer than it did.
    """

    def __init__(
        self,
        batches: BatchSearch,
        goal: Goal,
        slowdown: float,
        timer: Timer | None,
        on_answer: Callable[[Probe], None] = lambda probe: None,
    ) -> None:
        self._on_answer = on_answer
        self.batches, self.prober = batches, batches.prober
        self.goal, self.slowdown, self.timer = goal, slowdown, timer

    def fastest(self) -> tuple[Probe, list[Row]]:
        """The best plan at the batch size that the search starts from, and the frontier."""
        size = self.batches.start
        step = self.batches.step_at(size)
        probes = [tune(step, self.goal, self.prober, executable=False)]
        if self.timer:
            others = rivals(step, self.goal, self.prober, probes[0].plan)
            probes += [probe for plan in others if (probe := self.prober.probe(step, plan)).fits]
        speeds = [size / (probe.seconds or 1) for probe in probes]
        rows = [
            self._timed(Row("candidate", probe.plan, size, probe.peak_bytes, speed, compiled=True))
            for probe, speed in zip(probes, speeds)
        ]
        best = max(range(len(rows)), key=lambda i: rows[i].examples_per_second)
        rows[best] = rows[best]._replace(label="chosen")
        self._on_answer(probes[best])
        try:
            return probes[best], [*self._estimated(self._ways(light=False), size), *rows]
        except InputError:  # The step cannot be traced at another batch size, so there is no frontier.
            return probes[best], rows

    def largest(self, for_throughput: bool) -> tuple[Probe, list[Row]]:
        """The largest batch, or the row of the frontier with the most examples a second, and the frontier."""
        batches, ways = self.batches, self._ways(light=for_throughput)
        allowed = [way for way in ways if way.is_allowed]
        steps = map(batches.step_at, (batches.start, batches.multiple))
        if all(step.is_too_large(self.goal, self.prober.budget) for step in steps):
            tune(batches.step_at(batches.multiple), self.goal, self.prober, executable=False)  # This refuses.

        def merit(row: Row) -> tuple[float, float]:
            speed = row.examples_per_second
            return (speed, row.batch_size) if for_throughput else (row.batch_size, speed)

        contenders = allowed[-1:]
        if for_throughput or self.timer:
            order = sorted(self._estimated(allowed, batches.start), key=merit, reverse=True)
            contenders = [way for row in order for way in allowed if way.label == row.label] or contenders
        found: dict[Row, Probe] = {}
        for way in contenders:
            try:
                probe = batches.largest(way.base, way.slowdown)
            except DoesNotFitError:
                if not found and way is contenders[-1]:
                    raise
                continue
            found[self._timed(batches.compiled_row(way.label, probe))] = probe
            if len(found) == (_MEASURED if self.timer else 1):
                break

        best, labels = max(found, key=merit), [way.label for way in ways]
        self._on_answer(found[best])
        rest = [way for way in ways if way.label not in {row.label for row in found}]
        rows = [*found, *self._estimated(rest, best.batch_size, best.plan)]
        return found[best], sorted(rows, key=lambda row: labels.index(row.label))

    def _ways(self, light: bool) -> list[_Way]:
        lean = " + ".join(dict.fromkeys(t.part_of or t.name for t in exact_techniques(whole_batch=True)))
        ways = []
        for base in precision_plans():
            is_allowed = base in self.goal.bases
            for rung in self._rungs(base, light):
                label = "" if rung == Plan() else f"{rung.describe()} + "
                ways.append(_Way(rung.describe(), rung, None, is_allowed))
                if light and base == Plan() and self.slowdown > _LIGHT_SLOWDOWN:
                    ways.append(_Way(f"{label}light {lean}", rung, _LIGHT_SLOWDOWN, is_allowed))
                ways.append(_Way(f"{label}{lean}", rung, self.slowdown, is_allowed))
        return ways

    def _rungs(self, base: Plan, every: bool) -> list[Plan]:
        """The placements that get rows. The last leaves the most room for a batch."""
        costing = self.batches.step_at(self.batches.start).costing
        leanest = leanest_rung(costing, self.goal, base, self.slowdown)
        others = ladder(costing, self.goal, base) if every else [base]
        return [*(rung for rung in others if rung != leanest), leanest]

    def _estimated(self, ways: list[_Way], near: int, chosen: Plan | None = None) -> list[Row]:
        """The rows are cached. They follow from the step, and from the compile that was chosen."""
        batches, step = self.batches, self.batches.step_at(near)
        seen = [
            (probe.plan, probe.batch_size, probe.peak_bytes) for probe in self.prober.probes if probe.fits
        ][-1:]
        key = (
            "rows",
            *step.identity,
            near,
            batches.start,
            batches.multiple,
            batches.ceiling,
            self.prober.budget,
            ways,
            seen,
            chosen,
        )
        if (stored := _cache.load(key)) is not None:
            return [Row(label, Plan.from_dict(plan), *figures) for label, plan, *figures in stored]
        rows = [row for way in ways if (row := self._row(way, near, chosen))]
        _cache.store(key, [(row.label, row.plan.to_dict(), *row[2:]) for row in rows])
        return rows

    def _row(self, way: _Way, near: int, chosen: Plan | None) -> Row | None:
        """A rough plan can fall far short of a full search's, so `chosen`'s cuts are tried too."""
        batches = self.batches
        plans = [batches.plan_at(way.base, way.slowdown, near, roughly=True)]
        if chosen and way.slowdown:
            names = (name for t in exact_techniques(whole_batch=True) for name in t.defaults)
            alike = way.base.replace(**{name: getattr(chosen, name) for name in names})
            plans += [alike] if batches.step_at(near).costing.is_within(alike, way.slowdown) else []
        rows = (batches.estimated_row(way.label, plan, near) for plan in plans)
        return max(filter(None, rows), key=lambda row: row.batch_size, default=None)

    def _timed(self, row: Row) -> Row:
        if self.timer is None:
            return row
        seconds = self.timer(row.plan, row.batch_size)
        return row._replace(examples_per_second=row.batch_size / seconds, measured=True)
