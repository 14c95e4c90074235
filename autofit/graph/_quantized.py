"""Finding the floats that are made from quantized weights, as in `codes.astype(bf16) * scales`."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import jax.numpy as jnp

from autofit.graph._flow import closure
from autofit.graph._ir import Node, Var
from autofit.graph.kinds import FUSIBLE, JUMPING, ROUNDING, VIEWS

# A value's sources take at most this share of its bytes. For 8 bits and their scales it is over half.
_MUCH_SMALLER = 0.75
# Codes, scales, zero points, and the codes and scales of those.
_MOST_SOURCES = 8
_UNPACKING = (FUSIBLE | VIEWS) - ROUNDING - {"random_bits", "overwrite"}


def is_quantized(v: Var) -> bool:
    """Whether it is a matrix, or a stack of them, of numbers of 8 bits or fewer."""
    is_number = v.dtype is not None and jnp.issubdtype(v.dtype, jnp.number)
    return is_number and len(v.shape) > 1 and v.dtype.itemsize == 1


class _Origin(NamedTuple):
    node: Node
    sources: frozenset[Var]


def dequantized(nodes: Iterable[Node], tied: Collection[Var]) -> dict[Var, list[Node]]:
    """Each dequantized matrix, with the nodes that make it, in order. They read only what is far smaller.

    They can run twice, as none makes a `tied` value, such as a weight that meets its own maximum.
    """
    origins: dict[Var, _Origin] = {}
    order: dict[Node, int] = {}
    for i, node in enumerate(nodes):
        if not _may_unpack(node) or any(v in tied for v in node.outputs):
            continue
        order[node] = i
        read = (origins[v].sources if v in origins else [v] for v in node.inputs if v.shape)
        if len(sources := frozenset[Var]().union(*read)) <= _MOST_SOURCES:
            origins.update(dict.fromkeys(node.outputs, _Origin(node, sources)))
    return {
        v: sorted(_makers(v, origins), key=order.__getitem__)
        for v, (_, sources) in origins.items()
        if v.is_float and _is_expanded(v, sources)
    }


def _may_unpack(node: Node) -> bool:
    """Taking one layer from a stack is not part of it, and nor is a comparison that could fall otherwise."""
    if node.op not in _UNPACKING or not node.repeatable or any(v.on_host for v in node.outputs):
        return False
    if node.op in JUMPING and node.inputs[0].is_float:
        return False
    return bool(node.outputs[0].shape) and all(v.elements <= node.outputs[0].elements for v in node.inputs)


def _is_expanded(v: Var, sources: frozenset[Var]) -> bool:
    largest = max(sources, key=lambda source: source.total_bytes, default=v)
    is_small = sum(source.total_bytes for source in sources) <= _MUCH_SMALLER * v.total_bytes
    return is_small and is_quantized(largest)


def _makers(v: Var, origins: Mapping[Var, _Origin]) -> Iterable[Node]:
    return closure([origins[v].node], lambda node: (origins[u].node for u in node.inputs if u in origins))
