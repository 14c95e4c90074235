"""How a batch lies over devices, and so how its slices must."""

import math
from collections.abc import Sequence
from typing import Any

from autofit.graph import Graph, Phase, Var, roles
from autofit.graph.axes import Axis
from autofit.rewrite.split._choose import Split
from autofit.rewrite.split._typed import device_count, has_reduced_type

# With fewer rows than this on each device, a second copy of a loop's body is not worth compiling.
_MANY_ROWS = 64


class Spread:
    """The layout of one split.

    Attributes:
      axes: The axes of `mesh` that the batch is sharded over.
      devices: How many devices those span.
      uneven_devices: How many the rows are sharded over if they do not divide them. `axes` is then empty.
      groups: A slice takes as many rows from each of this many equal groups, so that all can divide it.
    """

    def __init__(self, step: Graph, split: Split, meshes: Sequence[Any]) -> None:
        self._graph = split.sliced
        labels = split.sliced.labels
        sliced = [v for node in split.runs for v in (*node.inputs, *node.outputs) if labels.of(v)]
        largest = max(sliced, key=lambda v: (self._graph.share(v) == 1, bool(self._over(v)), v.total_bytes))
        sizes = self._over(largest)
        self.axes, self.uneven_devices = tuple(sizes), 1
        if labels.rows % math.prod(sizes.values()):
            self.axes, self.uneven_devices, sizes = (), math.prod(sizes.values()), {}
        self.devices = math.prod(sizes.values())
        typed = (_divisor(v, axis) for v in sliced if (axis := labels.of(v)))
        self.groups = math.lcm(self.devices, split.sliced.groups(), math.gcd(math.lcm(*typed), labels.rows))
        self.mesh: Any = next((mesh for mesh in meshes if sizes.items() <= mesh.shape.items()), None)
        self._can_map = bool(self.axes) and self.mesh is not None
        # A shard_map of ours can go neither around nor inside another, and knows only one mesh.
        self._can_map &= len({mesh.abstract_mesh.shape_tuple for mesh in meshes}) == 1
        self._can_map &= not any(v.aval.sharding.mesh.manual_axes for v in sliced)
        # An unreduced sum needs none: it already crosses devices once, where the step says so.
        self._can_map &= not any(node.op == "shard_map" or has_reduced_type(node) for node in step.walk())
        # A sum that the backward pass asks to have sharded must not be accumulated whole on each device.
        self._can_map &= not any(
            node.op == "sharding_constraint"
            and side is Phase.BACKWARD
            and node.outputs[0] not in labels.axes
            and any(axis.name in self.axes for axis in node.outputs[0].sharding)
            for node, side in (roles(step).phases.items() if self._can_map else ())
        )

    def _over(self, v: Var) -> dict[Any, int]:
        axis = self._graph.labels.of(v)
        return v.sharded_over(axis.dim) if axis else {}

    def divides_most(self, values: Sequence[Var], slices: int) -> bool:
        """Whether it pays to set aside the rows that the devices do not divide. XLA would gather them all."""
        labels = self._graph.labels
        leads = all(axis.outer == 1 for v in values if (axis := labels.of(v)))
        is_typed = any(v.aval.sharding.mesh.explicit_axes for v in values)
        is_long = labels.rows >= self.uneven_devices * max(slices, _MANY_ROWS)
        return self.uneven_devices > self.groups == 1 and is_long and leads and not is_typed

    def stays_on_devices(self, inputs: Sequence[Var]) -> bool:
        """Whether each device can loop over its own rows. That would gather weights sharded like them."""
        labels = self._graph.labels
        weights = (v for v in inputs if v not in labels.axes)
        return self._can_map and not any(axis.name in self.axes for v in weights for axis in v.sharding)


def _divisor(v: Var, axis: Axis) -> int:
    """What a slice's number of rows must be a multiple of, to have the explicit sharding of `v`."""
    devices = device_count(v.aval.sharding, v.aval.sharding.spec[axis.dim])
    return devices // math.gcd(devices, axis.outer)
