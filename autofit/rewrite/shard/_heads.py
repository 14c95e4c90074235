"""Attention over a sequence that is spread: each device takes some heads, and sees whole sequences.

    query = constrain(constrain(query, by_sequence), by_heads)      # an all-to-all; so too keys and values
    output = constrain(constrain(softmax(query @ key.T) @ value, by_heads), by_sequence)

This is Ulysses (Jacobs et al., 2023), which is balanced under a causal mask. With one constraint in place of
two, XLA may move the scores. Where the devices divide no axis of heads, each keeps its own queries and
gathers the keys. A fused call does all this itself as it is lowered.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from autofit import _compat as compat
from autofit.graph import Graph, Node, Var, kinds
from autofit.graph.axes import Axis
from autofit.graph.batch import Follower
from autofit.rewrite.shard._batch import Batch, Sharding, along
from autofit.rewrite.shard._constraints import constraint

_CUDNN = compat.CUDNN_FORWARD, compat.CUDNN_BACKWARD


class Heads:
    """Where the sequence's devices go inside the attention of `graph`.

    Attributes:
      nodes: Those that read or make a value for each pair of tokens, and the step's own calls of cuDNN.
      gathering: One for each attention whose heads cannot be divided.
    """

    def __init__(self, graph: Graph, batch: Batch) -> None:
        assert batch.sequence is not None
        self._batch, self._labels = batch, batch.sequence
        self._devices = math.prod(batch.sequence_axes.values())
        self._inside: dict[Var, Axis] = {}
        self.gathering: list[Node] = []
        self.nodes = dict.fromkeys(filter(self._attends, graph.walk()))
        follower = Follower(graph.expanded(lambda node: [node] if node.bodies or node in self.nodes else []))
        for node in self.nodes:
            if node.op in _CUDNN:
                self._split_call(node)
            elif node.op in kinds.PRODUCTS and self._is_pair(v := node.outputs[0]) and v not in self._inside:
                self._split_scores(node, follower)

    def _is_pair(self, v: Var) -> bool:
        return self._labels.is_ambiguous(v)

    def _attends(self, node: Node) -> bool:
        values = (*node.inputs, *node.outputs)
        if node.op in _CUDNN:
            is_attention = node.inputs[0] in self._labels.axes
        else:
            is_attention = not node.bodies and any(map(self._is_pair, values))
        return is_attention and not node.outputs[0].aval.sharding.mesh.manual_axes

    def _split_scores(self, product: Node, follower: Follower) -> None:
        (scores,), devices = product.outputs, self._devices
        positions = self._labels.axes[scores]
        taken = {axis.dim for axis in positions} | {self._batch.dim(scores)}
        heads = [
            Axis(dim, inner=size // devices)
            for dim, size in enumerate(scores.shape)
            if dim not in taken and size % (devices * math.prod(scores.sharded_over(dim).values())) == 0
        ]
        self.gathering += [] if heads else [product]
        # Of the two positions, the queries' is in more values: each row has its maximum and its sum.
        found = (follower.labels([(scores, axis)]) for axis in heads or positions)
        labels = max(found, key=lambda labels: len(labels.axes))
        self._inside.update({v: axis for v in labels.axes if (axis := labels.of(v)) and axis.outer == 1})

    def _split_call(self, call: Node) -> None:
        """Its heads and positions are dimensions 1 and 2, in either order."""
        query, key = call.inputs[:2]
        position = self._labels.of(query)
        if position is None or key.shape[3 - position.dim] % self._devices:
            self.gathering.append(call)
            return
        for v in (*call.inputs[:3], *call.inputs[4:], *call.outputs[:3]):
            if len(v.shape) > 2:  # The statistics have no width, and their heads come first.
                self._inside[v] = Axis(3 - position.dim if len(v.shape) > 3 else 1)

    def swapped(self, graph: Graph, mesh: Any) -> Graph:
        """`graph`, or one that shares its nodes, with constraints on the way into attention and out."""
        return graph.expanded(lambda node: self._around(node, mesh) if node in self.nodes else [node])

    def _within(self, v: Var) -> Sharding:
        """Heads that the step has sharded itself are divided further."""
        batch = self._batch
        own = (axis for axis in v.sharding if axis.name not in batch.axes | batch.sequence_axes)
        return (*own, *batch.examples(v), *along(v, self._inside.get(v), batch.sequence_axes))

    def _way_in(self, v: Var, is_edge: bool) -> Sequence[Sharding]:
        """The constraints on an operand of a product or a kernel, if `is_edge`, or else of a lighter node."""
        if v not in self._labels.axes:
            return [self._within(v)] if is_edge and v in self._inside else []
        if is_edge:
            return [self._batch.rows(v), self._within(v)]
        return [] if v in self._inside else [self._within(v)]  # Segment ids are gathered, and not their mask.

    def _around(self, node: Node, mesh: Any) -> Iterator[Node]:
        is_edge = node.op in kinds.PRODUCTS or node.op in _CUDNN
        pin = functools.partial(constraint, node, mesh, decided=self._batch.sequence_axes)
        names = {v: v for v in node.inputs}
        for v in (v for v in names if not self._is_pair(v)):
            for sharding in self._way_in(v, is_edge):
                yield (last := pin(names[v], v.like(), sharding))
                names[v] = last.outputs[0]
        made = {v: v.like() for v in node.outputs if is_edge and v in self._inside}
        yield node.rewired(names).replace(outputs=[made.get(v, v) for v in node.outputs])
        for v, source in made.items():
            yield pin(source, v, self._within(v))
