"""Which products may be narrowed, and which values may be rounded."""

import dataclasses
from collections.abc import Iterable, Sequence

import jax.numpy as jnp
import numpy as np

from autofit.graph import BARRIER, Graph, Node, Phase, Var, holds_gradient, inner_graphs, kinds, phase

WIDE, NARROW = np.dtype(np.float32), np.dtype(jnp.bfloat16)
_SENSITIVE = {"eq", "ne", "exp", "exp2", "log", "log1p", "rsqrt"}


def _is_short_float(v: Var) -> bool:
    return v.dtype is not None and jnp.issubdtype(v.dtype, jnp.floating) and v.dtype.itemsize < 4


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


def _update(graph: Graph, sides: dict[Node, Phase]) -> set[Node]:
    """The nodes outside any gradient that read one, or that none needs."""
    inside = {
        node
        for node in graph.nodes
        if sides[node] is not Phase.OUTSIDE
        or any(map(holds_gradient, [node.body] if node.body else inner_graphs(node)))
    }
    needed: set[Var] = set()
    update = set()
    for node in reversed(graph.nodes):
        if not inside or node in inside or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
        else:
            update.add(node)
    gradients: set[Var] = set()
    for node in graph.nodes:
        if node not in inside and gradients.intersection(node.inputs):
            update.add(node)
        if node in update or (node in inside and sides[node] is not Phase.FORWARD):
            gradients.update(node.outputs)
    return update


@dataclasses.dataclass
class Roles:
    """What each node and value is to the model.

    Attributes:
      sides: Whether a node belongs to a forward or a backward pass.
      products: The products to narrow.
      update: The nodes that turn gradients into new weights and state.
      feeders: The values that reach a narrowed product. A weight's gradient does not.
      activations: The values that come from one, other than through a reduction.
      protected: What goes into a product that is left alone, or a backward operation that rounding breaks.
    """

    sides: dict[Node, Phase] = dataclasses.field(default_factory=dict)
    products: set[Node] = dataclasses.field(default_factory=set)
    update: set[Node] = dataclasses.field(default_factory=set)
    feeders: set[Var] = dataclasses.field(default_factory=set)
    activations: set[Var] = dataclasses.field(default_factory=set)
    protected: set[Var] = dataclasses.field(default_factory=set)

    def find_products(self, graph: Graph, around: Phase) -> None:
        chosen = _cast_by_user(graph.nodes, True), _cast_by_user(reversed(graph.nodes), False)
        self.sides.update({node: max(around, phase(node), key=lambda p: p.value) for node in graph.nodes})
        self.update |= _update(graph, self.sides)
        for node in graph.nodes:
            if node in self.update:
                continue
            if node.body is not None:
                self.find_products(node.body, self.sides[node])
            elif node.op in kinds.PRODUCTS:
                if (
                    _is_plain(node)
                    and chosen[0].isdisjoint(node.inputs)
                    and chosen[1].isdisjoint(node.outputs)
                ):
                    self.products.add(node)
                else:
                    self.protected.update(node.inputs)

    def find_feeders(self, graph: Graph) -> None:
        for node in reversed(graph.nodes):
            if node in self.update:
                continue
            if node.body is not None:
                _carry_over(self.feeders, node.outputs, node.body.outputs)
                for _ in range(2):
                    self.find_feeders(node.body)
                    _carry_over(self.feeders, _carry(node), node.body.outputs)
                _carry_over(self.feeders, node.body.inputs, node.inputs)
            elif node.op == BARRIER:
                _carry_over(self.feeders, node.outputs, node.inputs)
            elif node in self.products or not self.feeders.isdisjoint(node.outputs):
                self.feeders.update(node.inputs)

    def find_activations(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node in self.update:
                continue
            if node.body is not None:
                _carry_over(self.activations, node.inputs, node.body.inputs)
                for _ in range(2):
                    self.find_activations(node.body)
                    _carry_over(self.activations, node.body.outputs, _carry(node))
                _carry_over(self.activations, node.body.outputs, node.outputs)
            elif node.op == BARRIER:
                _carry_over(self.activations, node.inputs, node.outputs)
            elif node.op in kinds.PRODUCTS:
                self.activations.update(node.outputs if node in self.products else ())
            elif not node.op.startswith("reduce_") or node.op.startswith("reduce_window"):
                self.activations.update(() if self.activations.isdisjoint(node.inputs) else node.outputs)

    def find_protected(self, graph: Graph) -> None:
        """A custom rule or a checkpoint may redo part of the forward pass, and count on the same operands.

        If only one side is rounded, `x == max` fails, `exp(x - max)` overflows and `1 - p` becomes zero.
        """
        for node in reversed(graph.nodes):
            if node.body is not None:
                _carry_over(self.protected, node.outputs, node.body.outputs)
                self.find_protected(node.body)
                _carry_over(self.protected, node.body.inputs, node.inputs)
            elif node.op in (BARRIER, "broadcast_in_dim") or node.op in kinds.VIEWS:
                _carry_over(self.protected, node.outputs, node.inputs)
            elif self.sides.get(node) is Phase.BACKWARD and node.op in kinds.ELEMENTWISE:
                if node.op in _SENSITIVE or node.outputs[0] in self.protected:
                    self.protected.update(node.inputs)
                elif node.op == "div":
                    self.protected.add(node.inputs[1])

    def may_round(self, v: Var) -> bool:
        return v.dtype == WIDE and v in self.activations and v in self.feeders and v not in self.protected


def _carry(node: Node) -> Sequence[Var]:
    return node.scan_inputs(node.body.inputs)[1] if node.op == "scan" and node.body else ()


def _carry_over(marked: set[Var], sources: Sequence[Var], sinks: Sequence[Var]) -> None:
    marked.update([sink for source, sink in zip(sources, sinks) if source in marked])
