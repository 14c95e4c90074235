"""The state that JAX traces under."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend import backend

from autofit._compat._private import Private

_config = Private("config", "read the settings that a step is traced under")
_core = Private("core", "tell a call from a trace")
_mesh = Private("mesh", "read the mesh of `jax.set_mesh`")
_pjit = Private("pjit", "notice `clear_cache()`")

eagerly = jax.core.eval_context

# What `jax.jit` tells calls apart by, beyond what a trace depends on. The last two are new in 0.11 or 0.12.
_COMPILE_SETTINGS = [
    setting
    for name in (
        "optimization_level",
        "memory_fitting_level",
        "jax_pallas_auto_assign_collective_ids",
        "jax_pallas_auto_assign_collective_ids_limit",
    )
    if (setting := _config.get(name)) is not None
]


def is_eager() -> bool:
    return _core.trace_state_clean()


def has_named_axes() -> bool:
    return _core.nonempty_axis_env()


def jit_context() -> Any:
    """The settings under which `jax.jit` keeps one executable."""
    return _config.trace_context(), context_mesh(), [setting.value for setting in _COMPILE_SETTINGS]


@functools.cache
def executables_epoch() -> object:
    """The same object until `jax.clear_caches()` is called."""
    return object()


backend.register_backend_cache(executables_epoch, "autofit's executables")


def traces_epoch() -> object:
    """The same object until `jax.clear_caches()` or the `clear_cache()` of any `jit` is called."""
    # Both empty this cache, which makes a blank entry for any key.
    return _pjit._infer_params_cached(traces_epoch, None, None, (), None)


def wants_auto_pgle() -> bool:
    """Whether `jax.jit` would profile a GPU program's first runs, and recompile it by what it saw."""
    return bool(jax.config.jax_enable_pgle and jax.config.jax_pgle_profiling_runs > 0)


def is_jit_disabled() -> bool:
    return bool(jax.config.jax_disable_jit)


@contextlib.contextmanager
def abstract_mesh(value: Any) -> Iterator[None]:
    """`use_abstract_mesh`, without its check that the size stays the same."""
    setting = _abstract_mesh_setting()
    previous = setting.swap_local(value)
    try:
        yield
    finally:
        setting.set_local(previous)


@functools.cache
def _abstract_mesh_setting() -> Any:
    return (
        _config.get("abstract_mesh_context_manager") or _mesh.abstract_mesh_context_manager
    )  # Moved after 0.10.


def context_mesh() -> Any:
    """The concrete mesh of `jax.set_mesh`, or None."""
    concrete = _mesh.get_concrete_mesh()
    return None if concrete.empty else concrete


def computes_on_host(op: str, context: Any) -> bool:
    """Whether an equation is under `compute_on`, a primitive in some releases and a context in others."""
    return op == "compute_on" or getattr(context, "compute_type", None) == "device_host"
