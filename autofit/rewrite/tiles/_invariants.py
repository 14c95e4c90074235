"""Moving wide values into the loops and branches that read them.

A causal mask is made once, outside the loop over layers, and differentiating a `scan` hoists whatever else
does not change, such as the costs of a transport problem. There they would have to be stored.

`sink_broadcasts` does this for a mere broadcast, which costs nothing to repeat, so every rewrite starts with
it. The recipes here hold arithmetic and products, which only pay for themselves once they are tiled.
"""

from collections.abc import Collection, Mapping

from autofit.graph import (
    BARRIER,
    Const,
    Graph,
    Node,
    Var,
    kinds,
    prune,
    regions,
    remembered,
    tied_values,
)
from autofit.rewrite.tiles._find import SMALLEST, WIDER, size
from autofit.rewrite.tiles._positions import from_positions, masks

# The most operations that are repeated on every trip to make one value.
_LONGEST = 96


@remembered
def with_invariants_inside(graph: Graph) -> Graph:
    if not any(node.bodies for node in graph.nodes):
        return graph
    recipes = _Recipes(graph)
    return prune(graph.with_nodes(_moved(node, recipes) if node.bodies else node for node in graph.nodes))


class _Recipes:
    def __init__(self, graph: Graph) -> None:
        self.once = tied_values(graph)
        # A mask reaches a checkpointed loop through a barrier. Its copy in the loop needs none.
        self.before_barriers: dict[Var, Var] = {}
        nodes = []
        for node in graph.nodes:
            nodes.append(node := node.rewired(self.before_barriers))
            if node.op == BARRIER:
                pairs = zip(node.outputs, node.inputs)
                self.before_barriers.update(
                    (u, v) for u, v in pairs if size(v) >= SMALLEST and u not in self.once
                )
        graph = graph.with_nodes(nodes)
        self.makers, self.positional, self.masks = graph.producers(), from_positions(graph), masks(graph)
        self.order = {node: i for i, node in enumerate(graph.nodes)}

    def __call__(self, v: Var, carried: Collection[int]) -> list[Node]:
        """The nodes that make `v` from far smaller values, if it is wide beside the `carried` sizes."""
        is_mask = v in self.positional and not (v.is_float and v.shape)  # Or what one is built from.
        beside = max((other for other in carried if other != size(v)), default=0)
        if not (is_mask or v in self.masks) and size(v) < max(SMALLEST, WIDER * beside):
            return []
        nodes, stack = set[Node](), [v]
        while stack:
            u = stack.pop()
            if u in self.positional or (WIDER * size(u) > size(v) and not u.is_literal):
                node = self.makers.get(u)
                if node is None and v in self.masks and u.dtype == bool:  # A part that is given whole.
                    continue
                if node is None or node.op not in kinds.LIGHT | kinds.PRODUCTS or len(nodes) > _LONGEST:
                    return []
                stack += [] if node in nodes else node.inputs
                nodes.add(node)
        return [] if any(u in self.once for node in nodes for u in node.outputs) else list(nodes)


def _moved(node: Node, recipes: _Recipes) -> Node:
    if node.op == "scan":
        first, count, counted = 0, node.params["num_consts"], "num_consts"
    elif node.op == "while":
        first, count, counted = node.params["cond_nconsts"], node.params["body_nconsts"], "body_nconsts"
    elif node.op == "cond":
        first, count, counted = 1, len(node.inputs) - 1, ""
    else:
        return node.map_bodies(with_invariants_inside)
    fixed = [recipes.before_barriers.get(v, v) for v in node.inputs[first : first + count]]
    carried = set(map(size, regions.rule(node).carried(node)))
    found = {i: nodes for i, v in enumerate(fixed) if (nodes := recipes(v, carried)) or v.is_literal}
    if found:
        nodes = sorted({n for recipe in found.values() for n in recipe}, key=recipes.order.__getitem__)
        made = {v for n in nodes for v in n.outputs}
        sources = list(
            {v: None for n in nodes for v in n.inputs if v not in made and not isinstance(v, Const)}
        )
        wanted = {i: fixed[i] for i in found}
        is_test = [node.op == "while", *[False] * len(node.bodies)]
        node = node.replace(
            inputs=[*node.inputs[:first], *sources, *node.inputs[first:]],
            params={**node.params, counted: count + len(sources)} if counted else node.params,
            bodies=tuple(
                body if test else _making(body, sources, nodes, wanted)
                for body, test in zip(node.bodies, is_test)
            ),
        )
    return node.map_bodies(with_invariants_inside)


def _making(body: Graph, sources: list[Var], nodes: list[Node], wanted: Mapping[int, Var]) -> Graph:
    """`body` takes `sources` first, and makes from them the inputs at the `wanted` positions."""
    names = {v: v.like() for v in sources}
    inputs, prologue = [*names.values(), *body.inputs], [node.cloned(names) for node in nodes]
    made = {body.inputs[i]: names.get(v, v) for i, v in wanted.items()}
    rest = [node.rewired(made) for node in body.nodes]
    return prune(Graph(inputs, [*prologue, *rest], [made.get(v, v) for v in body.outputs]))
