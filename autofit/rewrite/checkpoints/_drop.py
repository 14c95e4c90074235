"""Reading what a checkpoint computes again from where it was first computed.

By the time a step is traced, `jax.checkpoint` has become a barrier and a second copy of the forward pass:

    y = x @ w                              y = x @ w
    ...                                    ...
    x2, w2 = barrier(x, w)       ->
    y2 = x2 @ w2
    dy = cos(y2) * dz                      dy = cos(y) * dz

So this eliminates common subexpressions, across loops too: the forward loop stacks the value, and the
backward loop reads it. A value that a policy sent to the host and back is the value that left.

No node is moved or added, and every reader of a rerun gets the first run. Where that is out of reach, a pick
or a comparison may fall otherwise the second time, so what follows from it is still computed again. So is
what follows from an effect, a callback, a `cond` or a `while`: those run as often as before.

A checkpoint inside a differentiated `cond` is not undone.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator

import jax

from autofit.graph import BARRIER, Graph, Node, Var, isolate_ties, kinds, prune, remembered, ties
from autofit.rewrite.checkpoints._numbers import (
    Numbers,
    has_checkpoints,
    is_rerun,
    layout,
    manual_axes,
    residual_spec,
)

_CHEAP = (kinds.FUSIBLE | kinds.VIEWS) - {"random_bits", "threefry2x32"}
_DECISIONS = kinds.ORDERING | kinds.EXTREMES | kinds.JUMPING | kinds.ROUNDING


@remembered
def without_checkpoints(graph: Graph) -> Graph:
    """`graph` itself if there is nothing to drop. New values do not have their shardings yet."""
    if not has_checkpoints(graph):
        return graph
    bare, apart = _without_barriers(graph), set[Node]()
    # A tie is made afresh from its sources. If it spanned two loops, remat could not repeat those.
    afresh = {node for tie in ties(bare).values() for node in tie.between or ()}
    while True:
        scopes = list(_Scope(bare, Numbers(bare, apart), afresh).walk())
        if not (decided_twice := {node for scope in scopes for node in scope.decided_twice}):
            break
        apart |= decided_twice
    return isolate_ties(prune(scopes[0].graph())) if any(scope.names for scope in scopes) else graph


def _without_barriers(graph: Graph) -> Graph:
    """Tracing adds a checkpoint's barrier with no primitive. Under `jax_remat3` it precedes the rerun."""
    nodes, names = [], dict[Var, Var]()
    for node, following in zip(graph.nodes, [*graph.nodes[1:], None]):
        node = node.rewired(names).map_bodies(_without_barriers)
        if node.op == BARRIER and (
            node.primitive is None or (following and is_rerun(following) and not is_rerun(node))
        ):
            names.update(zip(node.outputs, node.inputs))
        else:
            nodes.append(node)
    return Graph(graph.inputs, nodes, [names.get(v, v) for v in graph.outputs])


def _is_free(node: Node) -> bool:
    """Broadcasts, masks and indices come out the same every time, and are cheaper to make than to keep."""
    is_exact = node.op in _CHEAP and not any(v.is_float for v in node.inputs)
    return is_exact or node.op == "broadcast_in_dim"


def _decides(node: Node) -> bool:
    return any(v.is_float for v in node.inputs) and (node.op in _DECISIONS or not node.outputs[0].is_float)


class _Scope:
    """A graph or a body as it is rewritten. It stays open, since a later rerun may want one of its values.

    Attributes:
      names: What stands for each value that is no longer computed again.
      decided_twice: The reruns that decide something, and whose first run is out of reach.
    """

    def __init__(
        self, graph: Graph, numbers: Numbers, afresh: set[Node], around: _Region | None = None
    ) -> None:
        self.numbers, self.afresh, self._graph, self._around = numbers, afresh, graph, around
        self.depth: int = around.outer.depth + 1 if around else 0
        self._values = {numbers[v]: v for v in graph.inputs}
        self._regions: dict[Node, _Region] = {}
        self._by_layout: defaultdict[Hashable, list[_Region]] = defaultdict(list)
        self.names: dict[Var, Var] = {}
        self.decided_twice: set[Node] = set()
        if around and around.is_again and around.node.op == "scan":
            for v in around.node.scan_inputs(graph.inputs)[1]:
                if first := around.take(numbers[v]):
                    self.names[v] = self._values[numbers[v]] = first
        for node in graph.nodes:
            self._add(node, is_rerun(node) or bool(around and around.is_again))

    def _add(self, node: Node, is_again: bool) -> None:
        if is_again and node in self.afresh:
            return
        region = _Region(node, self, is_again) if node.bodies else None
        for v in node.outputs:
            if is_again and not _is_free(node) and (first := self.find(self.numbers[v])):
                self.names[v] = first
            elif is_again and node in self.numbers.repeats and _decides(node):
                self.decided_twice.add(node)
            self._values.setdefault(self.numbers[v], v)
        if region:
            self._regions[node] = region
            if region.layout and node.outputs:
                self._by_layout[region.layout].append(region)

    def own(self, number: int) -> Var | None:
        """The value with that number, if it is made here, or if a region here can be made to give it."""
        if number not in self._values and number in self.numbers.parts:
            part, laid = self.numbers.parts[number]
            if given := next(filter(None, (region.give(part) for region in self._by_layout[laid])), None):
                self._values[number] = given
        return self._values.get(number)

    def find(self, number: int) -> Var | None:
        """The same, or else one that is brought in from outside."""
        if not self.own(number) and self._around and (taken := self._around.take(number)):
            self._values[number] = taken
        return self._values.get(number)

    def walk(self) -> Iterator[_Scope]:
        yield self
        for region in self._regions.values():
            for scope in region.scopes:
                yield from scope.walk()

    def graph(self, more_outputs: tuple[Var, ...] = ()) -> Graph:
        nodes = [self._regions[node].built() if node.bodies else node for node in self._graph.nodes]
        return Graph(self._graph.inputs, nodes, [*self._graph.outputs, *more_outputs]).rewired(self.names)


class _Region:
    """A node with bodies. A `scan` or a `shard_map` gains operands and results, each as outer: inner."""

    def __init__(self, node: Node, outer: _Scope, is_again: bool) -> None:
        self.node, self.outer, self.is_again = node, outer, is_again
        self.layout = layout(node, outer.depth) if node.op in ("scan", "shard_map") else None
        self._consts: dict[Var, Var] = {}
        self._taken: dict[Var, Var] = {}
        self._given: dict[Var, Var] = {}
        self.scopes = [_Scope(body, outer.numbers, outer.afresh, self) for body in node.bodies]

    def take(self, number: int) -> Var | None:
        """A new input of the body."""
        is_scan = self.node.op == "scan"
        if is_scan and (fixed := self.outer.find(number)):
            return self._consts.setdefault(fixed, fixed.like())
        if self.layout and (whole := self.outer.find(self.outer.numbers.whole(number, self.layout))):
            return self._taken.setdefault(whole, whole.unstacked() if is_scan else _shard(whole, self.node))
        return None

    def give(self, number: int) -> Var | None:
        """A new result: that value of the body, from every step or device."""
        node, part = self.node, self.scopes[0].own(number)
        whole = part and (part.stacked(node.params["length"]) if node.op == "scan" else _joined(part, node))
        if part and whole:
            self._given[whole] = part
        return whole

    def built(self) -> Node:
        node, params = self.node, dict(self.node.params)
        if not self.layout:
            return node.replace(bodies=tuple(scope.graph() for scope in self.scopes))
        if node.op == "scan":
            params["num_consts"] += len(self._consts)
        else:
            params["in_specs"] = (*params["in_specs"], *[residual_spec(node)] * len(self._taken))
            params["out_specs"] = (*params["out_specs"], *[residual_spec(node)] * len(self._given))
        body = self.scopes[0].graph(tuple(self._given.values()))
        return node.replace(
            body=body.replace(inputs=[*self._consts.values(), *body.inputs, *self._taken.values()]),
            inputs=[*self._consts, *node.inputs, *self._taken],
            outputs=[*node.outputs, *self._given],
            params=params,
        )


def _devices(node: Node) -> int:
    return math.prod(node.params["mesh"].shape[name] for name in manual_axes(node))


def _joined(shard: Var, node: Node) -> Var | None:
    """What a `shard_map` makes of a value under `residual_spec`, if that has a leading axis to spare."""
    if not shard.shape or shard.aval.sharding.spec.partitions[0]:
        return None
    mesh = node.outputs[0].aval.sharding.mesh
    explicit = tuple(name for name in manual_axes(node) if name in mesh.explicit_axes)
    return _resized(shard, shard.shape[0] * _devices(node), mesh, explicit or None)


def _shard(whole: Var, node: Node) -> Var:
    mesh = whole.aval.sharding.mesh
    manual = dict.fromkeys(manual_axes(node), jax.sharding.AxisType.Manual)
    return _resized(whole, whole.shape[0] // _devices(node), mesh.update_axis_types(manual), None)


def _resized(v: Var, rows: int, mesh: jax.sharding.AbstractMesh, leading: Hashable) -> Var:
    sharding = jax.NamedSharding(mesh, jax.P(leading, *v.aval.sharding.spec.partitions[1:]))
    return Var(v.aval.update(shape=(rows, *v.shape[1:]), sharding=sharding))
