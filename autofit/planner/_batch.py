"""The largest batch that a plan fits.

Memory is close to a line in the batch size, so each compile jumps to where the corrected estimate meets
the budget. A bracket between the largest batch seen to fit and the smallest seen not to keeps that safe
where memory is not monotonic, and falls back to bisection if the jumps keep missing.
"""

import math
from collections.abc import Callable

from autofit._base.errors import DoesNotFitError
from autofit.planner._goal import Goal
from autofit.planner._prober import Prober
from autofit.planner._propose import lean_plans, leanest
from autofit.planner._results import Probe, Row
from autofit.planner._step import TargetedStep
from autofit.planner._tune import tune
from autofit.rewrite import Plan, visible_part

MAX_BATCH = 2**24
# The search ends once a batch this much larger is known, or predicted, not to fit.
_TOLERANCE = 0.025
# In a bracket of up to this many tolerances, the line between its ends is believed, however steep.
_NARROW = 2
# The share of the budget that a jump aims for. Just under 1, most jumps land on a fit that ends the search.
_AIM = 0.993
# Tiles that do not divide a batch leave a remainder, or take another axis, and either can cost a fifth more
# memory. So a batch may be rounded down to this share of itself, to have a divisor near each of these counts.
_ROUNDING, _COUNTS = 0.985, (2, 4, 8, 16, 32, 64, 128)
# If the first plan's temporaries compile to this many times the runner-up's estimate, that is compiled too.
# The runner-up is itself likely to compile a tenth over, and must still gain 5% to be worth a compile.
_DISAPPOINTING = 1.1 * 1.05
# After this many compiles it bisects.
_JUMPS = 5
# A plan, or a slope between two compiles, still holds at up to this factor from where it was found.
_REACH = 2
# Rough plans are made at up to this many batch sizes, to come within that reach of the answer.
_GUESSES = 2
# However much of the untouched step does not grow, this share of a plan's working memory is taken to.
_LEAST_GROWING = 1 / 4
# Bytes and seconds for each example, for a step that does not grow at all.
_LEAST_SLOPE, _LEAST_SECONDS = 1e-3, 1e-15


class BatchSearch:
    """`step_at` gives the step at a batch size, and remembers it. Sizes are multiples of `multiple`.

    `honoured` gives the batch size that the step really gets when it is asked for one: its data may run out.
    """

    def __init__(
        self,
        step_at: Callable[[int], TargetedStep],
        honoured: Callable[[int], int],
        start: int,
        multiple: int,
        prober: Prober,
    ) -> None:
        self.step_at, self._honoured = step_at, honoured
        self.ceiling = MAX_BATCH
        self.start, self.multiple, self.prober = start, multiple, prober

    def _rounded(self, batch: float) -> int:
        return max(int(min(batch, self.ceiling)) // self.multiple, 1) * self.multiple

    def _divisible(self, batch: int, least: float = 0) -> int:
        """The size that can be divided in the most ways, from a little under `batch` up to it."""

        def ways(size: int) -> tuple[int, int]:
            near = sum(any(size % n == 0 for n in range(count, 2 * count)) for count in _COUNTS)
            return near, math.gcd(size, _COUNTS[-1])

        if batch == self._rounded(math.inf):
            return batch
        sizes = range(batch, math.ceil(max(_ROUNDING * batch, least)) - 1, -self.multiple)
        return max(sizes[: _COUNTS[-1]], key=ways, default=batch)

    def _line(self, plan: Plan, batch: int) -> tuple[float, float]:
        """The predicted bytes at `batch`, and per further example."""
        other = 2 * self.start if batch == self.start else self.start
        # The untouched step tells what share of the working memory grows, without rewriting it again.
        here, there = (self.step_at(size).costing.estimate(Plan()) for size in (batch, other))
        still = max(here.working - (here.working - there.working) / (batch - other) * batch, 0)
        working = self.step_at(batch).costing.estimate(plan).working
        growing = self.prober.correction(plan, working) * max(working - still, _LEAST_GROWING * working)
        slope = (here.fixed - there.fixed) / (batch - other) + growing / batch
        return self.prober.predict(self.step_at(batch), plan), max(slope, _LEAST_SLOPE)

    def estimated_row(self, label: str, plan: Plan, near: int) -> Row | None:
        """The largest batch by the corrected estimate alone, or None if the smallest is too large."""
        size, slope = self._line(plan, near)
        batch = near + (self.prober.budget - size) / slope
        if batch < self.multiple:
            return None
        batch = self._rounded(batch)
        return Row(label, plan, batch, int(size + slope * (batch - near)), self._speed(plan, near, batch))

    def _speed(self, plan: Plan, near: int, batch: int) -> float:
        small, large = (
            self.step_at(b).costing.estimate(Plan()).seconds for b in (self.start, 2 * self.start)
        )
        each = max((large - small) / self.start, _LEAST_SECONDS)
        still = max(small - each * self.start, 0)
        seconds = self.prober.seconds(self.step_at(near), plan)
        return batch / (seconds * (still + each * batch) / (still + each * near))

    def compiled_row(self, label: str, probe: Probe) -> Row:
        assert probe.batch_size is not None
        speed = self._speed(probe.plan, probe.batch_size, probe.batch_size)
        return Row(label, probe.plan, probe.batch_size, probe.peak_bytes, speed, compiled=True)

    def plan_at(self, base: Plan, slowdown: float | None, batch: int, roughly: bool = False) -> Plan:
        """`base` made as lean as `slowdown` allows, or as it is."""
        return base if slowdown is None else leanest(self.step_at(batch).costing, base, slowdown, roughly)

    def largest(self, base: Plan, slowdown: float | None) -> Probe:
        """The probe of the largest batch that the compiler confirms."""
        probe = self._largest(base, slowdown)
        assert probe.batch_size is not None
        if (real := self._honoured(probe.batch_size)) < probe.batch_size:
            self.ceiling = real
            probe = self.prober.probe(self.step_at(real), probe.plan)
        return probe if probe.fits else self._largest(base, slowdown)

    def _near_the_answer(self, base: Plan, slowdown: float | None) -> int:
        """The batch to choose a plan at. At a small one tiles cost more, and the first guess falls short."""
        near = self.start
        for _ in range(_GUESSES):
            guess = self.estimated_row("", self.plan_at(base, slowdown, near, roughly=True), near)
            if not guess or 1 / _REACH <= guess.batch_size / near <= _REACH:
                break
            near = self._divisible(guess.batch_size)
        return near

    def _largest(self, base: Plan, slowdown: float | None) -> Probe:
        near = self._near_the_answer(base, slowdown)
        plan = self.plan_at(base, slowdown, near)
        budget = self.prober.budget
        best: Probe | None = None
        low, high = 0, math.inf
        seen: list[tuple[float, float]] = []
        size, slope = self._line(plan, near)
        batch = self._divisible(self._rounded(near + (_AIM * budget - size) / slope))
        while True:
            step = self.step_at(batch)
            if best and step.captured.fingerprint == self.step_at(low).captured.fingerprint:
                return best  # The step has stopped growing with the batch size.
            plan = self._within(step, plan, slowdown)
            if step.floor_bytes(plan) > budget:
                high, (size, slope) = batch, self._line(plan, batch)
            else:
                probe = self.prober.probe(step, plan)
                if slowdown is not None and not seen:
                    probe = self._or_runner_up(step, probe, slowdown)
                    plan = probe.plan
                best, low, high = (probe, batch, high) if probe.fits else (best, low, batch)
                size, slope = probe.peak_bytes, self._line(plan, batch)[1]
                secant = (size - seen[-1][1]) / (batch - seen[-1][0]) if seen else 0
                slope = secant if 1 / _REACH < secant / slope < _REACH else slope
                seen.append((batch, size))
            if best is None and high <= self.multiple:
                raise self._nothing_fits(step, plan, slowdown)
            gap = max(math.ceil(_TOLERANCE * low / self.multiple), 1) * self.multiple
            if best and high <= low + _NARROW * gap and (over := dict(seen).get(high)):
                slope = max(slope, (over - best.peak_bytes) / (high - low))
            if best and (
                high <= low + gap or low == self._rounded(math.inf) or best.peak_bytes + slope * gap > budget
            ):
                return best
            aim = batch + (_AIM * budget - size) / slope
            if best and high < math.inf and (len(seen) >= _JUMPS or not low < aim < high):
                aim = (low + high) / 2
            batch = self._rounded(min(max(aim, low + gap), high - 1))
            batch = self._divisible(max(batch, low + self.multiple), least=low + gap)

    def _or_runner_up(self, step: TargetedStep, probe: Probe, slowdown: float) -> Probe:
        """What the estimate missed may be peculiar to the plan, as copies of a value left whole are."""

        def differences(plan: Plan) -> int:
            own, other = probe.plan.to_dict(), plan.to_dict()
            return sum(own.get(name) != other.get(name) for name in own | other)

        promise = (probe.peak_bytes - (probe.model_bytes - probe.working_bytes)) / _DISAPPOINTING
        if promise < probe.working_bytes:
            return probe
        others = lean_plans(step.costing, visible_part(probe.plan), slowdown)
        others.remove(min(others, key=differences))
        if not others or promise < step.costing.estimate(others[0]).working:
            return probe
        return min(probe, self.prober.probe(step, others[0]), key=lambda each: each.peak_bytes)

    def _within(self, step: TargetedStep, plan: Plan, slowdown: float | None) -> Plan:
        """A plan's cuts can move with the batch size, so its time is checked at each."""
        if slowdown is None or step.costing.is_within(plan, slowdown):
            return plan
        return leanest(step.costing, visible_part(plan), slowdown)

    def _nothing_fits(self, step: TargetedStep, plan: Plan, slowdown: float | None) -> DoesNotFitError:
        goal = Goal((visible_part(plan),), whole_batch=True)
        found = tune(step, goal, self.prober, executable=False)
        needed = step.costing.estimate(found.plan).seconds / (step.costing.reference_seconds(plan) or 1)
        least = min(probe.peak_bytes for probe in self.prober.probes if probe.plan == plan or probe is found)
        return DoesNotFitError(
            f"Not even batch size {step.batch_size} fits within {slowdown or 1:g} times the untouched "
            f"step's time. It fits at an estimated {needed:.2f} times: raise --max-slowdown, or pass "
            f"--batch-size {step.batch_size}.",
            least,
            self.prober.budget,
        )
