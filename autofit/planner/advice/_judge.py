"""Whether a change would make the step fit.

Only the compiler can confirm a fit, but a refusal must not cost much more than it already has. So the
refusal's compiles calibrate the estimates, and only a close call is compiled. What is compiled then is the
leanest plan, which the search tries before any refusal, so the remedy fits when it is followed.
"""

import contextlib
import math
import time

from autofit._base.errors import AutofitError
from autofit.graph import Role
from autofit.planner._options import Option
from autofit.planner._prober import Prober
from autofit.planner._refusal import Refusal
from autofit.planner._results import Probe
from autofit.planner._step import TargetedStep
from autofit.planner.advice._what_if import Outcome, WhatIf
from autofit.rewrite import Plan, offloads, visible_part

# From the first chance a plan is said to fit with no compile, and from the second it is a close call.
_SURE, _CLOSE = 0.99, 0.05
# The most compiles to spend on close calls.
_MOST_COMPILES = 2
# No more planning starts after this much processor time.
_MOST_SECONDS = 45


class Judge:
    """Plans with the changes to one refused step.

    Attributes:
      prober: It has the compiles that were made for advice, and is calibrated by the refusal's too.
      gave_up: Whether a change went untried for lack of time.
    """

    def __init__(self, refusal: Refusal) -> None:
        self._refusal, refused = refusal, refusal.prober
        sized = [probe for probe in (*refused.earlier, *refused.probes) if probe.memory.sized]
        self.prober = Prober(refused.budget, earlier=sized, progress=refused.progress)
        self.prober.extra_options = refused.extra_options
        # Processes compile in lockstep, and must all give the same refusal.
        self._compiles_left = 0 if refused.peers.several else _MOST_COMPILES
        self._deadline = math.inf if refused.peers.several else time.thread_time() + _MOST_SECONDS
        self.gave_up = False

    def outcome(self, what_if: WhatIf) -> Outcome | None:
        """None if it would not fit, or if the step cannot be planned with it."""
        with contextlib.suppress(AutofitError):
            if what_if.step.is_too_large(what_if.budget + what_if.freed()) or self.is_out_of_time():
                return None
            found = self.estimated(what_if, what_if.budget)
            if found.basis == "close" and self._can_compile(what_if):
                found = self.leanest(what_if)
            return found if found.most_bytes <= what_if.budget or found.basis == "close" else None
        return None

    def is_out_of_time(self) -> bool:
        self.gave_up |= time.thread_time() > self._deadline
        return self.gave_up

    def leanest(self, what_if: WhatIf) -> Outcome:
        """The least memory that it can be counted on to reach, whatever its budget."""
        step, refusal = what_if.step, self._refusal
        if step is refusal.step and not what_if.dropped and refusal.assured:
            return _confirmed(refusal.assured)
        if self._can_compile(what_if):
            self._compiles_left -= 1
            with contextlib.suppress(AutofitError):  # The target's compiler may be missing.
                probe = self.prober.probe(step, step.options().leanest().plan)
                if probe.memory.sized and probe.host_bytes <= step.costing.host_limit_for(probe.plan):
                    return _confirmed(probe)
        return self.estimated(what_if, 0)

    def estimated(self, what_if: WhatIf, aim: float) -> Outcome:
        """A plan that surely takes at most `aim` bytes, or else a small one."""
        step, calibration, options = what_if.step, self.prober.calibration, what_if.step.options()

        def room(plan: Plan) -> float:
            total = aim + what_if.freed(plan)
            option = Option.filling(step.costing, plan, total)
            return min(
                calibration.room(option, total, _SURE), total - option.fixed - self._unseen_bytes(step, plan)
            )

        option = options.any_within(room)
        plan, option = option.plan, option._replace(fixed=option.fixed - what_if.freed(option.plan))
        if what_if.has_plain_update:
            option = option._replace(working=_bytes_before_update(step, plan))
        peak = calibration.bytes(option)
        most = max(calibration.bytes(option, _SURE), peak + self._unseen_bytes(step, plan))
        is_close = calibration.bytes(option, _CLOSE) <= what_if.budget < most
        pinned = [p.host_bytes for p in self._refusal.prober.probes_of(step).values() if p.plan == plan]
        host_bytes = max([step.costing.host_bytes(plan), *pinned]) if offloads(plan) else 0
        return Outcome(plan, int(peak), int(most), "close" if is_close else "estimated", host_bytes)

    def _can_compile(self, what_if: WhatIf) -> bool:
        return self._compiles_left > 0 and not what_if.dropped

    def _unseen_bytes(self, step: TargetedStep, plan: Plan) -> int:
        """What an estimate may miss altogether, and no compile of the refusal can have shown.

        XLA may make all of a gradient before it applies any. Between devices it may hold the sum beside that,
        and gather a weight where the estimate has it in shards.
        """
        refusal, gradient = self._refusal, _gradient_bytes(step, plan)
        compiled_on = refusal.step.device_count(refusal.plan) if refusal.least else 1
        if step.device_count(plan) > compiled_on:
            return 2 * gradient + _largest_matrix_bytes(step)
        return max(gradient - _gradient_bytes(refusal.step, refusal.plan), 0) if refusal.least else gradient


def _confirmed(probe: Probe) -> Outcome:
    return Outcome(probe.plan, probe.peak_bytes, probe.peak_bytes, "compiled", probe.host_bytes)


def _bytes_before_update(step: TargetedStep, plan: Plan) -> int:
    """The temporaries of the forward and backward passes. No compile has corrected this part alone."""
    program, cost = step.costing.program(plan), step.costing.cost
    live = zip(program.graph.nodes, cost.profile(program.graph).live)
    peak = max((size for node, size in live if node not in program.roles.update), default=0)
    return int(cost.traits.overhead * peak)


def _gradient_bytes(step: TargetedStep, plan: Plan) -> int:
    """A whole gradient. XLA may build it in the buffers of the results, but need not."""
    costing, boundary = step.costing, step.costing.boundary(plan)
    untouched = costing.program(Plan())
    pairs = zip(untouched.graph.inputs, costing.program(visible_part(plan)).graph.inputs)
    weights = (v for own, v in pairs if untouched.roles.of(own) is Role.WEIGHT and v in boundary.arguments)
    return sum(map(costing.cost.size, weights))


def _largest_matrix_bytes(step: TargetedStep) -> int:
    """Of the weights. Those that are stacked are gathered a layer at a time."""
    program = step.costing.program(Plan())
    weights = (v for v in program.graph.inputs if v.elements and program.roles.of(v) is Role.WEIGHT)
    return max((v.total_bytes // math.prod(v.shape[:-2]) for v in weights), default=0)
