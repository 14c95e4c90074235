"""The least recomputation that keeps a graph's estimated working memory within a limit."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from autofit.graph import REFERENCE_RATES, Graph, Node, body_profile, flops, profile, remembered, seconds
from autofit.rewrite.remat._blocks import ForwardPass, turns
from autofit.rewrite.remat._chain import Rerun, Schedules
from autofit.rewrite.remat._cut import PRICES, min_cut
from autofit.rewrite.remat._loops import Chooser, recompute_bodies, stacked_bytes
from autofit.rewrite.remat._nesting import IS_CHUNKS, chunkings, nest
from autofit.rewrite.remat._rerun import with_reruns
from autofit.rewrite.remat._wide import IS_PIECES, in_pieces

_RATES = REFERENCE_RATES._replace(launch=4e-6)  # Starting kernels is the price of many small pieces.
_MOST_PASSES = 12
_WIDTHS = 2  # How many sizes of wide value, such as scores and then logits, are made in pieces.


class _Scored(NamedTuple):
    graph: Graph
    peak: int
    cost: float


def _score(graph: Graph) -> _Scored:
    """Time on the reference accelerator is blended with FLOPs, which are what a slower device pays for."""
    return _Scored(graph, profile(graph).peak, math.sqrt(seconds(graph, _RATES) * flops(graph)))


def _best(candidates: list[_Scored], limit: float) -> _Scored:
    """The fastest within the limit, or failing that the fastest of those that come closest."""
    lowest = min(c.peak for c in candidates)
    bar = limit if lowest <= limit else 1.02 * lowest
    return min((c for c in candidates if c.peak <= bar), key=lambda c: c.cost)


def within(graph: Graph, limit: float) -> Graph:
    start = _score(graph)
    if start.peak <= limit:
        return graph
    results = [start]
    for variant in _variants(graph):
        if any(r.peak <= limit and r.cost <= variant.cost for r in results):
            break
        results.append(_score(_in_bodies(_in_blocks(variant.graph, limit), limit)))
        if (inner := _in_bodies(variant.graph, limit)) is not variant.graph:
            results.append(_score(_in_blocks(inner, limit)))
    return _best(results, limit).graph


def _variants(graph: Graph) -> Iterator[_Scored]:
    """Ways to treat the loops and wide values of a graph, each slower and smaller than the one before."""
    yield _score(graph)
    yield from _other_variants(graph)


@remembered
def _other_variants(graph: Graph) -> list[_Scored]:
    start = _score(graph)
    variants, pieces = [], graph
    for _ in range(_WIDTHS):
        if (narrower := in_pieces(pieces)) is pieces:
            break
        variants.append(_score(pieces := narrower))
    if stacked_bytes(start.graph) * 20 > start.peak:
        moved = [recompute_bodies(graph, _cutting_at(price)) for price in PRICES]
        longest = max(node.params.get("length", 1) for node in start.graph.nodes if node.body)
        nested = [nest(graph, levels) for graph in (start.graph, moved[-1]) for levels in chunkings(longest)]
        variants += map(_score, (*moved, *nested))
    worthwhile = [start]
    for variant in sorted(variants, key=lambda v: (v.cost, v.peak)):
        if variant.peak < 0.98 * worthwhile[-1].peak:
            worthwhile.append(variant)
    return worthwhile[1:]


def _cutting_at(price: float) -> Chooser:
    return lambda problem, _: min_cut(problem, price)


def _in_bodies(graph: Graph, limit: float) -> Graph:
    """Gives each body the room that is left around it."""
    if not any(node.body for node in graph.nodes):
        return graph
    memory, nodes = profile(graph), list(graph.nodes)
    for i, node in enumerate(nodes):
        if (
            node.body
            and IS_PIECES not in node.params
            and memory.live[i] > limit
            and memory.inner[i] * 10 >= memory.live[i]
        ):
            overhead = body_profile(node).peak - profile(node.body).peak
            treat = _in_bodies if IS_CHUNKS in node.params else within
            body = treat(node.body, limit - (memory.live[i] - memory.inner[i]) - overhead)
            nodes[i] = node if body is node.body else node.replace(body=body)
    return graph if nodes == list(graph.nodes) else graph.replace(nodes=nodes)


def _in_blocks(graph: Graph, limit: float) -> Graph:
    """Treats one forward pass after another, for as long as that lowers what is over the limit."""
    memory = profile(graph)
    # Only the step's own turns: each rerun adds another, which is as lean as it was asked to be.
    pending = {v for i in turns(graph, memory)[:-1] for v in graph.nodes[i].outputs}
    for _ in range(_MOST_PASSES):
        if memory.peak <= limit:
            break
        *hinted, peak = turns(graph, memory)
        fresh = [i for i in hinted if not pending.isdisjoint(graph.nodes[i].outputs)]
        fresh = [i for i in fresh if memory.live[i] * 4 >= memory.peak][:1]
        pending.difference_update(*(graph.nodes[i].outputs for i in fresh))
        forward = _forward_pass(graph, fresh[0] if fresh else peak)
        result = _schedule(forward, limit) if len(forward.blocks) > 1 else graph
        after = profile(result)
        if (
            after.peak <= 0.98 * memory.peak
            or after.peak <= limit
            or (fresh and _is_relief(memory.live, after.live))
        ):
            graph, memory = result, after
        elif not fresh:
            break
    return graph


@remembered
def _forward_pass(graph: Graph, turn: int) -> ForwardPass:
    return ForwardPass(graph, profile(graph), turn)


def _is_relief(before: np.ndarray, after: np.ndarray) -> bool:
    """Whether one of several equal peaks is gone."""
    return (
        after.max() <= before.max()
        and (after > 0.9 * before.max()).sum() < (before > 0.9 * before.max()).sum()
    )


def _schedule(forward: ForwardPass, limit: float) -> Graph:
    """The chain's numbers are close, not exact, so each schedule is checked on the graph that it gives."""
    chain = forward.chain
    top = max(1.1 * limit, 1.5 * max(chain.working))
    while (schedules := Schedules(chain, int(top))).least_bytes() == math.inf:
        if top > 4 * forward.memory.peak:
            return forward.graph
        top *= 2

    def nodes(rerun: Rerun) -> tuple[int, list[Node]]:
        first, last = forward.blocks[rerun.first], forward.blocks[rerun.last]
        if rerun.option is None:
            return last.due, list(forward.graph.nodes[first.start : last.stop])
        return last.due, last.chosen(forward.ladder(rerun.last)[rerun.option])

    @functools.cache
    def scored(reruns: tuple[Rerun, ...]) -> _Scored:
        return _score(with_reruns(forward, map(nodes, reruns)))

    results, aim, least = [], limit, schedules.least_bytes()
    for _ in range(5):
        results.append(scored(tuple(schedules.reruns(max(aim, least)))))
        if results[-1].peak <= limit or aim <= least:
            break
        aim -= max(results[-1].peak - limit, 2 * schedules.slot)
    if results[-1].peak > limit:  # Out of reach: do not pay for the last scrap.
        results.append(scored(tuple(schedules.reruns(1.02 * least + 2 * schedules.slot))))
    return _best(results, limit).graph
