"""Tiling a whole step: each wide value is recomputed where it is read, a tile at a time.

A wide value that one loop stacks for another, such as each layer's scores, is first moved into the second.
"""

from collections.abc import Iterator

from autofit.cost import REFERENCE
from autofit.graph import Graph, Node, Phase, Var, phase, remembered
from autofit.rewrite.remat import recompute_bodies
from autofit.rewrite.tiles._find import Wide, find_wide
from autofit.rewrite.tiles._invariants import with_invariants_inside
from autofit.rewrite.tiles._jacobians import find_jacobians
from autofit.rewrite.tiles._loop import in_tiles
from autofit.rewrite.tiles._pairs import with_jacobians_in_tiles
from autofit.rewrite.tiles._positions import from_positions
from autofit.rewrite.tiles._prepare import prepared
from autofit.rewrite.tiles._regions import statistics
from autofit.rewrite.tiles._sizes import Counts, Sizes, counts_for, sizes_within


@remembered
def _without_residuals(body: Graph, kept: tuple[bool, ...]) -> Graph:
    return body.replace(outputs=[v for v, keep in zip(body.outputs, kept) if keep])


@remembered
def insides(graph: Graph) -> dict[Node, list[Graph]]:
    """Each node's bodies, as if they gave nothing to the backward pass."""
    readers, outputs = graph.consumers(), set(graph.outputs)

    def goes_on(v: Var, node: Node) -> bool:
        # Inside a body or a checkpoint, phases do not tell a pair's two nodes apart. Their kind is the same.
        if readers[v] and all(reader.op == node.op for reader in readers[v]):
            return v in outputs
        return v in outputs or phase(node) is Phase.BACKWARD or not all(map(_is_backward_region, readers[v]))

    found = {}
    for node in graph.nodes:
        if node.bodies:
            kept = tuple(goes_on(v, node) for v in node.outputs)
            is_paired = node.op != "while" and not all(kept)
            found[node] = [_without_residuals(body, kept) if is_paired else body for body in node.bodies]
    return found


def _is_backward_region(node: Node) -> bool:
    return bool(node.bodies) and phase(node) is Phase.BACKWARD


def wide_values(graph: Graph) -> list[Wide]:
    """All that could be tiled, in `graph` and its bodies."""
    return list(_all_wide(prepared(graph)))


def _all_wide(graph: Graph) -> Iterator[Wide]:
    yield from find_wide(graph)
    yield from find_jacobians(graph)
    for bodies in insides(graph).values():
        for body in bodies:
            yield from _all_wide(body)


def _dropped(graph: Graph, sizes: Sizes) -> set[Var]:
    """The values of `graph` that will not be stored, and its loops' stacks of such."""
    found = {v for values in find_wide(graph) if sizes.cuts(values) for v in values.values}
    for node, bodies in insides(graph).items():
        for body, inside in zip(node.bodies, bodies):
            inner = _dropped(inside, sizes)
            found.update(v for v, end in zip(node.outputs, body.outputs) if end in inner)
    return found


def tiled(graph: Graph, sizes: Sizes) -> Graph:
    """`graph`, with no wide value over its size. If none can be cut, that is `graph` itself."""
    result = _tiled(ready := prepared(graph), sizes)
    return graph if result is ready else result


def tilings(graph: Graph, limit: float) -> Iterator[Graph]:
    """`graph`, and then in ever smaller tiles, for a plan that leaves them to remat's `limit` in bytes."""
    yield graph
    found, tried = wide_values(graph), set[Counts]([()])
    for elements in sizes_within(limit):
        counts = counts_for(found, elements)
        if counts not in tried:
            tried.add(counts)
            yield tiled(graph, Sizes.of_counts(found, counts, skip_masked=True))


def _tiled(graph: Graph, sizes: Sizes) -> Graph:
    graph = _recomputed(with_jacobians_in_tiles(graph, sizes), sizes)
    # A branch is repeated in blocks, and what lies between two of them is still handed over.
    handed = [v for node in graph.nodes if node.op == "cond" for v in node.outputs]
    if handed and not _dropped(graph, sizes).isdisjoint(handed):
        graph = _recomputed(graph, sizes)
    graph = graph.with_nodes(node.map_bodies(lambda body: _tiled(body, sizes)) for node in graph.nodes)
    return in_tiles(graph, sizes)


def _recomputed(graph: Graph, sizes: Sizes) -> Graph:
    """`graph`, where the second of each pair makes for itself the wide values that the first gave it."""
    repeated: set[Node] = set()
    for bodies in insides(graph).values():
        for body in bodies:
            if dropped := _dropped(body, sizes):
                repeated.update(node for node in body.nodes if not dropped.isdisjoint(node.outputs))
                repeated.update(statistics(body, dropped), from_positions(body).values())
    if repeated:
        graph = recompute_bodies(
            graph, REFERENCE, lambda problem, nodes: problem.closure(lambda n: nodes[n] in repeated)
        )
        graph = with_invariants_inside(graph)
    return graph
