"""Which operations on stacked arrays could run a layer at a time, inside a loop over those layers.

An operation qualifies if its axis rule treats the layers independently, and it needs nothing that exists
only once the loop has ended. So Adam's update does, and the scaling by a global norm does not. A reduction
over the layers, such as that norm's, does too: each layer gives its part.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from autofit.graph import Graph, Node, Phase, Var, closure, kinds, phase, remembered, roles, source_line
from autofit.graph.axes import Axis, Slicing
from autofit.rewrite.layerwise._parts import slicings
from autofit.rewrite.split import COMBINE, is_widened

LAYERS = Axis(0)
CHEAP = kinds.ELEMENTWISE | {
    "broadcast_in_dim",
    "reshape",
    "squeeze",
    "transpose",
    "copy",
    "sharding_constraint",
}
# Of the model's own operations only these move. Those of an update may be any.
_OF_THE_MODEL = CHEAP | {f"reduce_{kind}" for kind in COMBINE} | {"dot_general", "psum"}


class Cut:
    """What a loop over layers can take in. A loop over tiles of rows differs in each of these.

    Attributes:
      by_index: A part knows where in the whole it lies.
      stores: What is made in the loop and read after it comes out of the loop, and is not made again.
    """

    by_index, stores = False, True

    def allows(self, node: Node, slicing: Slicing) -> bool:
        if node.op not in _OF_THE_MODEL and phase(node) is not Phase.OUTSIDE:
            return False
        if any(axis and axis.dim for axis in (*slicing.inputs, *slicing.outputs)):
            return False
        # The layers' parts are stacked until the loop ends, so they must be small, and must not be rounded.
        result = node.outputs[0]
        return not slicing.reduce or not (result.shape or is_widened(slicing.reduce, result.dtype))

    def remakes(self, node: Node, v: Var) -> bool:
        """Whether the loop should make its own part of `v`, by a copy of `node`."""
        return node.op in CHEAP

    def slicing(self, graph: Graph, node: Node, known: Mapping[Var, Axis]) -> Slicing | None:
        """How `node` runs on one part, if it can and that agrees with the `known` stacks."""
        for slicing in slicings(graph, node, known, self.by_index):
            pairs = list(zip((*node.inputs, *node.outputs), (*slicing.inputs, *slicing.outputs)))
            if any(known.get(u, a) != a for u, a in pairs):
                continue
            is_awkward = any(a and (a.outer > 1 or u.sharded_over(a.dim) or not u.elements) for u, a in pairs)
            if not is_awkward and self.allows(node, slicing):
                return slicing
        return None


BY_LAYER = Cut()


class Group(NamedTuple):
    """Nodes that hand stacks to each other, in order, with where the layers lie in each.

    Attributes:
      taken: The stacks that they read and do not make.
      given: The stacks that they make, and that something else reads.
    """

    slicings: Mapping[Node, Slicing]
    taken: Collection[Var]
    given: Collection[Var]


def groups(graph: Graph, loop: Node, seeds: Iterable[Var]) -> list[Group]:
    """All that follows from the stacks `seeds`, and could run in `loop`."""
    return _grouped(graph, _following(graph, loop, dict.fromkeys(seeds, LAYERS), BY_LAYER), BY_LAYER)


def finishing(graph: Graph, loop: Node | None, seeds: Mapping[Var, Axis], cut: Cut = BY_LAYER) -> list[Group]:
    """The part of that which leads to an output or to a reduction. With no `loop`, it is for a new one."""
    found, outputs, makers = _following(graph, loop, seeds, cut), set(graph.outputs), _makers(graph)
    last = [
        node for node, at in found.items() if at.reduce or outputs & stacks(node.outputs, at.outputs).keys()
    ]
    kept = closure(last, lambda node: (maker for v in node.inputs if (maker := makers.get(v)) in found))
    return _grouped(graph, {node: slicing for node, slicing in found.items() if node in kept}, cut)


def why_outside(graph: Graph, loop: Node, seeds: Iterable[Var]) -> str:
    """The first operation on the stacks `seeds` that cannot run in `loop`, and its reason."""
    layered = dict.fromkeys(seeds, LAYERS)
    found = _following(graph, loop, layered, BY_LAYER)
    for node in graph.nodes:
        if node in found:
            layered.update(stacks(node.outputs, found[node].outputs))
        elif not layered.keys().isdisjoint(node.inputs):
            name = f"`{node.op}` at {source_line(node)}"
            if BY_LAYER.slicing(graph, node, layered):
                return (
                    f"{name} needs what exists only once the backward loop has ended, such as a global norm"
                )
            return f"{name} cannot run on one layer of the gradient at a time"
    return ""


def _following(graph: Graph, loop: Node | None, seeds: Mapping[Var, Axis], cut: Cut) -> dict[Node, Slicing]:
    layered = {v: axis for v, axis in seeds.items() if not v.sharded_over(axis.dim)}
    results = set(loop.outputs if loop else ())
    inside = results.intersection(layered)
    early, late = _needed_before(graph, loop), results - inside
    found: dict[Node, Slicing] = {}
    for node in graph.nodes:
        if node in early:
            continue
        follows = not layered.keys().isdisjoint(node.inputs)
        is_late = not node.repeatable or not late.isdisjoint(node.inputs)
        if follows and not is_late and (slicing := cut.slicing(graph, node, layered)):
            found[node], made = slicing, stacks(node.outputs, slicing.outputs)
            layered.update(made)
            inside.update(made)
            late.update(v for v in node.outputs if v not in made)
        elif is_late or not inside.isdisjoint(node.inputs):
            late.update(node.outputs)
    return found


def _grouped(graph: Graph, found: Mapping[Node, Slicing], cut: Cut) -> list[Group]:
    return [with_feeders(graph, {node: found[node] for node in nodes}, cut) for nodes in _connected(found)]


def with_feeders(graph: Graph, slicings: Mapping[Node, Slicing], cut: Cut) -> Group:
    """These nodes, with those behind them that `cut` makes again. Whatever else reads those keeps its own."""
    made = {v for node in slicings for v in stacks(node.outputs, slicings[node].outputs)}
    readers, outputs = _readers(graph), set(graph.outputs)
    given = [v for v in made if v in outputs or (cut.stores and any(n not in slicings for n in readers[v]))]
    found, taken, makers = dict(slicings), dict[Var, None](), _makers(graph)

    def behind(node: Node) -> Iterable[Node]:
        for v, axis in stacks(node.inputs, found[node].inputs).items():
            if (maker := makers.get(v)) in found:
                continue
            if maker and cut.remakes(maker, v) and (slicing := cut.slicing(graph, maker, {v: axis})):
                found[maker] = slicing
                yield maker
            else:
                taken[v] = None

    closure(slicings, behind)
    position = _positions(graph)
    ordered = {node: found[node] for node in sorted(found, key=position.__getitem__)}
    return Group(
        ordered, taken, sorted(given, key=lambda v: (position[makers[v]], makers[v].outputs.index(v)))
    )


def stacks(values: Iterable[Var], axes: Iterable[Axis | None]) -> dict[Var, Axis]:
    return {v: axis for v, axis in zip(values, axes) if axis}


def _needed_before(graph: Graph, loop: Node | None) -> Collection[Node]:
    """`loop`, what it needs, and what an effect before it does. A new loop follows the model."""
    if loop:
        first = [loop, *(node for node in graph.nodes[: _positions(graph)[loop]] if not node.repeatable)]
    else:
        update = roles(graph).update
        first = [n for n in graph.nodes if n.op not in kinds.LIGHT and (n not in update or not n.repeatable)]
    makers = _makers(graph)
    return closure(first, lambda node: (makers[v] for v in node.inputs if v in makers))


def _connected(slicings: Mapping[Node, Slicing]) -> list[list[Node]]:
    at: dict[Var, list[Node]] = {}
    touched = {n: stacks((*n.inputs, *n.outputs), (*t.inputs, *t.outputs)) for n, t in slicings.items()}
    for node, values in touched.items():
        for v in values:
            at.setdefault(v, []).append(node)
    found, seen = [], set[Node]()
    for node in slicings:
        if node not in seen:
            found.append(list(closure([node], lambda n: (other for v in touched[n] for other in at[v]))))
            seen.update(found[-1])
    return found


@remembered
def _positions(graph: Graph) -> dict[Node, int]:
    return {node: i for i, node in enumerate(graph.nodes)}


_makers, _readers = remembered(Graph.producers), remembered(Graph.consumers)
