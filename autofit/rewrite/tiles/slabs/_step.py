"""Putting a whole step in slabs, and the settings that are worth trying for it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from autofit.cost import REFERENCE, node_flops
from autofit.graph import Graph, Node, kinds, remembered
from autofit.rewrite.tiles._find import SMALLEST, size
from autofit.rewrite.tiles._regions import in_order
from autofit.rewrite.tiles.slabs._run import as_loop
from autofit.rewrite.tiles.slabs._schedule import Scheduler
from autofit.rewrite.tiles.slabs._space import space_of, spatial_dims
from autofit.rewrite.tiles.slabs._sweep import Sweep

# Slabs are for what microbatches cannot do: a batch of at most so many examples, or examples this large.
_FEW_EXAMPLES, _LARGE_EXAMPLE = 4, 2**24
# Convolutions must do this share of the products' FLOPs. A transformer's stem does not, and ConvNeXt's do.
_LEAST_CONVOLVED = 1 / 16
# The counts of slabs that are offered. A larger one is tried only if the last one saved this share.
_COUNTS, _GAIN = (8, 16, 32, 64, 128, 256), 0.1
# An option must take under this share of the memory of every faster one.
_LEANER = 0.95


class SlabOption(NamedTuple):
    """A count of slabs and a share of the memory, with the bytes and FLOPs that they roughly take."""

    slabs: int
    share: float
    peak: float
    work: float


@remembered
def _widest(graph: Graph) -> int:
    """The elements of the largest value that is read or made along with its neighbours."""
    nodes = filter(spatial_dims, graph.walk())
    return max((size(v) for node in nodes for v in (node.inputs[0], *node.outputs)), default=0)


@remembered
def has_volumes(graph: Graph) -> bool:
    """Whether slabs are worth the planner's time."""
    if _widest(graph) < SMALLEST:
        return False
    products = [node for node in graph.walk() if node.op in kinds.PRODUCTS]
    if not (convolutions := list(filter(_overlaps, products))):
        # A grid's neighbours lie along several axes, and those of a language model's logits along one.
        return not products or any(n.op == "slice" and len(spatial_dims(n)) > 1 for n in graph.walk())
    widest = max(convolutions, key=lambda node: size(node.outputs[0]))
    (out,), batch_dim = widest.outputs, widest.params["dimension_numbers"].out_spec[0]
    examples = out.shape[batch_dim] / math.prod(out.sharded_over(batch_dim).values())
    is_large = examples <= _FEW_EXAMPLES or size(out) >= examples * _LARGE_EXAMPLE
    return is_large and sum(map(node_flops, convolutions)) >= _LEAST_CONVOLVED * sum(
        map(node_flops, products)
    )


def _overlaps(product: Node) -> bool:
    """Whether it is a convolution whose windows overlap. Those that cut an image into patches do not."""
    if not spatial_dims(product):
        return False
    taps = (product.inputs[1].shape[d] for d in product.params["dimension_numbers"].rhs_spec[2:])
    return any(count > stride for count, stride in zip(taps, product.params["window_strides"]))


@remembered
def _scheduler(graph: Graph, tile: int) -> Scheduler | None:
    space = space_of(graph, tile)
    return Scheduler(space) if space else None


@remembered
def _loop(graph: Graph, sweep: Sweep) -> list[Node]:
    """Schedules share most of their loops."""
    return as_loop(sweep)


def in_slabs(graph: Graph, count: int, share: float) -> Graph:
    """`graph` with its widest volume in `count` slabs, and within about that `share` of its memory."""
    return _in_slabs(graph, math.ceil(_widest(graph) / count), share)


def _in_slabs(graph: Graph, tile: int, share: float) -> Graph:
    def if_leaner(body: Graph) -> Graph:
        """A body that hands all its volumes on, as residuals, has nothing to gain."""
        return min(body, _in_slabs(body, tile, share), key=lambda each: REFERENCE.profile(each).peak)

    if scheduler := _scheduler(graph, tile):
        sweeps = scheduler.within(share * REFERENCE.profile(graph).peak).sweeps
        loops = {end: list[Node]() for sweep in sweeps for end in sweep.ends}
        loops.update((sweep.ends[0], _loop(graph, sweep)) for sweep in sweeps)
    else:
        loops = {}
    source = scheduler.space.graph if scheduler else graph
    nodes = [new for node in source.nodes for new in loops.get(node, [node.map_bodies(if_leaner)])]
    return in_order(source.replace(nodes=nodes)) if loops else graph.with_nodes(nodes)


@remembered
def slab_options(graph: Graph) -> list[SlabOption]:
    """Ever leaner settings, each the least work for its memory."""
    found: list[SlabOption] = []
    for count in _COUNTS:
        tile = math.ceil(_widest(graph) / count)
        holders = [each for each in _graphs(graph) if space_of(each, tile)]
        holder = max(holders, key=lambda each: REFERENCE.profile(each).peak, default=None)
        if holder is None or (scheduler := _scheduler(holder, tile)) is None:
            continue
        untouched = max(REFERENCE.profile(holder).peak, 1)
        least = min((option.peak for option in found), default=math.inf)
        found += [
            SlabOption(count, math.ceil(1000 * each.peak / untouched) / 1000, each.peak, each.work)
            for each in scheduler.front
            if each.peak < _LEANER * untouched
        ]
        if scheduler.front[-1].peak > (1 - _GAIN) * least:
            break
    front: list[SlabOption] = []
    for option in sorted(found, key=lambda option: (option.work, option.peak)):
        if not front or option.peak < _LEANER * front[-1].peak:
            front.append(option)
    return front


def _graphs(graph: Graph) -> Iterator[Graph]:
    yield graph
    yield from (body for node in graph.walk() for body in node.bodies)
