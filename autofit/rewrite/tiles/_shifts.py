"""Slicing the narrow values in place of the wide one that is made from them.

    logits = (hidden @ head)[:, :-1]        ->        logits = hidden[:, :-1] @ head
    d_head = hidden.T @ pad(d_logits)       ->        d_head = hidden[:, :-1].T @ d_logits

A loop cannot cut an axis whose length changes on the way. As where masked keys are skipped, values are taken
to be finite, so that a product with the padding is zero.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from jax import lax

from autofit.cost import flops
from autofit.graph import Graph, Node, Var, kinds, prune, tied_values
from autofit.graph.axes import Axis, Slicing, follow
from autofit.rewrite.split._known import is_zero
from autofit.rewrite.split._resize import resized
from autofit.rewrite.split._rows import Rows
from autofit.rewrite.tiles._find import size
from autofit.rewrite.tiles._lengths import at_whole_length, is_read_in_several_ways, shifted_elements
from autofit.rewrite.tiles._regions import without_barriers
from autofit.rewrite.tiles._written import written_as

_MOVES = frozenset({"transpose", "reshape", "squeeze", "broadcast_in_dim", "sharding_constraint"})
# What gives, from a slice of its operands, that slice of its result.
_SLICED = kinds.ELEMENTWISE | _MOVES | {"dot_general", "concatenate"}
# What gives zero if any operand is zero, and what does if all are.
_PRODUCTS = frozenset({"mul", "dot_general"})
_SUMS = _MOVES | {"add", "add_any", "sub", "neg", "convert_element_type", "reduce_sum"}
# The most operations in a row that a slice is moved through. A soft cap and a bias take about ten.
DEEPEST = 32


class Part(NamedTuple):
    """The entries from `start` to `stop` of an axis of `length`."""

    start: int
    stop: int
    length: int


class _Padded(NamedTuple):
    """A value that is zero but for `inner`, which is that `part` of its dimension `dim`."""

    inner: Var
    dim: int
    part: Part


def with_shifts_outside(graph: Graph, wide: Collection[Var]) -> Graph:
    """`graph`, where as few `wide` values as can be are sliced or padded, for the least work.

    Slicing early makes the value once for each way in which it is read. `_lengths.py` makes it once.
    """
    bare = without_barriers(graph, wide)  # No shift passes one, and the loops would drop them anyway.
    result = _with_shifts_moved(bare, wide)
    return graph if result is bare else result


def _with_shifts_moved(graph: Graph, wide: Collection[Var]) -> Graph:
    mover = Mover(graph, wide)
    for node in graph.nodes:
        mover.add(node)
    early = prune(graph.with_nodes(mover.nodes)) if len(mover.nodes) > len(graph.nodes) else graph
    width = max(map(size, wide))
    if not shifted_elements(early, width) and not is_read_in_several_ways(graph, wide):
        return early
    changed = [found for found in (early, at_whole_length(graph, wide)) if found is not graph]
    return min(changed, key=lambda found: (shifted_elements(found, width), flops(found)), default=graph)


class Mover:
    def __init__(self, graph: Graph, wide: Collection[Var]) -> None:
        self.makers, self.wide, self.nodes = graph.producers(), wide, list[Node]()
        # A second copy of these could round, and so decide, differently.
        self.once = tied_values(graph)
        self.padded: dict[Var, _Padded] = {}
        self.slices: dict[tuple[Var, int, Part], Var] = {}

    def add(self, node: Node) -> None:
        if node.op == "slice" and node.inputs[0] in self.wide and (cut := _cut(node)):
            self._sliced(node.inputs[0], *cut, node, DEEPEST, node.outputs[0])
        elif node.op == "pad" and node.outputs[0] in self.wide and (padding := _padding(node, self.makers)):
            self.padded[node.outputs[0]] = padding
            self.nodes.append(node)
        elif not self._pads_afterwards(node):
            self.nodes.append(node)

    def _sliced(self, v: Var, dim: int, part: Part, like: Node, depth: int, out: Var | None = None) -> Var:
        """That `part` of `v`, under the name `out` if one is given."""
        if v in self.padded and self.padded[v][1:] == (dim, part) and out is None:
            return self.padded[v].inner
        if out is not None or (v, dim, part) not in self.slices:
            node = self.makers[v] if depth and v in self.wide and v not in self.once else None
            if node and node.op in _SLICED and (slicing := plain_slicing(node, v, dim)):
                last = self.on_part(node, slicing, part, depth - 1)
            else:
                (last,) = written_as(lambda x: lax.slice_in_dim(x, *part[:2], axis=dim), [v], like)
            self.nodes.append(last if out is None else last.replace(outputs=[out]))
            self.slices[v, dim, part] = self.nodes[-1].outputs[0]
        return self.slices[v, dim, part]

    def on_part(self, node: Node, slicing: Slicing, part: Part, depth: int) -> Node:
        pairs = zip(node.inputs, slicing.inputs)
        inputs = [self._sliced(v, axis.dim, part, node, depth) if axis else v for v, axis in pairs]
        rows, (out,), (axis,) = Rows(part.length, 1, 0, part.stop - part.start), node.outputs, slicing.outputs
        out = out.like(shape=rows.shape(out.shape, axis)) if axis else out
        return node.replace(inputs=inputs, outputs=[out], params=resized(node, slicing, rows))

    def _pads_afterwards(self, node: Node) -> bool:
        """Runs `node` on the part of its operands that is not padding, if it gives zeros on the rest."""
        first = next((v for v in node.inputs if v in self.padded), None)
        if first is None or not self.once.isdisjoint(node.outputs):
            return False
        _, dim, part = self.padded[first]
        if (slicing := plain_slicing(node, first, dim)) is None:
            return False
        zeros = [
            axis is not None and v in self.padded and self.padded[v][1:] == (axis.dim, part)
            for v, axis in zip(node.inputs, slicing.inputs)
        ]
        vanishes = any(zeros) if node.op in _PRODUCTS else zeros[0] if node.op == "div" else all(zeros)
        if not vanishes or node.op not in _PRODUCTS | _SUMS | {"div"}:
            return False
        self.nodes.append(short := self.on_part(node, slicing, part, DEEPEST))
        if axis := slicing.outputs[0]:
            (inner,), (out,) = short.outputs, node.outputs
            edges = [(0, 0, 0)] * len(out.shape)
            edges[axis.dim] = (part.start, part.length - part.stop, 0)
            *nodes, last = written_as(lambda x: lax.pad(x, np.zeros((), x.dtype), edges), [inner], node)
            self.nodes += [*nodes, last.replace(outputs=[out])]
            self.padded[out] = _Padded(inner, axis.dim, part)
        return True


def plain_slicing(node: Node, v: Var, dim: int) -> Slicing | None:
    """How `node` runs on a slice of `v`, if a plain slice of each value will do."""
    for slicing in follow(node, v, Axis(dim)):
        pairs = zip((*node.inputs, *node.outputs), (*slicing.inputs, *slicing.outputs))
        cut = [(u, axis) for u, axis in pairs if axis]
        is_plain = all(axis.is_plain and u.shape[axis.dim] == v.shape[dim] for u, axis in cut)
        if is_plain and not any(u.aval.sharding.spec[axis.dim] for u, axis in cut):
            return slicing
    return None


def _cut(node: Node) -> tuple[int, Part] | None:
    """The one dimension that a slice shortens, and what it keeps of it."""
    parts = map(Part, node.params["start_indices"], node.params["limit_indices"], node.inputs[0].shape)
    found = [(dim, part) for dim, part in enumerate(parts) if part.stop - part.start < part.length]
    is_dense = all(stride == 1 for stride in node.params["strides"] or ())
    return found[0] if is_dense and len(found) == 1 and node.outputs[0].elements else None


def _padding(node: Node, makers: dict[Var, Node]) -> _Padded | None:
    inner, fill = node.inputs
    found = [(dim, edges) for dim, edges in enumerate(node.params["padding_config"]) if any(edges)]
    if len(found) != 1 or not is_zero(fill, makers) or not inner.elements:
        return None
    ((dim, (low, high, between)),) = found
    part = Part(low, low + inner.shape[dim], node.outputs[0].shape[dim])
    return _Padded(inner, dim, part) if low >= 0 and high >= 0 and not between else None
