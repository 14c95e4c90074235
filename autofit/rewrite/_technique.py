"""A way to save memory. The planner, the reports and the remedies know only this interface."""

from __future__ import annotations

import abc
import enum
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, TypeVar

from autofit.cost import CostModel
from autofit.graph import Graph, Program
from autofit.targets import Backend, Target

if TYPE_CHECKING:
    from autofit.rewrite._plan import Plan


class Stage(enum.IntEnum):
    """Techniques are applied in this order, one at each stage."""

    CHECKPOINTS = enum.auto()  # This spends memory, for the later ones to save at less cost.
    KERNELS = enum.auto()
    SHARDING = enum.auto()
    MICROBATCHES = enum.auto()
    PRECISION = enum.auto()
    SLABS = enum.auto()
    TABLES = enum.auto()
    TILES = enum.auto()
    UPDATES = enum.auto()
    HOST_STATE = enum.auto()
    HOST_RESIDUALS = enum.auto()
    REMAT = enum.auto()
    COMPILER = enum.auto()  # No estimate sees what this does, so it is tried only before a refusal.


class Series(NamedTuple):
    """Settings for one technique, each of which should save more memory than the one before.

    Attributes:
      settings: What to replace in the plan. They depend on the step, and never on the budget.
      aims: For each, the working memory that it is made for, in bytes. They spare the planner from
        estimating the settings in turn.
      stride: How many places apart two settings are worth comparing. More than one says that the series is
        fine, and that each setting meets its aim if any leaner one would.
      most_room: With more working memory than this to spare, what they save is not worth a search.
    """

    settings: Sequence[Mapping[str, Any]]
    aims: Sequence[float] = ()
    stride: int = 1
    most_room: float = math.inf


class Estimate(NamedTuple):
    """Bytes per device: of arguments, results and constants, and of temporaries. Then one step's time."""

    fixed: int
    working: int
    seconds: float


class Estimator(Protocol):
    """What a technique may ask the planner about one step on one target. Answers are remembered.

    Attributes:
      given: The settings that the user fixed, such as `batch_axes`.
      target: What the step is planned for, or None if there is only a cost model.
      permissions: What the user allows.
    """

    cost: CostModel
    given: Mapping[str, Any]
    target: Target | None
    permissions: frozenset[str]

    def program(self, plan: Plan) -> Program: ...

    def estimate(self, plan: Plan) -> Estimate: ...

    def suits_host(self, plan: Plan) -> bool: ...


class Technique(abc.ABC):
    """Subclass this, and decorate the subclass with `register`.

    Attributes:
      name: One word or two, for reports.
      stage: When it is applied.
      settings: Its fields of `Plan`. The first turns it on.
      needs: The permissions without which the planner leaves it off: "shard", "offload" or "bf16".
      tolerance: The share of a result's size by which it may move that result, beyond float rounding.
      idle: The usual reason for which it changes nothing.
    """

    name: ClassVar[str]
    stage: ClassVar[Stage]
    settings: ClassVar[Sequence[str]]
    needs: ClassVar[frozenset[str]] = frozenset()
    tolerance: ClassVar[float] = 0.0
    idle: ClassVar[str] = "It finds nothing to rewrite"

    @abc.abstractmethod
    def apply(self, program: Program, plan: Plan) -> Program:
        """`program` under this technique's settings in `plan`. The result depends on nothing else."""

    def options(self, plan: Plan, estimator: Estimator) -> Iterable[Series]:
        """The ways to add it to `plan`, the likeliest first. By default it is a switch."""
        return [Series([{self.settings[0]: True}])]

    def shortcut(self, plan: Plan, estimator: Estimator) -> Mapping[str, Any]:
        """Settings that may make `plan` much faster. Every step that fits is asked, so this must be quick."""
        if self.stage not in (Stage.CHECKPOINTS, Stage.SHARDING, Stage.PRECISION):
            return {}
        return next((first for series in self.options(plan, estimator) for first in series.settings), {})

    def describe(self, plan: Plan) -> str:
        """Its part of the plan in words, when it is on."""
        return self.name

    def adapted(self, plan: Plan, estimator: Estimator) -> Plan:
        """`plan`, in which it is on, for a target that may not be the one that it was made for."""
        return plan

    def compiler_options(self, plan: Plan, backend: Backend, program: Program) -> Mapping[str, Any]:
        """The options that it needs. This is asked even when it is off."""
        return {}

    def for_backend(self, graph: Graph, backend: Backend) -> Graph:
        """Last touches to the finished graph, when it is on."""
        return graph

    def note(self, plan: Plan, estimator: Estimator) -> str:
        """What a user of `plan`, in which it is on, should know."""
        return ""

    def obstacle(self, estimator: Estimator) -> str:
        """What keeps it from helping this step."""
        return ""

    def why_idle(self, program: Program, estimator: Estimator) -> str:
        """Why it left `program` as it was, although a plan turns it on."""
        return self.obstacle(estimator) or self.idle

    @property
    def moves_arguments(self) -> bool:
        return self.stage in (Stage.SHARDING, Stage.HOST_STATE)

    @property
    def spends_memory(self) -> bool:
        return self.stage is Stage.CHECKPOINTS

    @property
    def is_visible(self) -> bool:
        """Whether a caller can tell it from the untouched step, by more than memory and time."""
        return self.moves_arguments or self.tolerance > 0


TECHNIQUES: list[Technique] = []
T = TypeVar("T", bound=type[Technique])


def register(cls: T) -> T:
    """Makes a technique known to plans and to the planner."""
    TECHNIQUES.append(cls())
    TECHNIQUES.sort(key=lambda technique: technique.stage)
    return cls
