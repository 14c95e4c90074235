"""The plans that one step could have, with their estimated bytes and seconds. It names no technique.

Each technique offers series of settings, from mild to lean, and a plan takes at most one from each. That set
does not depend on the budget. It is too large to estimate whole, so a query walks to the part that it needs:

    for technique in techniques:
        for setting near the mildest that fits, for as long as the result improves:
            result = the plan with that setting, and each later technique off or at its mildest that fits
        plan = the plan with the setting that gave the best result

This is a rollout (Bertsekas, Tsitsiklis and Wu, 1997), so its cost is the sum of the techniques' and not
their product. It can miss a plan whose neighbours are all worse. What any walk estimated stays known.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from autofit._base.errors import CannotSplitError
from autofit.planner._costing import Costing
from autofit.rewrite import Plan, Series, Technique, in_use

# The estimated working memory that a plan may have. It is negative if the arguments alone are too large.
Room = Callable[[Plan], float]

# A plan must be this much faster for each technique that it uses, so that none is kept which buys nothing.
# One that needs the user's permission must gain more.
_HANDICAP, _PERMITTED_HANDICAP = 1.005, 1.05
# Where the smallest plan is wanted, twice the time is worth 3.5% of the memory: that is this power of 2.
_TIME_AGAINST_SIZE = 0.05
# A walk goes on only for a result that is better by this factor.
_PROGRESS = 1.005
# Under a limit on time the leanest plan is seldom far above the least memory there is, so the room grows
# from there by at most the first factor at a time, until the answer is known to within the second.
_CLIMB, _RESOLUTION = 1.6, 1.025
# Differences in memory under this share of the arguments' are not worth looking for.
_NEGLIGIBLE = 0.003


class Option(NamedTuple):
    """A plan with its `Estimate`, and the number of devices that it runs on."""

    plan: Plan
    fixed: float
    working: float
    seconds: float
    devices: int = 1

    @classmethod
    def of(cls, costing: Costing, plan: Plan) -> "Option":
        return cls(plan, *costing.estimate(plan), costing.device_count(plan))

    @classmethod
    def filling(cls, costing: Costing, plan: Plan, budget: float) -> "Option":
        """`plan` if it took all of `budget`. Only its placement is rewritten."""
        fixed = costing.boundary(plan).total_bytes
        return cls(plan, fixed, max(budget - fixed, 0), 0, costing.device_count(plan))

    @property
    def bytes(self) -> float:
        return self.fixed + self.working

    @property
    def price(self) -> float:
        """What plans that fit are compared by."""
        return self.seconds * math.prod(
            _PERMITTED_HANDICAP if t.needs else _HANDICAP for t in in_use(self.plan)
        )

    @property
    def bulk(self) -> float:
        """What plans are compared by where the smallest is wanted."""
        return self.bytes * self.seconds**_TIME_AGAINST_SIZE * _HANDICAP ** len(in_use(self.plan))

    def is_like(self, other: "Option") -> bool:
        """Equal estimates come from equal graphs, as when a setting changes nothing."""
        return self[1:] == other[1:]


class Options:
    """`base` with any of `techniques` added.

    Attributes:
      known: Every option that has been estimated.
      missed: Those that the compiler found too large, whatever their estimates say.
    """

    def __init__(self, costing: Costing, base: Plan, techniques: Iterable[Technique]) -> None:
        self._costing = costing
        # Where the arguments live, and in what precision, decides what is left for the others to do.
        self.techniques = sorted(techniques, key=lambda technique: not technique.is_visible)
        self.known: dict[Plan, Option] = {}
        self.missed: list[Option] = []
        self.base = self.estimated(base)
        self._series: dict[tuple[Technique, Plan], list[Series]] = {}
        self._speedups: dict[Technique, float] = {}

    def fastest(self, room: Room, seconds: float = math.inf) -> Option:
        """The fastest within `room`, or else the smallest. None that takes over `seconds` is pursued."""
        walk = _Walk(self, room, seconds)
        return min(walk.rollout(), *self.known.values(), key=walk.rank)

    def any_within(self, room: Room, seconds: float = math.inf) -> Option:
        """The first that is found within `room` and `seconds`, or else a small one, in few estimates."""
        return _Walk(self, room, seconds, takes_any=True).completed(self.base, self.techniques)

    def leanest(self, slowdown: float | None = None) -> Option:
        """The smallest that takes at most `slowdown` times the untouched time."""
        lean = _Walk(self, self.room_in(0)).rollout()
        seconds = (slowdown or math.inf) * self._costing.reference_seconds(lean.plan)
        too_little = max(lean.working, _NEGLIGIBLE * lean.fixed, 1)
        while not lean.seconds <= seconds:
            in_time = (option for option in self.known.values() if option.seconds <= seconds)
            best = min(in_time, key=lambda option: option.bulk, default=self.base)
            enough = best.bytes - lean.fixed
            if enough <= _RESOLUTION * too_little + _NEGLIGIBLE * lean.fixed:
                return best
            aim = min(math.sqrt(too_little * enough), _CLIMB * too_little)
            found = _Walk(self, self.room_in(lean.fixed + aim), seconds, takes_any=True).rollout()
            if found.seconds > seconds or found.bulk >= best.bulk or found.bytes > lean.fixed + aim:
                too_little = aim
        return lean

    def room_in(self, budget: float) -> Room:
        """If the estimates were exact."""
        return lambda plan: budget - self._costing.boundary(plan).total_bytes

    def estimated(self, plan: Plan) -> Option:
        try:
            return self.known.setdefault(plan, Option.of(self._costing, plan))
        except CannotSplitError:
            return Option(plan, math.inf, math.inf, math.inf)

    def series(self, technique: Technique, parent: Option) -> list[Series]:
        if (key := (technique, parent.plan)) not in self._series:
            self._series[key] = [s for s in technique.options(parent.plan, self._costing) if s.settings]
            self._speedups.setdefault(technique, 1.0)
        return self._series[key]

    def extended(self, parent: Option, technique: Technique, series: Series, index: int) -> Option:
        child = self.estimated(parent.plan.replace(**series.settings[index]))
        if child.is_like(parent) and child != parent:
            self.known.pop(child.plan, None)  # The setting changes nothing, and no plan should name it.
        if child.seconds < self._speedups[technique] * parent.seconds:
            self._speedups[technique] = child.seconds / parent.seconds
        return child

    def least_slowdown(self, techniques: Sequence[Technique]) -> float:
        """Each is trusted to save no more time than it has been seen to. One not yet tried may save all."""
        return math.prod(self._speedups.get(technique, 0.0) for technique in techniques)


class _Walk:
    """One query. With `takes_any`, it ends at the first plan within `room` and `seconds`."""

    def __init__(
        self, options: Options, room: Room, seconds: float = math.inf, takes_any: bool = False
    ) -> None:
        self._options, self._room, self._seconds, self._takes_any = options, room, seconds, takes_any
        self._best_price = math.inf
        # Whether a technique beat leaving it off, when both were last tried. It is then taken to do so again.
        self._helped: dict[Technique, bool] = {}

    def rollout(self) -> Option:
        """The best result that was met."""
        parent = best = self._options.base
        for i, technique in enumerate(self._options.techniques):
            later, results = self._options.techniques[i + 1 :], dict[Option, Option]()
            if self._is_hopeless(parent, [technique, *later]):
                break
            for series in self._series(technique, parent):
                self._along(parent, technique, series, later, results)
            self._helped.clear()
            results[parent] = self.completed(parent, later)
            parent = min(results, key=lambda option: self.rank(results[option]))
            best = min(best, results[parent], key=self.rank)
        return best

    def completed(self, option: Option, techniques: Sequence[Technique]) -> Option:
        """The best result of adding `techniques`, each at its mildest setting that fits or not at all."""
        if self._fits(option) and option.seconds <= self._seconds:
            self._best_price = 0 if self._takes_any else min(self._best_price, option.price)
        if not techniques or self._is_hopeless(option, techniques):
            return option
        technique, *later = techniques
        if technique.spends_memory:  # Only the rollout tries it.
            return self.completed(option, later)
        without = functools.cache(lambda: self.completed(option, later))
        if self._helped.get(technique) is False and self._fits(without()):
            return without()
        if (child := self._first_try(option, technique)) is None:
            return without()
        result = self.completed(child, later)
        # What is too large with the technique would be larger without it, and only perhaps faster.
        is_settled = self._helped.get(technique) if self._fits(result) else not self._is_hopeless(result, [])
        if is_settled:
            return min(option, result, key=self.rank)
        if later and not self._fits(option) and self._fits(without()):
            self._helped[technique] = self.rank(result) < self.rank(without())
        return min(without(), result, key=self.rank)

    def _series(self, technique: Technique, parent: Option) -> list[Series]:
        found = self._options.series(technique, parent)
        return [s for s in found if s.most_room == math.inf or self._room(parent.plan) <= s.most_room]

    def _first_try(self, parent: Option, technique: Technique) -> Option | None:
        """The mildest setting that fits, in the likeliest series. None if it changes nothing."""
        for series in self._series(technique, parent)[:1]:
            child = self._options.extended(
                parent, technique, series, self._mildest(parent, technique, series)
            )
            if child.bytes < math.inf and not child.is_like(parent):
                return child
        return None

    def rank(self, option: Option) -> tuple[bool, bool, float]:
        """The fastest that fits comes first, and then the smallest."""
        fits = self._fits(option)
        return not fits, not fits and option.seconds > self._seconds, option.price if fits else option.bulk

    def _along(
        self,
        parent: Option,
        technique: Technique,
        series: Series,
        later: Sequence[Technique],
        results: dict[Option, Option],
    ) -> None:
        """Adds to `results` those of the settings on both sides of the mildest that fits."""

        def visit(index: int) -> tuple[Option, Option]:
            child = self._options.extended(parent, technique, series, index)
            if child.bytes == math.inf or child.is_like(parent):
                return child, child
            child = next(filter(child.is_like, results), child)
            if child not in results:
                results[child] = self.completed(child, later)
            return child, results[child]

        start = self._mildest(parent, technique, series)
        child, result = visit(start)
        # One that saves nothing by itself must first show that it helps the later techniques.
        saves_nothing = parent.bytes / _PROGRESS < child.bytes < math.inf and not self._fits(parent)
        if saves_nothing and not self._improves(result, self.completed(parent, later)):
            return
        for index in range(start + series.stride, len(series.settings), series.stride):
            if self._is_hopeless(child, [technique, *later]):
                break
            before, (child, result) = result, visit(index)
            if not self._improves(result, before):
                break

        child, result = visit(start)
        stride = series.stride if later else 1  # With no technique to follow, only a near one could fit.
        for index in range(start - stride, -1, -stride):
            before, (child, result) = result, visit(index)
            may_gain = later and self._is_worth_relaxing(parent, child, result)
            if not may_gain and not self._improves(result, before):
                break

    def _is_worth_relaxing(self, parent: Option, child: Option, result: Option) -> bool:
        """A milder setting saves at most the time that `child`'s adds, and leaves the rest more to do."""
        if child.bytes == math.inf or self._is_hopeless(child, []):
            return not self._is_hopeless(parent, [])
        return self._fits(result) and _PROGRESS * parent.price * result.price < self._best_price * child.price

    def _mildest(self, parent: Option, technique: Technique, series: Series) -> int:
        """The place of the first setting that fits by itself, or else of one that is made for the room."""
        last = len(series.settings) - 1

        def child(index: int) -> Option:
            return self._options.extended(parent, technique, series, index)

        def first_within(room: float) -> int:
            return next((i for i, aim in enumerate(series.aims) if aim <= room), last)

        if not series.aims:
            if not self._fits(child(last)):
                return last
            return next(index for index in range(last + 1) if self._fits(child(index)))
        index = 0
        for _ in range(2):  # The room depends a little on the setting.
            room = self._room(parent.plan.replace(**series.settings[index]))
            index = first_within(room)
        while series.stride == 1 and index < last and not self._fits(child(index)):
            aim = series.aims[index] - (child(index).working - room)
            leaner = max(first_within(aim), index + 1)
            if aim <= 0 or _PROGRESS * child(leaner).working > child(index).working:
                break
            index = leaner
        return index

    def _fits(self, option: Option) -> bool:
        is_ruled_out = option.bytes == math.inf or any(map(option.is_like, self._options.missed))
        return not is_ruled_out and option.working <= self._room(option.plan)

    def _is_hopeless(self, option: Option, techniques: Sequence[Technique]) -> bool:
        """Whether adding `techniques` cannot make it faster than the best so far, or than the limit."""
        least = self._options.least_slowdown(techniques)
        return least * option.seconds > self._seconds or _PROGRESS * least * option.price >= self._best_price

    def _improves(self, result: Option, before: Option) -> bool:
        (*new_kind, new), (*old_kind, old) = self.rank(result), self.rank(before)
        return (new_kind, _PROGRESS * new) < (old_kind, old)
