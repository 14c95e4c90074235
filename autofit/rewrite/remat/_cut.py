"""Which nodes of a block to run again, as a minimum cut.

Each kept value costs its bytes times a price, and each repeated node its time. A value must be kept
when the backward pass or a repeated node reads it and its own node is not repeated. That is a closure
problem, so one maximum flow solves it exactly. PyTorch's partitioner takes the same view.
"""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from autofit.graph import Graph, Node, Var, kinds, remembered, single_copies, ties

# What keeping one byte is worth, in the time that it takes to read one from memory: from "repeat only what
# fuses" to "keep nothing that can be repeated".
_PRICES = (2, 4, 8, 16, 40, 200, 10_000, math.inf)
# An infinite price stands for this multiple of a block's own time per byte, so that time still breaks ties.
_DEAR = 1e3
# The maximum flow takes 32-bit integers. A capacity is at most twice this.
_SCALE = 2**29
# Equal layers pose equal problems, so each is solved once. This holds every price for 500 unlike blocks.
_REMEMBERED_CUTS = 500 * len(_PRICES)


def prices(bandwidth: float) -> list[float]:
    """In seconds for each byte."""
    return [price / bandwidth for price in _PRICES]


class Problem(NamedTuple):
    """A block in numbers. Nodes and values are numbered from 0.

    Attributes:
      seconds: Each node's time, infinite if it may not be repeated.
      reads: The values that each node reads.
      producer: Each value's node, or -1 if it comes from outside the block.
      size: What keeping each value costs, in bytes.
      wanted: The values that the backward pass reads.
      decisions: The nodes whose second run may decide otherwise, such as a rounding.
      cheap: The nodes through which a decision shows undiluted. Products are not among them.
    """

    seconds: tuple[float, ...]
    reads: tuple[tuple[int, ...], ...]
    producer: tuple[int, ...]
    size: tuple[int, ...]
    wanted: tuple[int, ...]
    decisions: frozenset[int] = frozenset()
    cheap: frozenset[int] = frozenset()

    def kept(self, repeated: Collection[int]) -> set[int]:
        needed = set(self.wanted).union(*(self.reads[n] for n in repeated))
        return {v for v in needed if self.producer[v] not in repeated}

    def closure(self, repeats: Callable[[int], bool]) -> frozenset[int]:
        """The nodes behind the wanted values, as far back as `repeats` allows.

        What follows from a repeated decision is repeated with it, so that the backward pass never sees both
        outcomes: a maximum's mask from one run, say, and the count of its ties from the other.
        """
        repeated = self._behind(repeats)
        following: set[int] = set()
        while fresh := self._following(repeated & self.decisions) - following:
            following.update(fresh)
            repeated = self._behind(lambda n: n in following or repeats(n))
        return repeated

    def _following(self, decisions: Collection[int]) -> set[int]:
        found = set(decisions)
        for n in range(min(decisions, default=len(self.reads)), len(self.reads)):
            if n in self.cheap and any(self.producer[v] in found for v in self.reads[n]):
                found.add(n)
        return found

    def _behind(self, repeats: Callable[[int], bool]) -> frozenset[int]:
        repeated, stack = set(), list(self.wanted)
        while stack:
            n = self.producer[stack.pop()]
            if n >= 0 and n not in repeated and self.seconds[n] < math.inf and repeats(n):
                repeated.add(n)
                stack.extend(self.reads[n])
        return frozenset(repeated)


@remembered
def unrepeatable(graph: Graph) -> set[Node]:
    """The nodes of `graph` that must run only once."""
    once = single_copies(graph)
    return {node for node in graph.nodes if not (node.repeatable and once.isdisjoint(node.outputs))}


def pose(
    graph: Graph, span: slice, seconds: Sequence[float], wanted: Sequence[Var], size: Callable[[Var], int]
) -> Problem:
    """The problem of the nodes of `graph` in `span`. `seconds` are those of all its nodes."""
    nodes, tied, once = graph.nodes[span], ties(graph), unrepeatable(graph)
    decisions = frozenset(n for n, node in enumerate(nodes) if node in tied or node.op in kinds.ROUNDING)
    producer = {v: n for n, node in enumerate(nodes) for v in node.outputs}
    values = dict.fromkeys([*(v for node in nodes for v in node.inputs), *wanted])
    number = {v: i for i, v in enumerate(values)}
    return Problem(
        tuple(math.inf if node in once else time for node, time in zip(nodes, seconds[span])),
        tuple(tuple(number[v] for v in node.inputs) for node in nodes),
        tuple(producer.get(v, -1) for v in values),
        tuple(map(size, values)),
        tuple(number[v] for v in wanted),
        decisions,
        frozenset(n for n, node in enumerate(nodes) if decisions and node.op in kinds.LIGHT),
    )


@functools.lru_cache(maxsize=_REMEMBERED_CUTS)
def min_cut(problem: Problem, price: float) -> frozenset[int]:
    """The nodes to repeat for the least `seconds + price * kept bytes`."""
    if price == math.inf:
        price = _DEAR * (sum(t for t in problem.seconds if t < math.inf) or 1) / (sum(problem.size) or 1)
    keep_all = price * sum(problem.size[v] for v in set(problem.wanted))
    if not keep_all:
        return frozenset()
    count = len(problem.seconds)
    source, sink = count + len(problem.size), count + len(problem.size) + 1
    costs = {(source, n): time for n, time in enumerate(problem.seconds)}
    for v, n in enumerate(problem.producer):
        costs[source if n < 0 else n, count + v] = price * problem.size[v]
    costs.update({(count + v, n): math.inf for n, reads in enumerate(problem.reads) for v in reads})
    costs.update({(count + v, sink): math.inf for v in problem.wanted})

    # Keeping everything is a cut, so no edge dearer than that is ever cut.
    capacities = np.rint(np.minimum(np.array(list(costs.values())) / keep_all, 2) * _SCALE).astype(np.int32)
    network = sparse.csr_array((capacities, np.array(list(costs), np.int32).T), shape=(sink + 1, sink + 1))
    spare = network - csgraph.maximum_flow(network, source, sink).flow
    reaching = set(csgraph.breadth_first_order((spare > 0).T, sink, return_predecessors=False).tolist())
    return problem.closure(reaching.__contains__)
