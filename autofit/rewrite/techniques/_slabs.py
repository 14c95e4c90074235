"""Tiles along space, as a technique."""

from collections.abc import Iterator, Mapping
from typing import Any

from autofit import targets
from autofit.graph import Program
from autofit.rewrite._plan import Plan, without
from autofit.rewrite._technique import TECHNIQUES, Estimator, Series, Stage, Technique, register
from autofit.rewrite.tiles.slabs import has_volumes, in_slabs, slab_options


@register
class Slabs(Technique):
    name = "slabs"
    stage = Stage.SLABS
    settings = ("slabs", "slab_memory")
    idle = "No volume that convolutions read can be cut along space"

    def apply(self, program: Program, plan: Plan) -> Program:
        return program.with_graph(in_slabs(program.graph, plan.slabs, plan.slab_memory))

    def describe(self, plan: Plan) -> str:
        share = f" down to {100 * plan.slab_memory:.3g}%" if plan.slab_memory else ""
        return f"volumes in {plan.slabs} slabs{share}"

    def options(self, plan: Plan, estimator: Estimator) -> Iterator[Series]:
        if has_volumes(estimator.program(Plan()).graph):
            earlier = without(plan, (t for t in TECHNIQUES if t.stage >= self.stage))
            found = slab_options(estimator.program(earlier).graph)
            settings = [{"slabs": option.slabs, "slab_memory": option.share} for option in found]
            yield Series(settings, [option.peak for option in found])

    def compiler_options(self, plan: Plan, backend: targets.Backend, program: Program) -> Mapping[str, Any]:
        return targets.unless_flagged(backend.fill_late) if plan.slabs > 1 else {}
