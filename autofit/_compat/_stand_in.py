"""Sizing a call that only a card can compile.

For an absent GPU it is lowered to a *stand-in*: a custom call with the same operands and results, and one
more result for its workspace. XLA then assigns buffers as it would around the real one. Only a compile-only
client is given stand-ins, and nothing that such a client compiles can be run.
"""

import ctypes
import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from autofit._compat._private import Private

STAND_IN = "autofit_stand_in"

# The bytes of scratch memory that a call takes, from its operands' types and its parameters.
Workspace = Callable[[Sequence[Any], Mapping[str, Any]], int]

_mlir = Private("interpreters.mlir", "size a call of cuDNN with no card")
_clients: set[Any] = set()


@ctypes.CFUNCTYPE(None)
def _never_run() -> None:
    """Reached only if a user serializes such an executable and loads it on a card. C cannot be raised to."""
    print("autofit: this executable was compiled with no card, only to be measured.", file=sys.stderr)
    os.abort()


def use_stand_ins(client: Any) -> None:
    """From now on, what is lowered for this compile-only GPU client gets stand-ins."""
    if not _clients:
        jax.ffi.register_ffi_target(STAND_IN, jax.ffi.pycapsule(_never_run), platform="CUDA", api_version=0)
    _clients.add(client)


def stand_in_for(primitive: Any, workspace: Workspace) -> None:
    """Gives a primitive with a CUDA lowering and several results a stand-in. A real card is not affected."""
    real = _mlir._platform_specific_lowerings["cuda"][primitive].rule
    mlir.register_lowering(primitive, functools.partial(_lower, real, workspace), platform="cuda")


def _lower(real: Callable[..., Any], workspace: Workspace, ctx: Any, *operands: Any, **params: Any) -> Any:
    if ctx.module_context.backend not in _clients:
        return real(ctx, *operands, **params)
    scratch = jax.core.ShapedArray((workspace(ctx.avals_in, params),), np.uint8)
    # The parameters keep XLA from merging two calls that differ only in them.
    call = jax.ffi.ffi_lowering(STAND_IN, api_version=2, backend_config=repr(params))  # type: ignore[arg-type]
    return list(call(ctx.replace(avals_out=[*ctx.avals_out, scratch]), *operands))[:-1]
