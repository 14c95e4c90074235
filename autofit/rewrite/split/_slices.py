"""Running one pass: a `scan` over slices that accumulates sums and stacks rows."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from autofit.graph import BARRIER, Const, Env, ManualAxes, MeshMap, Node, Var, kinds, read
from autofit.graph.axes import Axis
from autofit.rewrite.split._one_slice import OneSlice
from autofit.rewrite.split._passes import Pass
from autofit.rewrite.split._rows import Rows
from autofit.rewrite.split._spread import Spread
from autofit.rewrite.split._tiles import Tiling

# For each kind of partial value: how two combine, and how a stack of them does.
_COMBINE: dict[str, tuple[Any, Any]] = {
    "sum": (lax.add, lax.reduce_sum),
    "prod": (lax.mul, lax.reduce_prod),
    "max": (lax.max, lax.reduce_max),
    "min": (lax.min, lax.reduce_min),
    "and": (lax.bitwise_and, lax.reduce_and),
    "or": (lax.bitwise_or, lax.reduce_or),
    "xor": (lax.bitwise_xor, lax.reduce_xor),
}


class PassRunner:
    def __init__(self, tiling: Tiling, this: Pass, slices: int, spread: Spread) -> None:
        self.tiling, self.this, self.slices, self.spread = tiling, this, slices, spread
        self.nodes = [*self._expansions(), *this.nodes]
        made = {v for node in self.nodes for v in node.outputs}
        # A scan may be run again for its rows. Its sums are then still read as an earlier pass finished them.
        made -= this.finished
        reads = (v for node in self.nodes for v in node.inputs)
        self.inputs = list(dict.fromkeys(v for v in reads if v not in made and not isinstance(v, Const)))

    def _expansions(self) -> list[Node]:
        """Broadcasts and barriers that see no rows. Outside the loop they would have to be stored."""
        makers = {
            v: node for node in self.tiling.nodes if node not in self.tiling.tiles for v in node.outputs
        }
        found: dict[Node, None] = {}

        def visit(v: Var) -> None:
            node = makers.get(v)
            cheap = node is not None and (
                node.op in kinds.VIEWS or node.op in ("broadcast_in_dim", "iota", BARRIER)
            )
            if node is not None and cheap and node not in found and node not in self.tiling.blockers:
                for u in node.inputs:
                    visit(u)
                found[node] = None

        for node in self.this.nodes:
            for v in node.inputs:
                visit(v)
        return list(found)

    def run(self, env: Env) -> list[Any]:
        """The pass's results in full, given the full values in `env`."""
        rows, spread = self.tiling.labels.rows, self.spread
        values = [read(env, v) for v in self.inputs]
        if spread.stays_on_devices(self.inputs, self.this.results):
            results = self._on_each_device(values)
        else:
            results = self._loop(values, Rows(rows, spread.groups, 0, 0), True, None)
        return [x if x.dtype == v.dtype else x.astype(v.dtype) for v, x in zip(self.this.results, results)]

    def _on_each_device(self, values: list[Any]) -> list[Any]:
        """Each device sums its own slices, so the sums cross devices once, after the loop."""
        spread, labels = self.spread, self.tiling.labels
        rows = labels.rows // spread.groups

        def spec(axis: Axis | None) -> PartitionSpec:
            return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis.dim, spread.axes)

        def local(*shards: Any) -> list[Any]:
            device = lax.axis_index(spread.axes)
            meshes = ManualAxes(spread.mesh.abstract_mesh, spread.axes)
            results = self._loop(shards, Rows(rows, 1, 0, 0, device * rows), device == 0, meshes)
            return [x if labels.of(v) else x[None] for v, x in zip(self.this.results, results)]

        results = jax.shard_map(
            local,
            mesh=spread.mesh,
            in_specs=tuple(spec(labels.of(v)) for v in self.inputs),
            out_specs=[spec(labels.of(v) or Axis(0)) for v in self.this.results],
            axis_names=set(spread.axes),
            check_vma=False,
        )(*values)
        partial = self.tiling.partial
        return [
            _COMBINE[partial[v]][1](x, (0,)) if v in partial else x
            for v, x in zip(self.this.results, results)
        ]

    def _loop(self, values: Sequence[Any], all_rows: Rows, first: Any, meshes: MeshMap | None) -> list[Any]:
        length = all_rows.total // all_rows.groups
        size = math.ceil(length / self.slices)

        def add_slice(totals: list[Any], values: Sequence[Any], start: Any, count: int) -> list[Any]:
            rows = dataclasses.replace(all_rows, start=start, count=count)
            return self._add_slice(totals, values, OneSlice(self.tiling, rows, first & (start == 0), meshes))

        totals = [self._blank(v, all_rows, meshes) for v in self.this.results]
        starts = size * jnp.arange(length // size, dtype=np.int32)
        totals, _ = lax.scan(
            lambda totals, start: (add_slice(totals, values, start, size), None), totals, starts
        )
        if left := length % size:
            # The barrier keeps XLA from starting on the remainder while the loop still holds its memory.
            totals, values, start = lax.optimization_barrier((totals, values, np.int32(length - left)))
            totals = add_slice(totals, values, start, left)
        return totals

    def _add_slice(self, totals: list[Any], values: Sequence[Any], runner: OneSlice) -> list[Any]:
        labels, rows = self.tiling.labels, runner.rows
        env = {v: rows.take(x, axis) if (axis := labels.of(v)) else x for v, x in zip(self.inputs, values)}
        totals, slots = list(totals), {v: i for i, v in enumerate(self.this.results)}
        for node in self.nodes:
            given = {v: env[v] for v in node.outputs if v in env}
            runner.step(node, env)
            for v in filter(slots.__contains__, node.outputs):
                total = totals[slots[v]]
                with runner.context(node):
                    if axis := labels.of(v):
                        totals[slots[v]] = rows.put(total, env[v], axis)
                    else:
                        combine, _ = _COMBINE[self.tiling.partial[v]]
                        totals[slots[v]] = combine(total, lax.convert_element_type(env[v], total.dtype))
            env.update(given)
        return totals

    def _blank(self, v: Var, rows: Rows, meshes: MeshMap | None) -> Any:
        aval = meshes.aval(v.aval) if meshes else v.aval
        sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
        if axis := self.tiling.labels.of(v):
            shape = dataclasses.replace(rows, groups=1, count=rows.total).shape(v.shape, axis)
            return lax.full(shape, 0, v.dtype, sharding=sharding)
        kind, dtype = self.tiling.partial[v], v.dtype
        if kind == "sum" and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
            dtype = np.dtype(np.float32)
        return lax.full(v.shape, _identity(kind, dtype), dtype, sharding=sharding)


def _identity(kind: str, dtype: Any) -> Any:
    if kind in ("max", "min") and dtype != np.bool_:
        low, high = (
            (-np.inf, np.inf)
            if jnp.issubdtype(dtype, jnp.inexact)
            else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
        )
        return np.array(low if kind == "max" else high, dtype)
    return ~np.zeros((), dtype) if kind in ("and", "min") else np.array(kind == "prod", dtype)
