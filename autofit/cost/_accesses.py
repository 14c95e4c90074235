"""The bytes that each kernel moves to and from memory.

`_fusion.py` gives every stored value a kernel of its own. XLA goes further on an accelerator: neighbours
that read the same buffer become one kernel with several results, as the two sums of a batch norm do. Only
a reduction parts them, since what reads its result must wait for all of it. On a GPU not even that does,
if it is along short rows and is used up at once, as in a softmax. A TPU also runs the neighbours of a product
inside it.
"""

import math

from autofit.cost._constants import Efficiency
from autofit.cost._fusion import Fusion
from autofit.graph import Graph, Node, Var
from autofit.graph.kinds import FUSIBLE, LIGHT, PRODUCTS, REDUCTIONS

_UPDATES = ("dynamic_update_slice", "put_step")


def bytes_moved(graph: Graph, fusion: Fusion, efficiency: Efficiency) -> list[float]:
    """For each node, and zero for one that stores nothing."""
    moved: list[float] = []
    # Since the last node that nothing fuses across: how many reductions in a row each buffer waited for, and
    # which buffers the kernel after so many reductions has at hand.
    waits: dict[Var, int] = {}
    at_hand: set[tuple[Var, int]] = set()
    in_place = _read_in_place(graph, fusion) if efficiency.joins_kernels else set()
    in_passing = _reduced_in_passing(graph, fusion, efficiency.longest_row)
    for node in graph.nodes:
        is_light = node.op in LIGHT
        joins = efficiency.joins_kernels if is_light else efficiency.joins_products and node.op in PRODUCTS
        if fusion.buffers.isdisjoint(node.outputs) or node in in_place:
            moved.append(0.0)
        elif node.op in _UPDATES:
            moved.append(2 * node.inputs[1].bytes)
        elif not joins:
            moved.append(_bytes(node, fusion.reads(node.inputs), fusion))
        else:
            reads = fusion.reads(node.inputs)
            stage = max([waits.get(v, 0) for v in reads], default=0)
            moved.append(_bytes(node, tuple(v for v in reads if (v, stage) not in at_hand), fusion))
            at_hand.update((v, stage) for v in (*reads, *node.outputs))
            waits.update(
                dict.fromkeys(node.outputs, stage + (node.op in REDUCTIONS and node not in in_passing))
            )
        if not is_light:
            waits, at_hand = {}, {(v, 0) for v in node.outputs if joins}
    return moved


def _reduced_in_passing(graph: Graph, fusion: Fusion, longest_row: int) -> set[Node]:
    """The reductions of one array along rows that a kernel can hold, whose results only neighbours read."""
    found: dict[Var, Node] = {}
    neighbours: set[Var] = set()
    for node in graph.nodes if longest_row else ():
        if node.op not in LIGHT:
            neighbours = set()
        for v in fusion.reads(node.inputs):
            if v not in neighbours:
                found.pop(v, None)
        if node.op in REDUCTIONS and tuple(node.params.get("axes", ())) == (len(node.inputs[0].shape) - 1,):
            rows = node.inputs[0]
            arrays = sum(v.elements >= rows.elements for v in fusion.reads([rows]))
            if arrays == 1 and 1 < rows.shape[-1] <= longest_row:
                found[node.outputs[0]] = node
                neighbours.add(node.outputs[0])
    return {found[v] for v in found.keys() - fusion.reads(graph.outputs)}


def _read_in_place(graph: Graph, fusion: Fusion) -> set[Node]:
    """The runs of an input's rows that need no copy, as the slices that a `scan` takes need none.

    A matrix product starts at an offset into its operand. A convolution or a loop is handed a whole buffer.
    """
    others = (node for node in graph.nodes if node.op not in LIGHT and node.op != "dot_general")
    handed = set(fusion.reads([*graph.outputs, *(v for node in others for v in node.inputs)]))
    inputs = set(graph.inputs)

    def is_run(whole: Var, part: Var) -> bool:
        cut = [dim for dim, sizes in enumerate(zip(whole.shape, part.shape)) if sizes[0] != sizes[1]]
        is_stored = inputs.issuperset(fusion.reads([whole]))
        return is_stored and part not in handed and math.prod(whole.shape[: max(cut, default=0)]) == 1

    return {n for n in graph.nodes if n.op == "dynamic_slice" and is_run(n.inputs[0], n.outputs[0])}


def _bytes(node: Node, reads: tuple[Var, ...], fusion: Fusion) -> float:
    written = sum([v.bytes for v in node.outputs if v in fusion.buffers])
    if not reads:
        return written
    # A slice reads no more of a buffer than it gives.
    values = node.outputs if node.op in FUSIBLE else (*node.inputs, *node.outputs)
    most = max(v.elements / v.shards for v in values)
    return sum(r.bytes * min(1, most * r.shards / (r.elements or 1)) for r in reads) + written
