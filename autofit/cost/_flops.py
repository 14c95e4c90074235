"""Counting work. XLA's own cost analysis counts a loop's body once, so it cannot rank plans."""

import math

from autofit.cost._kernels import is_kernel, kernel_flops
from autofit.graph import Graph, Node, inner_graphs, ragged, regions, remembered
from autofit.graph.kinds import ELEMENTWISE, PRODUCTS, REDUCTIONS


def node_flops(node: Node) -> float:
    """FLOPs per device. A `while` counts one trip, a fallback none, and a `cond` all of its branches."""
    if node.bodies:
        return regions.rule(node).trips(node) * sum(map(flops, node.bodies))
    if node.op in ragged.PRODUCTS:
        shards = max(v.shards for v in (*node.inputs[:2], *node.outputs))
        return 2 * node.outputs[0].elements * ragged.depth(node) / shards
    if node.op in PRODUCTS:
        (left, right), (out,) = node.inputs, node.outputs
        numbers = node.params["dimension_numbers"]
        if node.op == "dot_general":
            depth: float = math.prod(left.shape[d] for d in numbers[0][0])
        else:
            depth = (
                right.elements / max(right.shape[numbers[1][0]], 1) / math.prod(node.params["lhs_dilation"])
            )
        return 2 * out.elements * depth / max(left.shards, right.shards, out.shards)
    if node.op in ELEMENTWISE:
        operand, result = node.inputs[-1], node.outputs[0]
        return max(operand.elements / operand.shards, result.elements / result.shards)
    if node.op in REDUCTIONS:
        return node.inputs[-1].elements / node.inputs[-1].shards
    if is_kernel(node):
        return kernel_flops(node)
    return sum(map(flops, inner_graphs(node)))


@remembered
def flops(graph: Graph) -> float:
    return sum(map(node_flops, graph.nodes))
