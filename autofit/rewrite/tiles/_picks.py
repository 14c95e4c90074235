"""Picking one entry from each row by comparing positions, so that a loop can cut across the rows.

    picked = logits[rows, labels]        ->        picked = where(columns == labels, logits, 0).sum(1)

A gather needs its whole row. That is no obstacle until the other axis cannot be cut either, as where a
contrastive loss picks from the columns too.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from autofit.graph import Graph, Node, Var
from autofit.rewrite.split._typed import is_explicitly_sharded
from autofit.rewrite.tiles._written import written_as

_Mode = lax.GatherScatterMode
# For each dimension of an array, the operand's dimension that it runs along. None for one of length 1.
Dims = list[int | None]


class _Pick(NamedTuple):
    """The dimension that is picked along, and how the indices and the picked entries lie in the operand."""

    along: int
    indices: Dims
    entries: Dims


def with_picks_compared(graph: Graph, wide: Collection[Var]) -> Graph:
    """`graph`, where no gather or scatter takes one entry from each row of a `wide` value."""

    def compared(node: Node) -> list[Node]:
        is_wide = node.op in ("gather", "scatter-add") and node.inputs[0] in wide
        return _compared(node, pick) if is_wide and (pick := _pick(node)) else [node]

    return graph.with_nodes(new for node in graph.nodes for new in compared(node))


def _pick(node: Node) -> _Pick | None:
    operand, indices, *updates = node.inputs
    (entries,) = updates or node.outputs
    window, dropped, indexed, operand_batch, index_batch = node.params["dimension_numbers"]
    if is_explicitly_sharded(node) or not operand.is_float or indices.dtype != jnp.int32 or len(indexed) != 1:
        return None
    (along,), batch = indexed, dict(zip(index_batch, operand_batch))
    index_dims = [batch.get(dim) for dim in range(len(indices.shape))]
    whole = (dim for dim in range(len(operand.shape)) if dim not in (*dropped, *operand_batch))
    by_index = iter(index_dims)
    entry_dims = [next(whole if dim in window else by_index) for dim in range(len(entries.shape))]
    entry_dims = [None if dim == along else dim for dim in entry_dims]
    lengths = tuple(1 if dim is None else operand.shape[dim] for dim in entry_dims)
    is_one_per_row = lengths == entries.shape and entries.elements * operand.shape[along] == operand.elements
    return _Pick(along, index_dims, entry_dims) if is_one_per_row else None


def _spread(x: Any, dims: Dims, shape: Sequence[int]) -> Any:
    """`x`, whose axes lie along `dims`, repeated to `shape`."""
    kept = [dim for dim in dims if dim is not None]
    x = lax.squeeze(x, [i for i, dim in enumerate(dims) if dim is None])
    x = lax.transpose(x, [kept.index(dim) for dim in sorted(kept)])
    return lax.broadcast_in_dim(x, shape, sorted(kept))


def _gathered(x: Any, dims: Dims) -> Any:
    """The sums of `x` over all but `dims`, laid out as those say."""
    kept = [dim for dim in dims if dim is not None]
    x = lax.reduce_sum(x, tuple(dim for dim in range(x.ndim) if dim not in kept))
    x = lax.transpose(x, [sorted(kept).index(dim) for dim in kept])
    return lax.expand_dims(x, [i for i, dim in enumerate(dims) if dim is None])


def _compared(node: Node, pick: _Pick) -> list[Node]:
    shape, mode = node.inputs[0].shape, node.params["mode"]

    def clipped(indices: Any) -> Any:
        return jnp.clip(indices, 0, shape[pick.along] - 1)

    def only_at(indices: Any, x: Any) -> Any:
        hits = lax.broadcasted_iota(indices.dtype, shape, pick.along) == _spread(indices, pick.indices, shape)
        return lax.select(hits, x, jnp.zeros_like(x))

    def gather(operand: Any, indices: Any) -> Any:
        picked = _gathered(only_at(clipped(indices), operand), pick.entries)
        if mode != _Mode.FILL_OR_DROP:
            return picked
        dims = [pick.entries.index(dim) if dim is not None else None for dim in pick.indices]
        is_inside = _spread(indices == clipped(indices), dims, picked.shape)
        return lax.select(is_inside, picked, jnp.full_like(picked, node.params["fill_value"]))

    def scatter(operand: Any, indices: Any, updates: Any) -> Any:
        indices = clipped(indices) if mode == _Mode.CLIP else indices
        return operand + only_at(indices, _spread(updates, pick.entries, shape))

    *nodes, last = written_as(gather if node.op == "gather" else scatter, node.inputs, node)
    return [*nodes, last.replace(outputs=node.outputs)]
