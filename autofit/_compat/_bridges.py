"""Wrappers that do work of their own around a `jax.jit`: `nnx.jit` and `pmap`.

A bridge does that work as the wrapper would, and calls a handler where the wrapper would call its `jit`.
`pure` is the function that the handler's arguments are for. Unless the handler `runs` the step, its result is
returned as it is, and the arguments may be abstract.
"""

import copy
import dataclasses
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax

from autofit._compat._context import is_eager
from autofit._compat._private import Private
from autofit._compat._wrappers import is_nnx_jit, nestable, pmap_preparation, static_arguments

_pmap = Private("pmap", "run a `pmap` across processes")


class NnxBridge:
    """Flax turns objects into pytrees, and writes changes back to them, in the mode that `step` has."""

    def __init__(self, step: Any, donated_positions: Collection[int], donated_names: Collection[str]) -> None:
        from flax import nnx

        jitted = is_nnx_jit(step)
        # A bare step may change its objects in any way, which only this mode carries back.
        original: Any = (
            step if jitted else nnx.jit(lambda *a, **k: step(*a, **k), graph=True, graph_updates=True)
        )
        self._wrapper = copy.copy(original)
        fun = original.jitted_fn._fun
        if hasattr(fun, "ctxtag"):
            fun = dataclasses.replace(fun, ctxtag=self._wrapper)
        else:  # This mode returns an unchanged variable only if it knows that it was donated.
            fun = dataclasses.replace(
                fun,
                donate_argnums=fun.donate_argnums.union(donated_positions),
                donate_argnames=fun.donate_argnames.union(donated_names),
            )
        self.pure = nestable(original.jitted_fn, fun) if jitted else fun
        self._current = current = threading.local()

        def stand_in(*args: Any, **kwargs: Any) -> Any:
            return current.handler(*args, **kwargs)

        self._wrapper.jitted_fn = stand_in
        self._wrapper.jitted_fn.lower = stand_in

    def __call__(self, handler: Callable, runs: bool, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self._current.handler = handler
        return self._wrapper(*args, **kwargs) if runs else self._wrapper.lower(*args, **kwargs).lowered


class PmapBridge:
    """`pmap` gives its `jit` shardings, and the devices of other processes, only outside any trace."""

    def __init__(self, step: Any) -> None:
        self._step, self._prepare = step, pmap_preparation(step)
        self._static = static_arguments(step)[0]
        self._current = threading.local()

    def pure(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._current.jitted is None:
            return self._step(*args, **kwargs)
        return self._current.jitted(*jax.tree.leaves((self._traced(args), kwargs)))

    def __call__(self, handler: Callable, runs: bool, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self._current.jitted = None
        if not is_eager():
            return handler(*args, **kwargs)
        if runs or jax.process_count() == 1:
            cached, self._current.jitted, leaves, tree, _, processes, _ = self._prepare(*args, **kwargs)
        else:
            avals, named = jax.tree.map(jax.typeof, (self._traced(args), kwargs))
            cached, self._current.jitted, leaves, tree, _, processes, _ = self._prepare(
                *self._with_static(avals, args), **named
            )
            leaves = list(map(_global_type, leaves, cached.in_global_shardings))
        if processes == 1:
            return handler(*args, **kwargs)
        traced, kwargs = tree.unflatten(leaves)
        result = handler(*self._with_static(traced, args), **kwargs)
        return _pmap.global_array_to_host_local_array(result, cached, True) if runs else result

    def _traced(self, args: Sequence[Any]) -> list[Any]:
        return [x for i, x in enumerate(args) if i not in self._static]

    def _with_static(self, traced: Sequence[Any], args: Sequence[Any]) -> list[Any]:
        given = iter(traced)
        return [x if i in self._static else next(given) for i, x in enumerate(args)]


def _global_type(local: Any, sharding: Any) -> jax.ShapeDtypeStruct:
    shape = _pmap._local_to_global_aval(local.shape, local.dtype, sharding).shape
    return jax.ShapeDtypeStruct(shape, local.dtype, sharding=sharding)
