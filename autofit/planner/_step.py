"""One captured step on one target: the thing that is planned for."""

import contextlib
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from autofit._base.errors import AutofitError, InputError
from autofit._base.units import format_bytes, parse_budget
from autofit.capture import Captured, Lowering, Placements
from autofit.cost import CostModel
from autofit.graph import Role
from autofit.planner._costing import Costing
from autofit.planner._digest import digest
from autofit.planner._options import Options
from autofit.planner._settings import Settings
from autofit.rewrite import TECHNIQUES, Plan, Stage, Technique, in_use, placement_part, without
from autofit.rewrite.split import batch_labels
from autofit.targets import Target, resolve

# A split that leaves more than this share of the working memory saves little. Two slices may leave half.
_LITTLE_SAVED = 0.85
_LOWERING_ERRORS = (RuntimeError, SystemError, ValueError)


@dataclasses.dataclass(eq=False)
class TargetedStep:
    """`costing` estimates its plans under `settings`, and `lowering` builds them.

    Attributes:
      batch_axes: The user's word on what to split, by the paths of the step's inputs.
      batch_size: Known only to a search, as is `maximized`: any other size that it varies, by name.
      placed: What an earlier plan has done to the placement of the arguments. They are not moved back.
    """

    captured: Captured
    settings: Settings
    lowering: Lowering
    batch_axes: tuple[tuple[str, int], ...] = ()
    batch_size: int | None = None
    maximized: Mapping[str, int] = dataclasses.field(default_factory=dict)
    placed: Plan = dataclasses.field(default_factory=Plan)

    @classmethod
    def of(cls, captured: Captured, settings: Settings, **others: Any) -> "TargetedStep":
        return cls(captured, settings, Lowering(captured), **others)

    def __post_init__(self) -> None:
        devices, settings, rewriter = self.captured.devices, self.settings, self.lowering.rewriter
        self.target = target = resolve(settings.target, devices)
        if target.count is not None and len(devices) > target.count:
            raise InputError(
                f"The step is spread over {len(devices)} devices, but the target {target} has only "
                f"{target.count}. Use the target {target.name}:{len(devices)}, or a smaller mesh."
            )
        rewriter.untouched.find_axes(self.batch_axes)
        given = {"batch_axes": self.batch_axes, "independent_rows": settings.independent_rows}
        host_budget = parse_budget(settings.host_budget)
        self.costing = Costing(
            rewriter, CostModel.of(target), given, target, host_budget, settings.permissions
        )
        self.base = self.placed.replace(bf16=settings.precision == "bf16")

    @property
    def identity(self) -> tuple[Any, ...]:
        """What its estimates depend on, for the key of anything that no fit rests on."""
        target = self.target
        return self.captured.fingerprint, str(target), target.attached, self.settings, self.base

    def options(
        self, uses: Callable[[Technique], bool] = lambda technique: True, base: Plan | None = None
    ) -> Options:
        """Its plans, with those of the techniques that the user allows which `uses` picks."""
        return Options(self.costing, base or self.base, filter(uses, self.techniques))

    @property
    def techniques(self) -> list[Technique]:
        """Those that the planner may add."""
        barred = {Stage.COMPILER} if self.settings.kernels else {Stage.COMPILER, Stage.KERNELS}
        return [t for t in TECHNIQUES if t.needs <= self.costing.permissions and t.stage not in barred]

    def allows(self, plan: Plan) -> bool:
        return set(in_use(plan)) <= set(self.techniques)

    def ladder(self, base: Plan) -> Iterator[Plan]:
        """`base`, and each placement above it that the user allows."""
        plans = [base]
        yield base
        for technique in (t for t in self.techniques if t.moves_arguments):
            for plan in plans[:]:
                for series in technique.options(plan, self.costing):
                    plans += (rungs := [plan.replace(**settings) for settings in series.settings])
                    yield from rungs

    @functools.cached_property
    def digest(self) -> str | None:
        """What its compiled figures depend on, for the key of a fit. None if that cannot be told."""
        captured = self.captured
        devices = self.target, jax.device_count(), jax.process_count(), self.costing.host_limit
        named = captured.name, captured.names, self.batch_size, self.maximized
        try:
            return digest(captured.graph, lambda: self.lower(Plan()), self.identity, named, devices)
        except (AutofitError, *_LOWERING_ERRORS):  # A probe says why, unless a rewrite mends it.
            return None

    @functools.cached_property
    def batch_dims(self) -> list[tuple[int, int]]:
        """Where the batch lies: pairs of an input's position and its dimension."""
        program = self.costing.program(Plan())
        if given := program.find_axes(self.batch_axes):
            return list(given.items())
        data = {i: v for i, v in enumerate(program.graph.inputs) if program.roles.of(v) is Role.DATA}
        likeliest = []
        with contextlib.suppress(AutofitError):
            for labels in batch_labels(program.graph, {})[:1]:
                found = ((i, v, labels.of(v)) for i, v in data.items())
                likeliest = [
                    (i, axis.dim) for i, v, axis in found if axis and v.shape[axis.dim] == labels.rows
                ]
        # An axis of one row cannot be followed, so another was found in its place: a length, or a width.
        single = [(i, 0) for i, v in data.items() if len(v.shape) > 1 and v.shape[0] == 1]

        def plausibility(dims: list[tuple[int, int]]) -> tuple[bool, bool]:
            """A batch leads its arrays, and tokens or labels are never weights."""
            return any(dim == 0 for _, dim in dims), any(not data[i].is_float for i, _ in dims)

        return max(likeliest, single, key=plausibility)

    def floor_bytes(self, plan: Plan) -> int:
        """What no plan with the placement of `plan` can go below."""
        return self.costing.boundary(plan).floor_bytes(self.device_count(plan))

    def device_count(self, plan: Plan) -> int:
        return max(len(self.captured.devices), self.costing.device_count(plan))

    def devices(self) -> list[Any]:
        """The attached devices that a plan may run on."""
        widest = max(self.ladder(Plan()), key=self.device_count)
        return list(self.lowering.placements(widest, self.local).devices)

    @functools.cached_property
    def local(self) -> Target:
        """What the step runs on: the target, or in a dry run the devices that hold its arguments."""
        return self.target if self.target.attached else resolve("auto", self.captured.devices)

    def runnable(self, plan: Plan) -> Plan:
        """`plan`, or in a dry run the nearest one that the devices at hand can run."""
        return plan if self.target.attached else self.adapted(plan, self.local)

    def placements(self, plan: Plan) -> Placements:
        """Where a call under `plan` takes its arguments."""
        return self.lowering.placements(placement_part(self.runnable(plan)), self.local)

    def is_too_large(self, budget: int) -> bool:
        """Whether its arguments and results alone are over `budget`, wherever the user lets them live."""
        return all(self.floor_bytes(plan) > budget for plan in self.ladder(self.base))

    def batch_multiple(self) -> int:
        """What a batch size should be a multiple of, to suit every placement that the user allows."""
        return math.lcm(*(plan.shard_devices or 1 for plan in self.ladder(Plan())))

    def adapted(self, plan: Plan, target: Target | None = None) -> Plan:
        """A plan that was written by hand or stored, as it applies to the step's target or to another."""
        own = self.costing
        costing = (
            Costing(self.lowering.rewriter, own.cost, own.given, target, own.host_budget) if target else own
        )
        for technique in in_use(plan):
            plan = technique.adapted(plan, costing)
        return plan

    def lower(self, plan: Plan, more_options: Mapping[str, Any] | None = None) -> jax.stages.Lowered:
        return self.lowering.lower(plan, self.target, more_options)

    def notes(self, plan: Plan) -> list[str]:
        """What a user of `plan` on this target should know."""
        return [note for technique in in_use(plan) if (note := technique.note(plan, self.costing))]

    def idleness(self, plan: Plan) -> Iterator[str]:
        """For each technique of `plan` that changes nothing, a warning that says why."""
        rewriter, techniques = self.lowering.rewriter, in_use(plan)

        def is_idle(technique: Technique, within: Plan) -> bool:
            plans = within, without(within, [technique])
            if technique.stage is Stage.COMPILER:
                return operator.eq(*(rewriter.compiler_options(p, self.target.platform) for p in plans))
            a, b = map(rewriter, plans)
            if (a.graph, a.arguments) == (b.graph, b.arguments):
                return True
            # A rewrite that finds nothing may still build its graph afresh.
            is_as_long = len(list(a.graph.walk())) == len(list(b.graph.walk()))
            return is_as_long and operator.eq(*map(self.costing.estimate, plans))

        for i, technique in enumerate(techniques):
            so_far = without(plan, techniques[i + 1 :])
            # A later technique may act on its settings too, as bf16 does on `kernels`.
            if is_idle(technique, so_far) and is_idle(technique, plan):
                why = technique.why_idle(rewriter(so_far), self.costing)
                setting = f"{technique.settings[0]}={getattr(plan, technique.settings[0])!r}"
                yield f"`{setting}` changes nothing in {self.captured.name}. {why}."

    def futility(self, plan: Plan) -> str:
        """If `plan` slices the batch and that is estimated to save little, a warning that says why."""
        for technique in (t for t in in_use(plan) if t.stage is Stage.MICROBATCHES):
            settings = {name: getattr(plan, name) for name in technique.settings}
            given = {name: settings.get(name, value) for name, value in self.costing.given.items()}
            costing = Costing(self.lowering.rewriter, self.costing.cost, given, self.target)
            # What is tiled needs no running sum, so that counts on both sides, as the placement does.
            placed = without(
                plan, (t for t in TECHNIQUES if not t.moves_arguments and t.stage != Stage.TABLES)
            )
            before, after = (costing.estimate(p).working for p in (placed, placed.replace(**settings)))
            if after > _LITTLE_SAVED * before:
                why = technique.obstacle(costing) or (
                    "No large operation runs whole. The memory is in what does not shrink with a slice, such "
                    "as gradients and their running sums"
                )
                return (
                    f"{self.captured.name} is estimated to {'use more' if after > before else 'save little'} "
                    f"memory in {technique.describe(plan)}: {format_bytes(after)} of temporaries, against "
                    f"{format_bytes(before)} {'untouched' if placed == Plan() else 'unsplit'}. {why}."
                )
        return ""
