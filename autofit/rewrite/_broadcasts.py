"""Moving broadcasts back into the loops that JAX hoisted them out of.

Differentiating a `scan` moves whatever does not change between steps out of it. For an attention mask that
is a broadcast as large as the scores, which then has to be stored, where in the body it would be fused.
"""

from autofit.graph import Graph, Node, Var, kinds, prune, remembered

_CHEAP = kinds.VIEWS | {"broadcast_in_dim", "convert_element_type"}
# A value is worth making again on every trip if its source is at most this share of it.
_MUCH_SMALLER = 1 / 2


@remembered
def sink_broadcasts(graph: Graph) -> Graph:
    if not any(node.bodies for node in graph.nodes):
        return graph
    makers = graph.producers()
    return prune(graph.with_nodes(_sunk(node, makers) if node.bodies else node for node in graph.nodes))


def _expansion(v: Var, makers: dict[Var, Node]) -> list[Node]:
    """The nodes, in order, that blow something much smaller up into `v`."""
    chain, source = [], v
    while (node := makers.get(source)) and len(node.inputs) == 1 and node.op in _CHEAP:
        chain.append(node)
        source = node.inputs[0]
        if source.elements <= _MUCH_SMALLER * v.elements:
            return chain[::-1]
    return []


def _sunk(loop: Node, makers: dict[Var, Node]) -> Node:
    if loop.op != "scan":
        return loop.map_bodies(sink_broadcasts)
    inputs, body = list(loop.inputs), loop.body
    inner, prologue = list(body.inputs), []
    for i in range(loop.params["num_consts"]):
        if chain := _expansion(inputs[i], makers):
            names = {(source := chain[0].inputs[0]): source.like()}
            prologue += [node.cloned(names) for node in chain]
            prologue[-1] = prologue[-1].replace(outputs=[inner[i]])
            inputs[i], inner[i] = source, names[source]
    if prologue:
        loop = loop.replace(inputs=inputs, body=Graph(inner, [*prologue, *body.nodes], body.outputs))
    return loop.map_bodies(sink_broadcasts)
