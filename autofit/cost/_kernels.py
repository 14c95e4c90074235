"""The work inside hand-written kernels, which the graph holds as single nodes."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from jax.extend import core

from autofit import _compat as compat
from autofit.cost._constants import ATTENTION_KERNELS, WIDEST_PLAIN_HEAD, Efficiency
from autofit.graph import Node

# How many products as large as the scores each pass needs. The backward pass makes the scores again.
_FORWARD_PRODUCTS, _BACKWARD_PRODUCTS = 2, 5


class AttentionCall(NamedTuple):
    """One pass of a fused kernel.

    Attributes:
      kernel: A key of `ATTENTION_KERNELS`.
      heads: The query heads of the whole batch.
      window: The most keys that a query sees.
      mask_bytes: The size of one head's dense mask or bias, which skips nothing. Each head reads it anew.
      workspace: An estimate of the bytes that it takes besides its operands and results.
      moved_bytes: What is read and written around the kernel, for each head.
      swapping: How many devices swap their parts of the sequence for heads, before it and after.
    """

    kernel: str
    heads: float
    queries: int
    keys: int
    width: int
    causal: bool = False
    window: int | None = None
    backward: bool = False
    mask_bytes: float = 0
    workspace: int = 0
    moved_bytes: float = 0
    swapping: int = 1

    @property
    def keys_seen(self) -> float:
        """By the average query. Under a causal mask, the first ones see less than a whole window."""
        most = min(self.window or self.keys, self.keys)
        if not self.causal:
            return most
        most = min(most, self.queries)
        return most * (1 - most / (2 * self.queries))

    @property
    def flops(self) -> float:
        products = _BACKWARD_PRODUCTS if self.backward else _FORWARD_PRODUCTS
        return products * 2 * self.heads * self.queries * self.keys_seen * self.width


def _read_cudnn(node: Node) -> AttentionCall:
    heads, _, queries, keys, width = compat.cudnn_shape(node.inputs, node.params)
    causal, window = "CAUSAL" in node.params["mask_type"].name, node.params["sliding_window_length"]
    bias, backward = node.inputs[3], node.op == compat.CUDNN_BACKWARD
    mask_bytes = queries * keys * bias.dtype.itemsize if bias.elements else 0
    workspace = compat.cudnn_workspace(node.inputs, node.params, backward)
    return AttentionCall(
        "cudnn", heads, queries, keys, width, causal, window, backward, mask_bytes, workspace
    )


# By primitive: what a node of fused attention computes, on all devices together.
ATTENTION_READERS: dict[str, Callable[[Node], AttentionCall]] = {
    compat.CUDNN_FORWARD: _read_cudnn,
    compat.CUDNN_BACKWARD: _read_cudnn,
}


def is_kernel(node: Node) -> bool:
    return node.op == "pallas_call" or node.op in ATTENTION_READERS


def attention_call(node: Node) -> AttentionCall:
    """One device's part of a node that has a reader."""
    call = ATTENTION_READERS[node.op](node)
    return call._replace(heads=call.heads / _shards(node), workspace=call.workspace // _shards(node))


def attention_seconds(call: AttentionCall, peak: float, bandwidth: float, efficiency: Efficiency) -> float:
    """On a device with these nominal rates, which behaves like the nearest that was measured."""
    around = call.heads * call.moved_bytes / (efficiency.bandwidth * bandwidth)
    if not efficiency.measured_attention:
        return around + call.flops / peak
    device = min(efficiency.measured_attention, key=lambda device: abs(math.log(device.peak / peak)))
    keys = call.keys_seen + (device.edge_keys if call.keys_seen < call.keys else 0)
    per_query = keys * max(call.width, device.narrowest) + device.start_keys * call.width
    forward = _FORWARD_PRODUCTS * 2 * call.heads * call.queries * per_query / (device.share * peak)
    kernel = ATTENTION_KERNELS[call.kernel]
    backward = kernel.backward if call.width <= WIDEST_PLAIN_HEAD else kernel.wide_backward
    reading = call.heads * call.mask_bytes * (keys / call.keys) / (efficiency.bandwidth * bandwidth)
    return around + max(forward * (backward if call.backward else kernel.forward), reading)


def kernel_flops(node: Node) -> float:
    """FLOPs per device, for a node that `is_kernel`."""
    return attention_call(node).flops if node.op in ATTENTION_READERS else _pallas_flops(node) / _shards(node)


def _shards(node: Node) -> int:
    return max((v.shards for v in (*node.inputs, *node.outputs)), default=1)


def _pallas_flops(node: Node) -> float:
    """A grid axis that an operand sizes counts one step."""
    kernel = compat.pallas_kernel(node.params, [v.aval for v in node.inputs])
    return math.prod(steps or 1 for steps in kernel.grid) * _jaxpr_flops(kernel.jaxpr) if kernel else 0.0


def _jaxpr_flops(jaxpr: Any) -> float:
    """Branches count as equally likely, which is right for the blocks that a causal mask skips."""
    total = 0.0
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "dot_general":
            (summed, _), _ = eqn.params["dimension_numbers"]
            total += 2 * eqn.outvars[0].aval.size * math.prod(eqn.invars[0].aval.shape[d] for d in summed)
        elif inside := [_jaxpr_flops(inner) for inner in core.jaxprs_in_params(eqn.params)]:
            trips = 1 / len(inside) if eqn.primitive.name == "cond" else eqn.params.get("length", 1)
            total += trips * sum(inside)
    return total
