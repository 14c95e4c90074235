"""Putting a whole step in slabs, and the settings that are worth trying for it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from autofit.cost import REFERENCE, node_flops
from autofit.graph import Graph, Node, Var, in_order, kinds, remembered, spanning_ties
from autofit.rewrite._broadcasts import sink_broadcasts
from autofit.rewrite.remat import recompute_bodies
from autofit.rewrite.tiles._find import SMALLEST, size
from autofit.rewrite.tiles.slabs._repeats import with_repeats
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
# Thinner slabs mean more and smaller kernels. Twice as many must save 3.5% of the work: this power of 2.
_THINNER = 0.05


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


@remembered
def _prepared(graph: Graph, tile: int) -> Graph:
    return _without_stacks(sink_broadcasts(with_repeats(graph)), tile)


def _without_stacks(graph: Graph, tile: int) -> Graph:
    """`graph`, where a backward loop makes again the volumes that its forward loop would stack for it."""
    bodies = (body for node in graph.nodes for body in node.bodies if _widest(body) > tile)
    if repeated := {node for body in bodies for node in body.nodes}:
        graph = recompute_bodies(
            graph, REFERENCE, lambda problem, nodes: problem.closure(lambda n: nodes[n] in repeated)
        )
    return graph.with_nodes(node.map_bodies(lambda body: _without_stacks(body, tile)) for node in graph.nodes)


def _peak(graph: Graph) -> int:
    return REFERENCE.profile(graph).peak


def _holder(graph: Graph, tile: int) -> Graph | None:
    """The graph or body with volumes that takes the most memory. A plan's share is of that."""
    graphs = (graph, *(body for node in graph.walk() for body in node.bodies))
    return max((each for each in graphs if space_of(each, tile)), key=_peak, default=None)


def in_slabs(graph: Graph, count: int, share: float) -> Graph:
    """`graph` with its widest volume in `count` slabs, and within about that `share` of its memory."""
    tile = math.ceil(_widest(graph) / count)
    ready = _prepared(graph, tile)
    holder = _holder(ready, tile)
    return _in_slabs(ready, tile, share * _peak(holder), spanning_ties(ready)) if holder else graph


def _in_slabs(graph: Graph, tile: int, limit: float, tied: set[Var]) -> Graph:
    def if_leaner(body: Graph) -> Graph:
        """A body that hands all its volumes on has nothing to gain. Nor can it see a tie decided outside."""
        made = {v for node in body.nodes for v in node.outputs}
        if tied.intersection(made).difference(spanning_ties(body), body.outputs):
            return body
        return min(body, _in_slabs(body, tile, limit, tied), key=_peak)

    loops: dict[Node, list[Node]] = {}
    if scheduler := _scheduler(graph, tile):
        for sweep in scheduler.within(limit).sweeps:
            loops.update((end, []) for end in sweep.ends)
            loops[sweep.ends[0]] = _loop(graph, sweep)
        graph = scheduler.space.graph
    nodes = [new for node in graph.nodes for new in loops.get(node, [node.map_bodies(if_leaner)])]
    return in_order(graph.replace(nodes=nodes)) if loops else graph.with_nodes(nodes)


@remembered
def slab_options(graph: Graph) -> list[SlabOption]:
    """Ever leaner settings, each the least work for its memory."""
    found: list[SlabOption] = []
    for count in _COUNTS:
        least = min((option.peak for option in found), default=math.inf)
        found += (added := list(_options(graph, count)))
        if added and added[-1].peak > (1 - _GAIN) * least:
            break
    front: list[SlabOption] = []
    for option in sorted(found, key=lambda option: option.work * option.slabs**_THINNER):
        if option.peak < _LEANER * (front[-1].peak if front else _peak(graph)):
            front.append(option)
    return front


def _options(graph: Graph, count: int) -> Iterator[SlabOption]:
    tile = math.ceil(_widest(graph) / count)
    ready = _prepared(graph, tile)
    if (holder := _holder(ready, tile)) and (scheduler := _scheduler(holder, tile)):
        for schedule in scheduler.front:
            share = math.ceil(1000 * schedule.peak / max(_peak(holder), 1)) / 1000
            around = max(_peak(ready) - _peak(holder), 0)
            yield SlabOption(count, min(share, 1.0), around + schedule.peak, schedule.work)
