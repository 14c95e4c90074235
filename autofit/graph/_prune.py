"""Dead code elimination, through loop carries and `shard_map` bodies."""

from collections.abc import Sequence

from autofit.graph._ir import BARRIER, Graph, Node, Var, pick


def prune(graph: Graph) -> Graph:
    """`graph` without whatever neither its outputs nor its effects need."""
    live: set[Var] = set(graph.outputs)
    nodes = []
    for node in reversed(graph.nodes):
        used = [v in live for v in node.outputs]
        if node.effectful or any(used):
            node = restrict(node, used)
            live.update(node.inputs)
            nodes.append(node)
    return graph.replace(nodes=nodes[::-1])


def restrict(node: Node, used: Sequence[bool]) -> Node:
    """`node`, computing little more than the `used` outputs."""
    if node.op == "scan":
        return _restrict_scan(node, used)
    if node.op == "shard_map":
        assert node.body is not None
        body = prune(node.body.replace(outputs=pick(node.body.outputs, used)))
        read = _inputs_read(body)
        specs = {
            "in_specs": tuple(pick(node.params["in_specs"], read)),
            "out_specs": tuple(pick(node.params["out_specs"], used)),
        }
        return _with_body(node, body, read, used, specs)
    if node.op == BARRIER and not all(used):
        return node.replace(inputs=pick(node.inputs, used), outputs=pick(node.outputs, used))
    return node


def _inputs_read(graph: Graph) -> list[bool]:
    read = {v for node in graph.nodes for v in node.inputs}.union(graph.outputs)
    return [v in read for v in graph.inputs]


def _restrict_scan(node: Node, used: Sequence[bool]) -> Node:
    assert node.body is not None
    carried, stacked = node.scan_outputs(used)
    while True:
        body = prune(node.body.replace(outputs=pick(node.body.outputs, carried + stacked)))
        consts, carry, xs = node.scan_inputs(_inputs_read(body))
        needed = [a or b for a, b in zip(carried, carry)]
        if needed == carried:
            counts = {"num_consts": sum(consts), "num_carry": sum(carried)}
            return _with_body(node, body, consts + carried + xs, carried + stacked, counts)
        carried = needed


def _with_body(node: Node, body: Graph, read: Sequence[bool], used: Sequence[bool], params: dict) -> Node:
    return node.replace(
        inputs=pick(node.inputs, read),
        outputs=pick(node.outputs, used),
        params={**node.params, **params},
        body=body.replace(inputs=pick(body.inputs, read)),
        repeatable=all(inner.repeatable for inner in body.nodes),
    )
