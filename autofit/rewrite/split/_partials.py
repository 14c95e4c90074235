"""The types of partial values, and how the slices' parts combine.

A slice's part of a float16 sum may overflow or vanish where the whole does not, and parts that cancel
magnify their rounding. So a partial value of a narrow float type is held in float32 from the operation
that makes it until the last slice is in, and is rounded once.

A bfloat16 convolution is the exception: its part is rounded, and then widened. Asked for float32, XLA on
a GPU makes float32 copies of both operands, which are activations. bfloat16 has the range of float32, so
a part neither overflows nor vanishes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autofit.graph import Node, kinds

WIDE = np.dtype(np.float32)
# For each kind of partial value: how two combine, and how a stack of them does.
COMBINE: dict[str, tuple[Any, Any]] = {
    "sum": (lax.add, lax.reduce_sum),
    "prod": (lax.mul, lax.reduce_prod),
    "max": (lax.max, lax.reduce_max),
    "min": (lax.min, lax.reduce_min),
    "and": (lax.bitwise_and, lax.reduce_and),
    "or": (lax.bitwise_or, lax.reduce_or),
    "xor": (lax.bitwise_xor, lax.reduce_xor),
}
# The parameters by which a primitive names the type of its result.
_RESULT_TYPES = ("new_dtype", "out_dtype", "preferred_element_type")


def is_narrow(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize < WIDE.itemsize


def is_widened(kind: str | None, dtype: Any) -> bool:
    """Whether a partial value of this kind and type is held in float32. A maximum needs no rounding."""
    return kind in ("sum", "prod") and is_narrow(dtype)


def widened(x: Any) -> Any:
    return lax.convert_element_type(x, WIDE) if is_narrow(jax.typeof(x).dtype) else x


def with_wide_result(node: Node, args: Sequence[Any]) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """The operands and parameters with which `node` does not round its narrow result."""
    if node.op == "conv_general_dilated" and node.outputs[0].dtype == jnp.bfloat16:
        return args, node.params
    return args if node.op in kinds.PRODUCTS else [widened(x) for x in args], wide_params(node)


def wide_params(node: Node) -> Mapping[str, Any]:
    """With these `node` gives float32. Unless it is a product, its operands must be in float32 too."""
    params = dict(node.params)
    if node.op in kinds.PRODUCTS:
        return {**params, "preferred_element_type": WIDE}
    params.update({name: WIDE for name in _RESULT_TYPES if params.get(name) is not None})
    if node.op == "scatter-add":
        params["update_jaxpr"] = _wide_addition()
    return params


def _wide_addition() -> Any:
    """The `update_jaxpr` of a float32 scatter-add, as JAX builds it."""
    numbers = lax.ScatterDimensionNumbers((), (0,), (0,))
    traced = jax.make_jaxpr(lambda x, i, y: lax.scatter_add(x, i, y, numbers))(
        np.zeros(1, WIDE), np.zeros((1, 1), np.int32), np.zeros(1, WIDE)
    )
    return traced.eqns[-1].params["update_jaxpr"]


def identity(kind: str, dtype: Any) -> Any:
    """The value that leaves any other unchanged when they combine."""
    if kind in ("max", "min") and dtype != np.bool_:
        low, high = _bounds(dtype)
        return np.array(low if kind == "max" else high, dtype)
    return ~np.zeros((), dtype) if kind in ("and", "min") else np.array(kind == "prod", dtype)


def _bounds(dtype: Any) -> tuple[Any, Any]:
    if not jnp.issubdtype(dtype, jnp.inexact):
        return jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    has_infinity = np.isinf(np.array(np.inf, dtype))  # Most 8-bit floats have none.
    return (-np.inf, np.inf) if has_infinity else (jnp.finfo(dtype).min, jnp.finfo(dtype).max)
