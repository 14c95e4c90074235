"""A bare step's Python code, run for a trace as a call would run it, and refused if it leaves a mark."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax

from autofit import _compat as compat
from autofit._base.errors import InputError
from autofit.capture._contents import WHOLE, holds_tracers
from autofit.capture._order import KeyOrder
from autofit.capture._snapshot import Change, Snapshot

DRAW_OUTSIDE = "Draw the batch or the random key outside the step, and pass it in as arrays."


class Current(threading.local):
    given: Any = None  # The arguments of the call in progress, before they went through a pytree.
    lazy: list[list[Change]] | None = None  # What each trace so far filled in, where there are to be two.


class BareFunction:
    """Takes the step's rebuilt arguments. Returns its result, and the order of the dicts in that."""

    def __init__(self, fn: Any, name: str, argument_name: Callable[[int], str]) -> None:
        self._fn, self._name, self._argument_name = fn, name, argument_name
        self.current = Current()

    def __call__(self, /, *args: Any, **kwargs: Any) -> tuple[Any, KeyOrder]:
        KeyOrder.lost(self.current.given, (args, kwargs)).restore((args, kwargs))
        jax.effects_barrier()  # What an earlier call's callbacks change is not this trace's doing.
        snapshot, copies = self._snapshot(args, kwargs)
        try:
            result = self._fn(*args, **kwargs)
        except BaseException:
            _undo(list(snapshot.changes()))
            raise
        changes = [change for change in snapshot.changes() if not _is_cached_on(change, copies)]
        for change in changes:
            if not change.is_lazy or id(change.holder) in copies or self.current.lazy:
                _undo(changes)
                raise InputError(self._refusal(change))
        if self.current.lazy is not None:
            self.current.lazy.append(changes)
        for leaf in jax.tree.leaves(result, is_leaf=compat.is_nnx_node):
            if not (isinstance(leaf, jax.core.Tracer) or compat.is_nnx_node(leaf)) and holds_tracers(leaf):
                raise InputError(
                    f"{self._name} returns arrays inside a {type(leaf).__name__}, where JAX cannot find "
                    "them. Return a dict or a NamedTuple, or register the class as a pytree."
                )
        return result, KeyOrder.of(result)

    @contextlib.contextmanager
    def traced_twice(self) -> Iterator[None]:
        """The first trace inside may fill caches, and the second must then change nothing."""
        self.current.lazy = lazy = list[list[Change]]()
        try:
            yield
        except BaseException:
            _undo([change for changes in lazy for change in changes])
            raise
        finally:
            self.current.lazy = None

    def _snapshot(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Snapshot, set[int]]:
        """With it come the ids of the containers that are copies, where even a lazy change would be lost."""
        nodes = nodes_of((args, kwargs))
        leaves = jax.tree.leaves((args, kwargs), is_leaf=compat.is_nnx_node)
        copies = set(map(id, nodes)) - set(map(id, leaves))
        roots = [(self._argument_name(i), x) for i, x in enumerate(args)] + list(kwargs.items())
        roots += [("self", getattr(self._fn, "__self__", None)), (self._name, self._fn)]
        # Flax carries back what changes in its copies of NNX objects, but not in what those only refer to.
        roots += [(type(x).__name__, x) for x in filter(compat.is_nnx_node, nodes_of(self.current.given))]
        package = str(getattr(getattr(self._fn, "func", self._fn), "__module__", "")).split(".")[0]
        return Snapshot(roots, package, skipped=filter(compat.is_nnx_node, nodes)), copies

    def _refusal(self, change: Change) -> str:
        if change.key is WHOLE and not hasattr(change.holder, "__len__"):
            return (
                f"{self._name} draws from {change.name}, so it computes on other values each time its Python "
                f"code runs. The step is compiled, so every call would see only the first. {DRAW_OUTSIDE}"
            )
        return (
            f"{self._name} changes {change.name} in place. The step is compiled, so its Python code does not "
            "run on every call, and the change would be lost. It has been undone. Return the new value, and "
            "store it outside the step. To change a dict or a list for the step's own use, copy it first."
        )


def nodes_of(tree: Any) -> list[Any]:
    """Every container and leaf of a pytree. An NNX object, which may hold itself, is a leaf."""
    nodes: list[Any] = []

    def is_leaf(x: Any) -> bool:
        nodes.append(x)
        return compat.is_nnx_node(x)

    jax.tree.leaves(tree, is_leaf=is_leaf)
    return nodes


def _is_cached_on(change: Change, copies: set[int]) -> bool:
    """A `cached_property` of a copy goes when the copy does, and the caller's object can make its own."""
    member = getattr(type(change.holder), str(change.key), None)
    return id(change.holder) in copies and isinstance(member, functools.cached_property)


def _undo(changes: list[Change]) -> None:
    for change in reversed(changes):
        change.undo()
