"""Automatic mixed precision.

Products take bfloat16 and accumulate in float32. Everything else still computes in float32, but two kinds
of activation are stored in bfloat16: a product's result, and whatever waits for the backward pass.
Weight gradients, statistics and the optimizer are never rounded.
"""

from autofit.graph import Graph, Phase, prune
from autofit.rewrite.bf16._narrower import Narrower
from autofit.rewrite.bf16._roles import Roles


def to_bf16(graph: Graph) -> Graph:
    roles = Roles()
    roles.find_products(graph, Phase.OUTSIDE)
    if not roles.products:
        return graph
    roles.find_feeders(graph)
    roles.find_activations(graph)
    roles.find_protected(graph)
    return prune(Narrower(roles, graph, {}).result((), graph.nodes[-1]))
