"""The least recomputation that keeps a graph's estimated working memory within a limit.

There are three means, and they combine. A *variant* changes what loops stack. Blocks
are run again on a schedule. And a body gets the same treatment, within the room that is left around it.
"""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from autofit.cost import CostModel, flops
from autofit.graph import Graph, Node, Var, is_tiled, regions, remembered
from autofit.rewrite.remat._blocks import ForwardPass, turns
from autofit.rewrite.remat._chain import Rerun, Schedules
from autofit.rewrite.remat._cut import Problem, min_cut, prices
from autofit.rewrite.remat._loops import Chooser, recompute_bodies, stacked_bytes
from autofit.rewrite.remat._nesting import in_two_parts, nest, segmentings
from autofit.rewrite.remat._reruns import with_reruns

# Peaks within this factor are the same: less is within the error of the estimate, and not worth any time.
_SAME_PEAK = 1.02
# A peak up to this factor over the limit may be the solver's own slack, and not the least there is.
_NEAR_MISS = 1.1
# How many forward passes of one graph are treated, and how often a schedule that misses is solved again.
_MOST_PASSES, _MOST_SCHEDULES = 12, 5
# Below these shares of the peak, it is not worth treating a loop's residuals, a body, or a forward pass.
_MINOR_STACK, _MINOR_BODY, _MINOR_PASS = 1 / 20, 1 / 10, 1 / 4
# A node counts as being at the peak from this share of it.
_NEAR_PEAK = 0.9
# Up to this share of what a loop stacks, its largest values are also tried at this many times their price.
_MOST_OF_KEPT, _TOO_DEAR = 0.8, 10
# A schedule's table spans the limit and the fullest block by these factors, and at most the peak by this.
_TABLE_OVER_LIMIT, _TABLE_OVER_BLOCK, _TABLE_OVER_PEAK = 1.1, 1.5, 4
# A loop in two parts compiles twice, so it must take at most this share of the time. It gets a few tries.
_WORTH_TWO_LOOPS, _MOST_MIXES = 0.99, 3
# How many of a loop's leanest cuts are also nested. Keeping a little more can pay for running steps again.
_NESTED_CUTS = 2


class _Scored(NamedTuple):
    graph: Graph
    peak: int
    price: float


class _Moved(NamedTuple):
    scored: _Scored
    choose: Chooser


class _Variant(NamedTuple):
    """`nested` are the results of the loops that it added, which are as lean as was asked."""

    scored: _Scored
    nested: frozenset[Var] = frozenset()


def _score(graph: Graph, cost: CostModel) -> _Scored:
    """Time is blended with FLOPs: those are certain, and the traffic that recomputing saves is not."""
    return _Scored(graph, cost.profile(graph).peak, math.sqrt(cost.seconds(graph) * flops(graph)))


def _best(candidates: list[_Scored], limit: float) -> _Scored:
    """The fastest within the limit, or failing that the fastest of those that come closest."""
    lowest = min(c.peak for c in candidates)
    bar = limit if lowest <= limit else _SAME_PEAK * lowest
    return min((c for c in candidates if c.peak <= bar), key=lambda c: c.price)


def best_within(graphs: Iterable[Graph], cost: CostModel, limit: float) -> Graph:
    """The best of several forms of one step, each slower and smaller than the one before."""
    results: list[_Scored] = []
    for graph in graphs:
        if any(r.peak <= limit and r.price <= _score(graph, cost).price for r in results):
            break
        results.append(_score(within(graph, cost, limit), cost))
    return _best(results, limit).graph


def within(graph: Graph, cost: CostModel, limit: float) -> Graph:
    """Each part takes the room that the others leave, so they may add up to a near miss. Then aim lower."""
    first = _score(_within(graph, cost, limit), cost)
    if not limit < first.peak <= _NEAR_MISS * limit:
        return first.graph
    return _best([first, _score(_within(graph, cost, limit - (first.peak - limit)), cost)], limit).graph


@remembered
def _within(graph: Graph, cost: CostModel, limit: float) -> Graph:
    start = _score(graph, cost)
    if start.peak <= max(limit, 0):
        return graph
    results = [start]
    for variant in (_Variant(start), *_variants(graph, cost)):
        graph = variant.scored.graph
        if any(r.peak <= limit and r.price <= variant.scored.price for r in results):
            break
        results.append(_score(_in_bodies(_in_blocks(graph, cost, limit), cost, limit, variant), cost))
        if (inner := _in_bodies(graph, cost, limit, variant)) is not graph:
            results.append(_score(_in_blocks(inner, cost, limit), cost))
    best = _best(results, limit)
    return (_mixed(start.graph, cost, limit, best) if best.peak <= limit else best).graph


@remembered
def _variants(graph: Graph, cost: CostModel) -> list[_Variant]:
    """Ways to treat the loops of a graph, each slower and smaller than the one before."""
    start, found = _score(graph, cost), list[_Variant]()
    if moved := [each.scored for each in _with_bodies_moved(graph, cost)]:
        found += map(_Variant, moved)
        loops = [node for node in graph.nodes if node.bodies and not is_tiled(node)]
        for levels in segmentings(max((regions.rule(node).trips(node) for node in loops), default=1)):
            for stacking in (graph, *(each.graph for each in _leanest(moved))):
                nested: set[Var] = set()
                scored = _score(nest(stacking, levels, nested), cost)
                found.append(_Variant(scored, nested=frozenset(nested)))
    worthwhile = [_Variant(start)]
    for variant in sorted(found, key=lambda v: (v.scored.price, v.scored.peak)):
        if _SAME_PEAK * variant.scored.peak < worthwhile[-1].scored.peak:
            worthwhile.append(variant)
    return worthwhile[1:]


def _leanest(moved: list[_Scored]) -> list[_Scored]:
    """The last, and before it those that keep more and are faster for it."""
    found = moved[-1:]
    for each in reversed(moved):
        if each.peak > _SAME_PEAK * found[-1].peak and _SAME_PEAK * each.price < found[-1].price:
            found.append(each)
    return found[:_NESTED_CUTS]


@remembered
def _with_bodies_moved(graph: Graph, cost: CostModel) -> list[_Moved]:
    """`graph` with ever more made again in its backward loops. Most prices cut as the one before did."""
    cuts: dict[Problem, frozenset[int]] = {}

    def choose(price: float, problem: Problem, _: object) -> frozenset[int]:
        cuts[problem] = min_cut(problem, price)
        return cuts[problem]

    def choose_smaller(price: float, problem: Problem, _: object) -> frozenset[int]:
        return min_cut(_without_largest(problem, min_cut(problem, price)), price)

    def moved(choose: Chooser) -> _Moved:
        return _Moved(_score(recompute_bodies(graph, cost, choose), cost), choose)

    if stacked_bytes(graph) <= _MINOR_STACK * cost.profile(graph).peak:
        return []
    found: list[_Moved] = []
    for price in prices(cost.rates.bandwidth):
        if not found or any(min_cut(problem, price) != cut for problem, cut in cuts.items()):
            found.append(moved(functools.partial(choose, price)))
            if any(_without_largest(problem, cut) is not problem for problem, cut in cuts.items()):
                found.append(moved(functools.partial(choose_smaller, price)))
    return found


def _mixed(graph: Graph, cost: CostModel, limit: float, best: _Scored) -> _Scored:
    """`best`, unless it is faster to fill the limit with loops in which only some steps keep more."""
    moved, bar = _with_bodies_moved(graph, cost), _WORTH_TWO_LOOPS * best.price

    def share(lean: _Moved, rich: _Moved) -> float:
        return (aim - lean.scored.peak) / (rich.scored.peak - lean.scored.peak)

    def price(pair: tuple[_Moved, _Moved]) -> float:
        return float(np.interp(share(*pair), (0, 1), [each.scored.price for each in pair]))

    aim = limit
    for _ in range(_MOST_MIXES):
        pairs = [(a, b) for a in moved for b in moved if a.scored.peak < aim < b.scored.peak]
        if not pairs or price(pair := min(pairs, key=price)) > bar:
            break
        result = _score(in_two_parts(graph, cost, pair[0].choose, pair[1].choose, share(*pair)), cost)
        if result.peak <= limit:
            return result if result.price <= bar else best
        aim -= _SAME_PEAK * result.peak - limit
    return best


def _without_largest(problem: Problem, cut: frozenset[int]) -> Problem:
    """If a few large values are most of what `cut` keeps, `problem` with those too dear to keep.

    A layer's products all save the same time for each byte, so no price parts its hidden layer from the rest.
    """
    kept = [problem.size[v] for v in problem.kept(cut)]
    largest = max(kept, default=0)
    if not sum(kept) / 2 < largest * kept.count(largest) < _MOST_OF_KEPT * sum(kept):
        return problem
    return problem._replace(
        size=tuple(size * _TOO_DEAR if size >= largest else size for size in problem.size)
    )


def _in_bodies(graph: Graph, cost: CostModel, limit: float, variant: _Variant) -> Graph:
    """Gives each body the room that is left around it."""
    if not any(node.bodies for node in graph.nodes):
        return graph
    memory = cost.profile(graph)

    def treated(node: Node, live: int, inner: int) -> Node:
        if not node.bodies or is_tiled(node) or live <= limit or inner < _MINOR_BODY * live:
            return node
        copies = {b: p.peak - cost.profile(b).peak for b, p in zip(node.bodies, cost.body_profiles(node))}
        room = limit - (live - inner)
        if variant.nested.isdisjoint(node.outputs):
            return node.map_bodies(lambda body: _within(body, cost, room - copies[body]))
        return node.map_bodies(lambda body: _in_bodies(body, cost, room - copies[body], variant))

    return graph.with_nodes(map(treated, graph.nodes, memory.live.tolist(), memory.inner.tolist()))


def _in_blocks(graph: Graph, cost: CostModel, limit: float) -> Graph:
    """Treats one forward pass after another, for as long as that lowers what is over the limit."""
    memory = cost.profile(graph)
    # Only the step's own turns: each rerun adds another, which is as lean as it was asked to be.
    pending = {v for i in turns(graph, memory)[:-1] for v in graph.nodes[i].outputs}
    for _ in range(_MOST_PASSES):
        if memory.peak <= max(limit, 0):
            break
        *hinted, peak = turns(graph, memory)
        fresh = [i for i in hinted if not pending.isdisjoint(graph.nodes[i].outputs)]
        fresh = [i for i in fresh if memory.live[i] >= _MINOR_PASS * memory.peak][:1]
        pending.difference_update(*(graph.nodes[i].outputs for i in fresh))
        forward = _forward_pass(graph, cost, fresh[0] if fresh else peak)
        result = _schedule(forward, limit) if len(forward.blocks) > 1 else graph
        after = cost.profile(result)
        is_lower = _SAME_PEAK * after.peak <= memory.peak or after.peak <= limit
        if is_lower or (fresh and _is_relief(memory.live, after.live)):
            graph, memory = result, after
        elif not fresh:
            break
    return graph


@remembered
def _forward_pass(graph: Graph, cost: CostModel, turn: int) -> ForwardPass:
    return ForwardPass(graph, cost, turn)


def _is_relief(before: np.ndarray, after: np.ndarray) -> bool:
    """Whether one of several equal peaks is gone."""
    high = _NEAR_PEAK * before.max()
    return after.max() <= before.max() and (after > high).sum() < (before > high).sum()


def _schedule(forward: ForwardPass, limit: float) -> Graph:
    """The chain's numbers are close, not exact, so each schedule is checked on the graph that it gives."""
    chain = forward.chain
    top = max(_TABLE_OVER_LIMIT * limit, _TABLE_OVER_BLOCK * max(chain.working), 1)
    while (schedules := Schedules(chain, int(top))).least_bytes() == math.inf:
        if top > _TABLE_OVER_PEAK * forward.memory.peak:
            return forward.graph
        top *= 2

    def nodes(rerun: Rerun) -> tuple[int, list[Node]]:
        first, last = forward.blocks[rerun.first], forward.blocks[rerun.last]
        if rerun.option is None:
            return last.due, list(forward.graph.nodes[first.start : last.stop])
        return last.due, last.chosen(forward.options[rerun.last][rerun.option])

    @functools.cache
    def scored(reruns: tuple[Rerun, ...]) -> _Scored:
        return _score(with_reruns(forward, map(nodes, reruns)), forward.cost)

    results, aim, least = [], limit, schedules.least_bytes()
    rounding = 2 * schedules.slot
    for _ in range(_MOST_SCHEDULES):
        results.append(scored(tuple(schedules.reruns(max(aim, least)))))
        if results[-1].peak <= limit or aim <= least:
            break
        aim -= max(results[-1].peak - limit, rounding)
    if results[-1].peak > limit:  # Out of reach: do not pay for the last scrap.
        results.append(scored(tuple(schedules.reruns(_SAME_PEAK * least + rounding))))
    return _best(results, limit).graph
