"""Skipping the part of attention that a causal or windowed mask hides.

The queries are cut into bands, and each band sees only the keys that it can attend to:

    band 0:  queries 0..1023      keys 0..1023
    band 1:  queries 1024..2047   keys 0..2047      and so on

A block of keys is left out only on proof that it changes nothing: there, all that is summed along the keys
is zero, a row's maximum lies elsewhere, and every result for those keys is zero. The proof needs a mask that
is built from positions, and a live entry on the diagonal. A row that a padding mask hides wholly attends to
all keys alike, so under such a mask nothing is skipped.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autofit.graph import Evaluator, Graph, Node, Var, from_jaxpr, place
from autofit.graph.axes import Axis
from autofit.graph.batch import Follower
from autofit.rewrite.split._one_slice import OneSlice
from autofit.rewrite.split._rows import Rows
from autofit.rewrite.split._sliceable import SlicedGraph, slice_graph
from autofit.rewrite.tiles import _ranges as ranges
from autofit.rewrite.tiles._axes import Way, ways, widest
from autofit.rewrite.tiles._find import size
from autofit.rewrite.tiles._ranges import Range

# Under a causal mask two bands do 3/4 of the work, four 5/8, and eight 9/16. Each is a loop of its own to
# compile, in every unrolled layer. So each count needs this much length for each region of attention.
_BANDS = {4: 256, 2: 64}
# The keys are cut into this many blocks, which are kept or left out whole.
_BLOCKS = 16
# Shorter sequences leave products too small to gain from it.
_SHORTEST = 1024
# The corners of a set of positions: their queries, and their keys.
Corners = tuple[Sequence[int], Sequence[int]]


class _Band(NamedTuple):
    queries: range
    keys: range


def in_bands(region: Graph, limit: int, regions: int, loop: Callable[[Graph], Graph | None]) -> Graph | None:
    """`region` as a `loop` for each band, or None if nothing is skipped. Its graph has `regions` like it."""
    if size(widest(region)) <= limit or not any(node.op == "exp" for node in region.nodes):
        return None
    shortest = max(_SHORTEST, min(_BANDS.values()) * regions)
    long = [way for way in ways(region) if way.rows >= shortest and _is_plain(region, way)]
    for queries, keys in itertools.permutations(long, 2):
        if _adds_up(region, queries) and keys.late and (bands := _bands(region, queries, keys, regions)):
            windows = (_window(region, queries, keys, band) for band in bands)
            parts = [window and loop(window) for window in windows]
            if all(parts):
                return _joined(region, queries, keys, list(zip(bands, filter(None, parts))))
    return None


def _is_plain(region: Graph, way: Way) -> bool:
    """Whether every node can be cut along the axis, and each input and result by a plain slice."""
    labels = way.tiling.labels
    edges = [axis for v in (*region.inputs, *region.outputs) if (axis := labels.of(v))]
    is_flat = not way.tiling.blockers and not any(node.bodies for node in region.nodes)
    return is_flat and not way.is_sharded and all(axis.is_plain for axis in edges)


def _adds_up(region: Graph, queries: Way) -> bool:
    """Whether each result is the bands' own, side by side or summed."""
    tiling = queries.tiling
    sums = [v for v, kind in tiling.partial.items() if kind == "sum"]
    return not queries.late and all(tiling.labels.of(v) or v in sums for v in region.outputs)


def _cuts(length: int, count: int) -> list[range]:
    return [range(length * i // count, length * (i + 1) // count) for i in range(count)]


def _bands(region: Graph, queries: Way, keys: Way, regions: int) -> list[_Band]:
    if queries.rows != keys.rows:
        return []
    bands = []
    count = max(count for count, length in _BANDS.items() if queries.rows >= length * regions)
    for rows in _cuts(queries.rows, count):
        diagonal = _bounds(region, queries, keys, ([rows[0], rows[-1]],) * 2, None)
        assert diagonal is not None

        def is_needed(block: range, rows: range = rows, diagonal: dict[Var, Range] = diagonal) -> bool:
            corners = [rows[0], rows[0], rows[-1], rows[-1]], [block[0], block[-1]] * 2
            meets_diagonal = block[0] <= rows[-1] and rows[0] <= block[-1]
            return meets_diagonal or _bounds(region, queries, keys, corners, diagonal) is None

        needed = list(filter(is_needed, _cuts(keys.rows, _BLOCKS)))
        bands.append(_Band(rows, range(needed[0].start, needed[-1].stop)))
    return bands if any(len(band.keys) < keys.rows for band in bands) else []


def _bounds(
    region: Graph, queries: Way, keys: Way, corners: Corners, diagonal: dict[Var, Range] | None
) -> dict[Var, Range] | None:
    """The range of each value at these positions.

    Given the ranges on the `diagonal`, this is None unless the region does the same without the positions.
    """
    found: dict[Var, Range] = {}
    for node in region.nodes:
        operands = [found[v] if v in found else ranges.of_input(v) for v in node.inputs]
        along_keys = keys.tiling.slicings[node].reduce if node in keys.tiling.slicings else None
        if node.op == "iota":
            result = _positions(node, (queries, keys), corners)
        elif not along_keys:
            result = ranges.of_result(node, operands)
        elif diagonal is None:
            result = ranges.ANY
        elif node.op == "reduce_max" and operands[0].ends[1] < diagonal[node.inputs[0]].ends[0]:
            result = Range.between(diagonal[node.inputs[0]].ends[0], np.inf)
        elif node.op in ("reduce_sum", "dot_general") and any(x.is_zero for x in operands):
            result = ranges.ANY
        else:
            return None
        if node in queries.tiling.slicings and queries.tiling.slicings[node].reduce and not result.is_zero:
            result = ranges.ANY
        found.update(dict.fromkeys(node.outputs, result))
    for_keys = [found[v] for v in region.outputs if keys.tiling.labels.of(v)]
    return found if diagonal is None or all(x.is_zero for x in for_keys) else None


def _positions(iota: Node, sides: Sequence[Way], corners: Corners) -> Range:
    (out,), counted = iota.outputs, Axis(iota.params["dimension"])
    for way, at in zip(sides, corners):
        if way.tiling.labels.of(out) == counted and jnp.issubdtype(out.dtype, jnp.integer):
            is_exact = out.shape[counted.dim] <= jnp.iinfo(out.dtype).max
            return Range(np.array(at, float), np.array(at, float)) if is_exact else ranges.ANY
    return ranges.ANY


def _window(region: Graph, queries: Way, keys: Way, band: _Band) -> Graph | None:
    """`region` for one band. Its sums over the queries are partial."""
    # A sum over these keys is finished, so it keeps its own type.
    narrow = _cut(region, dataclasses.replace(keys.tiling, partial={}), band.keys)
    seeds = [(narrow.inputs[i], Axis(dim)) for i, dim in queries.seeds.items()]
    tiling = slice_graph(narrow, Follower(narrow).labels(seeds))
    return None if tiling.blockers else _cut(narrow, tiling, band.queries)


def _cut(region: Graph, tiling: SlicedGraph, part: range) -> Graph:
    rows = Rows(tiling.labels.rows, 1, np.int32(part.start), len(part))
    avals = [
        v.aval.update(shape=rows.shape(v.shape, axis)) if (axis := tiling.labels.of(v)) else v.aval
        for v in region.inputs
    ]
    runner, graph = OneSlice(tiling, rows, part.start == 0, None), region.replace(nodes=tiling.nodes)
    return _traced(lambda *args: runner.graph(graph, args), avals, region)


def _traced(fn: Callable[..., Any], avals: Sequence[Any], region: Graph) -> Graph:
    with region.nodes[0].context.manager:
        return place(from_jaxpr(jax.make_jaxpr(fn)(*avals)), [v.sharding for v in region.inputs])


def _joined(region: Graph, queries: Way, keys: Way, parts: Sequence[tuple[_Band, Graph]]) -> Graph:
    def sliced(v: Var, x: Any, band: _Band) -> Any:
        for way, part in zip((queries, keys), band):
            if axis := way.tiling.labels.of(v):
                x = lax.slice_in_dim(x, part.start, part.stop, axis=axis.dim)
        return x

    def padded(v: Var, x: Any, band: _Band) -> Any:
        edges = [(0, 0, 0)] * x.ndim
        if axis := keys.tiling.labels.of(v):
            edges[axis.dim] = (band.keys.start, keys.rows - band.keys.stop, 0)
        return lax.pad(x, np.zeros((), x.dtype), edges)

    def run(*args: Any) -> list[Any]:
        results = [
            Evaluator().graph(loop, [sliced(v, x, band) for v, x in zip(region.inputs, args)])
            for band, loop in parts
        ]
        joined = []
        for v, pieces in zip(region.outputs, zip(*results)):
            whole = [padded(v, x, band) for x, (band, _) in zip(pieces, parts)]
            axis = queries.tiling.labels.of(v)
            joined.append(
                lax.concatenate(whole, axis.dim) if axis else sum(whole[1:], whole[0]).astype(v.dtype)
            )
        return joined

    return _traced(run, [v.aval for v in region.inputs], region)
