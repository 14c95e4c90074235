"""What a wrapper asks of its source of plans, and what it gets back."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from autofit import _compat as compat
from autofit import targets
from autofit._base.errors import AutofitError
from autofit.capture import Call, Captured, Runner, Step
from autofit.graph import only_raises
from autofit.planner import Settings, TargetedStep
from autofit.report import Report
from autofit.rewrite import Plan, visible_part, without_placement
from autofit.runtime._debugging import not_debugging
from autofit.runtime._moves import Mover
from autofit.runtime._transformed import transformable

# A GPU reports a failed allocation on the results, so only a call that is waited for can be retried or
# explained. The second call is the first to meet the previous one's results. Later ones run ahead as usual.
_WATCHED_CALLS = 2


@dataclasses.dataclass(frozen=True)
class Request:
    """A call that needs a plan.

    Attributes:
      is_nested: Whether the step is to run inside `jax.jit` or another transformation.
      likely: The plan of a step that differs from this one only in constants.
      placed: What an earlier plan has already done to the placement of these arguments.
    """

    step: Step
    call: Call
    captured: Captured
    say_once: Callable[[str], None]
    is_nested: bool = False
    likely: Plan | None = None
    placed: Plan = dataclasses.field(default_factory=Plan)

    def on(self, settings: Settings) -> TargetedStep:
        axes = self.step.batch_axes(self.call, settings.batch_axes)
        targeted = TargetedStep.of(self.captured, settings, batch_axes=axes, placed=self.placed)
        if not self.captured.arrivals:
            return targeted
        try:
            targeted.costing.program(placed := targeted.adapted(self.placed))
        except AutofitError:  # This step cannot be sharded, or cannot offload, so its calls fetch the arrays.
            placed = Plan()
        return dataclasses.replace(targeted, placed=placed)


@dataclasses.dataclass
class Choice:
    """A step under its plan. `lowered` is for the target, and `executable` for the arguments' devices.

    Attributes:
      is_provisional: Whether it was chosen only to be run, and `PlanSource.measure` would say more.
      finished_calls: How many calls were waited for, and seen to finish.
    """

    targeted: TargetedStep
    plan: Plan
    report: Report | None = None
    lowered: jax.stages.Lowered | None = None
    executable: jax.stages.Compiled | None = None
    is_provisional: bool = False
    finished_calls: int = 0

    @property
    def captured(self) -> Captured:
        return self.targeted.captured

    @property
    def target(self) -> targets.Target:
        return self.targeted.target

    @property
    def is_watched(self) -> bool:
        return self.finished_calls < _WATCHED_CALLS

    @property
    def promise(self) -> Report | None:
        """Only a plan that was measured for this very device has a promise to keep."""
        return self.report if self.target.attached else None

    def check(self) -> None:
        """Raises whatever the rewrite would."""
        self.targeted.lowering.rewriter(self.plan)

    def lower(self) -> jax.stages.Lowered:
        if self.lowered is None:
            with not_debugging():
                self.lowered = self.targeted.lower(self.plan)
        return self.lowered

    def trace(self) -> jax.stages.Traced:
        """It stands alone, as an export must, so it gives the results that are unchanged too."""
        with not_debugging():
            return self._local_stages(is_whole=True)[0]

    def compile(self) -> jax.stages.Compiled:
        if self.executable is None:
            with not_debugging():
                lowered = self.lower() if self.target.attached else self._local_stages()[1]
            self.executable = compat.compile_lowered(lowered)
        return self.executable

    def _local_stages(self, is_whole: bool = False) -> tuple[jax.stages.Traced, jax.stages.Lowered]:
        step = self.targeted
        return step.lowering.stages(step.runnable(self.plan), step.local, is_whole=is_whole)

    @functools.cached_property
    def has_error_if(self) -> bool:
        return any(only_raises(node) for node in self.captured.graph.walk() if node.primitive)

    @functools.cached_property
    def mover(self) -> Mover:
        arguments = self.targeted.costing.program(visible_part(self.plan)).arguments
        donated = {i for i, argument in enumerate(arguments) if argument.donated}
        return Mover(self.captured, self.targeted.placements(self.plan).arguments, donated)

    @functools.cached_property
    def runner(self) -> Runner:
        step, plan = self.targeted, self.plan  # Not `self`: a cycle would delay freeing the executable.

        def lower_whole() -> jax.stages.Lowered:
            with not_debugging():
                return step.lowering.stages(plan, step.target, is_whole=True)[1]

        return Runner(self.captured, step.placements(plan), self.mover, lower_whole)

    @functools.cached_property
    def transformable(self) -> Callable[..., Sequence[Any]]:
        """Inside a transformation, where the arguments live is the caller's business."""
        with compat.not_checking_variance(), not_debugging():
            run = transformable(self.captured, self.targeted.lowering.graph(without_placement(self.plan)))
        all_results = self.captured.all_results
        return lambda *args: all_results(run(*args), args)


class PlanSource(abc.ABC):
    """Decides what a wrapper runs. It is asked by one thread at a time."""

    @abc.abstractmethod
    def choose(self, request: Request) -> Choice:
        """What to run."""

    def measure(self, request: Request) -> Choice:
        """What `lower` and `tune` show. It is never provisional."""
        return self.choose(request)

    def tighten(self, request: Request, peak_bytes: int) -> Choice | None:
        """What to run after a choice of `peak_bytes` ran out of memory, if there is anything smaller."""
        return None
