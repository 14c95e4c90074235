"""Layerwise updates, as a technique."""

from collections.abc import Iterable, Mapping
from typing import Any

from autofit._base.errors import InputError
from autofit.graph import Program
from autofit.rewrite._in_place import overwrites_stacks
from autofit.rewrite._plan import Plan
from autofit.rewrite._technique import Estimator, Room, Technique, register
from autofit.rewrite.layerwise import (
    donations,
    fused,
    with_copies_by_layer,
)
from autofit.targets import Backend


@register
class Layerwise(Technique):
    name = "layerwise update"
    part_of = "remat"
    order = 27
    defaults = {"layerwise": False}

    def apply(self, program: Program, plan: Plan) -> Program:
        graph, aliases = program.graph, donations(program)
        sunk = with_copies_by_layer(graph, {graph.inputs[i] for i in aliases.values()})
        updating = fused(sunk, aliases)
        return program if updating is sunk else program.with_graph(updating)

    def checked(self, settings: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(settings["layerwise"], bool):
            raise InputError(f"layerwise must be True or False, not {settings['layerwise']!r}.")
        return settings

    def candidates(self, plan: Plan, estimator: Estimator, room: Room) -> Iterable[Plan]:
        new = plan.replace(layerwise=True)
        return [] if estimator.program(new).graph is estimator.program(plan).graph else [new]

    def compiler_options(self, plan: Plan, backend: Backend, program: Program) -> Mapping[str, Any]:
        return backend.update_in_place if overwrites_stacks(program.graph) else {}
