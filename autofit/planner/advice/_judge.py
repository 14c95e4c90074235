"""Whether a change would make the step fit.

Only the compiler can confirm a fit, but a refusal must not cost much more than it already has. So the step is
planned with the change, and the refusal's own compiles correct that plan's estimate. Arguments and results
are known exactly, so the doubt lies in the temporaries:

    |-- fixed --|-- temporaries / doubt --|-- temporaries --|-- temporaries * doubt --|
     a budget here is too small           | too close to call: compile                | it fits
"""

import contextlib
import functools
import itertools
import math
import time
from typing import Any, Literal, NamedTuple

from autofit._base.errors import AutofitError
from autofit.graph import Role, holds_gradient
from autofit.planner._goal import Goal, exact_techniques
from autofit.planner._ladder import climb
from autofit.planner._prober import Prober
from autofit.planner._propose import ranked
from autofit.planner._refusal import Refusal, probes_of
from autofit.planner._results import Probe
from autofit.planner._step import TargetedStep
from autofit.planner.advice._what_if import WhatIf
from autofit.rewrite import Plan, Room, in_use, offloads, visible_part

# The factor by which temporaries may miss their estimate, once a compile has corrected it and before.
_DOUBT, _BLIND_DOUBT = 1.3, 2.0
# The most compiles to spend on close calls. A refusal that needed no compile gets none for them.
_MOST_COMPILES = 3
# No more planning starts after this much processor time. One round takes a third of it for a large model.
_MOST_SECONDS = 45
# A placement with this share of the most room will do. The next may pin far more of the host for the rest.
_NEARLY = 0.9


class Outcome(NamedTuple):
    """The plan for a `WhatIf`, and its bytes per device.

    Attributes:
      most_bytes: With all doubt allowed for.
      basis: "close" if only a compile could tell whether it fits, and none was left.
      host_bytes: What each process pins.
    """

    plan: Plan
    peak_bytes: int
    most_bytes: int
    basis: Literal["compiled", "estimated", "close"]
    host_bytes: int


class Judge:
    """Plans with the changes to one refused step.

    Attributes:
      plannings: How many times it has.
      gave_up: Whether a change went untried for lack of time.
    """

    def __init__(self, refusal: Refusal) -> None:
        self._refusal, self._least, self.plannings = refusal, refusal.least, 0
        prober = refusal.prober
        self._probes = [p for p in (*prober.earlier, *prober.probes) if p.memory.sized]
        # Processes compile in lockstep, and each may have other advice to confirm.
        has_compiled = bool(probes_of(refusal.step, prober)) and not prober.peers.several
        self.compiles_left = _MOST_COMPILES if has_compiled else 0

        # Processes that plan together must all give the same refusal.
        self._seconds_left, self.gave_up = math.inf if prober.peers.several else _MOST_SECONDS, False

    @property
    def is_blind(self) -> bool:
        """Whether no compile has corrected the estimates."""
        return not self._probes

    @property
    def _doubt(self) -> float:
        return _BLIND_DOUBT if self.is_blind else _DOUBT

    def outcome(self, what_if: WhatIf, may_compile: bool = True) -> Outcome | None:
        """None if it would not fit, or if the step cannot be planned with it."""
        with contextlib.suppress(AutofitError):
            return self._outcome(what_if, may_compile)
        return None

    def leanest(self, what_if: WhatIf) -> Outcome:
        """The least memory that it can be counted on to reach, whatever its budget."""
        if known := self._as_compiled(what_if):
            return known
        plan = self._plan(what_if, what_if.step, 0)
        if self._needs_a_figure(what_if):
            with contextlib.suppress(AutofitError):
                if (probe := self._probe(what_if, plan)).memory.sized:
                    self._least = probe
                    self._probes.append(probe)
        return self._as_compiled(what_if) or self._estimated(what_if, plan)

    def _needs_a_figure(self, what_if: WhatIf) -> bool:
        """The margins are those of training, and a step with no gradient is quick to compile.

        An initialiser's temporaries are nearly all the compiler's own: drawing a weight on a CPU takes three
        more of its size, where the estimate has none.
        """
        refusal, step = self._refusal, what_if.step
        if self._least or not refusal.is_floor or refusal.prober.peers.several:
            return False
        if step.costing.boundary(Plan()).argument_bytes > refusal.prober.budget:
            return False
        can_hold = refusal.least_bytes <= step.target.capacity_bytes
        return can_hold and self._is_unchanged(what_if) and not holds_gradient(step.captured.graph)

    def _outcome(self, what_if: WhatIf, may_compile: bool) -> Outcome | None:
        if (known := self._as_compiled(what_if)) and known.most_bytes <= what_if.budget:
            return known
        step, budget = what_if.step, what_if.budget + what_if.freed()
        if step.is_too_large(what_if.goal, budget):
            return None
        if what_if.plan is None and self._seconds_left <= 0:
            self.gave_up = True
            return None
        start = time.thread_time()
        plan = what_if.plan or self._plan(what_if, step, budget)
        self._seconds_left -= time.thread_time() - start
        if not set(what_if.needs) <= set(in_use(plan)):
            return None
        if (found := self._estimated(what_if, plan)).most_bytes <= what_if.budget:
            return found
        fixed = step.costing.estimate(plan).fixed - what_if.freed(plan)
        if fixed + (found.peak_bytes - fixed) / _DOUBT > what_if.budget:
            return None
        can_be_compiled = not what_if.dropped and step.target == self._refusal.step.target
        if may_compile and can_be_compiled and self.compiles_left:
            return self._compiled(what_if, plan)
        return found._replace(basis="close")

    def _as_compiled(self, what_if: WhatIf) -> Outcome | None:
        """The refusal's closest plan, if the change leaves what was compiled as it is."""
        return _confirmed(self._least) if self._least and self._is_unchanged(what_if) else None

    def _is_unchanged(self, what_if: WhatIf) -> bool:
        return what_if.step is self._refusal.step and not what_if.needs and not what_if.dropped

    def _plan(self, what_if: WhatIf, step: TargetedStep, budget: int) -> Plan:
        """A plan that fits beyond doubt, or else the smallest. Planning afresh comes last, as it is slow."""
        self.plannings += 1
        costing, goal = step.costing, what_if.goal
        room = Prober(budget, earlier=self._probes).room(step, 1 / self._doubt)

        def safe_room(plan: Plan) -> float:
            spare = budget - costing.boundary(plan).total_bytes
            return min(room(plan), spare - self._unseen_bytes(step, plan))

        def will_do(plan: Plan) -> bool:
            is_allowed = set(what_if.needs) <= set(in_use(plan)) and costing.suits_host(plan)
            return is_allowed and (not budget or costing.estimate(plan).working <= safe_room(plan))

        rungs = tuple(_rung(step, goal, base, safe_room) for base in goal.bases)
        if budget and will_do(rungs[0]):
            return rungs[0]
        with contextlib.suppress(AutofitError):  # A smaller batch may not split as finely.
            if will_do(plan := rungs[0].replace(**self._lean_settings)):
                return plan
        return ranked(costing, Goal(rungs, goal.whole_batch), lambda plan: max(safe_room(plan), 0))[0]

    @functools.cached_property
    def _lean_settings(self) -> dict[str, Any]:
        """Those of the exact techniques in the refused step's smallest plan."""
        refusal, plan = self._refusal, self._refusal.plan
        if refusal.least is None:
            plan = ranked(refusal.step.costing, Goal((plan,), refusal.goal.whole_batch), lambda _: 0)[0]
        exact = exact_techniques(refusal.goal.whole_batch)
        return {name: getattr(plan, name) for technique in exact for name in technique.defaults}

    def _estimated(self, what_if: WhatIf, plan: Plan) -> Outcome:
        step = what_if.step
        fixed = step.costing.estimate(plan).fixed
        working = Prober(what_if.budget, earlier=self._probes).predict(step, plan) - fixed
        if what_if.has_plain_update:
            working = _bytes_before_update(step, plan)
        most = max(int(self._doubt * working), working + self._unseen_bytes(step, plan))
        host = [p.host_bytes for p in probes_of(step, self._refusal.prober) if p.plan == plan]
        host_bytes = max([step.costing.host_bytes(plan), *host]) if offloads(plan) else 0
        fixed -= what_if.freed(plan)
        return Outcome(plan, fixed + working, fixed + most, "estimated", host_bytes)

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

    def _compiled(self, what_if: WhatIf, plan: Plan) -> Outcome | None:
        self.compiles_left -= 1
        return _confirmed(probe) if (probe := self._probe(what_if, plan)).fits else None

    def _probe(self, what_if: WhatIf, plan: Plan) -> Probe:
        refused = self._refusal.prober
        prober = Prober(what_if.budget, earlier=self._probes, progress=refused.progress)
        prober.extra_options = refused.extra_options
        return prober.probe(what_if.step, plan)


def _confirmed(probe: Probe) -> Outcome:
    return Outcome(probe.plan, probe.peak_bytes, probe.peak_bytes, "compiled", probe.host_bytes)


def _rung(step: TargetedStep, goal: Goal, base: Plan, room: Room) -> Plan:
    """The lowest placement that fits as it is, or else that leaves nearly the most room.

    The planner would add techniques to every rung, to find the fastest. One is enough to show a fit.
    """

    def fits(plan: Plan) -> bool:
        return step.costing.estimate(plan).working <= room(plan)

    rungs = list(climb(step.costing, goal, base, fits))
    most = max(map(room, rungs))
    roomy = (plan for plan in rungs if most > 0 and room(plan) >= _NEARLY * most)
    return next(itertools.chain(filter(fits, rungs), roomy), min(rungs, key=step.floor_bytes))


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
