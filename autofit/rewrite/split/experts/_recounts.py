"""Keeping a layer's sums for each expert, which `jax.checkpoint` has the backward loop make again.

The gradient of a balancing loss reads how many tokens went to each expert. A loop that counts them itself
needs all rows at once. A loop that is handed the counts, stacked by the forward loop, runs on slices.
"""

from collections.abc import Collection

from autofit.graph import Const, Graph, Node, Var, kinds, ties
from autofit.rewrite.split.experts._companions import with_more_values
from autofit.rewrite.split.experts._values import Values

# How far back a sum is traced to values that the forward loop has. A mean of one-hot vectors takes about six.
_MOST_STEPS = 16


def without_recounts(graph: Graph, values: Values, groups: Collection[int]) -> Graph:
    """`values` knows every node of `graph`. `groups` are the numbers of experts."""
    nodes: list[Node] = []
    stacked_by: dict[Var, int] = {}
    for original in graph.nodes:
        node = original.map_bodies(lambda body: without_recounts(body, values, groups))
        if node.op == "scan":
            xs = map(values.origin, node.scan_inputs(node.inputs)[2])
            for i in sorted({stacked_by[v] for v in xs if v in stacked_by}):
                nodes[i], node = _shared(nodes[i], node, values, groups)
            stacked_by.update(dict.fromkeys(node.scan_outputs(node.outputs)[1], len(nodes)))
        nodes.append(node)
    return graph.with_nodes(nodes)


def _is_sum_by_group(node: Node, groups: Collection[int]) -> bool:
    """One sum for each expert, or for each expert and each of a token's choices."""
    if node.op not in ("reduce_sum", "scatter-add"):
        return False
    (out,) = node.outputs
    return any(out.shape[-1:] == (n,) and out.elements <= n * n for n in groups)


def _shared(first: Node, second: Node, values: Values, groups: Collection[int]) -> tuple[Node, Node]:
    """The two loops, with the first stacking those of the second's sums that it is able to make."""
    nodes = list(first.body.nodes)
    at_hand = {values.origin(v): v for v in (*first.body.inputs, *(v for n in nodes for v in n.outputs))}
    out_of_reach: set[Var] = set()

    def in_first(wanted: Var, steps: int) -> Var | None:
        v = values.origin(wanted)
        if isinstance(v, Const) or v in at_hand:
            return at_hand.get(v, v)
        node = values.makers.get(wanted) or values.makers.get(v)
        if steps and v not in out_of_reach and node and (node.op in kinds.LIGHT or node.op == "scatter-add"):
            names = {u: found for u in node.inputs if (found := in_first(u, steps - 1))}
            if names.keys() == set(node.inputs):
                nodes.append(node.cloned(names))
                at_hand.update(zip(map(values.origin, node.outputs), nodes[-1].outputs))
                return at_hand[v]
        out_of_reach.add(v)
        return None

    # Both sides of a tie must come from one copy.
    tied = {v for tie in ties(second.body).values() for v in tie.values}
    kept, given, taken = [], [], []
    for node in second.body.nodes:
        may_move = _is_sum_by_group(node, groups) and tied.isdisjoint(node.outputs)
        if may_move and (made := in_first(node.outputs[0], _MOST_STEPS)):
            stack = made.stacked(first.params["length"])
            given.append((stack, made))
            taken.append((stack, node.outputs[0]))
        else:
            kept.append(node)
    return (
        with_more_values(first.replace(body=first.body.with_nodes(nodes)), (), given),
        with_more_values(second.replace(body=second.body.with_nodes(kept)), taken, ()),
    )
