"""Spreading the batch and the sequence, and keeping them spread.

Once weights are sharded over the same devices as the batch, each product has two answers: gather the weight,
or reshuffle the activations to suit it. XLA's propagation often takes the second, and then holds every
activation for the whole batch. So each product's result is pinned to its rows, as is done by hand.
"""

import math
from collections.abc import Mapping
from typing import Any

from autofit.graph import Graph, MeshAxis, Node, Program, Var, kinds, ragged
from autofit.graph.axes import Axis
from autofit.graph.batch import Labels
from autofit.rewrite.shard._sequence import tokens
from autofit.rewrite.split import batch_labels

# The axes of the mesh that a step with no mesh code gets. The sequence's is last, and so lies within a host.
AXIS, SEQUENCE_AXIS = "data", "sequence"
# Where a weight meets the batch.
MEETINGS = kinds.PRODUCTS | ragged.PRODUCTS | {"gather"}
Sharding = tuple[MeshAxis, ...]


class Batch:
    """The batch of `program`, on a mesh with axes of these `sizes`. `named` is the user's word on it.

    The last of the free axes go to the sequence, for as long as they divide `sequence_devices`.

    Attributes:
      free: The mesh axes that the step does not use.
      axes: Those to spread the batch over.
      is_spread: Whether the step has already done so.
      sequence, sequence_axes: Where the sequence lies, if it is spread, and over which axes.
    """

    def __init__(
        self, program: Program, sizes: Mapping[Any, int], named: Mapping[int, int], sequence_devices: int
    ) -> None:
        graph, self.free = program.graph, _free_axes(program.graph, sizes)
        found = tokens(program, named) if sequence_devices > 1 else None
        self.sequence_axes: dict[Any, int] = {}
        for name, size in reversed(self.free.items()):
            divides = sequence_devices % (size * math.prod(self.sequence_axes.values())) == 0
            if found and divides and name not in spread_over(found.batch):
                self.sequence_axes = {name: size} | self.sequence_axes
        free = {name: size for name, size in self.free.items() if name not in self.sequence_axes}
        self.sequence = found.sequence if found and self.sequence_axes else None
        if found and self.sequence:
            candidates = [found.batch] if found.batch else []
        else:
            candidates = batch_labels(graph, {graph.inputs[i]: dim for i, dim in named.items()})
        devices = math.prod(free.values())
        self._labels = min(
            candidates, key=lambda labels: (not spread_over(labels), labels.rows % devices != 0), default=None
        )
        held = spread_over(self._labels)
        self.is_spread = bool(held)
        self.axes = held or (free if self._labels else {})

    def holds(self, v: Var) -> bool:
        return (self._labels is not None and v in self._labels.axes) or bool(self.positions(v))

    def dim(self, v: Var) -> int | None:
        """The dimension of `v` that has the examples."""
        axis = self._labels.of(v) if self._labels else None
        return axis.dim if axis else None

    def examples(self, v: Var) -> Sharding:
        """The sharding that gives each device its examples in `v`, if they lead one of its dimensions."""
        axis = self._labels.of(v) if self._labels else None
        return along(v, axis, self.axes) if axis and axis.outer == 1 else ()

    def positions(self, v: Var) -> Sharding:
        """The same for its part of the sequence, which may share a dimension with one example."""
        if not (axis := self.sequence.of(v) if self.sequence else None):
            return ()
        before = math.prod(self.axes.values()) if self.dim(v) == axis.dim else 1
        return along(v, axis, self.sequence_axes) if axis.outer == before else ()

    def rows(self, v: Var) -> Sharding:
        return (*self.examples(v), *self.positions(v))

    def argument(self, v: Var) -> Sharding:
        """An argument must divide evenly. One that does not arrives whole, and XLA pads its products."""
        found = v.sharding
        for part in filter(None, (self.examples(v), self.positions(v))):
            divides = (
                v.shape[part[0].dim] % math.prod(a.size for a in (*found, *part) if a.dim == part[0].dim) == 0
            )
            is_free = {axis.name for axis in part}.isdisjoint(axis.name for axis in found)
            found = (*found, *part) if divides and is_free else found
        return found


def spread_over(labels: Labels | None) -> dict[Any, int]:
    """The mesh axes that the step itself shards an axis over."""
    found = (v.sharded_over(axis.dim) for v in labels.axes if (axis := labels.of(v))) if labels else ()
    return max(found, key=len, default={})


def along(v: Var, axis: Axis | None, sizes: Mapping[Any, int]) -> Sharding:
    """The sharding of that axis of `v` over mesh axes of these `sizes`."""
    return (
        tuple(MeshAxis(name, axis.dim - len(v.shape), size) for name, size in sizes.items()) if axis else ()
    )


def _free_axes(graph: Graph, sizes: Mapping[Any, int]) -> dict[Any, int]:
    used = {axis.name for v in graph.inputs for axis in v.sharding}
    used |= {axis.name for node in graph.walk() for v in node.outputs for axis in v.sharding}
    free = {name: size for name, size in sizes.items() if name not in used}
    is_like_a_plans = len(sizes) == 1 or tuple(sizes) == (AXIS, SEQUENCE_AXIS)
    if not free and is_like_a_plans and not any(map(_lays_out, graph.walk())):
        return dict(sizes)  # Only arguments are sharded, as when state is restored onto a plan's mesh.
    return free


def _lays_out(node: Node) -> bool:
    return node.op in ("sharding_constraint", "shard_map")
