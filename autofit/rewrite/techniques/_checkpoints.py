"""Dropping the step's own checkpoints, as a technique."""

from collections.abc import Iterable

from autofit.graph import Program
from autofit.rewrite._plan import Plan
from autofit.rewrite._technique import Estimator, Series, Stage, Technique, register
from autofit.rewrite.checkpoints import has_checkpoints, without_checkpoints


@register
class Checkpoints(Technique):
    """With remat after it, this loosens the step's checkpoints, or moves them."""

    name = "own checkpoints dropped"
    stage = Stage.CHECKPOINTS
    settings = ("drop_checkpoints",)
    idle = "The step has no `jax.checkpoint` of its own that can be dropped"

    def apply(self, program: Program, plan: Plan) -> Program:
        graph = without_checkpoints(program.graph)
        return (
            program if graph is program.graph else program.with_graph(graph).with_arguments(program.arguments)
        )

    def options(self, plan: Plan, estimator: Estimator) -> Iterable[Series]:
        return super().options(plan, estimator) if has_checkpoints(estimator.program(Plan()).graph) else []
