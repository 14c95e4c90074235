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
class SlicedGraph:
    """What `nodes` do on a slice.

    Attributes:
      nodes: The graph's nodes. A call or barrier is parted into what sees the batch and what does not.
      slicings: The nodes that run on slices. A node that passes partial sums on has a slicing without axes.
      partial: How the slices of each partial value combine, such as "sum" or "max".
      addends: Operands that are added to a partial sum without being one. Only the first slice sees them.
      bodies: The inside of each sliced call. One covers all of that call's bodies.
      devices: Among how many devices each sliced `shard_map` divides the rows.
      cut: Nodes in a body that make rows out of none. They run whole in each slice, which keeps its own.
      blockers: The nodes that read rows but must run whole. For a scan, the culprit in its body.
      once: Rows that one pass decides and stacks, and only later ones read.
      local: The local values.
      shared: The results of the lockstep reductions that must be over the whole batch.
      graphs: Inside a call, its bodies, made of `nodes`.
      summed: Inside a call, the positions of the results that are partial sums.
      divided: Among how many devices the `shard_map`s around these nodes divide the rows.
    """

    labels: Labels
    nodes: list[Node] = dataclasses.field(default_factory=list)
    slicings: dict[Node, Slicing] = dataclasses.field(default_factory=dict)
    partial: dict[Var, str] = dataclasses.field(default_factory=dict)
    addends: dict[Node, Sequence[int]] = dataclasses.field(default_factory=dict)
    bodies: dict[Node, "SlicedGraph"] = dataclasses.field(default_factory=dict)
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
        shares = {
            self.share(v) for node in (*self.slicings, *self.cut) for v in (*node.inputs, *node.outputs)
        }
        inside = (body.groups() for body in self.bodies.values())
        return math.lcm(self.divided * math.lcm(*shares), *inside)

    def add(self, node: Node, slicing: Slicing | None = None) -> None:
        self.nodes.append(node)
        if slicing is not None:
            self.slicings[node] = slicing

    def labelled(self, node: Node) -> Slicing:
        return Slicing(tuple(map(self.labels.of, node.inputs)), tuple(map(self.labels.of, node.outputs)))


def slice_graph(graph: Graph, labels: Labels) -> SlicedGraph:
    """A whole step on slices, where a finished sum may be used in any way by a later pass."""
    shared = Origins()
    while True:
        sliced = SlicedGraph(labels, shared=shared)
        for node in graph.nodes:
            _slice_node(sliced, node, in_body=False)
        whole = (v for node in sliced.nodes if node not in sliced.slicings for v in node.inputs)
        if not (escaping := sliced.origins((*whole, *graph.outputs))):
            _merge_sums(sliced, graph)
            return sliced
        shared |= escaping


def _slice_node(sliced: SlicedGraph, node: Node, in_body: bool) -> None:
    values, origins = (*node.inputs, *node.outputs), sliced.origins(node.inputs)
    if not (origins or sliced.sees_rows(values)):
        return sliced.add(node)
    if node.op == BARRIER and len(node.inputs) > 1 and len(parts := _parted(sliced, node)) > 1:
        for part in parts:
            _slice_node(sliced, part, in_body)
        return None
    if not node.repeatable or not all(map(sliced.can_slice, values)):
        culprit = next((n for body in node.bodies for n in body.walk() if not n.repeatable), node)
    elif not sliced.sees_rows(values) and sliced.varies(node.inputs):
        culprit = node
    elif node.op == BARRIER or not sliced.sees_rows(values):
        sliced.localize(node.outputs, origins)
        return sliced.add(node, sliced.labelled(node))
    elif node.op in LOCKSTEP.values() and sliced.shared.isdisjoint(node.outputs):
        sliced.localize(node.outputs, Origins(node.outputs))
        return sliced.add(node, sliced.labelled(node))
    else:
        found = _slice_call(sliced, node, in_body) if is_transparent(node) else _slice_primitive(sliced, node)
        if found is None:
            return None
        if in_body and not sliced.varies(node.inputs):
            sliced.cut.add(node)
            sliced.localize(node.outputs, origins)
            return sliced.add(node)
        culprit = found
    sliced.add(node)
    sliced.blockers[node] = culprit
    return None


def _slice_primitive(sliced: SlicedGraph, node: Node) -> Node | None:
    wanted = sliced.labelled(node)
    v, axis = next((v, axis) for v in (*node.inputs, *node.outputs) if (axis := sliced.labels.of(v)))
    for found in follow(analogue(node), v, axis):
        # Only sums commute with the sum over devices that an unreduced value waits for.
        combines = (
            can_be_summed(node.outputs[0]) if found.reduce == "sum" else not is_reduced_type(node.outputs[0])
        )
        if found[:2] == wanted[:2] and (combines or not found.reduce):
            sliced.add(node, found)
            if found.reduce:
                sliced.partial.update(dict.fromkeys(node.outputs, found.reduce))
                sliced.addends[node] = ADDENDS.get(node.op, ())
            return None
    return node


def _parted(sliced: SlicedGraph, barrier: Node) -> list[Node]:
    """One barrier for all the rows, and one for each other value."""
    pairs = list(zip(barrier.inputs, barrier.outputs))
    rows = [sliced.labels.of(u) is not None for _, u in pairs]
    parts = [
        barrier.replace(inputs=[v], outputs=[u]) for (v, u), has_rows in zip(pairs, rows) if not has_rows
    ]
    return [*parts, restrict(barrier, rows)] if any(rows) else parts


def _pass_on(sliced: SlicedGraph, node: Node, addends: Sequence[int]) -> None:
    sliced.slicings[node] = Slicing((None,) * len(node.inputs), (None,) * len(node.outputs))
    sliced.partial.update(dict.fromkeys(node.outputs, "sum"))
    sliced.addends[node] = addends


def _merge_sums(sliced: SlicedGraph, graph: Graph) -> None:
    """Adds up the gradients of a shared weight within the slice, so that they need one accumulator."""
    readers = graph.replace(nodes=sliced.nodes).consumers()
    outputs = set(graph.outputs)
    stage = _stages(sliced)
    sums = {v for v, kind in sliced.partial.items() if kind == "sum"}
    passing = []
    for node in sliced.nodes:
        private = all(v in sums and len(readers[v]) == 1 and v not in outputs for v in node.inputs)
        free = private and node not in sliced.slicings and node not in sliced.blockers
        if free and len({stage[v] for v in node.inputs}) == 1 and linear_addends(node, sums) == []:
            sums.update(node.outputs)
            passing.append(node)
    merged: set[Var] = set()
    for node in reversed(passing):
        if node.op in ("add", "add_any") or merged.intersection(node.outputs):
            merged.update(node.inputs)
            _pass_on(sliced, node, ())


def _stages(sliced: SlicedGraph) -> dict[Var, int]:
    """How many finished sums lie, one after another, behind each value."""
    stage: dict[Var, int] = {}
    for node in sliced.nodes:
        finishing = node in sliced.slicings
        level = max((stage.get(v, 0) + (finishing and v in sliced.partial) for v in node.inputs), default=0)
        stage.update(dict.fromkeys(node.outputs, level))
    return stage


def _slice_call(sliced: SlicedGraph, node: Node, in_body: bool) -> Node | None:
    """A call is sliced if all of its bodies are. Returns the culprit if it is not."""
    if (devices := _devices(sliced, node)) is None:
        return node
    # Sums may build up in a carry. Within a body they may also arrive unfinished.
    arriving = {i for i, v in enumerate(node.inputs) if in_body and v in sliced.partial}
    body, summed, local = _settled_bodies(sliced, node, devices, arriving)
    if body.blockers:
        can_sink = node.op in SINKS and (not in_body or sliced.varies(node.inputs))
        is_sunk = can_sink and _slice_without_blockers(sliced, node, body, in_body)
        return None if is_sunk else next(iter(body.blockers.values()))
    carry, decider = _carry_ends(node), regions.rule(node).decider(node)
    if any(body.partial.get(end) != ("sum" if i in summed else None) for i, end in carry.items()):
        return node
    if decider in body.partial or (in_body and decider in sliced.partial):
        return node
    if (partial := _partial_results(node, body)) is None:
        return node

    origins = _result_origins(sliced, node, body, local)
    varies = [v in partial or v in sliced.labels.axes or bool(o) for v, o in zip(node.outputs, origins)]
    if not in_body and not all(varies):
        # What does not depend on the batch, such as a key, is made once by a call of its own.
        fixed = restrict(node, [not mark for mark in varies])
        if sliced.sees_rows(fixed.inputs):
            return node
        sliced.add(fixed)
        node = node.replace(outputs=[v if mark else v.like() for v, mark in zip(node.outputs, varies)])
    sliced.add(node, sliced.labelled(node))
    sliced.partial.update(partial)
    for v, found in zip(node.outputs, origins):
        sliced.localize([v], found)
    body.summed = [i for i, v in enumerate(node.outputs) if partial.get(v) == "sum"]
    sliced.bodies[node], sliced.addends[node], sliced.devices[node] = body, sorted(summed - arriving), devices
    return None


def _carry_ends(call: Node) -> dict[int, Var]:
    """For the position of each operand that starts a carry, what the body gives for it."""
    rule = regions.rule(call)
    return dict(zip(rule.carry(call), rule.results(call)[0]))


def _settled_bodies(
    sliced: SlicedGraph, call: Node, devices: int, summed: set[int]
) -> tuple[SlicedGraph, set[int], list[Origins]]:
    """The bodies on slices, which operands are partial sums, and the origins of each.

    A carry starts as it ends, so this repeats until the ends add nothing, or something blocks.
    """
    carry, local = _carry_ends(call), [sliced.origins([v]) for v in call.inputs]
    while True:
        body = _slice_bodies(sliced, call, devices, summed, local)
        ends = {i for i, end in carry.items() if end in body.partial}
        wider = [found | body.origins([carry[i]]) if i in carry else found for i, found in enumerate(local)]
        if body.blockers or (ends <= summed and wider == local):
            return body, summed, local
        summed, local = summed | ends, wider


def _result_origins(
    sliced: SlicedGraph, call: Node, body: SlicedGraph, local: list[Origins]
) -> list[Origins]:
    """Each result has those of the bodies' ends, of what steers the call, and of its carry's start."""
    rule = regions.rule(call)
    steering = sliced.origins([v]) | body.origins([v]) if (v := rule.decider(call)) else Origins()
    origins = [steering | body.origins(ends) for ends in zip(*rule.results(call))]
    for position, i in enumerate(rule.carry(call)):
        origins[position] |= local[i]
    return origins


def _partial_results(node: Node, body: SlicedGraph) -> dict[Var, str] | None:
    """None if branches disagree. Beside a partial sum, a branch may give what is the same in every slice."""
    partial = {}
    for v, *ends in zip(node.outputs, *regions.rule(node).results(node)):
        found = {body.partial.get(end) for end in ends}
        if len(found) > 1 and (found != {"sum", None} or body.origins(ends)):
            return None
        if kind := next(filter(None, found), None):
            partial[v] = kind
    return partial


def _slice_without_blockers(sliced: SlicedGraph, call: Node, body: SlicedGraph, in_body: bool) -> bool:
    """Slices `call` if whatever needs a finished sum can wait for a second call that sees no rows."""
    if any(sliced.sees_rows((*node.inputs, *node.outputs)) or not node.repeatable for node in body.blockers):
        return False
    first, second = SINKS[call.op](call.replace(bodies=tuple(body.graphs)), body.blockers)
    late = (second, *(node for graph in second.bodies for node in graph.nodes))
    values = [v for node in late for v in (*node.inputs, *node.outputs)]
    if sliced.sees_rows(values) or _slice_call(sliced, first, in_body) is not None:
        return False
    sliced.add(second)
    if in_body:  # The sums are not finished here either, so it must leave the enclosing loop in turn.
        sliced.blockers[second] = next(iter(body.blockers.values()))
    return True


def _devices(sliced: SlicedGraph, node: Node) -> int | None:
    """Among how many devices `node` divides the rows. None if its bodies do not see them as rows."""
    labels, is_manual = sliced.labels, regions.rule(node).is_manual
    for test, v in masked(node):
        axis = labels.of(v)
        if labels.of(test) != (axis if axis and axis.dim < len(test.shape) else None):
            return None
    counts = set()
    for outer, inner in across(node) if is_manual else [link[:2] for link in links(node)]:
        a, b = labels.of(outer), labels.of(inner)
        if a and b and (not is_manual or on_device(outer, inner, a) == b):
            counts.add(sliced.share(inner) if is_manual else 1)
        elif outer in labels.axes or inner in labels.axes:
            return None  # A loop over the batch itself, say.
    return counts.pop() if len(counts) == 1 else None


def _origin(sliced: SlicedGraph, reader: Node) -> Node:
    """The reduction over rows behind a partial value that `reader` reads."""
    for node in reversed(sliced.nodes):
        if any(v in sliced.partial and v in reader.inputs for v in node.outputs):
            reader = node
    return reader


def _slice_bodies(
    outside: SlicedGraph, call: Node, devices: int, summed: Collection[int], local: Sequence[Origins]
) -> SlicedGraph:
    """`summed` are the positions of the operands that are partial sums, and `local` parallels them all."""
    sliced = SlicedGraph(outside.labels, shared=outside.shared, divided=outside.divided * devices)
    for graph, positions in zip(call.bodies, regions.rule(call).operands(call)):
        for v, i in zip(graph.inputs, positions):
            if i in summed:
                sliced.partial[v] = "sum"
            sliced.localize([v], local[i])
        start = len(sliced.nodes)
        for whole in graph.nodes:
            for node in _parted(sliced, whole) if whole.op == BARRIER else [whole]:
                _slice_in_body(sliced, node)
        sliced.graphs.append(graph.replace(nodes=sliced.nodes[start:]))
    return sliced


def _slice_in_body(sliced: SlicedGraph, node: Node) -> None:
    """Inside a body there is no later pass, so a partial sum may only be used linearly."""
    partial = [v for v in node.inputs if v in sliced.partial]
    sums = all(sliced.partial[v] == "sum" for v in partial)
    sees_rows = sliced.sees_rows((*node.inputs, *node.outputs))
    if not partial or (sums and sees_rows and is_transparent(node)):
        return _slice_node(sliced, node, in_body=True)
    sliced.add(node)
    addends = linear_addends(node, sliced.partial) if sums and not sees_rows else None
    if addends is not None and not sliced.origins(node.inputs[i] for i in addends):
        return _pass_on(sliced, node, addends)
    # Only a call's first culprit is ever reported.
    sliced.blockers[node] = node if sliced.blockers else _origin(sliced, node)
    return None
