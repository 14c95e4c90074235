"""Starting a running sum on the host.

Where a loop updates an array on the host a step at a time, XLA takes the array for scratch, and puts memory
that is not initialised in place of whatever made it. So a stack that is read before it is written must be
filled by a loop of its own.
"""

from autofit.graph import BARRIER, Graph, Node, Var, closure, flow, kinds, prune, regions
from autofit.rewrite.layerwise import new_loop


def with_sums_filled(graph: Graph) -> Graph:
    flat, scans = flow(graph), (node for node in graph.walk() if node.op == "scan" and node.bodies)
    updated = [v for scan in scans for v in regions.overwritten(scan).values() if v.on_host]
    starts = closure(updated, lambda v: [k.source for k in flat.into.get(v, ()) if k.source.shape == v.shape])

    def filled(node: Node) -> list[Node]:
        stacks = [v for v in node.outputs if v in starts and v.on_host]
        is_handed_on = node.bodies or node.op == BARRIER
        stacks = [v for v in stacks if not (is_handed_on and any(k.source.on_host for k in flat.into[v]))]
        made = {v: v.on_device() for v in stacks}
        fill = _fill(node, flat.maker)
        loops = [_filling(node, fill, v) if fill else _copying(node, made[v], v) for v in stacks]
        return [node.replace(outputs=[made.get(v, v) for v in node.outputs]), *loops] if stacks else [node]

    return prune(graph.expanded(filled))


def _fill(node: Node | None, makers: dict[Var, Node]) -> Var | None:
    """The scalar that every entry of the node's result is, if there is one."""
    while node and node.op in kinds.VIEWS:
        node = makers.get(node.inputs[0])
    return node.inputs[0] if node and node.op == "broadcast_in_dim" and not node.inputs[0].shape else None


def _filling(node: Node, fill: Var, stack: Var) -> Node:
    """The barrier keeps the layer from being seen as the same on every trip, and moved out again."""
    first, last, layer, loop = fill.like(), fill.like(), stack.unstacked(), new_loop(node, stack.shape[0])
    nodes = [
        node.helper(BARRIER, [first], [last]),
        node.helper("full", [last], [layer], aval=layer.on_device().aval),
    ]
    return loop.replace(
        body=Graph([first], nodes, [last, layer]),
        inputs=[fill],
        outputs=[fill.like(), stack],
        params={**loop.params, "num_carry": 1},
    )


def _copying(node: Node, source: Var, stack: Var) -> Node:
    old, new = source.unstacked(), stack.unstacked()
    body = Graph([old], [node.helper("copy", [old], [new])], [new])
    return new_loop(node, stack.shape[0]).replace(body=body, inputs=[source], outputs=[stack])
