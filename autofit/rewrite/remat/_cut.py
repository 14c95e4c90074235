"""Which nodes of a block to run again, as a minimum cut.

Each kept value costs its bytes times a price, and each repeated node its time. A value must be kept
when the backward pass or a repeated node reads it and its own node is not repeated. That is a closure
problem, so one maximum flow solves it exactly. PyTorch's partitioner takes the same view.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from autofit.graph import Node, Var

# Seconds that one byte is worth: from "repeat only what fuses" to "keep nothing that can be repeated".
PRICES = (1e-12, 2e-12, 4e-12, 8e-12, 2e-11, 1e-10, math.inf)
_SCALE = 2**29


class Problem(NamedTuple):
    """A block in numbers. Nodes and values are numbered from 0.

    Attributes:
      seconds: Each node's time, infinite if it may not be repeated.
      reads: The values that each node reads.
      producer: Each value's node, or -1 if it comes from outside the block.
      size: What keeping each value costs, in bytes.
      wanted: The values that the backward pass reads.
    """

    seconds: tuple[float, ...]
    reads: tuple[tuple[int, ...], ...]
    producer: tuple[int, ...]
    size: tuple[int, ...]
    wanted: tuple[int, ...]

    def kept(self, repeated: Collection[int]) -> set[int]:
        needed = set(self.wanted).union(*(self.reads[n] for n in repeated))
        return {v for v in needed if self.producer[v] not in repeated}

    def closure(self, repeats: Callable[[int], bool]) -> frozenset[int]:
        """The nodes behind the wanted values, as far back as `repeats` allows."""
        repeated, stack = set(), list(self.wanted)
        while stack:
            n = self.producer[stack.pop()]
            if n >= 0 and n not in repeated and self.seconds[n] < math.inf and repeats(n):
                repeated.add(n)
                stack.extend(self.reads[n])
        return frozenset(repeated)


def pose(
    nodes: Sequence[Node], seconds: Sequence[float], wanted: Sequence[Var], size: Callable[[Var], int]
) -> Problem:
    producer = {v: n for n, node in enumerate(nodes) for v in node.outputs}
    values = dict.fromkeys([*(v for node in nodes for v in node.inputs), *wanted])
    number = {v: i for i, v in enumerate(values)}
    return Problem(
        tuple(time if node.repeatable else math.inf for node, time in zip(nodes, seconds)),
        tuple(tuple(number[v] for v in node.inputs) for node in nodes),
        tuple(producer.get(v, -1) for v in values),
        tuple(map(size, values)),
        tuple(number[v] for v in wanted),
    )


def min_cut(problem: Problem, price: float) -> frozenset[int]:
    """The nodes to repeat for the least `seconds + price * kept bytes`."""
    if price == math.inf:  # Dear enough that time only breaks ties.
        price = 1e3 * (sum(t for t in problem.seconds if t < math.inf) or 1) / (sum(problem.size) or 1)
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
