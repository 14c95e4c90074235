"""Moving groups of operations into a loop.

    _, g = scan(backward, ..., w)                _, new = scan(lambda c, w: ..., w - 0.1 * g, ..., w)
    new = w - 0.1 * g                     ->

The loop still takes and gives whole stacks. A result that is to take an operand's place only says so, by an
`overwrite` in the body, so that the rewrites that follow see an ordinary `scan`.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence

from jax import lax

from autofit.graph import OVERWRITE, Const, Graph, Node, Var, in_order
from autofit.graph.axes import Axis, Slicing
from autofit.rewrite.layerwise._groups import Group
from autofit.rewrite.layerwise._parts import on_part
from autofit.rewrite.split import Rows


def new_loop(like: Node, length: int) -> Node:
    params = {"length": length, "reverse": False, "unroll": 1, "num_consts": 0, "num_carry": 0}
    loop = like.helper("scan", [], [], **params, is_added=True)
    return loop.replace(primitive=lax.scan_p, body=Graph([], [], []))


def without_results(node: Node, gone: Collection[Var]) -> Node:
    """Another node is to make these. `node` stays for its other results, if anything reads them."""
    outputs = [v.like() if v in gone else v for v in node.outputs]
    return node if outputs == list(node.outputs) else node.replace(outputs=outputs)


def joined(graph: Graph, loop: Node, groups: Sequence[Group], replaces: Mapping[Var, Var]) -> Graph:
    """`graph` with `groups` inside `loop`. Each result in `replaces` overwrites the stack that it maps to."""
    builder = _Builder(loop)
    for group in groups:
        for node, slicing in group.slicings.items():
            builder.add(node, slicing)
        for v in group.given:
            builder.give(v, replaces.get(v))
    gone = {v for node in builder.after for v in node.outputs}.union(builder.ys)
    # A new loop stands where its first node did.
    first = loop if loop in graph.nodes else next(iter(groups[0].slicings))
    earlier = set(itertools.takewhile(lambda node: node is not first, graph.nodes))
    head, tail = (
        [without_results(n, gone) for n in graph.nodes if n is not loop and (n in earlier) == side]
        for side in (True, False)
    )
    return in_order(graph.replace(nodes=[*head, *builder.nodes(), *tail]))


class _Builder:
    """A stack's layer keeps its first dimension, so every operation keeps its parameters."""

    def __init__(self, loop: Node) -> None:
        self.loop, self.length = loop, loop.params["length"]
        self.consts, self.carry, self.xs = map(
            list, loop.scan_inputs(list(zip(loop.inputs, loop.body.inputs)))
        )
        self.ends, stacked = loop.scan_outputs(list(zip(loop.outputs, loop.body.outputs)))
        self.ys: dict[Var, Var] = dict(stacked)
        self.body = list(loop.body.nodes)
        self.before, self.after = list[Node](), list[Node]()
        self.layers: dict[Var, Var] = {}
        self.wholes = dict(self.consts)
        self.steps = dict(self.xs)

    def add(self, node: Node, slicing: Slicing) -> None:
        if node.outputs[0] in self.layers:  # Another group has it too.
            return
        rows = Rows(self.length, groups=1, start=0, count=1)
        inputs = [
            self._layer(node, v, a) if a else self._whole(v) for v, a in zip(node.inputs, slicing.inputs)
        ]
        self.body += on_part(node, slicing, inputs, rows)
        outputs = self.body[-1].outputs
        if slicing.reduce:
            parts = outputs[0].stacked(self.length)
            self.ys[parts] = outputs[0]
            self.after.append(node.helper(f"reduce_{slicing.reduce}", [parts], node.outputs, axes=(0,)))
        else:
            self.layers.update(zip(node.outputs, outputs))

    def give(self, v: Var, replaced: Var | None) -> None:
        step = self.layers[v]
        if v.shape[0] != self.length:
            self.ys[stack := step.stacked(self.length)] = step
            self.after.append(_reshape(self.loop, stack, v))
            return
        self.body.append(_reshape(self.loop, step, step := v.unstacked()))
        if replaced in self.steps:
            old, new = self.steps[replaced], step.like()
            self.body.append(self.loop.helper(OVERWRITE, [step, old], [new]))
            step = new
        self.ys[v] = step

    def nodes(self) -> list[Node]:
        operands, results = [*self.consts, *self.carry, *self.xs], [*self.ends, *self.ys.items()]
        loop = self.loop.replace(
            body=Graph([inner for _, inner in operands], self.body, [inner for _, inner in results]),
            inputs=[outer for outer, _ in operands],
            outputs=[outer for outer, _ in results],
            params={**self.loop.params, "num_consts": len(self.consts)},
        )
        return [*self.before, loop, *self.after]

    def _layer(self, node: Node, v: Var, axis: Axis) -> Var:
        if v not in self.layers:
            if v not in self.ys and v not in self.steps:
                stack = v
                if axis.inner > 1:
                    stack = v.like(shape=(axis.inner, *v.shape[1:])).stacked(self.length)
                    self.before.append(_reshape(node, v, stack))
                self.steps[v] = stack.unstacked()
                self.xs.append((stack, self.steps[v]))
            self.layers[v] = v.like(shape=(axis.inner, *v.shape[1:]))
            self.body.append(_reshape(node, self.ys.get(v) or self.steps[v], self.layers[v]))
        return self.layers[v]

    def _whole(self, v: Var) -> Var:
        if not isinstance(v, Const) and v not in self.wholes:
            self.wholes[v] = v.like()
            self.consts.append((v, self.wholes[v]))
        return self.wholes.get(v, v)


def _reshape(node: Node, v: Var, result: Var) -> Node:
    return node.helper("reshape", [v], [result], new_sizes=result.shape, dimensions=None)
