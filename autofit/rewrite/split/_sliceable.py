"""Deciding, node by node, what may run on a slice of the batch.

Inside a slice a value is one of four things: *rows* of the full value; a *partial* sum, such that the
slices' values add up to the full one; the same in every slice; or *local*. A node that cannot be shown to
keep to this runs on the whole batch. That is what makes a split exact whatever the labels say.

A local value is a slice's own answer to a question that keeps rows in lockstep, such as whether any needs
another step (see `graph/_equinox.py`), or follows from one, as a count of steps does. It has no full value.
If anything outside the slices reads one, its question is put to the whole batch after all.

A loop or a branch is sliced if all of its bodies are. What decides its course must not be a partial value: a
loop that runs until the batch's error is small ties each row to the others, and runs whole.
"""

import dataclasses
import math
from collections.abc import Collection, Iterable, Sequence

from autofit.graph import BARRIER, LOCKSTEP, Graph, Node, Var, analogue, links, regions, restrict
from autofit.graph.axes import ADDENDS, Slicing, follow
from autofit.graph.batch import Labels, across, is_transparent, masked, on_device
from autofit.rewrite.split._linear import can_be_summed, linear_addends
from autofit.rewrite.split._sinking import SINKS
from autofit.rewrite.split._typed import is_reduced_type

# The results of the lockstep reductions that a local value follows from.
Origins = frozenset[Var]


@dataclasses.dataclass
class Tiling:
    """What `nodes` do on a slice.

    Attributes:
      nodes: The graph's nodes. A call or barrier is parted into what sees the batch and what does not.
      tiles: The nodes that run on slices. A node that passes partial sums on has a tile without axes.
      partial: How the slices of each partial value combine, such as "sum" or "max".
      addends: Operands that are added to a partial sum without being one. Only the first slice sees them.
      bodies: The tiling inside each tiled call. One covers all of that call's bodies.
      devices: Among how many devices each tiled `shard_map` divides the rows.
      cut: Nodes in a body that make rows out of none. They run whole in each slice, which keeps its own.
      blockers: The nodes that read rows but must run whole. For a scan, the culprit in its body.
      once: Rows that one pass decides and stacks, and only later ones read.
      local: The local values.
      shared: The results of the lockstep reductions that must be over the whole batch.
      graphs: In a call's tiling, its bodies, made of `nodes`.
      summed: In a call's tiling, the positions of the results that are partial sums.
      divided: Among how many devices the `shard_map`s around these nodes divide the rows.
    """

    labels: Labels
    nodes: list[Node] = dataclasses.field(default_factory=list)
    tiles: dict[Node, Slicing] = dataclasses.field(default_factory=dict)
    partial: dict[Var, str] = dataclasses.field(default_factory=dict)
    addends: dict[Node, Sequence[int]] = dataclasses.field(default_factory=dict)
    bodies: dict[Node, "Tiling"] = dataclasses.field(default_factory=dict)
    devices: dict[Node, int] = dataclasses.field(default_factory=dict)
    cut: set[Node] = dataclasses.field(default_factory=set)
    blockers: dict[Node, Node] = dataclasses.field(default_factory=dict)
    once: set[Var] = dataclasses.field(default_factory=set)
    local: dict[Var, Origins] = dataclasses.field(default_factory=dict)
    shared: Origins = frozenset()
    graphs: list[Graph] = dataclasses.field(default_factory=list)
    summed: Sequence[int] = ()
    divided: int = 1

    def sees_rows(self, values: Sequence[Var]) -> bool:
        return any(v in self.labels.axes for v in values)

    def varies(self, values: Sequence[Var]) -> bool:
        """Whether any of `values` differs from slice to slice."""
        return any(v in self.labels.axes or v in self.partial for v in values)

    def can_slice(self, v: Var) -> bool:
        """False for rows along two axes, and for rows of a type that reshaping them would lose."""
        return v not in self.labels.axes or not (self.labels.is_ambiguous(v) or is_reduced_type(v))

    def origins(self, values: Iterable[Var]) -> Origins:
        """Empty unless one of `values` is local."""
        return Origins().union(*(self.local[v] for v in values if v in self.local))

    def localize(self, values: Iterable[Var], origins: Origins) -> None:
        """Makes local those of `values` that are neither rows nor partial, if there are any `origins`."""
        if origins:
            self.local.update({v: origins for v in values if not self.varies([v])})

    def share(self, v: Var) -> int:
        """1, unless `v` has the rows of only one in so many devices, as a `shard_map`'s residual does."""
        axis = self.labels.of(v)
        return self.labels.rows // self.divided // axis.rows(v) if axis else 1

    def groups(self) -> int:
        """A slice must take rows from this many equal groups, so that each `shard_map` can divide it."""
        shares = {self.share(v) for node in (*self.tiles, *self.cut) for v in (*node.inputs, *node.outputs)}
        inside = (body.groups() for body in self.bodies.values())
        return math.lcm(self.divided * math.lcm(*shares), *inside)

    def add(self, node: Node, tile: Slicing | None = None) -> None:
        self.nodes.append(node)
        if tile is not None:
            self.tiles[node] = tile

    def labelled(self, node: Node) -> Slicing:
        return Slicing(tuple(map(self.labels.of, node.inputs)), tuple(map(self.labels.of, node.outputs)))


def tile(graph: Graph, labels: Labels) -> Tiling:
    """The tiling of a whole step, where a finished sum may be used in any way by a later pass."""
    shared = Origins()
    while True:
        tiling = Tiling(labels, shared=shared)
        for node in graph.nodes:
            _tile_node(tiling, node, in_body=False)
        whole = (v for node in tiling.nodes if node not in tiling.tiles for v in node.inputs)
        if not (escaping := tiling.origins((*whole, *graph.outputs))):
            _merge_sums(tiling, graph)
            return tiling
        shared |= escaping


def _tile_node(tiling: Tiling, node: Node, in_body: bool) -> None:
    values, origins = (*node.inputs, *node.outputs), tiling.origins(node.inputs)
    if not (origins or tiling.sees_rows(values)):
        return tiling.add(node)
    if node.op == BARRIER and len(node.inputs) > 1 and len(parts := _parted(tiling, node)) > 1:
        for part in parts:
            _tile_node(tiling, part, in_body)
        return None
    if not node.repeatable or not all(map(tiling.can_slice, values)):
        culprit = next((n for body in node.bodies for n in body.walk() if not n.repeatable), node)
    elif not tiling.sees_rows(values) and tiling.varies(node.inputs):
        culprit = node
    elif node.op == BARRIER or not tiling.sees_rows(values):
        tiling.localize(node.outputs, origins)
        return tiling.add(node, tiling.labelled(node))
    elif node.op in LOCKSTEP.values() and tiling.shared.isdisjoint(node.outputs):
        tiling.localize(node.outputs, Origins(node.outputs))
        return tiling.add(node, tiling.labelled(node))
    else:
        found = _tile_call(tiling, node, in_body) if is_transparent(node) else _tile_primitive(tiling, node)
        if found is None:
            return None
        if in_body and not tiling.varies(node.inputs):
            tiling.cut.add(node)
            tiling.localize(node.outputs, origins)
            return tiling.add(node)
        culprit = found
    tiling.add(node)
    tiling.blockers[node] = culprit
    return None


def _tile_primitive(tiling: Tiling, node: Node) -> Node | None:
    wanted = tiling.labelled(node)
    v, axis = next((v, axis) for v in (*node.inputs, *node.outputs) if (axis := tiling.labels.of(v)))
    for found in follow(analogue(node), v, axis):
        # Only sums commute with the sum over devices that an unreduced value waits for.
        combines = (
            can_be_summed(node.outputs[0]) if found.reduce == "sum" else not is_reduced_type(node.outputs[0])
        )
        if found[:2] == wanted[:2] and (combines or not found.reduce):
            tiling.add(node, found)
            if found.reduce:
                tiling.partial.update(dict.fromkeys(node.outputs, found.reduce))
                tiling.addends[node] = ADDENDS.get(node.op, ())
            return None
    return node


def _parted(tiling: Tiling, barrier: Node) -> list[Node]:
    """One barrier for all the rows, and one for each other value."""
    pairs = list(zip(barrier.inputs, barrier.outputs))
    rows = [tiling.labels.of(u) is not None for _, u in pairs]
    parts = [barrier.replace(inputs=[v], outputs=[u]) for (v, u), sliced in zip(pairs, rows) if not sliced]
    return [*parts, restrict(barrier, rows)] if any(rows) else parts


def _pass_on(tiling: Tiling, node: Node, addends: Sequence[int]) -> None:
    tiling.tiles[node] = Slicing((None,) * len(node.inputs), (None,) * len(node.outputs))
    tiling.partial.update(dict.fromkeys(node.outputs, "sum"))
    tiling.addends[node] = addends


def _merge_sums(tiling: Tiling, graph: Graph) -> None:
    """Adds up the gradients of a shared weight within the slice, so that they need one accumulator."""
    readers = graph.replace(nodes=tiling.nodes).consumers()
    outputs = set(graph.outputs)
    stage = _stages(tiling)
    sums = {v for v, kind in tiling.partial.items() if kind == "sum"}
    passing = []
    for node in tiling.nodes:
        private = all(v in sums and len(readers[v]) == 1 and v not in outputs for v in node.inputs)
        free = private and node not in tiling.tiles and node not in tiling.blockers
        if free and len({stage[v] for v in node.inputs}) == 1 and linear_addends(node, sums) == []:
            sums.update(node.outputs)
            passing.append(node)
    merged: set[Var] = set()
    for node in reversed(passing):
        if node.op in ("add", "add_any") or merged.intersection(node.outputs):
            merged.update(node.inputs)
            _pass_on(tiling, node, ())


def _stages(tiling: Tiling) -> dict[Var, int]:
    """How many finished sums lie, one after another, behind each value."""
    stage: dict[Var, int] = {}
    for node in tiling.nodes:
        finishing = node in tiling.tiles
        level = max((stage.get(v, 0) + (finishing and v in tiling.partial) for v in node.inputs), default=0)
        stage.update(dict.fromkeys(node.outputs, level))
    return stage


def _tile_call(tiling: Tiling, node: Node, in_body: bool) -> Node | None:
    """A call is tiled if all of its bodies are. Returns the culprit if it is not."""
    rule, devices = regions.rule(node), _devices(tiling, node)
    if devices is None:
        return node
    results, decider = rule.results(node), rule.decider(node)
    carry = dict(zip(rule.carry(node), results[0]))
    # Sums may build up in a carry. Within a body they may also arrive unfinished.
    arriving = {i for i, v in enumerate(node.inputs) if in_body and v in tiling.partial}
    summed, local = set(arriving), [tiling.origins([v]) for v in node.inputs]
    while True:
        body = _tile_bodies(tiling, node, devices, summed, local)
        if body.blockers:
            culprit = next(iter(body.blockers.values()))
            can_sink = node.op in SINKS and (not in_body or tiling.varies(node.inputs))
            return None if can_sink and _tile_without_blockers(tiling, node, body, in_body) else culprit
        ends = {i: body.partial[end] for i, end in carry.items() if end in body.partial}
        wider = [found | body.origins([carry[i]]) if i in carry else found for i, found in enumerate(local)]
        if ends.keys() <= summed and wider == local:
            break
        summed, local = summed | ends.keys(), wider
    if ends != dict.fromkeys(summed.intersection(carry), "sum"):
        return node
    if decider in body.partial or (in_body and decider in tiling.partial):
        return node
    partial = _partial_results(node, body)
    if partial is None:
        return node

    steering = Origins() if decider is None else tiling.origins([decider]) | body.origins([decider])
    origins = [steering | body.origins(given) for given in zip(*results)]
    for position, i in enumerate(carry):
        origins[position] |= local[i]
    varies = [v in partial or v in tiling.labels.axes or bool(o) for v, o in zip(node.outputs, origins)]
    if not in_body and not all(varies):
        # What does not depend on the batch, such as a key, is made once by a call of its own.
        fixed = restrict(node, [not mark for mark in varies])
        if tiling.sees_rows(fixed.inputs):
            return node
        tiling.add(fixed)
        node = node.replace(outputs=[v if mark else v.like() for v, mark in zip(node.outputs, varies)])
    tiling.add(node, tiling.labelled(node))
    tiling.partial.update(partial)
    for v, found in zip(node.outputs, origins):
        tiling.localize([v], found)
    body.summed = [i for i, v in enumerate(node.outputs) if partial.get(v) == "sum"]
    tiling.bodies[node], tiling.addends[node], tiling.devices[node] = body, sorted(summed - arriving), devices
    return None


def _partial_results(node: Node, body: Tiling) -> dict[Var, str] | None:
    """None if branches disagree. Beside a partial sum, a branch may give what is the same in every slice."""
    partial = {}
    for v, *ends in zip(node.outputs, *regions.rule(node).results(node)):
        found = {body.partial.get(end) for end in ends}
        if len(found) > 1 and (found != {"sum", None} or body.origins(ends)):
            return None
        if kind := next(filter(None, found), None):
            partial[v] = kind
    return partial


def _tile_without_blockers(tiling: Tiling, call: Node, body: Tiling, in_body: bool) -> bool:
    """Tiles `call` if whatever needs a finished sum can wait for a second call that sees no rows."""
    if any(tiling.sees_rows((*node.inputs, *node.outputs)) or not node.repeatable for node in body.blockers):
        return False
    first, second = SINKS[call.op](call.replace(bodies=tuple(body.graphs)), body.blockers)
    late = (second, *(node for graph in second.bodies for node in graph.nodes))
    values = [v for node in late for v in (*node.inputs, *node.outputs)]
    if tiling.sees_rows(values) or _tile_call(tiling, first, in_body) is not None:
        return False
    tiling.add(second)
    if in_body:  # The sums are not finished here either, so it must leave the enclosing loop in turn.
        tiling.blockers[second] = next(iter(body.blockers.values()))
    return True


def _devices(tiling: Tiling, node: Node) -> int | None:
    """Among how many devices `node` divides the rows. None if its bodies do not see them as rows."""
    labels, is_manual = tiling.labels, regions.rule(node).is_manual
    for test, v in masked(node):
        axis = labels.of(v)
        if labels.of(test) != (axis if axis and axis.dim < len(test.shape) else None):
            return None
    counts = set()
    for outer, inner in across(node) if is_manual else [link[:2] for link in links(node)]:
        a, b = labels.of(outer), labels.of(inner)
        if a and b and (not is_manual or on_device(outer, inner, a) == b):
            counts.add(tiling.share(inner) if is_manual else 1)
        elif outer in labels.axes or inner in labels.axes:
            return None  # A loop over the batch itself, say.
    return counts.pop() if len(counts) == 1 else None


def _origin(tiling: Tiling, reader: Node) -> Node:
    """The reduction over rows behind a partial value that `reader` reads."""
    for node in reversed(tiling.nodes):
        if any(v in tiling.partial and v in reader.inputs for v in node.outputs):
            reader = node
    return reader


def _tile_bodies(
    outside: Tiling, call: Node, devices: int, summed: Collection[int], local: Sequence[Origins]
) -> Tiling:
    """`summed` are the positions of the operands that are partial sums, and `local` parallels them all."""
    tiling = Tiling(outside.labels, shared=outside.shared, divided=outside.divided * devices)
    for graph, positions in zip(call.bodies, regions.rule(call).operands(call)):
        for v, i in zip(graph.inputs, positions):
            if i in summed:
                tiling.partial[v] = "sum"
            tiling.localize([v], local[i])
        start = len(tiling.nodes)
        for whole in graph.nodes:
            for node in _parted(tiling, whole) if whole.op == BARRIER else [whole]:
                _tile_in_body(tiling, node)
        tiling.graphs.append(graph.replace(nodes=tiling.nodes[start:]))
    return tiling


def _tile_in_body(tiling: Tiling, node: Node) -> None:
    """Inside a body there is no later pass, so a partial sum may only be used linearly."""
    partial = [v for v in node.inputs if v in tiling.partial]
    sums = all(tiling.partial[v] == "sum" for v in partial)
    sees_rows = tiling.sees_rows((*node.inputs, *node.outputs))
    if not partial or (sums and sees_rows and is_transparent(node)):
        return _tile_node(tiling, node, in_body=True)
    tiling.add(node)
    addends = linear_addends(node, tiling.partial) if sums and not sees_rows else None
    if addends is not None and not tiling.origins(node.inputs[i] for i in addends):
        return _pass_on(tiling, node, addends)
    # Only a call's first culprit is ever reported.
    tiling.blockers[node] = node if tiling.blockers else _origin(tiling, node)
    return None
