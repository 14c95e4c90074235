"""Moving arguments to where a plan keeps them, and knowing them again when they come back from there."""

import weakref
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from autofit import _compat as compat
from autofit._base.errors import InputError
from autofit._base.log import say
from autofit._base.units import MiB, format_bytes
from autofit.capture import Call, Captured, Step, abstract, has_devices, takes_as_placed
from autofit.graph import is_on_host
from autofit.planner import Peers
from autofit.rewrite import Plan
from autofit.rewrite.offload import ARGUMENTS

# Moving less than this on every call takes about a millisecond, which is not worth a warning.
_WORTH_A_WARNING = 16 * MiB


class Mover:
    """Brings a call's arrays to `places`, which are shardings by position. Those already there are left."""

    def __init__(self, captured: Captured, places: Mapping[int, Any], donated: Collection[int]) -> None:
        self._name, self._names, self._donated = captured.name, captured.names, donated
        self.places = {i: place for i, place in places.items() if not captured.absent[i]}
        self._peers = Peers(list({device for place in places.values() for device in place.device_set}))
        self._last_moved: Callable[[], Any] = lambda: None
        self._has_warned = False

    def __call__(self, arrays: Sequence[Any]) -> Sequence[Any]:
        if not (astray := self.astray(arrays)):
            return arrays
        moved = list(arrays)
        self._warn_if_repeated(arrays, astray)
        local = {i: _on_host(arrays[i]) for i in astray if self._peers.several and _is_local(arrays[i])}
        self._check_that_all_agree(local)
        for i in astray:
            x, place = arrays[i], self.places[i]
            moved[i] = _from_every_process(x, local[i], place) if i in local else _moved(x, place)
        for i in astray:  # The step gets the copy to reuse, so nothing else would free the original.
            if i in self._donated and compat.is_concrete(arrays[i]) and not _may_share(arrays[i], moved[i]):
                arrays[i].delete()
        return moved

    def astray(self, arrays: Sequence[Any]) -> list[int]:
        """The positions of the arrays that are not in place. The executable itself places a Python number."""
        return [
            i
            for i, place in self.places.items()
            if i < len(arrays) and isinstance(x := arrays[i], jax.Array | np.ndarray) and not is_at(x, place)
        ]

    def _warn_if_repeated(self, arrays: Sequence[Any], astray: Sequence[int]) -> None:
        """An argument that the step does not return, such as a frozen weight, never comes back in place."""
        sizes = {i: compat.array_bytes(arrays[i].shape, arrays[i].dtype) for i in astray}
        i, size = max(sizes, key=sizes.__getitem__), sum(sizes.values())
        if self._last_moved() is arrays[i] and size >= _WORTH_A_WARNING and not self._has_warned:
            self._has_warned = True
            say(
                f"{self._name} is given the same {self._names[i]} again, and each call moves it: "
                f"{format_bytes(size)} in all. Move it once, with jax.device_put and Report.in_shardings."
            )
        self._last_moved = weakref.ref(arrays[i])

    def _check_that_all_agree(self, local: Mapping[int, np.ndarray]) -> None:
        """Each process takes its own part of such an array, which is right only if all hold the same one."""
        if not local:
            return
        sums = [zlib.crc32(np.ascontiguousarray(x).reshape(-1).view(np.uint8)) for x in local.values()]
        for other in self._peers.gather(sums):
            if other != sums:
                i = next((i for i, a, b in zip(local, sums, other) if a != b), min(local))
                raise InputError(
                    f"{self._name} was given a different {self._names[i]} by each process. A step with no "
                    "mesh code is one step on the whole batch, so every process must pass the same values. "
                    "To load only a process's own rows, join them with "
                    "jax.make_array_from_process_local_data and the sharding in Report.in_shardings."
                )


def _moved(x: Any, place: Any) -> jax.Array:
    """`jax.device_put` cuts a pinned array up on a device, and on CPUs fails on its shards' layout."""
    is_cpu = next(iter(place.device_set)).platform == "cpu"
    is_pinned = compat.is_concrete(x) and is_on_host(getattr(x, "sharding", None)) and _is_local(x)
    if is_pinned and (is_cpu or not is_at(x, place.with_memory_kind("pinned_host"))):
        return _from_every_process(x, _on_host(x), place)
    return jax.device_put(x, place)


def is_at(x: Any, place: Any) -> bool:
    sharding = getattr(x, "sharding", None)
    return sharding is place or (sharding is not None and sharding.is_equivalent_to(place, len(x.shape)))


def _may_share(a: jax.Array, b: jax.Array) -> bool:
    """A shard that is already right is not copied, and donating the one then deletes the other."""
    first, second = ((x.sharding.shard_shape(x.shape), x.sharding.memory_kind) for x in (a, b))
    return first == second


def _is_local(x: Any) -> bool:
    return isinstance(x, np.ndarray) or x.is_fully_addressable


def _is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _on_host(x: Any) -> np.ndarray:
    return np.asarray(jax.random.key_data(x) if _is_key(x) else x)


def _from_every_process(x: Any, values: np.ndarray, place: Any) -> jax.Array:
    """`jax.device_put` would do, but it sends the whole array to every process to compare them."""
    joined = jax.make_array_from_callback(values.shape, place, lambda index: values[index])
    if _is_key(x):
        return jax.random.wrap_key_data(joined, impl=jax.random.key_impl(x))
    return compat.typed_as(joined, jax.typeof(x))


class Origins:
    """Where the arguments that plans have moved came from.

    The user's code was written for arrays that are there, and may not even trace for others: a memory space
    or an explicit sharding is part of a type. So the step is always traced and planned as if they still were.
    """

    def __init__(self) -> None:
        self._moves: list[tuple[Plan, bool, dict[str, tuple[Any, Any]]]] = []  # The newest first.

    def __bool__(self) -> bool:
        return bool(self._moves)

    def add(self, plan: Plan, captured: Captured, places: Mapping[int, Any]) -> None:
        had_no_mesh, own = len(captured.devices) == 1, places.keys() - captured.arrivals.keys()
        moves = {captured.names[i]: (places[i], captured.shardings[i]) for i in own}
        if moves and (entry := (plan, had_no_mesh, moves)) not in self._moves:
            self._moves.insert(0, entry)
        for i, place in places.items() if plan.shard else ():
            if place.num_devices > 1:
                origin = None if had_no_mesh else captured.shardings[i]
                _SHARDED.setdefault(captured.specs[i].shape, {})[place] = _Source(origin, plan)

    def as_given(self, call: Call, names: Sequence[str]) -> tuple[Call, Plan]:
        """`call` with types from before any move, and the plan that has placed the most of its arrays."""
        specs, best, most = list(call.arrays), Plan(), 0
        for plan, had_no_mesh, moves in self._moves:
            placed = 0
            for i, (name, x) in enumerate(zip(names, call.arrays)):
                if name not in moves or (now := abstract(x).sharding) is None:
                    continue
                place, origin = moves[name]
                is_there = len(getattr(place, "spec", ())) <= len(x.shape) and is_at(x, place)
                # A result that is not state comes back on the plan's devices too, laid out as XLA chose.
                if is_there or (had_no_mesh and now.num_devices == place.num_devices > 1):
                    specs[i] = abstract(x).update(sharding=origin)
                    placed += is_there
            if placed > most:
                best, most = plan, placed
        return call.with_arrays(specs), best


class _Source(NamedTuple):
    origin: Any
    plan: Plan


# By shape and then by sharding, where the plans of all steps have put arrays, so that one knows another's.
_SHARDED: dict[tuple[int, ...], dict[Any, _Source]] = {}


def as_written(step: Step, call: Call, placed: Plan) -> tuple[Call, Plan, dict[int, Any]]:
    """For a step that cannot take state as another left it, such as weights on the host.

    Returns `call` with the types that the step was written for, `placed` with the settings that leave those
    arrays where they are, and their shardings by position. A step that can take them is told of none.
    """
    specs, arrivals, leaving = list(call.arrays), {}, placed
    for i, spec in enumerate(map(abstract, call.arrays)):
        if spec.is_ref or not has_devices(spec.sharding):
            continue
        known = _SHARDED.get(spec.shape, {}).copy()  # Another step's thread may add to it.
        source = next((known[place] for place in reversed(known) if is_at(spec, place)), None)
        if not (source or is_on_host(spec.sharding)):
            continue
        arrivals[i] = spec.sharding
        specs[i] = spec.update(sharding=source.origin if source else spec.sharding.with_memory_kind("device"))
        if source and not leaving.shard:
            mesh = {name: getattr(source.plan, name) for name in ("shard_devices", "shard_sequence")}
            leaving = leaving.replace(shard="batch", **mesh)
    if not arrivals or takes_as_placed(step, call, arrivals):
        return call, placed, {}
    if any(map(is_on_host, arrivals.values())):
        leaving = leaving.replace(offload=dict(leaving.offload) | {ARGUMENTS: 1})
    return call.with_arrays(specs), leaving, arrivals
