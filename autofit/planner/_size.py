"""The largest value of a size other than the batch's, such as a sequence's length.

Memory need not be a line in such a size: attention's scores grow with its square, until a plan tiles them.
So the leanest plan is found afresh at each size, and a parabola through the nearest estimates says where
to look next. Only a size at which the estimates meet the budget is compiled, and each compile corrects them.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping

import numpy as np

from autofit._base.errors import DoesNotFitError, InputError
from autofit.planner._goal import Goal
from autofit.planner._ladder import leanest_rung
from autofit.planner._prober import Prober
from autofit.planner._propose import leanest, ranked
from autofit.planner._results import Probe
from autofit.planner._step import TargetedStep
from autofit.planner._tune import tune
from autofit.rewrite import Plan, in_use

MAX_SIZE = 2**24
# A size is a multiple of the largest power of two within this share of it, so that tiles can divide it.
_GRAIN = 1 / 50
# The share of the room to aim for, before and after a compile has corrected the estimates.
_BLIND_AIM, _AIM = 0.97, 0.995
# From the second miss on, each lowers the aim by this factor.
_CAUTION = 0.97
# After this many compiles, another must promise a size that is larger by the factor.
_FEW_COMPILES, _WORTHWHILE_GROWTH = 4, 1.05
# A last compile, of a roomier plan at the size found, must promise to be this much faster.
_WORTHWHILE_SPEEDUP = 1.02
# The parabola is followed this many times in a row, and then the search bisects.
_JUMPS = 4
# The most that one jump multiplies the size by. A line through two small sizes says little of a vast one.
_LONGEST_JUMP = 32
# From this share of the budget up, the parabola is believed when it says that the next size is too large.
_NEARLY_FULL = 0.95
# A parabola through points on a line bends by its rounding, and its roots are then far off.
_NOISE_BYTES = 0.01


@dataclasses.dataclass
class SizeSearch:
    """Maximises the size `name`, from `start`.

    Attributes:
      step_at: The step at a size. It remembers its answers.
      honoured: Given a size and what it is a multiple of, the size that the step really gets.
      slowdown: The most time to pay, over the untouched step's at the same size, or None for any.
      limit: Why no larger size could be tried, if something other than memory stopped the search.
    """

    name: str
    step_at: Callable[[int], TargetedStep]
    honoured: Callable[[int, int], int]
    start: int
    goal: Goal
    slowdown: float | None
    prober: Prober
    limit: str = ""
    _plans: dict[int, Plan] = dataclasses.field(default_factory=dict)  # The leanest at each size looked at.
    _probes: dict[int, Probe] = dataclasses.field(default_factory=dict)
    _too_large: int = MAX_SIZE + 1
    _multiple: int = 1

    def largest(self) -> Probe:
        """The probe of the largest size that the compiler confirms."""
        self._check_that_it_matters()
        self._look_at(self.start)
        best = 0
        while (size := self._by_estimate(best)) != best or not best:
            if best and len(self._probes) >= _FEW_COMPILES and size < _WORTHWHILE_GROWTH * best:
                break
            if not size:
                size = self.smallest
                self._probes[size] = self._at_the_smallest()
                self._too_large = max(self._too_large, size + 1)
            else:
                self._probes[size] = self.prober.probe(self.step_at(size), self._plans[size])
            if self._probes[size].fits:
                best = size
            else:
                self._too_large, self.limit = size, ""
        if self._after(best) < self._too_large:
            self.limit = ""
        return self._fastest(self.step_at(best), self._probes[best])

    @property
    def smallest(self) -> int:
        """The smallest size that was looked at."""
        return min(self._plans)

    def _check_that_it_matters(self) -> None:
        sizes = {max(self.start // 2, 1), self.start, 2 * self.start}
        first = self.step_at(self.start).captured.fingerprint
        if all(
            self._traces(n) and self.step_at(n).captured.fingerprint == first for n in sorted(sizes)[::-1]
        ):
            raise InputError(
                f"The step is the same at {self.name} {self.start} as at {2 * self.start}, so there is "
                f"nothing to maximise. Use `{self.name}` in the shapes that example_args gives."
            )

    def _by_estimate(self, best: int) -> int:
        """The largest size that is predicted to fit, and at least `best`, which is known to."""
        budget = self.prober.budget
        for jumps in itertools.count():
            known = {size: self._predict(size) for size in self._plans}
            below = max([best, *(n for n in known if known[n] <= budget and n < self._too_large)])
            above = min([self._too_large, *(n for n in known if n > below)])
            first, last = self._after(below), self._rounded(above - 1)
            if first > last:
                break
            guess = _crossing(known, budget, below, above)
            if below and guess < first and known[below] >= _NEARLY_FULL * budget:
                break
            if jumps >= _JUMPS:
                guess = math.sqrt(first * last)
            guess = min(guess, last, _LONGEST_JUMP * (below or last))
            self._look_at(max(self._rounded(guess), first))
        return below

    def _predict(self, size: int) -> float:
        """The compiled bytes at a size, or else the corrected estimate with a margin."""
        if size in self._probes:
            return self._probes[size].peak_bytes
        misses = sum(not probe.fits for probe in self._probes.values())
        aim = _AIM * _CAUTION ** max(misses - 1, 0) if self._probes else _BLIND_AIM
        step, plan = self.step_at(size), self._plans[size]
        fixed = step.costing.estimate(plan).fixed
        return fixed + (self.prober.predict(step, plan) - fixed) / aim

    def _look_at(self, size: int) -> None:
        """Plans for `size`, or learns why the config cannot give it."""
        try:
            step = self.step_at(size)
        except InputError as error:
            return self._avoid(size, error)
        if (real := self.honoured(size, self._grain(size))) < size:
            self._too_large = real + 1
            self.limit = f"example_args stops growing at {self.name} {real:,}, so no more could be tried."
            return None if self._plans else self._look_at(real)
        self._plans[size] = self._leanest(step)
        return None

    def _avoid(self, size: int, error: InputError) -> None:
        """A model may need a multiple of its block, as the default is, or it may have a longest input."""
        if size % self.start and self._traces(math.ceil(size / self.start) * self.start):
            divisors = (
                n for n in range(self._multiple, self.start + 1, self._multiple) if not self.start % n
            )
            self._multiple = next(n for n in divisors if size % n)
        else:
            self._too_large = size
            self.limit = f"No larger {self.name} could be tried. At {size:,}: {error}"

    def _traces(self, size: int) -> bool:
        try:
            self.step_at(size)
        except InputError:
            return False
        return True

    def _grain(self, size: float) -> int:
        return math.lcm(2 ** int(math.log2(max(_GRAIN * size, 1))), self._multiple)

    def _rounded(self, size: float) -> int:
        return int(size) // self._grain(size) * self._grain(size)

    def _after(self, size: int) -> int:
        """The next round size. The grain may double on the way there."""
        near = self._rounded(size) + self._grain(size)
        return math.ceil(near / self._grain(near)) * self._grain(near)

    def _is_fast_enough(self, step: TargetedStep, plan: Plan) -> bool:
        return step.costing.is_within(plan, self.slowdown)

    def _leanest(self, step: TargetedStep) -> Plan:
        costing = step.costing
        bases = tuple(leanest_rung(costing, self.goal, base, self.slowdown) for base in self.goal.bases)
        plans = ranked(costing, Goal(bases, self.goal.whole_batch), lambda _: 0)
        if self.slowdown is None or self._is_fast_enough(step, plans[0]):
            return plans[0]
        plans = [plan for plan in plans if self._is_fast_enough(step, plan)]
        sliced = [p for p in plans if all(t.slices_batch or t.changes != "nothing" for t in in_use(p))]
        plans += [leanest(costing, plan, self.slowdown) for plan in dict.fromkeys((*bases, *sliced[:1]))]
        return min(plans, key=lambda plan: costing.estimate(plan).working)

    def _at_the_smallest(self) -> Probe:
        """Nothing is predicted to fit. The compiler has the last word, and a refusal says what would help."""
        step = self.step_at(self.smallest)
        probe = tune(step, self.goal, self.prober, executable=False)
        if probe.plan in self.goal.bases or self._is_fast_enough(step, probe.plan):
            return probe
        raise DoesNotFitError(
            f"Not even {self.name} {self.smallest} fits within {self.slowdown:g} times the untouched step's "
            f"time. It fits at an estimated {step.costing.slowdown(probe.plan):.2f} times: raise "
            "--max-slowdown, or leave it out.",
            self.prober.predict(step, self._plans[self.smallest]),
            self.prober.budget,
        )

    def _fastest(self, step: TargetedStep, lean: Probe) -> Probe:
        """A round size leaves some room, which a faster plan may use."""
        room, estimate = self.prober.room(step, _AIM), step.costing.estimate
        plan = ranked(step.costing, self.goal, room, self.prober.budget)[0]
        is_faster = _WORTHWHILE_SPEEDUP * estimate(plan).seconds < estimate(lean.plan).seconds
        if not is_faster or estimate(plan).working > room(plan):
            return lean
        probe = self.prober.probe(step, plan)
        return probe if probe.fits and probe.seconds < lean.seconds else lean


def _crossing(known: Mapping[int, float], budget: int, below: int, above: int) -> float:
    """The size between `below` and `above` at which a parabola through the `known` bytes meets the budget."""
    if len(known) == 1:
        return 2 * below or above / 2
    nearest = sorted(known, key=lambda n: (n not in (below, above), abs(known[n] - budget)))[:3]
    curve = np.polynomial.Polynomial.fit(nearest, [known[n] - budget for n in nearest], len(nearest) - 1)
    curve = curve.trim(_NOISE_BYTES)
    roots = [
        root.real for root in map(complex, curve.roots()) if not root.imag and below <= root.real <= above
    ]
    return min(roots, default=above if curve(below) <= 0 else below)
