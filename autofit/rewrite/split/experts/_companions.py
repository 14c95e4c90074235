"""Rewriting a graph in one sweep, in which a value may be given a companion that goes wherever it goes.

A backward pass reads what the forward pass left, through a barrier, the stacks of a `scan` or the results of
a `shard_map`. Each of those is made to carry the companions too, and `prune` drops those that go unread.
"""

import abc
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from autofit.graph import BARRIER, Graph, Node, Var, trace
from autofit.rewrite.split.experts._values import Values


class Companion(NamedTuple):
    """`var`, and what it is to the value that it goes with. That holds only once `joins` are undone.

    Each join is the way in which a loop or a `shard_map` laid its shares together, and one such share.
    """

    var: Var
    meaning: Any
    joins: tuple[tuple[Hashable, Var], ...] = ()


class Sweep(abc.ABC):
    """Rebuilds a graph and its bodies in order, around what `visit` makes of the plain nodes."""

    def __init__(self) -> None:
        self.values = Values()
        self.companions: dict[Var, Companion] = {}
        self._names: dict[Var, Var] = {}
        self._nodes: list[Node] = []
        self._depth = 0

    @abc.abstractmethod
    def visit(self, node: Node) -> None:
        """Calls `emit` or `compute` for what stands in for `node`, which has no bodies."""

    def graph(self, graph: Graph) -> Graph:
        around, self._nodes = self._nodes, []
        self._depth += 1
        for original in graph.nodes:
            node = original.rewired(self._names)
            if node.op == BARRIER:
                self._barrier(node)
            elif node.op == "scan":
                self._scan(node)
            elif node.op == "shard_map":
                self._shard_map(node)
            elif node.bodies:
                self._nodes.append(node.map_bodies(self.graph))
            else:
                self.visit(node)
        self._depth -= 1
        nodes, self._nodes = self._nodes, around
        return Graph(graph.inputs, nodes, list(map(self.named, graph.outputs)))

    def named(self, v: Var) -> Var:
        """What stands for `v` in the new graph."""
        return self._names.get(v, v)

    def rename(self, v: Var, new: Var) -> None:
        self._names[v] = new

    def emit(self, node: Node) -> None:
        self._nodes.append(node)
        self.values.add(node)

    def compute(self, behalf: Node, fn: Callable[..., Any], *args: Var) -> Var:
        """Adds the nodes of `fn(*args)`, attributed to the source line of `behalf`."""
        with behalf.context.manager:
            graph = trace(fn, *(v.aval for v in args))
        names = dict(zip(graph.inputs, args))
        for node in graph.nodes:
            self.emit(node.cloned(names).replace(source=behalf.source, context=behalf.context))
        return names.get(graph.outputs[0], graph.outputs[0])

    def companion(self, v: Var, kind: type) -> Companion | None:
        found = self.companions.get(v)
        return found if found and not found.joins and isinstance(found.meaning, kind) else None

    def _handed_on(self, sources: Sequence[Var], sinks: Sequence[Var]) -> tuple[list[Var], list[Var]]:
        """`sinks` are `sources` under other names. Gives the companions of each."""
        before, after = [], []
        for source, sink in zip(sources, sinks):
            self.values.equate(sink, source)
            if found := self.companions.get(source):
                before.append(found.var)
                after.append(found.var.like())
                self.values.equate(after[-1], found.var)
                self.companions[sink] = found._replace(var=after[-1])
        return before, after

    def _taken(self, whole: Var, part: Var, way: Hashable) -> list[tuple[Var, Var]]:
        """`part` is a share of `whole`. Gives the companions of the two, if they have any."""
        self.values.take(part, whole, way)
        found = self.companions.get(whole)
        if not found or not found.joins or found.joins[-1][0] != way:
            return []
        inner = found.joins[-1][1].like()
        self.values.take(inner, found.var, way)
        self.companions[part] = Companion(inner, found.meaning, found.joins[:-1])
        return [(found.var, inner)]

    def _joined(
        self, whole: Var, part: Var, way: Hashable, shape: Callable[[Var], Var]
    ) -> list[tuple[Var, Var]]:
        """`whole` is made of every share of `part`. Gives the companions of the two, if they have any."""
        self.values.join(whole, part, way)
        if not (found := self.companions.get(part)):
            return []
        outer = shape(found.var)
        self.values.join(outer, found.var, way)
        self.companions[whole] = Companion(outer, found.meaning, (*found.joins, (way, found.var)))
        return [(outer, found.var)]

    def _barrier(self, node: Node) -> None:
        before, after = self._handed_on(node.inputs, node.outputs)
        self._nodes.append(node.replace(inputs=[*node.inputs, *before], outputs=[*node.outputs, *after]))

    def _scan(self, node: Node) -> None:
        length = node.params["length"]
        way = (self._depth, length)
        consts, _, xs = node.scan_inputs(node.inputs)
        inner_consts, _, inner_xs = node.scan_inputs(node.body.inputs)
        before, after = self._handed_on(consts, inner_consts)
        taken = [pair for a, b in zip(xs, inner_xs) for pair in self._taken(a, b, way)]
        body = self.graph(node.body)
        ys = zip(node.scan_outputs(node.outputs)[1], node.scan_outputs(body.outputs)[1])
        joined = [pair for a, b in ys for pair in self._joined(a, b, way, lambda v: v.stacked(length))]
        node = node.replace(
            inputs=[*before, *node.inputs],
            params={**node.params, "num_consts": len(before) + len(consts)},
            body=body.replace(inputs=[*after, *body.inputs]),
        )
        self._nodes.append(with_more_values(node, taken, joined))

    def _shard_map(self, node: Node) -> None:
        mesh, manual = node.params["mesh"], node.params["newly_manual_axes"]

        def way(spec: Any) -> Hashable:
            """Only a value that each device has its own rows of comes back to it as it left."""
            first, *others = spec or [None]
            names = first if isinstance(first, tuple) else (first,)
            return (self._depth, mesh, names) if set(names) == set(manual) and not any(others) else object()

        def whole(like: Var, part: Var) -> Callable[[Var], Var]:
            devices = like.shape[0] // part.shape[0] if part.shape and part.elements else 1
            return lambda v: like.like(shape=(devices * v.shape[0], *v.shape[1:]), dtype=v.dtype)

        taken, in_specs = [], list(node.params["in_specs"])
        for a, b, spec in zip(node.inputs, node.body.inputs, node.params["in_specs"]):
            taken += (pairs := self._taken(a, b, way(spec)))
            in_specs += [spec] * len(pairs)
        body = self.graph(node.body)
        joined, out_specs = [], list(node.params["out_specs"])
        for a, b, spec in zip(node.outputs, body.outputs, node.params["out_specs"]):
            joined += (pairs := self._joined(a, b, way(spec), whole(a, b)))
            out_specs += [spec] * len(pairs)
        params = {**node.params, "in_specs": tuple(in_specs), "out_specs": tuple(out_specs)}
        self._nodes.append(with_more_values(node.replace(params=params, body=body), taken, joined))


def with_more_values(node: Node, taken: Sequence[tuple[Var, Var]], joined: Sequence[tuple[Var, Var]]) -> Node:
    """`node` with more operands and results, each given as it is outside and inside."""
    body = node.body
    return node.replace(
        inputs=[*node.inputs, *(outer for outer, _ in taken)],
        outputs=[*node.outputs, *(outer for outer, _ in joined)],
        body=body.replace(
            inputs=[*body.inputs, *(inner for _, inner in taken)],
            outputs=[*body.outputs, *(inner for _, inner in joined)],
        ),
    )
