"""Remat, as a technique."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from autofit import targets
from autofit.cost import REFERENCE, CostModel
from autofit.graph import Program
from autofit.rewrite._broadcasts import sink_broadcasts
from autofit.rewrite._plan import Plan
from autofit.rewrite._technique import Estimator, Series, Stage, Technique, register
from autofit.rewrite.remat import best_within, by_name, dequantized_late, stacked_bytes
from autofit.rewrite.tiles import tilings

# The shares that the planner tries fall by this factor, down to one that no step reaches.
_NOTCH, _LEAST_SHARE = 0.975, 0.001
_SHARES = [float(f"{_NOTCH**n:.3g}") for n in range(1, math.ceil(math.log(_LEAST_SHARE, _NOTCH)))]
# Time is not monotonic in the share, since in a loop remat can save some. It shows over this many notches.
_STRIDE = 12
# A time under this share of another needs a reason.
_FASTER = 0.98
_WORDS = {
    "elementwise": "cheap operations recomputed",
    "blocks": "each layer recomputed",
    "max": "as much recomputed as helps",
}


@register
class Remat(Technique):
    """`remat_for` is the device that a share was solved for, so that the plan alone fixes the result."""

    name = "remat"
    stage = Stage.REMAT
    settings = ("remat", "remat_for")
    idle = "No residual of a gradient can be dropped under this setting, or none need be"

    def apply(self, program: Program, plan: Plan) -> Program:
        cost = CostModel.from_summary(plan.remat_for) if plan.remat_for else REFERENCE
        graph, setting = (
            sink_broadcasts(dequantized_late(program.graph)),
            0.0 if plan.remat == "max" else plan.remat,
        )
        if isinstance(setting, str):
            return program.with_graph(by_name(graph, cost, setting))
        assert setting is not None
        limit = setting * cost.profile(program.graph).peak
        ways = [graph] if plan.tiles is not None else tilings(graph, limit)
        return program.with_graph(best_within(ways, cost, limit))

    def describe(self, plan: Plan) -> str:
        if isinstance(plan.remat, str):
            return _WORDS.get(plan.remat, f"each layer recomputed under {plan.remat}")
        return f"activations recomputed down to {100 * (plan.remat or 1):.3g}%"

    def options(self, plan: Plan, estimator: Estimator) -> Iterable[Series]:
        """A share of the memory, or a named policy, which may be faster or compile to fewer kernels."""
        working, device = estimator.estimate(plan).working, estimator.cost.summary
        shares = [
            {"remat": share, "remat_for": device, "tiles": plan.tiles or ()} for share in (*_SHARES, "max")
        ]
        named = (Series([{"remat": name}]) for name in ("blocks", "elementwise"))
        return Series(shares, [share * working for share in (*_SHARES, 0)], _STRIDE), *named

    def compiler_options(self, plan: Plan, backend: targets.Backend, program: Program) -> Mapping[str, Any]:
        """Loops that run again in turn save nothing if all their stacks are filled as the step starts."""
        take_turns = plan.remat and stacked_bytes(program.graph) > REFERENCE.profile(program.graph).peak
        return targets.unless_flagged(backend.fill_late) if take_turns else {}

    def note(self, plan: Plan, estimator: Estimator) -> str:
        others = (estimator.estimate(other).seconds for other in (Plan(), plan.replace(remat=None)))
        if estimator.estimate(plan).seconds >= _FASTER * min(others):
            return ""
        return (
            "Remat saves time here: a loop stacks every residual and reads it back, and making the cheap "
            "ones again moves fewer bytes."
        )
