"""Donation that the user could ask for: of the arguments that a step holds twice, old and new."""

import dataclasses
import functools
import re
from collections.abc import Collection, Sequence

from autofit.capture import Captured, Lowering
from autofit.graph import Role, successors
from autofit.planner._options import Option
from autofit.planner._prober import Prober
from autofit.planner._results import Probe
from autofit.planner._step import TargetedStep
from autofit.planner.advice._caller import keywords
from autofit.rewrite import Plan, Rewriter, visible_part

# An argument is worth donating from this share of the results that have memory of their own.
_WORTH_DONATING = 0.01
# A step that fits is told of donation if a plan that is as likely to fit as not then takes this share of its
# time. Nothing is looked for unless donation frees the second share of its working memory.
_WORTH_A_LINE, _WORTH_A_LOOK = 0.95, 0.1


def faster_by_donation(step: TargetedStep, prober: Prober, chosen: Probe, donated: Sequence[str]) -> str:
    """A line on what donation would buy a step that fits, or nothing. `donated` is its `donate` so far."""
    freeable = step.costing.boundary(chosen.plan).output_bytes
    if chosen.plan == step.base or freeable < _WORTH_A_LOOK * chosen.working_bytes:
        return ""
    if not (names := held_twice(step)):
        return ""
    room, seconds = prober.room(step, 0.5), _WORTH_A_LINE * chosen.seconds

    @functools.cache
    def more_room(plan: Plan) -> float:
        budget = prober.budget + _freed(step, names, plan)
        return prober.calibration.room(Option.filling(step.costing, plan, budget), budget, 0.5)

    option = step.options().fastest(more_room, seconds)
    if option.seconds > seconds or not room(option.plan) < option.working <= more_room(option.plan):
        return ""
    return (
        f"{donation_advice(names, donated)[0]} That would leave room for a plan that takes an estimated "
        f"{option.seconds / chosen.seconds:.2f}x the time."
    )


def donation_advice(names: Sequence[str], donated: Sequence[str]) -> tuple[str, tuple[int | str, ...]]:
    """The sentences, and the value of `donate` that they ask for."""
    donate = tuple(map(_as_passed, dict.fromkeys([*donated, *names])))
    return (
        f"The step holds {' and '.join(names)} twice, old and new. If you do not use the old again, "
        f"pass {keywords(donate=donate)}."
    ), donate


def donating(step: TargetedStep, names: Collection[str]) -> TargetedStep:
    """Donation leaves the graph as it is, and so all that is known of it."""
    captured, program = step.captured, step.lowering.rewriter.untouched
    donated = _donated(captured, names)
    lowering = Lowering(captured := dataclasses.replace(captured, donated=donated))
    arguments = (argument._replace(donated=d) for argument, d in zip(program.arguments, donated))
    lowering.rewriter = Rewriter(dataclasses.replace(program, arguments=tuple(arguments)))
    return dataclasses.replace(step, captured=captured, lowering=lowering)


def held_twice(step: TargetedStep) -> list[str]:
    """The arguments that training updates and the step returns whole, so the caller loses nothing."""
    program, owners = step.costing.program(Plan()), step.captured.arguments
    returned = {*successors(program.graph), *step.captured.unchanged.values()}
    inputs = list(enumerate(program.graph.inputs))
    trained = {owners[i] for i, v in inputs if program.roles.of(v) in (Role.WEIGHT, Role.OPTIMIZER_STATE)}
    state = trained - {owners[i] for i, v in inputs if i not in returned}
    least = _WORTH_DONATING * step.costing.boundary(Plan()).output_bytes
    chosen: list[str] = []
    for name in (name for name in dict.fromkeys(owners) if name in state):
        if _freed(step, [*chosen, name], Plan()) - _freed(step, chosen, Plan()) > least:
            chosen.append(name)
    return chosen


def _freed(step: TargetedStep, names: Collection[str], plan: Plan) -> int:
    """The bytes on each device that donating those arguments saves, under `plan`."""
    pairs = zip(step.costing.program(visible_part(plan)).arguments, _donated(step.captured, names))
    boundary = step.costing.boundary(plan)
    left = boundary.unshared_outputs([argument._replace(donated=donated) for argument, donated in pairs])
    return boundary.output_bytes - sum(map(step.costing.cost.size, left))


def _donated(captured: Captured, names: Collection[str]) -> list[bool]:
    """With those arguments donated too. What comes back unchanged is held once either way."""
    unchanged, inputs = set(captured.unchanged.values()), enumerate(zip(captured.donated, captured.arguments))
    return [already or (name in names and i not in unchanged) for i, (already, name) in inputs]


def _as_passed(argument: str) -> int | str:
    """One of a step's `*args` has no name, and is donated by its position."""
    match = re.fullmatch(r"args\[(\d+)\]", argument)
    return int(match[1]) if match else argument
