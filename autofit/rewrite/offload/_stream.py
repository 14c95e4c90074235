"""Arranging a step so that what is on the host visits the device a layer, or an array, at a time.

An update of stacked layers moves into the backward loop as far as it can. What must wait, as for a global
norm, gets a loop over the layers of its own. The update of any other array is gathered in one place.
"""

from collections.abc import Collection

from autofit.graph import Graph, Node, Var, closure, in_order, kinds, roles
from autofit.rewrite import layerwise
from autofit.rewrite.layerwise import LAYERS, Shape


def streamed(graph: Graph, aliases: layerwise.Aliases, shapes: Collection[Shape]) -> Graph:
    """`graph`, with the arithmetic on stacks of these `shapes` inside loops over their layers."""
    graph = layerwise.fused(graph, aliases)
    for stacks in [node.outputs for node in graph.nodes if layerwise.is_over_layers(node)]:
        loop = next(node for node in graph.nodes if not set(stacks).isdisjoint(node.outputs))
        made = [v for v in loop.scan_outputs(loop.outputs)[1] if v.shape in shapes]
        seeds = dict.fromkeys(
            [*made, *(v for v in graph.inputs if v.shape in {u.shape for u in made})], LAYERS
        )
        found = [g for g in layerwise.finishing(graph, loop, seeds) if not set(made).isdisjoint(g.taken)]
        if found:
            graph = layerwise.joined(graph, loop, found, layerwise.replacements(graph, loop, found, aliases))
    return layerwise.in_new_loops(graph, aliases, shapes)


def by_array(graph: Graph) -> Graph:
    """An optimizer is written a stage at a time, each for all arrays. This runs it an array at a time."""
    update = roles(graph).update
    late = {
        n for n in graph.nodes if n in update and n.op in kinds.LIGHT and n.repeatable and n.outputs[0].shape
    }
    makers = graph.producers()
    others = [node for node in graph.nodes if node not in late]
    late.difference_update(closure(others, lambda node: (makers[v] for v in node.inputs if v in makers)))
    at: dict[Var, list[Node]] = {}
    for node in late:
        for v in (*node.inputs, *node.outputs):
            at.setdefault(v, []).extend([node] if v.shape else [])
    due: dict[Node, int] = {}
    for i, node in reversed(list(enumerate(graph.nodes))):
        if node not in due:
            beside = lambda n: (other for v in (*n.inputs, *n.outputs) for other in at[v])  # noqa: E731
            due.update(dict.fromkeys(closure([node], beside) if node in late else [node], i))
    return in_order(graph.with_nodes(sorted(graph.nodes, key=due.__getitem__)))
