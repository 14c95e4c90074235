"""Arguments that a plan can be run on and leave no trace, and whether the device has room for them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Format

from autofit import _compat as compat
from autofit import targets
from autofit._base.units import Budget, format_bytes
from autofit.graph import is_on_host
from autofit.planner import Probe
from autofit.runtime._choice import Choice
from autofit.runtime._debugging import fresh_copy
from autofit.runtime._moves import Mover, is_at


class Scratch:
    """Stand-ins for `arrays`, for the executable of `choice`.

    A donated array is copied, one that is only a type is all zeros, and any other is used as it is.
    """

    def __init__(self, choice: Choice, arrays: Sequence[Any]) -> None:
        self._choice, captured = choice, choice.captured
        self._given = [*arrays, *captured.specs[len(arrays) :]]  # The rest are constants that were hoisted.
        infos = jax.tree.leaves(choice.compile().args_info)
        self._donated = {i for i, info in enumerate(infos) if info.donated}
        self._read_at = compat.input_shardings(choice.compile())
        wanted = choice.targeted.placements(choice.plan).of_all_arguments()
        self._places = [read or place for read, place in zip(self._read_at, wanted)]

    def made(self) -> list[Any]:
        """A new set, which one run may use up. This waits for no other process."""
        return jax.block_until_ready([self._stand_in(i, x) for i, x in enumerate(self._given)])

    def in_place(self, made: Sequence[Any]) -> Sequence[Any]:
        """A mover of its own, since the step's would warn of seeing the same arrays twice."""
        mover = Mover(self._choice.captured, self._choice.mover.places, self._donated)
        return jax.block_until_ready(mover(made))

    def _stand_in(self, i: int, x: Any) -> Any:
        place, asked = self._places[i], self._choice.captured.in_formats[i]
        if isinstance(x, jax.ShapeDtypeStruct):
            x = jnp.zeros(x.shape, x.dtype, device=place)
            return jax.device_put(x, Format(asked.layout, place)) if isinstance(asked, Format) else x
        if isinstance(x, np.ndarray) and place.is_fully_addressable:  # Its transfer is no part of the step.
            return jax.device_put(x, place, may_alias=False)
        return fresh_copy(x) if i in self._donated else x

    def shortage(self, probe: Probe, reserve: int) -> str:
        """Why a run, beside all that is alive now, might run out of memory. It is empty if there is room."""
        step, needed = self._choice.targeted, probe.peak_bytes
        for i, (x, place) in enumerate(zip(self._given, self._places)):
            if not hasattr(x, "shape"):
                continue
            is_counted, is_there = not step.captured.absent[i], compat.is_concrete(x) and is_at(x, place)
            if is_there and i not in self._donated:  # The peak counts it, and it is there already.
                needed -= _device_bytes(x, place) if is_counted else 0
            else:
                needed += 0 if is_counted else _device_bytes(x, place)
                needed += _device_bytes(x, x.sharding) if compat.is_concrete(x) and not is_there else 0
        free = _free_bytes(step.target, {d for place in self._places for d in place.addressable_devices})
        if needed > free - reserve:
            return (
                f"a run on scratch copies needs {format_bytes(needed)} more on the device, and "
                f"{format_bytes(max(free - reserve, 0))} is free"
            )
        if 2 * probe.host_bytes > step.costing.host_limit_for(probe.plan):
            return f"the host budget has no room for a second {format_bytes(probe.host_bytes)}"
        return ""


def _device_bytes(x: Any, sharding: Any) -> int:
    return 0 if is_on_host(sharding) else compat.array_bytes(sharding.shard_shape(x.shape), x.dtype)


def _free_bytes(target: targets.Target, devices: set[Any]) -> int:
    """What an "auto" budget leaves on the fullest of `devices`, by its allocator or else by live arrays."""
    used = Counter({device: (device.memory_stats() or {}).get("bytes_in_use", 0) for device in devices})
    if not used.total():
        for array in jax.live_arrays(target.platform):
            used.update(dict.fromkeys(devices & array.devices(), _device_bytes(array, array.sharding)))
    return targets.usable(target, Budget()).bytes - max(used.values(), default=0)
