"""The changes that a user could make. Each adds itself to a `WhatIf`, and gives its mildest form first."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from autofit import targets
from autofit._base.errors import AutofitError
from autofit._base.units import Budget, format_bytes, parse_budget, parse_reserve
from autofit.graph import Role
from autofit.planner._largest import largest
from autofit.planner._settings import PERMITS
from autofit.planner._step import TargetedStep
from autofit.planner.advice._caller import Caller, Smaller, keywords
from autofit.planner.advice._donation import donating, donation_advice, held_twice
from autofit.planner.advice._judge import Judge
from autofit.planner.advice._what_if import WhatIf, rounded_up
from autofit.rewrite import TECHNIQUES, Plan
from autofit.rewrite.split import is_opaque

Change = Callable[[WhatIf], Iterator[WhatIf]]

# A budget is advised this far above what a plan takes.
_BUDGET_MARGIN = 1.02
# A device is larger from this factor. Cards that are sold with the same memory differ by a little.
_LARGER = 1.05
# The device counts to try. Past a thousand, a model is laid out by hand.
_COUNTS = tuple(2**n for n in range(1, 11))
# An advised size is round, and within this share of the largest that surely fits.
_SIZE_GRAIN = 0.2
# How each permission is offered, from the least upheaval to the most.
_OFFERS = {
    "shard": "Let autofit shard it, with {}.",
    "offload": "Let autofit use host memory with {}.",
    "bf16": "Allow bf16 with {}. It changes results.",
}
# The field of `optax.MultiStepsState` that holds the sum of the gradients.
_ACCUMULATOR = "acc_grads"


@dataclasses.dataclass(frozen=True)
class Changes:
    """Every change for one refused call."""

    caller: Caller
    judge: Judge

    def to_the_step(self) -> list[Change]:
        """Those that keep the device and the budget, from the least upheaval to the most."""
        allowing = [functools.partial(self.allowing, permission) for permission in _OFFERS]
        return [self.donation, self.more_host, self.independent_rows, self.no_accumulator, *allowing]

    def donation(self, now: WhatIf) -> Iterator[WhatIf]:
        if "donate" in self.caller.keywords and (names := held_twice(now.step)):
            sentence, donate = donation_advice(names, self.caller.donated)
            yield now.then(sentence, base=donating(now.base, names), settings={"donate": donate})

    def more_host(self, now: WhatIf) -> Iterator[WhatIf]:
        if "host_budget" in self.caller.keywords and "offload" in now.step.costing.permissions:
            yield now.then("Allow more host memory.", has_more_host=True)

    def independent_rows(self, now: WhatIf) -> Iterator[WhatIf]:
        given, calls = now.step.costing.given, filter(is_opaque, now.step.captured.graph.walk())
        if "independent_rows" in self.caller.keywords and not given["independent_rows"] and any(calls):
            yield now.then(
                "If the calls that autofit cannot see into treat each example on its own, pass "
                "independent_rows=True, and run `autofit check`.",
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

    def allowing(self, permission: str, now: WhatIf) -> Iterator[WhatIf]:
        """By the mildest value of a setting that adds `permission` to what it gives already."""
        step = now.step
        name, values = next(
            pair for pair in PERMITS.items() if any(permission in p for p in pair[1].values())
        )
        if name not in self.caller.keywords or permission in step.costing.permissions:
            return
        wanted = {permission, *values[getattr(step.settings, name)]}
        setting = {name: next(value for value, permits in values.items() if wanted <= permits)}
        obstacles = [
            f"{why}." for t in TECHNIQUES if permission in t.needs and (why := t.obstacle(step.costing))
        ]
        yield now.then(
            " ".join([*obstacles, _OFFERS[permission].format(keywords(**setting))]),
            has_more_host=now.has_more_host or permission == "offload",
            settings=setting,
        )

    def smaller(self, smaller: Smaller, now: WhatIf) -> Iterator[WhatIf]:
        """A round value that surely fits, or else the smallest, which may."""

        @functools.cache
        def at(value: int) -> WhatIf:
            sentence, settings = smaller.advice(value)
            base = donating(size.step_at(value), {*itertools.compress(captured.arguments, captured.donated)})
            return now.then(sentence, base=base, settings=settings, sizes={size.name: value})

        def most_bytes(value: int) -> float:
            return self.judge.estimated(at(value), 0).most_bytes

        captured, size = now.base.captured, dataclasses.replace(smaller.size, most=smaller.size.start - 1)
        if size.multiple <= size.most and not self.judge.is_out_of_time():
            with contextlib.suppress(AutofitError):
                value = largest(size, most_bytes, now.budget, _SIZE_GRAIN, [size.multiple])
                if size.multiple <= size.most:  # The search may have learnt that only multiples of it trace.
                    yield at(value or size.multiple)

    def larger_budget(self, now: WhatIf) -> Iterator[WhatIf]:
        target, reserve = now.step.target, parse_reserve(now.step.settings.reserve)
        pool = most = self._allowance(target, now.step.settings.mem_fraction).pool_bytes
        if target.platform == "gpu":  # A running allocator's limit is that of the pool which it has now.
            restarted = dataclasses.replace(target, limit_bytes=None)
            most = max(pool, self._allowance(restarted, targets.LARGEST_ADVISED_FRACTION).pool_bytes)
        if now.step.is_too_large(most - reserve + now.freed()):
            return
        lean = self.judge.leanest(now)
        enough = lean.most_bytes + reserve
        asked = rounded_up(_BUDGET_MARGIN * enough)
        size = min(parse_budget(asked).bytes or 0, pool if enough <= pool else most)
        if enough > most or size - reserve <= now.budget:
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
            outcome=lean._replace(basis="estimated") if lean.basis == "close" else lean,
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
        also = next(self.allowing("shard", now), now).settings.items() - now.settings.items()
        for count in (count for count in _COUNTS if count > (target.count or 1)):
            settings = {"target": f"{target.name}:{count}", **dict(also)}
            yield now.then(f"Spread it over {count} devices, with {keywords(**settings)}.", settings=settings)

    def larger_device(self, now: WhatIf) -> Iterator[WhatIf]:
        """Of the same platform. One whose compiler is installed comes before one whose is not."""
        own, fraction = now.step.target, now.step.settings.mem_fraction
        if "target" not in self.caller.keywords or own.platform == "cpu":
            return
        rows = sorted(targets.catalog(mem_fraction=fraction), key=lambda r: (not r.installed, r.usable_bytes))
        for row in rows:
            is_larger = row.capacity_bytes > _LARGER * own.capacity_bytes
            settings = {"target": f"{row.name}:{own.count}" if own.count else row.name, "budget": "auto"}
            if is_larger and targets.resolve(settings["target"]).platform == own.platform:
                install = f" To plan for it, run: {row.install}" if row.install else ""
                yield now.then(
                    f"Use a larger device: {row.name} gives {format_bytes(row.usable_bytes)}, with "
                    f"{keywords(**settings)}.{install}",
                    budget=row.usable_bytes - parse_reserve(now.step.settings.reserve),
                    settings=settings,
                )

    def no_optimizer_state(self, now: WhatIf) -> Iterator[WhatIf]:
        program = now.step.costing.program(Plan())
        # Even plain SGD may hold a count of steps and its rate.
        inputs = enumerate(program.graph.inputs)
        state = frozenset(
            i for i, v in inputs if program.roles.of(v) is Role.OPTIMIZER_STATE and v.elements > 1
        )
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
