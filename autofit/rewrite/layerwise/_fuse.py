"""Using each layer's gradient up in the loop that makes it, wherever that spares the stack of them."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence

from autofit.graph import (
    Const,
    Graph,
    Node,
    Phase,
    Program,
    Var,
    holds_gradient,
    is_read,
    kinds,
    phase,
    regions,
)
from autofit.rewrite.layerwise._groups import Group, groups, why_outside
from autofit.rewrite.layerwise._join import joined

# For each of a graph's outputs, the position of the input whose memory it takes, if any.
Aliases = Mapping[int, int]


def donations(program: Program) -> Aliases:
    """As `jax.jit` pairs them: each output takes the first donated input of its type that is left."""
    graph, spare = program.graph, defaultdict[object, deque[int]](deque)
    for i, (v, argument, read) in enumerate(zip(graph.inputs, program.arguments, is_read(graph))):
        if argument.donated and read:
            spare[v.shape, v.dtype, v.on_host].append(i)
    queues = (spare[v.shape, v.dtype, v.on_host] for v in graph.outputs)
    return {i: queue.popleft() for i, queue in enumerate(queues) if queue}


def fused(graph: Graph, aliases: Aliases, only_sums: bool = False) -> Graph:
    """With `only_sums`, a gradient is added to a running sum in its loop, and nothing else moves."""
    graph = graph.with_nodes(_inside(graph, node, aliases, only_sums) for node in graph.nodes)
    # A loop's body is rebuilt when it takes a group in, but keeps the values that it had.
    makers, readers = graph.producers(), graph.consumers()
    for stacks in [node.scan_outputs(node.outputs)[1] for node in graph.nodes if is_over_layers(node)]:
        loop = next((makers[v] for v in stacks if v in makers), None)
        if loop and (changed := _with_consumers(graph, loop, readers, aliases, only_sums)) is not graph:
            graph, makers, readers = changed, changed.producers(), changed.consumers()
    return graph


def is_over_layers(node: Node) -> bool:
    return node.op == "scan" and bool(node.bodies) and node.params["length"] > 1


def _inside(graph: Graph, node: Node, aliases: Aliases, only_sums: bool) -> Node:
    if not node.bodies or node.op == "cond":
        return node
    inner = body_aliases(graph, node, aliases)
    return node.map_bodies(lambda body: fused(body, inner, only_sums) if body is node.bodies[-1] else body)


def body_aliases(graph: Graph, node: Node, aliases: Aliases) -> Aliases:
    """Those of a loop's or a `shard_map`'s body, given those of the graph around it."""
    rule = regions.rule(node)
    if rule.is_loop:
        positions = {operand: i for i, operand in enumerate(rule.operands(node)[-1])}
        return {i: positions[operand] for i, operand in enumerate(rule.carry(node))}
    outer = {graph.outputs[o]: graph.inputs[i] for o, i in aliases.items()}
    return {i: node.inputs.index(outer[v]) for i, v in enumerate(node.outputs) if outer.get(v) in node.inputs}


def _with_consumers(
    graph: Graph, loop: Node, readers: Mapping[Var, list[Node]], aliases: Aliases, only_sums: bool
) -> Graph:
    outputs = set(graph.outputs)
    made = [v for v in loop.scan_outputs(loop.outputs)[1] if v not in outputs]
    made = [v for v in made if not any(map(_is_of_the_model, readers[v]))]
    if not made:
        return graph
    # What else reads the state that is overwritten, such as a norm of the weights, must move in with it.
    shapes = {v.shape for v in made}
    found = groups(graph, loop, [*made, *(v for v in graph.inputs if v.shape in shapes)])
    replaces, makers = replacements(graph, loop, found, aliases), graph.producers()

    def saves(group: Group) -> bool:
        spared = [v for v in made if v in group.taken and all(node in group.slicings for node in readers[v])]
        stored = [v for v in group.given if v not in outputs and v not in replaces]
        stored += [v for v in group.taken if v in makers and makers[v].op in kinds.FUSIBLE]
        if only_sums and (len(group.given) != 1 or not replaces.keys() >= set(group.given)):
            return False
        return sum(v.bytes for v in spared) > sum(v.bytes for v in stored)

    chosen = list(filter(saves, found))
    return joined(graph, loop, chosen, replaces) if chosen else graph


def _is_of_the_model(node: Node) -> bool:
    """Whether it is a loop or a branch of a gradient, such as the one that a forward loop's stacks go to."""
    return bool(node.bodies) and (phase(node) is not Phase.OUTSIDE or any(map(holds_gradient, node.bodies)))


def why_not_fused(graph: Graph) -> str:
    """Why `fused` leaves `graph` as it is."""
    weights = {v.shape for v in graph.inputs}
    for inside in (graph, *(body for node in graph.walk() if node.op != "cond" for body in node.bodies)):
        for loop in (n for n in inside.nodes if is_over_layers(n) and phase(n) is Phase.BACKWARD):
            made = [v for v in loop.scan_outputs(loop.outputs)[1] if v.shape in weights]
            if why := why_outside(inside, loop, made):
                return why
    return (
        "No backward `scan` makes a stack of gradients that the update then uses up. Unrolled layers need no "
        "rewrite, and a gradient that is returned, or summed over microbatches, is held whole anyway"
    )


def replacements(graph: Graph, loop: Node, found: Sequence[Group], aliases: Aliases) -> dict[Var, Var]:
    """For the groups' results, the operands whose memory they can take."""
    paired = {graph.outputs[o]: graph.inputs[i] for o, i in aliases.items()}
    readers, lasting = graph.consumers(), {*graph.inputs, *graph.outputs, *loop.outputs}
    replaces = {}

    def dying(group: Group) -> Iterable[Var]:
        for v in group.taken:
            if v not in lasting and not isinstance(v, Const) and all(n in group.slicings for n in readers[v]):
                yield v

    for group in found:
        spare = list(dying(group))
        for v in group.given:
            alike = [u for u in spare if (u.shape, u.dtype, u.on_host) == (v.shape, v.dtype, v.on_host)]
            if v in paired:
                replaces[v] = paired[v]
            elif alike and v not in lasting:
                replaces[v] = alike[0]
                spare.remove(alike[0])
    return replaces


def accumulated_in_place(graph: Graph) -> Graph:
    """A split step, with each layer's gradient added to its running sum inside the backward loop."""
    return fused(graph, {}, only_sums=True)
