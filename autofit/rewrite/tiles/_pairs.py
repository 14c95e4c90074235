"""Products of per-example gradients with each other, a pair of tiles at a time.

    for rows in tiles:
        left = jacobian(x[rows]) - mean
        for columns in tiles:
            gram[rows, columns] = left @ (jacobian(x[columns]) - mean).T

Their other readers, such as that mean and `J.T @ v`, get a plain loop, which all that wait for the same
results share. Each loop runs the network again, so `_leaves.py` is tried first.
"""

import math
from collections.abc import Collection, Mapping, Sequence

from autofit._base.errors import CannotSplitError
from autofit.graph import Graph, Node, Var, concrete_meshes, kinds, prune
from autofit.graph.batch import Labels
from autofit.rewrite.split._splitter import Splitter
from autofit.rewrite.tiles._axes import dividing
from autofit.rewrite.tiles._find import Wide
from autofit.rewrite.tiles._jacobians import find_jacobians, is_kept
from autofit.rewrite.tiles._leaves import by_leaf, with_leaves_apart
from autofit.rewrite.tiles._loop import with_axis_names, with_loops
from autofit.rewrite.tiles._regions import Region, Regions, without_barriers
from autofit.rewrite.tiles._sizes import Sizes


def with_jacobians_in_tiles(graph: Graph, sizes: Sizes) -> Graph:
    """`graph` with loops over its own per-example gradients, or as it is if one cannot be made."""
    if not any(map(sizes.cuts, find_jacobians(graph))):
        return graph
    apart = with_leaves_apart(graph)
    apart = apart if len(find_jacobians(apart)) == len(find_jacobians(graph)) else graph
    found = find_jacobians(apart)
    return by_leaf(apart, found, min(map(sizes.of, found))) or _in_pairs(apart, found, sizes) or graph


def _in_pairs(graph: Graph, found: Mapping[Wide, Labels], sizes: Sizes) -> Graph | None:
    regions = Regions(without_barriers(graph, {v for wide in found for v in wide.values}), found)
    regions.positional = {}  # The basis of a `jacrev` is an operand, which tells a loop its axis.

    def build(wide: Wide, readers: list[Node], wanted: Collection[Var]) -> tuple[Region, Graph | None]:
        region = regions.region(readers, wanted, afresh=False)
        if not region.results:
            return region, None
        count = len(region.operands)
        sides = [(wide, range(count))]
        if pair := _pair(readers[0], regions, found):
            products = [made for node, made in zip(readers, region.readers) if node.op == "dot_general"]
            region = _with_sides_apart(region, {v for made in products for v in made})
            sides = [(pair[1], range(count, 2 * count)), (pair[0], range(count))]

        def nested() -> Graph | None:
            loop = region.graph
            for side, positions in sides:
                axes = {i: axis for i in positions if (axis := found[side].of(region.operands[i]))}
                if not axes:
                    return None
                splitter = Splitter(loop, concrete_meshes(loop), along=axes)
                loop = splitter.split(
                    dividing(splitter.rows(), max(2, math.ceil(side.width / sizes.of(side))))
                )
            return loop

        try:
            return region, with_axis_names(region.graph, nested)
        except CannotSplitError:
            return region, None

    result, refused = with_loops(regions, _runs(regions, found), build)
    return None if refused else result


def _pair(node: Node, regions: Regions, found: Mapping[Wide, Labels]) -> tuple[Wide, ...]:
    """The sets of the two operands, if `node` pairs each example of one with each of the other."""
    if node.op != "dot_general" or not all(v in regions.wide for v in node.inputs):
        return ()
    sets = tuple(regions.wide[v] for v in node.inputs)
    return sets if all(is_kept(node, side, found[wide]) for side, wide in enumerate(sets)) else ()


def _runs(regions: Regions, found: Mapping[Wide, Labels]) -> list[tuple[Wide, list[Node]]]:
    """The readers, grouped by how many loops they wait for. A tree's products are added in their loop."""
    readers, outputs = regions.graph.consumers(), set(regions.graph.outputs)
    runs: dict[tuple[int, tuple[Wide, ...]], list[Node]] = {}
    waits: dict[Var, int] = {}
    terms: dict[Var, tuple[int, tuple[Wide, ...]]] = {}  # Products that one node reads, with their runs.
    floor = 0
    for node in regions.graph.nodes:
        level = max((waits.get(v, 0) for v in node.inputs), default=0)
        sets = tuple(regions.wide[v] for v in (*node.outputs, *node.inputs) if v in regions.wide)
        joined = {terms.get(v) for v in node.inputs if not v.is_literal}
        key = None
        if node.effectful:  # No reader from before it may wait for one after it.
            floor = max((level + 1 for level, _ in runs), default=0)
            terms.clear()
        elif sets and not all(v in regions.wide for v in node.outputs):
            level = max(level, floor)
            key = level, _pair(node, regions, found) or sets[:1]
        elif len(joined) == 1 and (node.op in kinds.ELEMENTWISE or node.op == "transpose"):
            (key,) = joined
        if key is not None:
            runs.setdefault(key, []).append(node)
            if len(key[1]) > 1:
                terms.update({v: key for v in node.outputs if len(readers[v]) == 1 and v not in outputs})
        waits.update({v: key[0] + 1 if key and v not in regions.wide else level for v in node.outputs})
    return [(sets[0], nodes) for (_, sets), nodes in sorted(runs.items(), key=lambda run: run[0][0])]


def _with_sides_apart(region: Region, products: Collection[Var]) -> Region:
    """`region`, where the right operands of the `products` are made from a second set of its inputs."""
    graph = region.graph
    inner = [v for node in graph.walk() for body in node.bodies for v in body.inputs]
    made = [v for node in graph.walk() for v in node.outputs]
    names = {v: v.like() for v in (*graph.inputs, *inner, *made)}
    right = graph.renamed(names)

    def paired(node: Node) -> Node:
        if node.outputs[0] not in products:
            return node
        return node.replace(inputs=[node.inputs[0], names[node.inputs[1]]])

    nodes: Sequence[Node] = [
        new for node, twin in zip(graph.nodes, right.nodes) for new in (twin, paired(node))
    ]
    both = prune(Graph([*graph.inputs, *right.inputs], nodes, graph.outputs))
    return region._replace(graph=both, operands=region.operands * 2)
