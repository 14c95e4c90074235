"""Finding the batch axis by following it through the graph, in both directions.

Sizes prove nothing, as the batch may equal the width. So each axis of each input is a seed, and is
followed by the primitives' rules: forward, and also backward, because a backward pass starts from a
broadcast scalar and noise from a key. A value that is reached along two axes, like the logits of an
all-pairs loss, has no single batch axis. Labels only decide what is tried: `_tiles` checks each node.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator

from autofit.graph import BARRIER, Const, Graph, Node, Var, analogue, kinds, links, regions
from autofit.graph.axes import Axis, NodeAxes, Slicing

Seed = tuple[Var, Axis]
# A batch may be made in the step: drawn, counted out, or cut from a data set.
_SOURCES = {"random_bits", "random_split", "iota", "scan", "while", "cond", *kinds.PRODUCTS}
# Two axes already make a value ambiguous. A few more are followed so that its neighbours show as
# ambiguous too, and no more than that, as reshapes can go on making new ones.
_MOST_AXES = 4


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


def on_device(whole: Var, shard: Var, axis: Axis) -> Axis | None:
    """Where the rows of `whole` lie in the `shard` of it that a `shard_map` sees."""
    devices = whole.shape[axis.dim] // shard.shape[axis.dim]
    if axis.outer % devices == 0:
        return axis._replace(outer=axis.outer // devices)
    return axis if axis.outer == 1 and axis.rows(whole) % devices == 0 else None


def across(node: Node) -> list[tuple[Var, Var]]:
    """Each operand and result of `node`, with the value that stands for it in the body."""
    return [*zip(node.inputs, node.body.inputs), *zip(node.outputs, node.body.outputs)]


def is_transparent(node: Node) -> bool:
    """Whether rows are followed into the node's bodies. Any other higher-order node runs whole."""
    if node.op == "shard_map":
        return all(inner.op != "shard_map" for inner in node.body.walk())
    return bool(node.bodies)


def masked(node: Node) -> list[tuple[Var, Var]]:
    """The test of a `while` under `vmap`, with each result. Their leading dimensions are the same."""
    test = regions.rule(node).decider(node) if node.bodies else None
    return [(test, v) for v in node.outputs] if test is not None and test.shape else []


class Follower:
    """An index of a graph and its bodies, through which any number of axes can then be followed."""

    def __init__(self, graph: Graph) -> None:
        self.nodes: defaultdict[Var, list[NodeAxes]] = defaultdict(list)
        # Values that are one and the same, and by how many dimensions their axes are shifted.
        self.twins: defaultdict[Var, list[tuple[Var, int]]] = defaultdict(list)
        self.shards: defaultdict[Var, list[Var]] = defaultdict(list)
        self.wholes: defaultdict[Var, list[Var]] = defaultdict(list)
        self.joined: set[Var] = set()  # The results of `shard_map`s.
        self._index(graph)

    def _index(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node.op != BARRIER and not is_transparent(node):
                indexed = NodeAxes(analogue(node))
                for v in dict.fromkeys(indexed.values):
                    self.nodes[v].append(indexed)
                continue
            for body in node.bodies:
                self._index(body)
            if node.bodies and regions.rule(node).is_manual:
                self.joined.update(node.outputs)
                for whole, shard in across(node):
                    if whole.elements:
                        self.shards[whole].append(shard)
                        self.wholes[shard].append(whole)
            else:
                for a, b, _ in links(node):
                    self.twins[a].append((b, len(b.shape) - len(a.shape)))
                    self.twins[b].append((a, len(a.shape) - len(b.shape)))
                for a, b in masked(node):
                    self.twins[a].append((b, 0))
                    self.twins[b].append((a, 0))

    def labels(self, seeds: Iterable[Seed]) -> Labels:
        stack = list(seeds)
        first, along = stack[0]
        rows = along.rows(first)
        axes: dict[Var, list[Axis]] = {}
        # Slicings go by identity, as comparing one would read all its operands.
        followed: dict[tuple[int, int], Slicing] = {}
        while stack:
            v, axis = stack.pop()
            known = axes.get(v, ())
            if not 0 <= axis.dim < len(v.shape) or axis in known or len(known) >= _MOST_AXES:
                continue
            axes.setdefault(v, []).append(axis)
            if v in self.twins:
                stack += [(twin, axis._replace(dim=axis.dim + shift)) for twin, shift in self.twins[v]]
            if self.shards:
                stack += self._through_shard_maps(v, axis, rows)
            for node in self.nodes.get(v, ()):
                for slicing in node.follow(v, axis):
                    if (key := (id(node), id(slicing))) not in followed:
                        followed[key] = slicing
                        places = zip(node.values, slicing.inputs + slicing.outputs)
                        stack += [(u, found) for u, found in places if found is not None]
        return Labels(rows, axes)

    def _through_shard_maps(self, v: Var, axis: Axis, rows: int) -> Iterator[Seed]:
        for shard in self.shards.get(v, ()):
            if found := on_device(v, shard, axis):
                yield shard, found
        for whole in self.wholes.get(v, ()):
            outer, left = divmod(whole.shape[axis.dim], rows * axis.inner)
            outside = axis._replace(outer=outer)
            if not left and on_device(whole, v, outside) == axis:
                yield whole, outside
            elif whole in self.joined:
                # A residual lays all devices' shards side by side. It has one device's rows, many times over.
                yield whole, axis._replace(outer=axis.outer * whole.shape[axis.dim] // v.shape[axis.dim])

    def candidates(self, graph: Graph) -> list[tuple[Seed, Labels]]:
        """One labelling for each distinct axis among the inputs, constants, and values made in the step."""
        made = [v for node in graph.nodes if node.op in _SOURCES for v in node.outputs]
        fixed = [v for node in graph.nodes for v in node.inputs if isinstance(v, Const)]
        seen: set[tuple[Var, int]] = set()
        found = []
        for v in (*graph.inputs, *fixed, *made):
            for dim, size in enumerate(v.shape):
                if size > 1 and v.elements and (v, dim) not in seen:
                    labels = self.labels([seed := (v, Axis(dim))])
                    seen.update((u, axis.dim) for u, axes in labels.axes.items() for axis in axes)
                    found.append((seed, labels))
        return found
