"""The values that lie idle for long enough to be worth a trip to the host."""

import itertools
from collections.abc import Iterator, Mapping
from typing import TypeVar

import jax

from autofit import _compat as compat
from autofit.cost import REFERENCE
from autofit.graph import NEAR, Graph, Node, Phase, Var, holds_gradient, kernels_before, phase, remembered
from autofit.rewrite.offload._types import is_a_layer

T = TypeVar("T")
# The smallest arrays of a kind, up to this share of its bytes, are never worth a transfer each.
_CRUMBS = 0.005
# What a layer keeps for its backward pass, and the remat policy that leaves it.
KEPT = {"products": "elementwise", "inputs": "blocks", "all": None}


def largest(sizes: Mapping[T, int], share: float, crumbs: float = _CRUMBS) -> list[T]:
    """The fewest that make up `share` of the total. Of equal ones the earliest go first."""
    chosen, missing = [], min(share, 1 - crumbs) * sum(sizes.values())
    for item in sorted(sizes, key=lambda item: -sizes[item]):
        if missing > 0:
            chosen.append(item)
            missing -= sizes[item]
    return chosen


def can_move(v: Var) -> bool:
    is_plain = bool(v.shape) and not compat.is_ref(v.aval)
    return is_plain and not v.on_host and not jax.dtypes.issubdtype(v.dtype, jax.dtypes.extended)


@remembered
def residuals(graph: Graph) -> list[Var]:
    """What a forward pass leaves for its backward pass, here or in a loop over microbatches."""
    found = [v for v, node in waiting(graph) if phase(node) is Phase.FORWARD]
    for node in graph.nodes:
        if node.op in ("scan", "shard_map") and node.bodies and not is_a_layer(node):
            found += residuals(node.body) if holds_gradient(node.body) else []
    return found


def waiting(graph: Graph) -> Iterator[tuple[Var, Node]]:
    """What one loop stacks for others, and what is left unread for long, each with the node that makes it."""
    clock, roots, outputs = kernels_before(graph), REFERENCE.fusion(graph).roots, set(graph.outputs)
    readers: dict[Var, list[int]] = {}
    for i, node in enumerate(graph.nodes):
        for v in node.inputs:
            readers.setdefault(v, []).append(i)
    for i, node in enumerate(graph.nodes):
        stacks = node.scan_outputs(node.outputs)[1] if _is_scan(node) else ()
        for v in (v for v in node.outputs if v in readers and v not in outputs and can_move(v)):
            if v in stacks:
                waits = all(_takes_by_step(graph.nodes[at], v) for at in readers[v])
            else:
                gaps = (clock[b] - clock[a + 1] for a, b in itertools.pairwise([i, *readers[v]]))
                waits = max(gaps) > NEAR and v.bytes <= sum(root.bytes for root in roots[v])
            if waits:
                yield v, node


def _is_scan(node: Node) -> bool:
    return node.op == "scan" and bool(node.bodies)


def _takes_by_step(node: Node, v: Var) -> bool:
    consts, carry, _ = node.scan_inputs(node.inputs) if _is_scan(node) else ([v], [], [])
    return v not in consts and v not in carry
