"""Reading flattened per-example gradients a leaf at a time.

    J = concatenate([a, b], 1);  gram = J @ J.T        ->        gram = a @ a.T + b @ b.T

A leaf is one product of a layer's inputs and cotangents. If those are narrow, it can be cut along the
weight's own axis like any wide value, and each tile is made once for both sides.
"""

import itertools
from collections.abc import Collection

from jax import lax

from autofit.graph import Graph, Node, Var, closure, kinds, prune, remembered
from autofit.rewrite.split._partials import is_narrow
from autofit.rewrite.tiles._find import PER_EXAMPLE, WIDER, Wide, connected, size
from autofit.rewrite.tiles._jacobians import find_jacobians
from autofit.rewrite.tiles._loop import in_loops
from autofit.rewrite.tiles._shifts import DEEPEST, Mover, Part, plain_slicing
from autofit.rewrite.tiles._sizes import Sizes
from autofit.rewrite.tiles._written import written_as


@remembered
def with_leaves_apart(graph: Graph) -> Graph:
    leaves = _Leaves(graph)
    for node in graph.nodes:
        leaves.add(node)
    return prune(graph.with_nodes(leaves.nodes))


def by_leaf(graph: Graph, sets: Collection[Wide], limit: int) -> Graph | None:
    """`graph` with each large leaf in tiles of `limit` elements, if the rest of `sets` is no larger."""
    makers, values = graph.producers(), [v for wide in sets for v in wide.values]
    stored = sorted(size(v) for v in values if makers[v].op not in kinds.LIGHT)
    least = next((n for n, total in zip(stored, itertools.accumulate(stored)) if total > limit), 0)
    if not (limit := min(limit, least // 2)):  # Outside a loop, XLA would merge a leaf's copies.
        return None
    readers, among = graph.consumers(), set(values)

    def made_from(v: Var) -> list[Var]:
        return [u for node in readers[v] if node.op in kinds.LIGHT for u in node.outputs if u in among]

    groups = connected(graph, list(closure((v for v in values if size(v) >= least), made_from)))
    leaves = [Wide(tuple(group), PER_EXAMPLE, max(map(size, group)), 0, False) for group in groups]
    result, refused = in_loops(graph, leaves, Sizes(((PER_EXAMPLE, limit),), skip_masked=False))
    return None if refused else result


class _Leaves(Mover):
    def __init__(self, graph: Graph) -> None:
        self.found = find_jacobians(graph)
        self.sets: dict[Var, Wide] = {v: wide for wide in self.found for v in wide.values}
        super().__init__(graph, self.sets)
        # For each flattened value, the dimension that joins the leaves, and their lengths.
        self.joined: dict[Var, tuple[int, list[int]]] = {}
        self.leaves: dict[Var, list[Var]] = {}

    def add(self, node: Node) -> None:
        out, first = node.outputs[:1], next((v for v in node.inputs if v in self.joined), None)
        if node.op == "concatenate" and out[0] in self.sets and self._joins_leaves(node):
            return self.nodes.append(node)
        if first is None or len(node.outputs) != 1:
            return self.nodes.append(node)
        dim, lengths = self.joined[first]
        slicing, wide = plain_slicing(node, first, dim), self.sets[first]
        axis = slicing.outputs[0] if slicing else None
        if axis and out[0] in self.sets:
            self.joined[out[0]] = axis.dim, lengths
            return self.nodes.append(node)
        # Each leaf's product is written in full, and its sum with the others would round in a narrow type.
        is_worth_it = wide.width >= WIDER * wide.edge * len(lengths) and self.once.isdisjoint(out)
        is_sum = node.op == "dot_general" and not is_narrow(out[0].dtype)
        if slicing is None or not is_worth_it or not (axis or is_sum):
            return self.nodes.append(node)
        results: list[Var] = []
        for part in _parts(lengths):
            self.nodes.append(self.on_part(node, slicing, part, DEEPEST).cloned({}))
            results += self.nodes[-1].outputs
            if not axis and len(results) > 1:
                self.nodes += written_as(lax.add, results, node)
                results = list(self.nodes[-1].outputs)
        if axis:
            self.nodes += written_as(lambda *parts: lax.concatenate(parts, axis.dim), results, node)
        self.nodes[-1] = self.nodes[-1].replace(outputs=out)
        return None

    def _joins_leaves(self, node: Node) -> bool:
        """Notes the leaves of a concatenation, unless it joins examples. Many leaves are joined in stages."""
        (out,), dim = node.outputs, node.params["dimension"]
        examples = self.found[self.sets[out]].of(out)
        leaves = [leaf for v in node.inputs for leaf in self.leaves.get(v, [v]) if leaf.elements]
        is_alike = all(self.joined[v][0] == dim for v in node.inputs if v in self.joined)
        if examples is None or examples.dim == dim or len(leaves) < 2 or not is_alike:
            return False
        lengths = [leaf.shape[dim] for leaf in leaves]
        self.leaves[out], self.joined[out] = leaves, (dim, lengths)
        self.slices.update({(out, dim, part): leaf for part, leaf in zip(_parts(lengths), leaves)})
        return True


def _parts(lengths: list[int]) -> list[Part]:
    ends = itertools.accumulate(lengths, initial=0)
    return [Part(start, stop, sum(lengths)) for start, stop in itertools.pairwise(ends)]
