"""Skipping the part of attention that its mask hides.

The queries are cut into bands, and each band sees only the keys that it can attend to:

    band 0:  queries 0..1023      keys 0..1023
    band 1:  queries 1024..2047   keys 0..2047      and so on

Each band also gives its rows' maxima, which tell whether leaving out the other keys was right. It is not in a
row that is wholly masked, as by left padding. The results of such a band are dropped, and a fallback runs it
again with all keys. The bands share that loop, so it is compiled once.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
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
from autofit.rewrite.tiles._axes import Way, ways, widest
from autofit.rewrite.tiles._find import size
from autofit.rewrite.tiles._floors import UnboundedError
from autofit.rewrite.tiles._masks import Mask, cuts

# Under a causal mask two bands do 3/4 of the work, four 5/8, and eight 9/16. Each is a loop of its own to
# compile, in every unrolled layer. So each count needs this much length for each region of attention.
_BANDS = {4: 256, 2: 64}
# Shorter sequences leave products too small to gain from it.
_SHORTEST = 1024
Loop = Callable[[Graph, int], Graph | None]


def in_bands(region: Graph, limit: int, regions: int, loop: Loop) -> Graph | None:
    """`region` as a `loop` for each band, or None if nothing is skipped. Its graph has `regions` like it."""
    if size(widest(region)) <= limit or not any(node.op == "exp" for node in region.nodes):
        return None
    if any(map(_is_collective, region.nodes)) or any(map(is_reduced_type, region.outputs)):
        return None
    shortest = max(_SHORTEST, min(_BANDS.values()) * regions)
    long = [way for way in ways(region) if way.rows >= shortest and _is_plain(region, way)]
    for queries, keys in itertools.permutations(long, 2):
        if queries.rows == keys.rows and _adds_up(region, queries) and keys.late:
            count = max(count for count, length in _BANDS.items() if queries.rows >= length * regions)
            mask = Mask(region, queries, keys, cuts(queries.rows, count))
            if mask.statistics and (banded := _Bands(region, queries, keys, mask).looped(loop, limit)):
                return banded
    return None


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


@dataclasses.dataclass
class _Bands:
    region: Graph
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
            return _traced(functools.partial(self._run, loops, fallbacks), self.region.inputs, self.region)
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
        outputs, attempts = self.region.outputs, self._attempts(loops, args)
        like = next(iter(loops.values())).outputs
        totals = [jnp.zeros_like(v.aval, piece.dtype) for v, piece in zip(outputs, like)]
        for rows, attempt in attempts.items():
            starts = rows.start, self.mask.visible[rows].start
            totals = self._added(totals, attempt.pieces, starts, attempt.is_right)
        for rows, loop in loops.items():
            if rows not in attempts:
                totals = self._added(
                    totals, Evaluator().graph(loop, self._operands(args, rows)), (rows.start, 0)
                )
        for length, loop in fallbacks.items():
            wrong = {rows.start: ~tried.is_right for rows, tried in attempts.items() if len(rows) == length}
            totals = self._mended(totals, loop, length, wrong, args)
        return [total.astype(v.dtype) for v, total in zip(outputs, totals)]

    def _attempts(self, loops: Mapping[range, Graph], args: Sequence[Any]) -> dict[range, _Attempt]:
        """Padding that reaches the end of a band mostly goes on, so the later ones are not tried."""
        floors, attempts, last = self.mask.floors(*args), {}, None
        for rows in filter(self._skips, loops):
            attempt = functools.partial(self._attempt, loops[rows], rows, args, floors)
            blank = functools.partial(_blank, loops[rows].outputs[: len(self.region.outputs)])
            attempts[rows] = last = lax.cond(last.ends_right, attempt, blank) if last else attempt()
        return attempts

    def _operands(self, args: Sequence[Any], rows: range) -> list[Any]:
        def sliced(v: Var, x: Any) -> Any:
            for way, part in ((self.queries, rows), (self.keys, self.mask.visible[rows])):
                if len(part) < way.rows and (axis := way.tiling.labels.of(v)):
                    x = lax.slice_in_dim(x, part.start, part.stop, axis=axis.dim)
            return x

        return list(map(sliced, self.region.inputs, args))

    def _attempt(self, loop: Graph, rows: range, args: Sequence[Any], floors: Sequence[Any]) -> _Attempt:
        results, count = Evaluator().graph(loop, self._operands(args, rows)), len(self.region.outputs)
        by_row = []
        for v, statistic, floor in zip(self.mask.statistics, results[count:], floors):
            axis = self.queries.tiling.labels.of(v)
            by_row.append((statistic > floor).all([d for d in range(len(v.shape)) if Axis(d) != axis]))
        is_right = functools.reduce(jnp.logical_and, by_row)
        return _Attempt(results[:count], is_right.all(), is_right[-1])

    def _added(
        self, totals: list[Any], pieces: list[Any], starts: Sequence[Any], is_right: Any = None
    ) -> list[Any]:
        """A wrong band adds nothing to the sums. Its own rows will be overwritten."""

        def added(v: Var, total: Any, piece: Any) -> Any:
            corner: list[Any] = [np.int32(0)] * total.ndim
            for way, start in zip((self.queries, self.keys), starts):
                if axis := way.tiling.labels.of(v):
                    corner[axis.dim] = jnp.asarray(start, np.int32)
            if not self.queries.tiling.labels.of(v):
                piece = piece if is_right is None else jnp.where(is_right, piece, jnp.zeros_like(piece))
                piece += lax.dynamic_slice(total, corner, piece.shape, allow_negative_indices=False)
            return lax.dynamic_update_slice(total, piece, corner, allow_negative_indices=False)

        return list(map(added, self.region.outputs, totals, pieces))

    def _mended(
        self, totals: list[Any], loop: Graph, length: int, wrong: Mapping[int, Any], args: Sequence[Any]
    ) -> list[Any]:
        """Runs with all keys each band of `length` that was `wrong`, which has the bands by their starts."""

        def mend(state: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
            starts, totals = state
            start = starts.min()
            operands = [
                lax.dynamic_slice_in_dim(x, start, length, axis.dim, allow_negative_indices=False)
                if (axis := self.queries.tiling.labels.of(v))
                else x
                for v, x in zip(self.region.inputs, args)
            ]
            pieces = Evaluator().graph(loop, [*operands, start])
            return jnp.where(starts == start, done, starts), self._added(totals, pieces, (start, 0))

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
