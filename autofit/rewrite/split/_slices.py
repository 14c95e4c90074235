"""Running one pass: a `scan` over slices that accumulates sums and stacks rows."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from autofit import _compat as compat
from autofit.graph import BARRIER, Const, Env, ManualAxes, MeshMap, Node, Var, dequantized, kinds, read
from autofit.graph.axes import Axis
from autofit.rewrite.split._extremes import EXTREME_OPS
from autofit.rewrite.split._one_slice import OneSlice
from autofit.rewrite.split._partials import COMBINE, WIDE, identity, is_widened
from autofit.rewrite.split._passes import Pass
from autofit.rewrite.split._rows import Rows
from autofit.rewrite.split._sliceable import SlicedGraph
from autofit.rewrite.split._spread import Spread
from autofit.rewrite.split._typed import device_count, entry, placed, regrouped, sharding_of, under

_EXPANDING = kinds.VIEWS | {"broadcast_in_dim", "iota", BARRIER}


class PassRunner:
    """Runs `this` pass of a sliced graph, in so many `slices`, on a batch that lies as `spread` says."""

    def __init__(
        self, sliced: SlicedGraph, this: Pass, slices: int, spread: Spread, tied: Collection[Var]
    ) -> None:
        self.sliced, self.this, self.slices, self.spread = sliced, this, slices, spread
        self.nodes = [*self._expansions(tied), *this.nodes]
        made = {v for node in self.nodes for v in node.outputs}
        # A scan may be run again for its rows. What an earlier pass finished is still read as that left it.
        made -= this.finished
        reads = dict.fromkeys(v for node in self.nodes for v in node.inputs)
        self.inputs = [v for v in reads if v not in made and not isinstance(v, Const)]
        # A float32 stack of a scan's narrow sums would be twice the size of the untouched step's.
        stacks = {v for node in self.nodes if node.op == "scan" for v in node.scan_outputs(node.outputs)[1]}
        self.in_place = {
            v
            for v in stacks.intersection(this.results).difference(reads)
            if sliced.partial.get(v) == "sum" and is_widened("sum", v.dtype) and v.elements
        }

    def _expansions(self, tied: Collection[Var]) -> list[Node]:
        """Broadcasts, barriers and dequantizing that see no rows. Outside the loop they would be stored."""
        makers = {
            v: node for node in self.sliced.nodes if node not in self.sliced.slicings for v in node.outputs
        }
        found: dict[Node, None] = {}
        counted = _from_positions(makers) if self.spread.axes else set()
        recipes = dequantized(dict.fromkeys(makers.values()), tied).values()
        counted.update(v for recipe in recipes for node in recipe for v in node.outputs)

        def visit(v: Var) -> None:
            node = makers.get(v)
            expands = node and (node.op in _EXPANDING or v in counted)
            if node and expands and node not in found and node not in self.sliced.blockers:
                for u in node.inputs:
                    visit(u)
                found[node] = None

        for node in self.this.nodes:
            for v in node.inputs:
                visit(v)
        return list(found)

    def run(self, env: Env) -> list[Any]:
        """The pass's results in full, given the full values in `env`."""
        rows, spread = self.sliced.labels.rows, self.spread
        values = [read(env, v) for v in self.inputs]
        # A slice's extreme is over all devices' rows, in the pass that notes it and in those that look it up.
        is_plain = not any(node.op in EXTREME_OPS for node in self.nodes)
        if is_plain and spread.stays_on_devices(self.inputs):
            results = self._on_each_device(values)
        elif is_plain and spread.divides_most((*self.inputs, *self.this.results), self.slices):
            results = self._in_two_parts(values)
        else:
            results = self._loop(values, Rows(rows, spread.groups, 0, 0), self.slices)
        finished = []
        for v, x in zip(self.this.results, results):
            with under(jax.typeof(x).sharding):
                finished.append(placed(x if x.dtype == v.dtype else x.astype(v.dtype), v.aval.sharding))
        return finished

    def _in_two_parts(self, values: list[Any]) -> list[Any]:
        """As many rows as the devices divide, each slicing its own, and then the few that are left."""
        labels, devices = self.sliced.labels, self.spread.uneven_devices
        most = labels.rows - labels.rows % devices

        def part(rows: Rows, slices: int) -> list[Any]:
            start, stop = rows.offset, rows.offset + rows.total
            own = [
                lax.slice_in_dim(x, start * a.inner, stop * a.inner, axis=a.dim) if (a := labels.of(v)) else x
                for v, x in zip(self.inputs, values)
            ]
            return self._loop(own, rows, slices, first=start == 0)

        parts = part(Rows(most, devices, 0, 0), self.slices), part(Rows(labels.rows - most, 1, 0, 0, most), 1)
        return [
            lax.concatenate(pair, axis.dim)
            if (axis := labels.of(v))
            else COMBINE[self.sliced.partial[v]][0](*pair)
            for v, pair in zip(self.this.results, zip(*parts))
        ]

    def _on_each_device(self, values: list[Any]) -> list[Any]:
        """Each device sums its own slices, so the sums cross devices once, after the loop."""
        spread, labels = self.spread, self.sliced.labels
        rows, mesh = labels.rows // spread.devices, spread.mesh.abstract_mesh
        meshes = ManualAxes(mesh, spread.axes)

        def spec(v: Var) -> PartitionSpec:
            axis = labels.of(v)
            return PartitionSpec(*[None] * (axis.dim + 1), spread.axes) if axis else PartitionSpec()

        def enter(v: Var, x: Any) -> Any:
            """`x`, typed as `shard_map` requires: `spec(v)`, and its own sharding over the other axes."""
            x = _rows_apart(x, labels.of(v))
            if not mesh.explicit_axes:
                return x
            entries = list(meshes.sharding(jax.typeof(x).sharding).spec) or [None] * np.ndim(x)
            if axis := labels.of(v):
                entries[axis.dim + 1] = tuple(a for a in spread.axes if a in mesh.explicit_axes) or None
            return placed(x, NamedSharding(mesh, PartitionSpec(*entries)))

        def local(*shards: Any) -> list[Any]:
            device = lax.axis_index(spread.axes)
            own = [
                placed(_rows_together(x, labels.of(v)), sharding_of(v, meshes))
                for v, x in zip(self.inputs, shards)
            ]
            results = self._loop(
                own,
                Rows(rows, spread.groups // spread.devices, 0, 0, device * rows),
                self.slices,
                device == 0,
                meshes,
            )
            results = [placed(x, jax.typeof(x).sharding.update(mesh=meshes.inside)) for x in results]
            return [
                _rows_apart(x, labels.of(v)) if labels.of(v) else x[None]
                for v, x in zip(self.this.results, results)
            ]

        with compat.abstract_mesh(mesh):
            results = jax.shard_map(
                local,
                mesh=spread.mesh,
                in_specs=tuple(map(spec, self.inputs)),
                out_specs=[spec(v) or PartitionSpec(spread.axes) for v in self.this.results],
                axis_names=set(spread.axes),
                check_vma=False,
            )(*map(enter, self.inputs, values))
            partial = self.sliced.partial
            return [
                COMBINE[partial[v]][1](x, (0,)) if v in partial else _rows_together(x, labels.of(v))
                for v, x in zip(self.this.results, results)
            ]

    def _loop(
        self,
        values: Sequence[Any],
        all_rows: Rows,
        slices: int,
        first: Any = True,
        meshes: MeshMap | None = None,
    ) -> list[Any]:
        length = all_rows.total // all_rows.groups
        size = math.ceil(length / slices)

        def add_slice(totals: list[Any], values: Sequence[Any], start: Any, count: int) -> list[Any]:
            rows = dataclasses.replace(all_rows, start=start, count=count, number=start // size)
            return self._add_slice(totals, values, OneSlice(self.sliced, rows, first & (start == 0), meshes))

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
        labels = self.sliced.labels
        env = dict(zip(self.inputs, values))
        for v in self.inputs:
            if axis := labels.of(v):
                with under(sharding_of(v, runner.meshes)):
                    env[v] = runner.rows_of(v).take(env[v], axis)
        totals, slots = list(totals), {v: i for i, v in enumerate(self.this.results)}
        for node in self.nodes:
            given = {v: env[v] for v in node.outputs if v in env}
            if carried := {v: totals[slots[v]] for v in node.outputs if v in self.in_place}:
                runner.scan_into(node, env, carried)
            else:
                runner.step(node, env)
            for v in filter(slots.__contains__, node.outputs):
                total = totals[slots[v]]
                with runner.context(node), under(sharding_of(v, runner.meshes)):
                    if axis := labels.of(v):
                        totals[slots[v]] = runner.rows_of(v).put(total, env[v], axis)
                    elif v in carried:
                        totals[slots[v]] = env[v]
                    else:
                        combine, _ = COMBINE[self.sliced.partial[v]]
                        totals[slots[v]] = combine(total, env[v])
            env.update(given)
        return totals

    def _blank(self, v: Var, rows: Rows, meshes: MeshMap | None) -> Any:
        shape, dtype, fill = v.shape, v.dtype, 0
        if axis := self.sliced.labels.of(v):
            count = rows.total // self.sliced.share(v)
            shape = dataclasses.replace(rows, groups=1, count=count).shape(shape, axis)
        else:
            kind = self.sliced.partial[v]
            dtype = WIDE if is_widened(kind, dtype) else dtype
            fill = identity(kind, dtype)
        with under(sharding := sharding_of(v, meshes)):
            return placed(lax.full(shape, fill, dtype), sharding)


def _from_positions(makers: Mapping[Var, Node]) -> set[Var]:
    """Causal masks and their fills. Tiles could not tell what these are from inside a `shard_map`."""
    found = set[Var]()
    for v, node in makers.items():
        is_cheap = node.op in _EXPANDING | kinds.ELEMENTWISE and not (v.is_float and v.shape)
        if is_cheap and all(u in found or u.is_literal for u in node.inputs):
            found.add(v)
    return found


def _rows_apart(x: Any, axis: Axis | None) -> Any:
    """`x` with the rows leading a dimension of their own, so that devices can divide them."""
    if axis is None:
        return x
    sizes = (axis.outer, x.shape[axis.dim] // axis.outer)
    names = entry(x, axis.dim)
    fits = sizes[1] % device_count(jax.typeof(x).sharding, names) == 0
    return regrouped(x, slice(axis.dim, axis.dim + 1), sizes, (None, names if fits else None))


def _rows_together(x: Any, axis: Axis | None) -> Any:
    if axis is None:
        return x
    dims = slice(axis.dim, axis.dim + 2)
    return regrouped(x, dims, [math.prod(x.shape[dims])], [entry(x, axis.dim + 1)])
