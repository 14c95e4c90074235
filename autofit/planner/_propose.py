"""Which plans are worth compiling. This works on estimates, and names no technique."""

import contextlib
import gc
import math
from collections.abc import Iterator

from autofit.planner._costing import Costing
from autofit.planner._goal import Goal, exact_techniques
from autofit.planner._ladder import climb
from autofit.rewrite import Plan, Room, in_use

# A plan must be this much faster, for each technique that needs permission, to be preferred.
_VISIBLE_GAIN = 1.05
# And this much for any technique, so that none is kept which buys nothing.
_LEAST_GAIN = 1.01
# Where the smallest plan is wanted, twice the time is worth 3.5% of the memory: that is this power of 2.
_TIME_AGAINST_SIZE = 0.05
# Besides the base, a technique is tried on top of this many of the smallest plans that are still too large,
# and at most as many of the fastest.
_PARENTS = 3
# A plan is built on only if it left less than this share of the working memory.
_SAVING = 0.97


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Planning makes millions of small objects and keeps most, so Python's cycle collector finds little.

    Its passes over them took up to half of the time, and a larger share the larger the step.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collections()
def ranked(costing: Costing, goal: Goal, room: Room, budget: float = math.inf) -> list[Plan]:
    """Those within their room, fastest first, then the others, smallest first.

    A placement whose arguments and results alone are over `budget` is passed over, unless all are.
    """
    plans = dict.fromkeys(
        plan for base in goal.bases for plan in _on_ladder(costing, goal, base, room, budget)
    )
    least_fixed = min(costing.estimate(plan).fixed for plan in plans)

    def rank(plan: Plan) -> tuple[bool, float]:
        fixed, working, seconds = costing.estimate(plan)
        over = working > room(plan)
        size = fixed - least_fixed + working
        price = size * seconds**_TIME_AGAINST_SIZE if over else seconds
        return over, price * handicap(plan)

    return sorted(plans, key=rank)


def handicap(plan: Plan) -> float:
    """What its time is multiplied by when plans are compared."""
    visible = sum(technique.changes != "nothing" or technique.uses_host for technique in in_use(plan))
    return _VISIBLE_GAIN**visible * _LEAST_GAIN ** len(in_use(plan))


def _on_ladder(costing: Costing, goal: Goal, base: Plan, room: Room, budget: float) -> Iterator[Plan]:
    """The candidates on each rung that could hold the fastest plan."""

    def fixed(plan: Plan) -> int:
        return costing.boundary(plan).total_bytes

    def fits(plan: Plan) -> bool:
        return fixed(plan) <= budget and costing.estimate(plan).working <= room(plan)

    rungs = list(climb(costing, goal, base, fits))
    rungs = [plan for plan in rungs if fixed(plan) <= budget] or [min(rungs, key=fixed)]
    leanest = min(rungs, key=lambda plan: fixed(plan) + costing.estimate(plan).working)
    fastest, most_saved = math.inf, math.inf
    for rung in sorted(rungs, key=lambda plan: costing.estimate(plan).seconds):
        _, working, seconds = costing.estimate(rung)
        if seconds >= fastest:  # Saving memory on top of it would only add time.
            return
        # The exact techniques save no more bytes on this rung than they could on one below.
        if working - most_saved > room(rung) and rung != leanest:
            continue
        plans = list(_candidates(costing, goal, rung, room))
        fastest = min([fastest, *(costing.estimate(plan).seconds for plan in plans if fits(plan))])
        if fastest == math.inf:
            most_saved = working - min(costing.estimate(plan).working for plan in plans)
        yield from plans


def _candidates(costing: Costing, goal: Goal, base: Plan, room: Room) -> Iterator[Plan]:
    """Adds each technique in turn. Recomputing, say, may be cheaper than the last halvings of a batch."""

    def working(plan: Plan) -> int:
        return costing.estimate(plan).working

    def fits(plan: Plan) -> bool:
        return working(plan) <= room(plan)

    def parents(too_large: list[Plan], children: dict[Plan, list[Plan]]) -> Iterator[Plan]:
        """The smallest, the base, and the fastest that would fit if it shrank as much as the base did.

        A smaller plan often shrinks by less, and then the next fastest is tried.
        """
        too_large = sorted(too_large, key=working)
        yield from (*too_large[:_PARENTS], base)
        least = min(children.get(base, ()), key=working, default=base)
        enough = [p for p in too_large if working(p) * working(least) <= room(p) * working(base)]
        for parent in sorted(enough, key=lambda plan: costing.estimate(plan).seconds)[:_PARENTS]:
            if parent not in children:
                yield parent
            if any(map(fits, children.get(parent, ()))):
                return

    yield base
    if fits(base):
        return
    fastest, too_large = math.inf, list[Plan]()
    for technique in exact_techniques(goal.whole_batch):
        least_slowdown = technique.least_slowdown(costing.program(Plan()))
        children: dict[Plan, list[Plan]] = {}
        for parent in parents(too_large, children):
            if least_slowdown * costing.estimate(parent).seconds >= fastest:
                continue
            children[parent] = list(technique.candidates(parent, costing, room))
            for plan in children[parent]:
                if fits(plan):
                    fastest = min(fastest, costing.estimate(plan).seconds)
                elif working(plan) < _SAVING * working(parent):
                    too_large.append(plan)
                yield plan


def leanest(costing: Costing, base: Plan, slowdown: float, roughly: bool = False) -> Plan:
    """The smallest plan for the whole batch, within `slowdown` times the untouched step's time."""
    return lean_plans(costing, base, slowdown, roughly)[0]


@_without_collections()
def lean_plans(costing: Costing, base: Plan, slowdown: float, roughly: bool = False) -> list[Plan]:
    """That plan, and then the smallest that each other way of tiling and the like can reach."""
    plans, seconds = [base], slowdown * costing.reference_seconds(base)
    for technique in exact_techniques(whole_batch=True):
        plans = [lean for plan in plans for lean in technique.leanest(plan, costing, seconds, roughly)]

    def price(plan: Plan) -> float:
        fixed, working, seconds = costing.estimate(plan)
        return (fixed + working) * seconds**_TIME_AGAINST_SIZE

    return sorted(plans, key=price)
