"""Writing recomputation into a graph.

Each rerun reads its inputs through one `optimization_barrier`, which stops XLA from merging it with the
first run. The values just made by the backward pass go through the same barrier: without them, XLA is
free to start the rerun early, and the memory comes back.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from autofit import _compat as compat
from autofit.graph import BARRIER, OVERWRITE, Const, Graph, Node, Var, prune, ties, with_ties_afresh
from autofit.rewrite.remat._blocks import ForwardPass
from autofit.rewrite.remat._cut import may_repeat


def with_reruns(forward: ForwardPass, reruns: Iterable[tuple[int, Sequence[Node]]]) -> Graph:
    """Runs each list of nodes again, just before the node at the given position."""
    graph = forward.graph
    due = defaultdict(list)
    for position, repeated in reruns:
        due[position].append([node for node in repeated if may_repeat(graph, node)])
    last_use = {v: i for i, node in enumerate(graph.nodes) for v in node.inputs}
    last_use.update(dict.fromkeys(graph.outputs, len(graph.nodes)))
    fusion = forward.cost.fusion(graph)

    def is_anchor(v: Var, position: int) -> bool:
        """A barrier stores its operands, so leave out what would otherwise stay fused and small."""
        stored = sum(root.bytes for root in fusion.roots[v])
        return last_use.get(v, 0) >= position and 0 < v.bytes <= stored and not compat.is_ref(v.aval)

    nodes = list(graph.nodes[: forward.turn])
    free = {
        v: node for v, node in forward.free.items() if may_repeat(graph, node) and node not in ties(graph)
    }
    latest: dict[Var, Var] = {}
    recent = [v for node in graph.nodes[forward.blocks[-1].start : forward.turn] for v in node.outputs]
    recent = [v for v in recent if forward.first_late_use.get(v) == forward.turn]
    for i in range(forward.turn, len(graph.nodes)):
        for repeated in due.get(i, ()):
            recent = [v for v in recent if is_anchor(v, i)]
            nodes += _rerun(with_ties_afresh(graph, repeated), recent, free, latest)
        if i in due:
            recent = [v for v in recent if v in latest and last_use[v] < len(graph.nodes)]
        nodes += [node.rewired(latest) for node in with_ties_afresh(graph, [graph.nodes[i]])]
        if graph.nodes[i].op != OVERWRITE:  # Behind a barrier, its result would lose its place in the stack.
            recent += graph.nodes[i].outputs
    outputs = [v if v in forward.born else latest.get(v, v) for v in graph.outputs]
    return prune(graph.replace(nodes=nodes, outputs=outputs))


def _rerun(
    repeated: Sequence[Node], anchors: list[Var], free: dict[Var, Node], latest: dict[Var, Var]
) -> list[Node]:
    ordered: dict[Node, None] = {}

    def add(node: Node) -> None:
        for v in node.inputs:
            if v in free and free[v] not in ordered:
                add(free[v])
        ordered[node] = None

    for node in repeated:
        add(node)
    made = {v for node in ordered for v in node.outputs}
    inputs = [v for node in ordered for v in node.inputs if v not in made and not isinstance(v, Const)]
    held = list(dict.fromkeys([*inputs, *(v for v in anchors if v not in made)]))
    if not ordered:
        return []
    names = {v: v.like() for v in held}
    barrier = next(iter(ordered)).helper(BARRIER, [latest.get(v, v) for v in held], list(names.values()))
    clones = [node.cloned(names) for node in ordered]
    latest.update({v: names[v] for v in (*made, *anchors)})
    return [barrier, *clones]
