"""Saying where a step needs more of the sequence than a device holds. Its values are right all the same."""

from autofit._base.units import format_bytes
from autofit.cost import ATTENTION_READERS
from autofit.graph import BARRIER, Graph, Node, Var, analogue, source_line
from autofit.graph.axes import SHIFTS, follow
from autofit.rewrite.shard._batch import Batch
from autofit.rewrite.shard._heads import Heads

# XLA gives these only the edges of the neighbouring shards.
_LOCAL = SHIFTS | {"conv_general_dilated", "reduce_window_sum", "reduce_window_max", BARRIER}
# A value with fewer entries than this for each token, such as the ids or a mask, is no matter.
_NARROW = 8


def gathers(graph: Graph, batch: Batch, heads: Heads) -> str:
    """A sentence for attention whose keys are gathered, and one for the largest other value that may be."""
    nodes = (node for node in graph.walk() if node not in heads.nodes and node.op not in ATTENTION_READERS)
    found = [(node, v) for node in nodes for v in node.inputs if _is_mixed(node, v, batch)]
    sentences = [
        f"The devices do not divide the heads of the attention at {source_line(node)}, so each gathers all "
        "of its keys and values."
        for node in heads.gathering[:1]
    ]
    if found:
        node, v = max(found, key=lambda pair: pair[1].total_bytes)
        sentences.append(
            f"`{node.op}` at {source_line(node)} mixes the sequence, so a device may gather the whole "
            f"length of {v!r}, which takes {format_bytes(v.total_bytes)}."
        )
    return " ".join(sentences)


def _is_mixed(node: Node, v: Var, batch: Batch) -> bool:
    labels = batch.sequence
    if not labels or node.op in _LOCAL or not batch.positions(v) or not (axis := labels.of(v)):
        return False
    if v.elements < _NARROW * axis.rows(v) * (v.shape[0] if axis.dim else 1):
        return False
    if node.bodies:
        return node.op == "scan" and axis.dim == 0 and v in node.scan_inputs(node.inputs)[2]
    is_flattened = node.op == "reshape" and not batch.positions(node.outputs[0])
    return is_flattened or not follow(analogue(node), v, axis)
