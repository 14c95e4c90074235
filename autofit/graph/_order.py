"""Putting nodes in an order that can run, and in the one that a memory-aware scheduler would pick."""

import heapq
import itertools

from autofit.graph._ir import Graph, Node, Var
from autofit.graph._prune import prune
from autofit.graph._roles import roles
from autofit.graph.kinds import LIGHT


def in_order(graph: Graph) -> Graph:
    """`graph`, pruned, with each node put off until its operands are made. Effects keep their order."""
    nodes = graph.nodes
    maker = {v: i for i, node in enumerate(nodes) for v in node.outputs}
    needs = [{maker[v] for v in node.inputs if v in maker} for node in nodes]
    for earlier, later in itertools.pairwise(i for i, node in enumerate(nodes) if node.effectful):
        needs[later].add(earlier)
    waiting: list[list[int]] = [[] for _ in nodes]
    for i, needed in enumerate(needs):
        for j in needed:
            waiting[j].append(i)
    ready, ordered = [i for i, needed in enumerate(needs) if not needed], []
    while ready:
        ordered.append(nodes[i := heapq.heappop(ready)])
        for j in waiting[i]:
            needs[j].remove(i)
            if not needs[j]:
                heapq.heappush(ready, j)
    assert len(ordered) == len(nodes)
    return prune(graph.replace(nodes=ordered))


def reorder(graph: Graph) -> Graph:
    """Moves metrics and weight updates up to where their operands appear.

    They are written after the gradient, so in source order they seem to hold on to the logits and to
    every weight's gradient until the end.
    """
    return _reordered(graph, roles(graph).update)


def _reordered(graph: Graph, update: set[Node]) -> Graph:
    nodes = [n if n in update else n.map_bodies(lambda body: _reordered(body, update)) for n in graph.nodes]
    position: dict[Var, int] = {}
    floating: dict[Var, Node] = {}  # Cheap functions of the inputs alone: they go where first needed.
    slots: list[list[Node]] = [[] for _ in range(len(nodes) + 1)]

    def place(node: Node, at: int) -> None:
        stack = [node]
        while stack:
            waiting = [floating[v] for v in stack[-1].inputs if v in floating]
            if waiting:
                stack.append(waiting[0])
                continue
            ready = stack.pop()
            # A floating operand may have been put down further on, for another reader.
            at = max([at, *(position.get(v, 0) for v in ready.inputs)])
            slots[at].append(ready)
            for v in ready.outputs:
                floating.pop(v, None)
                position[v] = at

    for i, node in enumerate(nodes):
        if node not in update or node.op not in LIGHT or node.effectful:
            place(node, i)
        elif places := [position[v] for v in node.inputs if v in position]:
            place(node, max(places))
        else:
            floating.update(dict.fromkeys(node.outputs, node))
    for v in graph.outputs:
        if v in floating:
            place(floating[v], len(nodes))
    return graph.with_nodes(node for slot in slots for node in slot)
