"""`apply`: a step under a given plan, with no search."""

import dataclasses
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from autofit._base.errors import InputError
from autofit.planner import Settings
from autofit.rewrite import Plan
from autofit.runtime import Choice, PlanSource, Request, Wrapper

P = ParamSpec("P")
R = TypeVar("R")


@dataclasses.dataclass(frozen=True)
class GivenPlan(PlanSource):
    plan: Plan
    settings: Settings
    warns: bool = True  # Whether to say that the plan saves little.

    def choose(self, request: Request) -> Choice:
        targeted = request.on(self.settings)
        given = {name: value for name, value in targeted.costing.given.items() if value}
        choice = Choice(targeted, targeted.adapted(self.plan.replace(**given)))
        choice.check()  # A refusal comes now, and is not remembered.
        for note in targeted.notes(choice.plan):
            request.say_once(note)
        if self.warns:
            for warning in filter(None, [targeted.futility(choice.plan), *targeted.idleness(choice.plan)]):
                request.say_once(warning)
        return choice


def apply(
    step: Callable[P, R],
    plan: Plan,
    *,
    target: str = "auto",
    donate: Any = None,
    batch_axes: Any = None,
    independent_rows: bool = False,
) -> Wrapper[P, R]:
    """Returns `step` rewritten by `plan`. Nothing is searched, and no memory is checked.

    A split that is estimated to save little says so once, and names what it held whole. So does any
    setting that changes nothing, with the reason.

    Args:
      step: A training step, bare or under `jax.jit`, `pmap`, `nnx.jit` or `eqx.filter_jit`.
      plan: What to do to it.
      target: What `.lower` lowers for.
      donate: As for `fit_memory`.
      batch_axes: As for `fit_memory`.
      independent_rows: As for `fit_memory`.

    Raises:
      CannotSplitError: At the first call, if `plan` splits a step that has no useful exact split.
    """
    if not isinstance(plan, Plan):
        raise InputError(f"apply takes a Plan, such as autofit.Plan(microbatches=4), not {plan!r}.")
    settings = Settings.among(locals())
    wrapper = Wrapper(step, GivenPlan(plan, settings), donate)
    wrapper.settings = settings.given()
    wrapper.plan = plan.replace(independent_rows=True) if independent_rows else plan
    return wrapper


def on_trial(step: Callable[P, R], plan: Plan, donate: Any = None, batch_axes: Any = None) -> Wrapper[P, R]:
    """`apply`, for a step that is only to be timed or compared. What it saves there does not matter."""
    return Wrapper(step, GivenPlan(plan, Settings(batch_axes=batch_axes), warns=False), donate)
