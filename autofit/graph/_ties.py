"""Decisions that break if a value is computed twice.

XLA fuses and rounds each copy of a value in its own way, so two copies may differ in their last bit. Smooth
arithmetic does not mind. Two kinds of decision do.

A *tie* compares a value with something picked from that same value, so the two sides are equal by
construction. The gradient of a maximum is one:

    h = x @ w                  # the source
    top = h.max(0)             # between the source and the decision
    mask = h == top            # the decision

With `top` from one copy of `h` and `mask` from another, nothing matches, and the gradient is zero or NaN. A
threshold taken from `top_k` or a median is a tie too. So is `h - h.min()` on its way to a root or a logarithm
(see `_edges.py`), where the subtraction is the decision. Both sides of a tie must come from one copy.

A *choice*, such as `argmax` or `sort`, turns floats into positions. See `_choices.py`.

A plain threshold, such as a ReLU's `h > 0`, is neither: only entries within a rounding of it can fall the
other way, as they would on another device. A tie that is hidden in an opaque call, or has a dense product
between the value and its pick, is not seen.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from autofit.graph import kinds
from autofit.graph._choices import choices
from autofit.graph._edges import at_edges
from autofit.graph._flow import closure, flow
from autofit.graph._ir import BARRIER, Graph, Node, Var, remembered
from autofit.graph._picks import CHEAP, Picks, Window
from autofit.graph._prune import prune

_THRESHOLDS = {"max": lax.ge_p, "min": lax.le_p}
_ARITHMETIC = {"add", "sub", "mul", "div"}


class Tie(NamedTuple):
    """A decision, and the `values` on the way to it from its `sources`, those included.

    `between` are the nodes that make them, in order. It is None if a loop, a call or a barrier lies on the
    way. Such a tie cannot be made afresh in one place, so its values must not be computed twice at all.
    """

    decision: Node
    sources: frozenset[Var]
    values: frozenset[Var]
    between: tuple[Node, ...] | None

    def afresh(self) -> list[Node]:
        """The decision, after copies of the nodes between that nothing else reads."""
        names: dict[Var, Var] = {}
        return [*[node.cloned(names) for node in self.between or ()], self.decision.rewired(names)]


@remembered
def ties(graph: Graph) -> dict[Node, Tie]:
    """The ties in `graph` and its bodies, by decision."""
    return {tie.decision: tie for tie in _find(graph, {})}


def spanning_ties(graph: Graph) -> set[Var]:
    """The values of the ties that cannot be made afresh."""
    return {v for tie in ties(graph).values() if tie.between is None for v in tie.values}


@remembered
def single_copies(graph: Graph) -> frozenset[Var]:
    """The values that must be computed only once: those, and the results of choices."""
    return frozenset(spanning_ties(graph).union(*(node.outputs for node in choices(graph))))


@remembered
def tied_values(graph: Graph) -> frozenset[Var]:
    """All that a rewrite must leave where it is, unless it moves whole ties."""
    return single_copies(graph).union(*(tie.values for tie in ties(graph).values()))


def with_ties_afresh(graph: Graph, nodes: Iterable[Node]) -> list[Node]:
    """`nodes` of `graph`, ready to run on other copies of their operands: each tie reads only its sources."""
    found = ties(graph)
    return [new for node in nodes for new in (found[node].afresh() if node in found else [node])]


def isolate_ties(graph: Graph) -> Graph:
    """Gives each tie its own nodes, just before its decision, so that a rewrite can move them as one.

    Where the user wrote an expression twice, once for each side, XLA merges the two. So does this.
    """
    same, makers = _duplicates(graph), flow(graph).maker
    plain = graph.expanded(lambda node: [_as_threshold(node, makers, same)])
    found = {tie.decision: tie for tie in _find(plain, same) if tie.between is not None}

    def isolated(node: Node) -> list[Node]:
        if node not in found:
            return [node]
        between = tuple(n.rewired(same).replace(source=node.source) for n in found[node].between or ())
        return found[node]._replace(decision=node.rewired(same), between=between).afresh()

    result = plain.expanded(isolated)
    return graph if result is graph else prune(result)


def _as_threshold(node: Node, makers: Mapping[Var, Node], same: Mapping[Var, Var]) -> Node:
    """`x == max(x, y)`, in the gradient of every `maximum` and `clip`, is `x >= y`, which is no tie."""
    if node.op != "eq" or not node.inputs[0].is_float:
        return node
    for side, top in itertools.permutations(node.rewired(same).inputs):
        if (pick := makers.get(top)) and pick.op in _THRESHOLDS:
            for x, y in itertools.permutations(pick.rewired(same).inputs):
                if x is side:
                    primitive = _THRESHOLDS[pick.op]
                    return node.replace(op=primitive.name, primitive=primitive, inputs=[x, y])
    return node


def store_sources(graph: Graph) -> Graph:
    """Puts each tie's sources through a barrier, as the last step of a rewrite.

    XLA makes copies of its own: it may fuse a cheap value into each of its readers, and contract a multiply
    and an add differently in each. A rewrite changes what is fused, so it must not leave that to chance.
    """
    sources = {v for tie in ties(graph).values() for v in tie.sources}

    def stored(node: Node) -> list[Node]:
        if node.bodies or node.op == BARRIER or sources.isdisjoint(node.outputs):
            return [node]
        made = {v: v.like() for v in node.outputs if v in sources}
        barrier = node.helper(BARRIER, list(made.values()), list(made))
        return [node.replace(outputs=[made.get(v, v) for v in node.outputs]), barrier]

    return graph.expanded(stored) if sources else graph


def _jumps(node: Node) -> bool:
    """Whether a last-bit change in a float operand can change the result by much."""
    if node.op == "convert_element_type":
        return node.inputs[0].is_float and not jnp.issubdtype(node.outputs[0].dtype, jnp.inexact)
    return node.op in kinds.JUMPING and node.inputs[0].is_float


def _duplicates(graph: Graph) -> dict[Var, Var]:
    """For each value that an earlier node of the same graph or body has already computed, that one."""
    same: dict[Var, Var] = {}
    first: dict[Any, Node] = {}
    for node in graph.nodes:
        for body in node.bodies:
            same.update(_duplicates(body))
        if node.op in CHEAP or node.op in kinds.REDUCTIONS or node.op in kinds.PRODUCTS:
            operands = tuple(same.get(v, v).identity for v in node.inputs)
            earlier = first.setdefault((node.op, operands, *node.params.items()), node)
            same.update(zip(node.outputs, earlier.outputs) if earlier is not node else ())
    return same


def _find(graph: Graph, same: Mapping[Var, Var]) -> Iterator[Tie]:
    picks, order = Picks(graph, same), {node: i for i, node in enumerate(graph.walk())}
    windows = {node: picks.window(node) for node in order if _jumps(node)}
    # Beyond what a comparison's own search covers, a value that meets its pick is assumed to be tied there.
    unsettled = [v for window in windows.values() if window.is_partial for v in window.sides]
    beyond = (picks.maker.get(v) for v in closure(unsettled, picks.operands))
    assumed = {node for node in beyond if node and node.op in _ARITHMETIC and node in picks.meetings}
    for node in assumed | at_edges(graph):
        # The sweep takes no sum or broadcast for a pick. Those count in a difference, and not in a norm.
        if len(picks.floats(node.inputs)) > 1 and (node.op == "sub" or node in picks.meetings):
            windows[node] = picks.window(node)
    for decision in sorted(windows, key=order.__getitem__):
        window = windows[decision]
        if window.sources and not (_jumps(decision) and window.is_clear_of_the_jump()):
            yield _tie(decision, window, order)


def _tie(decision: Node, window: Window, order: Mapping[Node, int]) -> Tie:
    values = window.tied_values()
    steps = [v for v in values if not values.isdisjoint(window.operands[v])]
    nodes = {window.maker.get(v) for v in steps}
    between = None if None in nodes else tuple(sorted(filter(None, nodes), key=order.__getitem__))
    return Tie(decision, frozenset(values.difference(steps)), frozenset(values), between)
