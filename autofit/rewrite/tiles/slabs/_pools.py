"""The gradient of max pooling, written so that its winners are chosen once.

    winners = windows(x).argmax(-1)                      # a choice, and so stored: a byte for each window
    gradient = transpose(windows)(one_hot(winners) * cotangent)

`select_and_scatter_add` finds them as it goes, so each slab would, for its halo too. On a constant background
the last bit decides, and where two slabs disagreed, a window's gradient would be lost or counted twice.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autofit.graph import Node
from autofit.rewrite.split._partials import identity
from autofit.rewrite.tiles._written import written_as


def with_winners(node: Node) -> list[Node]:
    """The nodes that stand for a `select_and_scatter_add`. A window that devices share stays as it is."""
    x, params = node.inputs[1], node.params
    if any(x.sharded_over(dim) for dim in _pooled_dims(params)) or not node.inputs[0].elements:
        return [node]
    kind, choose = ("max", lax.argmax) if params["select_prim"] is lax.ge_p else ("min", lax.argmin)

    def gradient(cotangent: Any, x: Any) -> Any:
        windows = _windows(params, cotangent.shape, identity(kind, x.dtype), x)
        winners = choose(windows, x.ndim, np.min_scalar_type(windows.shape[-1]))
        has_won = winners[..., None] == lax.broadcasted_iota(winners.dtype, windows.shape, x.ndim)
        spread = jax.linear_transpose(functools.partial(_windows, params, cotangent.shape, 0), x)
        return spread(jnp.where(has_won, cotangent[..., None], 0))[0]

    *first, last = written_as(gradient, node.inputs, node)
    return [*first, last.replace(outputs=node.outputs)]


def _pooled_dims(params: Mapping[str, Any]) -> list[int]:
    settings = zip(params["window_dimensions"], params["window_strides"], params["padding"])
    return [dim for dim, (size, stride, edges) in enumerate(settings) if size * stride > 1 or any(edges)]


def _windows(params: Mapping[str, Any], counts: tuple[int, ...], fill: Any, x: Any) -> Any:
    """So many windows of `x` along each dimension, with the entries of each in one more, at the end."""
    for dim in _pooled_dims(params):
        size, stride, (low, _) = (params[n][dim] for n in ("window_dimensions", "window_strides", "padding"))
        span = (counts[dim] - 1) * stride + 1
        if any(edges := (low, span + size - 1 - low - x.shape[dim], 0)):
            x = lax.pad(x, np.array(fill, x.dtype), [edges if d == dim else (0, 0, 0) for d in range(x.ndim)])
        if size == stride:
            x = jnp.moveaxis(x.reshape(*x.shape[:dim], -1, size, *x.shape[dim + 1 :]), dim + 1, -1)
        else:
            taps = [lax.slice_in_dim(x, i, i + span, stride, dim)[..., None] for i in range(size)]
            x = lax.concatenate(taps, x.ndim)
    return x.reshape(*counts, -1)
