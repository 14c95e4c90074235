"""Keeping a wide cotangent out of a loop's carry.

A learned position bias is made once and read by every layer, so the backward loop adds up a cotangent as wide
as the scores. What follows is linear in it, and narrow at the end. So each trip can do that to its own part:

    for layer in layers:                    for layer in layers:
        total += d_scores          ->           d_table += scatter(d_scores)
    d_table = scatter(total)

That work must be in the total's type or a wider one, as the trips are then added up in its type.
"""

import heapq
from collections.abc import Collection, Sequence
from typing import NamedTuple

from jax import lax

from autofit.graph import Const, Graph, Node, Var, closure, in_order, kinds, prune, remembered
from autofit.rewrite.split._known import is_zero
from autofit.rewrite.split._linear import LINEAR
from autofit.rewrite.tiles._find import SMALLEST, WIDER, size

_ADDS = ("add", "add_any")


class _Links(NamedTuple):
    makers: dict[Var, Node]
    readers: dict[Var, list[Node]]
    order: dict[Node, int]
    outputs: frozenset[Var]


@remembered
def _links(graph: Graph) -> _Links:
    """Found once, as a loop over microbatches carries a total for every weight."""
    order = {node: i for i, node in enumerate(graph.nodes)}
    return _Links(graph.producers(), graph.consumers(), order, frozenset(graph.outputs))


@remembered
def with_narrow_carries(graph: Graph) -> Graph:
    graph = graph.with_nodes(node.map_bodies(with_narrow_carries) for node in graph.nodes)
    for scan in [node for node in graph.nodes if node.op == "scan"]:
        for i, total in enumerate(scan.scan_outputs(scan.outputs)[0]):
            if size(total) >= SMALLEST and (narrower := _pushed(graph, scan, i)):
                return with_narrow_carries(narrower)
    return graph


def _only_adds_to(body: Graph, start: Var, end: Var) -> bool:
    (_, readers, _, outputs), v = _links(body), start
    while v not in outputs and len(readers[v]) == 1:
        (node,) = readers[v]
        if node.op not in _ADDS or list(node.inputs).count(v) > 1 or len({u.shape for u in node.inputs}) > 1:
            return False
        (v,) = node.outputs
    return v is end and v is not start and not readers[v] and list(body.outputs).count(v) == 1


def _is_linear(node: Node, reached: set[Var], makers: dict[Var, Node]) -> bool:
    marked = {i for i, v in enumerate(node.inputs) if v in reached}
    if node.op == "mul" or node.op in kinds.PRODUCTS:
        return len(marked) == 1
    if node.op in _ADDS:
        return all(v.shape == node.outputs[0].shape for v in node.inputs)
    linear = set(range(len(node.inputs))[LINEAR.get(node.op, slice(0))])
    return marked <= linear and all(is_zero(node.inputs[i], makers) for i in linear - marked)


def _holds(v: Var, total: Var) -> bool:
    """Whether a sum in the type of `v` has all the bits and the range of one in that of `total`."""
    if not (v.is_float and total.is_float and v.dtype.itemsize > 1):
        return False
    return v.dtype == total.dtype or v.dtype.itemsize > total.dtype.itemsize


def _linear_work(graph: Graph, total: Var) -> tuple[list[Node], list[Var]] | None:
    """The nodes that take `total` down to narrow values, if they are linear in it, and those values."""
    makers, readers, order, outputs = _links(graph)
    wide, nodes, ends = {total}, list[Node](), list[Var]()
    waiting = [order[node] for node in readers[total]]
    while waiting:
        if (node := graph.nodes[heapq.heappop(waiting)]) in nodes[-1:]:
            continue
        if not node.repeatable or not _is_linear(node, wide, makers):
            return None
        if not all(_holds(v, total) for v in node.outputs):
            return None
        nodes.append(node)
        for v in node.outputs:
            if WIDER * size(v) > size(total):
                wide.add(v)
                for reader in readers[v]:
                    heapq.heappush(waiting, order[reader])
            else:
                ends.append(v)
    return (nodes, ends) if ends and wide.isdisjoint(outputs) else None


def _pushed(graph: Graph, scan: Node, position: int) -> Graph | None:
    total, body = scan.outputs[position], scan.body
    init, start = (scan.scan_inputs(values)[1][position] for values in (scan.inputs, body.inputs))
    if not is_zero(init, _links(graph).makers) or not _only_adds_to(body, start, body.outputs[position]):
        return None
    if not (found := _linear_work(graph, total)):
        return None
    nodes, ends = found
    made = {total, *(v for node in nodes for v in node.outputs)}
    factors = [v for node in nodes if node.op not in _ADDS for v in node.inputs if v not in made]
    factors = [v for v in dict.fromkeys(factors) if not isinstance(v, Const)]
    readers = _links(graph).readers
    later = closure(scan.outputs, lambda v: (u for node in readers[v] for u in node.outputs))
    if any(v in later for v in factors) or any(v in ends for node in nodes for v in node.inputs):
        return None
    if _delays_effects(graph, scan, later, factors):
        return None

    # Outside, the work stays for whatever else is added to the total, and the loop's sums join its results.
    is_shared = any(not made.issuperset(node.inputs) for node in nodes if node.op in _ADDS)
    sums, rest = [v.like() if is_shared else v for v in ends], {v: v.like() for v in ends}
    zeros = [scan.helper("zeros", [], [v.like()], aval=v.aval) for v in ends]
    consts, carry, xs = scan.scan_inputs(scan.inputs)
    carried, stacked = scan.scan_outputs(scan.outputs)
    starts = [node.outputs[0] for node in zeros]
    loop = scan.replace(
        inputs=[*factors, *consts, *carry[:position], *starts, *carry[position + 1 :], *xs],
        outputs=[*carried[:position], *sums, *carried[position + 1 :], *stacked],
        params={
            **scan.params,
            "num_consts": len(factors) + len(consts),
            "num_carry": len(carry) - 1 + len(ends),
        },
        body=_with_work(scan, position, nodes, factors, ends),
    )

    def changed(node: Node) -> list[Node]:
        if node is scan:
            return [*zeros, loop]
        if not is_shared:
            return [node] if made.isdisjoint(node.outputs) else []
        joins = [_sum(scan, [rest[v], sums[ends.index(v)]], v) for v in node.outputs if v in rest]
        node = node.rewired({total: init})
        return [node.replace(outputs=[rest.get(v, v) for v in node.outputs]), *joins] if joins else [node]

    return in_order(graph.replace(nodes=[new for node in graph.nodes for new in changed(node)]))


def _delays_effects(graph: Graph, scan: Node, later: Collection[Var], factors: Collection[Var]) -> bool:
    """Whether an effect would lose its turn: `scan`, and all that is `later`, must wait for the `factors`."""
    last = max(
        (i for i, node in enumerate(graph.nodes) if any(v in factors for v in node.outputs)), default=0
    )
    waiting = (node for node in graph.nodes[:last] if node is scan or any(v in later for v in node.inputs))
    return any(node.effectful for node in waiting)


def _sum(like: Node, terms: Sequence[Var], result: Var) -> Node:
    return like.helper("add", terms, [result]).replace(primitive=lax.add_p)


def _with_work(scan: Node, position: int, nodes: list[Node], factors: list[Var], ends: list[Var]) -> Graph:
    """The body of `scan`, which carries `ends` in place of the total at `position`."""
    consts, carry, xs = scan.scan_inputs(scan.body.inputs)
    carried, stacked = scan.scan_outputs(scan.body.outputs)
    names = {v: v.like() for v in factors}
    fixed, body, same = list(names.values()), [], dict[Var, Var]()
    for node in scan.body.nodes:
        if carry[position] in node.inputs:
            (same[node.outputs[0]],) = (v for v in node.inputs if v is not carry[position])
        else:
            body.append(node.rewired(same))
    names[scan.outputs[position]] = same.get(carried[position], carried[position])
    reached = {scan.outputs[position]}
    for node in nodes:
        if node.op in _ADDS and len(own := [v for v in node.inputs if v in reached]) == 1:
            names[node.outputs[0]] = names[own[0]]
        else:
            body.append(node.cloned(names))
        reached.update(node.outputs)
    before, after = ([v.like() for v in ends] for _ in range(2))
    body += [_sum(scan, [a, names[v]], b) for v, a, b in zip(ends, before, after)]
    inputs = [*fixed, *consts, *carry[:position], *before, *carry[position + 1 :], *xs]
    return prune(Graph(inputs, body, [*carried[:position], *after, *carried[position + 1 :], *stacked]))
