"""Remat, as a technique."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

from autofit._base.checks import suggestion
from autofit._base.errors import InputError
from autofit.cost import REFERENCE, CostModel
from autofit.graph import Program
from autofit.rewrite._broadcasts import sink_broadcasts
from autofit.rewrite._plan import Plan
from autofit.rewrite._technique import Estimator, Room, Technique, register
from autofit.rewrite.remat import NAMES, best_within, by_name
from autofit.rewrite.tiles import tilings

# A share that no step reaches, and so asks for as little memory as can be had.
_LEAST_SHARE = 0.001
# The search for the leanest plan raises the share by at most this factor at a time, and stops once it is
# known to within the second. A rough search stops after one stride.
_STRIDE, _RESOLUTION = 1.6, 1.05
# Time is not monotonic in the share, so one slow plan may hide leaner ones. These are shares of the best,
# and are looked at again whenever that improves.
_SECOND_LOOKS = (0.94, 0.88)
# A share this near to one that was too slow gives the same graph.
_SAME_SHARE = 1.02
# Plans count as equally lean within these shares of the working and of the fixed memory.
_SAME_WORKING, _SAME_FIXED = 0.01, 0.005
# The least time that remat has been estimated to take, over the time without it. In a loop it can be
# faster, as it saves stacking the residuals.
_LEAST_SLOWDOWN, _LEAST_SLOWDOWN_IN_LOOPS = 1.01, 0.7


@register
class Remat(Technique):
    """`remat_for` is the device that a share was solved for, so that the plan alone fixes the result."""

    name = "remat"
    order = 30
    defaults = {"remat": None, "remat_for": None}
    why_faster = (
        "Remat saves time here: a loop stacks every residual and reads it back, and making the cheap ones "
        "again moves fewer bytes."
    )

    def apply(self, program: Program, plan: Plan) -> Program:
        cost = CostModel.from_summary(plan.remat_for) if plan.remat_for else REFERENCE
        graph, setting = sink_broadcasts(program.graph), 0.0 if plan.remat == "max" else plan.remat
        if isinstance(setting, str):
            return program.with_graph(by_name(graph, cost, setting))
        assert setting is not None
        limit = setting * cost.profile(program.graph).peak
        ways = [graph] if plan.tiles is not None else tilings(graph, limit)
        return program.with_graph(best_within(ways, cost, limit))

    def checked(self, settings: dict[str, Any]) -> dict[str, Any]:
        setting, device = settings["remat"], settings["remat_for"]
        if isinstance(setting, str):
            if setting not in (names := ("max", *NAMES)):
                raise InputError(f"Unknown remat setting {setting!r}. {suggestion(setting, names)}")
        elif setting is not None:
            if (
                isinstance(setting, bool)
                or not isinstance(setting, numbers.Real)
                or not 0 < float(setting) <= 1
            ):
                raise InputError(
                    f"remat must be None, a name such as 'blocks' or 'dots_saveable', or the share of "
                    f"working memory to keep, above 0 and at most 1. Got {setting!r}."
                )
            setting = float(setting)
        try:
            device = None if device is None or setting is None else CostModel.from_summary(device).summary
        except (TypeError, ValueError):
            raise InputError(
                f"remat_for is a platform, its float32 and bf16 TFLOP/s and its GB/s, such as "
                f"{REFERENCE.summary!r}. Got {device!r}."
            ) from None
        return {"remat": setting, "remat_for": device}

    def describe(self, plan: Plan) -> str:
        return f"remat to {100 * plan.remat:.3g}%" if isinstance(plan.remat, float) else f"remat {plan.remat}"

    def candidates(self, plan: Plan, estimator: Estimator, room: Room) -> Iterable[Plan]:
        """The share that just fits, and whole blocks, which compile to fewer kernels."""
        share = room(plan.replace(remat=1.0)) / max(estimator.estimate(plan).working, 1)
        return _with_share(plan, estimator, share), plan.replace(remat="blocks")

    def leanest(self, plan: Plan, estimator: Estimator, seconds: float, roughly: bool) -> Iterable[Plan]:
        found, start = {plan: estimator.estimate(plan)}, max(estimator.estimate(plan).working, 1)
        low = share = _LEAST_SHARE
        high = 1.0
        while high > (_STRIDE * _SAME_SHARE if roughly else _RESOLUTION) * low:
            lean = _with_share(plan, estimator, share)
            if (estimate := estimator.estimate(lean)).seconds <= seconds:
                found[lean], high = estimate, share
            else:
                low = max(share * _SAME_SHARE, min(estimate.working / start, high))
            # The answer is seldom far above the least there is, so climb from there.
            share = _rounded(min(math.sqrt(low * high), _STRIDE * low))
        best = math.inf
        while (
            not roughly and high > _LEAST_SHARE and (lower := min(e.working for e in found.values())) < best
        ):
            best = lower
            for factor in _SECOND_LOOKS:
                lean = _with_share(plan, estimator, factor * best / start)
                if (estimate := estimator.estimate(lean)).seconds <= seconds:
                    found[lean] = estimate
        least = min(e.working for e in found.values()) + _SAME_FIXED * found[plan].fixed
        as_lean = [p for p, e in found.items() if e.working <= (1 + _SAME_WORKING) * least]
        return [min(as_lean, key=lambda p: found[p].seconds)]

    def least_slowdown(self, program: Program) -> float:
        return _LEAST_SLOWDOWN_IN_LOOPS if any(n.bodies for n in program.graph.nodes) else _LEAST_SLOWDOWN


def _with_share(plan: Plan, estimator: Estimator, share: float) -> Plan:
    return plan.replace(remat=_rounded(share), remat_for=estimator.cost.summary, tiles=plan.tiles or ())


def _rounded(share: float) -> float:
    """Rounded down to three figures, so that a plan reads well."""
    share = min(max(share, _LEAST_SHARE), 1.0)
    digits = 2 - math.floor(math.log10(share))
    return math.floor(round(share * 10**digits, 6)) / 10**digits
