"""Putting a group of operations into a loop of its own, over tiles of rows.

    for start in range(0, rows, size):
        rows = slice(start, start + size)
        gradient = zeros(tile).at[ids - start].add(cotangent)
        table[rows], state[rows] = update(gradient, table[rows], state[rows])

The results are carried, and written a tile at a time. The rows that `size` leaves over get a second loop.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from autofit._base.scopes import TILES_SCOPE
from autofit.graph import OVERWRITE, Const, Graph, Node, Var, in_order, kinds
from autofit.graph.axes import Axis, Slicing
from autofit.rewrite.layerwise._groups import CHEAP, Cut, Group, stacks
from autofit.rewrite.layerwise._join import new_loop, without_results
from autofit.rewrite.layerwise._parts import on_part
from autofit.rewrite.split import WIDE, Rows, identity, is_widened, wide_params

_COMBINE = {"sum": lax.add_p, "max": lax.max_p, "min": lax.min_p, "and": lax.and_p, "or": lax.or_p}


class RowCut(Cut):
    """Tiles of rows. What is over `stored_bytes`, such as a gradient or logits, is made in tiles too."""

    by_index, stores = True, False

    def __init__(self, stored_bytes: float) -> None:
        self.stored_bytes = stored_bytes

    def allows(self, node: Node, slicing: Slicing) -> bool:
        if not slicing.reduce:
            return True
        is_rounded = is_widened(slicing.reduce, node.outputs[0].dtype) and node.op not in kinds.PRODUCTS
        return slicing.reduce in _COMBINE and not is_rounded and node.op != "scatter-add"

    def remakes(self, node: Node, v: Var) -> bool:
        return node.op in CHEAP or v.bytes > self.stored_bytes


class Places(NamedTuple):
    """The operands whose memory results take. One that is `foreign` may live elsewhere than its result."""

    taken: Mapping[Var, Var] = {}
    foreign: Collection[Var] = ()


def in_tiles(graph: Graph, group: Group, rows: int, size: int, places: Places, at: int) -> Graph:
    """`graph`, with `group` in a loop over tiles of `size` rows, no sooner than position `at`."""
    last = list(group.slicings)[-1]
    sums = {node.outputs[0]: node for node, slicing in group.slicings.items() if slicing.reduce}
    old = {v: places.taken[v] for v in group.given if v in places.taken and places.taken[v].aval == v.aval}
    nodes, ends = list[Node](), dict[Var, Var]()
    for v in group.given:
        if v not in old:
            nodes.append(last.helper("zeros", [], [v.like()], aval=v.aval))
        elif old[v] in places.foreign:
            nodes.append(last.helper("copy", [old[v]], [v.like()]))
        ends[v] = old[v] if v in old and old[v] not in places.foreign else nodes[-1].outputs[0]
    for v, node in sums.items():
        nodes += _first_total(node, group.slicings[node])
        ends[v] = nodes[-1].outputs[0]
    most = rows - rows % size
    for starts, count in ((range(0, most, size), size), ([most], rows - most)):
        if count:
            nodes.append(_Tile(group, Rows(rows, 1, 0, count), ends, old).loop(np.array(starts, np.int32)))
            ends = dict(zip(ends, nodes[-1].outputs))
    rounded = {v: end for v, end in ends.items() if end.dtype != v.dtype}
    results = {end: v for v, end in ends.items() if v not in rounded}
    nodes[-1] = nodes[-1].replace(outputs=[results.get(v, v) for v in nodes[-1].outputs])
    nodes += [
        last.helper("convert_element_type", [end], [v], new_dtype=v.dtype) for v, end in rounded.items()
    ]
    rest = [without_results(node, ends) for node in graph.nodes]
    return in_order(graph.replace(nodes=[*rest[:at], *nodes, *rest[at:]]))


def _first_total(node: Node, slicing: Slicing) -> list[Node]:
    """The nodes that make what the tiles' parts are added to."""
    (v,), kind = node.outputs, str(slicing.reduce)
    if node.op == "gather" and node.params["mode"] is lax.GatherScatterMode.FILL_OR_DROP:
        # An index that is in no tile gives the fill value, as it does here.
        table, indices = node.inputs
        zeros = node.helper("zeros", [], [blank := table.on_device()], aval=blank.aval)
        return [zeros, node.replace(inputs=[blank, indices], outputs=[v.like()])]
    total = v.like(dtype=WIDE) if node.op in kinds.PRODUCTS and is_widened(kind, v.dtype) else v.like()
    fill = Const(jax.core.ShapedArray((), total.dtype), identity(kind, total.dtype))
    return [node.helper("full", [fill], [total], aval=total.aval)]


class _Tile:
    """The body for tiles of one size. `so_far` has each result as the loop begins, and `old` what it was."""

    def __init__(self, group: Group, rows: Rows, so_far: Mapping[Var, Var], old: Mapping[Var, Var]) -> None:
        self.rows, self.so_far, self.last = rows, so_far, list(group.slicings)[-1]
        self.carry = {v: start.like() for v, start in so_far.items()}
        self.start, self.nodes = Var(jax.core.ShapedArray((), np.int32)), list[Node]()
        self.wholes: dict[Var, Var] = {}
        self.parts: dict[tuple[Var, Axis], Var] = {}
        self.ends: dict[Var, Var] = {}
        axes = {
            v: a for node, at in group.slicings.items() for v, a in stacks(node.outputs, at.outputs).items()
        }
        self.carried = {(old[v], axes[v]): self.carry[v] for v in old}
        for node, slicing in group.slicings.items():
            self._add(node, slicing)
        for v in group.given:
            self._give(v, axes[v], self.parts.get((old[v], axes[v])) if v in old else None)

    def loop(self, starts: np.ndarray) -> Node:
        def unnamed(node: Node) -> list[Node]:
            """What is made again here belongs to neither pass of the gradient."""
            return [node.replace(source=node.source.replace(name_stack=node.source.name_stack[:0]))]

        loop, source = new_loop(self.last, len(starts)), self.last.source
        inputs = [*self.wholes.values(), *self.carry.values(), self.start]
        return loop.replace(
            body=Graph(inputs, self.nodes, [self.ends[v] for v in self.carry]).expanded(unnamed),
            inputs=[*self.wholes, *self.so_far.values(), Const(jax.typeof(starts), starts)],
            outputs=[v.like() for v in self.carry.values()],
            params={**loop.params, "num_consts": len(self.wholes), "num_carry": len(self.carry)},
            source=source.replace(name_stack=source.name_stack.extend(TILES_SCOPE)),
        )

    def _add(self, node: Node, slicing: Slicing) -> None:
        inputs = [
            self._part(node, v, a) if a else self._whole(v) for v, a in zip(node.inputs, slicing.inputs)
        ]
        *before, new = on_part(node, slicing, inputs, self.rows, self.start)
        if not slicing.reduce:
            self.nodes += [*before, new]
            self.parts.update({(v, a): u for v, a, u in zip(node.outputs, slicing.outputs, new.outputs) if a})
            return
        (v,), combine = node.outputs, _COMBINE[slicing.reduce]
        total = self.carry[v]
        if total.dtype != v.dtype:
            new = new.replace(outputs=[total.like()], params=wide_params(new))
        self.ends[v] = total.like()
        adding = node.helper(combine.name, [total, *new.outputs], [self.ends[v]])
        self.nodes += [*before, new, adding.replace(primitive=combine)]

    def _give(self, v: Var, axis: Axis, old: Var | None) -> None:
        # The tile is a value of its own, so that it alone goes to the host if `v` does.
        self.nodes.append(
            self.last.helper("copy", [self.parts[v, axis]], [tile := self.parts[v, axis].like()])
        )
        if old:
            self.nodes.append(self.last.helper(OVERWRITE, [tile, old], [tile := tile.like()]))
        self.ends[v] = v.like()
        self.nodes.append(
            self.last.helper("put_step", [self.carry[v], tile, self.start], [self.ends[v]], axis=axis)
        )

    def _part(self, node: Node, v: Var, axis: Axis) -> Var:
        if (v, axis) not in self.parts:
            whole = self.carried.get((v, axis)) or self._whole(v)
            part = self.parts[v, axis] = v.like(shape=self.rows.shape(v.shape, axis))
            self.nodes.append(
                node.helper("take_step", [whole, self.start], [part], axis=axis, count=self.rows.count)
            )
        return self.parts[v, axis]

    def _whole(self, v: Var) -> Var:
        return v if isinstance(v, Const) else self.wholes.setdefault(v, v.like())
