"""Saying why nothing fits, and what would."""

import dataclasses
import math
from collections.abc import Iterator

from autofit._errors import DoesNotFitError, Remedy
from autofit._plan import Plan
from autofit._units import format_bytes
from autofit.planner._explain import argument_shares, breakdown, largest_arguments
from autofit.planner._prober import Prober
from autofit.planner._propose import Goal
from autofit.planner._subject import Subject
from autofit.targets import catalog


def refusal(subject: Subject, goal: Goal, prober: Prober) -> DoesNotFitError:
    probes = [probe for probe in prober.probes if probe.batch_size == subject.batch_size]
    least = min(probes, key=lambda probe: probe.peak_bytes, default=None)
    needed, plan = (least.peak_bytes, least.plan) if least else (subject.floor_bytes, Plan())
    batch = f" at batch size {subject.batch_size}" if subject.batch_size else ""
    lines = [
        f"{subject.captured.name} does not fit in {format_bytes(prober.budget)} on {subject.target}{batch}."
    ]
    if least:
        lines.append(
            f"The least memory reached is {format_bytes(needed)} (compiled), with the plan: {plan.describe()}."
        )
    else:
        lines.append(
            f"Its arguments and outputs alone take {format_bytes(needed)}, and no plan changes those."
        )

    lines.append("What holds it:")
    held = [(f"argument {share.name}", share.bytes) for share in argument_shares(subject)]
    held.append(
        (
            "outputs that reuse no donated argument",
            subject.fixed_bytes - subject.argument_bytes - subject.constant_bytes,
        )
    )
    held.append(("closed-over constants", subject.constant_bytes))
    if least:
        held += [
            (f"{group.description} {group.shape} at {group.source} (estimated)", group.bytes)
            for group in breakdown(subject, plan).groups[:3]
        ]
    held = sorted((item for item in held if item[1] * 100 >= needed), key=lambda item: -item[1])
    lines += [f"  {format_bytes(size):>11}  {name}" for name, size in held]
    if arrays := [share for share in largest_arguments(subject)[:3] if share.bytes * 100 >= needed]:
        lines += ["The largest arrays:", *(f"  {format_bytes(size):>11}  {name}" for name, size in arrays)]
    if least and goal.may_split and (why := subject.most_slices(goal.batch_axes)[1]):
        lines.append(why.split(". Use remat")[0].rstrip(".") + ".")

    remedies = [
        r for r in _remedies(subject, goal, prober, plan, needed, bool(least)) if r.saves_bytes * 200 > needed
    ]
    remedies.sort(key=lambda remedy: -min(remedy.saves_bytes, needed - prober.budget))
    lines.append(f"What to try, with the estimated gain ({format_bytes(needed - prober.budget)} is missing):")
    lines += [f"  {format_bytes(remedy.saves_bytes):>11}  {remedy.advice}" for remedy in remedies]
    return DoesNotFitError("\n".join(lines), needed, prober.budget, remedies)


def _remedies(
    subject: Subject, goal: Goal, prober: Prober, plan: Plan, needed: int, compiled: bool
) -> Iterator[Remedy]:
    """From the least upheaval to the most. Those that are enough on their own keep this order."""
    yield from _donation(subject)
    target, working = subject.target, subject.estimate(plan).working
    if compiled and goal.precision == "exact":
        narrow = subject.estimate(dataclasses.replace(plan, bf16=True)).working
        gain = int((working - narrow) * prober.correction(plan, working))
        slow = "" if target.has_bf16 else f", and {target.name} has no bf16 units"
        yield Remedy(f'Allow bf16 with precision="allow-bf16". It changes results{slow}.', gain)

    pool = int(target.capacity_bytes * {"gpu": 0.95, "tpu": 1.0, "cpu": 0.75}[target.platform])
    advice = f"Raise the budget to {format_bytes(min(needed, pool))}"
    if target.platform == "gpu" and needed > 0.75 * target.capacity_bytes:
        advice += ", and JAX's pool with XLA_CLIENT_MEM_FRACTION=0.95"
    yield Remedy(advice + ".", min(needed, pool) - prober.budget)

    captured = subject.captured
    state = sum(
        subject.size(v) for v, name in zip(captured.graph.inputs, captured.names) if _is_optimizer_state(name)
    )
    yield Remedy("Use an optimizer with a smaller state, such as optax.adafactor, or plain SGD.", state)
    devices = len(captured.devices) * 2 ** max(math.ceil(math.log2(needed / prober.budget)), 1)
    share = len(captured.devices) / devices
    yield Remedy(
        f"Shard the weights, their state and the batch over {devices} devices.", int(needed * (1 - share))
    )
    if larger := [
        row for row in catalog() if row.usable_bytes >= needed and row.name not in ("cpu", target.name)
    ]:
        row = min(
            larger,
            key=lambda row: (row.name.startswith("tpu") != (target.platform == "tpu"), row.usable_bytes),
        )
        if needed > pool or target.platform == "cpu":
            yield Remedy(
                f"Use a larger device: {row.name} gives {format_bytes(row.usable_bytes)}.",
                row.usable_bytes - prober.budget,
            )


def _is_optimizer_state(name: str) -> bool:
    return "opt_state" in name or any(field in name for field in (".mu", ".nu", ".trace"))


def _donation(subject: Subject) -> Iterator[Remedy]:
    captured = subject.captured

    def held_twice(arguments: list[str]) -> int:
        donated = [mark or name in arguments for mark, name in zip(captured.donated, captured.arguments)]
        return sum(map(subject.size, subject.unshared_outputs(donated)))

    chosen: list[str] = []
    for name in dict.fromkeys(captured.arguments):
        if (held_twice(chosen) - held_twice([*chosen, name])) * 100 > held_twice([]):
            chosen.append(name)
    advice = (
        f"The step holds {' and '.join(chosen)} twice, old and new. If you do not use the old again, pass"
    )
    yield Remedy(f"{advice} donate={tuple(chosen)!r}.", held_twice([]) - held_twice(chosen))
