"""The largest size that one way to train reaches: by the estimates, and then by the compiler."""

import dataclasses
import math
from collections.abc import Callable

from autofit._base.errors import DoesNotFitError
from autofit.planner._confirm import confirmed, tune
from autofit.planner._largest import GRAIN, Size, largest
from autofit.planner._options import Option, Options
from autofit.planner._prober import Prober
from autofit.planner._results import Probe
from autofit.planner._step import TargetedStep
from autofit.rewrite import Plan, Technique

# How finely a size is found before any plan is searched for.
_ROUGH = 0.25
# The few leanest plans at one size serve those within this factor.
_RIVALS, _REACH = 3, 1.5
# The chance of a fit to aim for: at first, after one miss, and so on. With a fit in hand, a miss is cheap.
_CHANCES, _WITH_A_FIT = (0.5, 0.55, 0.8, 0.95), 0.35
# Plans are compared by the bytes that they keep to with this chance, which favours one that was compiled.
_CAUTIOUS = 0.75
# A plan that takes this share of the budget leaves no room for a faster one.
_NEARLY_FULL = 0.9
# Another compile must promise a size that is larger by the first factor, or after a few by the second.
_FEW_COMPILES, _GROWTH, _LATE_GROWTH = 4, 1.015, 1.1


@dataclasses.dataclass
class Maximizer:
    """Makes `size` as large as fits, with the techniques that `uses` picks added to `base`.

    Attributes:
      slowdown: The most time to pay, over the untouched step's at the same size, or None for any.
    """

    size: Size
    prober: Prober
    base: Plan
    uses: Callable[[Technique], bool]
    slowdown: float | None
    _searched: dict[int, list[Option]] = dataclasses.field(
        default_factory=dict
    )  # The lean options at a size.
    _looks: list[int] = dataclasses.field(default_factory=list)
    _probes: dict[int, Probe] = dataclasses.field(default_factory=dict)

    def estimated(self, chance: float = 0.5) -> int:
        """The largest size that fits with that `chance`, or 0. It is at least one that has fitted."""

        def roughly(value: int) -> float:
            options = self._options(self.size.step_at(value))
            return self.prober.calibration.bytes(options.any_within(options.room_in(0)))

        def bytes_at(value: int) -> float:
            if value not in self._looks:
                self._looks.append(value)
            if probe := self._probes.get(value):
                return probe.peak_bytes
            return self.prober.calibration.bytes(self.option_at(value), chance)

        size, budget = self.size, self.prober.budget
        # Sizes that were looked at before a compile may have had poor plans, which would hem the search in.
        looks = list(self._probes or self._looks)
        looks = looks or [largest(size, roughly, budget, _ROUGH, [size.start]) or size.multiple]
        low = max((value for value, probe in self._probes.items() if probe.fits), default=0)
        high = min((value for value in self._probes if value > low), default=math.inf)
        return largest(size, bytes_at, budget, GRAIN, looks, low, high)

    def option_at(self, value: int) -> Option:
        """The leanest plan at a size, as far as the compiles so far can tell."""
        step = self.size.step_at(value)
        options = self._options(step)
        near = [other for other in self._searched if 1 / _REACH <= other / value <= _REACH]
        for other in sorted(near, key=lambda other: abs(other - value))[:1]:
            # One that was just in time there may be just too slow here.
            for rival in sorted(self._searched[other], key=self._cautious_bulk)[:_RIVALS]:
                option = options.estimated(rival.plan)
                if option.bytes < math.inf and self._is_in_time(step, option):
                    return option
        lean = options.leanest(self.slowdown)
        in_time = (option for option in options.known.values() if self._is_in_time(step, option))
        unlike = {option[1:]: option for option in (*sorted(in_time, key=lambda o: -o.bulk), lean)}
        self._searched[value] = list(unlike.values())
        return min(self._searched[value], key=self._cautious_bulk)

    def compiled(self) -> Probe:
        """The probe of the largest size that the compiler confirms."""
        best = 0
        while True:
            misses = sum(not probe.fits for probe in self._probes.values())
            value = self.estimated(_WITH_A_FIT if best else _CHANCES[min(misses, len(_CHANCES) - 1)])
            growth = _GROWTH if len(self._probes) < _FEW_COMPILES else _LATE_GROWTH
            if (best and value < min(growth * best, self.size.most)) or value == best != 0:
                break
            if value:
                self._probes[value] = self.prober.probe(self.size.step_at(value), self.option_at(value).plan)
            else:
                value = self.smallest
                self._probes[value] = self._at_the_smallest(self.size.step_at(value))
            best = value if self._probes[value].fits else best
        if self._is_final(self._probes[best]):
            return self._probes[best]
        step = self.size.step_at(best)
        return confirmed(step, self._options(step), self.prober, most_compiles=1) or self._probes[best]

    def _is_final(self, lean: Probe) -> bool:
        """Otherwise a faster plan may fit the same size: room is left, or time was no object."""
        is_full = lean.peak_bytes > _NEARLY_FULL * self.prober.budget
        return len(self._probes) >= _FEW_COMPILES or (is_full and self.slowdown is not None)

    @property
    def smallest(self) -> int:
        """Of the sizes that were looked at."""
        return min(self._looks, default=self.size.start)

    def _options(self, step: TargetedStep) -> Options:
        return step.options(self.uses, self.base)

    def _cautious_bulk(self, option: Option) -> float:
        return option.bulk * self.prober.calibration.bytes(option, _CAUTIOUS) / (option.bytes or 1)

    def _is_in_time(self, step: TargetedStep, option: Option) -> bool:
        return option.plan == self.base or step.costing.is_within(option.plan, self.slowdown)

    def _at_the_smallest(self, step: TargetedStep) -> Probe:
        """Nothing is estimated to fit. The compiler has the last word, and a refusal says what would help."""
        probe = tune(step, self.prober, executable=False)
        if self._is_in_time(step, probe.option):
            return probe
        raise DoesNotFitError(
            f"Not even {self.size.name} {self.smallest} fits within {self.slowdown:g} times the untouched "
            f"step's time. It fits at an estimated {step.costing.slowdown(probe.plan):.2f} times: raise "
            "--max-slowdown.",
            probe.peak_bytes,
            self.prober.budget,
        )
