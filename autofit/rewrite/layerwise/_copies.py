"""Making a cast or a transpose of an array where it is read, and not once for all its readers.

Mixed precision casts every weight as the step begins. Left so, the whole cast model lies on the device,
beside the weights or in place of those that went to the host.
"""

from collections.abc import Callable, Collection, Mapping

from autofit.graph import Const, Graph, Node, Var, flow, kinds, prune
from autofit.rewrite.layerwise._parts import is_tied

# A longer chain of operations on one array is arithmetic, and no mere copy.
_LONGEST = 4
Chains = Mapping[Var, list[Node]]
# Whether a loop should make its own copy of this constant operand, on every trip.
Enters = Callable[[Node, Var], bool]


def with_copies_by_layer(graph: Graph, arrays: Collection[Var]) -> Graph:
    """A loop that scans a copy of one of `arrays` scans the array itself, and copies one layer at a time."""
    chains = _chains(graph, arrays)
    nodes = (_into_scan(node, chains, arrays, lambda *_: False) for node in graph.nodes)
    return prune(graph.with_nodes(nodes))


def with_copies_sunk(graph: Graph, arrays: Collection[Var], enters: Enters) -> Graph:
    """As `with_copies_by_layer`, and every other reader gets a copy of its own too."""
    chains = _chains(graph, arrays)

    def sunk(node: Node) -> list[Node]:
        node = _into_scan(node, chains, arrays, enters)
        if node.outputs and node.outputs[0] in chains:
            return [node]
        names: dict[Var, Var] = {}
        copies = [n.cloned(names) for v in dict.fromkeys(node.inputs) for n in chains.get(v, ())]
        return [*copies, node.rewired(names)]

    return prune(graph.with_nodes(new for node in graph.nodes for new in sunk(node)))


def with_transposes_folded(graph: Graph, shapes: Collection[tuple[int, ...]]) -> Graph:
    """Products read matrices of these `shapes` as they lie. A loop around `x @ w.T` would store `w.T`."""
    makers = flow(graph).maker

    def folded(node: Node) -> list[Node]:
        for side, v in enumerate(node.inputs) if node.op == "dot_general" else ():
            (*summed,), batch = node.params["dimension_numbers"]
            maker = makers.get(v)
            is_plain = len(v.shape) == 2 and len(summed[side]) == 1 and not batch[side]
            if is_plain and maker and maker.op == "transpose" and maker.inputs[0].shape in shapes:
                summed[side] = (maker.params["permutation"][summed[side][0]],)
                inputs = [maker.inputs[0] if i == side else u for i, u in enumerate(node.inputs)]
                params = {**node.params, "dimension_numbers": (tuple(summed), batch)}
                node = node.replace(inputs=inputs, params=params)
        return [node]

    return prune(graph.expanded(folded))


def _chains(graph: Graph, origins: Collection[Var]) -> Chains:
    """For each value that is made from one of `origins` and from scalars alone, the nodes that make it."""
    chains: dict[Var, list[Node]] = {}
    outputs = set(graph.outputs)
    for node in graph.nodes:
        arrays = [v for v in node.inputs if v.shape]
        if (node.op not in kinds.ELEMENTWISE and node.op not in kinds.VIEWS) or len(arrays) != 1:
            continue
        (source,), result, before = arrays, node.outputs[0], chains.get(arrays[0], [])
        is_copy = (source in origins or 0 < len(before) < _LONGEST) and source.elements == result.elements
        if is_copy and result not in outputs and not result.on_host and not is_tied(graph, node):
            chains[result] = [*before, node]
    return chains


def _into_scan(scan: Node, chains: Chains, origins: Collection[Var], enters: Enters) -> Node:
    if scan.op != "scan" or not scan.bodies:
        return scan
    inputs, inner, prologue, inside = list(scan.inputs), list(scan.body.inputs), list[Node](), []
    consts, _, xs = scan.scan_inputs(range(len(inputs)))
    for i in (*(i for i in consts if enters(scan, inner[i])), *xs):
        nodes = chains.get(inputs[i], [])
        is_closed = all(v.shape or isinstance(v, Const) for node in nodes for v in node.inputs)
        if nodes and is_closed and (i in consts or all(node.op in kinds.ELEMENTWISE for node in nodes)):
            source = next(v for v in nodes[0].inputs if v.shape)
            values = (source, *(node.outputs[0] for node in nodes[:-1]))
            names = {v: v.like() if i in consts else v.unstacked() for v in values} | {inputs[i]: inner[i]}
            prologue += [node.rewired(names).replace(outputs=[names[node.outputs[0]]]) for node in nodes]
            inputs[i], inner[i] = source, names[source]
        if i in consts and inputs[i] in origins:
            inside.append(inner[i])
    body = Graph(inner, [*prologue, *scan.body.nodes], scan.body.outputs) if prologue else scan.body
    return scan.replace(inputs=inputs, body=with_copies_sunk(body, inside, enters) if inside else body)
