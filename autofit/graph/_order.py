"""Putting a graph in the order that a memory-aware scheduler would run it."""

from autofit.graph._ir import Graph, Node, Var
from autofit.graph._source import Phase, phase
from autofit.graph.kinds import LIGHT


def reorder(graph: Graph) -> Graph:
    """Moves metrics and weight updates up to where their operands appear.

    They are written after the gradient, so in source order they seem to hold on to the logits and to
    every weight's gradient until the end.
    """
    nodes = [n.replace(body=reorder(n.body)) if n.body else n for n in graph.nodes]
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

    after_gradient = False
    for i, node in enumerate(nodes):
        side = phase(node)
        after_gradient |= side is Phase.BACKWARD
        if not after_gradient or side is not Phase.OUTSIDE or node.op not in LIGHT or node.effectful:
            place(node, i)
        elif places := [position[v] for v in node.inputs if v in position]:
            place(node, max(places))
        else:
            floating.update(dict.fromkeys(node.outputs, node))
    for v in graph.outputs:
        if v in floating:
            place(floating[v], len(nodes))
    return graph.replace(nodes=[node for slot in slots for node in slot])
