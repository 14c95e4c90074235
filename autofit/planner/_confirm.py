"""The fastest plan that the compiler says fits, in as few compiles as will do.

A compile has a price, as a share of the step's time. A plan that fits with some chance is then worth its time
plus that price over that chance. Compiling the one with the least, until a fit in hand has less, is the best
rule where plans are independent (Weitzman, 1979).
"""

import functools
import math
from collections.abc import Iterator

from autofit._base.errors import AutofitError
from autofit.planner import _cache
from autofit.planner._calibration import ERRATIC, Calibration
from autofit.planner._options import Option, Options
from autofit.planner._prober import Prober
from autofit.planner._refusal import Refusal, least_probe
from autofit.planner._results import Probe
from autofit.planner._step import TargetedStep
from autofit.rewrite import TECHNIQUES, Plan, Stage, in_use, placement_part

# The price of a compile. Users count on two, so a third costs more. Where that is needed anyway, the
# estimates are poor and the fit in hand may be far from the best, so later ones are at the usual price.
_PRICE, _THIRD_PRICE = 0.03, 0.08
# What a miss adds: at the first compile, and then for each compile so far, with a fit in hand and without.
_FIRST_MISS, _MISS_IN_HAND, _LATE_MISS = 0.03, 0.005, 0.1
# The options are extended in the room that a plan fits with these chances, in the same three cases.
_EVEN, _LIKELY, _SAFE = 0.45, 0.65, 0.85
# A smaller call of a step that has a plan is to take one compile, so it aims at this chance.
_NEARLY_SURE = 0.9
# A glance at the room for this chance shows whether a far faster plan is just out of reach.
_LONG_SHOT = 0.2
# After a miss, so do glances by the bare estimates, since a plan may fit where a leaner one did not.
_BLIND = (0.75, 0.9, 0.97)
# A plan with less of a chance is compiled only as a last resort.
_POSSIBLE = 0.01
# A step that fits is kept, or is the time to beat. So from this chance it is compiled first.
_UNTOUCHED = 0.025
# Past this many compiles, the estimates are of no use for this step.
_MOST_COMPILES = 8
# How many other plans are timed against the one that the estimates chose.
_RIVALS = 2
# XLA's own measures start near the size of the device, and have not been seen to save more than half.
_NEAR_CAPACITY, _LEFT_BY_XLA = 0.5, 0.5


def likeliest(step: TargetedStep, prober: Prober, chance: float = _SAFE) -> Plan:
    """The plan to use where the step cannot be compiled on its own, or is to be compiled only once."""
    options, room = step.options(), prober.room(step, chance)
    base = options.base
    is_kept = step.settings.keeps_a_fit and base.working <= room(base.plan)
    return base.plan if is_kept else options.fastest(room).plan


def _as_served(step: TargetedStep, prober: Prober, larger: Probe) -> Plan | None:
    """If the plan that fitted a larger call serves this one too: that, or a faster one that is nearly sure.

    A run with buckets of lengths waits for the compiles of each, and spends little of its time in any.
    """
    if placement_part(step.base) not in (Plan(), placement_part(larger.plan)):
        return None
    try:
        again = Option.of(step.costing, step.adapted(larger.plan))
    except AutofitError:  # A short last batch may not split as the others do.
        return None
    if again.bytes > larger.model_bytes or larger.peak_bytes > prober.budget:
        return None
    if step.settings.keeps_a_fit and again.plan == step.base:
        return again.plan
    sure = Option.of(step.costing, likeliest(step, prober, _NEARLY_SURE))
    is_kept = step.settings.keeps_a_fit and sure.plan == step.base
    fits = sure.working <= prober.room(step, _NEARLY_SURE)(sure.plan)
    return sure.plan if fits and (is_kept or sure.price < again.price) else again.plan


def tune(
    step: TargetedStep,
    prober: Prober,
    executable: bool,
    known: Plan | None = None,
    larger: Probe | None = None,
) -> Probe:
    """The probe of the chosen plan. With `executable`, `prober` holds its executable too.

    `known` is a plan that fitted this very step before, and is taken if it still does. `larger` is the
    choice for the same step on larger arguments.
    """
    if step.is_too_large(prober.budget):
        raise Refusal(step, prober)
    # A stored plan is only the first to be probed, so its key need not be complete.
    key = ("plan", *step.identity, prober.budget)
    stored = prober.peers.common(known.to_dict() if known else _cache.load(key))
    if not stored and larger and (served := _as_served(step, prober, larger)):
        stored = served.to_dict()
    if stored and (probe := prober.probe(step, Plan.from_dict(stored), fresh=executable)).fits:
        return probe
    while True:
        probe = confirmed(step, step.options(), prober) or _last_resort(step, prober)
        # A figure from the cache is checked on the executable that will run.
        if executable and not prober.built(step, probe.plan):
            probe = prober.probe(step, probe.plan, fresh=True)
        if probe.fits:
            if all(seen.memory.sized for seen in prober.probes):
                _cache.store(key, probe.plan.to_dict())
            return probe


def confirmed(
    step: TargetedStep, options: Options, prober: Prober, most_compiles: int = _MOST_COMPILES
) -> Probe | None:
    """The best of the step's probes, once no further one is worth its compile."""
    kept = options.base.plan if step.settings.keeps_a_fit else None
    for compiles_left in range(most_compiles, -1, -1):
        tried = prober.probes_of(step)
        options.missed = [probe.option for probe in tried.values() if not probe.fits]
        fits = [probe for probe in tried.values() if probe.fits]
        best = min(fits, key=lambda probe: (probe.plan != kept, probe.option.price), default=None)
        if not compiles_left or (best and best.plan == kept):
            break
        if (
            option := _worth_compiling(step, options, prober, best.option.price if best else math.inf)
        ) is None:
            break
        prober.probe(step, option.plan)
    return best


def _worth_compiling(step: TargetedStep, options: Options, prober: Prober, in_hand: float) -> Option | None:
    """`in_hand` is the price of the best fit so far."""
    tried = [probe.option for probe in prober.probes_of(step).values()]
    own_price = _THIRD_PRICE if len(tried) == 2 else _PRICE
    if in_hand < math.inf:
        miss_price, aim = _MISS_IN_HAND * len(tried), _EVEN if len(tried) < 2 else _LIKELY
    else:
        miss_price, aim = (_LATE_MISS * len(tried), _SAFE) if tried else (_FIRST_MISS, _LIKELY)

    # After three compiles, a fit in hand gives way only to a plan that is likely to fit too.
    least_chance = _LIKELY if in_hand < math.inf and len(tried) > 2 else _POSSIBLE

    def markup(chance: float) -> float:
        return 1 + own_price + miss_price * (1 / chance - 1)

    def worth(option: Option) -> float:
        chance = prober.calibration.chance(option, prober.budget)
        is_possible = chance >= least_chance and step.floor_bytes(option.plan) <= prober.budget
        return (
            option.price * markup(chance) if is_possible and not any(map(option.is_like, tried)) else math.inf
        )

    def to_beat() -> float:
        return min(in_hand, *map(worth, options.known.values()))

    if worth(options.base) < math.inf and prober.calibration.chance(options.base, prober.budget) > _UNTOUCHED:
        return options.base
    options.fastest(prober.room(step, aim), in_hand / markup(aim))
    options.any_within(prober.room(step, _LONG_SHOT), to_beat() / markup(_LONG_SHOT))
    for chance in _BLIND if options.missed else ():
        options.any_within(prober.room(step, chance, Calibration()), to_beat() / markup(ERRATIC * chance))
    if to_beat() == math.inf:
        options.leanest()
    best = min(options.known.values(), key=worth)
    return best if worth(best) < in_hand else None


def _last_resort(step: TargetedStep, prober: Prober) -> Probe:
    """Some plans are compiled before a refusal, whatever their estimates. Exact ones come first.

    The leanest does not depend on the budget, so a budget that it meets is never refused. Nor is one that the
    step meets as plain `jax.jit` would compile it.
    """
    exact, leanest = (
        step.options(lambda technique: not technique.tolerance).leanest(),
        step.options().leanest(),
    )
    always = [exact.plan, _as_under_jit(step, step.base), leanest.plan]

    def plans() -> Iterator[Plan]:
        yield from always[:2]
        least = least_probe(step, prober)
        if (
            least
            and _NEAR_CAPACITY * step.target.capacity_bytes < least.peak_bytes < prober.budget / _LEFT_BY_XLA
        ):
            yield _as_under_jit(step, least.plan)
        yield always[2]

    for plan in plans():
        is_new = plan not in prober.probes_of(step) and step.floor_bytes(plan) <= prober.budget
        if is_new and (probe := prober.probe(step, plan)).fits:
            return probe
    raise Refusal(step, prober, always)


def _as_under_jit(step: TargetedStep, plan: Plan) -> Plan:
    """`plan` with the compiler's own measures on, if the target's has any."""
    other = plan.replace(**{t.settings[0]: True for t in TECHNIQUES if t.stage is Stage.COMPILER})
    options = functools.partial(step.lowering.options, platform=step.target.platform)
    return plan if options(other) == options(plan) else other


def rivals(step: TargetedStep, prober: Prober, chosen: Probe) -> list[Plan]:
    """The plans to time against `chosen`: the base if it fits, and the fastest few that are expected to."""
    options, room = step.options(), prober.room(step, 0.5)
    options.fastest(room)
    tried = [probe.option for probe in prober.probes_of(step).values()]
    others = [
        o for o in options.known.values() if o.working <= room(o.plan) and not any(map(o.is_like, tried))
    ]
    # Two settings of the same techniques differ less than the estimates may be wrong by.
    kinds = {frozenset(in_use(o.plan)): o.plan for o in sorted(others, key=lambda option: -option.price)}
    base = prober.probes_of(step).get(step.base)
    beaten = [step.base] if base and base.fits and chosen.plan != step.base else []
    return [*beaten, *sorted(kinds.values(), key=lambda plan: options.known[plan].price)][:_RIVALS]
