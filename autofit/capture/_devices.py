"""Putting the shardings that a plan asks for on devices.

A plan's own mesh names no devices, and one that it derives from the step's may have other axis types. The
caller sees neither: its arrays are on the step's mesh if there is one, and else on the target's devices.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from autofit import _compat as compat
from autofit._base.errors import TargetError
from autofit.capture._captured import Captured
from autofit.graph import Program, Var, concrete_meshes, is_on_host
from autofit.targets import Target


def devices_for(captured: Captured, program: Program, target: Target) -> list[Any]:
    """The devices that `program` runs on, in an order that every process agrees on."""
    count = max(program.device_count, len(captured.devices))
    if not target.attached:
        return target.devices(count)
    if count == len(captured.devices):
        return captured.devices
    first = captured.devices[0]
    alike = [device for device in first.client.devices() if device.device_kind == first.device_kind]
    if count > len(alike):
        return target.devices(count)  # This refuses.
    local = [device for device in alike if device.process_index == first.process_index]
    if len(local) < count < len(alike):
        raise TargetError(
            f"A step with no mesh code uses the devices of one process ({len(local)}) or of all "
            f"({len(alike)}), and not {count}. Change the target's count, or leave it out."
        )
    return local[:count] if count <= len(local) else sorted(alike, key=lambda d: (d.process_index, d.id))


class Placements:
    """Where `program` takes its arguments and leaves its results, for those that differ from `untouched`.

    An argument that arrives where the step cannot take it is among them, whether or not it is left there.

    Attributes:
      devices: Those that the shardings are on.
      arguments, results: Shardings by position.
    """

    def __init__(
        self, captured: Captured, untouched: Program, program: Program, devices: Sequence[Any]
    ) -> None:
        self._captured, self.devices = captured, devices
        self._mesh = functools.cache(self._real_mesh)
        pairs = zip(program.arguments, untouched.arguments)
        self.arguments = self._changed((new.sharding, old.sharding) for new, old in pairs)
        self.results = self._changed(zip(program.results, untouched.results))
        new, old, places = program.graph, untouched.graph, self.of_all_arguments()
        self.arguments |= {i: places[i] for i in captured.arrivals}
        self.arguments |= {i: _pinned(places[i]) for i in _now_on_host(new.inputs, old.inputs)}
        for i in _now_on_host(new.outputs, old.outputs):
            self.results[i] = _pinned(self._real(program.results[i]) or self._whole)

    def of_all_arguments(self) -> list[Any]:
        """With those that stay where they are. One that is nowhere yet goes whole to every device."""
        return [
            self.arguments.get(i, given or self._whole) for i, given in enumerate(self._captured.shardings)
        ]

    @functools.cached_property
    def _whole(self) -> Any:
        own = self._own_meshes
        return (
            NamedSharding(own[0], PartitionSpec()) if own else compat.single_device_sharding(self.devices[0])
        )

    def _changed(self, pairs: Any) -> dict[int, Any]:
        return {i: self._real(new) for i, (new, old) in enumerate(pairs) if new is not None and new != old}

    def _real(self, sharding: Any) -> Any:
        if not isinstance(sharding, NamedSharding):
            return sharding
        kind = "pinned_host" if is_on_host(sharding) else None
        return NamedSharding(self._mesh(sharding.mesh), sharding.spec, memory_kind=kind)

    @functools.cached_property
    def _own_meshes(self) -> list[Mesh]:
        captured = self._captured
        found = concrete_meshes(captured.graph, [*captured.shardings, *captured.out_formats])
        return [*found, captured.mesh] if captured.mesh else found

    def _real_mesh(self, mesh: Mesh | AbstractMesh) -> Mesh:
        for own in self._own_meshes:
            if own.shape_tuple == mesh.shape_tuple:
                return own
        devices = np.array(self.devices[: mesh.size]).reshape(mesh.axis_sizes)
        return Mesh(devices, mesh.axis_names, axis_types=mesh.axis_types)


def _now_on_host(new: Sequence[Var], old: Sequence[Var]) -> list[int]:
    """A technique moves a value to the host by its type."""
    return [i for i, (a, b) in enumerate(zip(new, old)) if a.on_host and not b.on_host]


def _pinned(where: Any) -> Any:
    return getattr(where, "sharding", where).with_memory_kind("pinned_host")


def retyped(x: Any, like: NamedSharding) -> Any:
    """`x`, with explicit or automatic axes as on the mesh of `like`. If explicit, it is sharded so too."""
    mesh, now = like.mesh.abstract_mesh, jax.typeof(x).sharding.mesh
    if now.explicit_axes == mesh.explicit_axes:
        return x
    spec = PartitionSpec(*(_explicit_part(entry, mesh) for entry in like.spec))
    with compat.abstract_mesh(mesh):
        return jax.sharding.reshard(x, NamedSharding(mesh, spec))


def _explicit_part(entry: Any, mesh: AbstractMesh) -> Any:
    return tuple(name for name in jax.tree.leaves(entry) if name in mesh.explicit_axes) or None
