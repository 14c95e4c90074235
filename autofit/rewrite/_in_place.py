"""The last step: a loop that overwrites a stack carries it, and reads and writes one layer on each trip.

    for i in layers:
        new = update(stack[i], ...)
        new, carry = optimization_barrier((new, carry))
        stack[i] = new

Without the barrier XLA cannot tell that the old layer has been read by then, and copies the whole stack.
"""

import jax
import numpy as np

from autofit.graph import (
    BARRIER,
    OVERWRITE,
    Const,
    Graph,
    Node,
    Var,
    closure,
    is_tiled,
    kinds,
    prune,
    regions,
)


def overwrites_stacks(graph: Graph) -> bool:
    return any(node.op == OVERWRITE for node in graph.walk())


def in_place(graph: Graph) -> Graph:
    if not overwrites_stacks(graph):
        return graph
    graph = _after_readers(graph)
    graph = graph.expanded(lambda node: [_carrying(node) if node.op == "scan" and node.bodies else node])
    return prune(_guarded(graph))


def _after_readers(graph: Graph) -> Graph:
    """Makes each loop that overwrites a table wait for whatever else reads it. XLA would copy the table."""
    graph = graph.with_nodes(node.map_bodies(_after_readers) for node in graph.nodes)
    for loop in [node for node in graph.nodes if is_tiled(node) and overwrites_stacks(node.bodies[-1])]:
        graph = _waiting(graph, graph.producers()[loop.outputs[0]])
    return graph


def _waiting(graph: Graph, loop: Node) -> Graph:
    makers, at = graph.producers(), graph.nodes.index(loop)
    needed = closure([loop], lambda node: (makers[v] for v in node.inputs if v in makers))
    (consts, carry, xs), nodes = loop.scan_inputs(loop.inputs), []
    latest, tables = dict(zip(carry, carry)), {v: {v} for v in carry}
    for node in graph.nodes[:at]:
        read = {table for v in node.inputs for table in tables.get(v, ())}
        if node.op == BARRIER:
            tables.update({u: tables[v] for v, u in zip(node.inputs, node.outputs) if v in tables})
        elif read and (
            node.op in kinds.ELEMENTWISE or node.op in kinds.VIEWS
        ):  # It is fused into its readers.
            tables.setdefault(node.outputs[0], read)
        elif read and node.outputs and node not in needed:
            made, held = [v.like() for v in node.outputs], {v: v.like() for v in carry if v in read}
            barrier = node.helper(
                BARRIER, [*made, *map(latest.__getitem__, held)], [*node.outputs, *held.values()]
            )
            nodes += [node.replace(outputs=made), barrier]
            latest.update(held)
            continue
        nodes.append(node)
    loop = loop.replace(inputs=[*consts, *map(latest.__getitem__, carry), *xs])
    return graph.replace(nodes=[*nodes, loop, *graph.nodes[at + 1 :]])


def _carrying(loop: Node) -> Node:
    if not (replaced := regions.overwritten(loop)):
        return loop
    consts, carry, xs = loop.scan_inputs(list(zip(loop.inputs, loop.body.inputs)))
    ends, ys = loop.scan_outputs(list(zip(loop.outputs, loop.body.outputs)))
    length = loop.params["length"]
    numbers = Const(jax.core.ShapedArray((length,), np.int32), np.arange(length, dtype=np.int32))
    step, stacks = numbers.unstacked(), {v: v.like() for v in replaced.values()}
    reads = [loop.helper("take_step", [stacks[v], step], [inner]) for v, inner in xs if v in stacks]
    writes = {
        v: loop.helper("put_step", [stacks[replaced[v]], inner, step], [v.like()])
        for v, inner in ys
        if v in replaced
    }
    carried = [(replaced[v], stacks[replaced[v]]) for v in writes]
    operands = [*consts, *carry, *carried, (numbers, step), *(pair for pair in xs if pair[0] not in stacks)]
    results = [*ends, *((v, node.outputs[0]) for v, node in writes.items())]
    results += [pair for pair in ys if pair[0] not in writes]
    return loop.replace(
        body=Graph(
            [v for _, v in operands], [*reads, *loop.body.nodes, *writes.values()], [v for _, v in results]
        ),
        inputs=[v for v, _ in operands],
        outputs=[v for v, _ in results],
        params={**loop.params, "num_carry": len(carry) + len(carried)},
    )


def _guarded(graph: Graph) -> Graph:
    """Puts the barrier in place of each body's marks. Remat may have made its loop carry the stacks."""
    graph = graph.with_nodes(node.map_bodies(_guarded) for node in graph.nodes)
    marks = [node for node in graph.nodes if node.op == OVERWRITE]
    if not marks:
        return graph
    names = {node.outputs[0]: node.inputs[0] for node in marks}
    writes = [node for node in graph.nodes if node.op == "put_step" and node.outputs[0] in graph.outputs]
    nodes = [node.rewired(names) for node in graph.nodes if node.op != OVERWRITE and node not in writes]
    writes, outputs = [node.rewired(names) for node in writes], [names.get(v, v) for v in graph.outputs]
    made = {v for node in nodes for v in node.outputs}
    # A layer from the host is read once, as it is fetched, and nothing may stand between it and its stack.
    made = {v for v in made if not v.on_host}
    ends = [v for v in dict.fromkeys([*(node.inputs[1] for node in writes), *outputs]) if v in made]
    readers = graph.replace(nodes=nodes).consumers()
    stacks = {node.inputs[0]: node.inputs[1] for node in writes if not node.inputs[0].on_host}

    held: dict[Var, Var] = {}
    for stack, new in stacks.items():
        after = closure([stack], lambda v: (u for node in readers[v] for u in node.outputs))
        # A sum's old layer is read by its new one alone, which XLA writes as it reads.
        if others := [v for v in ends if v in after and v is not new]:
            held.update({v: v.like() for v in (*others, new) if v in made and v not in held})
    barrier = [marks[0].helper(BARRIER, list(held), list(held.values()))] if held else []
    return Graph(
        graph.inputs,
        [*nodes, *barrier, *(n.rewired(held) for n in writes)],
        [held.get(v, v) for v in outputs],
    )
