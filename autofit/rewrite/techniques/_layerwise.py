"""Layerwise updates, as a technique."""

from collections.abc import Iterable, Mapping
from typing import Any

from autofit.graph import Program
from autofit.rewrite._in_place import overwrites_stacks
from autofit.rewrite._plan import Plan
from autofit.rewrite._technique import Estimator, Series, Stage, Technique, register
from autofit.rewrite.layerwise import (
    donations,
    fused,
    is_over_layers,
    why_not_fused,
    with_copies_by_layer,
    with_products_by_layer,
)
from autofit.targets import Backend


@register
class Layerwise(Technique):
    name = "layerwise update"
    stage = Stage.UPDATES
    settings = ("layerwise",)

    def apply(self, program: Program, plan: Plan) -> Program:
        graph, aliases = program.graph, donations(program)
        sunk = with_copies_by_layer(graph, {graph.inputs[i] for i in aliases.values()})
        updating = with_products_by_layer(fused(sunk, aliases), aliases)
        return program if updating is sunk else program.with_graph(updating)

    def describe(self, plan: Plan) -> str:
        return "layers updated during the backward pass"

    def options(self, plan: Plan, estimator: Estimator) -> Iterable[Series]:
        has_loop = any(map(is_over_layers, estimator.program(Plan()).graph.walk()))
        return super().options(plan, estimator) if has_loop else []

    def why_idle(self, program: Program, estimator: Estimator) -> str:
        return why_not_fused(program.graph)

    def compiler_options(self, plan: Plan, backend: Backend, program: Program) -> Mapping[str, Any]:
        return backend.update_in_place if overwrites_stacks(program.graph) else {}
