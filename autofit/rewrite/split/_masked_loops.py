"""Recognising a loop that runs until every row is done, and holds those that are.

    while going(x).any():
        x = where(going(x), step(x), x)

This is `vmap` of a `while`, written out. Once a slice's rows are done, further trips would change none of
them, so the slice may stop there: `any` only keeps the rows in lockstep. That holds if each carry that the
test or the rest of the step reads is held in this way. Another, such as a counter, may steer the body.
"""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from autofit.graph import LOCKSTEP, Const, Graph, Node, Var, regions

_SPREADING = ("broadcast_in_dim", "reshape")
# The reduction that asks whether any row goes on, if its result is taken as it is, or negated.
_ASKING = {("reduce_or", True): LOCKSTEP["unvmap_any"], ("reduce_and", False): LOCKSTEP["unvmap_all"]}


class _Term(NamedTuple):
    """A value by how it is made: equal expressions get one `number`. It reads the carries at `reads`."""

    number: int
    reads: frozenset[int] = frozenset()
    positive: bool = True

    def negated(self) -> "_Term":
        return self._replace(positive=not self.positive)


def mark_masked_loops(graph: Graph) -> Graph:
    """`graph`, with the test of each such loop marked as a lockstep reduction."""
    if not any(node.bodies for node in graph.nodes):
        return graph
    read = {v for node in graph.nodes for v in node.inputs}.union(graph.outputs)
    nodes = (node.map_bodies(mark_masked_loops) for node in graph.nodes)
    return graph.with_nodes(_marked(node, read) if node.op == "while" else node for node in nodes)


def _marked(loop: Node, read: set[Var]) -> Node:
    test, body = loop.bodies
    for question, positive in _questions(test, test.outputs[0], True):
        terms, makers = _terms(loop), body.producers()
        going = terms[question.inputs[0]] if positive else terms[question.inputs[0]].negated()
        carry = body.inputs[len(body.inputs) - len(body.outputs) :]
        needed = going.reads.union(i for i, v in enumerate(loop.outputs) if v in read)
        if all(_is_held(carry[i], makers.get(body.outputs[i]), going, terms, makers) for i in needed):
            marked = question.replace(op=_ASKING[question.op, positive])
            return loop.replace(
                bodies=(test.with_nodes(marked if n is question else n for n in test.nodes), body)
            )
    return loop


def _questions(test: Graph, v: Var, positive: bool) -> Iterator[tuple[Node, bool]]:
    """The reductions without whose yes, or whose no if not `positive`, the loop stops."""
    node = test.producers().get(v)
    if node is None or v.shape or len(test.consumers()[v]) > 1:
        return
    if (node.op, positive) in _ASKING:
        yield node, positive
    elif node.op in ("not", "and" if positive else "or"):
        for u in node.inputs:
            yield from _questions(test, u, positive ^ (node.op == "not"))
    elif node.op == "convert_element_type" and node.inputs[0].dtype == bool:
        yield from _questions(test, node.inputs[0], positive)


def _terms(loop: Node) -> dict[Var, _Term]:
    numbers: dict[Hashable, int] = {}
    terms: dict[Var, _Term] = {}
    carry = regions.rule(loop).carry(loop)

    def term(key: Hashable, reads: frozenset[int] = frozenset()) -> _Term:
        return _Term(numbers.setdefault(key, len(numbers)), reads)

    for graph, positions in zip(loop.bodies, regions.rule(loop).operands(loop)):
        for v, i in zip(graph.inputs, positions):
            terms[v] = term(i, frozenset([carry.index(i)])) if i in carry else term(loop.inputs[i].identity)
        for node in graph.nodes:
            terms.update({v: term(v.identity) for v in node.inputs if isinstance(v, Const)})
            operands = tuple(terms[v] for v in node.inputs)
            if node.op == "not" and node.inputs[0].dtype == bool:
                terms[node.outputs[0]] = operands[0].negated()
                continue
            is_plain = node.repeatable and not node.bodies
            key = (node.primitive or node.op, operands, *node.params.items()) if is_plain else node
            reads = frozenset[int]().union(*(operand.reads for operand in operands))
            terms.update({v: term((key, i), reads) for i, v in enumerate(node.outputs)})
    return terms


def _is_held(
    old: Var, maker: Node | None, going: _Term, terms: dict[Var, _Term], makers: dict[Var, Node]
) -> bool:
    """Whether `maker` gives `old` back wherever `going` is false."""
    if maker is None:
        return False
    if maker.op in ("and", "or"):  # The flag itself: `going & ...`, or `done | ...`.
        return old in maker.inputs and terms[old] == (going if maker.op == "and" else going.negated())
    if maker.op != "select_n" or len(maker.inputs) != 3:
        return False
    mask, if_false, if_true = maker.inputs
    wanted = going if if_false is old else going.negated() if if_true is old else None
    while terms[mask] != wanted and mask in makers and makers[mask].op in _SPREADING:
        mask = makers[mask].inputs[0]
    return terms[mask] == wanted
