"""Keeping convolutions fast inside loops on the CPU.

XLA's CPU backend has a fast kernel only for channels-last convolutions, and transposes the others into
that form only outside loops. A kernel's gradient is never channels-last, so inside a loop over slices it
would run about ten times slower. The same transposes are therefore written out here.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from jax import lax

from autofit.graph import Graph, Node, Var


def channels_last(graph: Graph, in_loop: bool = False) -> Graph:
    nodes: list[Node] = []
    for node in graph.nodes:
        if node.body is not None:
            nodes.append(node.replace(body=channels_last(node.body, in_loop or node.op == "scan")))
        elif in_loop and node.op == "conv_general_dilated" and not _is_sharded(node):
            nodes += _transposed(node)
        else:
            nodes.append(node)
    return graph.replace(nodes=nodes)


def _is_sharded(node: Node) -> bool:
    return any(any(v.aval.sharding.spec.partitions) for v in (*node.inputs, *node.outputs))


def _transposed(node: Node) -> Iterator[Node]:
    def permuted(v: Var, order: Sequence[int]) -> Var:
        return v.like(shape=tuple(v.shape[d] for d in order))

    def transpose(source: Var, result: Var, order: Sequence[int]) -> Node:
        params = {"permutation": tuple(order)}
        return node.replace(
            op="transpose", primitive=lax.transpose_p, inputs=[source], outputs=[result], params=params
        )

    left, right, out = node.params["dimension_numbers"]
    orders = (left[0], *left[2:], left[1]), (*right[2:], right[1], right[0]), (out[0], *out[2:], out[1])
    *operands, result = map(permuted, (*node.inputs, *node.outputs), orders)
    yield from map(transpose, node.inputs, operands, orders)
    last = len(left) - 1
    image, kernel = (0, last, *range(1, last)), (last, last - 1, *range(last - 1))
    numbers = lax.ConvDimensionNumbers(image, kernel, image)
    yield node.replace(
        inputs=operands, outputs=[result], params={**node.params, "dimension_numbers": numbers}
    )
    yield transpose(result, node.outputs[0], np.argsort(orders[2]).tolist())
