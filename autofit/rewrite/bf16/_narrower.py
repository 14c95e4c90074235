"""Writing the casts into a graph."""

from collections.abc import Sequence

import numpy as np

from autofit.graph import BARRIER, Graph, Node, Phase, Var, kinds, regions
from autofit.rewrite.bf16._policy import NARROW, WIDE, Policy


class Narrower:
    """Rewrites one graph. `given` are the inputs that now arrive in bfloat16."""

    def __init__(self, policy: Policy, graph: Graph, given: dict[Var, Var]) -> None:
        self.policy, self.graph, self.given = policy, graph, given
        self.consumers, self.makers = graph.consumers(), graph.producers()
        self.nodes: list[Node] = []
        self.narrow = dict(given)
        self.sources: dict[Var, Var] = {}  # The backward pass makes each key again from its source.
        self.remade: dict[Var, Var] = {}
        self.narrow_only = set(given)  # No float32 version of these is kept.
        self.waiting: set[Var] = set()  # The backward pass reads the bfloat16 version of these.
        self.wide_outputs: set[Var] = set()

    def result(self, narrow_outputs: Sequence[bool], owner: Node) -> Graph:
        """Casts of the outputs are attributed to `owner`."""
        narrow = set(np.flatnonzero(narrow_outputs))
        self.wide_outputs = {v for i, v in enumerate(self.graph.outputs) if i not in narrow}
        for node in self.graph.nodes:
            if node in self.policy.products:
                self.product(node)
            elif node in self.policy.entered:
                self.call(node)
            else:
                self.nodes.append(node.replace(inputs=[self.wide(v, node) for v in node.inputs]))
            for v in node.outputs:
                if source := self.single_source(v, node):
                    self.sources[v] = source
                elif v not in self.narrow and self.waits(v, node):
                    self.waiting.add(v)
                    # Without the barrier XLA may put the cast off, and keep the float32 value.
                    self.narrow[v] = self.held(self.narrowed(v, node), node)
        outputs = [
            self.narrowed(v, owner) if i in narrow else self.wide(v, owner, exact=True)
            for i, v in enumerate(self.graph.outputs)
        ]
        return Graph([self.given.get(v, v) for v in self.graph.inputs], self.nodes, outputs)

    def single_source(self, v: Var, node: Node) -> Var | None:
        """The one stored value that `v` is a cheap function of, as an activation is of its product."""
        policy = self.policy
        is_cheap = (node.op in kinds.ELEMENTWISE or node.op in kinds.VIEWS) and node not in policy.ties
        if policy.phases[node] is not Phase.FORWARD or not is_cheap or v in policy.once:
            return None
        if any(n in policy.products and policy.phases[n] is Phase.BACKWARD for n in self.consumers[v]):
            return None  # It is stored in any case.
        large = [u for u in node.inputs if u.elements == v.elements and u in policy.activations]
        found = {u if u in self.narrow_only or u in self.waiting else self.sources.get(u) for u in large}
        source = found.pop() if len(found) == 1 else None
        # The forward pass read a waiting value unrounded, so only what is not sensitive to that may follow.
        gentle = node.op in ("add", "sub", "mul") or node.op in kinds.VIEWS
        return source if source in self.narrow_only or (gentle and policy.may_round(v)) else None

    def waits(self, v: Var, node: Node) -> bool:
        is_residual = self.policy.phases[node] is Phase.FORWARD and any(map(self.is_late, self.consumers[v]))
        return is_residual and self.policy.may_round(v)

    def is_late(self, reader: Node) -> bool:
        """Whether `reader` is a step of the backward pass, and not a whole loop of it."""
        return self.policy.phases[reader] is Phase.BACKWARD and reader not in self.policy.entered

    def cast(self, v: Var, dtype: np.dtype, node: Node) -> Var:
        result = v.like(dtype=dtype, weak_type=False)
        self.nodes.append(node.helper("convert_element_type", [v], [result], new_dtype=dtype))
        return result

    def narrowed(self, v: Var, node: Node) -> Var:
        if v not in self.narrow:
            self.narrow[v] = self.cast(v, NARROW, node)
        return self.narrow[v]

    def wide(self, v: Var, reader: Node, exact: bool = False) -> Var:
        backward = not exact and self.is_late(reader)
        if backward and v in self.sources:
            return self.again(v, reader)
        late = backward and v in self.waiting
        return self.cast(self.narrow[v], WIDE, reader) if late or v in self.narrow_only else v

    def held(self, v: Var, node: Node) -> Var:
        self.nodes.append(node.helper(BARRIER, [v], [v.like()]))
        return self.nodes[-1].outputs[0]

    def again(self, v: Var, reader: Node) -> Var:
        """`v`, made from its source. The barrier keeps XLA from using the forward pass's float32 value."""
        if v not in self.remade:
            if v in self.sources:
                maker, source = self.makers[v], self.sources[v]
                inputs = [
                    self.again(u, reader) if self.sources.get(u, u) is source else self.wide(u, reader)
                    for u in maker.inputs
                ]
                self.nodes.append(maker.replace(inputs=inputs, outputs=[v.like()], source=reader.source))
            else:
                self.cast(self.held(self.narrow[v], reader), WIDE, reader)
            self.remade[v] = self.nodes[-1].outputs[0]
        return self.remade[v]

    def is_weight(self, v: Var) -> bool:
        maker = self.makers.get(v)
        if maker is not None:
            return maker.op in kinds.VIEWS | {"rev"} and self.is_weight(maker.inputs[0])
        return v not in self.policy.activations and v not in self.given

    def product(self, node: Node) -> None:
        weights = [self.is_weight(v) for v in node.inputs]
        operands = [v if weight else self.narrowed(v, node) for v, weight in zip(node.inputs, weights)]
        if self.policy.phases[node] is Phase.BACKWARD and sum(weights) == 1:
            # XLA would merge this cast with the forward one, and keep a second copy of the model alive.
            held = [v.like() for v in operands]
            self.nodes.append(node.helper(BARRIER, operands, held))
            operands = held
        operands = [self.cast(v, NARROW, node) if weight else v for v, weight in zip(operands, weights)]
        self.nodes.append(
            node.replace(inputs=operands, params={**node.params, "preferred_element_type": WIDE})
        )
        (out,) = node.outputs
        if self.policy.may_round(out):
            self.narrowed(out, node)
            self.narrow_only.add(out)

    def call(self, node: Node) -> None:
        """A `scan` or a `cond` leaves its residuals in bfloat16, and its backward twin reads them so."""
        first_taken, first_left = _residuals_start(node)
        arriving = [i >= first_taken and v in self.narrow_only for i, v in enumerate(node.inputs)]
        inputs = [self.narrow[v] if mark else self.wide(v, node) for v, mark in zip(node.inputs, arriving)]

        def is_residual(i: int, v: Var) -> bool:
            readers = self.consumers[v]
            back = all(n.op == node.op and self.policy.phases[n] is Phase.BACKWARD for n in readers)
            return i >= first_left and back and self.policy.may_round(v)

        leaving = [is_residual(i, v) and v not in self.wide_outputs for i, v in enumerate(node.outputs)]
        stored = {v: v.like(dtype=NARROW, weak_type=False) for v, mark in zip(node.outputs, leaving) if mark}
        bodies = []
        for body, positions in zip(node.bodies, regions.rule(node).operands(node)):
            given = {
                v: v.like(dtype=NARROW, weak_type=False)
                for v, i in zip(body.inputs, positions)
                if arriving[i]
            }
            bodies.append(
                Narrower(self.policy, body, given).result(leaving, body.nodes[-1] if body.nodes else node)
            )
        outputs = [stored.get(v, v) for v in node.outputs]
        self.nodes.append(node.replace(inputs=inputs, outputs=outputs, bodies=tuple(bodies)))
        self.narrow.update(stored)
        self.narrow_only.update(stored)


def _residuals_start(node: Node) -> tuple[int, int]:
    """The positions from which the operands and the results of `node` may be residuals."""
    if node.op == "scan":
        return node.params["num_consts"] + node.params["num_carry"], node.params["num_carry"]
    return (1, 0) if node.op == "cond" else (len(node.inputs), len(node.outputs))
