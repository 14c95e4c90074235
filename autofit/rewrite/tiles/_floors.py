"""Bounding at run time the scores that were skipped, in linear work.

A selected mask leaves its fill there, which is known. An added one leaves `q @ k.T * scale + bias + fill`.
That is bounded by interval arithmetic, from the extremes of the narrow values and the norms of `q` and `k`.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from autofit.graph import Evaluator, Graph, Node, Var, prune
from autofit.rewrite.tiles._ranges import MOVES, VANISHING, Range

# Bounds widen by this share at each step. It covers a rounding to 16 bits, which XLA may or may not make.
_SLACK = 2**-6
# Each of these is least and greatest at the ends of its operands' ranges.
_AT_ENDS: Mapping[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "neg": operator.neg,
    "mul": operator.mul,
    "div": operator.truediv,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "convert_element_type": lambda x: x,
}
# The least and the most. A NaN means that nothing is known, and so fails every test.
Ends = Sequence[Any]


class UnboundedError(Exception):
    """An operation on the scores has no rule here."""


class Floors:
    """Bounds for one call of a `region` on `args`."""

    def __init__(self, region: Graph, args: Sequence[Any], is_wide: Callable[[Var], bool]) -> None:
        self._region, self._args, self._is_wide = region, args, is_wide
        self._makers = region.producers()

    def above(self, scores: Var, blocks: Sequence[Mapping[Var, Range]]) -> Any:
        """A number beside which `scores` vanish in a softmax, where one of `blocks` gives their ranges."""

        def known(v: Var) -> tuple[float, float]:
            lows, highs = zip(*(found[v].ends for found in blocks))
            return min(lows), max(highs)

        @functools.cache
        def ends(v: Var) -> Ends:
            if known(v)[1] < np.inf:
                return known(v)
            if v not in self._makers or not self._is_wide(v):
                value = self._value(v)
                return value.min(), value.max()
            node = self._makers[v]
            if node.op in MOVES and len(node.inputs) == 1:
                return ends(node.inputs[0])
            if node.op == "dot_general":
                most = self._largest_product(node)
                return _hull([-most, most])
            if node.op == "select_n":
                which, *cases = node.inputs
                low, high = known(which)
                return _hull([x for i, case in enumerate(cases) if low <= i <= high for x in ends(case)])
            if node.op not in _AT_ENDS or not v.is_float or v.dtype.itemsize < 2:
                raise UnboundedError
            operands = [list(map(_wide, ends(u))) for u in node.inputs]
            if node.op == "div":
                low, high = operands[1]
                operands[1][0] = jnp.where((low > 0) | (high < 0), low, np.nan)
            return _hull([_AT_ENDS[node.op](*corner) for corner in itertools.product(*operands)])

        return _widened(*ends(scores))[1] - VANISHING

    def _value(self, v: Var) -> Any:
        recipe = prune(self._region.replace(outputs=[v]))
        if any(self._is_wide(u) for node in recipe.nodes for u in node.outputs):
            raise UnboundedError
        return _wide(*Evaluator().graph(recipe, self._args))

    def _largest_product(self, node: Node) -> Any:
        """By the Cauchy-Schwarz inequality."""
        summed, _ = node.params["dimension_numbers"]
        left, right = (jnp.square(self._value(v)).sum(dims).max() for v, dims in zip(node.inputs, summed))
        return jnp.sqrt(left) * jnp.sqrt(right)


def _wide(x: Any) -> Any:
    if jnp.iscomplexobj(x):
        raise UnboundedError
    return jnp.asarray(x, float)


def _hull(values: Sequence[Any]) -> Ends:
    return _widened(functools.reduce(jnp.minimum, values), functools.reduce(jnp.maximum, values))


def _widened(low: Any, high: Any) -> Ends:
    return low * (1 - _SLACK * jnp.sign(low)), high * (1 + _SLACK * jnp.sign(high))
