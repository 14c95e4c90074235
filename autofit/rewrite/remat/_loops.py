"""Recomputation across a differentiated loop.

Differentiating a `scan` gives two scans, joined by residuals that the first stacks and the second reads.
`recompute_bodies` stacks less, and moves part of the first body into the second. A differentiated
`shard_map` is such a pair too, of one step, and so is a `cond` (see `_branches.py`).
"""

import functools
from collections.abc import Callable

from autofit.cost import CostModel
from autofit.graph import BARRIER, Const, Graph, Node, Var, prune, remembered, spanning_ties, with_ties_afresh
from autofit.rewrite.remat._branches import Chooser, move_branches
from autofit.rewrite.remat._cut import pose

# What differentiates to such a pair.
PAIRED = ("scan", "shard_map", "cond")


@remembered
def _residuals(graph: Graph) -> list[tuple[Node, Node, list[Var]]]:
    """Each pair, with the values that the first makes for the second alone."""
    consumers, outputs = graph.consumers(), set(graph.outputs)
    # What the second compares with a value of the first's must stay the first's own.
    outputs.update(spanning_ties(graph))
    found = []
    for first in graph.nodes:
        if first.op not in PAIRED:
            continue
        pairs: dict[Node, list[Var]] = {}
        for v in first.scan_outputs(first.outputs)[1] if first.op == "scan" else first.outputs:
            for second in consumers[v]:
                alike = second.op == first.op and all(u.op == first.op for u in consumers[v])
                alike &= first.op != "cond" or len(consumers[v]) == 1
                if alike and v not in outputs and _is_handed_over(v, first, second):
                    pairs.setdefault(second, []).append(v)
        found += [(first, second, values) for second, values in pairs.items()]
    return found


def _is_handed_over(v: Var, first: Node, second: Node) -> bool:
    """Whether each step, or device, of `second` reads just what the same one of `first` made."""
    if first.op == "scan":
        consts, carry, _ = second.scan_inputs(second.inputs)
        return v not in consts and v not in carry
    if first.op == "cond":
        return first.inputs[0] is second.inputs[0] and len(first.bodies) == len(second.bodies)
    spec = first.params["out_specs"][first.outputs.index(v)]
    same = all(first.params[name] == second.params[name] for name in ("mesh", "newly_manual_axes"))
    return same and all(s == spec for u, s in zip(second.inputs, second.params["in_specs"]) if u is v)


def stacked_bytes(graph: Graph) -> int:
    return sum(v.bytes for _, _, values in _residuals(graph) for v in values)


def rewrite_pairs(
    graph: Graph, rewrite: Callable[[Node, Node, list[Var]], tuple[list[Node], list[Node]]]
) -> Graph:
    """Rewrites each pair once. A node that is in several pairs takes part in its largest."""
    new: dict[Node, list[Node]] = {}
    for first, second, values in sorted(_residuals(graph), key=lambda pair: -sum(v.bytes for v in pair[2])):
        if first not in new and second not in new:
            new[first], new[second] = rewrite(first, second, values)
    return prune(graph.with_nodes(n for node in graph.nodes for n in new.get(node, [node])))


def recompute_bodies(graph: Graph, cost: CostModel, choose: Chooser) -> Graph:
    return rewrite_pairs(graph, functools.partial(move_body, cost=cost, choose=choose))


def move_body(
    first: Node, second: Node, values: list[Var], cost: CostModel, choose: Chooser
) -> tuple[list[Node], list[Node]]:
    if first.op == "scan":
        return _move_scan_body(first, second, values, cost, choose)
    if first.op == "cond":
        inside = functools.partial(recompute_bodies, cost=cost, choose=choose)
        first, second = move_branches(first, second, values, cost, choose, inside)
        return [first], [second]
    return _move_shard_map_body(first, second, values)


def _joined_body(second: Node, made: dict[Var, Var], prologue: list[Node], inputs: list[Var]) -> Graph:
    """The body of `second`, reading `made[v]` where it read its operand `v`."""
    names = {inner: made[outer] for outer, inner in zip(second.inputs, second.body.inputs) if outer in made}
    body = second.body.rewired(names)
    return Graph(inputs, [*prologue, *body.nodes], body.outputs)


def _move_scan_body(
    first: Node, second: Node, values: list[Var], cost: CostModel, choose: Chooser
) -> tuple[list[Node], list[Node]]:
    body, inside = first.body, dict(zip(first.outputs, first.body.outputs))
    consts, _, xs = (dict(part) for part in first.scan_inputs(list(zip(body.inputs, first.inputs))))
    stacks = {
        inner: outer for outer, inner in first.scan_outputs(list(inside.items()))[1] if outer not in values
    }
    stacks.update(xs)

    def size(v: Var) -> int:
        return 0 if v in consts or v in stacks or isinstance(v, Const) else cost.size(v)

    wanted = [inside[v] for v in values]
    problem = pose(body, slice(None), cost.node_seconds(body), wanted, size)
    repeated = with_ties_afresh(body, (body.nodes[n] for n in sorted(choose(problem, body.nodes))))
    made = {v for node in repeated for v in node.outputs}
    read = dict.fromkeys([*wanted, *(v for node in repeated for v in node.inputs)])
    kept = [v for v in read if v not in made and not isinstance(v, Const)]
    fixed, stepped = [v for v in kept if v in consts], [v for v in kept if v not in consts]
    added = {v: v.stacked(first.params["length"]) for v in stepped if v not in stacks}
    stacks.update(added)

    names = {v: v.like() for v in kept}
    inputs = [*(names[v] for v in fixed), *second.body.inputs, *(names[v] for v in stepped)]
    prologue = [node.cloned(names) for node in repeated]
    second = second.replace(
        body=_joined_body(second, {v: names.get(inside[v], inside[v]) for v in values}, prologue, inputs),
        inputs=[*(consts[v] for v in fixed), *second.inputs, *(stacks[v] for v in stepped)],
        params={**second.params, "num_consts": second.params["num_consts"] + len(fixed)},
    )
    body = body.replace(outputs=[*body.outputs, *added])
    return [first.replace(body=body, outputs=[*first.outputs, *added.values()])], [second]


def _move_shard_map_body(first: Node, second: Node, values: list[Var]) -> tuple[list[Node], list[Node]]:
    if not first.repeatable or second.effectful:
        return [first], [second]
    arriving = [v.like() for v in first.body.inputs]
    names = {v: v.like() for v in first.body.inputs}
    cotangents = {v: v.like() for outer, v in zip(second.inputs, second.body.inputs) if outer not in values}
    barrier = second.helper(BARRIER, [*arriving, *cotangents.values()], [*names.values(), *cotangents])
    prologue = [barrier, *(node.cloned(names) for node in first.body.nodes)]
    made = {outer: names.get(v, v) for outer, v in zip(first.outputs, first.body.outputs) if outer in values}
    inputs = [*arriving, *(cotangents.get(v, v) for v in second.body.inputs)]
    moved = second.replace(
        body=_joined_body(second, made, prologue, inputs),
        inputs=[*first.inputs, *second.inputs],
        params={**second.params, "in_specs": (*first.params["in_specs"], *second.params["in_specs"])},
    )
    return [first], [moved]
