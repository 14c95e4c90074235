"""The fastest plan that the compiler says fits, in as few compiles as will do."""

import itertools
import math
from collections.abc import Iterator

from autofit.planner import _cache
from autofit.planner._goal import Goal
from autofit.planner._prober import Prober
from autofit.planner._propose import handicap, ranked
from autofit.planner._refusal import Refusal
from autofit.planner._results import Probe
from autofit.planner._step import TargetedStep
from autofit.rewrite import TECHNIQUES, Plan, Room, precision_part

# The untouched step is compiled first unless its estimate is too high for even this much error to save it.
# The worst overestimate known is 1.4x, on a GAN with a gradient penalty.
_DOUBT, _DOUBT_WHEN_CORRECTED = 1.75, 1.3
# The share of the room to aim for, before and after a compile has corrected the estimates.
_BLIND_AIM, _AIM = 0.95, 0.985
# Compiled memory falls more slowly than its estimate, and not steadily. So from the second miss on, the next
# plan aims lower by this factor each time.
_MISSES_BEFORE_CAUTION, _CAUTION = 2, 0.88
_COMPILES_TO_IMPROVE, _MOST_COMPILES = 3, 10
# With a fit in hand, another compile must promise to be this much faster, or to do without a technique.
_WORTHWHILE_GAIN = 1.015
# A plan is not compiled if it is predicted this far over its room, and one about as small has been.
_HOPELESSLY_OVER, _ABOUT_AS_SMALL = 1.2, 1.1
# XLA's own measures start near the size of the device. Below this share of it, they cannot help a plan.
_NEAR_CAPACITY = 0.5


def estimate_only(step: TargetedStep, goal: Goal, prober: Prober) -> Plan:
    """The plan to use where the step cannot be compiled on its own."""
    return ranked(step.costing, goal, prober.room(step, _BLIND_AIM), prober.budget)[0]


def tune(
    step: TargetedStep, goal: Goal, prober: Prober, executable: bool, known: Plan | None = None
) -> Probe:
    """The probe of the chosen plan. With `executable`, `prober` holds its executable too.

    `known` is a plan that fitted this very step before, and is taken if it still does.
    """
    if step.is_too_large(goal, prober.budget):
        raise Refusal(step, goal, prober)
    # A stored plan is only the first to be probed, so its key need not be complete.
    key = ("plan", *step.identity, prober.budget, goal)
    stored = prober.peers.common(known.to_dict() if known else _cache.load(key))
    if stored and (probe := prober.probe(step, Plan.from_dict(stored), fresh=executable)).fits:
        return probe
    while True:
        probe = _search(step, goal, prober)
        # A figure from the cache is checked on the executable that will run.
        if executable and not prober.built(step, probe.plan):
            probe = prober.probe(step, probe.plan, fresh=True)
        if probe.fits:
            if all(seen.memory.sized for seen in prober.probes):
                _cache.store(key, probe.plan.to_dict())
            return probe


def _search(step: TargetedStep, goal: Goal, prober: Prober) -> Probe:
    tried: dict[Plan, Probe] = {}
    base, estimate = goal.bases[0], step.costing.estimate
    doubt = _DOUBT_WHEN_CORRECTED if prober.earlier else _DOUBT
    is_possible = step.floor_bytes(base) <= prober.budget
    if is_possible and estimate(base).working <= doubt * prober.room(step)(base):
        tried[base] = prober.probe(step, base)
        if tried[base].fits:
            return tried[base]

    caution = 1.0
    while len(tried) < _MOST_COMPILES:
        room = _without_misses(prober.room(step, caution * (_AIM if tried else _BLIND_AIM)), tried)
        plans = ranked(step.costing, goal, room, prober.budget)
        plan = next((p for p in plans if p not in tried), base if is_possible else plans[0])
        hopeful = estimate(plan).working <= room(plan)
        if plan in tried or (not hopeful and _is_hopeless(step, prober, plan, tried)):
            break
        tried[plan] = prober.probe(step, plan)
        if tried[plan].fits:
            return _improved(step, goal, prober, tried)
        if len(tried) >= _MISSES_BEFORE_CAUTION:
            caution *= _CAUTION
    for plan in itertools.chain(_last_resorts(step, base, tried), _in_other_precisions(base, plans, tried)):
        if step.floor_bytes(plan) <= prober.budget and (probe := prober.probe(step, plan)).fits:
            return probe
    raise Refusal(step, goal, prober)


def _improved(step: TargetedStep, goal: Goal, prober: Prober, tried: dict[Plan, Probe]) -> Probe:
    """With a fit among `tried`, spends the compiles that are left on what is likeliest to be faster."""

    def seconds(plan: Plan) -> float:
        return tried[plan].seconds if plan in tried else prober.seconds(step, plan)

    def price(plan: Plan) -> float:
        return handicap(plan) * seconds(plan)

    def promises(plan: Plan, best: Plan) -> bool:
        is_simpler = handicap(plan) < handicap(best)
        return price(plan) < price(best) and (is_simpler or _WORTHWHILE_GAIN * seconds(plan) < seconds(best))

    while True:
        best = min((plan for plan in tried if tried[plan].fits), key=price)
        if len(tried) >= _COMPILES_TO_IMPROVE:
            return tried[best]
        room = _without_misses(prober.room(step), tried)  # All of it: a miss costs only this compile.
        plans = [p for p in ranked(step.costing, goal, room, prober.budget) if p not in tried]
        plans = [p for p in plans if step.costing.estimate(p).working <= room(p) and promises(p, best)]
        if not plans:
            return tried[best]
        plan = min(plans, key=price)
        tried[plan] = prober.probe(step, plan)


def _without_misses(room: Room, tried: dict[Plan, Probe]) -> Room:
    """A plan that missed has no room, whatever its corrected estimate says."""
    return lambda plan: -1 if plan in tried and not tried[plan].fits else room(plan)


def _is_hopeless(step: TargetedStep, prober: Prober, plan: Plan, tried: dict[Plan, Probe]) -> bool:
    fixed, working, _ = step.costing.estimate(plan)
    as_placed = (probe for probe in tried.values() if probe.model_bytes - probe.working_bytes <= fixed)
    smallest = min((probe.working_bytes for probe in as_placed), default=math.inf)
    over = prober.predict(step, plan) - fixed > _HOPELESSLY_OVER * (prober.budget - fixed)
    return over and smallest <= _ABOUT_AS_SMALL * working


def _in_other_precisions(base: Plan, plans: list[Plan], tried: dict[Plan, Probe]) -> Iterator[Plan]:
    """The first of `plans` in each precision that no compile has seen. Exact plans say little about those."""
    seen = set(map(precision_part, (base, *tried)))
    for plan in plans:
        if (precision := precision_part(plan)) not in seen:
            seen.add(precision)
            yield plan


def _last_resorts(step: TargetedStep, base: Plan, tried: dict[Plan, Probe]) -> Iterator[Plan]:
    """What is compiled before a refusal. The step as plain `jax.jit` would compile it is always among it."""

    def options(plan: Plan) -> object:
        return step.lowering.options(plan, step.target.platform)

    def resorts(plan: Plan) -> list[Plan]:
        found = [plan.replace(**settings) for t in TECHNIQUES if t.last_resort for settings in t.choices]
        program = step.costing.program
        return [p for p in found if options(p) != options(plan) or program(p) is not program(plan)]

    yield from resorts(base) or ([] if base in tried else [base])
    least = min(tried.values(), key=lambda probe: probe.peak_bytes, default=None)
    if least and least.plan != base and least.peak_bytes > _NEAR_CAPACITY * step.target.capacity_bytes:
        yield from resorts(least.plan)
