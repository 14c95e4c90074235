"""Which operations on stacked arrays could run a layer at a time, inside a loop over those layers.

An operation qualifies if its axis rule treats the layers independently, and it needs nothing that exists
only once the loop has ended. So Adam's update does, and the scaling by a global norm does not. A reduction
over the layers, such as that norm's, does too: each layer gives its part.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from autofit.graph import Graph, Node, Var, closure, kinds, remembered, tied_values, ties
from autofit.graph.axes import Axis, Slicing, follow
from autofit.rewrite.split import COMBINE, is_widened

LAYERS = Axis(0)
# None of these depends on where in the stack a layer lies, as an `iota` or a random draw does.
_CHEAP = kinds.ELEMENTWISE | {
    "broadcast_in_dim",
    "reshape",
    "squeeze",
    "transpose",
    "copy",
    "sharding_constraint",
}
_BY_LAYER = _CHEAP | {f"reduce_{kind}" for kind in COMBINE} | {"dot_general", "psum"}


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
    return _grouped(graph, _following(graph, loop, seeds))


def finishing(graph: Graph, loop: Node, seeds: Iterable[Var]) -> list[Group]:
    """The part of that which leads to an output or to a reduction. `loop` need not be in `graph` yet."""
    slicings, outputs, makers = _following(graph, loop, seeds), set(graph.outputs), _makers(graph)
    last = [
        node for node, slicing in slicings.items() if slicing.reduce or not outputs.isdisjoint(node.outputs)
    ]
    kept = closure(last, lambda node: (maker for v in node.inputs if (maker := makers.get(v)) in slicings))
    return _grouped(graph, {node: slicing for node, slicing in slicings.items() if node in kept})


def _following(graph: Graph, loop: Node, seeds: Iterable[Var]) -> dict[Node, Slicing]:
    layered = dict.fromkeys((v for v in seeds if not v.sharded_over(0)), LAYERS)
    inside = set(loop.outputs).intersection(layered)
    early, late = _needed_before(graph, loop), set(loop.outputs) - inside
    slicings: dict[Node, Slicing] = {}
    for node in graph.nodes:
        if node is loop or node in early:
            continue
        first = next((v for v in node.inputs if v in layered), None)
        is_late = not node.repeatable or not late.isdisjoint(node.inputs)
        if first and not is_late and (slicing := _slicing(graph, node, first, layered[first], layered)):
            slicings[node] = slicing
            layered.update(_stacks(node.outputs, slicing.outputs))
            (late if slicing.reduce else inside).update(node.outputs)
        elif is_late or not inside.isdisjoint(node.inputs):
            late.update(node.outputs)
    return slicings


def _grouped(graph: Graph, slicings: Mapping[Node, Slicing]) -> list[Group]:
    return [_with_feeders(graph, {node: slicings[node] for node in nodes}) for nodes in _connected(slicings)]


def _with_feeders(graph: Graph, slicings: Mapping[Node, Slicing]) -> Group:
    """These nodes, with the cheap ones behind them. Whatever else reads those has a copy of its own."""
    made = {v for node in slicings for v in _stacks(node.outputs, slicings[node].outputs)}
    readers, outputs = _readers(graph), set(graph.outputs)
    given = [v for v in made if v in outputs or any(node not in slicings for node in readers[v])]
    found, taken, makers = dict(slicings), dict[Var, None](), _makers(graph)

    def behind(node: Node) -> Iterable[Node]:
        for v, axis in _stacks(node.inputs, found[node].inputs).items():
            if (maker := makers.get(v)) in found:
                continue
            if maker and maker.op in _CHEAP and (slicing := _slicing(graph, maker, v, axis, {v: axis})):
                found[maker] = slicing
                yield maker
            else:
                taken[v] = None

    closure(slicings, behind)
    position = _positions(graph)
    ordered = {node: found[node] for node in sorted(found, key=position.__getitem__)}
    return Group(ordered, taken, sorted(given, key=lambda v: position[makers[v]]))


def _stacks(values: Iterable[Var], axes: Iterable[Axis | None]) -> dict[Var, Axis]:
    return {v: axis for v, axis in zip(values, axes) if axis}


def _slicing(graph: Graph, node: Node, v: Var, axis: Axis, known: Mapping[Var, Axis]) -> Slicing | None:
    """How `node` runs on one layer of `v`, if it can and that agrees with the `known` stacks."""
    if node.op not in _BY_LAYER or is_tied(graph, node):
        return None
    for slicing in follow(node, v, axis):
        pairs = list(zip((*node.inputs, *node.outputs), (*slicing.inputs, *slicing.outputs)))
        if any(known.get(u, a) != a or (a and (a.dim, a.outer) != (0, 1)) for u, a in pairs):
            continue
        if any(a and (u.sharded_over(0) or not u.elements) for u, a in pairs):
            continue
        # The layers' parts are stacked until the loop ends, so they must be small, and must not be rounded.
        result = node.outputs[0]
        if not slicing.reduce or not (result.shape or is_widened(slicing.reduce, result.dtype)):
            return slicing
    return None


def _needed_before(graph: Graph, loop: Node) -> Collection[Node]:
    """The nodes that `loop` needs, and those that an effect before it does. A new loop follows all others."""
    makers, first = _makers(graph), [node for node in graph.nodes if node.op not in kinds.LIGHT]
    if loop in _positions(graph):
        first = [loop, *(node for node in graph.nodes[: _positions(graph)[loop]] if not node.repeatable)]
    return closure(first, lambda node: (makers[v] for v in node.inputs if v in makers))


def _connected(slicings: Mapping[Node, Slicing]) -> list[list[Node]]:
    at: dict[Var, list[Node]] = {}
    stacks = {n: _stacks((*n.inputs, *n.outputs), (*t.inputs, *t.outputs)) for n, t in slicings.items()}
    for node, values in stacks.items():
        for v in values:
            at.setdefault(v, []).append(node)
    found, seen = [], set[Node]()
    for node in slicings:
        if node not in seen:
            found.append(list(closure([node], lambda n: (other for v in stacks[n] for other in at[v]))))
            seen.update(found[-1])
    return found


def is_tied(graph: Graph, node: Node) -> bool:
    """Whether `node` must stay where it is: elsewhere, XLA might round its result in another way."""
    return node in ties(graph) or not tied_values(graph).isdisjoint(node.outputs)


@remembered
def _positions(graph: Graph) -> dict[Node, int]:
    return {node: i for i, node in enumerate(graph.nodes)}


_makers, _readers = remembered(Graph.producers), remembered(Graph.consumers)
