"""Taking a mask apart into a conjunction: a band of positions, equal segment ids, and arrays of flags.

Each flag keeps only the axes that it varies along, so padding stays a vector however it was spread out.
"""

import dataclasses
import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from autofit.rewrite.attention._formula import Mask
from autofit.rewrite.attention._terms import ARITHMETIC, MOVES, Atom, Index, Term, atoms
from autofit.rewrite.split._known import known_value

# For each comparison: whether its second operand is the larger, and by at least how much.
_ORDERS = {"le": (True, 0), "lt": (True, 1), "ge": (False, 0), "gt": (False, 1)}
_SIGNS = {
    "add": (1, 1),
    "sub": (1, -1),
    "neg": (-1,),
    **dict.fromkeys((*MOVES, "convert_element_type"), (1,)),
}
# Whole numbers up to this are exact in float32.
_EXACT = 2**24
# How many operations back a flag is searched for the axes that it ignores.
_DEPTH = 10


@dataclasses.dataclass(frozen=True)
class Test:
    compare: Callable[[Any, Any], Any]
    number: float

    def __call__(self, x: Any) -> Any:
        return self.compare(x, np.asarray(self.number).astype(x.dtype))


class Extra(NamedTuple):
    """An operand of the fused call: what `make` gives for `term`, which varies only `along` some atoms."""

    term: Term
    along: Sequence[Atom]
    make: Callable[[Any], Any]


class Masks:
    """Takes apart the masks of one attention.

    Attributes:
      extras: The operands that the parts need.
      positions: The atoms of the queries that a band counts along. The others are heads that share keys.
    """

    def __init__(self, index: Index, queries: Sequence[Atom], keys: Sequence[Atom], first: int) -> None:
        self._index, self._queries, self._keys, self._first = index, queries, keys, first
        self.extras: list[Extra] = []
        self.positions: Sequence[Atom] = ()

    def joined(self, mask: Mask, term: Term, test: Test) -> Mask:
        """`mask`, which also hides the keys where `term` fails `test`."""
        term = self._index.unmoved(term)
        if parts := self._parts(term, test):
            for part in parts:
                mask = self.joined(mask, *part)
            return mask
        if (values := self._index.values(term.var)) and all(test(np.float64(x)) for x in values):
            return mask
        if band := self._band(term, test) or self._triangle(term, test) or self._corner(term, test):
            return mask._replace(behind=min(mask.behind, band[0]), ahead=min(mask.ahead, band[1]))
        if pair := self._ids(term, test):
            by_query, by_key = (self._added(each, lambda x: x.astype(np.int32)) for each in pair)
            return mask._replace(ids=(*mask.ids, (by_query, by_key)))
        return mask._replace(flags=(*mask.flags, self._added(term, test)))

    def _added(self, term: Term, make: Callable[[Any], Any]) -> int:
        self.extras.append(Extra(term, self.along(term), make))
        return self._first + len(self.extras) - 1

    def along(self, term: Term, depth: int = _DEPTH) -> list[Atom]:
        if term.node and term.op == "iota":
            return [term.dims[term.node.params["dimension"]]]
        if depth and term.op in ARITHMETIC and (operands := self._index.operands(term)):
            return [atom for operand in operands for atom in self.along(operand, depth - 1)]
        return list(term.dims)

    def _parts(self, term: Term, test: Test) -> list[tuple[Term, Test]]:
        """Tests of its operands that all hold just where `test` does."""
        operands = self._index.operands(term) if term.op in ARITHMETIC else ()
        values = [self._index.values(operand.var) for operand in operands]
        if not term.node or not operands:
            return []
        if all(values):
            passing = [xs for xs in product(*values) if test(np.float64(self._index.result(term.node, xs)))]
            needed = [sorted(set(column)) for column in zip(*passing)]
            narrowed = [(t, xs) for t, xs, every in zip(operands, needed, values) if len(xs) < len(every)]
            is_conjunction = len(passing) == math.prod(map(len, needed)) and all(
                len(xs) == 1 for _, xs in narrowed
            )
            return [(t, Test(operator.eq, xs[0])) for t, xs in narrowed] if is_conjunction else []
        if term.var.dtype == bool and values[1:] in ([], [[0]]):
            op = ("eq", "ne")[int(test.number)] if term.op == "convert_element_type" else term.op
            is_nonzero = (term.op, test.number) in (("ne", 1), ("eq", 0)) or (op, test.number) == ("ne", 1)
            if is_nonzero or (op, test.number) == ("gt", 1):
                return [(operands[0], Test(operator.ne if is_nonzero else operator.gt, 0))]
        if term.op == "mul" and not test(np.float64(0)) and [0, 1] in values:
            switch = values.index([0, 1])
            return [(operands[switch], Test(operator.eq, 1)), (operands[1 - switch], test)]
        return []

    def _ids(self, term: Term, test: Test) -> Sequence[Term]:
        if (term.op, test.number) not in (("eq", 1), ("ne", 0)) or not (pair := self._index.operands(term)):
            return ()
        if not jnp.issubdtype(pair[0].var.dtype, jnp.integer) or pair[0].var.dtype.itemsize > 4:
            return ()
        for ordered in (pair, pair[::-1]):
            first, second = (set(atoms(self.along(each))) for each in ordered)
            queries, keys = set(atoms(self._queries)), set(atoms(self._keys))
            if first & queries and not first & keys and second & keys and not second & queries:
                return ordered
        return ()

    def _band(self, term: Term, test: Test) -> tuple[float, float] | None:
        """How far behind and ahead a comparison of positions lets a query see."""
        if term.op not in _ORDERS or not (pair := self._index.operands(term)):
            return None
        rises, gap = _ORDERS[term.op]
        if not test.number:
            rises, gap = not rises, 1 - gap
        small, large = pair if rises else pair[::-1]
        sides = [(small, -1)]
        if (inner := self._index.unmoved(small)).op == "abs":
            sides = [(x, sign) for x in self._index.operands(inner) for sign in (1, -1)]
        reach = {1: math.inf, -1: math.inf}
        for side in sides:
            if not (summands := self._summands([(large, 1), side])):
                return None
            counts: Counter[tuple[Atom, ...]] = Counter()
            for dims, count in summands:
                counts[tuple(atoms(dims))] += count
            offset, slope = counts.pop((), 0) - gap, counts.pop(tuple(atoms(self._keys)), 0)
            if abs(slope) != 1 or list(counts.values()) != [-slope] or not self._takes_positions(*counts):
                return None
            reach[slope] = min(reach[slope], offset)
        return (reach[1], reach[-1]) if sides else None

    def _summands(self, signed: Sequence[tuple[Term, int]]) -> list[tuple[Sequence[Atom], int]]:
        """A sum as multiples of positions along dimensions, and of 1. Nothing, if it is no such sum."""
        found: list[tuple[Sequence[Atom], int]] = []
        for term, sign in signed:
            dtype, number = term.var.dtype, self._index.constant(term.var)
            if dtype.itemsize < 4 or dtype.kind not in "if" or max(term.var.shape, default=0) > _EXACT / 4:
                return []
            if number is not None and number.is_integer() and abs(number) < _EXACT / 4:
                found.append(((), sign * int(number)))
            elif term.op == "iota":
                found.append((self.along(term), sign) if term.var.elements > 1 else ((), 0))
            elif inner := self._summands(
                [(t, sign * s) for s, t in zip(_SIGNS.get(term.op, ()), self._index.operands(term))]
            ):
                found += inner
            else:
                return []
        return found

    def _corner(self, term: Term, test: Test) -> tuple[float, float] | None:
        """A band that was built for the longest sequence and cut down, as in `causal[:length, :length]`."""
        node, places = term.node, [d for d, dim in enumerate(term.dims) if dim.size > 1]
        if not node or node.op != "slice" or any(node.params["start_indices"]) or len(places) != 2:
            return None
        whole = self._index.term(node.inputs[0])
        inner = Masks(self._index, [whole.dims[places[0]]], [whole.dims[places[1]]], 0)
        band, (queries, keys) = inner.joined(Mask(0), whole, test), ([term.dims[d]] for d in places)
        is_band = (
            not inner.extras and set(node.params["strides"] or ()) <= {1} and atoms(keys) == atoms(self._keys)
        )
        return (band.behind, band.ahead) if is_band and self._takes_positions(queries) else None

    def _triangle(self, term: Term, test: Test) -> tuple[float, float] | None:
        """A causal mask that was built with NumPy."""
        dims = [dim for dim in term.dims if dim.size > 1]
        if len(dims) != 2 or atoms(dims[1:]) != atoms(self._keys) or (value := known_value(term.var)) is None:
            return None
        is_causal = np.array_equal(test(value.squeeze()), np.tri(dims[0].size, dims[1].size, dtype=bool))
        return (math.inf, 0) if is_causal and self._takes_positions(dims[:1]) else None

    def _takes_positions(self, dims: Sequence[Atom]) -> bool:
        if not self.positions and set(atoms(dims)) <= set(atoms(self._queries)):
            self.positions = dims
        return atoms(dims) == atoms(self.positions)
