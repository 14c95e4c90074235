"""Following one axis through one node, by its rule."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from autofit.graph._ir import Node, Var
from autofit.graph.axes._table import RULES, Factor


class Axis(NamedTuple):
    """Dimension `dim`, read as `(outer, rows, inner)`: a reshape may have merged the rows with others."""

    dim: int
    outer: int = 1
    inner: int = 1

    @property
    def is_plain(self) -> bool:
        """Whether the dimension holds the rows alone, so that a run of them is a plain slice."""
        return self.outer == self.inner == 1

    def rows(self, v: Var) -> int:
        return v.shape[self.dim] // (self.outer * self.inner)


class Slicing(NamedTuple):
    """Where the rows lie in each operand and result of one node."""

    inputs: tuple[Axis | None, ...]
    outputs: tuple[Axis | None, ...]
    reduce: str | None = None


# These move rows between dimensions, so they are followed one axis at a time.
REGROUPING = ("reshape", "concatenate", "split", "slice", "pad", "tile")
SHIFTS = frozenset({"slice", "pad", "concatenate"})
# A shift changes a length by at most this share.
_SHIFTED_SHARE = 1 / 8


def follow(node: Node, v: Var, axis: Axis) -> list[Slicing]:
    """The ways to run `node` on slices in which its operand or result `v` is sliced along `axis`."""
    return NodeAxes(node).follow(v, axis)


def shifted(node: Node, v: Var, dim: int) -> list[Var]:
    """The operands and results in which `node` moves that dimension of `v` a little, as `x[:, :-1]` does.

    They cannot be sliced together. But XLA shards them alike, and passes the shards' edges to neighbours.
    """
    if node.op not in SHIFTS:
        return []
    values, length = (*node.inputs, *node.outputs), v.shape[dim]
    return [u for u in values if u.shape and 0 < abs(u.shape[dim] - length) <= _SHIFTED_SHARE * length]


class _Factors:
    """A rule's factors, and the slicings made from them so far."""

    def __init__(self, factors: Sequence[Factor]) -> None:
        self._factors = [(factor, (*factor.inputs, *factor.outputs)) for factor in factors]
        self._tiles: dict[tuple[int, int, int], Slicing] = {}

    def slicings(self, places: Sequence[int], axis: Axis) -> list[Slicing]:
        """Those that slice an operand or result at one of `places` along `axis`."""
        found = []
        for i, (factor, dims) in enumerate(self._factors):
            for place in places:
                if place < len(dims) and dims[place] == axis.dim:
                    per_row, left = divmod(axis.inner, factor.blocks[place] if factor.blocks else 1)
                    if not left:
                        found.append(self._slicing(i, axis.outer, per_row))
                    break
        return found

    def _slicing(self, index: int, outer: int, blocks_per_row: int) -> Slicing:
        key = (index, outer, blocks_per_row)
        if key not in self._tiles:
            factor, dims = self._factors[index]
            axes = tuple(
                None if dim is None else Axis(dim, outer, blocks_per_row * block)
                for dim, block in zip(dims, factor.blocks or itertools.repeat(1))
            )
            count = len(factor.inputs)
            self._tiles[key] = Slicing(axes[:count], axes[count:], factor.reduce)
        return self._tiles[key]


# A step's many thousands of nodes have a few dozen distinct lists of factors among them.
_shared_factors = functools.lru_cache(maxsize=1024)(_Factors)


class NodeAxes:
    """One node's rule, indexed by value and dimension, for those who follow many axes through it.

    A slicing is made once, and all the values in it give that same object. So a walk that skips a node's
    known slicings takes time in proportion to the node's operands, and not to their square.
    """

    __slots__ = ("_factors", "_joined", "_places", "_units", "node", "values")

    def __init__(self, node: Node) -> None:
        self.node, self.values = node, (*node.inputs, *node.outputs)
        self._factors: _Factors | None = None
        self._places: dict[Var, tuple[int, ...]] = {}
        for i, v in enumerate(self.values):
            self._places[v] = (*self._places.get(v, ()), i)
        self._joined: dict[tuple[int, int, int], list[Slicing]] = {}
        self._units: dict[int, int] = {}

    def follow(self, v: Var, axis: Axis) -> list[Slicing]:
        if not v.shape[axis.dim]:
            return []
        if self.node.op == "reshape":
            return _follow_reshape(self.node, v, axis, axis.rows(v))
        if self.node.op in REGROUPING and (cuts := _cuts(self.node, axis.dim)) is not None:
            return self._follow_joined(axis, axis.rows(v), cuts)
        if self._factors is None:
            rule = RULES[self.node.op](self.node) if self.node.op in RULES else ()
            self._factors = _shared_factors(
                tuple(Factor(tuple(a), tuple(b), kind, tuple(blocks)) for a, b, kind, blocks in rule)
            )
        return self._factors.slicings(self._places[v], axis)

    def _follow_joined(self, axis: Axis, rows: int, cuts: Sequence[int]) -> list[Slicing]:
        """Whole batches joined end to end, such as two views of each image, are still sliced by row."""
        dim, unit = axis.dim, rows * axis.inner
        if dim not in self._units:
            sizes = [v.shape[dim] for v in self.values if v.shape]
            self._units[dim] = math.gcd(*sizes, *cuts) if all(sizes) else 0
        if not self._units[dim] or self._units[dim] % unit:
            return []
        key = (dim, rows, axis.inner)
        if key not in self._joined:
            axes = tuple(axis._replace(outer=v.shape[dim] // unit) if v.shape else None for v in self.values)
            count = len(self.node.inputs)
            self._joined[key] = [Slicing(axes[:count], axes[count:])]
        return self._joined[key]


def _follow_reshape(node: Node, v: Var, axis: Axis, rows: int) -> list[Slicing]:
    if len(node.inputs) != 1 or not v.elements:
        return []
    forward, order = v is node.inputs[0], node.params["dimensions"] or range(len(node.inputs[0].shape))
    # The operand is read with its dimensions in that order.
    shapes = [node.inputs[0].shape[dim] for dim in order], node.outputs[0].shape
    own, shape = shapes if forward else shapes[::-1]
    before = math.prod(own[: order.index(axis.dim) if forward else axis.dim]) * axis.outer
    for dim, size in enumerate(shape):
        outer, left = divmod(before, math.prod(shape[:dim]))
        if outer and not left and size % (outer * rows) == 0:
            other = Axis(dim if forward else order[dim], outer, size // (outer * rows))
            return [Slicing((axis,), (other,)) if forward else Slicing((other,), (axis,))]
    return []


def _cuts(node: Node, dim: int) -> Sequence[int] | None:
    """If `node` joins or parts runs of entries along `dim`, the offsets that its shapes do not show."""
    params = node.params
    if node.op in ("concatenate", "split"):
        return () if dim == params.get("dimension", params.get("axis")) else None
    if node.op == "pad":
        *edges, interior = params["padding_config"][dim]
        return edges if any(edges) and not interior else None
    if node.inputs[0].shape[dim] == node.outputs[0].shape[dim]:
        return None
    if node.op == "slice":
        return (
            [params["start_indices"][dim]] if not params["strides"] or params["strides"][dim] == 1 else None
        )
    return ()
