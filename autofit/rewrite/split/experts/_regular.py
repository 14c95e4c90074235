"""Gathers and scatters whose indices are known and regular, written without indices.

`x[arange(k * n) // k]` is `repeat(x, k)`, whose rows can be followed, and its transpose is a sum.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from autofit.graph import Node
from autofit.rewrite.split.experts._values import Values


def indexed_dims(node: Node) -> int:
    """`n`, if a gather or scatter is `x[i1, ..., in]` with all of the other dimensions. Otherwise 0."""
    window, dropped, indexed, operand_batch, _ = node.params["dimension_numbers"]
    operand, indices = node.inputs[:2]
    picked = node.outputs[0] if node.op == "gather" else node.inputs[2]
    count, lead = len(indexed), len(indices.shape) - 1
    is_leading = tuple(indexed) == tuple(dropped) == tuple(range(count)) and not operand_batch
    is_whole = picked.shape == (*indices.shape[:-1], *operand.shape[count:])
    return count if is_leading and is_whole and tuple(window) == tuple(range(lead, len(picked.shape))) else 0


def without_indices(node: Node, values: Values) -> Callable[..., Any] | None:
    """A function of the operands that equals `node`, if that visits each row equally often and in order."""
    if node.op not in ("gather", "scatter", "scatter-add") or not (count := indexed_dims(node)):
        return None
    operand, out = node.inputs[0], node.outputs[0]
    pattern = _pattern(values.entries(node.inputs[1]), operand.shape[:count])
    if pattern is None:
        return None
    (outer, inner), rows, rest = pattern, math.prod(operand.shape[:count]), operand.shape[count:]
    spread = (outer, rows, inner, *rest)

    def gather(x: Any, _: Any) -> Any:
        if outer * inner > 1:
            x = lax.broadcast_in_dim(lax.reshape(x, (rows, *rest)), spread, (1, *range(3, len(spread))))
        return lax.reshape(x, out.shape)

    def scatter_add(x: Any, _: Any, updates: Any) -> Any:
        if outer * inner > 1:
            updates = lax.reduce_sum(lax.reshape(updates, spread), (0, 2))
        return lax.add(x, lax.reshape(updates, out.shape))

    if node.op == "scatter":
        is_set = outer * inner == 1 and node.params["update_jaxpr"] is None
        return (lambda x, _, updates: lax.reshape(updates, out.shape)) if is_set else None
    return gather if node.op == "gather" else scatter_add if out.dtype != bool else None


def _pattern(indices: np.ndarray | None, shape: tuple[int, ...]) -> tuple[int, int] | None:
    """`(outer, inner)`, if the indices run over `shape` `outer` times, naming each entry `inner` times."""
    if indices is None or not indices.size or (indices < 0).any() or (indices >= shape).any():
        return None
    flat = np.ravel(np.ravel_multi_index(tuple(indices.reshape(-1, len(shape)).T.astype(np.intp)), shape))
    rows, inner = math.prod(shape), int(np.argmax(flat != 0)) or len(flat)
    outer, left = divmod(len(flat), rows * inner)
    return (outer, inner) if not left and np.array_equal(flat, np.arange(len(flat)) // inner % rows) else None
