"""Recognising `jit`, `pmap` and their Flax and Equinox forms, and reading their options."""

import copy
import inspect
import sys
from typing import Any, cast

import jax

from autofit._compat._private import Private

_pjit = Private("pjit", "trace an `nnx.jit`, or a `jit` that has compiler options")


def is_jit(fn: Any) -> bool:
    return type(fn).__name__ == "PjitFunction"


def _module(fn: Any) -> str:
    return str(type(fn).__module__)  # Cython's functions have no string there.


def _nnx_jit(fn: Any) -> Any:
    inner = getattr(fn, "jitted_fn", None) if _module(fn).startswith("flax.nnx") else None
    return inner if is_jit(inner) else None


def is_nnx_jit(fn: Any) -> bool:
    return _nnx_jit(fn) is not None


def is_filter_jit(fn: Any) -> bool:
    return _module(fn).startswith("equinox") and type(fn).__name__ in ("_JitWrapper", "_PmapWrapper")


def is_pmap(fn: Any) -> bool:
    return inspect.isfunction(fn) and fn.__code__.co_qualname == "pmap.<locals>.wrapped"


def is_wrapper(fn: Any) -> bool:
    return is_jit(fn) or is_pmap(fn) or is_nnx_jit(fn) or is_filter_jit(fn)


def is_nnx_node(value: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, nnx.Pytree | nnx.Variable)


def holds_nnx(tree: Any) -> bool:
    return "flax.nnx" in sys.modules and any(map(is_nnx_node, jax.tree.leaves(tree, is_leaf=is_nnx_node)))


def is_nnx_jit_partial(fn: Any) -> bool:
    """`nnx.jit_partial` passes its bound arguments as one more, which its signature does not show."""
    return is_nnx_jit(fn) and "Partial" in type(fn).__name__


def nnx_cached_partial(fn: Any) -> tuple[Any, tuple[Any, ...]] | None:
    """The function and arguments inside an `nnx.cached_partial`, if `fn` is one."""
    if not inspect.isfunction(fn) or fn.__code__.co_name != "cache_args_wrapper":
        return None
    held = inspect.getclosurevars(fn).nonlocals
    return held["f"], held["cached_args"]


def donates_quietly(fn: Any) -> bool:
    """Equinox's `donate="all"` hides JAX's warning about donations that it cannot use."""
    return is_filter_jit(fn) and bool(
        getattr(fn, "filter_warning", False) or getattr(fn, "_filter_warning", False)
    )


def pmap_preparation(fn: Any) -> Any:
    """The part of a `pmap` that goes from arguments to a `jit` and its flat, global arguments."""
    return inspect.getclosurevars(fn).nonlocals["infer_params"]


def static_arguments(fn: Any) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """The positions and names that a `jit`, `nnx.jit` or `pmap` treats as static."""
    if is_pmap(fn):
        return inspect.getclosurevars(pmap_preparation(fn)).nonlocals["static_broadcasted_tuple"], ()
    jitted = fn if is_jit(fn) else _nnx_jit(fn)
    return (jitted._jit_info.static_argnums, jitted._jit_info.static_argnames) if jitted else ((), ())


def compiler_options(fn: Any) -> dict[str, Any]:
    jitted = getattr(fn, "_cached", None) if is_filter_jit(fn) else fn
    return dict(jitted._jit_info.compiler_options_kvs) if jitted and is_jit(jitted) else {}


def clear_traces(fn: Any) -> None:
    """Empties the cache of the `jit` that `fn` is, or is built on. Any other function has none."""
    jitted = getattr(fn, "_cached", None) if is_filter_jit(fn) else _nnx_jit(fn) or fn
    if jitted and is_jit(jitted):
        jitted.clear_cache()


def nestable(fn: Any, fun: Any = None) -> Any:
    """`fn`, such that its `jit` traces to one equation inside another trace. `fun` replaces what it wraps."""
    if is_filter_jit(fn) and compiler_options(fn):
        inner, fn = nestable(fn._cached), copy.copy(fn)
        object.__setattr__(fn, "_cached", inner)
    if not is_jit(fn):
        return fn
    info, default = fn._jit_info, cast(Any, jax.jit(id))._jit_info
    plain = info._replace(compiler_options_kvs=(), inline=default.inline)
    same = fun is None and not info.compiler_options_kvs and info.inline == plain.inline
    return fn if same else _pjit._cpp_pjit(fn._fun if fun is None else fun, plain)
