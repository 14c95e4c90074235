"""A refused step, under the changes that a remedy asks for."""

import dataclasses
import functools
import math
import sys
from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple

from autofit import targets
from autofit._base.units import GiB, KiB, MiB
from autofit.planner._settings import SETTINGS
from autofit.planner._step import TargetedStep
from autofit.rewrite import Plan, visible_part

# An advised size keeps this many digits, so rounding it up adds at most 1%.
_DIGITS = 3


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


@dataclasses.dataclass(frozen=True, eq=False)
class WhatIf:
    """What there is to plan, and how the user would ask for it.

    Attributes:
      base: The step as it was refused, or at a smaller size, or with more of its arguments donated.
      has_more_host: Whether `host_budget` is raised to whatever the plan pins.
      dropped: The positions of inputs that the user takes out of the step's code, with their new values.
      has_plain_update: Whether that edit also leaves an update which needs no temporaries.
      outcome: What its budget was chosen for, if it was.
      sentences: One piece of advice for each change.
      settings, environment, sizes: As on a `Remedy`.
    """

    base: TargetedStep
    budget: int
    has_more_host: bool = False
    dropped: frozenset[int] = frozenset()
    has_plain_update: bool = False
    outcome: Outcome | None = None
    sentences: tuple[str, ...] = ()
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    sizes: Mapping[str, int] = dataclasses.field(default_factory=dict)

    def then(self, sentence: str, **changes: Any) -> "WhatIf":
        """With one more change. Mappings are added to."""
        merged: dict[str, Any] = {
            k: {**getattr(self, k), **v} if isinstance(v, Mapping) else v for k, v in changes.items()
        }
        return dataclasses.replace(self, sentences=(*self.sentences, sentence), **merged)

    @functools.cached_property
    def step(self) -> TargetedStep:
        """`base` under the other settings. The two share their rewrites, and the budget changes neither."""
        changes = {
            k: v for k, v in self.settings.items() if k in SETTINGS and k not in ("budget", "mem_fraction")
        }
        if not changes and not self.has_more_host:
            return self.base
        step = dataclasses.replace(self.base, settings=self.base.settings.replace(**changes))
        if self.has_more_host:
            step.costing.host_limit = targets.host_memory_bytes() if step.target.attached else sys.maxsize
        return step

    def freed(self, plan: Plan | None = None) -> int:
        """The device memory of what is `dropped`, under `plan`. It is most where nothing has moved."""
        return state_bytes(self.step, self.dropped, plan or Plan())


def state_bytes(step: TargetedStep, positions: Collection[int], plan: Plan) -> int:
    """What those inputs take on a device, with their new values unless they are donated."""
    inputs = step.costing.program(visible_part(plan)).graph.inputs
    held = step.costing.boundary(plan).arguments
    found = (inputs[i] for i in positions if inputs[i] in held)
    return sum(step.costing.cost.size(v) * (1 if held[v].donated else 2) for v in found)


def rounded_up(size: float) -> str:
    """A size to type, such as "6.41MiB", that is never less than `size`."""
    unit, name = (GiB, "GiB") if size > KiB * MiB else (MiB, "MiB")
    scale = 10 ** max(_DIGITS - len(str(int(size / unit))), 0)
    return f"{max(math.ceil(size / unit * scale) / scale, 1):.10g}{name}"
