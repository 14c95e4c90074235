"""Recomputation by name: one rule for every block, as `jax.checkpoint(policy=...)` would apply it."""

from collections.abc import Callable, Sequence

import jax

from autofit.cost import CostModel
from autofit.graph import Graph, Node, holds_gradient, is_tiled, kinds, remembered
from autofit.rewrite.remat._blocks import ForwardPass, turns
from autofit.rewrite.remat._cut import Problem, min_cut
from autofit.rewrite.remat._loops import PAIRED, Chooser, recompute_bodies
from autofit.rewrite.remat._reruns import with_reruns

NAMES = (
    "elementwise",
    "blocks",
    "nothing_saveable",
    "everything_saveable",
    "dots_saveable",
    "checkpoint_dots",
    "dots_with_no_batch_dims_saveable",
    "checkpoint_dots_with_no_batch_dims",
)


def _elementwise(problem: Problem, nodes: Sequence[Node]) -> frozenset[int]:
    seconds = [time if node.op in kinds.LIGHT else float("inf") for node, time in zip(nodes, problem.seconds)]
    return min_cut(problem._replace(seconds=tuple(seconds)), float("inf"))


def _following(saveable: Callable[..., bool]) -> Chooser:
    def choose(problem: Problem, nodes: Sequence[Node]) -> frozenset[int]:
        def repeats(n: int) -> bool:
            node = nodes[n]
            return node.primitive is None or not saveable(
                node.primitive, *(v.aval for v in node.inputs), **node.params
            )

        return problem.closure(repeats)

    return choose


@remembered
def by_name(graph: Graph, cost: CostModel, name: str) -> Graph:
    policy = "nothing_saveable" if name == "blocks" else name
    choose = _elementwise if name == "elementwise" else _following(getattr(jax.checkpoint_policies, policy))

    def inside(body: Graph) -> Graph:
        return by_name(body, cost, name) if holds_gradient(body) else body

    graph = graph.with_nodes(node if is_tiled(node) else node.map_bodies(inside) for node in graph.nodes)
    graph = recompute_bodies(graph, cost, choose)
    if not graph.nodes:
        return graph
    # These follow the policy inside. Where that keeps nothing, a branch is also repeated with its block.
    treated = set(PAIRED) - {"cond"} if policy == "nothing_saveable" else set(PAIRED)
    *hinted, peak = turns(graph, cost.profile(graph))
    # Later passes go first, so that the positions of the earlier ones still hold.
    for turn in sorted(hinted or [peak], reverse=True):
        forward = ForwardPass(graph, cost, turn, coarse=True)
        if blocks := forward.blocks[:-1] or forward.blocks:
            reruns = [
                (b.due, [n for n in b.chosen(choose(b.problem, b.nodes)) if n.op not in treated])
                for b in blocks
            ]
            graph = with_reruns(forward, reversed(reruns))
    return graph
