"""Estimated time: a roofline for each kernel at the rates that it attains, plus launches and collectives."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from autofit.cost._accesses import bytes_moved
from autofit.cost._collectives import Traffic, traffic
from autofit.cost._constants import ARITHMETIC_OVER_MEMORY, Efficiency, Traits
from autofit.cost._flops import node_flops
from autofit.cost._fusion import fuse
from autofit.cost._kernels import ATTENTION_READERS, attention_call, attention_seconds, is_kernel
from autofit.cost._products import shape_efficiency
from autofit.graph import Graph, Node, inner_graphs, ragged, regions, remembered
from autofit.graph.kinds import ELEMENTWISE, LIGHT, PRODUCTS
from autofit.targets import Interconnect

_MULTIPLYING = PRODUCTS | ragged.PRODUCTS
_NARROW = frozenset(map(jnp.dtype, (jnp.bfloat16, jnp.float16)))


class Rates(NamedTuple):
    """Nominal FLOP/s of products in float32 and in bf16, and bytes/s to and from memory."""

    flops: float
    bf16_flops: float
    bandwidth: float


@remembered
def node_seconds(graph: Graph, rates: Rates, traits: Traits, links: Interconnect) -> list[float]:
    """The time of each node. A fused node costs its arithmetic, and its consumer pays for the bytes."""
    times, collectives, loops = _own_costs(graph, rates, traits)
    waits = {i: link_seconds(sent, links, traits) for i, sent in collectives.items()}
    # XLA runs a collective beside the kernels of the same trip of a loop, if there are enough of them.
    exposed = 1 - traits.efficiency.overlap * min(sum(times) / sum(waits.values()), 1) if waits else 1
    times = times.copy()
    for i, wait in waits.items():
        times[i] += exposed * wait
    for i, (trips, inside) in loops.items():
        trip = sum(sum(node_seconds(body, rates, traits, links)) for body in inside)
        times[i] = trips * (traits.launch_seconds + trip)
    return times


def link_seconds(moved: Traffic, links: Interconnect, traits: Traits) -> float:
    """The time of one collective, with nothing beside it."""
    latency = traits.launch_seconds + (moved.devices - 1) * traits.efficiency.hop_seconds
    return moved.sent and latency + moved.sent / (traits.efficiency.link * links.rate(moved.devices))


class _OwnCosts(NamedTuple):
    """What does not depend on the links, by a node's position. A loop's own time is zero."""

    kernels: list[float]
    collectives: dict[int, Traffic]
    loops: dict[int, tuple[int, Sequence[Graph]]]


@remembered
def _own_costs(graph: Graph, rates: Rates, traits: Traits) -> _OwnCosts:
    fusion = fuse(graph, traits, True) if traits.efficiency.joins_products else fuse(graph, traits)
    costs = _OwnCosts([], {}, {})
    spare = 0.0  # The bytes that the last product could have moved besides its own, in the same time.
    for i, (node, accessed) in enumerate(zip(graph.nodes, bytes_moved(graph, fusion, traits.efficiency))):
        if inside := inner_graphs(node):
            costs.loops[i] = regions.rule(node).trips(node) if node.bodies else 1, inside
        elif (moved := traffic(node)).sent:
            costs.collectives[i] = moved
        time = 0.0 if inside else _arithmetic_seconds(node, rates, traits.efficiency)
        if node.op in LIGHT:
            accessed, spare = max(accessed - spare, 0), max(spare - accessed, 0)
        elif traits.efficiency.joins_products:
            could = time * traits.efficiency.bandwidth * rates.bandwidth if node.op in PRODUCTS else 0
            spare = max(could - accessed, 0)
        if not inside and not fusion.buffers.isdisjoint(node.outputs):
            time = _kernel_seconds(node, time, accessed, rates, traits)
        costs.kernels.append(time)
    return costs


def _kernel_seconds(node: Node, arithmetic: float, accessed: float, rates: Rates, traits: Traits) -> float:
    bandwidth = traits.efficiency.bandwidth * rates.bandwidth
    if traits.efficiency.writes_last and node.op in PRODUCTS:
        arithmetic += node.outputs[0].bytes / bandwidth
    return _launched(max(arithmetic, accessed / bandwidth), traits)


def _launched(seconds: float, traits: Traits) -> float:
    return seconds + (traits.launch_seconds + min(seconds, traits.ramp_seconds))


def _arithmetic_seconds(node: Node, rates: Rates, efficiency: Efficiency) -> float:
    if node.op in ELEMENTWISE:
        return node.outputs[0].bytes / (ARITHMETIC_OVER_MEMORY * rates.bandwidth)
    if node.op in ATTENTION_READERS:
        return attention_seconds(attention_call(node), rates.bf16_flops, rates.bandwidth, efficiency)
    if node.op not in _MULTIPLYING and not is_kernel(node):
        return 0.0
    flops = node_flops(node)
    if is_kernel(node):
        narrow = any(v.dtype in _NARROW for v in node.inputs)
        return flops / (efficiency.attention * (rates.bf16_flops if narrow else rates.flops))
    narrow = node.inputs[0].dtype in _NARROW
    peak, share = (rates.bf16_flops, efficiency.bf16) if narrow else (rates.flops, efficiency.float32)
    if node.inputs[0].dtype == jnp.float16 and rates.bf16_flops == rates.flops:
        peak *= efficiency.f16_alone
    return flops / (peak * min(share * shape_efficiency(node, flops, efficiency), efficiency.ceiling))
