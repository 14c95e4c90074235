"""Exact rewrites for what one of XLA's backends does badly."""

from autofit.graph import Graph, Node
from autofit.rewrite._convolutions import channels_last
from autofit.rewrite._in_place import in_place
from autofit.rewrite.tiles import with_blanks_late
from autofit.targets import Backend


def worked_around(graph: Graph, backend: Backend) -> Graph:
    graph = in_place(graph)
    if not backend.has_mixed_dots:
        graph = graph.expanded(_with_wide_operands)
    if backend.fills_early:
        graph = with_blanks_late(graph)
    return channels_last(graph) if backend.needs_channels_last else graph


def _with_wide_operands(node: Node) -> list[Node]:
    if node.op != "dot_general" or not is_mixed(node):
        return [node]
    dtype = node.outputs[0].dtype
    casts = [
        node.helper("convert_element_type", [v], [v.like(dtype=dtype)], new_dtype=dtype) for v in node.inputs
    ]
    return [*casts, node.replace(inputs=[cast.outputs[0] for cast in casts])]


def is_mixed(product: Node) -> bool:
    """Whether a product takes bf16 operands, and gives float32."""
    return all(v.dtype == "bfloat16" for v in product.inputs) and product.outputs[0].dtype == "float32"
