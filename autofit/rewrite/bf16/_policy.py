"""Which products may be narrowed, and which values may be rounded."""

from collections.abc import Iterable, Sequence

import jax.numpy as jnp
import numpy as np

from autofit.graph import (
    BARRIER,
    Graph,
    Node,
    Phase,
    Var,
    flow,
    kinds,
    phase,
    restrict,
    roles,
    single_copies,
    ties,
)
from autofit.rewrite.attention import BACKWARD

WIDE, NARROW = np.dtype(np.float32), np.dtype(jnp.bfloat16)
_SENSITIVE = {"eq", "ne", "exp", "exp2", "log", "log1p", "rsqrt"}


def _is_short_float(v: Var) -> bool:
    return v.is_float and v.dtype.itemsize < WIDE.itemsize


def _cast_by_user(nodes: Iterable[Node], forward: bool) -> set[Var]:
    """The values between a cast of the user's and the nearest product: they chose float32 for these."""
    marked: set[Var] = set()
    for node in nodes:
        near, far = (node.inputs, node.outputs) if forward else (node.outputs, node.inputs)
        cast = node.op == "convert_element_type" and _is_short_float(near[0])
        if node.op == BARRIER:
            marked.update(b for a, b in zip(near, far) if a in marked)
        elif cast or (node.op in kinds.LIGHT and marked.intersection(near)):
            marked.update(v for v in far if v.shape)
    return marked


def _is_plain(product: Node) -> bool:
    """An outer product gains nothing, and is often positions times frequencies, which rounding ruins."""
    if product.op == "dot_general":
        (summed, _), _ = product.params["dimension_numbers"]
        if all(product.inputs[0].shape[d] == 1 for d in summed) and phase(product) is not Phase.BACKWARD:
            return False
    return product.params["precision"] is None and all(
        v.dtype == WIDE for v in (*product.inputs, *product.outputs)
    )


class Policy:
    """What the rewrite may do to each node and value of one graph.

    Attributes:
      phases: The pass that each node belongs to.
      entered: The nodes whose bodies are rewritten too.
      products: The products to narrow.
      activations: The values that come from one, other than through a reduction.
      operands: The values that reach one. A weight's gradient does not.
      protected: What goes into a product that is left alone, or an operation that rounding breaks.
      once: The values that may not be made a second time.
      ties: The decisions whose sides may not be rounded apart.
    """

    def __init__(self, graph: Graph) -> None:
        self.phases, self._update = roles(graph).phases, roles(graph).update
        self.entered: set[Node] = set()
        self.products: set[Node] = set()
        self.once, self.ties = single_copies(graph), ties(graph)
        left_alone = [v for product in self._find_products(graph) for v in product.inputs]
        flat, products = flow(graph), self.products
        self.operands = flat.upstream(
            (v for node in products for v in node.inputs),
            lambda node: () if node in self._update else node.inputs,
        )
        self.activations = flat.downstream((v for node in products for v in node.outputs), self._passes_on)
        fragile = (v for node in graph.walk() for v in self._fragile_operands(node))
        self.protected = flat.upstream((*left_alone, *self.once, *fragile), self._protected_operands)

    def may_round(self, v: Var) -> bool:
        return v.dtype == WIDE and v in self.activations and v in self.operands and v not in self.protected

    def _find_products(self, graph: Graph) -> list[Node]:
        """Notes the products to narrow, and returns the model's others."""
        after_cast, before_cast = (
            _cast_by_user(graph.nodes, True),
            _cast_by_user(reversed(graph.nodes), False),
        )
        others = []
        for node in graph.nodes:
            if node in self._update:
                continue
            if node.bodies and (node.op != "while" or self._counts_its_trips(node)):
                self.entered.add(node)
                others += [product for body in node.bodies for product in self._find_products(body)]
            elif node.op in kinds.PRODUCTS:
                chosen = not after_cast.isdisjoint(node.inputs) or not before_cast.isdisjoint(node.outputs)
                (others.append if chosen or not _is_plain(node) else self.products.add)(node)
        return others

    def _counts_its_trips(self, loop: Node) -> bool:
        """Whether no product in a `while` bears on its test. One that runs to a tolerance might never end.

        One in a backward pass retraces such a loop's steps, and must come to the same values.
        """
        if self.phases[loop] is Phase.BACKWARD:
            return False
        deciding = restrict(loop, [False] * len(loop.outputs))
        inside = (node for body in deciding.bodies for node in body.walk())
        return not any(node.op in kinds.PRODUCTS for node in inside)

    def _passes_on(self, node: Node) -> bool:
        """Whether what `node` makes of an activation is one too."""
        is_statistic = node.op.startswith("reduce_") and not node.op.startswith("reduce_window")
        return not (is_statistic or node.op in kinds.PRODUCTS or node in self._update)

    def _is_backward_arithmetic(self, node: Node) -> bool:
        return self.phases[node] is Phase.BACKWARD and node.op in kinds.ELEMENTWISE

    def _fragile_operands(self, node: Node) -> Sequence[Var]:
        """A custom rule or a checkpoint may redo part of the forward pass, and count on the same operands.

        If only one side is rounded, `x == max` fails, `exp(x - max)` overflows and `1 - p` becomes zero.
        """
        if node.op == BACKWARD:
            return node.inputs
        if not self._is_backward_arithmetic(node):
            return ()
        if node.op in _SENSITIVE or node in self.ties:
            return node.inputs
        return node.inputs[1:] if node.op == "div" else ()

    def _protected_operands(self, node: Node) -> Sequence[Var]:
        moves = node.op == "broadcast_in_dim" or node.op in kinds.VIEWS
        return node.inputs if moves or self._is_backward_arithmetic(node) else ()
