"""The axes along which one region can be cut, and what each would cost."""

import math
from typing import NamedTuple

from autofit.graph import Graph, Var, remembered
from autofit.graph.axes import Axis
from autofit.graph.batch import Follower, Labels
from autofit.rewrite.split._partials import WIDE
from autofit.rewrite.split._sliceable import SlicedGraph, slice_graph
from autofit.rewrite.tiles._find import WIDER, size
from autofit.rewrite.tiles._positions import from_positions

_NEARLY = 7 / 8
# A count of tiles is raised by up to this factor, to divide the axis. A remainder is a second copy of the
# loop's body, which compiles slowly and takes more memory.
_TO_DIVIDE = 2
# Overheads within this many bytes, a few scalars, are the same.
SAME_OVERHEAD = 1024


class Way(NamedTuple):
    """One axis of a region's widest value.

    Attributes:
      dim: Which one.
      seeds: The inputs that have it, and where.
      rows: Its length on each device.
      late: The values that one loop cannot give, as they need a finished sum or all of the rows.
      overhead: The bytes that every tile reads or writes, however small it is.
    """

    dim: int
    tiling: SlicedGraph
    seeds: dict[int, int]
    rows: int
    is_sharded: bool
    late: frozenset[Var]
    overhead: int


def widest(region: Graph) -> Var:
    """Of equals, the one with the most axes."""
    made = (v for node in region.nodes for v in node.outputs)
    return max(made, key=lambda v: (size(v), sum(length > 1 for length in v.shape)))


@remembered
def labellings(region: Graph) -> dict[int, Labels]:
    """Where each axis of the widest value lies in the others."""
    follower, wide = Follower(region), widest(region)
    return {dim: follower.labels([(wide, Axis(dim))]) for dim, length in enumerate(wide.shape) if length > 1}


@remembered
def ways(region: Graph) -> list[Way]:
    found = [_way(region, widest(region), dim, labels) for dim, labels in labellings(region).items()]
    return [way for way in found if way.seeds and way.rows > 1 and not _leaves_whole(region, way.tiling)]


def _leaves_whole(region: Graph, tiling: SlicedGraph) -> bool:
    """Whether a wide value would be stored all the same: it lacks the axis, or something needs all of it."""
    edge = max(size(v) for v in (*region.inputs, *region.outputs))
    whole = [v for node in region.nodes for v in node.outputs if not tiling.labels.of(v)]
    whole = [v for v in whole if v not in from_positions(region)]
    whole += [v for node in tiling.blockers for v in (*node.inputs, *node.outputs)]
    # Shifted logits are a row short of the widest value, and no better to hold.
    return any(size(v) >= min(WIDER * edge, _NEARLY * size(widest(region))) for v in whole)


def _way(region: Graph, wide: Var, dim: int, labels: Labels) -> Way:
    tiling = slice_graph(region, labels)
    late: set[Var] = set()
    unfinished = set(tiling.partial)
    for node in tiling.nodes:
        on_rows = tiling.sees_rows((*node.inputs, *node.outputs))
        if node in tiling.blockers or not late.isdisjoint(node.inputs):
            late.update(node.outputs)
        elif not unfinished.isdisjoint(node.inputs):
            (late if on_rows else unfinished).update(node.outputs)
    read = sum(v.bytes for v in region.inputs if v not in labels.axes)
    summed = sum(2 * size(v) * WIDE.itemsize for v in tiling.partial)
    seeds = {i: axis.dim for i, v in enumerate(region.inputs) if (axis := labels.of(v)) and axis.is_plain}
    devices = wide.sharded_over(dim)
    rows = labels.rows // math.prod(devices.values())
    return Way(dim, tiling, seeds, rows, bool(devices), frozenset(late), read + summed)


def dividing(rows: int, count: int) -> int:
    """`count` or a little more, so as to divide `rows`, and never more than `rows`."""
    options = range(count, min(_TO_DIVIDE * count, rows) + 1)
    return next((n for n in options if rows % n == 0), min(count, rows))
