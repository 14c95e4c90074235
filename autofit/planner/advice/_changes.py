"""The changes that a user could make. Each adds itself to a `WhatIf`, and gives its mildest form first."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

from autofit import targets
from autofit._base.units import Budget, format_bytes, parse_budget
from autofit.graph import Role, successors
from autofit.planner._goal import PLACEMENTS, Goal
from autofit.planner._step import TargetedStep
from autofit.planner.advice._caller import Caller, keywords
from autofit.planner.advice._judge import Judge
from autofit.planner.advice._what_if import WhatIf, rounded_up
from autofit.rewrite import TECHNIQUES, Plan, Technique
from autofit.rewrite.split import is_opaque

Change = Callable[[WhatIf], Iterator[WhatIf]]

# An argument is worth donating from this share of the results that have memory of their own.
_WORTH_DONATING = 0.01
# A budget is advised this far above what a plan takes. A new budget starts a new search, by another path.
_BUDGET_MARGIN = 1.02
# A device is larger from this factor. Cards that are sold with the same memory differ by a little.
_LARGER = 1.05
# The device counts to try. Past a thousand, a model is laid out by hand.
_COUNTS = tuple(2**n for n in range(1, 11))
# The field of `optax.MultiStepsState` that holds the sum of the gradients.
_ACCUMULATOR = "acc_grads"


@dataclasses.dataclass(frozen=True)
class Changes:
    """Every change for one refused call."""

    caller: Caller
    judge: Judge

    def to_the_step(self, start: WhatIf) -> list[Change]:
        """Those that keep the device and the budget, from the least upheaval to the most."""
        forbidden = sorted(start.goal.forbidden(), key=lambda technique: technique.changes != "placement")
        allowing = [functools.partial(self.allowing, technique) for technique in forbidden]
        return [self.donation, self.more_host, self.independent_rows, self.no_accumulator, *allowing]

    def to_the_machine(self) -> list[Change]:
        return [self.larger_budget, self.more_devices, self.larger_device]

    def donation(self, now: WhatIf) -> Iterator[WhatIf]:
        if "donate" in self.caller.keywords and (names := _held_twice(now.step)):
            donate = tuple(map(_as_passed, dict.fromkeys([*self.caller.donated, *names])))
            yield now.then(
                f"The step holds {' and '.join(names)} twice, old and new. If you do not use the old again, "
                f"pass {keywords(donate=donate)}.",
                donated=frozenset(names),
                settings={"donate": donate},
            )

    def more_host(self, now: WhatIf) -> Iterator[WhatIf]:
        if "host_budget" in self.caller.keywords and any(t.uses_host for t in now.goal.placing_techniques()):
            yield now.then("Allow more host memory.", has_more_host=True)

    def independent_rows(self, now: WhatIf) -> Iterator[WhatIf]:
        given, calls = now.step.costing.given, filter(is_opaque, now.step.captured.graph.walk())
        if "independent_rows" in self.caller.keywords and not given["independent_rows"] and any(calls):
            yield now.then(
                "If the calls that autofit cannot see into treat each example on its own, pass "
                "independent_rows=True, and run `autofit check`.",
                planning={"given": {**given, "independent_rows": True}},
                needs=(*now.needs, *(t for t in TECHNIQUES if t.slices_batch)),
                settings={"independent_rows": True},
            )

    def no_accumulator(self, now: WhatIf) -> Iterator[WhatIf]:
        if positions := accumulator(now.step):
            yield now.then(
                "Drop optax.MultiSteps, and pass all of its batches as one: autofit accumulates within the "
                "step, where the sum takes the gradient's place.",
                dropped=positions,
                has_plain_update=True,
            )

    def allowing(self, technique: Technique, now: WhatIf) -> Iterator[WhatIf]:
        """Lets the planner use a technique that the caller can notice."""
        costing, needs = now.step.costing, (*now.needs, technique)
        if technique.changes == "precision":
            if "precision" in self.caller.keywords:
                bases = tuple(b.replace(**settings) for b in now.goal.bases for settings in technique.choices)
                yield now.then(
                    f"{technique.permission} {technique.note(now.step.target)}".strip(),
                    goal=dataclasses.replace(now.goal, bases=bases),
                    needs=needs,
                    settings={"precision": "allow-bf16"},
                )
        elif not technique.allowed_by:
            yield now.then(technique.offer(costing), goal=now.goal.allowing(technique), needs=needs)
        elif "placement" in self.caller.keywords and costing.placement not in technique.allowed_by:
            wanted = {*Goal.of("exact", costing.placement).placing, technique.name}
            placement = next(p for p in PLACEMENTS if wanted <= set(Goal.of("exact", p).placing))
            yield now.then(
                technique.offer(costing),
                goal=dataclasses.replace(now.goal, placing=Goal.of("exact", placement).placing),
                planning={"placement": placement},
                has_more_host=now.has_more_host or technique.uses_host,
                needs=needs,
                settings={"placement": placement},
            )

    def larger_budget(self, now: WhatIf) -> Iterator[WhatIf]:
        target, reserve = now.step.target, self.caller.reserve
        pool = largest = self._allowance(target, self.caller.mem_fraction).pool_bytes
        if target.platform == "gpu":  # A running allocator's limit is that of the pool which it has now.
            restarted = dataclasses.replace(target, limit_bytes=None)
            largest = max(pool, self._allowance(restarted, targets.LARGEST_ADVISED_FRACTION).pool_bytes)
        if now.step.is_too_large(now.goal, largest - reserve + now.freed()):
            return
        lean = self.judge.leanest(now)
        enough = lean.most_bytes + reserve
        asked = rounded_up(_BUDGET_MARGIN * enough)
        size = min(parse_budget(asked).bytes or 0, pool if enough <= pool else largest)
        if enough > largest or size - reserve <= now.budget:
            return
        settings: dict[str, Any] = {"budget": asked}
        environment, also = {}, ""
        if enough > pool:
            variable, fraction = targets.fraction_setting()[0], targets.LARGEST_ADVISED_FRACTION
            environment = {variable: str(fraction)}
            if "mem_fraction" in self.caller.keywords:
                settings["mem_fraction"] = fraction
            also = f", and set {variable}={fraction} before JAX starts"
        number, unit = asked[: -len("MiB")], asked[-len("MiB") :]
        yield now.then(
            f"Raise the budget to {number} {unit}: pass {keywords(**settings)}{also}.",
            budget=size - reserve,
            plan=lean.plan,
            settings=settings,
            environment=environment,
        )

    def more_devices(self, now: WhatIf) -> Iterator[WhatIf]:
        """A step's own mesh is in its code, and more CPU devices only share the same memory."""
        target = now.step.target
        if "placement" not in self.caller.keywords or len(now.step.captured.devices) > 1:
            return
        if target.platform == "cpu" or target.name not in {row.name for row in targets.catalog()}:
            return
        spreading = [t for t in TECHNIQUES if t.changes == "placement" and t.allowed_by and not t.uses_host]
        for technique in spreading:
            allowed = next(self.allowing(technique, now), now)
            allowed = dataclasses.replace(allowed, sentences=now.sentences, needs=(*now.needs, technique))
            also = {name: value for name, value in allowed.settings.items() if name not in now.settings}
            for count in (count for count in _COUNTS if count > (target.count or 1)):
                name = f"{target.name}:{count}"
                yield allowed.then(
                    f"Spread it over {count} devices, with {keywords(target=name, **also)}.",
                    planning={"target": targets.resolve(name, now.step.captured.devices)},
                    settings={"target": name},
                )

    def larger_device(self, now: WhatIf) -> Iterator[WhatIf]:
        """Of the same platform. One whose compiler is installed comes before one whose is not."""
        own, fraction = now.step.target, self.caller.mem_fraction
        if "target" not in self.caller.keywords or own.platform == "cpu":
            return
        rows = sorted(targets.catalog(mem_fraction=fraction), key=lambda r: (not r.installed, r.usable_bytes))
        rows = [row for row in rows if row.capacity_bytes > _LARGER * own.capacity_bytes]
        most = max((row.usable_bytes for row in rows), default=0) - self.caller.reserve + now.freed()
        if now.step.is_too_large(now.goal, most):
            return
        lean = self.judge.leanest(now)
        for row in rows:
            name = f"{row.name}:{own.count}" if own.count else row.name
            target = targets.resolve(name, now.step.captured.devices)
            if target.platform == own.platform and row.usable_bytes - self.caller.reserve >= lean.most_bytes:
                install = f" To plan for it, run: {row.install}" if row.install else ""
                yield now.then(
                    f"Use a larger device: {row.name} gives {format_bytes(row.usable_bytes)}, with "
                    f"{keywords(target=name, budget='auto')}.{install}",
                    budget=row.usable_bytes - self.caller.reserve,
                    planning={"target": target},
                    plan=lean.plan,
                    settings={"target": name, "budget": "auto"},
                )

    def no_optimizer_state(self, now: WhatIf) -> Iterator[WhatIf]:
        program = now.step.costing.program(Plan())
        roles = map(program.roles.of, program.graph.inputs)
        state = frozenset(i for i, role in enumerate(roles) if role is Role.OPTIMIZER_STATE)
        if state:
            yield now.then(
                "Use an optimizer with no state, such as plain optax.sgd. That changes the training.",
                dropped=state,
            )

    @staticmethod
    def _allowance(target: targets.Target, mem_fraction: float | None) -> targets.Allowance:
        return targets.usable(target, Budget(), mem_fraction=mem_fraction)


def accumulator(step: TargetedStep) -> frozenset[int]:
    """The positions of the inputs that hold it, if there is one."""
    return frozenset(i for i, name in enumerate(step.captured.names) if _ACCUMULATOR in name)


def _held_twice(step: TargetedStep) -> list[str]:
    """The arguments that training updates and the step returns whole, so the caller loses nothing."""
    program, boundary = step.costing.program(Plan()), step.costing.boundary(Plan())
    owners, returned = step.captured.arguments, successors(program.graph)
    inputs = list(enumerate(program.graph.inputs))
    trained = {owners[i] for i, v in inputs if program.roles.of(v) in (Role.WEIGHT, Role.OPTIMIZER_STATE)}
    state = trained - {owners[i] for i, v in inputs if i not in returned}

    def unshared(names: list[str]) -> int:
        pairs = zip(program.arguments, owners)
        arguments = [argument._replace(donated=argument.donated or name in names) for argument, name in pairs]
        return sum(map(step.costing.cost.size, boundary.unshared_outputs(arguments)))

    chosen: list[str] = []
    for name in (name for name in dict.fromkeys(owners) if name in state):
        if unshared(chosen) - unshared([*chosen, name]) > _WORTH_DONATING * boundary.output_bytes:
            chosen.append(name)
    return chosen


def _as_passed(argument: str) -> int | str:
    """One of a step's `*args` has no name, and is donated by its position."""
    match = re.fullmatch(r"args\[(\d+)\]", argument)
    return int(match[1]) if match else argument
