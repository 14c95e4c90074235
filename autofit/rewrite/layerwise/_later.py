"""Loops over the layers for updates that cannot join the backward loop, as after clipping or microbatches."""

from collections.abc import Collection

from autofit.graph import Graph, Node, kinds, roles
from autofit.rewrite.layerwise._fuse import Aliases, is_over_layers, replacements
from autofit.rewrite.layerwise._groups import LAYERS, finishing
from autofit.rewrite.layerwise._join import joined, new_loop

Shape = tuple[int, ...]


def layered(graph: Graph) -> set[Shape]:
    """The shapes that a loop reads a layer at a time."""
    loops = filter(is_over_layers, graph.walk())
    return {v.shape for loop in loops for v in loop.scan_inputs(loop.inputs)[2]}


def in_new_loops(graph: Graph, aliases: Aliases, shapes: Collection[Shape]) -> Graph:
    """`graph`, with each pass of an update over stacks of these `shapes` in a loop of its own."""
    for length in dict.fromkeys(shape[0] for shape in shapes):
        while True:
            stored = (v for node in graph.nodes if node.op not in kinds.LIGHT for v in node.outputs)
            seeds = {
                v: LAYERS for v in (*graph.inputs, *stored) if v.shape in shapes and v.shape[0] == length
            }
            if not (found := finishing(graph, None, seeds)[:1]):
                break
            loop = new_loop(next(iter(found[0].slicings)), length)
            graph = joined(graph, loop, found, replacements(graph, loop, found, aliases))
    return graph


def with_products_by_layer(graph: Graph, aliases: Aliases) -> Graph:
    """An update with products, such as Muon's, holds stacks beside the gradient. XLA fuses any other."""
    if not (before := _multiplying(graph)):
        return graph
    sizes = {tuple(sorted(v.shape)) for node in before for v in node.inputs}
    stacks = layered(graph)
    shapes = [v.shape for v in graph.inputs if v.shape in stacks and tuple(sorted(v.shape)) in sizes]
    looped = in_new_loops(graph, aliases, shapes)
    return looped if len(_multiplying(looped)) < len(before) else graph


def _multiplying(graph: Graph) -> list[Node]:
    """The nodes of the update that multiply stacks of matrices, themselves or in their bodies."""

    def multiplies(node: Node) -> bool:
        if node.bodies:
            return any(multiplies(inner) for body in node.bodies for inner in body.nodes)
        return node.op in kinds.PRODUCTS and len(node.outputs[0].shape) > 2

    update = roles(graph).update
    return [n for n in graph.nodes if n in update and not n.params.get("is_added") and multiplies(n)]
