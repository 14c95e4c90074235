"""Running a sweep: a `scan` over slabs, in which each node runs on its own rows as on a slice of the batch.

Rows beyond a volume's ends are computed like any others, and mean nothing. They are replaced wherever they
could reach a result: by the padding that a convolution or a pool would have seen, or by zeros in a sum.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autofit.graph import Const, Env, Evaluator, Graph, Node, Var, from_jaxpr, place, read
from autofit.graph.axes import ADDENDS, STENCILS, Axis, Reach, Slicing, Stencil
from autofit.graph.batch import Labels
from autofit.rewrite.split._one_slice import OneSlice
from autofit.rewrite.split._partials import COMBINE, WIDE, identity, is_widened
from autofit.rewrite.split._rows import Rows
from autofit.rewrite.split._sliceable import SlicedGraph
from autofit.rewrite.split._typed import placed
from autofit.rewrite.tiles._loop import inlined, with_axis_names
from autofit.rewrite.tiles._regions import Region
from autofit.rewrite.tiles.slabs._sweep import Sweep


def as_loop(sweep: Sweep) -> list[Node]:
    """The nodes that make the sweep's results from stored values."""
    reads = dict.fromkeys(v for node in sweep.nodes for v in node.inputs)
    operands = [v for v in reads if v not in sweep.inner and not isinstance(v, Const)]
    results = [node.outputs[0] for node in sweep.ends]
    region = Region(Graph(operands, sweep.nodes, results), operands, results, set(sweep.nodes), [])

    def traced() -> Graph:
        jaxpr = jax.make_jaxpr(lambda *args: _scan(sweep, dict(zip(operands, args))))
        return place(from_jaxpr(jaxpr(*(v.aval for v in operands))), [v.sharding for v in operands])

    loop = with_axis_names(region.graph, traced)
    assert loop is not None
    return inlined(loop, region, sweep.ends[0])


def _scan(sweep: Sweep, stored: Env) -> list[Any]:
    def fill(node: Node) -> Any:
        (v,), kind = node.outputs, sweep.space.stencils[node].slicing.reduce
        return identity(kind or "sum", WIDE if is_widened(kind, v.dtype) else v.dtype)

    def add_slab(totals: list[Any], number: Any) -> tuple[list[Any], None]:
        slab, env, sums = _OneSlab(sweep, stored, number), Env(), dict(zip(sweep.ends, totals))
        for node in sweep.nodes:
            with slab.context(node):
                env[node.outputs[0]] = made = slab.run(node, env)
                if node in sums:
                    sums[node] = slab.added(node, sums[node], made)
        return list(sums.values()), None

    with sweep.ends[0].context.manager:
        fills = list(map(fill, sweep.ends))
        if any(node.outputs[0] in sweep.space.volumes for node in sweep.ends):
            # XLA would make one volume of zeros for all loops, hold it throughout, and copy it for each.
            fills, operands = lax.optimization_barrier((fills, list(stored.values())))
            stored = dict(zip(stored, operands))
        totals = [_spread(x, node.outputs[0].aval) for node, x in zip(sweep.ends, fills)]
        numbers = lax.iota(np.int32, len(sweep.slabs)) + np.int32(sweep.slabs.start)
        totals, _ = lax.scan(add_slab, totals, numbers)
        return [lax.convert_element_type(x, node.outputs[0].dtype) for node, x in zip(sweep.ends, totals)]


class _OneSlab(Evaluator):
    def __init__(self, sweep: Sweep, stored: Env, number: Any) -> None:
        super().__init__()
        self.sweep, self.stored, self.number = sweep, stored, number
        self._start = functools.cache(lambda step, offset: number * np.int32(step) + np.int32(offset))
        self._taken: dict[Any, Any] = {}

    def run(self, node: Node, env: Env) -> Any:
        """The node's rows of its result, or its part of a sum. `env` has the rows of earlier nodes."""
        way, rows, step = self.sweep.space.stencils[node], self.sweep.rows[node], self.sweep.step[node]
        uses = list(zip(node.inputs, way.slicing.inputs, way.reaches))
        runs = [(reach.reads(rows), step * reach.stride // reach.dilation) for reach in way.reaches]
        args = [self._operand(v, axis, *run, env) for (v, axis, _), run in zip(uses, runs)]
        is_joined = node.op == "concatenate" and way.slicing.outputs[0] == Axis(node.params["dimension"])
        for i, (v, axis, reach) in enumerate(uses):
            if axis and is_joined and i:
                args[0] = self._filled(args[i], args[0], axis, range(axis.rows(v)), *runs[i])
            elif axis and not is_joined and (kept := _kept_rows(node, way, reach, axis.rows(v))) is not None:
                args[i] = self._filled(args[i], _padding(node, way, i, args), axis, kept, *runs[i])
        if is_joined:
            return args[0]
        sliced, slicing, (out,) = SlicedGraph(Labels(way.length, {})), way.slicing, node.outputs
        if (params := _for_rows(node, way, rows)) is not None:
            node, slicing = node.replace(params=params), Slicing(slicing.inputs, (None,), slicing.reduce)
        if "indices_are_sorted" in node.params:  # Those beyond the ends are neither sorted nor unique.
            node = node.replace(params={**node.params, "indices_are_sorted": False, "unique_indices": False})
        sliced.add(node, slicing)
        if slicing.reduce:
            sliced.partial[out], sliced.addends[node] = slicing.reduce, ADDENDS.get(node.op, ())
        own = Rows(way.length, 1, self._start(step, rows.start), len(rows))
        is_first = node.op in ADDENDS and self.number == self.sweep.slabs.start
        (made,) = OneSlice(sliced, own, is_first, None).node(node, args)
        return made

    def added(self, node: Node, total: Any, made: Any) -> Any:
        """`total` with this slab's part of it."""
        way, rows, step = self.sweep.space.stencils[node], self.sweep.rows[node], self.sweep.step[node]
        if (axis := way.slicing.outputs[0]) is None:
            assert way.slicing.reduce
            return COMBINE[way.slicing.reduce][0](total, made)
        start, count = self._start(step, rows.start), min(len(rows), way.length)

        def put(dim: int, whole: Any, part: Any) -> Any:
            if self._is_within(rows, step, range(way.length)):
                return lax.dynamic_update_slice_in_dim(whole, part, start, dim, allow_negative_indices=False)
            first = lax.clamp(np.int32(0), start, np.int32(way.length - count))
            moved = _window(part, dim, first - start, count)
            own = _is_inside(moved, Axis(dim), first - start, range(len(rows)))
            part = lax.select(own, moved, _slice(whole, dim, first, count))
            return lax.dynamic_update_slice_in_dim(whole, part, first, dim, allow_negative_indices=False)

        return _on_rows(put, axis, total, made)

    def _operand(self, v: Var, axis: Axis | None, rows: range, step: int, env: Env) -> Any:
        if axis is None:
            return read(self.stored, v)
        if (key := (v, axis, rows, step)) not in self._taken:
            if maker := self.sweep.inner.get(v):
                self._taken[key] = _part(env[v], axis, self.sweep.rows[maker], rows)
            else:
                cut = _slice if self._is_within(rows, step, range(axis.rows(v))) else _window
                start, whole = self._start(step, rows.start), jnp.asarray(read(self.stored, v))
                self._taken[key] = _on_rows(lambda dim, x: cut(x, dim, start, len(rows)), axis, whole)
        return self._taken[key]

    def _is_within(self, rows: range, step: int, kept: range) -> bool:
        """Whether every slab has all of these rows among the `kept`."""
        slabs = self.sweep.slabs
        return slabs[0] * step + rows.start >= kept.start and slabs[-1] * step + rows.stop <= kept.stop

    def _filled(self, x: Any, fill: Any, axis: Axis, kept: range, rows: range, step: int) -> Any:
        """`x`, which has these rows, with `fill` in all but the `kept`."""
        if self._is_within(rows, step, kept):
            return x
        is_inside = _is_inside(x, axis, self._start(step, rows.start), kept)
        return lax.select(is_inside, x, fill if np.ndim(fill) else _spread(fill, jax.typeof(x)))


def _kept_rows(node: Node, way: Stencil, reach: Reach, length: int) -> range | None:
    """Those of an operand's `length` rows that the whole `node` reads. None if the others do no harm.

    A NaN in any other would reach a sum, even times zero. So it would any row of a convolution by FFT.
    """
    rows = reach.reads(way.in_blocks(range(way.length)))
    is_mixed = way.slicing.reduce or (node.op == "conv_general_dilated" and reach != Reach())
    kept = range(max(rows.start, 0), min(rows.stop, length))
    return kept if is_mixed or kept != rows else None


def _padding(node: Node, way: Stencil, position: int, args: Sequence[Any]) -> Any:
    """What an operand must hold beyond its ends."""
    if node.op == "pad":
        return args[1]
    kind = way.slicing.reduce or "sum"
    if node.op.startswith("reduce_window"):
        kind = node.op.removeprefix("reduce_window_")
    return identity(kind, node.inputs[position].dtype)


def _for_rows(node: Node, way: Stencil, rows: range) -> Mapping[str, Any] | None:
    """The parameters with which `node` makes `rows` from what they read. None if a slice's will do."""
    if node.op not in STENCILS or node.op == "concatenate":
        return None
    axis, reach, result = way.slicing.inputs[0], way.reaches[0], way.slicing.outputs[0]
    if axis is None or not axis.is_plain or (result and not result.is_plain):
        return None
    dim, changes = axis.dim, dict[str, Any]()
    if node.op == "conv_general_dilated":
        spatial = node.params["dimension_numbers"].lhs_spec[2:]
        if dim not in spatial:
            return None
        dim, changes["padding"] = spatial.index(dim), reach.padding(rows)
    elif node.op == "pad":
        changes["padding_config"] = (*reach.padding(rows), reach.dilation - 1)
    elif node.op == "slice":
        changes.update(start_indices=0, limit_indices=len(reach.reads(rows)))
    else:
        changes["padding"] = reach.padding(rows)
    params = node.params
    return {
        **params,
        **{name: (*params[name][:dim], x, *params[name][dim + 1 :]) for name, x in changes.items()},
    }


def _on_rows(fn: Callable[..., Any], axis: Axis, *arrays: Any) -> Any:
    """`fn(dim, *arrays)`, where the rows have dimension `dim` to themselves."""
    if axis.is_plain:
        return fn(axis.dim, *arrays)
    before, after = arrays[0].shape[: axis.dim], arrays[0].shape[axis.dim + 1 :]
    apart = [x.reshape(*before, axis.outer, -1, *after) for x in arrays]
    return fn(axis.dim + 1, *apart).reshape(*before, -1, *after)


def _part(x: Any, axis: Axis, held: range, rows: range) -> Any:
    if rows == held:
        return x
    start, stop = rows.start - held.start, rows.stop - held.start
    return _on_rows(lambda dim, x: lax.slice_in_dim(x, start, stop, axis=dim), axis, x)


def _slice(x: Any, dim: int, start: Any, count: int) -> Any:
    return lax.dynamic_slice_in_dim(x, start, count, dim, allow_negative_indices=False)


def _window(x: Any, dim: int, start: Any, count: int) -> Any:
    """A slice that may reach beyond the ends. Only the part is padded, as XLA would store all of `x` so."""
    most = min(count, x.shape[dim])
    first = lax.clamp(np.int32(0), start, np.int32(x.shape[dim] - most))
    edges = [(count, count, 0) if d == dim else (0, 0, 0) for d in range(x.ndim)]
    padded = lax.pad(_slice(x, dim, first, most), np.zeros((), x.dtype), edges)
    return _slice(padded, dim, start - first + np.int32(count), count)


def _is_inside(x: Any, axis: Axis, start: Any, kept: range) -> Any:
    """Which entries of `x`, whose rows are numbered from `start`, lie in the `kept` rows."""
    numbers = lax.broadcasted_iota(np.int32, (axis.outer, x.shape[axis.dim] // axis.outer), 1).ravel() + start
    inside = lax.bitwise_and(lax.ge(numbers, np.int32(kept.start)), lax.lt(numbers, np.int32(kept.stop)))
    return _spread(inside, jax.typeof(x), axis.dim)


def _spread(x: Any, like: Any, *dims: int) -> Any:
    """`x` along `dims` of an array with the shape and the sharding of the type `like`."""
    return placed(lax.broadcast_in_dim(x, like.shape, dims), like.sharding)
