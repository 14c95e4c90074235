"""Planning at several batch sizes: the plan for one, the largest of all, and the frontier beside either."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from autofit._base.errors import DoesNotFitError
from autofit.graph import kinds
from autofit.planner._confirm import rivals, tune
from autofit.planner._largest import Size
from autofit.planner._maximize import Maximizer
from autofit.planner._options import Option
from autofit.planner._prober import Prober
from autofit.planner._results import Probe, Row
from autofit.planner._step import TargetedStep
from autofit.rewrite import TECHNIQUES, Plan, Stage, Technique, visible_part, without_placement

# Runs a plan at a batch size on the attached device, and gives the seconds of one step.
Timer = Callable[[Plan, int], float]
# What a light row of the frontier may cost, over the untouched step's time.
_LIGHT_SLOWDOWN = 1.1
# How many rows are timed.
_MEASURED = 3


@dataclasses.dataclass(eq=False)
class _Way:
    """One way to train. Its label is that of what a caller can notice, and then `suffix`."""

    maximizer: Maximizer
    suffix: str
    is_allowed: bool

    def row(self, option: Option, batch: int, peak: float, compiled: bool = False) -> Row:
        visible = visible_part(option.plan)
        words = [visible.describe()] if visible != Plan() or not self.suffix else []
        label = " + ".join(filter(None, [*words, self.suffix]))
        return Row(label, option.plan, batch, int(peak), batch / (option.seconds or 1), compiled)

    def estimated(self) -> Row | None:
        if not (batch := self.maximizer.estimated()):
            return None
        option = self.maximizer.option_at(batch)
        return self.row(option, batch, self.maximizer.prober.calibration.bytes(option))


@dataclasses.dataclass
class BatchSearch:
    """`slowdown` is the most time to pay for a larger batch. With a `timer`, the best few are run.

    `on_answer` is told of the choice before the frontier is estimated, which may take longer than it did.
    """

    batch: Size
    prober: Prober
    slowdown: float
    timer: Timer | None
    on_answer: Callable[[Probe], None]
    has_frontier: bool = True

    def fastest(self) -> tuple[Probe, list[Row]]:
        """The best plan at the batch size that the search starts from, and the frontier."""
        size, step = self.batch.start, self.batch.step_at(self.batch.start)
        probes = [tune(step, self.prober, executable=False)]
        others = rivals(step, self.prober, probes[0]) if self.timer else ()
        probes += [probe for plan in others if (probe := self.prober.probe(step, plan)).fits]
        rows = [
            self._timed(Row("candidate", p.plan, size, p.peak_bytes, size / (p.seconds or 1), compiled=True))
            for p in probes
        ]
        best = max(range(len(rows)), key=lambda i: rows[i].examples_per_second)
        rows[best] = rows[best]._replace(label="chosen")
        if not self.has_frontier:
            return probes[best], rows
        self.on_answer(probes[best])
        ways = [] if self.batch.error_at(2 * size) else self._ways(every=False)
        return probes[best], [*filter(None, map(_Way.estimated, ways)), *rows]

    def largest(self) -> tuple[Probe, list[Row]]:
        """The largest batch, or the row of the frontier with the most examples a second, and the frontier."""
        for_throughput = not self.batch.step_at(self.batch.start).settings.keeps_a_fit

        def merit(row: Row | None) -> tuple[float, float]:
            speed, size = (row.examples_per_second, row.batch_size) if row else (0, 0)
            return (speed, size) if for_throughput else (size, speed)

        steps = map(self.batch.step_at, (2 * self.batch.start, self.batch.multiple))
        if all(step.is_too_large(self.prober.budget) for step in steps):
            tune(self.batch.step_at(self.batch.multiple), self.prober, executable=False)  # This refuses.
        ways = list(self._ways(every=for_throughput))
        allowed = [way for way in ways if way.is_allowed]
        contenders = allowed[-1:]
        if for_throughput or self.timer:
            merits = {way: merit(row) for way in allowed if (row := way.estimated())}
            contenders = sorted(merits, key=merits.__getitem__, reverse=True) or contenders
        found = dict(itertools.islice(self._compiled(contenders), _MEASURED if self.timer else 1))
        best, _ = max(found.values(), key=lambda pair: merit(pair[1]))
        if not self.has_frontier:
            return best, [row for _, row in found.values()]
        self.on_answer(best)
        return best, list(filter(None, (found[way][1] if way in found else way.estimated() for way in ways)))

    def _compiled(self, ways: Sequence[_Way]) -> Iterator[tuple[_Way, tuple[Probe, Row]]]:
        """It raises the last refusal if none of `ways` fits."""
        refusals = []
        for way in ways:
            try:
                probe = way.maximizer.compiled()
            except DoesNotFitError as error:
                refusals.append(error)
                continue
            yield (
                way,
                (probe, self._timed(way.row(probe.option, probe.batch_size or 0, probe.peak_bytes, True))),
            )
        if len(refusals) == len(ways):
            raise refusals[-1]

    def _ways(self, every: bool) -> Iterator[_Way]:
        """In each precision and placement: the step as it is, and as lean as the limit on time allows."""
        step = self.batch.step_at(self.batch.start)
        roundings = [Plan().replace(**{t.settings[0]: True}) for t in TECHNIQUES if t.tolerance]
        for precision in (Plan(), *roundings):
            is_allowed = precision == step.base or (precision in roundings and step.allows(precision))
            if not is_allowed and _operand_types(step, precision) == _operand_types(step, step.base):
                continue  # Its rows would repeat the others, as for a model that is in 16 bits already.
            slowdowns = {"": None, "remat": self.slowdown}
            if every and precision == Plan() and self.slowdown > _LIGHT_SLOWDOWN:
                slowdowns = {"": None, "light remat": _LIGHT_SLOWDOWN} | slowdowns
            for base in self._placements(step, precision, every):
                for suffix, slowdown in slowdowns.items():
                    uses = _keeps_the_batch_whole if slowdown else lambda technique: False
                    maximizer = Maximizer(self.batch, self.prober, base, uses, slowdown)
                    yield _Way(maximizer, suffix, is_allowed)

    def _placements(self, step: TargetedStep, base: Plan, every: bool) -> list[Plan]:
        """Those that get rows. The last leaves the most room for a batch."""
        leanest = step.options(lambda technique: technique.moves_arguments, base).leanest(self.slowdown).plan
        others = step.ladder(base) if every else [without_placement(leanest)]
        return [*(plan for plan in others if plan != leanest), leanest]

    def _timed(self, row: Row) -> Row:
        if self.timer is None:
            return row
        seconds = self.timer(row.plan, row.batch_size)
        return row._replace(examples_per_second=row.batch_size / seconds, measured=True)


def _operand_types(step: TargetedStep, plan: Plan) -> Counter[Any]:
    products = (node for node in step.costing.program(plan).graph.walk() if node.op in kinds.PRODUCTS)
    return Counter(v.dtype for node in products for v in node.inputs)


def _keeps_the_batch_whole(technique: Technique) -> bool:
    """Microbatches make room for a batch of any size, so the largest is sought without them."""
    return not technique.is_visible and technique.stage is not Stage.MICROBATCHES
