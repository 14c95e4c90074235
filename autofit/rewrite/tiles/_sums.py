"""Adding up many large products one at a time.

Under LoRA the cotangent of attention's input is a sum of six products. XLA makes that sum one kernel, and so
holds all six at once. Once hidden layers are in tiles, that is a step's peak. A barrier after each addition
leaves the running sum and one product:

    total = a @ u + b @ v + c @ w + ...        ->        total = barrier(barrier(a @ u + b @ v) + c @ w) + ...
"""

from collections import Counter

from autofit.graph import BARRIER, Graph, Node, Var, kinds
from autofit.rewrite.tiles._find import SMALLEST, size

# With up to this many, as for a plain query, key and value, a barrier would spare nothing.
_FEW_PRODUCTS = 3


def with_sums_in_turn(graph: Graph) -> Graph:
    graph = graph.with_nodes(node.map_bodies(with_sums_in_turn) for node in graph.nodes)
    readers, products, partial = graph.consumers(), Counter[Var](), set[Var]()
    sums = [node for node in graph.nodes if node.op in ("add", "add_any") and size(*node.outputs) >= SMALLEST]
    products.update(node.outputs[0] for node in graph.nodes if node.op in kinds.PRODUCTS)

    def terms(node: Node) -> list[Var]:
        return [v for v in dict.fromkeys(node.inputs) if v in products and len(readers[v]) == 1]

    for node in sums:
        products[node.outputs[0]] = sum(products[v] for v in terms(node))
    for node in reversed(sums):
        if products[node.outputs[0]] > _FEW_PRODUCTS or node.outputs[0] in partial:
            partial.update(v for v in terms(node) if products[v] > 1)

    def held(node: Node) -> list[Node]:
        if partial.isdisjoint(node.outputs):
            return [node]
        made = [v.like() for v in node.outputs]
        return [node.replace(outputs=made), node.helper(BARRIER, made, node.outputs)]

    return graph.with_nodes(new for node in graph.nodes for new in held(node))
