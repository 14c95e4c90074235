"""Automatic mixed precision.

Products take bfloat16 and accumulate in float32. Everything else still computes in float32, but two kinds
of activation are stored in bfloat16: a product's result, and whatever waits for the backward pass.
Weight gradients, statistics and the optimizer are never rounded.
"""

import dataclasses
from collections.abc import Iterable, Sequence

import jax.numpy as jnp
import numpy as np

from autofit.graph import BARRIER, Graph, Node, Phase, Var, holds_gradient, kinds, phase, prune

_WIDE, _NARROW = np.dtype(np.float32), np.dtype(jnp.bfloat16)


def to_bf16(graph: Graph) -> Graph:
    roles = _Roles()
    roles.find_products(graph, Phase.OUTSIDE)
    if not roles.products:
        return graph
    roles.find_feeders(graph)
    roles.find_activations(graph)
    roles.find_protected(graph)
    return prune(_Narrower(roles, graph, {}).result((), graph.nodes[-1]))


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


@dataclasses.dataclass
class _Roles:
    """What each node and value is to the model.

    Attributes:
      sides: Whether a node belongs to a forward or a backward pass.
      products: The products to narrow.
      update: The nodes that turn gradients into new weights and state.
      feeders: The values that reach a narrowed product. A weight's gradient does not.
      activations: The values that come from one, other than through a reduction.
      protected: What goes into a product that is left alone, or into a backward pass's test of equality.
    """

    sides: dict[Node, Phase] = dataclasses.field(default_factory=dict)
    products: set[Node] = dataclasses.field(default_factory=set)
    update: set[Node] = dataclasses.field(default_factory=set)
    feeders: set[Var] = dataclasses.field(default_factory=set)
    activations: set[Var] = dataclasses.field(default_factory=set)
    protected: set[Var] = dataclasses.field(default_factory=set)

    def find_products(self, graph: Graph, around: Phase) -> None:
        chosen = _cast_by_user(graph.nodes, True), _cast_by_user(reversed(graph.nodes), False)
        gradients: set[Var] = set()
        for node in graph.nodes:
            side = self.sides[node] = max(around, phase(node), key=lambda p: p.value)
            differentiates = node.body is not None and holds_gradient(node.body)
            if side is Phase.OUTSIDE and not differentiates and gradients.intersection(node.inputs):
                self.update.add(node)
            elif node.body is not None:
                self.find_products(node.body, side)
            elif node.op in kinds.PRODUCTS:
                plain = node.params["precision"] is None and all(
                    v.dtype == _WIDE for v in (*node.inputs, *node.outputs)
                )
                if plain and chosen[0].isdisjoint(node.inputs) and chosen[1].isdisjoint(node.outputs):
                    self.products.add(node)
                else:
                    self.protected.update(node.inputs)
            if side is Phase.BACKWARD or differentiates or node in self.update:
                gradients.update(node.outputs)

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
        """A custom rule may find a maximum's place by equality, which fails if only one side is rounded."""
        for node in reversed(graph.nodes):
            if node.body is not None:
                _carry_over(self.protected, node.outputs, node.body.outputs)
                self.find_protected(node.body)
                _carry_over(self.protected, node.body.inputs, node.inputs)
            elif node.op in (BARRIER, "broadcast_in_dim") or node.op in kinds.VIEWS:
                _carry_over(self.protected, node.outputs, node.inputs)
            elif node.op in ("eq", "ne") and self.sides.get(node) is Phase.BACKWARD:
                self.protected.update(node.inputs)

    def may_round(self, v: Var) -> bool:
        return v.dtype == _WIDE and v in self.activations and v in self.feeders and v not in self.protected


def _carry(node: Node) -> Sequence[Var]:
    return node.scan_inputs(node.body.inputs)[1] if node.op == "scan" and node.body else ()


def _carry_over(marked: set[Var], sources: Sequence[Var], sinks: Sequence[Var]) -> None:
    marked.update([sink for source, sink in zip(sources, sinks) if source in marked])


class _Narrower:
    """Rewrites one graph. `given` are the inputs that now arrive in bfloat16."""

    def __init__(self, roles: _Roles, graph: Graph, given: dict[Var, Var]) -> None:
        self.roles, self.graph, self.given = roles, graph, given
        self.consumers, self.makers = graph.consumers(), graph.producers()
        self.nodes: list[Node] = []
        self.narrow = dict(given)
        self.sources: dict[Var, Var] = {}
        self.narrow_only = set(given)  # No float32 version of these is kept.
        self.waiting: set[Var] = set()  # The backward pass reads the bfloat16 version of these.

    def result(self, narrow_outputs: Sequence[bool], owner: Node) -> Graph:
        """Casts of the outputs are attributed to `owner`."""
        for node in self.graph.nodes:
            if node in self.roles.products:
                self.product(node)
            elif node.body is not None and node not in self.roles.update:
                self.call(node)
            else:
                self.nodes.append(node.replace(inputs=[self.wide(v, node) for v in node.inputs]))
            for v in node.outputs:
                if source := self.single_source(v, node):
                    self.sources[v] = source
                elif v not in self.narrow and self.waits(v, node):
                    self.waiting.add(v)
                    self.narrowed(v, node)
        narrow = set(np.flatnonzero(narrow_outputs))
        outputs = [
            self.narrowed(v, owner) if i in narrow else self.wide(v, owner, exact=True)
            for i, v in enumerate(self.graph.outputs)
        ]
        return Graph([self.given.get(v, v) for v in self.graph.inputs], self.nodes, outputs)

    def single_source(self, v: Var, node: Node) -> Var | None:
        """The one stored product that `v` is a cheap function of, as a softmax's exponentials are.

        XLA makes such a value again from the product when it is needed, so rounding it would save nothing,
        unless a backward product has it stored in any case.
        """
        roles = self.roles
        if any(n in roles.products and roles.sides[n] is Phase.BACKWARD for n in self.consumers[v]):
            return None
        large = [u for u in node.inputs if u.elements == v.elements and u in roles.activations]
        found = {u if u in self.narrow_only else self.sources.get(u) for u in large}
        cheap = node.op in kinds.ELEMENTWISE or node.op in kinds.VIEWS
        return found.pop() if cheap and len(found) == 1 else None

    def waits(self, v: Var, node: Node) -> bool:
        sides = self.roles.sides
        late = any(sides[reader] is Phase.BACKWARD and reader.body is None for reader in self.consumers[v])
        return late and sides[node] is Phase.FORWARD and self.roles.may_round(v)

    def cast(self, v: Var, dtype: np.dtype, node: Node) -> Var:
        result = v.like(dtype=dtype, weak_type=False)
        self.nodes.append(node.helper("convert_element_type", [v], [result], new_dtype=dtype))
        return result

    def narrowed(self, v: Var, node: Node) -> Var:
        if v not in self.narrow:
            self.narrow[v] = self.cast(v, _NARROW, node)
        return self.narrow[v]

    def wide(self, v: Var, reader: Node, exact: bool = False) -> Var:
        late = not exact and v in self.waiting and self.roles.sides[reader] is Phase.BACKWARD
        return self.cast(self.narrow[v], _WIDE, reader) if late or v in self.narrow_only else v

    def is_weight(self, v: Var) -> bool:
        maker = self.makers.get(v)
        if maker is not None:
            return maker.op in kinds.VIEWS | {"rev"} and self.is_weight(maker.inputs[0])
        return v not in self.roles.activations and v not in self.given

    def product(self, node: Node) -> None:
        weights = [self.is_weight(v) for v in node.inputs]
        operands = [v if weight else self.narrowed(v, node) for v, weight in zip(node.inputs, weights)]
        if self.roles.sides[node] is Phase.BACKWARD and sum(weights) == 1:
            # XLA would merge this cast with the forward one, and keep a second copy of the model alive.
            held = [v.like() for v in operands]
            self.nodes.append(node.helper(BARRIER, operands, held))
            operands = held
        operands = [self.cast(v, _NARROW, node) if weight else v for v, weight in zip(operands, weights)]
        self.nodes.append(
            node.replace(inputs=operands, params={**node.params, "preferred_element_type": _WIDE})
        )
        (out,) = node.outputs
        if self.roles.may_round(out):
            self.narrowed(out, node)
            self.narrow_only.add(out)

    def call(self, node: Node) -> None:
        """A loop stacks its residuals in bfloat16, and the backward loop reads them so."""
        assert node.body is not None
        looping = node.op == "scan"
        fixed = len(node.inputs) - len(node.scan_inputs(node.inputs)[2]) if looping else len(node.inputs)
        arriving = [i >= fixed and v in self.narrow_only for i, v in enumerate(node.inputs)]
        given = {
            v: v.like(dtype=_NARROW, weak_type=False) for v, mark in zip(node.body.inputs, arriving) if mark
        }
        inputs = [self.narrow[v] if mark else self.wide(v, node) for v, mark in zip(node.inputs, arriving)]

        def is_residual(i: int, v: Var) -> bool:
            readers = self.consumers[v]
            back = all(n.op == "scan" and self.roles.sides[n] is Phase.BACKWARD for n in readers)
            return looping and i >= node.params["num_carry"] and back and self.roles.may_round(v)

        leaving = [is_residual(i, v) and v not in self.graph.outputs for i, v in enumerate(node.outputs)]
        stored = {v: v.like(dtype=_NARROW, weak_type=False) for v, mark in zip(node.outputs, leaving) if mark}
        body = _Narrower(self.roles, node.body, given).result(
            leaving, node.body.nodes[-1] if node.body.nodes else node
        )
        self.nodes.append(
            node.replace(inputs=inputs, outputs=[stored.get(v, v) for v in node.outputs], body=body)
        )
        self.narrow.update(stored)
        self.narrow_only.update(stored)
