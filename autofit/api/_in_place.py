"""Making state where a plan keeps it, a part at a time.

`jax.jit(init, out_shardings=host)` makes each result whole on the device, and many at once, before it copies
them. Here the initialiser is traced once, and each part is a program that returns a few of its results, so
that the rest is dead code. Those for the host are moved there before the next part runs. One that is
too large even alone is made a run of rows at a time, which fits if XLA fuses the slice into what makes it.
"""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun

from autofit import _compat as compat
from autofit import targets
from autofit._base.errors import DoesNotFitError, InputError
from autofit._base.user_code import blaming_user
from autofit.api._fit import Tuner
from autofit.graph import from_jaxpr, is_on_host
from autofit.planner import Settings
from autofit.runtime import Wrapper

# A run of rows takes this share of the budget. The rest is for its random bits and other temporaries.
_SHARE_FOR_ROWS = 0.25


class Leaf(NamedTuple):
    """An array of the state: its position among the result's leaves, and its bytes on each device."""

    position: int
    path: str
    sharding: Any
    shape: tuple[int, ...]
    bytes: int


class Part(NamedTuple):
    """`make(arguments, start)` gives each of `leaves` by its path, on the device: whole, or `rows` of it."""

    leaves: Sequence[Leaf]
    make: Wrapper
    rows: int | None


class State:
    """What `initialiser(arguments)` would return, yet to be made."""

    def __init__(self, initialiser: Callable[[Any], Any], arguments: Any, shardings: Any) -> None:
        self._name, self._arguments = initialiser.__name__, arguments
        self._tree: Any
        self._leaves: list[Leaf] = []
        self._others: dict[int, Any] = {}  # The leaves that are not arrays.
        with blaming_user(self._name):
            self._jaxpr = jax.make_jaxpr(lambda given: self._arrays(initialiser(given), shardings))(arguments)

    def _arrays(self, result: Any, shardings: Any) -> dict[int, Any]:
        """Takes the result apart. Splitting an NNX object keeps its shared parts shared."""
        places, self._graphdef = _for_each_leaf(shardings, result), None
        if compat.holds_nnx(result):
            place_of = dict(zip(map(id, jax.tree.leaves(result)), places))
            self._graphdef, result = sys.modules["flax.nnx"].split(result, graph=True)
            places = [place_of.get(id(x)) for x in jax.tree.leaves(result)]
        leaves, self._tree = jax.tree.flatten_with_path(result)
        for i, ((path, x), place) in enumerate(zip(leaves, places)):
            if isinstance(x, jax.Array | np.ndarray):
                size = compat.array_bytes(place.shard_shape(x.shape) if place else x.shape, x.dtype)
                self._leaves.append(Leaf(i, jax.tree_util.keystr(path), place, x.shape, size))
            else:
                self._others[i] = x
        return {leaf.position: leaves[leaf.position][1] for leaf in self._leaves}

    def parts(self, settings: Settings) -> list[Part]:
        """Programs that make every leaf, each confirmed to fit beside what those before it leave."""
        devices = [d for leaf in self._leaves if leaf.sharding for d in leaf.sharding.addressable_devices]
        budget = settings.allowance(targets.resolve(settings.target, devices[:1])).bytes
        # Two parts may need one value, so each would repeat the callback that it comes from.
        is_divisible = all(node.repeatable for node in from_jaxpr(self._jaxpr).nodes)

        def divided(leaves: Sequence[Leaf], held: int) -> list[Part]:
            if not leaves:
                return []
            is_last = len(leaves) == 1 or not is_divisible or held + _staying(leaves) >= budget
            if is_last or held + sum(leaf.bytes for leaf in leaves) <= budget:
                rows = _rows_within(leaves[0], budget) if len(leaves) == 1 and is_divisible else None
                try:
                    return [self._part(leaves, dataclasses.replace(settings, reserve=held), rows)]
                except DoesNotFitError:
                    if is_last:
                        raise
            first, second = leaves[: len(leaves) // 2], leaves[len(leaves) // 2 :]
            return divided(first, held) + divided(second, held + _staying(first))

        if not is_divisible:
            return divided(self._leaves, 0)
        staying = divided([leaf for leaf in self._leaves if not is_on_host(leaf.sharding)], 0)
        # Those for the host run first, while the device is empty.
        return divided([leaf for leaf in self._leaves if is_on_host(leaf.sharding)], 0) + staying

    def _part(self, leaves: Sequence[Leaf], settings: Settings, rows: int | None) -> Part:
        def make(arguments: Any, start: jax.Array) -> dict[str, Any]:
            results = jaxpr_as_fun(self._jaxpr)(*jax.tree.leaves(arguments))
            wanted = {leaf.path: x for leaf, x in zip(self._leaves, results) if leaf in leaves}
            return (
                jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, rows), wanted) if rows else wanted
            )

        make.__name__ = self._name
        places = {leaf.path: _on_device(leaf.sharding) for leaf in leaves}
        tuner = Tuner(settings, only_budget=True)
        wrapper = Wrapper(jax.jit(make, out_shardings=places), tuner, is_initialiser=True)
        wrapper.tune(self._arguments, 0)
        return Part(leaves, wrapper, rows)

    def _joined(self, part: Part) -> dict[str, np.ndarray]:
        """The one leaf of a part that makes some of its rows at a time. The last run may overlap."""
        (leaf,), make, rows = part
        assert rows
        whole = np.empty(leaf.shape, make.eval_shape(self._arguments, 0)[leaf.path].dtype)
        for start in (*range(0, len(whole) - rows, rows), len(whole) - rows):
            whole[start : start + rows] = make(self._arguments, start)[leaf.path]
        return {leaf.path: whole}

    def made(self, settings: Settings) -> Any:
        values = dict(self._others)
        for part in self.parts(settings):
            fresh = self._joined(part) if part.rows else part.make(self._arguments, 0)
            for leaf in part.leaves:
                # Waiting frees the device's copy before the next part needs its room.
                placed = jax.device_put(fresh.pop(leaf.path), leaf.sharding)
                values[leaf.position] = jax.block_until_ready(placed)
        result = self._tree.unflatten(values[i] for i in sorted(values))
        return result if self._graphdef is None else sys.modules["flax.nnx"].merge(self._graphdef, result)


def _staying(leaves: Sequence[Leaf]) -> int:
    return sum(leaf.bytes for leaf in leaves if not is_on_host(leaf.sharding))


def _rows_within(leaf: Leaf, budget: int) -> int | None:
    """How many rows to make at a time of a leaf for this process's host, if it is too large to make whole."""
    if leaf.bytes <= budget or not is_on_host(leaf.sharding) or not leaf.sharding.is_fully_addressable:
        return None
    has_whole_rows = leaf.sharding.shard_shape(leaf.shape)[0] == leaf.shape[0]
    return max(int(leaf.shape[0] * _SHARE_FOR_ROWS * budget / leaf.bytes), 1) if has_whole_rows else None


def _on_device(sharding: Any) -> Any:
    return sharding.with_memory_kind("device") if is_on_host(sharding) else sharding


def _for_each_leaf(shardings: Any, result: Any) -> list[Any]:
    prefix: Any
    given, prefix = jax.tree.flatten(shardings, is_leaf=lambda x: x is None)
    try:
        if strays := [x for x in given if not isinstance(x, jax.sharding.Sharding | None)]:
            raise ValueError(f"{strays[0]!r} is not a sharding")
        subtrees = prefix.flatten_up_to(result)
    except ValueError as error:
        raise InputError(
            f"out_shardings does not match the initialiser's result: {error}. Give one sharding, or a pytree "
            "of them like the result, such as the state's part of Report.in_shardings."
        ) from None
    return [sharding for sharding, subtree in zip(given, subtrees) for _ in jax.tree.leaves(subtree)]
