"""Estimated work and time. XLA's own cost analysis counts a loop body once, so it cannot rank plans."""

import math
from typing import NamedTuple

import jax.numpy as jnp

from autofit.graph._fusion import Fusion, fuse
from autofit.graph._ir import Graph, Node, remembered
from autofit.graph._tracing import inner_graphs
from autofit.graph.kinds import ELEMENTWISE, FUSIBLE, PRODUCTS, REDUCTIONS

# How much faster elementwise arithmetic is than memory, and memory than the links between devices.
_ARITHMETIC_OVER_MEMORY, _MEMORY_OVER_LINKS = 32, 8


class Rates(NamedTuple):
    """FLOP/s of products in float32 and in bf16, bytes/s, and seconds to start one kernel.

    A kernel runs at half speed for its first `ramp` seconds of work, which are too little to share out.
    """

    flops: float
    bf16_flops: float
    bandwidth: float
    launch: float = 4e-6
    platform: str = "gpu"
    ramp: float = 0.0


# Rewrites may not depend on the target, so they rank their choices on this middling accelerator.
REFERENCE_RATES = Rates(flops=2e14, bf16_flops=4e14, bandwidth=2e12, launch=0.0)


def node_flops(node: Node) -> float:
    """FLOPs per device. An opaque loop counts one trip, and a `cond` all of its branches."""
    if node.body is not None:
        return node.params.get("length", 1) * flops(node.body)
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
    if node.op in ELEMENTWISE or node.op in REDUCTIONS:
        return max(
            v.elements / v.shards for v in (*node.inputs[-1:], *node.outputs[: node.op in ELEMENTWISE])
        )
    return sum(map(flops, inner_graphs(node)))


@remembered
def flops(graph: Graph) -> float:
    return sum(map(node_flops, graph.nodes))


@remembered
def node_seconds(graph: Graph, rates: Rates = REFERENCE_RATES) -> list[float]:
    """The time of each node. A fused node costs its arithmetic, and its consumer pays for the bytes."""
    fusion = fuse(graph, rates.platform)
    times = []
    for node in graph.nodes:
        if node.body is not None:
            times.append(node.params.get("length", 1) * (seconds(node.body, rates) + rates.launch))
            continue
        time = _arithmetic_seconds(node, rates)
        if not fusion.buffers.isdisjoint(node.outputs):
            time = max(time, _bytes_moved(node, fusion) / rates.bandwidth)
            time += rates.launch + min(time, rates.ramp)
        times.append(time)
    return times


def _arithmetic_seconds(node: Node, rates: Rates) -> float:
    if node.op in ELEMENTWISE:
        return node.outputs[0].bytes / (_ARITHMETIC_OVER_MEMORY * rates.bandwidth)
    if node.op not in PRODUCTS:
        return sum(seconds(inner, rates) for inner in inner_graphs(node))
    narrow = node.inputs[0].dtype in (jnp.bfloat16, jnp.float16)
    time = node_flops(node) / (rates.bf16_flops if narrow else rates.flops)
    batched = node.op == "dot_general" and node.params["dimension_numbers"][1][0]
    if all(v.shards > 1 for v in node.inputs) and not batched:
        # Sharded weights are gathered, and their gradients scattered, once for each slice.
        time += (
            min(v.total_bytes for v in (*node.inputs, *node.outputs)) * _MEMORY_OVER_LINKS / rates.bandwidth
        )
    return time


def _bytes_moved(node: Node, fusion: Fusion) -> float:
    if node.op in ("dynamic_update_slice", "put_step"):
        return 2 * node.inputs[1].bytes
    # A slice reads no more of a buffer than it gives.
    values = node.outputs if node.op in FUSIBLE else (*node.inputs, *node.outputs)
    most = max(v.elements / v.shards for v in values)
    read = sum(r.bytes * min(1, most * r.shards / (r.elements or 1)) for r in fusion.reads(node.inputs))
    return read + sum(v.bytes for v in node.outputs if v in fusion.buffers)


def seconds(graph: Graph, rates: Rates = REFERENCE_RATES) -> float:
    return sum(node_seconds(graph, rates))
