"""What the user asked for, checked before any tracing starts."""

import dataclasses
from typing import Any, Literal, get_args

from autofit import targets
from autofit._base.checks import check_choice, check_switch
from autofit._base.units import parse_budget, parse_reserve

Precision = Literal["exact", "allow-bf16", "bf16"]
Objective = Literal["fit", "throughput"]
OBJECTIVES = get_args(Objective)
Placement = Literal["keep", "allow-shard", "allow-offload", "allow-any"]
# What each value of a setting permits, from the least to the most.
PERMITS = {
    "placement": {
        "keep": set(),
        "allow-shard": {"shard"},
        "allow-offload": {"offload"},
        "allow-any": {"shard", "offload"},
    },
    "precision": {"exact": set(), "allow-bf16": {"bf16"}, "bf16": {"bf16"}},
}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The keywords that `fit_memory`, `search`, a config and the command share, as they were given."""

    budget: int | str = "auto"
    target: str = "auto"
    precision: str = "exact"
    reserve: int | str = 0
    donate: Any = None
    batch_axes: Any = None
    independent_rows: bool = False
    kernels: bool = True
    placement: str = "keep"
    host_budget: int | str = "auto"
    mem_fraction: float | None = None
    objective: str = "fit"

    def __post_init__(self) -> None:
        for name, values in PERMITS.items():
            check_choice(name, getattr(self, name), list(values))
        check_choice("objective", self.objective, OBJECTIVES)
        check_switch("independent_rows", self.independent_rows)
        check_switch("kernels", self.kernels)
        targets.parse_name(self.target)
        if self.mem_fraction is not None:
            targets.pool_fraction(self.mem_fraction)
        parse_budget(self.budget)
        parse_reserve(self.reserve)
        parse_budget(self.host_budget, "host_budget")

    @classmethod
    def among(cls, names: dict[str, Any]) -> "Settings":
        """From a function's keywords, or the command's flags."""
        return cls(**{name: names[name] for name in SETTINGS if name in names})

    def replace(self, **changes: Any) -> "Settings":
        return dataclasses.replace(self, **changes)

    def given(self) -> dict[str, Any]:
        """Those that differ from their defaults."""
        return {name: value for name, value in vars(self).items() if value != getattr(Settings, name)}

    @property
    def permissions(self) -> frozenset[str]:
        return frozenset().union(*(values[getattr(self, name)] for name, values in PERMITS.items()))

    @property
    def keeps_a_fit(self) -> bool:
        """Whether a step that fits is left as it is, though some plan may be faster."""
        return self.objective == "fit"

    def allowance(self, target: targets.Target) -> targets.Allowance:
        budget, reserve = parse_budget(self.budget), parse_reserve(self.reserve)
        return targets.usable(target, budget, reserve=reserve, mem_fraction=self.mem_fraction)


SETTINGS = tuple(field.name for field in dataclasses.fields(Settings))
