"""Updating each layer inside the backward loop, so that the gradient of all layers never exists.

    for layer in reversed(layers):
        cotangent, gradient = backward(layer, cotangent)
        weights[layer], state[layer] = update(gradient, weights[layer], state[layer])

Only what the graph proves to be independent between layers moves in, so clipping by a global norm, or
skipping a step that overflowed, is left as it is. Unrolled layers need no rewrite: XLA orders them so itself.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from autofit._base.errors import InputError
from autofit.graph import Graph, Program
from autofit.rewrite._in_place import overwrites_stacks
from autofit.rewrite._plan import Plan
from autofit.rewrite._technique import Estimator, Room, Technique, register
from autofit.rewrite.layerwise._copies import with_copies_by_layer, with_copies_sunk
from autofit.rewrite.layerwise._fuse import Aliases, donations, fused, is_over_layers, replacements
from autofit.rewrite.layerwise._groups import Group, finishing, is_tied
from autofit.rewrite.layerwise._join import in_order, joined
from autofit.targets import Backend

__all__ = [
    "Aliases",
    "Group",
    "Layerwise",
    "accumulated_in_place",
    "donations",
    "finishing",
    "fused",
    "in_order",
    "is_over_layers",
    "is_tied",
    "joined",
    "replacements",
    "with_copies_sunk",
]


def accumulated_in_place(graph: Graph) -> Graph:
    """A split step, with each layer's gradient added to its running sum inside the backward loop."""
    return fused(graph, {}, only_sums=True)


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
