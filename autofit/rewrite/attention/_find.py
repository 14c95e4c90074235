"""Finding attention, forward and backward, however it is written.

There are no templates. From a product whose result reaches an exponential, the search follows all that is
made from it, and stops at each value that is identically attention's output or one of its gradients. If
nothing else leaves that region, a kernel can give those *ends*, and the region is dead.
"""

import heapq
import math
from collections.abc import Collection, Iterator, Sequence

from autofit.graph import BARRIER, Node, Var, closure, kinds, source_line
from autofit.rewrite.attention._identity import BIAS, KEY, OUTPUT, QUERY, VALUE, Trial
from autofit.rewrite.attention._reading import Reading
from autofit.rewrite.attention._terms import MOVES, Atom, Index, NotFusedError, Term, only_rounds

# `kept_scores(scores, value, *saved)` is `scores`. Whatever moves it brings the others along.
KEPT = "kept_scores"
# A random test proves an identity only for smooth operations, and for those whose kinks it cannot miss.
_SMOOTH = MOVES | {
    "add",
    "add_any",
    "sub",
    "mul",
    "div",
    "neg",
    "exp",
    "log",
    "tanh",
    "square",
    "integer_pow",
}
_FOLLOWED = _SMOOTH | {"one_minus_square", "select_n", "eq", "is_finite", "reduce_sum", "reduce_max", "abs"}
# These are followed beside one constant, as in `softmax` and in the gradient of `logsumexp`.
_KINKS = {"max": -math.inf, "ge": 0}
# How many operations may lie between a product and an end, as when the output is normalised, and in a region.
_LONGEST_TAIL, _LARGEST = 12, 400


def is_candidate(index: Index, node: Node) -> bool:
    """Whether `node` is a product that is exponentiated, entry by entry."""

    def following(v: Var) -> Iterator[Var]:
        for reader in index.readers.get(v, ()):
            if reader.op == BARRIER:
                yield from (after for before, after in zip(reader.inputs, reader.outputs) if before is v)
            elif reader.op == "concatenate":  # No kernel takes a sink's logit, but the report should say so.
                yield from reader.outputs
            elif reader.op in kinds.ELEMENTWISE or reader.op in kinds.VIEWS or reader.op in (KEPT, *MOVES):
                yield from (after for after in reader.outputs if after.elements == v.elements)

    if node.op != "dot_general" or not all(v.is_float and v.elements for v in node.inputs):
        return False
    return any(index.makers[v].op == "exp" for v in closure(node.outputs, following))


class Attention:
    """The region that starts at `product`. Only `outputs` count as leaving its graph.

    Attributes:
      inside: Each of the region's values.
      ends: The terms that a kernel can give, each with `OUTPUT` or the role whose gradient it is.
      roles: The query, the key, and if they are read the value and the output's cotangent.
      sides: The dimensions of the scores that the query and the key share, and those of each alone.
      kept: The node that holds the results of a forward pass elsewhere.

    Raises:
      NotFusedError: If it only looks like attention.
    """

    def __init__(self, index: Index, product: Node, outputs: Collection[Var]) -> None:
        self.index, self.product, self.outputs = index, product, outputs
        (v,) = product.outputs
        self.scores = Term(v, [Atom(length, is_fixed=True) for length in v.shape], product, is_inside=True)
        self.scores.joins(list(map(index.term, product.inputs)))
        self.inside: dict[Var, Term] = {}
        self.ends: dict[Term, str] = {}
        self.roles: dict[str, Term] = {}
        self.sides: list[Sequence[Atom]] = []
        self.kept: Node | None = None
        self.reading: Reading | None = None
        self._zeroings, self._tails = [False, True], dict[Term, int]()
        self._close(self._walk())
        self._check_order()

    @property
    def zeroes_hidden(self) -> bool:
        return self._zeroings[0]

    def _walk(self) -> list[Node]:
        """Follows the graph in order. Gives the nodes at which it could not."""
        pending: list[tuple[int, Node]] = []
        stops, seen = [], set[Node]()

        def enter(v: Var, term: Term) -> None:
            self.inside[v] = term
            for reader in self.index.readers.get(v, ()):
                if reader.op in (BARRIER, KEPT):
                    self.kept = reader if reader.op == KEPT else self.kept
                    for after in (
                        after for before, after in zip(reader.inputs, reader.outputs) if before is v
                    ):
                        enter(after, term)
                elif reader not in seen:
                    seen.add(reader)
                    heapq.heappush(pending, (self.index.order[reader], reader))

        enter(self.scores.var, self.scores)
        while pending:
            _, node = heapq.heappop(pending)
            if len(seen) > _LARGEST or not (term := self._followed(node)):
                stops.append(node)
            elif term not in self._tails or not self._is_end(term):
                enter(term.var, term)
        return stops

    def _followed(self, node: Node) -> Term | None:
        is_kink = node.op in _KINKS and _KINKS[node.op] in map(self.index.constant, node.inputs)
        is_count = node.op == "convert_element_type" and node.inputs[0].dtype == bool
        if not (node.op in _FOLLOWED or node.op == "dot_general" or is_kink or is_count or only_rounds(node)):
            return None
        term = self.index.term(node.outputs[0])
        ends = {end.var: end for end in self.ends}  # The gradient of a quotient reads that quotient.
        operands = [
            self.inside.get(v) or ends.get(self.index.source(v)) or self.index.term(v) for v in node.inputs
        ]
        tail = max(self._tails.get(operand, 0) for operand in operands)
        if tail >= _LONGEST_TAIL or not term.joins(operands):
            return None
        is_reduction = node.op in ("reduce_sum", "reduce_max")
        term.is_inside, term.is_reduced = True, is_reduction or any(t.is_reduced for t in operands)
        if term.width and (tail or node.op == "dot_general"):
            self._tails[term] = tail + 1
        if is_reduction and not self.sides and operands[0].fixed - term.fixed:
            self._take_sides(operands[0].fixed - term.fixed)
        return term

    def _take_sides(self, reduced: set[Atom]) -> None:
        """The keys are what the softmax sums over."""
        operands, dims = self.index.operands(self.scores), self.scores.dims
        (summed, _), (shared, _) = self.product.params["dimension_numbers"]
        split = len(operands[0].dims) - len(summed)
        sides = [dims[len(shared) : split], dims[split:]]
        query = int(reduced <= operands[0].fixed)
        self.roles = {QUERY: operands[query], KEY: operands[1 - query]}
        self.sides = [dims[: len(shared)], sides[query], sides[1 - query]]

    def _is_end(self, term: Term) -> bool:
        exponential = next((t for t in self.inside.values() if t.op == "exp"), None)
        if not exponential or not self.sides:
            return False
        self.reading = self.reading or Reading(self.index, exponential, self.scores)
        trial = Trial(self.index, self.reading, term, self.roles, self.sides[2])
        names = {zeroes: name for zeroes in self._zeroings if (name := trial.matches(zeroes))}
        if names:
            self._zeroings, self.roles, self.ends[term] = list(names), trial.roles, next(iter(names.values()))
            if self.ends[term] != VALUE:
                self.roles.setdefault(VALUE, self.roles[KEY])
        return bool(names)

    def _close(self, stops: Sequence[Node]) -> None:
        """All that leaves the region must follow from the gradient of a bias, which is then an end too."""
        leaving = [self.inside[v] for node in stops for v in node.inputs if v in self.inside]
        leaving += [term for v, term in self.inside.items() if v in self.outputs]

        def needs(term: Term) -> list[Term]:
            may_end = self.reading and self.reading.biases and term.is_reduced and not term.width
            if may_end and self._is_end(term) and self.ends[term] == BIAS:
                return []
            return [
                operand
                for operand in self.index.operands(term)
                if operand.is_inside and operand not in self.ends
            ]

        if self.scores not in (needed := closure(leaving, needs)):
            return
        if stops and not any(self.inside[v].width for v in stops[0].inputs if v in self.inside):
            raise NotFusedError(f"no kernel has the `{stops[0].op}` at {source_line(stops[0])}")
        if self._tails.keys().isdisjoint(needed):
            raise NotFusedError("the step keeps its weights, or a statistic of them")
        if self.kept or OUTPUT in self.ends.values():
            raise NotFusedError("its backward pass is not the forward pass's derivative")
        raise NotFusedError("its weights are not just the softmax of its scores, as with dropout")

    def _check_order(self) -> None:
        """Weights that are applied transposed look like a backward pass that precedes its forward one."""
        names, index = list(self.ends.values()), self.index
        if not names:
            return
        first, value = next(iter(self.ends)).node, self.roles.get(VALUE)
        is_late = value and value.node and first and index.order[value.node] > index.order[first]
        if not value or is_late or (OUTPUT in names and names[0] != OUTPUT):
            raise NotFusedError("its softmax is not along the axis that the values are summed over")
