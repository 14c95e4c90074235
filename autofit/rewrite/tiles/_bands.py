"""Skipping the part of attention that its mask hides.

The queries are cut into bands, and each band sees only the keys that it can attend to:

    band 0:  queries 0..1023      keys 0..1023
    band 1:  queries 1024..2047   keys 0..2047      and so on

Each band also gives its rows' maxima, which tell whether leaving out the other keys was right. It is not in a
row that is wholly masked, as by left padding. The results of such a band are dropped, and a fallback runs it
again with all keys. The bands share that loop, so it is compiled once.

Bands hold copies of their operands and results. So where heads or examples are independent, the loop over
those goes outside, and the copies are only as large as one of its tiles.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autofit._base.scopes import FALLBACK_SCOPE
from autofit.graph import Evaluator, Graph, Node, Var, from_jaxpr, place
from autofit.graph.axes import Axis
from autofit.graph.batch import Follower
from autofit.rewrite.split._one_slice import OneSlice
from autofit.rewrite.split._rows import Rows
from autofit.rewrite.split._sliceable import SlicedGraph, slice_graph
from autofit.rewrite.split._typed import is_reduced_type
from autofit.rewrite.tiles._axes import SAME_OVERHEAD, Way, dividing, ways, widest
from autofit.rewrite.tiles._find import size
from autofit.rewrite.tiles._floors import UnboundedError
from autofit.rewrite.tiles._masks import Mask, cuts

# Under a causal mask two bands do 3/4 of the work, four 5/8, and eight 9/16. Each is a loop of its own to
# compile, in every unrolled layer. So each count needs this much length for each region of attention.
_BANDS = {4: 256, 2: 64}
# Shorter sequences leave products too small to gain from it.
_SHORTEST = 1024
Loop = Callable[[Graph, int], Graph | None]


class _Tiles(NamedTuple):
    way: Way
    starts: range


def in_bands(region: Graph, limit: int, regions: int, loop: Loop) -> Graph | None:
    """`region` in bands that `loop` tiles, or None if nothing is skipped. Its graph has `regions` like it."""

    def in_two_or_more(band: Graph, limit: int) -> Graph | None:
        """Outside any loop, XLA merges the copies of a band's scores, and keeps them."""
        return loop(band, min(limit, math.ceil(size(widest(band)) / 2)))

    if size(widest(region)) <= limit or not any(node.op == "exp" for node in region.nodes):
        return None
    if any(map(_is_collective, region.nodes)) or any(map(is_reduced_type, region.outputs)):
        return None
    if not any(_queries_and_keys(region, regions)):
        return None
    if tiles := _independent_tiles(region, math.ceil(size(widest(region)) / limit)):
        tile = _cut(region, tiles.way.tiling, tiles.starts.step, None)
        if banded := _banded(region, tile, tiles, limit, regions, loop):
            return banded
    return _banded(region, region, None, limit, regions, in_two_or_more)


def _banded(
    whole: Graph, region: Graph, tiles: _Tiles | None, limit: int, regions: int, loop: Loop
) -> Graph | None:
    for queries, keys in _queries_and_keys(region, regions):
        count = max(count for count, length in _BANDS.items() if queries.rows >= length * regions)
        mask = Mask(region, queries, keys, cuts(queries.rows, count))
        bands = _Bands(whole, region, tiles, queries, keys, mask)
        if mask.statistics and (banded := bands.looped(loop, limit)):
            return banded
    return None


def _queries_and_keys(region: Graph, regions: int) -> Iterator[tuple[Way, Way]]:
    """The pairs of axes that could be those."""
    shortest = max(_SHORTEST, min(_BANDS.values()) * regions)
    long = [way for way in ways(region) if way.rows >= shortest and _is_plain(region, way)]
    for queries, keys in itertools.permutations(long, 2):
        if queries.rows == keys.rows and _adds_up(region, queries) and keys.late:
            yield queries, keys


def _independent_tiles(region: Graph, count: int) -> _Tiles | None:
    """About `count` equal tiles, along an axis that every result has. They share the least that any can."""
    found = [
        _Tiles(way, range(0, way.rows, way.rows // tiles))
        for way in ways(region)
        if _is_plain(region, way) and not way.late and all(map(way.tiling.labels.of, region.outputs))
        if way.rows % (tiles := dividing(way.rows, count)) == 0
    ]
    return min(found, key=lambda each: (each.way.overhead // SAME_OVERHEAD, -each.way.rows), default=None)


def _is_collective(node: Node) -> bool:
    """Within a `shard_map` each device falls back on its own, so none may wait for another."""
    return "axis_name" in node.params or any(isinstance(axis, str) for axis in node.params.get("axes", ()))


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


class _Attempt(NamedTuple):
    """A band's results from its visible keys, and whether they are right: in all rows, and in the last."""

    pieces: list[Any]
    is_right: Any
    ends_right: Any


class _Corner(NamedTuple):
    """Where a part of the work starts."""

    tile: Any
    query: Any = 0
    key: int = 0


@dataclasses.dataclass
class _Bands:
    """`region` is `whole`, or else one of its `tiles`, whose start it then takes as its last input."""

    whole: Graph
    region: Graph
    tiles: _Tiles | None
    queries: Way
    keys: Way
    mask: Mask

    def looped(self, loop: Loop, limit: int) -> Graph | None:
        checked = self.region.replace(outputs=[*self.region.outputs, *self.mask.statistics])
        loops, fallbacks = dict[range, Graph](), dict[int, Graph]()
        for rows, visible in self.mask.visible.items():
            window = self._window(checked if self._skips(rows) else self.region, rows, visible)
            if not (looped := window and loop(window, limit)):
                return None
            loops[rows] = looped
        for length in sorted({len(rows) for rows in loops if self._skips(rows)}):
            # Smaller tiles make up for what waits beside a fallback: all the operands and results.
            if not (
                looped := loop(_cut(self.region, self.queries.tiling, length, None), math.ceil(limit / 2))
            ):
                return None
            fallbacks[length] = looped
        try:
            return _traced(functools.partial(self._run, loops, fallbacks), self.whole.inputs, self.whole)
        except UnboundedError:
            return None

    def _skips(self, rows: range) -> bool:
        return len(self.mask.visible[rows]) < self.keys.rows

    def _window(self, region: Graph, rows: range, visible: range) -> Graph | None:
        """`region` for one band. Its sums over the queries are partial."""
        # A sum over these keys is finished, so it keeps its own type and all that is added to it.
        finished = dataclasses.replace(self.keys.tiling, partial={}, addends={})
        narrow = _cut(region, finished, len(visible), visible.start)
        seeds = [(narrow.inputs[i], Axis(dim)) for i, dim in self.queries.seeds.items()]
        tiling = slice_graph(narrow, Follower(narrow).labels(seeds))
        return None if tiling.blockers else _cut(narrow, tiling, len(rows), rows.start)

    def _run(self, loops: Mapping[range, Graph], fallbacks: Mapping[int, Graph], *args: Any) -> list[Any]:
        def add_tile(totals: list[Any], start: Any) -> tuple[list[Any], None]:
            return self._with_tile(totals, loops, fallbacks, (*args, start), start), None

        outputs, like = self.whole.outputs, next(iter(loops.values())).outputs
        totals = [jnp.zeros_like(v.aval, piece.dtype) for v, piece in zip(outputs, like)]
        if self.tiles:
            totals, _ = lax.scan(add_tile, totals, np.array(self.tiles.starts, np.int32))
        else:
            totals = self._with_tile(totals, loops, fallbacks, args, 0)
        return [total.astype(v.dtype) for v, total in zip(outputs, totals)]

    def _with_tile(
        self,
        totals: list[Any],
        loops: Mapping[range, Graph],
        fallbacks: Mapping[int, Graph],
        args: Sequence[Any],
        tile: Any,
    ) -> list[Any]:
        corners = {rows: _Corner(tile, rows.start, keys.start) for rows, keys in self.mask.visible.items()}
        attempts = self._attempts(loops, args, corners)
        for rows, loop in loops.items():
            if attempt := attempts.get(rows):
                totals = self._added(totals, attempt.pieces, corners[rows], attempt.is_right)
            else:
                pieces = Evaluator().graph(loop, self._operands(loop, args, corners[rows]))
                totals = self._added(totals, pieces, corners[rows])
        for length, loop in fallbacks.items():
            wrong = {rows.start: ~tried.is_right for rows, tried in attempts.items() if len(rows) == length}
            totals = self._mended(totals, loop, wrong, args, tile)
        return totals

    def _attempts(
        self, loops: Mapping[range, Graph], args: Sequence[Any], corners: Mapping[range, _Corner]
    ) -> dict[range, _Attempt]:
        """Padding that reaches the end of a band mostly goes on, so the later ones are not tried."""
        tile = _Corner(next(iter(corners.values())).tile)
        floors, attempts, last = self.mask.floors(*self._operands(self.region, args, tile)), {}, None
        for rows in filter(self._skips, loops):
            attempt = functools.partial(self._attempt, loops[rows], corners[rows], args, floors)
            blank = functools.partial(_blank, loops[rows].outputs[: len(self.region.outputs)])
            attempts[rows] = last = lax.cond(last.ends_right, attempt, blank) if last else attempt()
        return attempts

    @functools.cached_property
    def _tiled(self) -> dict[Var, Axis | None]:
        """Where the axis of the tiles lies, in the region's inputs and results."""
        pairs = *zip(self.region.inputs, self.whole.inputs), *zip(self.region.outputs, self.whole.outputs)
        return {v: self.tiles.way.tiling.labels.of(whole) for v, whole in pairs} if self.tiles else {}

    def _indices(self, v: Var, corner: _Corner) -> list[Any]:
        indices: list[Any] = [np.int32(0)] * len(v.shape)
        axes = self._tiled.get(v), self.queries.tiling.labels.of(v), self.keys.tiling.labels.of(v)
        for axis, start in zip(axes, corner):
            if axis:
                indices[axis.dim] = jnp.asarray(start, np.int32)
        return indices

    def _operands(self, part: Graph, args: Sequence[Any], corner: _Corner) -> list[Any]:
        """What `part` of the region reads of the whole `args`."""
        return [
            x
            if own.shape == np.shape(x)
            else lax.dynamic_slice(x, self._indices(v, corner), own.shape, allow_negative_indices=False)
            for v, own, x in zip(self.region.inputs, part.inputs, args)
        ]

    def _attempt(self, loop: Graph, corner: _Corner, args: Sequence[Any], floors: Sequence[Any]) -> _Attempt:
        results, count = Evaluator().graph(loop, self._operands(loop, args, corner)), len(self.region.outputs)
        by_row = []
        for v, statistic, floor in zip(self.mask.statistics, results[count:], floors):
            axis = self.queries.tiling.labels.of(v)
            by_row.append((statistic > floor).all([d for d in range(len(v.shape)) if Axis(d) != axis]))
        is_right = functools.reduce(jnp.logical_and, by_row)
        return _Attempt(results[:count], is_right.all(), is_right[-1])

    def _added(
        self, totals: list[Any], pieces: list[Any], corner: _Corner, is_right: Any = None
    ) -> list[Any]:
        """A wrong band adds nothing to the sums. Its own rows will be overwritten."""

        def added(v: Var, total: Any, piece: Any) -> Any:
            indices = self._indices(v, corner)
            if not self.queries.tiling.labels.of(v):
                piece = piece if is_right is None else jnp.where(is_right, piece, jnp.zeros_like(piece))
                piece += lax.dynamic_slice(total, indices, piece.shape, allow_negative_indices=False)
            return lax.dynamic_update_slice(total, piece, indices, allow_negative_indices=False)

        return list(map(added, self.region.outputs, totals, pieces))

    def _mended(
        self, totals: list[Any], loop: Graph, wrong: Mapping[int, Any], args: Sequence[Any], tile: Any
    ) -> list[Any]:
        """Runs `loop`, with all keys, on each band that was `wrong`, which has the bands by their starts."""

        def mend(state: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
            starts, totals = state
            corner = _Corner(tile, starts.min())
            pieces = Evaluator().graph(loop, [*self._operands(loop, args, corner), corner.query])
            return jnp.where(starts == corner.query, done, starts), self._added(totals, pieces, corner)

        done = np.int32(self.queries.rows)
        starts = jnp.stack([jnp.where(flag, np.int32(start), done) for start, flag in wrong.items()])
        with jax.named_scope(FALLBACK_SCOPE):
            return lax.while_loop(lambda state: state[0].min() < done, mend, (starts, totals))[1]


def _blank(pieces: Sequence[Var]) -> _Attempt:
    return _Attempt([jnp.zeros_like(v.aval) for v in pieces], np.False_, np.False_)


def _cut(region: Graph, tiling: SlicedGraph, length: int, start: int | None) -> Graph:
    """`region` on `length` entries of an axis. With no `start`, it takes that as its last input."""
    rows = Rows(tiling.labels.rows, 1, np.int32(start or 0), length)
    inputs = [
        v.like(shape=rows.shape(v.shape, axis)) if (axis := tiling.labels.of(v)) else v for v in region.inputs
    ]

    def run(*args: Any) -> list[Any]:
        at = args[-1] if start is None else rows.start
        runner = OneSlice(tiling, dataclasses.replace(rows, start=at), at == 0, None)
        return runner.graph(region.replace(nodes=tiling.nodes), args[: len(inputs)])

    index = Var(jax.core.ShapedArray((), np.int32))
    return _traced(run, [*inputs, index] if start is None else inputs, region)


def _traced(fn: Callable[..., Any], inputs: Sequence[Var], region: Graph) -> Graph:
    with region.nodes[0].context.manager:
        jaxpr = jax.make_jaxpr(fn)(*(v.aval for v in inputs))
    return place(from_jaxpr(jaxpr), [v.sharding for v in inputs])
