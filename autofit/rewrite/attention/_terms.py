"""Values near a product, with their dimensions named, so that no layout hides what they are.

Each dimension is a run of *atoms*: factors of its length that no reshape cuts. Operations make atoms equal,
or split them. Those of the scores are *fixed*, and never equal to each other. Any other is the width of a
head.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from autofit.graph import BARRIER, Graph, Node, Var, axes, kinds
from autofit.rewrite.split._known import known_value

MOVES = frozenset(
    {"reshape", "squeeze", "transpose", "broadcast_in_dim", "copy", "sharding_constraint", "reshard"}
)
ARITHMETIC: Mapping[str, Callable[..., Any]] = {
    **{op: getattr(np, op) for op in ("add", "exp", "log", "tanh", "sqrt", "square", "abs", "sign")},
    **{"add_any": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative},
    **{"max": np.maximum, "min": np.minimum, "pow": np.power, "is_finite": np.isfinite},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{
        "gt": np.greater,
        "ge": np.greater_equal,
        "and": np.bitwise_and,
        "or": np.bitwise_or,
        "not": np.invert,
    },
    **dict.fromkeys((*MOVES, "convert_element_type", "reduce_precision"), lambda x: x),
    "rsqrt": lambda x: x**-0.5,
    "one_minus_square": lambda x: 1 - x * x,
    "integer_pow": np.power,
    "select_n": lambda which, *cases: np.choose(np.asarray(which, int), cases, mode="clip"),
}
# A value that can be more numbers than this is not a mask.
_FEW = 4
_BF16_MANTISSA = 7
_EXACT = 2**53  # Whole numbers below this are exact in a float.


class NotFusedError(Exception):
    """Its message completes "Attention is not fused, because"."""


@dataclasses.dataclass(eq=False)
class Atom:
    size: int
    is_fixed: bool = False
    parts: tuple["Atom", ...] = ()  # What it has turned out to be.


def atoms(dims: Iterable[Atom]) -> list[Atom]:
    """In the order of memory, without those of length 1."""
    return [part for dim in dims if dim.size > 1 for part in (atoms(dim.parts) if dim.parts else [dim])]


def _unify(left: Sequence[Atom], right: Sequence[Atom]) -> bool:
    while (left := atoms(left)) and (right := atoms(right)):
        small, large = sorted((left[0], right[0]), key=lambda atom: (atom.size, not atom.is_fixed))
        if large.size % small.size or (small is not large and small.size == large.size and large.is_fixed):
            return False
        if small.size < large.size:
            large.parts = Atom(small.size, large.is_fixed), Atom(large.size // small.size, large.is_fixed)
            continue
        if small is not large:
            large.parts = (small,)
        left, right = left[1:], right[1:]
    return True


@dataclasses.dataclass(eq=False)
class Term:
    """One use of a value. It `is_inside` if it follows from the scores. Others get `operands` when asked."""

    var: Var
    dims: Sequence[Atom]
    node: Node | None
    operands: Sequence["Term"] | None = None
    is_inside: bool = False
    is_reduced: bool = False  # It follows from a maximum or a sum of the scores.

    @property
    def op(self) -> str:
        return self.node.op if self.node else ""

    @property
    def fixed(self) -> set[Atom]:
        return {atom for atom in atoms(self.dims) if atom.is_fixed}

    @property
    def width(self) -> list[Atom]:
        return [atom for atom in atoms(self.dims) if not atom.is_fixed]

    def joins(self, operands: Sequence["Term"]) -> bool:
        """Takes `operands`, if its node's rule can match their atoms with its own."""
        assert self.node is not None
        if self.op == "reshape":
            groups = [[self.dims, operands[0].dims]] if self.node.params["dimensions"] is None else None
        else:
            groups = [
                [[t.dims[d]] for t, d in zip((*operands, self), (*f.inputs, *f.outputs)) if d is not None]
                for f in axes.RULES[self.op](self.node)
            ]
        is_joined = groups is not None and all(_unify(g[0], other) for g in groups for other in g[1:])
        self.operands = operands if is_joined else ()
        return is_joined


def computed(node: Node, operands: Sequence[Any]) -> Any:
    with np.errstate(all="ignore"):
        return ARITHMETIC[node.op](*operands, *([node.params["y"]] if node.op == "integer_pow" else []))


def only_rounds(node: Node) -> bool:
    """Whether `node` is a cast between floats of at least 16 bits."""
    if node.op == "reduce_precision":
        return node.params["mantissa_bits"] >= _BF16_MANTISSA
    is_long = all(v.is_float and v.dtype.itemsize > 1 for v in (*node.inputs, *node.outputs))
    return node.op == "convert_element_type" and is_long


class Index:
    """What is known of one graph's values. Barriers are looked through."""

    def __init__(self, graph: Graph) -> None:
        self.makers, self.readers = graph.producers(), graph.consumers()
        self.order = {node: i for i, node in enumerate(graph.nodes)}
        self.values, self.same = functools.cache(self._values), functools.cache(self._same)

    def source(self, v: Var) -> Var:
        while (node := self.makers.get(v)) and node.op == BARRIER:
            v = node.inputs[node.outputs.index(v)]
        return v

    def term(self, v: Var) -> Term:
        return Term(v, list(map(Atom, v.shape)), self.makers.get(self.source(v)))

    def operands(self, term: Term) -> Sequence[Term]:
        """None, unless it is made by arithmetic or a product."""
        if term.operands is None and term.node and (term.op in ARITHMETIC or term.op == "dot_general"):
            term.joins(list(map(self.term, term.node.inputs)))
        return term.operands or ()

    def unmoved(self, term: Term) -> Term:
        while term.op in MOVES and (operands := self.operands(term)):
            (term,) = operands
        return term

    def constant(self, v: Var) -> float | None:
        """The number that all its entries are."""
        found = self.values(v)
        return found[0] if len(found) == 1 else None

    def _values(self, v: Var) -> Sequence[float]:
        """The few numbers that its entries can be. Nothing, if there are more."""
        if not (v.is_float or np.dtype(v.dtype).kind in "biu"):
            return ()
        if v.elements == 1 and (value := known_value(self.source(v))) is not None:
            return [float(value.item())] if v.is_float or abs(int(value.item())) < _EXACT else ()
        if v.is_float and v.elements and (value := known_value(self.source(v))) is not None:
            least, most = value.min(), value.max()
            return sorted({float(least), float(most)}) if ((value == least) | (value == most)).all() else ()
        node = self.makers.get(self.source(v))
        if node and node.op == "slice" and len(whole := self.values(node.inputs[0])) <= 2:
            return whole
        if node and node.op in ARITHMETIC and node.op != "reduce_precision":
            choices = itertools.product(*map(self.values, node.inputs))
            if 0 < len(found := {self.result(node, choice) for choice in choices}) <= _FEW:
                return () if any(map(math.isnan, found)) else sorted(found)
        return [0.0, 1.0] if v.dtype == bool else ()

    def result(self, node: Node, numbers: Sequence[float]) -> float:
        operands = [np.asarray(x, float if v.is_float else v.dtype) for x, v in zip(numbers, node.inputs)]
        with np.errstate(all="ignore"):
            return float(np.asarray(computed(node, operands)).astype(node.outputs[0].dtype))

    def _same(self, a: Var, b: Var) -> bool:
        """Whether they are one value but for rounding, as when a checkpoint makes it again."""
        a, b = self._unrounded(a), self._unrounded(b)
        first, second = self.makers.get(a), self.makers.get(b)
        if a.identity == b.identity or not first or not second:
            return a.identity == b.identity
        is_alike = first.op == second.op and first.op in kinds.LIGHT | kinds.PRODUCTS and a.shape == b.shape
        if not is_alike or first.params != second.params or len(first.inputs) != len(second.inputs):
            return False
        is_same_result = first.outputs.index(a) == second.outputs.index(b)
        return is_same_result and all(map(self.same, first.inputs, second.inputs))

    def _unrounded(self, v: Var) -> Var:
        while (node := self.makers.get(v := self.source(v))) and only_rounds(node):
            (v,) = node.inputs
        return v
