"""Nearest-neighbour upsampling by a whole factor, written so that slabs can cut it.

    jax.image.resize(x, (2 * n,), "nearest")        ->        x.repeat(2)

It traces as a gather, and its gradient as a scatter, either of which might reach any row.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from autofit.graph import Graph, Node, Var, flow, prune, remembered
from autofit.rewrite.split._known import known_value
from autofit.rewrite.split._typed import is_explicitly_sharded
from autofit.rewrite.tiles._written import written_as

# What indices are worked out by, apart from an `iota`, casts and broadcasts.
_ON_HOST: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "mul": np.multiply,
    "div": np.divide,
    "floor": np.floor,
    "lt": np.less,
    "select_n": lambda which, *cases: np.choose(which, cases),
}
# A device's float32 may be off by this share of a value, which must not carry it past a whole number.
_ROUNDING = 2**-21


@remembered
def with_repeats(graph: Graph) -> Graph:
    def written(node: Node) -> list[Node]:
        if node.op not in ("gather", "scatter-add") or (dim := _repeated_dim(node, graph)) is None:
            return [node]
        short, _, *updates = node.inputs
        (long,) = updates or node.outputs
        apart = (*short.shape[: dim + 1], long.shape[dim] // short.shape[dim], *short.shape[dim + 1 :])
        kept = [d for d in range(len(apart)) if d != dim + 1]

        def repeated(x: Any) -> Any:
            return lax.broadcast_in_dim(x, apart, kept).reshape(long.shape)

        def summed(x: Any, parts: Any) -> Any:
            return x + parts.reshape(apart).sum(dim + 1)

        *first, last = written_as(summed if updates else repeated, [short, *updates], node)
        return [*first, last.replace(outputs=node.outputs)]

    result = graph.expanded(written)
    return graph if result is graph else prune(result)


def _repeated_dim(node: Node, graph: Graph) -> int | None:
    """The dimension along which a gather takes each entry several times in a row, or a scatter adds them."""
    short, indices, *updates = node.inputs
    (long,) = updates or node.outputs
    window, dropped, indexed, batch, _ = node.params["dimension_numbers"]
    if len(indexed) != 1 or dropped != indexed or batch or not short.is_float or is_explicitly_sharded(node):
        return None
    (dim,), count = indexed, indices.elements
    shape = (*short.shape[:dim], count, *short.shape[dim + 1 :])
    if long.shape != shape or dim in window or not 0 < short.shape[dim] < count:
        return None
    repeats = np.arange(short.shape[dim]).repeat(count // short.shape[dim])
    known = _known(indices, graph)
    return dim if known is not None and np.array_equal(known.ravel(), repeats) else None


def _known(v: Var, graph: Graph) -> np.ndarray | None:
    """The entries of `v`, if they follow from positions and constants, and are the same on any device."""
    links, makers = flow(graph).into.get(v, ()), flow(graph).maker
    if len(links) == 1 and links[0].source.shape == v.shape:
        return _known(links[0].source, graph)
    if (node := makers.get(v)) is None or (v.is_float and v.dtype.itemsize < 4):
        return known_value(v)
    if node.op == "iota" and len(v.shape) == 1:
        return np.arange(v.elements, dtype=v.dtype)
    is_view = node.op == "broadcast_in_dim" and node.inputs[0].elements == v.elements
    is_cast = node.op == "convert_element_type" and (v.is_float or _is_whole(node.inputs[0], graph))
    if not (is_view or is_cast or node.op in _ON_HOST):
        return None
    args = []
    for u in node.inputs:
        if (x := _known(u, graph)) is None:
            return None
        args.append(x)
    if node.op == "floor" and np.isclose(args[0], np.round(args[0]), rtol=_ROUNDING, atol=0).any():
        return None
    if node.op == "lt" and node.inputs[0].is_float:
        return None
    return np.asarray(_ON_HOST.get(node.op, np.asarray)(*args)).astype(v.dtype).reshape(v.shape)


def _is_whole(v: Var, graph: Graph) -> bool:
    maker = flow(graph).maker.get(v)
    return not v.is_float or (maker is not None and maker.op == "floor")
