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
from autofit.rewrite.remat._cut import unrepeatable


def with_reruns(forward: ForwardPass, reruns: Iterable[tuple[int, Sequence[Node]]]) -> Graph:
    """Runs each list of nodes again, just before the node at the given position."""
    graph, turn, end = forward.graph, forward.turn, len(forward.graph.nodes)
    fusion, once, tied = forward.cost.fusion(graph), unrepeatable(graph), ties(graph)
    last_use = forward.last_use | dict.fromkeys(graph.outputs, end)
    free = {v: node for v, node in forward.free.items() if node not in once and node not in tied}
    due = defaultdict(list)
    for position, repeated in reruns:
        due[position].append([node for node in repeated if node not in once])

    def is_anchor(v: Var, position: int) -> bool:
        """A barrier stores its operands, so leave out what would otherwise stay fused and small."""
        if last_use.get(v, 0) < position or compat.is_ref(v.aval):
            return False
        return 0 < v.bytes <= sum(root.bytes for root in fusion.roots[v])

    nodes = list(graph.nodes[:turn])
    latest: dict[Var, Var] = {}
    recent = [v for node in graph.nodes[forward.blocks[-1].start : turn] for v in node.outputs]
    recent = [v for v in recent if forward.first_late_use.get(v) == turn]
    # The blank that a loop fills is made after any rerun which that loop waits for.
    blanks = {
        n.outputs[0]: n for n in graph.nodes[turn:] if n.is_blank and last_use.get(n.outputs[0], end) < end
    }
    for i, node in enumerate(graph.nodes[turn:], turn):
        if i in due:
            for repeated in due[i]:
                recent = [v for v in recent if is_anchor(v, i)]
                nodes += _rerun(with_ties_afresh(graph, repeated), recent, free, latest)
            recent = [v for v in recent if v in latest and last_use[v] < end]
        if not blanks.keys().isdisjoint(node.outputs):
            continue
        nodes += [blanks.pop(v) for v in dict.fromkeys(node.inputs) if v in blanks]
        nodes += [new.rewired(latest) for new in (tied[node].afresh() if node in tied else [node])]
        if node.op != OVERWRITE:  # Behind a barrier, its result would lose its place in the stack.
            recent += node.outputs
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
