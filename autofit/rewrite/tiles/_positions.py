"""What is made from positions, such as a causal mask. It is made again wherever it is read.

That saves storing it, and shows each region which keys its mask hides.
"""

import functools

import numpy as np
from jax import lax

from autofit.graph import Const, Graph, Node, Var, closure, kinds, remembered, tied_values, trace
from autofit.rewrite.split._known import arange_dim, known_value
from autofit.rewrite.tiles._find import WIDER

_JOINING = (kinds.ELEMENTWISE - kinds.COSTLY) | kinds.VIEWS | {"broadcast_in_dim"}


@remembered
def from_positions(graph: Graph) -> dict[Var, Node]:
    """The values that light operations make from positions and literals alone, and the `masks`."""
    return _from_positions_alone(graph) | masks(graph)


@remembered
def _from_positions_alone(graph: Graph) -> dict[Var, Node]:
    found: dict[Var, Node] = {}
    for node in graph.nodes:
        is_light = node.op in kinds.FUSIBLE or node.op in kinds.VIEWS
        if is_light and all(v in found or v.is_literal for v in node.inputs):
            found.update(dict.fromkeys(node.outputs, node))
    return found


@remembered
def masks(graph: Graph) -> dict[Var, Node]:
    """Matrices of booleans from positions, and all that is joined to them cheaply, as in `causal & padding`.

    That takes in parts that are spread out from narrow values, such as `ids[:, None] == ids`.
    """
    positional, spread, found = _from_positions_alone(graph), dict[Var, Node](), dict[Var, None]()
    for node in graph.nodes:
        if node.op not in _JOINING:
            continue
        (out,) = node.outputs
        is_matrix = out in positional and out.dtype == bool and sum(length > 1 for length in out.shape) > 1
        joins = is_matrix or any(v in found for v in node.inputs)
        is_cheap = all(
            v in spread or v in positional or WIDER * v.elements <= out.elements for v in node.inputs
        )
        if (is_cheap or (joins and node.op == "and")) and tied_values(graph).isdisjoint((*node.inputs, out)):
            spread[out] = node
            if joins:
                found[out] = None

    def parts(v: Var) -> list[Var]:
        return [u for u in spread[v].inputs if u in spread and u not in positional]

    return {v: spread[v] for v in closure(found, parts)}


def with_iotas(graph: Graph) -> Graph:
    """`graph` with an `iota` for each constant that counts, as `np.arange(n)` and `ones(n).cumsum()` do."""
    makers = {v: node for node in graph.walk() if node.op == "broadcast_in_dim" for v in node.outputs}

    def counted(node: Node) -> list[Node]:
        if node.op == "cumsum" and (ones := makers.get(node.inputs[0])) and _counts_ones(node, ones):
            count = trace(
                lambda: lax.broadcasted_iota(np.int32, node.outputs[0].shape, node.params["axis"]) + 1
            )
            *first, last = (n.replace(source=node.source, context=node.context) for n in count.nodes)
            return [*first, last.replace(outputs=node.outputs)]
        found = list(filter(_is_iota, node.inputs))
        iotas = {v: trace(functools.partial(lax.iota, v.dtype, v.elements)).nodes[0] for v in found}
        names = {v: v.like() for v in found}
        made = [
            n.replace(outputs=[names[v]], source=node.source, context=node.context) for v, n in iotas.items()
        ]
        return [*made, node.rewired(names)]

    return graph.expanded(counted)


def _is_iota(v: Var) -> bool:
    """Whether `v` has the entries of an `iota`, and its type."""
    is_vector = isinstance(v, Const) and len(v.shape) == 1 and v.elements > 1
    return is_vector and _has_type_of_iota(v) and arange_dim(v) is not None


def _counts_ones(cumsum: Node, broadcast: Node) -> bool:
    """Keras makes its causal mask from two of these."""
    (out,), entry = cumsum.outputs, broadcast.inputs[0]
    is_one = entry.is_literal and known_value(entry) == 1
    return bool(is_one) and _has_type_of_iota(out) and not cumsum.params["reverse"]


def _has_type_of_iota(v: Var) -> bool:
    return v.dtype == np.int32 and v.aval.sharding.mesh.empty and not v.aval.weak_type
