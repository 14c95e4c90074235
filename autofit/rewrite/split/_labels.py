"""Finding the batch axis by following it through the graph, in both directions.

Sizes prove nothing, as the batch may equal the width. So each axis of each input is a seed, and is
followed by the primitives' rules: forward, and also backward, because a backward pass starts from a
broadcast scalar and noise from a key. A value that is reached along two axes, like the logits of an
all-pairs loss, has no single batch axis. Labels only decide what is tried: `_tiles` checks each node.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable

from autofit.graph import BARRIER, Const, Graph, Node, Var
from autofit.graph.axes import Axis, follow

Seed = tuple[Var, Axis]


@dataclasses.dataclass
class Labels:
    """Where one axis of `rows` rows lies in each value that it reaches."""

    rows: int
    axes: dict[Var, list[Axis]]

    def of(self, v: Var) -> Axis | None:
        found = self.axes.get(v, ())
        return found[0] if len(found) == 1 else None

    def is_ambiguous(self, v: Var) -> bool:
        return len(self.axes.get(v, ())) > 1

    def covered_bytes(self) -> int:
        """The size of what can be sliced, less that of what pairs the rows with each other."""
        return sum(v.bytes if len(found) == 1 else -v.bytes for v, found in self.axes.items())


class Follower:
    def __init__(self, graph: Graph) -> None:
        self.nodes: defaultdict[Var, list[Node]] = defaultdict(list)
        # Values that are one and the same, and by how many dimensions their axes are shifted.
        self.twins: defaultdict[Var, list[tuple[Var, int]]] = defaultdict(list)
        self._index(graph)

    def _index(self, graph: Graph) -> None:
        for node in graph.nodes:
            pairs: Iterable[tuple[Var, Var]] = ()
            if node.op == BARRIER:
                pairs = zip(node.inputs, node.outputs)
            elif node.op == "scan" and node.body:
                self._index(node.body)
                carried = zip(node.scan_inputs(node.body.inputs)[1], node.body.outputs)
                pairs = (*zip(node.inputs, node.body.inputs), *zip(node.outputs, node.body.outputs), *carried)
            else:
                for v in dict.fromkeys((*node.inputs, *node.outputs)):
                    self.nodes[v].append(node)
            for a, b in pairs:
                self.twins[a].append((b, len(b.shape) - len(a.shape)))
                self.twins[b].append((a, len(a.shape) - len(b.shape)))

    def labels(self, seeds: Iterable[Seed]) -> Labels:
        stack = list(seeds)
        first, along = stack[0]
        axes: dict[Var, list[Axis]] = {}
        while stack:
            v, axis = stack.pop()
            if axis.dim < 0 or axis in axes.get(v, ()) or len(axes.get(v, ())) > 3:
                continue
            axes.setdefault(v, []).append(axis)
            stack += [(twin, axis._replace(dim=axis.dim + shift)) for twin, shift in self.twins[v]]
            for node in self.nodes[v]:
                for tile in follow(node, v, axis):
                    places = zip((*node.inputs, *node.outputs), (*tile.inputs, *tile.outputs))
                    stack += [(u, found) for u, found in places if found is not None]
        return Labels(first.shape[along.dim] // (along.outer * along.inner), axes)

    def candidates(self, graph: Graph) -> list[tuple[Seed, Labels]]:
        """One labelling for each distinct axis among the inputs, constants and random draws."""
        drawn = [
            v for node in graph.nodes if node.op in ("random_bits", "random_split") for v in node.outputs
        ]
        fixed = [v for node in graph.nodes for v in node.inputs if isinstance(v, Const)]
        seen: set[Seed] = set()
        found = []
        for v in (*graph.inputs, *fixed, *drawn):
            for dim, size in enumerate(v.shape):
                if size > 1 and v.elements and (seed := (v, Axis(dim))) not in seen:
                    labels = self.labels([seed])
                    reached = ((u, axis) for u, axes in labels.axes.items() for axis in axes)
                    seen.update(reached)
                    found.append((seed, labels))
        return found


def batch_values(graph: Graph) -> set[Var]:
    """The values that carry the axis which runs through most of `graph`, or through a body in it."""
    found = [labels for _, labels in Follower(graph).candidates(graph)]
    values = set(max(found, key=lambda labels: sum(v.bytes for v in labels.axes)).axes) if found else set()
    bodies = [node.body for node in graph.nodes if node.body and values.isdisjoint(node.body.inputs)]
    return values.union(*map(batch_values, bodies))
