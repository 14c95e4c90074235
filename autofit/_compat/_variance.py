"""Running a graph where `shard_map` tracks which values vary across devices.

A graph has no `pvary`, and rewrites do not keep that account. So a graph runs with the check off, on values
whose types claim not to vary, and its results get back the types that the user's own trace gave them.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from autofit._compat._private import Private

_config = Private("config", "rewrite a step")
_INVARIANT = jax.sharding.ManualAxisType()

_retype_p = Primitive("retype")
_retype_p.def_abstract_eval(lambda x, *, variance: x.update(manual_axis_type=variance))
mlir.register_lowering(_retype_p, lambda ctx, x, *, variance: [x])
batching.defvectorized(_retype_p)


def _variance(aval: Any) -> Any:
    return aval.manual_axis_type if isinstance(aval, jax.core.ShapedArray) else _INVARIANT


def _retyped(x: Any, variance: Any) -> Any:
    return x if _variance(jax.typeof(x)) == variance else _retype_p.bind(x, variance=variance)


def unchecked_type(aval: Any) -> Any:
    return aval.update(manual_axis_type=_INVARIANT) if _variance(aval).varying else aval


def not_checking_variance() -> AbstractContextManager[Any]:
    return _config._check_vma(False)


def unchecked(x: Any) -> Any:
    """`x` with no account of its variance, unless one is being kept."""
    if _config._check_vma.value or not isinstance(x, jax.core.Tracer) or not _variance(x.aval).varying:
        return x
    return _retyped(x, _INVARIANT)


def call_unchecked(fn: Callable[..., list[Any]], args: Sequence[Any], out_avals: Sequence[Any]) -> list[Any]:
    """`fn(*args)`, traced with the check off."""
    if not _config._check_vma.value:
        return fn(*args)
    with not_checking_variance():
        outputs = fn(*map(unchecked, args))
        return [_retyped(x, _variance(aval)) for x, aval in zip(outputs, out_avals, strict=True)]
