"""Putting a loop in the place of each region."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import jax

from autofit._base.errors import CannotSplitError
from autofit._base.scopes import FALLBACK_SCOPE, TILES_SCOPE
from autofit.cost import MEMORY_OVER_LINKS
from autofit.graph import (
    Graph,
    Node,
    Var,
    closure,
    concrete_meshes,
    fingerprint,
    in_order,
    is_fallback,
    kinds,
    remembered,
    single_copies,
)
from autofit.rewrite.split._splitter import Splitter
from autofit.rewrite.tiles._axes import SAME_OVERHEAD, Way, dividing, labellings, ways, widest
from autofit.rewrite.tiles._bands import in_bands
from autofit.rewrite.tiles._find import KINDS, Wide, find_wide, size
from autofit.rewrite.tiles._invariants import with_invariants_inside
from autofit.rewrite.tiles._lengths import is_read_in_several_ways
from autofit.rewrite.tiles._picks import with_picks_compared
from autofit.rewrite.tiles._regions import Region, Regions, without_barriers
from autofit.rewrite.tiles._shifts import with_shifts_outside
from autofit.rewrite.tiles._sizes import Sizes

# How often the search goes on with the sets that could not be tiled: written another way, or inside them.
_MOST_ROUNDS = 6
# The most readers in one loop. A gated layer with adapters has about twenty.
_MOST_READERS = 48


def in_tiles(graph: Graph, sizes: Sizes) -> Graph:
    """`graph` with loops over its own wide values. Its bodies are left as they are."""
    failed: frozenset[tuple[Var, ...]] = frozenset()
    loops, given, parents = _Loops(sizes.skip_masked), graph, dict[Var, str]()

    def found() -> list[Wide]:
        """A set that a rewrite has parted from the rest, such as a metric's logits, keeps their kind."""
        sets = find_wide(graph, sizes.smallest, failed)
        sets = [w if sizes.cuts(w) else w._replace(kind=parents.get(w.values[0], w.kind)) for w in sets]
        return list(filter(sizes.cuts, sets))

    # These may have another axis to cut, such as the classes, but along that they are made in several passes.
    for wide in found():
        if wide.is_logits and is_read_in_several_ways(graph, values := set(wide.values)):
            before, graph = graph, with_shifts_outside(graph, values)
            parents.update(
                dict.fromkeys(values | graph.producers().keys() - before.producers().keys(), wide.kind)
            )
    for _ in range(_MOST_ROUNDS):
        sets = found()
        if not sets:
            break
        result, refused = in_loops(graph, sets, sizes, loops)
        if not refused:
            return result
        failed = failed.union(wide.values for wide in refused)
        stuck = {v for wide in refused for v in wide.values}
        shifted = with_shifts_outside(graph, stuck)
        graph = with_picks_compared(graph, stuck) if shifted is graph else shifted
    return given


def in_loops(
    graph: Graph, sets: Sequence[Wide], sizes: Sizes, known: "_Loops | None" = None
) -> tuple[Graph, list[Wide]]:
    """`graph` with a loop for each region of `sets`, unless some cannot be tiled: those come second."""
    loops = known or _Loops(sizes.skip_masked)
    regions = Regions(without_barriers(graph, {v for wide in sets for v in wide.values}), sets)
    runs = [(wide, part) for wide, run in regions.runs() for part in _parts(regions, run, loops)]
    alike = Counter(wide.kind for wide, _ in runs)
    only_statistics = [wide for wide, readers in runs if all(node.op in kinds.LIGHT for node in readers)]

    def build(wide: Wide, readers: list[Node], wanted: Collection[Var]) -> tuple[Region, Graph | None]:
        region = regions.region(readers, wanted, afresh=True)
        if not region.results:
            return region, None
        region = loops.merged(region)
        # Reading an earlier loop's maxima and sums is cheaper, unless that loop would run for them alone.
        is_better = wide in only_statistics or loops.skips(region.graph, sizes.of(wide), alike[wide.kind])
        if not (is_better and loops.is_one_loop(region.graph)) and regions.ties.isdisjoint(region.members):
            region = loops.merged(regions.region(readers, wanted, afresh=False))
        return region, loops.over(region.graph, sizes.of(wide), alike[wide.kind])

    return with_loops(regions, runs, build)


def with_loops(
    regions: Regions,
    runs: Sequence[tuple[Wide, list[Node]]],
    build: Callable[[Wide, list[Node], Collection[Var]], tuple[Region, Graph | None]],
) -> tuple[Graph, list[Wide]]:
    """The graph with a loop for each run of readers, unless some sets of values cannot be tiled.

    `build` gives the region that makes a run's wanted values, and its loop if it has one.
    """
    graph = regions.graph
    refused = [regions.wide[v] for v in graph.outputs if v in regions.wide]
    replaced = {node for _, readers in runs for node in regions.own(readers)}
    kept = [n for n in graph.nodes if n not in replaced and not (n.outputs and n.outputs[0] in regions.wide)]
    makers, wanted, copies = {v: node for node in kept for v in node.outputs}, set[Var](), Counter[Var]()

    def want(values: Iterable[Var]) -> None:
        """Adds `values`, and what the kept nodes make them from."""
        wanted.update(closure(values, lambda v: makers[v].inputs if v in makers and v not in wanted else ()))

    want([*graph.outputs, *(v for node in kept if node.effectful for v in node.inputs)])
    placed: dict[Node, list[Node]] = {}
    for wide, readers in reversed(runs):
        region, loop = build(wide, readers, wanted)
        if not region.results:
            continue
        want(region.operands)
        once = single_copies(graph).intersection(v for node in region.members for v in node.outputs)
        copies.update(once)
        if loop is None or any(copies[v] > 1 for v in once):
            refused.append(wide)
        else:
            placed[readers[-1]] = inlined(loop, region, readers[0])
    if refused:
        return graph, refused
    staying = {node: [node] for node in kept if node.effectful or not wanted.isdisjoint(node.outputs)}
    replacements = staying | placed
    nodes = [new for node in graph.nodes for new in replacements.get(node, ())]
    return in_order(graph.replace(nodes=nodes)), []


def _parts(regions: Regions, run: list[Node], loops: "_Loops") -> Iterator[list[Node]]:
    """Ends a loop where no axis can go on, as between the sums along a matrix's rows and its columns."""
    while run:
        readers = run[:_MOST_READERS]
        # There is no axis at all where a result of the early readers feeds both sides of a later matrix.
        while not (count := loops.reach(regions.region(readers, None, afresh=False))) and len(readers) > 1:
            readers = readers[: len(readers) // 2]
        count = count or len(run[:_MOST_READERS])
        yield run[:count]
        run = run[count:]


def inlined(loop: Graph, region: Region, like: Node) -> list[Node]:
    """The nodes of `loop`, reading and making the values that `region` stands for."""
    names = dict(zip(loop.inputs, region.operands))

    def source(node: Node) -> Any:
        stack = like.source.name_stack.extend(FALLBACK_SCOPE) if is_fallback(node) else like.source.name_stack
        return like.source.replace(name_stack=stack.extend(TILES_SCOPE))

    nodes = [node.cloned(names).replace(source=source(node)) for node in loop.nodes]
    results = {names[new]: v for new, v in zip(loop.outputs, region.results, strict=True)}
    return [n.rewired(results).replace(outputs=[results.get(v, v) for v in n.outputs]) for n in nodes]


@remembered
def _identity(region: Graph) -> str:
    arrays = [id(v.value) for v in region.constants() if not v.is_literal]
    contexts = {str(node.context) for node in region.nodes if node.op.startswith("random")}
    return fingerprint(region, [v.sharding for v in region.inputs], arrays, contexts)


class _Loops:
    """Equal layers have equal regions, so each is studied once."""

    def __init__(self, skip_masked: bool) -> None:
        self._skip_masked = skip_masked
        self._first: dict[str, Graph] = {}
        self._reaches: dict[Graph, int] = {}
        self._bands: dict[tuple[Graph, int], Graph | None] = {}
        self._loops: dict[tuple[Graph, int], Graph | None] = {}

    def _like(self, region: Graph) -> Graph:
        return self._first.setdefault(_identity(region), region)

    def merged(self, region: Region) -> Region:
        """`region` with one input, and so one slice, for the uses of a value that every axis cuts alike."""
        like, first, same = self._like(region.graph), dict[Any, Var](), dict[Var, Var]()
        for operand, v, twin in zip(region.operands, region.graph.inputs, like.inputs):
            axes = tuple(tuple(labels.axes.get(twin, ())) for labels in labellings(like).values())
            same[v] = first.setdefault((operand, axes), v)
        nodes = [node.rewired(same) for node in region.graph.nodes]
        graph = Graph(list(first.values()), nodes, region.graph.outputs)
        return region._replace(graph=graph, operands=[operand for operand, _ in first])

    def is_one_loop(self, region: Graph) -> bool:
        return any(not way.late for way in ways(self._like(region)))

    def reach(self, region: Region) -> int:
        """How many of the region's readers one loop can take."""
        if (first := self._like(region.graph)) not in self._reaches:
            found = ways(region.graph)
            lates = ([not way.late.isdisjoint(made) for made in region.readers] for way in found)
            self._reaches[first] = max(([*late, True].index(True) for late in lates), default=0)
        return self._reaches[first]

    def skips(self, region: Graph, limit: int, alike: int) -> Graph | None:
        """The region in bands, if masked keys can be skipped."""
        if self._skip_masked and (key := (self._like(region), limit)) not in self._bands:
            self._bands[key] = with_axis_names(region, lambda: in_bands(key[0], limit, alike, _loop))
        return self._bands[key] if self._skip_masked else None

    def over(self, region: Graph, limit: int, alike: int) -> Graph | None:
        if (key := (self._like(region), limit)) not in self._loops:
            banded = self.skips(region, limit, alike)
            self._loops[key] = banded or with_axis_names(region, lambda: _loop(*key))
        return self._loops[key]


def with_axis_names(region: Graph, build: Callable[[], Graph | None]) -> Graph | None:
    """Runs `build` as if inside the `shard_map`s around `region`, whose axes its collectives name."""
    with region.nodes[0].context.manager:
        mesh = jax.sharding.get_abstract_mesh()
    if not mesh.manual_axes:
        return build()
    built = []
    named = [(name, mesh.shape[name]) for name in mesh.manual_axes]
    jax.make_jaxpr(lambda: built.append(build()), axis_env=named)()
    return built[0]


def _loop(region: Graph, limit: int) -> Graph | None:
    """`region` in tiles of at most `limit` elements, or None if it has no axis to cut.

    The best axis needs one loop, has the least overhead, and lies within a device. Heads have none, as each
    has its own keys. Queries have some, as every tile reads all the keys. Along a sharded axis each device
    tiles its own rows, and the overhead may cross the links.
    """
    count = math.ceil(size(widest(region)) / limit)
    if count <= 1 or not region.inputs:  # XLA fuses what is made from positions alone.
        return region

    def rank(way: Way) -> tuple[bool, int, bool, bool]:
        has_remainder = way.rows % dividing(way.rows, count) > 0
        overhead = way.overhead * (MEMORY_OVER_LINKS if way.is_sharded else 1)
        return bool(way.late), overhead // SAME_OVERHEAD, way.is_sharded, has_remainder

    for way in sorted(ways(region), key=rank):
        try:
            loop = Splitter(region, concrete_meshes(region), way.seeds).split(dividing(way.rows, count))
        except CannotSplitError:
            continue
        loop = with_invariants_inside(loop)
        if way.rows < count:  # One head, say, is still too much: go on along another axis.
            finer = Sizes(tuple((kind, limit) for kind in KINDS), skip_masked=False, smallest=limit)
            loop = _inside(loop, functools.partial(in_tiles, sizes=finer))
        return loop
    return None


def _inside(loop: Graph, rewrite: Callable[[Graph], Graph]) -> Graph:
    """`loop` with its body rewritten. On a mesh that lies within a `shard_map`."""

    def inside(node: Node) -> Node:
        return node.map_bodies(rewrite if node.op == "scan" else lambda body: _inside(body, rewrite))

    return loop.with_nodes(map(inside, loop.nodes))
