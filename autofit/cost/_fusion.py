"""Which values XLA will store in memory, and which it will compute inside their consumers.

Liveness over the bare graph is nearly twice too high for a transformer, because most elementwise
results never exist. Here each value either is a *buffer*, or is described by the buffers it is read from.
"""

import dataclasses
from collections.abc import Sequence

from autofit.cost._constants import MOST_FUSED_OPERANDS, Traits
from autofit.graph import BARRIER, Const, Graph, Node, Var, remembered
from autofit.graph.kinds import COSTLY, FUSIBLE, LIGHT, PRODUCTS, VIEWS


@dataclasses.dataclass
class Fusion:
    """`buffers` are the stored results. `roots[v]` are the buffers or inputs that `v` is read from."""

    buffers: set[Var]
    roots: dict[Var, tuple[Var, ...]]

    def reads(self, values: Sequence[Var]) -> tuple[Var, ...]:
        if len(values) == 1:
            return self.roots.get(values[0], ())
        found: list[Var] = []
        for v in values:
            found += self.roots.get(v, ())
        return tuple(dict.fromkeys(found))


@remembered
def fuse(graph: Graph, traits: Traits, into_products: bool = False) -> Fusion:
    """With `into_products`, a product too computes its operands on the fly."""
    joining = LIGHT | PRODUCTS if into_products else LIGHT
    demanded = set(graph.outputs)
    readers: dict[Var, int] = {}
    for node in reversed(graph.nodes):
        viewed = node.op in VIEWS
        for v in dict.fromkeys(node.inputs):
            readers[v] = readers.get(v, 0) + (readers.get(node.outputs[0], 0) if viewed else 1)
            if node.op not in joining or (viewed and node.outputs[0] in demanded):
                demanded.add(v)

    fusion = Fusion(set(), {v: (v,) for v in graph.inputs})
    slices: dict[object, Var] = {}
    for node in graph.nodes:
        if (node.op in VIEWS and not node.outputs[0].on_host) or node.op == BARRIER:
            for source, v in zip(node.inputs, node.outputs):
                fusion.roots[v] = () if isinstance(source, Const) else fusion.roots[source]
            continue
        # XLA merges equal slices, so one that both passes take waits between them.
        first = slices.setdefault(_window(node), node.outputs[0]) if node.op == "slice" else None
        if first is not None and first in fusion.buffers:
            fusion.roots[node.outputs[0]] = (first,)
            continue
        reads = fusion.reads(node.inputs)
        for v in node.outputs:
            stored = node.op not in FUSIBLE or v in demanded or v.on_host or len(reads) > MOST_FUSED_OPERANDS
            # A cast down that is a buffer's only reader takes its place.
            stored |= (
                node.op == "convert_element_type"
                and (source := node.inputs[0]) in fusion.buffers
                and readers[source] == 1
                and v.bytes < source.bytes
            )
            if not stored and (count := readers.get(v, 0)) > 1:
                # Repeating the work in each reader must not move more bytes than storing it would.
                stored = (count - 1) * sum(r.bytes for r in reads) > (count + 1) * v.bytes
                stored |= node.op == "random_bits" or (traits.stores_costly and node.op in COSTLY)
            fusion.roots[v] = (v,) if stored else reads
            if stored:
                fusion.buffers.add(v)
    return fusion


def _window(node: Node) -> tuple[object, ...]:
    edges = (node.params[name] or () for name in ("start_indices", "limit_indices", "strides"))
    return node.inputs[0], *map(tuple, edges)
