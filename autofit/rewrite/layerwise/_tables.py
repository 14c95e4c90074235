"""Embeddings and heads, whose gradients are made and used up a tile of rows at a time.

A table's gradient is a scatter or a product of narrow values, so any tile of it can be made from those. Each
pass over the table does so: one for the update, and one before it for each total that the update needs, such
as a global norm. Every row is updated, so momentum and weight decay move the rows that no index names too.

A gradient is still held whole if:

- The step returns it, or its update mixes rows, as Muon's does, or takes a total inside a `cond`.
- The step rounds the new table to 16 bits behind an `optimization_barrier`, as Kahan's sum may.
- The rows are sharded, or the update lies under `pmap` or `vmap`, or in one `cond` with the gradient.
- It is summed in a `while_loop`, or in a loop that would have to keep more than the table's size.
- It comes from a slice or one scalar index, a custom kernel, or a tie.

So are noise that is drawn for a table, and a 16-bit copy of a head whose logits are larger than it.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping

from autofit.graph import (
    Graph,
    Node,
    Phase,
    Program,
    Role,
    Var,
    flow,
    is_tiled,
    kinds,
    phase,
    remembered,
    roles,
    successors,
)
from autofit.graph.axes import Axis, Slicing
from autofit.rewrite.layerwise._copies import Enters, with_transposes_folded
from autofit.rewrite.layerwise._fuse import Aliases, body_aliases, donations
from autofit.rewrite.layerwise._groups import CHEAP, finishing, stacks, with_feeders
from autofit.rewrite.layerwise._parts import is_indexed, is_tied, is_tied_outside
from autofit.rewrite.layerwise._sums import with_sums_apart
from autofit.rewrite.layerwise._tile_loop import Places, RowCut, in_tiles

# A head has this many times more rows than columns, or the rows of an embedding. An MLP's matrix has up to 4.
_LONG = 8
# Products are fastest on sizes that this divides, so a tile that is many times longer is rounded to one.
_ALIGNED, _MANY = 128, 8
# For each table, where its rows lie and how many of them a tile has.
Sizes = Mapping[Var, tuple[Axis, int]]
Wanted = Callable[[Node, Slicing], bool]


@remembered
def tables(graph: Graph) -> dict[int, int]:
    """For the position of each input that is a table, the dimension of its rows."""
    role = roles(graph).of
    arrays = {i: v for i, v in enumerate(graph.inputs) if v.is_float and v.shape}
    arrays = {i: v for i, v in arrays.items() if role(v) is not Role.OPTIMIZER_STATE}
    found = {i: _longest(v) for i, v in arrays.items() if _is_looked_up(graph, v)}
    embeddings = {(arrays[i].shape[dim], arrays[i].elements) for i, dim in found.items()}
    for i, v in arrays.items():
        is_long = role(v) is Role.WEIGHT and max(v.shape) >= _LONG * min(v.shape)
        if len(v.shape) == 2 and (is_long or (max(v.shape), v.elements) in embeddings):
            found[i] = _longest(v)
    return found


def _is_looked_up(graph: Graph, v: Var) -> bool:
    data = flow(graph)
    copies = data.downstream([v], lambda node: node.op in CHEAP and node.outputs[0].shape == v.shape)
    gathers = (node for u in copies for node in data.readers.get(u, ()) if node.op == "gather")
    return any(node.inputs[0].shape == v.shape and is_indexed(node, Axis(_longest(v))) for node in gathers)


def _longest(v: Var) -> int:
    return v.shape.index(max(v.shape))


def tile_sizes(program: Program, count: int) -> Sizes:
    """The largest table is cut into `count` tiles, and the others into tiles no larger.

    Sizes are rounded down, so few rows are left over. XLA holds those beside whatever else it is running.
    """
    found = {program.graph.inputs[i]: dim for i, dim in tables(program.traced).items()}
    found = {v: dim for v, dim in found.items() if v.elements and not v.sharded_over(dim)}
    sizes, most = {}, max((v.bytes for v in found), default=0)
    for v, dim in found.items():
        size = max(v.shape[dim] * most // (v.bytes * count), 1)
        if size >= _MANY * _ALIGNED and v.shape[dim] % size and size < v.shape[dim]:
            size -= size % _ALIGNED
        if size < v.shape[dim]:
            sizes[v] = Axis(dim), size
    return sizes


def updated_in_tiles(program: Program, count: int) -> Graph:
    graph, aliases, own = program.graph, donations(program), successors(program.traced)
    foreign = {graph.inputs[i] for o, i in aliases.items() if own.get(i) != o}
    sizes = tile_sizes(program, count)
    updated = _updated(graph, sizes, aliases, foreign)
    if updated is graph:
        return graph
    updated = with_transposes_folded(updated, {v.shape for v in sizes})
    cast = {v: size for v, size in sizes.items() if _cast_matters(updated, v)}
    updated = read_in_tiles(updated, cast, lambda *_: True)
    # To share a sum over an odd number of rows among its cores, a GPU pads a copy of the whole table.
    odd = {v: (axis, size) for v, (axis, size) in sizes.items() if v.shape[axis.dim] % _ALIGNED}
    return read_in_tiles(updated, odd, lambda *_: True, _sums_over_rows)


def _cast_matters(graph: Graph, table: Var) -> bool:
    """Whether a product needs the table in another type, and all else that it touches is smaller."""
    data = flow(graph)
    copies = data.downstream([table], lambda node: node.op in CHEAP)
    casts = (v for v in copies if v.dtype != table.dtype and v.elements == table.elements)
    return any(
        node.op in kinds.PRODUCTS and all(u.bytes <= v.bytes for u in (*node.inputs, *node.outputs))
        for v in casts
        for node in data.readers.get(v, ())
    )


def _sums_over_rows(node: Node, slicing: Slicing) -> bool:
    return node.op in kinds.PRODUCTS and bool(slicing.reduce)


def _updated(graph: Graph, sizes: Sizes, aliases: Aliases, foreign: Collection[Var] = ()) -> Graph:
    def inside(node: Node) -> Node:
        """The update may lie in a loop of several steps, or in a `shard_map`."""
        if node.op not in ("scan", "shard_map") or not node.bodies or phase(node) is not Phase.OUTSIDE:
            return node
        inner = body_aliases(graph, node, aliases)
        pairs = ((node.inputs[i], node.body.inputs[i]) for i in inner.values())
        own = {u: sizes[v] for v, u in pairs if v in sizes and u.shape == v.shape}
        if not own or is_tied_outside(graph, node):
            return node
        return node.map_bodies(lambda body: _updated(body, own, inner))

    graph = graph.with_nodes(map(inside, graph.nodes))
    places = Places({graph.outputs[o]: graph.inputs[i] for o, i in aliases.items()}, foreign)
    for table, (axis, size) in sizes.items():
        rows_of, rows = functools.partial(_rows_of, table, axis), table.shape[axis.dim]
        cut, tiling = RowCut(table.bytes * size / rows), with_sums_apart(graph, rows_of)
        while True:
            heavy = (n for n in tiling.nodes if n.op not in kinds.LIGHT and phase(n) is not Phase.FORWARD)
            stored = (*tiling.inputs, *(v for node in heavy for v in node.outputs))
            seeds = {v: found for v in stored if (found := rows_of(v))}
            if not (groups := finishing(tiling, None, seeds, cut)):
                break
            graph = tiling = in_tiles(tiling, groups[0], rows, size, places, at=len(tiling.nodes))
    return graph


def _rows_of(table: Var, axis: Axis, v: Var) -> Axis | None:
    """Where the rows lie in `v`, if it has the table's sizes. A product may give a gradient transposed."""
    if not v.is_float or sorted(v.shape) != sorted(table.shape):
        return None
    return axis if v.shape == table.shape else Axis(_longest(v))


def read_in_tiles(graph: Graph, sizes: Sizes, enters: Enters, wanted: Wanted = lambda *_: True) -> Graph:
    """`graph`, where each `wanted` lookup in these tables, or product with one, takes a tile at a time.

    Logits that are larger than a tile are made again for each total over them, if nothing needs them whole.
    """

    def inside(node: Node) -> Node:
        if node.op != "scan" or not node.bodies or is_tiled(node):
            return node
        consts = node.scan_inputs(list(zip(node.inputs, node.body.inputs)))[0]
        own = {u: sizes[v] for v, u in consts if v in sizes and enters(node, u)}
        if not own or is_tied_outside(graph, node):
            return node
        return node.map_bodies(lambda body: read_in_tiles(body, own, enters, wanted))

    graph = graph.with_nodes(map(inside, graph.nodes))
    for table, (axis, size) in sizes.items():
        rows = table.shape[axis.dim]
        for cut in RowCut(table.bytes * size / rows), RowCut(math.inf):
            while reader := next((r for r in _readers(graph, {table: axis}, cut) if wanted(*r)), None):
                node, slicing = reader
                group = with_feeders(graph, {node: slicing}, cut)
                group = group._replace(given=list(stacks(node.outputs, slicing.outputs)))
                graph = in_tiles(graph, group, rows, size, Places(), graph.nodes.index(node))
    return graph


def _readers(graph: Graph, known: dict[Var, Axis], cut: RowCut) -> Iterator[tuple[Node, Slicing]]:
    """The operations that make something to store from a `known` table, or from what `cut` makes of it."""
    for node in graph.nodes:
        if node.bodies or known.keys().isdisjoint(node.inputs):
            continue
        if node.op == "gather" and is_indexed(node, axis := known.get(node.inputs[0])):
            if not is_tied(graph, node) and node.inputs[1] not in known:
                yield node, Slicing((axis, None), (None,), "or" if node.outputs[0].dtype == bool else "sum")
        elif slicing := cut.slicing(graph, node, known):
            if slicing.reduce or not cut.remakes(node, node.outputs[0]):
                yield node, slicing
            else:
                known.update(stacks(node.outputs, slicing.outputs))
