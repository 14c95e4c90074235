"""Saying that nothing fits. This is cheap: what would fit is left to `advice`, for a refusal that is read."""

from collections.abc import Callable, Collection

from autofit._base.errors import DoesNotFitError
from autofit._base.units import format_bytes
from autofit.planner._prober import Prober
from autofit.planner._results import Probe, sizes_in_words
from autofit.planner._step import TargetedStep
from autofit.rewrite import Plan, offloads


def least_probe(
    step: TargetedStep, prober: Prober, among: Callable[[Plan], bool] = lambda plan: True
) -> Probe | None:
    probes = [p for p in prober.probes_of(step).values() if p.memory.sized and among(p.plan)]
    probes = [
        p for p in probes if not offloads(p.plan) or p.host_bytes <= step.costing.host_limit_for(p.plan)
    ]
    return min(probes, key=lambda probe: (probe.peak_bytes, probe.option.price), default=None)


class Refusal(DoesNotFitError):
    """What `tune` raises. Give it to `advised` before a user sees it.

    Attributes:
      least: The probe that came closest, if the compiler gave a figure for any.
      plan: Its plan, or else the placement with the lowest floor.
      assured: The closest of the probes that are made whatever the budget, so that one above it is met.
      is_floor: Whether the arguments and results alone are over the budget, and nothing was compiled.
    """

    def __init__(self, step: TargetedStep, prober: Prober, always_tried: Collection[Plan] = ()) -> None:
        least, budget = least_probe(step, prober), prober.budget
        plan = least.plan if least else min(step.ladder(step.base), key=step.floor_bytes)
        needed = least.peak_bytes if least else step.floor_bytes(plan)
        self.step, self.prober, self.least, self.plan = step, prober, least, plan
        self.assured = least_probe(step, prober, always_tried.__contains__)
        self.is_floor = least is None and needed > budget

        sizes = f" at {sizes_in_words(step.batch_size, step.maximized)}" if step.batch_size else ""
        lines = [f"{step.captured.name} does not fit in {format_bytes(budget)} on {step.target}{sizes}."]
        if least:
            lines.append(
                f"The least memory reached is {format_bytes(needed)} (compiled), with {plan.describe()}."
            )
        elif self.is_floor:
            why = "and no plan may move those" if plan == step.base else f"even with {plan.describe()}"
            lines.append(
                f"Its arguments and outputs alone take {format_bytes(needed)}, {why}. That is a floor: "
                "temporaries come on top of it."
            )
        else:
            needed = max(budget + 1, min(probe.peak_bytes for probe in prober.probes if not probe.fits))
            if not any(probe.memory.failure or probe.memory.sized for probe in prober.probes):
                lines.append(
                    "The compiler itself ran out of device memory on every plan, so the sizes below are "
                    "estimates. `autofit doctor` shows other users of the card."
                )
        super().__init__("\n".join(lines), needed, budget)
