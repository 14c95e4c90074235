"""Fusing a whole step's attention.

Where a loop stacks the weights for its backward twin, the forward body is fused first. What is left of the
region there is tied to the kernel's results, and moved into the twin. That stacks those results in place of
the weights, and puts all of the backward pass in one body, where it is found like any other.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from autofit.cost import REFERENCE
from autofit.graph import (
    Const,
    Graph,
    Node,
    Var,
    closure,
    flow,
    in_order,
    kinds,
    prune,
    regions,
    remembered,
    source_line,
)
from autofit.rewrite._broadcasts import sink_broadcasts
from autofit.rewrite.attention._find import KEPT, Attention, is_candidate
from autofit.rewrite.attention._replace import Replacement
from autofit.rewrite.attention._terms import Index, NotFusedError
from autofit.rewrite.remat import recompute_bodies
from autofit.rewrite.remat._cut import Problem
from autofit.rewrite.tiles._invariants import with_invariants_inside
from autofit.rewrite.tiles._positions import with_iotas
from autofit.rewrite.tiles._step import insides


class Fused(NamedTuple):
    """`refusals` has a sentence for each line of attention that is left as it was."""

    graph: Graph
    refusals: Sequence[str]


@remembered
def has_candidates(graph: Graph) -> bool:
    if any(has_candidates(body) for node in graph.nodes for body in node.bodies):
        return True
    index = Index(graph)
    return any(is_candidate(index, node) and _is_pairwise(node) for node in graph.nodes)


@remembered
def fused(graph: Graph, kernel: str, rounds: bool) -> Fused:
    """With `rounds`, attention in float32 is fused too."""
    if not has_candidates(graph):
        return Fused(graph, ())
    fuser, ready = _Fuser(kernel), _gathered(with_iotas(graph))
    result = fuser.graph(ready, ready, rounds)
    return Fused(graph if result is ready else result.expanded(_untied), list(fuser.refusals))


def _is_pairwise(product: Node) -> bool:
    """Logits and a router's scores are exponentiated too, but have no heads, and are not square."""
    shape = product.outputs[0].shape
    return bool(product.params["dimension_numbers"][1][0]) or (len(shape) > 1 and shape[-2] == shape[-1])


@remembered
def _gathered(graph: Graph) -> Graph:
    """`graph`, where each body makes its own masks, knows its constants, and takes no value twice."""
    while (sunk := sink_broadcasts(graph)) is not graph:
        graph = sunk
    return prune(_merged(with_invariants_inside(graph)))


def _merged(graph: Graph) -> Graph:
    return graph.with_nodes(_with_operands_merged(node) if node.bodies else node for node in graph.nodes)


def _with_operands_merged(node: Node) -> Node:
    rule, bodies = regions.rule(node), []
    for body, places in zip(node.bodies, rule.operands(node)):
        first, names = dict[Any, Var](), dict[Var, Var]()
        for v, i in zip(body.inputs, places):
            outer, part = (
                node.inputs[i],
                node.params["in_specs"][i] if rule.is_manual else v in rule.stepped(node),
            )
            if i not in rule.carry(node):
                is_known = isinstance(outer, Const) and not part and not rule.is_manual
                names[v] = outer if is_known else first.setdefault((outer.identity, part), v)
        bodies.append(_merged(body.rewired(names)))
    return node.replace(bodies=tuple(bodies))


def _untied(node: Node) -> list[Node]:
    return [node.helper("copy", node.inputs[:1], node.outputs)] if node.op == KEPT else [node]


class _Fuser:
    def __init__(self, kernel: str) -> None:
        self._kernel, self.refusals = kernel, dict[str, None]()

    def graph(self, graph: Graph, inside: Graph, rounds: bool) -> Graph:
        """`inside` is `graph` without the results that only its backward twin reads."""
        if inner := insides(inside):
            graph = self._bodies(graph, inner, rounds)
            repeated = {node for each in graph.nodes for body in each.bodies for node in _tied(body)}

            def choose(problem: Problem, nodes: Sequence[Node]) -> frozenset[int]:
                """A checkpoint may make the queries again, so they are traced back to what is kept anyway."""
                kept = {problem.producer[v] for v in problem.wanted}
                return problem.closure(
                    lambda n: nodes[n] in repeated or (nodes[n].op in kinds.LIGHT and n not in kept)
                )

            if repeated:
                graph = _gathered(recompute_bodies(graph, REFERENCE, choose))
                graph = self._bodies(graph, insides(graph.replace(outputs=inside.outputs)), rounds)
        return self._flat(graph, set(inside.outputs), rounds)

    def _bodies(self, graph: Graph, inner: dict[Node, list[Graph]], rounds: bool) -> Graph:
        def treated(node: Node) -> Node:
            # A loop that runs to a tolerance might never end in fewer bits.
            pairs = zip(node.bodies, inner.get(node, ()))
            may_round = rounds and node.op != "while"
            bodies = tuple(self.graph(body, inside, may_round) for body, inside in pairs)
            return node if bodies == node.bodies else node.replace(bodies=bodies)

        return graph.with_nodes(map(treated, graph.nodes))

    def _flat(self, graph: Graph, outputs: set[Var], rounds: bool) -> Graph:
        index, taken, names = Index(graph), set[Var](), dict[Var, Var]()
        new: dict[Node, list[Node]] = {}
        for node in (node for node in graph.nodes if is_candidate(index, node)):
            try:
                found = Attention(index, node, outputs)
                if not found.ends or not taken.isdisjoint(found.inside):
                    continue
                replacement = Replacement(found, self._kernel, rounds)
            except (NotFusedError, RecursionError) as error:
                if _is_pairwise(node):
                    self.refusals[f"Attention at {source_line(node)} is not fused, because {error}"] = None
                continue
            taken.update(found.inside)
            names.update(replacement.names)
            new.update({before: [*nodes, before] for before, nodes in replacement.nodes.items()})
            if not found.inside.keys().isdisjoint(set(graph.outputs) - outputs):
                new[node] = replacement.keeping()
        if not new:
            return graph
        nodes = [each.rewired(names) for node in graph.nodes for each in new.get(node, [node])]
        # An output that is a residual stays the region's, and moves with it.
        return in_order(
            Graph(graph.inputs, nodes, [names.get(v, v) if v in outputs else v for v in graph.outputs])
        )


def _tied(body: Graph) -> set[Node]:
    """What is left of the regions whose forward pass is fused, with their masks."""
    if not (ties := [node for node in body.walk() if node.op == KEPT]):
        return set()
    left = flow(body).downstream(v for node in ties for v in (node.inputs[0], *node.outputs))
    makers = body.producers()

    def spread(node: Node) -> list[Node]:
        behind = (makers[v] for v in node.inputs if v in makers and makers[v].op in kinds.LIGHT)
        return [each for each in behind if each.op == "broadcast_in_dim" or each.outputs[0].dtype == bool]

    return set(closure((node for node in body.nodes if not left.isdisjoint(node.outputs)), spread))
