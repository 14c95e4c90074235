"""Recomputation across a differentiated `cond`.

Differentiating a `cond` gives two on one index, joined by residuals. Whichever branch is taken, the two run a
forward and a backward pass back to back. So each pair of branches is laid end to end, treated as any other
graph, and parted again where the forward pass ends. What then crosses is the new residuals.
"""

from collections.abc import Callable, Collection, Sequence

from autofit.cost import CostModel
from autofit.graph import Graph, Node, Var, pick, prune, regions
from autofit.rewrite.remat._blocks import ForwardPass
from autofit.rewrite.remat._cut import Problem
from autofit.rewrite.remat._reruns import with_reruns

# Given a block in numbers and its nodes, the nodes to repeat.
Chooser = Callable[[Problem, Sequence[Node]], frozenset[int]]


def move_branches(
    first: Node,
    second: Node,
    residuals: Collection[Var],
    cost: CostModel,
    choose: Chooser,
    inside: Callable[[Graph], Graph],
) -> tuple[Node, Node]:
    """The pair, with what `choose` picks of each block of the first made again in the second.

    `inside` treats the pairs of loops and of branches that lie within them.
    """
    if not first.repeatable:
        return first, second
    stays = [v not in residuals for v in second.inputs[1:]]
    halves = []
    for there, back in zip(first.bodies, second.bodies):
        ends = {v: end for v, end in zip(first.outputs, there.outputs) if v in residuals}
        names = {inner: ends[v] for v, inner in zip(second.inputs[1:], back.inputs) if v in ends}
        there = there.replace(outputs=[end for v, end in zip(first.outputs, there.outputs) if v not in ends])
        back = back.replace(inputs=pick(back.inputs, stays)).rewired(names)
        outputs = [*back.outputs, *there.outputs]
        joint = inside(prune(Graph([*there.inputs, *back.inputs], [*there.nodes, *back.nodes], outputs)))
        halves.append(_parted(joint, there, back, cost, choose))
    theres, backs, given, taken = zip(*halves)
    first = first.replace(outputs=[v for v in first.outputs if v not in residuals], bodies=theres)
    second = second.replace(
        inputs=[second.inputs[0], *pick(second.inputs[1:], stays), *first.inputs[1:]], bodies=backs
    )
    return regions.handed_over(first, second, given, taken, kind=lambda v: (v.aval, v.sharding))


def _parted(
    joint: Graph, there: Graph, back: Graph, cost: CostModel, choose: Chooser
) -> tuple[Graph, Graph, list[Var], list[Var]]:
    """New branches for `there` and `back`, out of their `joint` graph, and the residuals as each has them."""
    forward = there.producers().keys()
    stops = (i + 1 for i, node in enumerate(joint.nodes) if not forward.isdisjoint(node.outputs))
    turn = max(stops, default=0)
    there = there.replace(nodes=joint.nodes[:turn])
    joint, own = _with_blocks_rerun(joint, turn, cost, choose), there.producers().keys()
    late = [node for node in joint.nodes if own.isdisjoint(node.outputs)]
    outputs = joint.outputs[: len(back.outputs)]
    reads = dict.fromkeys((*(v for node in late for v in node.inputs), *outputs))
    given = [v for v in reads if v in own]
    names = {v: v.like() for v in (*there.inputs, *given)}
    back = Graph([*back.inputs, *(names[v] for v in there.inputs)], late, outputs).rewired(names)
    return there, back, given, [names[v] for v in given]


def _with_blocks_rerun(joint: Graph, turn: int, cost: CostModel, choose: Chooser) -> Graph:
    if not 0 < turn < len(joint.nodes) or not (found := ForwardPass(joint, cost, turn, coarse=True)).blocks:
        return joint
    return with_reruns(found, [(b.due, b.chosen(choose(b.problem, b.nodes))) for b in reversed(found.blocks)])
