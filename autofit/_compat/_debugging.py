"""The checks that `jax.jit` and `eqx.filter_jit` make around a call, and a compiled function does not."""

import copy
import functools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax

from autofit._compat._private import Private

_api_util = Private("api_util", "find the source of a NaN")

# What an executable raises under `jax.debug_nans` and `jax.debug_infs`. Its `ty` is "nan" or "inf".
# Where it is gone nothing is caught, and JAX's own error reaches the user.
InvalidValueError = _api_util.get("InternalFloatingPointError", ())

Run = Callable[..., Sequence[Any]]


def checks_values() -> bool:
    return bool(jax.config.jax_debug_nans or jax.config.jax_debug_infs)


def checks_key_reuse() -> bool:
    return bool(jax.config.jax_debug_key_reuse)


def consuming_keys(closed: Any, run: Run, *args: Any) -> Sequence[Any]:
    """Calls `run`, which computes what the jaxpr `closed` does, and uses up the keys that `closed` would."""
    from jax.experimental.key_reuse import _core

    def unchecked(*args: Any, jaxpr: Any) -> Sequence[Any]:
        with jax.debug_key_reuse(False):
            return run(*args)

    return _core.call_impl_with_key_reuse_checks(_core.pjit.jit_p, unchecked, *args, jaxpr=closed)


def raising_as_equinox(run: Run, *args: Any) -> Sequence[Any]:
    """Calls `run` where a `filter_jit` calls its `jit`, so that Equinox reports a failed `error_if`."""
    outputs: list[Any] = []

    def stand_in(*_: Any) -> Any:
        outputs.extend(jax.block_until_ready(run(*args)))
        return None, None, types.SimpleNamespace(value=None)

    wrapper = copy.copy(_empty_filter_jit())
    object.__setattr__(wrapper, "_cached", stand_in)
    wrapper()
    return outputs


@functools.cache
def _empty_filter_jit() -> Any:
    return sys.modules["equinox"].filter_jit(lambda: None)
