"""Axes along which a row of the result reads a few neighbouring rows, as in a convolution.

A factor says that row `i` reads row `i`. A *stencil* says which run of rows it reads, so that a run of the
result can be made from a longer run of each operand. Any factor is a stencil too.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from autofit.graph._ir import Node, Var
from autofit.graph.axes._follow import Axis, Slicing, follow


class Reach(NamedTuple):
    """With an operand's rows `dilation` apart, row `i` reads `span` places from `i * stride - low` on."""

    stride: int = 1
    dilation: int = 1
    low: int = 0
    span: int = 1

    def _places(self, rows: range) -> tuple[int, int]:
        return rows.start * self.stride - self.low, (rows.stop - 1) * self.stride - self.low + self.span - 1

    def reads(self, rows: range) -> range:
        """The operand's rows that `rows` read. They may lie beyond its ends."""
        first, last = self._places(rows)
        return range(-(-first // self.dilation), last // self.dilation + 1)

    def padding(self, rows: range) -> tuple[int, int]:
        """The places that `rows` read before the first of those, and after the last."""
        (first, last), read = self._places(rows), self.reads(rows)
        return read.start * self.dilation - first, last - (read.stop - 1) * self.dilation


class Stencil(NamedTuple):
    """How one node runs on a run of its `length` rows: those of its result, or those that it sums over.

    Attributes:
      reaches: One for each operand. It means nothing for one that `slicing` leaves whole.
      block: A run must start and stop at multiples of this.
    """

    slicing: Slicing
    reaches: tuple[Reach, ...]
    length: int
    block: int = 1

    def in_blocks(self, rows: range) -> range:
        return range(rows.start - rows.start % self.block, rows.stop + -rows.stop % self.block)


def stencil(node: Node, v: Var, axis: Axis) -> Stencil | None:
    """How a node with one result runs on runs of rows, if those lie along `axis` of `v`."""
    if node.op == "reshape":
        return _reshape(node, v, axis)
    if axis.is_plain and node.op in STENCILS and (found := STENCILS[node.op](node, v, axis.dim)):
        # Otherwise a short run could fall wholly between two of an operand's rows.
        return found if all(r.dilation == 1 or r.span >= r.stride for r in found.reaches) else None
    for slicing in follow(node, v, axis) if axis.rows(v) > 1 else ():
        return Stencil(slicing, (Reach(),) * len(node.inputs), axis.rows(v))
    return None


def _along(node: Node, dim: int, *reaches: Reach) -> Stencil:
    """For a node that keeps its dimensions in place. Its scalar operands have no rows."""
    inputs = tuple(Axis(dim) if v.shape else None for v in node.inputs)
    return Stencil(Slicing(inputs, (Axis(dim),)), reaches, node.outputs[0].shape[dim])


def _span(size: int, dilation: int) -> int:
    return (size - 1) * dilation + 1


def _convolution(node: Node, v: Var, dim: int) -> Stencil | None:
    """A kernel's gradient has a volume on both sides. It is a sum over the rows of the second."""
    values, specs = (*node.inputs, *node.outputs), node.params["dimension_numbers"]
    spatial = specs[values.index(v)][2:]
    if dim not in spatial:
        return None
    i = spatial.index(dim)
    left, right, out = (Axis(spec[2 + i]) for spec in specs)
    taps, length = right.rows(values[1]), out.rows(values[2])
    stride, dilation, gap = (node.params[n][i] for n in ("window_strides", "lhs_dilation", "rhs_dilation"))
    low = node.params["padding"][i][0]
    if taps > length:
        reach = Reach(gap, dilation, low, _span(length, stride))
        return Stencil(Slicing((left, right), (None,), "sum"), (reach, Reach()), taps)
    reach = Reach(stride, dilation, low, _span(taps, gap))
    return Stencil(Slicing((left, None), (out,)), (reach, Reach()), length)


def _pooling(node: Node, v: Var, dim: int) -> Stencil:
    names = ("window_strides", "base_dilation", "window_dimensions", "window_dilation", "padding")
    stride, dilation, size, gap, (low, _) = (node.params[name][dim] for name in names)
    return _along(node, dim, Reach(stride, dilation, low, _span(size, gap)))


def _pad(node: Node, v: Var, dim: int) -> Stencil:
    low, _, interior = map(int, node.params["padding_config"][dim])
    return _along(node, dim, Reach(dilation=interior + 1, low=low), Reach())


def _slice(node: Node, v: Var, dim: int) -> Stencil:
    stride = node.params["strides"][dim] if node.params["strides"] else 1
    return _along(node, dim, Reach(int(stride), low=-int(node.params["start_indices"][dim])))


def _concatenate(node: Node, v: Var, dim: int) -> Stencil | None:
    if dim != node.params["dimension"]:
        return None
    lengths = [u.shape[dim] for u in node.inputs]
    return _along(node, dim, *(Reach(low=sum(lengths[:i])) for i in range(len(lengths))))


def _reshape(node: Node, v: Var, axis: Axis) -> Stencil | None:
    """So many rows on one side are so many on the other, as when pairs of planes are put side by side."""
    (x,), (y,) = node.inputs, node.outputs
    shape, before = (y if v is x else x).shape, math.prod(v.shape[: axis.dim]) * axis.outer
    for dim, size in enumerate(shape if node.params["dimensions"] is None else ()):
        outer, left = divmod(before, math.prod(shape[:dim]))
        if outer and not left and size > outer and size % outer == 0:
            source, result = (axis, Axis(dim, outer)) if v is x else (Axis(dim, outer), axis)
            blocks = math.gcd(source.rows(x), result.rows(y))
            taken, given = source.rows(x) // blocks, result.rows(y) // blocks
            reach = Reach(stride=taken, dilation=given, span=taken)
            return Stencil(Slicing((source,), (result,)), (reach,), result.rows(y), given)
    return None


STENCILS: dict[str, Callable[[Node, Var, int], Stencil | None]] = {
    "conv_general_dilated": _convolution,
    **dict.fromkeys(("reduce_window_sum", "reduce_window_max", "reduce_window_min"), _pooling),
    "pad": _pad,
    "slice": _slice,
    "concatenate": _concatenate,
}
