"""Reading the scale, the cap, the biases and the masks off the way from the scores to their exponential.

This is a guess, which `_identity.py` tests.
"""

import operator

from autofit.graph import source_line
from autofit.rewrite.attention._formula import WEAKEST_FILL, Formula, Mask
from autofit.rewrite.attention._masks import Test
from autofit.rewrite.attention._terms import MOVES, Index, NotFusedError, Term, only_rounds


class Reading:
    """`hiding` has each mask as a term, with the test that it passes where keys are seen."""

    def __init__(self, index: Index, exponential: Term, scores: Term) -> None:
        self._index, self._masks = index, list[Mask]()
        self.biases: list[tuple[Term, float]] = []
        self.hiding: list[tuple[Term, Test]] = []
        (term,), factor, cap = index.operands(exponential), 1.0, None
        is_rounded = False
        while term is not scores:
            operands = index.operands(term)
            chain = [operand for operand in operands if operand.is_inside and not operand.is_reduced]
            if len(chain) != 1:
                raise _unknown(term)
            if term.op == "tanh" and cap is None and factor > 0:
                cap = factor
            else:
                factor = self._through(term, operands.index(chain[0]), factor)
            (term,) = chain
            is_rounded |= term.var.dtype.itemsize == 2
        if not factor > 0:
            raise NotFusedError("its scale is not positive. Negate the queries instead")
        self.formula = Formula(factor, cap, bool(self.biases), tuple(self._masks), rounds_scores=is_rounded)

    def _through(self, term: Term, place: int, factor: float) -> float:
        """From what `term` is multiplied by in the logits, the same for its operand at `place`."""
        assert term.node is not None
        others = [operand for i, operand in enumerate(self._index.operands(term)) if i != place]
        if term.op in MOVES or only_rounds(term.node):
            return factor
        number = self._index.constant(others[-1].var) if others else None
        if term.op == "mul" and self._masks and self._index.values(others[0].var) == [0, 1]:
            self._masks[0] = self._masks[0]._replace(is_added=False)  # As in `s * seen - 1e10 * (1 - seen)`.
            return factor
        if term.op == "mul" or (term.op, place) == ("div", 0):
            if not number:
                raise NotFusedError("its scale is not a constant. Multiply the queries by it instead")
            return factor * number if term.op == "mul" else factor / number
        if term.op == "add" or (term.op, place) == ("sub", 0):
            if not others[0].is_inside:
                self._add(others[0], factor if term.op == "add" else -factor)
            return factor
        if term.op != "select_n" or len(others) != 2 or number is None or others[0].var.dtype != bool:
            raise _unknown(term)
        if factor * number > WEAKEST_FILL:
            raise NotFusedError(f"its mask's fill, {number:g}, leaves hidden keys some weight. Use -1e9")
        self._hide(Mask(factor * number), others[0], Test(operator.eq, place - 1))
        return factor

    def _hide(self, mask: Mask, term: Term, test: Test) -> None:
        self._masks.insert(0, mask)
        self.hiding.insert(0, (term, test))

    def _add(self, term: Term, factor: float) -> None:
        term = self._index.unmoved(term)
        values = sorted(factor * x for x in self._index.values(term.var))
        is_widened = bool(term.node) and term.op == "convert_element_type" and term.var.dtype.itemsize > 2
        operands = self._index.operands(term) if term.op == "add" or is_widened else ()
        if len(values) == 2 and values[0] <= WEAKEST_FILL and values[1] == 0:
            self._hide(Mask(values[0], is_added=True), term, Test(operator.eq, 0))
        elif operands and all(t.var.is_float for t in operands) and (is_widened or self._holds_mask(term)):
            for operand in operands:
                self._add(operand, factor)
        elif values != [0]:
            self.biases.append((term, factor))

    def _holds_mask(self, term: Term) -> bool:
        term = self._index.unmoved(term)
        if term.op in ("add", "convert_element_type") and any(
            map(self._holds_mask, self._index.operands(term))
        ):
            return True
        return min(self._index.values(term.var), default=0) <= WEAKEST_FILL


def _unknown(term: Term) -> NotFusedError:
    assert term.node is not None
    return NotFusedError(f"no kernel has the `{term.op}` at {source_line(term.node)}")
