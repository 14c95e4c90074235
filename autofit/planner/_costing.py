"""What each plan is estimated to cost, for one step on one kind of device. Nothing is compiled."""

import functools
from collections.abc import Mapping
from typing import Any

from autofit import targets
from autofit._base.collector import collector_paused
from autofit._base.units import Budget
from autofit.cost import Boundary, CostModel, pinned_bytes
from autofit.graph import Program, is_on_host
from autofit.rewrite import Estimate, Plan, Rewriter, placement_part, visible_part
from autofit.targets import Target


class Costing:
    """The `Estimator` that techniques are handed."""

    def __init__(
        self,
        rewriter: Rewriter,
        cost: CostModel,
        given: Mapping[str, Any],
        target: Target | None = None,
        host_budget: Budget | None = None,
        permissions: frozenset[str] = frozenset(),
    ) -> None:
        self._rewriter, self.cost, self.given = rewriter, cost, given
        self.target, self.host_budget, self.permissions = target, host_budget or Budget(), permissions
        self._estimates: dict[Plan, Estimate] = {}
        self._boundaries: dict[Plan, Boundary] = {}

    def program(self, plan: Plan) -> Program:
        return self._rewriter(plan)

    def boundary(self, plan: Plan) -> Boundary:
        """Only a technique that the caller can notice may change it."""
        if (visible := visible_part(plan)) not in self._boundaries:
            self._boundaries[visible] = Boundary(self.program(visible), self.cost)
        return self._boundaries[visible]

    @collector_paused()
    def estimate(self, plan: Plan) -> Estimate:
        if plan not in self._estimates:
            graph, boundary = self.program(plan).graph, self.boundary(plan)
            seconds = self.cost.seconds(graph) + boundary.seconds
            self._estimates[plan] = Estimate(boundary.total_bytes, self.cost.working_bytes(graph), seconds)
        return self._estimates[plan]

    @property
    def estimated(self) -> list[Plan]:
        return list(self._estimates)

    @functools.cached_property
    def host_limit(self) -> int:
        """The host memory that each process may pin, for the step on its own devices."""
        return self._host_allowance(Plan())

    def host_limit_for(self, plan: Plan) -> int:
        """Each further GPU that `plan` uses brings a pinned pool of its own. What arrives there is extra."""
        program = self.program(placement_part(plan))
        arrived = sum(
            v.bytes for v, a in zip(program.graph.inputs, program.arguments) if is_on_host(a.arrives)
        )
        return max(self.host_limit, self._host_allowance(plan)) + self.per_process(plan, arrived)

    def _host_allowance(self, plan: Plan) -> int:
        devices = self.device_count(plan)
        return targets.host_allowance(self.target, self.host_budget, devices) if self.target else 0

    def device_count(self, plan: Plan) -> int:
        return self.program(placement_part(plan)).device_count

    def per_process(self, plan: Plan, host_bytes: int) -> int:
        """From what each device pins under `plan`."""
        devices = self.device_count(plan)
        return host_bytes * (targets.devices_per_process(self.target, devices) if self.target else 1)

    def host_bytes(self, plan: Plan) -> int:
        """What each process is estimated to pin."""
        return self.per_process(plan, pinned_bytes(self.program(plan)))

    def suits_host(self, plan: Plan) -> bool:
        return self.host_bytes(plan) <= self.host_limit_for(plan)

    def reference_seconds(self, plan: Plan) -> float:
        """What a limit on the slowdown counts from: the untouched step, on as many devices as `plan` uses."""
        return min(self.estimate(Plan()).seconds, self.estimate(placement_part(plan)).seconds)

    def is_within(self, plan: Plan, slowdown: float | None) -> bool:
        return slowdown is None or self.estimate(plan).seconds <= slowdown * self.reference_seconds(plan)

    def slowdown(self, plan: Plan) -> float:
        """The plan's time over the untouched step's."""
        return self.estimate(plan).seconds / (self.estimate(Plan()).seconds or 1)
