"""Testing that a value is one of attention's results, as an identity.

The step's own operations and the formula both run in float64, with a few entries along each atom, on random
operands and masks. Smooth functions that agree there agree everywhere. A stopped gradient, dropout, or a
softmax along another axis does not.
"""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from autofit.graph import closure
from autofit.rewrite.attention._reading import Reading
from autofit.rewrite.attention._terms import MOVES, Atom, Index, Term, atoms, computed

QUERY, KEY, VALUE, COTANGENT, OUTPUT, BIAS = "query", "key", "value", "cotangent", "output", "bias"
# An array's axes are the draws, the width, and then the fixed atoms.
_DRAWS, _WIDTH = 24, 1
# Each draw of a mask has one of these shares of true entries, so some rows see every key and some see none.
_DENSITIES = (0, 0.15, 0.5, 0.85, 1)
# Keys share this offset, which moves whole rows of scores far from zero. An epsilon in the sum then shows.
_OFFSET = 5.0
# Beside a fill of -1e9, float64 holds a score to about a tenth of this.
_TOLERANCE = 1e-6
# Rows that are all -inf give NaN, and are not compared. This share of the entries must be left.
_LEAST_COMPARED = 0.05


class Trial:
    """Random operands for `term`, and for those of attention's operands whose `roles` are known.

    Attributes:
      roles: With the value and the cotangent too, as far as `term` shows them.
    """

    def __init__(
        self, index: Index, reading: Reading, term: Term, roles: Mapping[str, Term], keys: Sequence[Atom]
    ) -> None:
        self._index, self._reading, self._term, self.roles = index, reading, term, dict(roles)
        read = (term for term, _ in (*reading.hiding, *reading.biases))
        self._terms = closure([*roles.values(), *read, term], self._operands)
        fixed = dict.fromkeys(
            atom for role in (QUERY, KEY) for atom in atoms(roles[role].dims) if atom.is_fixed
        )
        self._axes = {atom: axis for axis, atom in enumerate(fixed, _WIDTH + 1)}
        self._keys = self._along(keys)
        self._random, self._leaves = np.random.default_rng(0), dict[Term, np.ndarray]()
        self._value = functools.cache(self._computed)

    def matches(self, zeroes_hidden: bool) -> str | None:
        """`OUTPUT`, or the role of the operand whose gradient the term is."""
        if any(len(t.width) > 1 or len(t.width) + len(t.fixed) < len(atoms(t.dims)) for t in self._terms):
            return None
        with np.errstate(all="ignore"):
            query, key, found = (self._value(t) for t in (self.roles[QUERY], self.roles[KEY], self._term))
            for leaf, array in self._leaves.items():
                if leaf.width and array is not query and array is not key:
                    self.roles.setdefault(VALUE if leaf.fixed == self.roles[KEY].fixed else COTANGENT, leaf)
            for name, like, wanted in self._results(query, key, zeroes_hidden):
                if self._is_laid_out(like) and _agree(found, wanted):
                    return name
        return None

    def _results(self, query: Any, key: Any, zeroes_hidden: bool) -> Iterable[tuple[str, list[Term], Any]]:
        """Each with the terms that give it its fixed atoms, the last of which gives its width."""
        formula, roles = dataclasses.replace(self._reading.formula, zeroes_hidden=zeroes_hidden), self.roles
        bias = sum(factor * self._value(term) for term, factor in self._reading.biases)
        logits, slope = formula.capped(np, (query * key).sum(_WIDTH, keepdims=True), bias)
        seen = [test(self._value(term)) for term, test in self._reading.hiding]
        weights, values = formula.weights(np, logits, seen, self._keys), roles.get(VALUE, roles[KEY])
        value = self._value(values)
        yield OUTPUT, [roles[QUERY], values], (weights * value).sum(self._keys, keepdims=True)
        if COTANGENT not in roles or roles[COTANGENT].fixed != roles[QUERY].fixed:
            return
        cotangent, queries = self._value(roles[COTANGENT]), self._along(roles[QUERY].fixed - values.fixed)
        by_weight = (cotangent * value).sum(_WIDTH, keepdims=True)
        by_logit = slope * weights * (by_weight - (weights * by_weight).sum(self._keys, keepdims=True))
        for mask, is_seen in zip(formula.masks, seen):
            by_logit = by_logit if mask.is_added else np.where(is_seen, by_logit, 0)
        yield VALUE, [values], (weights * cotangent).sum(queries, keepdims=True)
        yield QUERY, [roles[QUERY]], formula.scale * (by_logit * key).sum(self._keys, keepdims=True)
        yield KEY, [roles[KEY]], formula.scale * (by_logit * query).sum(queries, keepdims=True)
        if formula.has_bias:
            yield BIAS, [], by_logit

    def _is_laid_out(self, like: Sequence[Term]) -> bool:
        term = self._term
        if not like:
            return not term.width and term.fixed == self._axes.keys()
        return term.fixed == like[0].fixed and [a.size for a in term.width] == [
            a.size for a in like[-1].width
        ]

    def _operands(self, term: Term) -> Sequence[Term]:
        """None for what gets random entries."""
        if not term.is_inside:
            is_flag = term.var.dtype == bool and term.op not in MOVES and term.op != "not"
            is_flag |= not term.var.is_float and not self._index.values(term.var)
            is_bias = any(self._index.same(term.var, bias.var) for bias, _ in self._reading.biases)
            if is_flag or is_bias or term.width or self._index.constant(term.var) is not None:
                return ()
        return self._index.operands(term)

    def _along(self, dims: Iterable[Atom]) -> tuple[int, ...]:
        return tuple(self._axes.get(atom, _WIDTH) for atom in atoms(dims))

    def _shape(self, term: Term) -> list[int]:
        own, axes = self._along(term.dims), range(_WIDTH, _WIDTH + 1 + len(self._axes))
        return [_DRAWS, *(1 if axis not in own else 3 if axis in self._keys else 2 for axis in axes)]

    def _computed(self, term: Term) -> np.ndarray:
        node, operands = term.node, self._operands(term)
        if not node or not operands:
            return self._leaf(term)
        arrays = [np.broadcast_to(self._value(t), self._shape(t)) for t in operands]
        if node.op == "dot_general":
            summed = self._along(operands[0].dims[d] for d in node.params["dimension_numbers"][0][0])
            return (arrays[0] * arrays[1]).sum(summed, keepdims=True)
        if node.op in ("reduce_sum", "reduce_max"):
            reduce: Any = np.sum if node.op == "reduce_sum" else np.max
            return reduce(
                arrays[0], self._along(operands[0].dims[d] for d in node.params["axes"]), keepdims=True
            )
        return computed(node, arrays).astype(float if term.var.is_float else term.var.dtype)

    def _leaf(self, term: Term) -> np.ndarray:
        shape, layout = self._shape(term), [self._along([dim]) for dim in term.dims]
        # A cotangent is an operand even where it is constant, as under `output.sum()`.
        if not term.width and (number := self._index.constant(term.var)) is not None:
            return np.full(shape, number, float if term.var.is_float else term.var.dtype)
        for leaf, array in self._leaves.items():
            if [self._along([dim]) for dim in leaf.dims] == layout and self._index.same(leaf.var, term.var):
                return array
        if len(values := self._index.values(term.var)) == 2 and (term.var.dtype == bool or not term.width):
            densities = self._random.choice(_DENSITIES, [_DRAWS, *[1] * len(shape[1:])])
            array = np.where(self._random.random(shape) < densities, values[1], values[0])
            array = array if term.var.is_float else array.astype(term.var.dtype)
        else:
            array = self._random.normal(_OFFSET if term is self.roles[KEY] else 0, 1, shape)
            array /= self._reading.formula.scale if term is self.roles[QUERY] else 1
        return self._leaves.setdefault(term, array)


def _agree(found: np.ndarray, wanted: np.ndarray) -> bool:
    found, wanted = np.broadcast_arrays(found, wanted)
    compared = ~np.isnan(found)
    if compared.mean() < _LEAST_COMPARED:
        return False
    return bool(abs(found - wanted)[compared].max() < _TOLERANCE * abs(found[compared]).max())
