"""Running sliced nodes on one slice: the same primitives, with the slice's sizes and position."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autofit.graph import BARRIER, Const, Env, Evaluator, MeshMap, Node, Var
from autofit.rewrite.split._extremes import EXTREME_OPS
from autofit.rewrite.split._partials import is_widened, widened, with_wide_result
from autofit.rewrite.split._resize import resized
from autofit.rewrite.split._rows import Rows
from autofit.rewrite.split._sliceable import SlicedGraph
from autofit.rewrite.split._typed import here, placed, sharding_of


class OneSlice(Evaluator):
    """Runs sliced nodes on `rows`. `first` is whether these rows are the ones that see the addends."""

    def __init__(self, sliced: SlicedGraph, rows: Rows, first: Any, meshes: MeshMap | None) -> None:
        super().__init__(meshes)
        self.sliced, self.rows, self.first = sliced, rows, first

    def node(self, node: Node, args: Sequence[Any]) -> Sequence[Any]:
        slicing = self.sliced.slicings.get(node)
        if slicing is None:
            results = super().node(node, args)
            return list(map(self._own_rows, node.outputs, results)) if node in self.sliced.cut else results
        args = self._operands(node, args)
        if node in self.sliced.bodies:
            branches = range(len(node.bodies))
            return self.call(node, args, *(functools.partial(self._body, node, i) for i in branches))
        if self.sliced.origins(node.outputs):
            return super().node(node, args)
        if node.op in EXTREME_OPS:
            return EXTREME_OPS[node.op](here(self.rows.number), *args, **node.params)
        if is_widened(self.sliced.partial.get(node.outputs[0]), node.outputs[0].dtype):
            return [widened(x) for x in self.bind(node, *with_wide_result(node, args))]
        axis = slicing.outputs[0]
        if node.op == BARRIER:
            return self.bind(node, args, node.params)
        out, source = node.outputs[0], slicing.inputs[0] if node.inputs else None
        rows = self.rows_of(out)
        if node.op == "iota" and axis and node.params["dimension"] == axis.dim:
            return [self._placed(rows.iota(out.shape, axis, out.dtype), out)]
        if node.op == "random_bits" and axis and source is None:
            bits = rows.random_bits(args[0], out.shape, axis, node.params["bit_width"])
            return [self._placed(bits, out)]
        return self.bind(node, args, resized(node, slicing, rows))

    def rows_of(self, v: Var) -> Rows:
        return self.rows.on_one_of(self.sliced.share(v))

    def scan_into(self, node: Node, env: Env, totals: Mapping[Var, Any]) -> None:
        """Like `step` for a scan, but each stacked sum in `totals` comes out with its total added.

        The totals are carried and updated a step at a time, so that no second stack is made.
        """
        with self.context(node):
            env.update(self._scan_into(node, [self._read(env, v) for v in node.inputs], totals))

    def _scan_into(self, node: Node, args: Sequence[Any], totals: Mapping[Var, Any]) -> Env:
        carry_vars, stacked_vars = node.scan_outputs(node.outputs)
        consts, init, xs = node.scan_inputs(self._operands(node, args))

        def step(state: Any, item: Any) -> Any:
            (carry, sums), (index, x) = state, item
            carry, ys = node.scan_outputs(self._body(node, 0, [*consts, *carry, *x]))
            stacked = dict(zip(stacked_vars, ys))
            sums = [_add_at(total, stacked.pop(v), index) for v, total in zip(totals, sums)]
            return (carry, sums), list(stacked.values())

        (carry, sums), ys = lax.scan(
            step,
            (init, list(totals.values())),
            (lax.iota(np.int32, node.params["length"]), xs),
            reverse=node.params["reverse"],
            unroll=node.params["unroll"],
        )
        others = [v for v in stacked_vars if v not in totals]
        return dict(zip((*carry_vars, *totals, *others), (*carry, *sums, *ys), strict=True))

    def _operands(self, node: Node, args: Sequence[Any]) -> list[Any]:
        args = self._sliced_constants(node.inputs, args)
        for i in self.sliced.addends.get(node, ()):
            args[i] = self._counted_once(args[i])
        return args

    def _counted_once(self, addend: Any) -> Any:
        addend = widened(addend)
        if (sharding := jax.typeof(addend).sharding).spec.unreduced:  # `select` has no rule for these.
            zeros = placed(jnp.zeros(addend.shape, addend.dtype), sharding)
            return lax.cond(here(self.first), lambda: addend, lambda: zeros)
        return jnp.where(here(self.first), addend, jnp.zeros_like(addend))

    def _own_rows(self, v: Var, full: Any) -> Any:
        axis = self.sliced.labels.of(v)
        if axis is None:
            return full
        if any(jax.typeof(full).sharding.spec):
            full = jax.sharding.reshard(full, jax.P())
        return self._placed(self.rows_of(v).pick(jnp.asarray(full), axis), v)

    def _sliced_constants(self, values: Sequence[Var], args: Sequence[Any]) -> list[Any]:
        return [self._own_rows(v, x) if isinstance(v, Const) else x for v, x in zip(values, args)]

    def _body(self, node: Node, index: int, args: Sequence[Any]) -> list[Any]:
        sliced = self.sliced.bodies[node]
        inside = OneSlice(sliced, self.rows.on_one_of(self.sliced.devices[node]), self.first, self.meshes)
        graph = sliced.graphs[index]
        results = inside._sliced_constants(graph.outputs, inside.graph(graph, args))
        if node.op == "cond":  # One branch may give a constant where another gives a sum.
            for i in sliced.summed:
                if graph.outputs[i] not in sliced.partial:
                    results[i] = inside._counted_once(results[i])
        return results

    def _placed(self, x: Any, like: Var) -> Any:
        return placed(x, sharding_of(like, self.meshes))


def _add_at(stack: Any, x: Any, index: Any) -> Any:
    before = lax.dynamic_index_in_dim(stack, index, 0, keepdims=False, allow_negative_indices=False)
    return lax.dynamic_update_index_in_dim(stack, before + x, index, 0, allow_negative_indices=False)
