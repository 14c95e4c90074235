"""Deciding, node by node, what may run on a slice of the batch.

Inside a slice a value is one of three things: *rows* of the full value; a *partial* sum, such that the
slices' values add up to the full one; or the same in every slice. A node that cannot be shown to keep
to this runs on the whole batch. That is what makes a split exact whatever the labels say.
"""

import dataclasses
from collections.abc import Collection, Sequence

import jax.numpy as jnp

from autofit.graph import BARRIER, Graph, Node, Var, restrict
from autofit.graph.axes import ADDENDS, Tile, follow
from autofit.rewrite.split._labels import Labels

_LINEAR = {"transpose", "reshape", "squeeze", "broadcast_in_dim", "neg", "reduce_sum", "slice", "rev", "copy"}
_LINEAR |= {"sharding_constraint", "real", "imag", "conj", "convert_element_type", "split", "unstack"}
_SUMS = {"add", "add_any", "sub", "concatenate", "stack", "pad", "complex"}
_PRODUCTS = {"mul", "dot_general"}


@dataclasses.dataclass
class Tiling:
    """What `nodes` do on a slice.

    Attributes:
      nodes: The graph's nodes. A scan or barrier is parted into what sees the batch and what does not.
      tiles: The nodes that run on slices. A node that passes partial sums on has a tile without axes.
      partial: How the slices of each partial value combine, such as "sum" or "max".
      addends: Operands that are added to a partial sum without being one. Only the first slice sees them.
      bodies: The tiling inside each tiled scan.
      blockers: The nodes that read rows but must run whole. For a scan, the culprit in its body.
    """

    labels: Labels
    nodes: list[Node] = dataclasses.field(default_factory=list)
    tiles: dict[Node, Tile] = dataclasses.field(default_factory=dict)
    partial: dict[Var, str] = dataclasses.field(default_factory=dict)
    addends: dict[Node, Sequence[int]] = dataclasses.field(default_factory=dict)
    bodies: dict[Node, "Tiling"] = dataclasses.field(default_factory=dict)
    blockers: dict[Node, Node] = dataclasses.field(default_factory=dict)

    def sees_rows(self, values: Sequence[Var]) -> bool:
        return any(v in self.labels.axes for v in values)

    def add(self, node: Node, tile: Tile | None = None) -> None:
        self.nodes.append(node)
        if tile is not None:
            self.tiles[node] = tile

    def labelled(self, node: Node) -> Tile:
        return Tile(tuple(map(self.labels.of, node.inputs)), tuple(map(self.labels.of, node.outputs)))


def tile(graph: Graph, labels: Labels) -> Tiling:
    """The tiling of a whole step, where a finished sum may be used in any way by a later pass."""
    tiling = Tiling(labels)
    for node in graph.nodes:
        _tile_node(tiling, node, in_loop=False)
    _merge_sums(tiling, graph)
    return tiling


def _tile_node(tiling: Tiling, node: Node, in_loop: bool) -> None:
    values = (*node.inputs, *node.outputs)
    if not tiling.sees_rows(values):
        return tiling.add(node)
    culprit: Node | None = node
    if node.repeatable and not any(map(tiling.labels.is_ambiguous, values)):
        if node.op == BARRIER:
            return _tile_barrier(tiling, node)
        culprit = _tile_scan(tiling, node, in_loop) if node.op == "scan" else _tile_primitive(tiling, node)
    if culprit is not None:
        tiling.add(node)
        tiling.blockers[node] = culprit


def _tile_primitive(tiling: Tiling, node: Node) -> Node | None:
    wanted = tiling.labelled(node)
    v, axis = next((v, axis) for v in (*node.inputs, *node.outputs) if (axis := tiling.labels.of(v)))
    for found in follow(node, v, axis):
        if found[:2] == wanted[:2] and (found.reduce != "sum" or _sums_exactly(node)):
            tiling.add(node, found)
            if found.reduce:
                tiling.partial.update(dict.fromkeys(node.outputs, found.reduce))
                tiling.addends[node] = ADDENDS.get(node.op, ())
            return None
    return node


def _sums_exactly(node: Node) -> bool:
    """A boolean product is no sum, and a slice's sum may overflow eight bits of float."""
    dtype = node.outputs[0].dtype
    return dtype != jnp.bool_ and not (jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize == 1)


def _tile_barrier(tiling: Tiling, node: Node) -> None:
    rows = [v in tiling.labels.axes for v in node.outputs]
    for v, u, sliced in zip(node.inputs, node.outputs, rows):
        if not sliced:
            tiling.add(node.replace(inputs=[v], outputs=[u]))
    node = restrict(node, rows)
    tiling.add(node, tiling.labelled(node))


def _linear_addends(node: Node, partial: Collection[Var]) -> list[int] | None:
    """If `node` is linear in its partial operands, the other operands that it adds to them."""
    marks = [v in partial for v in node.inputs]
    if not node.repeatable or not jnp.issubdtype(node.outputs[0].dtype, jnp.inexact):
        integer_sum = node.op in ("add", "add_any")
        return [i for i, mark in enumerate(marks) if not mark] if integer_sum else None
    if node.op in _SUMS:
        return [i for i, mark in enumerate(marks) if not mark]
    if node.op == "select_n" and not marks[0]:
        return [i for i, mark in enumerate(marks) if i and not mark]
    if node.op == BARRIER:
        return [] if all(marks) else None
    scaled = node.op in _PRODUCTS and sum(marks) == 1
    first_only = node.op in _LINEAR | {"div"} and marks[0] and sum(marks) == 1
    return [] if scaled or first_only else None


def _pass_on(tiling: Tiling, node: Node, addends: Sequence[int]) -> None:
    tiling.tiles[node] = Tile((None,) * len(node.inputs), (None,) * len(node.outputs))
    tiling.partial.update(dict.fromkeys(node.outputs, "sum"))
    tiling.addends[node] = addends


def _merge_sums(tiling: Tiling, graph: Graph) -> None:
    """Adds up the gradients of a shared weight within the slice, so that they need one accumulator."""
    readers = graph.replace(nodes=tiling.nodes).consumers()
    outputs = set(graph.outputs)
    stage = _stages(tiling)
    sums = {v for v, kind in tiling.partial.items() if kind == "sum"}
    passing = []
    for node in tiling.nodes:
        private = all(v in sums and len(readers[v]) == 1 and v not in outputs for v in node.inputs)
        if node not in tiling.tiles and node not in tiling.blockers and node.inputs and private:
            if _linear_addends(node, sums) == [] and len({stage[v] for v in node.inputs}) == 1:
                sums.update(node.outputs)
                stage.update(dict.fromkeys(node.outputs, stage[node.inputs[0]]))
                passing.append(node)
    merged: set[Var] = set()
    for node in reversed(passing):
        if node.op in ("add", "add_any") or merged.intersection(node.outputs):
            merged.update(node.inputs)
            _pass_on(tiling, node, ())


def _stages(tiling: Tiling) -> dict[Var, int]:
    """How many finished sums lie, one after another, behind each value."""
    stage: dict[Var, int] = {}
    for node in tiling.nodes:
        finishing = node in tiling.tiles
        level = max((stage.get(v, 0) + (finishing and v in tiling.partial) for v in node.inputs), default=0)
        stage.update(dict.fromkeys(node.outputs, level))
    return stage


def _tile_scan(tiling: Tiling, node: Node, in_loop: bool) -> Node | None:
    """A scan is tiled if all of its body is. Sums may build up in its carry, and leave through its ys."""
    assert node.body is not None
    labels = tiling.labels
    outer, inner = (*node.inputs, *node.outputs), (*node.body.inputs, *node.body.outputs)
    if any((labels.of(a) is None) != (labels.of(b) is None) for a, b in zip(outer, inner)):
        return node  # The loop runs over the batch itself.
    if in_loop and any(v in tiling.partial for v in node.inputs):
        consts, _, xs = node.scan_inputs(node.inputs)
        if any(v in tiling.partial for v in (*consts, *xs)):
            return node
    carry = node.scan_inputs(node.body.inputs)[1]
    starts = node.scan_inputs(node.inputs)[1]
    summed = {v for v, start in zip(carry, starts) if in_loop and start in tiling.partial}
    while True:
        body = _tile_body(node.body, labels, summed)
        if body.blockers:
            return next(iter(body.blockers.values()))
        ends = {v for v, end in zip(carry, node.body.outputs) if end in body.partial}
        if ends <= summed:
            break
        summed |= ends
    if ends != summed:
        return node

    varies = [v in body.partial or v in labels.axes for v in node.body.outputs]
    if not in_loop and not all(varies):
        # What does not depend on the batch, such as a key, is made once by a loop of its own.
        fixed = restrict(node, [not mark for mark in varies])
        if tiling.sees_rows(fixed.inputs):
            return node
        tiling.add(fixed)
        node = node.replace(outputs=[v if mark else v.like() for v, mark in zip(node.outputs, varies)])
    tiling.add(node, tiling.labelled(node))
    assert node.body is not None
    tiling.bodies[node] = body
    tiling.partial.update(
        {v: "sum" for v, end in zip(node.outputs, node.body.outputs) if end in body.partial}
    )
    tiling.addends[node] = [
        i
        for i, (start, v) in enumerate(zip(node.inputs, node.body.inputs))
        if v in summed and not (in_loop and start in tiling.partial)
    ]
    return None


def _tile_body(graph: Graph, labels: Labels, summed: Collection[Var]) -> Tiling:
    """Inside a loop there is no later pass, so a partial sum may only be used linearly."""
    tiling = Tiling(labels, partial=dict.fromkeys(summed, "sum"))
    for node in graph.nodes:
        reads_partial = any(v in tiling.partial for v in node.inputs)
        if not reads_partial or (node.op == "scan" and tiling.sees_rows(node.inputs)):
            _tile_node(tiling, node, in_loop=True)
            if any(tiling.partial.get(v, "sum") != "sum" for v in node.outputs):
                tiling.blockers[node] = node
            continue
        addends = _linear_addends(node, tiling.partial)
        tiling.add(node)
        if addends is None or tiling.sees_rows((*node.inputs, *node.outputs)):
            sources = [
                n for n in tiling.nodes if any(v in tiling.partial for v in n.outputs if v in node.inputs)
            ]
            tiling.blockers[node] = sources[0] if sources else node
        else:
            _pass_on(tiling, node, addends)
    return tiling
