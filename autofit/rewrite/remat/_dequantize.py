"""Dequantizing a weight where it is read, each time.

JAX keeps a dequantized weight for the backward pass, like any other operand of a product, and so ends up
holding the whole model in floats. Making it again costs one pass over the weight, so every rewrite does.
"""

import functools
from collections.abc import Iterator, Sequence

from autofit import _compat as compat
from autofit.cost import REFERENCE
from autofit.graph import (
    BARRIER,
    Const,
    Graph,
    Node,
    Var,
    dequantized,
    is_quantized,
    kinds,
    prune,
    remembered,
    tied_values,
)
from autofit.rewrite.remat._cut import Problem
from autofit.rewrite.remat._loops import move_body, rewrite_pairs


def dequantized_late(graph: Graph, tied: frozenset[Var] = frozenset()) -> Graph:
    """`graph`, in which each reader of a dequantized weight has a copy of its own, made just before it.

    A body is told which of its values are `tied`, as a tie may be decided outside it.
    """
    return _dequantized_late(graph, tied) if any(map(is_quantized, graph.inputs)) else graph


@remembered
def _dequantized_late(graph: Graph, tied: frozenset[Var]) -> Graph:
    graph = rewrite_pairs(graph, functools.partial(_unstacked, tied=tied | tied_values(graph)))
    tied |= tied_values(graph)
    readers, nodes = graph.consumers(), list[Node]()
    for node, recipe in _with_recipes(graph, tied):
        names: dict[Var, Var] = {}
        others = {other for step in recipe for v in step.outputs for other in readers[v]} - {node, *recipe}
        if others or recipe != nodes[len(nodes) - len(recipe) :]:
            nodes += [step.cloned(names) for step in recipe]
        nodes.append(node.rewired(names).map_bodies(lambda body: dequantized_late(body, _within(body, tied))))
    return prune(graph.with_nodes(nodes))


def _within(body: Graph, values: frozenset[Var]) -> frozenset[Var]:
    """Plans share bodies, and with these alone they share what is made of them too."""
    return values.intersection(v for node in body.walk() for v in node.outputs)


def _with_recipes(graph: Graph, tied: frozenset[Var]) -> Iterator[tuple[Node, list[Node]]]:
    """Each node, with those that make the finished weights that it reads."""
    recipes = dequantized(graph.nodes, tied)
    unpacking = {step for recipe in recipes.values() for step in recipe}
    for node in graph.nodes:
        steps = () if node in unpacking else (step for v in node.inputs for step in recipes.get(v, ()))
        yield node, list(dict.fromkeys(steps))


def _unstacked(
    first: Node, second: Node, stacks: list[Var], tied: frozenset[Var]
) -> tuple[list[Node], list[Node]]:
    """A loop over layers stacks their weights for the backward loop, which is to make its own."""
    if first.op != "scan":
        return [first], [second]
    recipes = dequantized(first.body.nodes, tied | tied_values(first.body))
    steps = dict(zip(first.outputs, first.body.outputs))
    if not (weights := [v for v in stacks if steps[v] in recipes]):
        return [first], [second]
    unpacking = {node for v in weights for node in recipes[steps[v]]}

    def choose(problem: Problem, nodes: Sequence[Node]) -> frozenset[int]:
        return problem.closure(lambda n: nodes[n] in unpacking)

    return move_body(first, second, weights, REFERENCE, choose)


def with_dequantizing_held(graph: Graph) -> Graph:
    """The last step. XLA would merge the copies again, make them early, or move them out of a loop.

    So the codes wait behind a barrier for the reader's other operand:

        x, codes = optimization_barrier((x, codes))
        y = x @ (codes * scales)
    """
    if not any(map(is_quantized, graph.inputs)):
        return graph
    ready: dict[Var, int] = {}  # For each value, the position of the last kernel that it waits for.
    nodes: list[Node] = []
    for i, (node, recipe) in enumerate(_with_recipes(graph, tied_values(graph))):
        if node.op in kinds.LIGHT:
            last = max((ready.get(v, 0) for v in node.inputs), default=0)
            nodes.append(node)
        else:
            last = i
            nodes += _held(node.map_bodies(with_dequantizing_held), recipe, ready)
        ready.update(dict.fromkeys(node.outputs, last))
    return prune(graph.with_nodes(nodes))


def _held(reader: Node, recipe: list[Node], ready: dict[Var, int]) -> list[Node]:
    """A product may take the codes as they are, and XLA then casts them."""
    made = {v for node in recipe for v in node.outputs}
    unpacking = [*recipe, reader] if reader.op in kinds.PRODUCTS else recipe
    codes = [v for node in unpacking for v in node.inputs if is_quantized(v) and v not in made]
    others = [v for v in reader.inputs if v.is_float and v not in made and v not in codes]
    others = [v for v in others if not (isinstance(v, Const) or v.on_host or compat.is_ref(v.aval))]
    if not codes or not others:
        return [reader]
    rows = max(others, key=lambda v: (ready.get(v, 0), v.bytes))
    names = {v: v.like() for v in (rows, *codes)}
    barrier = reader.helper(BARRIER, list(names), list(names.values()))
    return [barrier, *(node.cloned(names) for node in recipe), reader.rewired(names)]
