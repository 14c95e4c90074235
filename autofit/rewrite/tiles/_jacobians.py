"""Finding per-example gradients that meet in a product, as `J @ J.T` does in a natural gradient.

However `J` was made, flattened, joined or centred, each of its rows follows from one example. So its set is
all that has that axis on the way to it, the network's two passes included.

Nothing here affects results.
"""

from collections.abc import Collection, Iterator

from autofit import _compat as compat
from autofit.graph import Graph, Node, Phase, Var, closure, kinds, phase, remembered, single_copies
from autofit.graph.axes import Axis
from autofit.graph.batch import Follower, Labels
from autofit.rewrite.tiles._find import PER_EXAMPLE, SMALLEST, WIDER, Wide, can_be_tiled, size


@remembered
def find_jacobians(graph: Graph) -> dict[Wide, Labels]:
    """The sets of per-example gradients in `graph` itself, each with where its examples lie."""
    # An optimizer's products, as in Muon, are of gradients no larger than the weights.
    least = WIDER * max(map(size, graph.inputs), default=0)
    products = [node for node in graph.nodes if node.op == "dot_general" and phase(node) is Phase.OUTSIDE]
    if all(size(v) < least for node in products for v in node.inputs):
        return {}
    finder = _Finder(graph, products)
    found: dict[Wide, Labels] = {}
    for node, side in finder.sides:
        v = node.inputs[side]
        if size(v) >= least and not any(v in labels.axes for labels in finder.tried):
            found.update(finder.around(node, side))
    return found


def is_kept(product: Node, side: int, labels: Labels) -> bool:
    """Whether the examples of one operand of `product` make an axis of its result that the other lacks."""
    summed, batch = product.params["dimension_numbers"]
    axis = labels.of(product.inputs[side])
    return axis is not None and axis.dim not in (*summed[side], *batch[side])


def _is_differentiated(node: Node) -> bool:
    return phase(node) is not Phase.OUTSIDE


class _Finder:
    def __init__(self, graph: Graph, products: list[Node]) -> None:
        # The differentiated work, and the light work that follows from it.
        self.makers: dict[Var, Node] = {}
        for node in graph.nodes:
            follows = node.op in kinds.LIGHT and any(v in self.makers for v in node.inputs)
            if follows or _is_differentiated(node):
                self.makers.update(dict.fromkeys(node.outputs, node))
        self.nodes = list(dict.fromkeys(self.makers.values()))
        self.graph, self.tried = graph, list[Labels]()
        paired = [node for node in products if all(v in self.makers for v in node.inputs)]
        self.sides = [(node, side) for node in paired for side in (0, 1)]

    def around(self, product: Node, side: int) -> Iterator[tuple[Wide, Labels]]:
        """The set of one operand of `product`, if that holds per-example gradients."""
        if (labels := self._examples(product, side)) is None:
            return
        self.tried.append(labels)
        sides = [(node, i) for node, i in self.sides if is_kept(node, i, labels)]
        values = self._values([node.inputs[i] for node, i in sides], labels)
        readers = [node for node in self.nodes if any(v in values for v in node.inputs)]
        heavy = [node for node in readers if node.op in kinds.PRODUCTS]
        # The forward pass sums over a layer's width, as in the factors of K-FAC, and never over examples.
        if any(phase(node) is Phase.FORWARD and node.outputs[0] not in labels.axes for node in heavy):
            return
        if not any("vmap" in compat.transforms(self.makers[v].source) for v in values):
            return
        values.update(dict.fromkeys(self._broadcasts(values, labels)))
        operands = {node: node.inputs[i] for node, i in sides if node.inputs[i] in values}
        width = sum(map(size, operands.values()))
        edge = max(size(node.outputs[0]) for node, _ in sides)
        if width >= max(SMALLEST, WIDER * edge):
            # The network's own values are made for each tile too, and may be the larger part.
            inside = sum(size(node.outputs[0]) for node in heavy if node.outputs[0] in values)
            yield Wide(tuple(values), PER_EXAMPLE, max(width, inside), edge, convolves=False), labels

    def _examples(self, product: Node, side: int) -> Labels | None:
        """The axis that `product` keeps of an operand, and that reaches furthest.

        It is plain in some value on the way there, but may then be joined with another, as real and
        imaginary parts are.
        """

        def largest_operand(v: Var) -> list[Var]:
            node = self.makers[v]
            operands = [u for u in node.inputs if u in self.makers]
            return [] if _is_differentiated(node) else [max(operands, key=size)]

        follower, found = Follower(self.graph.replace(nodes=self.nodes)), list[Labels]()
        for v in closure([product.inputs[side]], largest_operand):
            for dim, length in enumerate(v.shape):
                if length > 1 and not any(labels.of(v) == Axis(dim) for labels in found):
                    found.append(follower.labels([(v, Axis(dim))]))
        kept = [labels for labels in found if is_kept(product, side, labels)]
        return max(kept, key=lambda labels: (labels.covered_bytes(), labels.rows), default=None)

    def _values(self, operands: list[Var], labels: Labels) -> dict[Var, None]:
        """What `operands` are made from, back to the examples themselves, and what is made from them."""
        stored = self._stored()

        def is_loose(v: Var) -> bool:
            return v in self.makers and labels.of(v) is not None and v not in stored

        def behind(v: Var) -> Iterator[Var]:
            for u in filter(is_loose, self.makers[v].inputs):
                # One number for each example, such as its weight, is read as it is.
                if (
                    _is_differentiated(self.makers[u])
                    if _is_differentiated(self.makers[v])
                    else u.elements > labels.rows
                ):
                    yield u

        values = closure(filter(is_loose, operands), behind)
        for node in self.nodes:
            taken = max((v.elements for v in node.inputs if v in values), default=0)
            if taken > labels.rows and not _is_differentiated(node) and node.op not in kinds.REDUCTIONS:
                values.update(dict.fromkeys(filter(is_loose, node.outputs)))
        return values

    def _broadcasts(self, values: Collection[Var], labels: Labels) -> list[Var]:
        """What is spread out for `values` alone, as the mask and the zero of `where(is_real, J, 0)` are."""
        readers = self.graph.consumers()
        spread = [node.outputs[0] for node in self.graph.nodes if node.op == "broadcast_in_dim"]
        loose = [v for v in spread if v not in self.makers and labels.of(v) and v.elements > labels.rows]
        inside = [v for v in loose if all(u in values for node in readers[v] for u in node.outputs)]
        return [v for v in inside if v not in self.graph.outputs]

    def _stored(self) -> set[Var]:
        """What exists in full whatever is tiled, and what must not be computed twice."""
        stored, once = set(self.graph.outputs), single_copies(self.graph)
        for node in self.graph.nodes:
            is_layers = node.op == "scan" and node.repeatable and _is_differentiated(node)
            if not (is_layers or can_be_tiled(node)):
                stored.update(node.inputs, node.outputs)
            elif not once.isdisjoint(node.outputs):
                stored.update(node.outputs)
        return stored
