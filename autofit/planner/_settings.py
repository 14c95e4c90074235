"""What the user asked for, checked before any tracing starts."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from autofit import targets
from autofit._base.errors import InputError
from autofit._base.units import Budget, parse_budget, parse_reserve
from autofit.capture import Captured
from autofit.planner._goal import Goal, check_placement, check_precision
from autofit.planner._step import TargetedStep


def check_independent_rows(value: Any) -> None:
    if not isinstance(value, bool):
        raise InputError(f"independent_rows must be True or False, not {value!r}.")


@dataclasses.dataclass(frozen=True)
class Settings:
    budget: Budget
    target: str
    precision: str
    reserve: int
    batch_axes: Any = None
    mem_fraction: float | None = None
    independent_rows: bool = False
    placement: str = "keep"
    host_budget: Budget = dataclasses.field(default_factory=Budget)

    @classmethod
    def parse(
        cls,
        budget: Any = "auto",
        target: str = "auto",
        precision: str = "exact",
        reserve: Any = 0,
        batch_axes: Any = None,
        mem_fraction: float | None = None,
        independent_rows: bool = False,
        placement: str = "keep",
        host_budget: Any = "auto",
    ) -> "Settings":
        check_precision(precision)
        check_placement(placement)
        check_independent_rows(independent_rows)
        targets.parse_name(target)
        if mem_fraction is not None:
            targets.pool_fraction(mem_fraction)
        budget, reserve = parse_budget(budget), parse_reserve(reserve)
        host_budget = parse_budget(host_budget, "host_budget")
        return cls(
            budget,
            target,
            precision,
            reserve,
            batch_axes,
            mem_fraction,
            independent_rows,
            placement,
            host_budget,
        )

    @property
    def goal(self) -> Goal:
        return Goal.of(self.precision, self.placement)

    def targeted(
        self,
        captured: Captured,
        batch_axes: tuple[tuple[str, int], ...],
        batch_size: int | None = None,
        maximized: Mapping[str, int] | None = None,
    ) -> TargetedStep:
        target = self.resolve(captured)
        return TargetedStep(
            captured,
            target,
            batch_axes,
            batch_size,
            maximized,
            self.independent_rows,
            self.host_budget,
            self.placement,
        )

    def resolve(self, captured: Captured) -> targets.Target:
        return targets.resolve(self.target, captured.devices)

    def allowance(self, target: targets.Target) -> targets.Allowance:
        return targets.usable(target, self.budget, reserve=self.reserve, mem_fraction=self.mem_fraction)
