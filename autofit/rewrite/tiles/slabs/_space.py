"""Following an axis of space through a graph: which nodes can run on slabs, and what must be stored.

A node reads a stored value in whichever way it likes. Any other is made in the same loop, so its maker and
its readers must agree on where its rows lie, and on how many of them each slab moves on by.
"""

import math
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import jax
from jax import lax

from autofit.graph import Graph, Node, Var, kinds, remembered, single_copies, spanning_ties, ties
from autofit.graph.axes import STENCILS, Axis, Reach, Stencil, shifted, stencil
from autofit.rewrite.split._linear import can_be_summed
from autofit.rewrite.split._typed import has_reduced_type
from autofit.rewrite.tiles._find import can_be_tiled, size
from autofit.rewrite.tiles._regions import without_barriers
from autofit.rewrite.tiles.slabs._pools import with_winners

# Rows beyond a volume's ends hold anything at all, which none of these minds.
_ON_SLABS = kinds.LIGHT | kinds.PRODUCTS | {*STENCILS, "scatter-add", "cumsum", "reduce_precision"}
# However thin its slabs, a loop holds about this many rows of the widest volume: a few values, with halos.
_LEAST_ROWS = 32
# Unpadded convolutions leave a volume with at least this share of its rows, and a stride does not.
_SAME_RESOLUTION = 0.75
# Rows are numbered in 32 bits, and so are those beyond the ends.
_MOST_ROWS = 2**29


def spatial_dims(node: Node) -> Sequence[int]:
    """The dimensions of its result along which `node` reads neighbouring entries."""
    if node.op not in STENCILS or node.op == "concatenate":
        return ()
    (out,) = node.outputs
    if node.op in kinds.PRODUCTS:
        _, kernel, result = node.params["dimension_numbers"]
        return [d for k, d in zip(kernel[2:], result[2:]) if node.inputs[1].shape[k] < out.shape[d]]
    if "window_dimensions" in node.params:
        return [d for d, length in enumerate(node.params["window_dimensions"]) if 1 < length < out.shape[d]]
    return [d for d in range(len(out.shape)) if shifted(node, out, d)]


@remembered
def space_of(graph: Graph, tile: int) -> "Space | None":
    """The best axis for the values of `graph` that have over `tile` elements."""
    if not any(size(node.outputs[0]) > tile for node in graph.nodes if spatial_dims(node)):
        return None
    graph = graph.with_nodes(new for node in graph.nodes for new in _with_winners(node, tile))
    graph = graph.with_nodes(new for node in graph.nodes for new in _as_slices(node, tile))
    held = {v for node in graph.nodes for v in node.outputs if size(v) > tile}.difference(graph.outputs)
    graph = without_barriers(graph, held)
    seeds = [n for n in graph.nodes if spatial_dims(n) and max(size(n.inputs[0]), size(n.outputs[0])) > tile]
    seeds.sort(key=lambda node: -size(node.outputs[0]))
    widest = seeds[0].outputs[0]

    def least_bytes(space: Space, dim: int) -> float:
        stored = sum(v.bytes for v in space.volumes if v in space.stored or v not in space.makers)
        return stored + widest.bytes * _LEAST_ROWS / widest.shape[dim]

    spaces = {Space(graph, tile, seeds, i): dim for i, dim in enumerate(spatial_dims(seeds[0]))}
    best = min(spaces, key=lambda space: least_bytes(space, spaces[space]))
    return best if best.stencils else None


def _with_winners(node: Node, tile: int) -> list[Node]:
    is_wide = node.op == "select_and_scatter_add" and size(node.outputs[0]) > tile
    return with_winners(node) if is_wide and can_be_tiled(node) else [node]


def _as_slices(node: Node, tile: int) -> Iterator[Node]:
    """Each part of a `split` is then stored or made again by itself."""
    is_wide = node.op == "split" and size(node.inputs[0]) > tile and _can_run(node)
    if not is_wide or node.inputs[0].sharded_over(node.params["axis"]):
        yield node
        return
    start = [0] * len(node.inputs[0].shape)
    for v in node.outputs:
        stop = [first + length for first, length in zip(start, v.shape)]
        params = {"start_indices": tuple(start), "limit_indices": tuple(stop), "strides": None}
        yield node.replace(op="slice", primitive=lax.slice_p, outputs=[v], params=params)
        start[node.params["axis"]] = stop[node.params["axis"]]


def _can_run(node: Node) -> bool:
    """A `reshard` may change the mesh of a type, and one loop has one mesh."""
    return node.op in _ON_SLABS and node.op != "reshard" and can_be_tiled(node) and not has_reduced_type(node)


def _can_cut(node: Node, found: Stencil) -> bool:
    places = zip((*node.inputs, *node.outputs), (*found.slicing.inputs, *found.slicing.outputs))
    for v, axis in places:
        is_key = jax.dtypes.issubdtype(v.dtype, jax.dtypes.extended)
        if axis and (is_key or axis.inner > 1 or v.sharded_over(axis.dim) or axis.rows(v) > _MOST_ROWS):
            return False
    is_empty = not all(v.elements for v in (*node.inputs, *node.outputs))
    return not is_empty and (found.slicing.reduce != "sum" or can_be_summed(node.outputs[0]))


class _Way(NamedTuple):
    stencil: Stencil
    pitch: Fraction


class Space:
    """Axis number `choice` of each of the `seeds`, followed through the graph's volumes.

    Attributes:
      volumes: The values of over `tile` elements, and narrower ones of their resolution, such as the logits.
      stencils: The nodes that run on slabs, in order.
      makers: Those, by their results.
      pitch: How far each one's rows move on from slab to slab, in proportion.
      grain: What divides that, and the same for its blocks and its operands.
      shift: Which of its rows lies where the volume began, after crops and unpadded convolutions.
      stored: The results that must be stored: sums over rows, small values, and what is read whole.
      inside_ties: Those that must not be, since a tie's decision reads them (see `graph/_ties.py`).
      free: What is spread out from small values. A node that runs whole makes its own.
    """

    def __init__(self, graph: Graph, tile: int, seeds: Sequence[Node], choice: int) -> None:
        self.graph, self.tile, self.readers = graph, tile, graph.consumers()
        self.inside_ties = {v for tie in ties(graph).values() for v in tie.values - tie.sources}
        starts = {seed: spatial_dims(seed)[: choice + 1][-1] for seed in seeds}
        spanning = spanning_ties(graph)
        whole = {n for n in graph.nodes if not spanning.isdisjoint((*n.inputs, *n.outputs))}
        while True:
            self._follow(starts, whole)
            self.stored = {v for v in self.makers if self._must_be_stored(v)}
            broken = [t for t in ties(graph).values() if not self._is_within_a_slab(t.values - t.sources)]
            parts = {node for tie in broken for node in (*(tie.between or ()), tie.decision)}
            if parts.isdisjoint(self.stencils):
                break
            whole |= parts
        self.shift: dict[Node, int] = {}
        for node in self.stencils:
            self.shift[node] = self._shift(node)

    def _is_within_a_slab(self, values: Collection[Var]) -> bool:
        return all(v in self.makers and v not in self.stored for v in values)

    def _follow(self, starts: Mapping[Node, int], whole: Collection[Node]) -> None:
        """The first way in which a node is reached is the one in which it runs."""
        makers, found, sums = self.graph.producers(), dict[Node, _Way](), dict[Node, _Way]()
        pending, seen = deque[tuple[Var, Axis, Fraction]](), set[Var]()
        lengths = (n.outputs[0].shape[dim] for n, dim in starts.items() if size(n.outputs[0]) > self.tile)
        fewest_rows = _SAME_RESOLUTION * min(lengths)

        def visit(node: Node, v: Var, axis: Axis, pitch: Fraction) -> None:
            if node in found or node in whole or len(node.outputs) > 1 or not _can_run(node):
                return
            if (way := stencil(node, v, axis)) is None or not _can_cut(node, way):
                return
            if v in node.inputs:
                reach = way.reaches[node.inputs.index(v)]
                pitch *= Fraction(reach.dilation, reach.stride)
            if way.slicing.reduce and node.op not in STENCILS:
                # A resize is a sum over its operand's rows too, but is better cut along its result's.
                if size(node.outputs[0]) < size(v) or node.op != "dot_general":
                    sums.setdefault(node, _Way(way, pitch))
                return
            found[node] = _Way(way, pitch)
            axes, reaches = (*way.slicing.inputs, *way.slicing.outputs), (*way.reaches, Reach())
            for u, along, reach in zip((*node.inputs, *node.outputs), axes, reaches):
                if along and (size(u) > self.tile or along.rows(u) >= fewest_rows or u in self.inside_ties):
                    pending.append((u, along, pitch * reach.stride / reach.dilation))

        for seed, dim in starts.items():
            (out,) = seed.outputs
            visit(seed, out, Axis(dim), Fraction(out.shape[dim]))
            while pending:
                v, axis, pitch = pending.popleft()
                if v not in seen:
                    seen.add(v)
                    for node in filter(None, (makers.get(v), *self.readers[v])):
                        visit(node, v, axis, pitch)
        found = sums | found
        self.volumes = seen.union(v for v in (*self.graph.inputs, *makers) if size(v) > self.tile)
        self.stencils = {node: found[node].stencil for node in self.graph.nodes if node in found}
        self.makers = {node.outputs[0]: node for node in self.stencils}
        self._count_pitches({node: way.pitch for node, way in found.items()})
        self.free: set[Var] = set()
        for v, node in self.makers.items():
            is_spread = node.op in kinds.FUSIBLE | kinds.VIEWS and v not in self.inside_ties
            if is_spread and all(u in self.free or u not in self.volumes for u in node.inputs):
                self.free.add(v)

    def _count_pitches(self, pitches: Mapping[Node, Fraction]) -> None:
        """In a unit so small that they, and those of all blocks and operands, are whole numbers."""
        parts = {
            node: [pitches[node] / way.block, *(pitches[node] * r.stride / r.dilation for r in way.reaches)]
            for node, way in self.stencils.items()
        }
        scale = math.lcm(*(part.denominator for found in parts.values() for part in found))
        self.pitch = {node: int(pitches[node] * scale) for node in parts}
        self.grain = {node: math.gcd(*(int(part * scale) for part in parts[node])) for node in parts}

    def _must_be_stored(self, v: Var) -> bool:
        maker = self.makers[v]
        if v not in self.volumes or self.stencils[maker].slicing.reduce or v in single_copies(self.graph):
            return True
        readers = self.readers[v]
        if v not in self.free and (v in self.graph.outputs or any(n not in self.stencils for n in readers)):
            return True
        made = self.stencils[maker].slicing.outputs[0], self.pitch[maker]
        return any(
            (axis, self.pitch[node] * reach.stride // reach.dilation) != made
            for node in readers
            if (way := self.stencils.get(node))
            for u, axis, reach in zip(node.inputs, way.slicing.inputs, way.reaches)
            if u is v
        )

    def _shift(self, node: Node) -> int:
        """It only keeps the halos of a loop's results together. Any shift gives the same values."""
        way = self.stencils[node]
        cut = [(v, a, r) for v, a, r in zip(node.inputs, way.slicing.inputs, way.reaches) if a]
        if not cut:
            return 0
        v, axis, reach = max(cut, key=lambda use: (use[0] not in self.free, size(use[0])))
        place = float(self.shift[self.makers[v]] * reach.dilation if v in self.makers else 0)
        if way.length * reach.stride != axis.rows(v) * reach.dilation:
            place += reach.low - (reach.span - reach.stride + reach.dilation - 1) / 2
        return math.trunc(place / reach.stride)
