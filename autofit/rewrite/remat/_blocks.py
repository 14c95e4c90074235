"""Finding the blocks of a forward pass, with no help from the model.

The *turn* is where a forward pass ends and the values that it made begin to be used up. Before it, the
graph is cut where few bytes cross. Nothing here affects results: any turn and any cuts are correct.
"""

import bisect
import dataclasses
import functools
import heapq
import itertools
from collections import Counter
from collections.abc import Sequence

import numpy as np

from autofit.cost import CostModel, Profile
from autofit.graph import Graph, Node, Phase, Var, kinds, phase, remembered
from autofit.rewrite.remat._chain import Chain, Option
from autofit.rewrite.remat._cut import Problem, min_cut, pose, prices

# The schedule takes time cubic in the number of blocks. Past this, a block holds several layers.
_MOST_BLOCKS = 100
# A value is free if this many cheap operations make it from the inputs. A causal mask takes five.
_FREE_DEPTH = 6
# A cut must leave at least this share of what its block holds on each side.
_LEAST_SIDE = 1 / 8
# A cut this much wider than the usual one lies inside a layer, and not between two.
_INSIDE_A_LAYER = 1.5
# Cuts whose widths differ by less, by a few scalars say, are equally narrow.
_SAME_WIDTH = 1.001
# A residual smaller than this share of its block's largest does not decide when the block is run again.
_MINOR_RESIDUAL = 1 / 20


def turns(graph: Graph, memory: Profile) -> list[int]:
    """Where to try turning, the fullest first: where name stacks go backward, and then at the peak."""
    return [*sorted(_hinted_turns(graph), key=lambda i: -memory.live[i]), int(memory.live.argmax())]


@remembered
def _hinted_turns(graph: Graph) -> list[int]:
    sides = [(i, side) for i, side in enumerate(map(phase, graph.nodes)) if side is not Phase.OUTSIDE]
    return [i for (_, before), (i, after) in itertools.pairwise(sides) if before < after]


def free_values(nodes: Sequence[Node]) -> dict[Var, Node]:
    """Masks, broadcasts and casts of the inputs: cheaper to make again wherever needed than to keep."""
    depth: dict[Var, int] = {}
    free = {}
    for node in nodes:
        cheap = node.op in kinds.FUSIBLE or node.op in kinds.VIEWS
        level = 1 + max((depth.get(v, 0) for v in node.inputs), default=0)
        level = level if cheap and node.op != "random_bits" else _FREE_DEPTH + 1
        depth.update(dict.fromkeys(node.outputs, level))
        if level <= _FREE_DEPTH:
            free.update(dict.fromkeys(node.outputs, node))
    return free


@dataclasses.dataclass
class Block:
    """Nodes `start..stop-1`, whose backward pass begins at node `due`."""

    start: int
    stop: int
    due: int
    nodes: Sequence[Node]
    problem: Problem

    def chosen(self, repeated: frozenset[int]) -> list[Node]:
        return [self.nodes[n] for n in sorted(repeated)]


class ForwardPass:
    """The nodes before `turn`, as blocks. With `coarse`, only the narrowest cuts are made."""

    def __init__(self, graph: Graph, cost: CostModel, turn: int, coarse: bool = False) -> None:
        self.graph, self.cost, self.memory, self.turn = graph, cost, cost.profile(graph), turn
        self.free = free_values(graph.nodes[:turn])
        self.waiting = [b for b in self.memory.buffers if b.start < turn <= b.end]
        self.born = {v: i for i, node in enumerate(graph.nodes[:turn]) for v in node.outputs}
        self.last_use = {v: i for i, node in enumerate(graph.nodes) for v in node.inputs}
        self.last_forward_use: dict[Var, int] = {}
        self.first_late_use: dict[Var, int] = {}
        for i, node in enumerate(graph.nodes):
            for v in node.inputs:
                if v in self.born and i >= turn:
                    self.first_late_use.setdefault(v, i)
                elif v in self.born and v not in self.free:
                    self.last_forward_use[v] = i
        self.blocks = self._blocks(self._cuts(coarse)) if self.waiting else []

    def _cuts(self, coarse: bool) -> list[int]:
        """Keeps halving the block that holds the most, at its narrowest, while that pays."""
        held, change = np.zeros(self.turn + 1), np.zeros(self.turn + 2)
        for buffer in self.waiting:
            held[buffer.start + 1] += buffer.size
        for v, last in self.last_forward_use.items():
            change[self.born[v] + 1] += self.cost.size(v)
            change[last + 1] -= self.cost.size(v)
        held, width = np.cumsum(held), np.cumsum(change)

        cuts = [self._start(held), self.turn]
        heap = [(-held[-1], cuts[0], self.turn)]
        widths: list[float] = []
        while heap and len(cuts) <= _MOST_BLOCKS:
            _, start, stop = heapq.heappop(heap)
            places = np.arange(start + 1, stop)
            lighter = np.minimum(held[places] - held[start], held[stop] - held[places])
            added = np.maximum(width[places] - min(width[start], width[stop]), width[places] / 2)
            worthwhile = (lighter > added) & (lighter >= _LEAST_SIDE * (held[stop] - held[start]))
            if not worthwhile.any():
                continue
            narrowest = width[places][worthwhile].min()
            if coarse and widths and narrowest > _INSIDE_A_LAYER * np.median(widths):
                continue
            is_narrowest = worthwhile & (width[places] <= _SAME_WIDTH * narrowest)
            cut = int(places[np.where(is_narrowest, lighter, -1).argmax()])
            cuts.append(cut)
            widths.append(narrowest)
            for a, b in ((start, cut), (cut, stop)):
                heapq.heappush(heap, (held[a] - held[b], a, b))
        return sorted(cuts)

    def _start(self, held: np.ndarray) -> int:
        """Where this forward pass begins: after any earlier gradient that left little waiting."""
        start, resumed = 0, 0
        for i, node in enumerate(self.graph.nodes[: self.turn]):
            if (side := phase(node)) is Phase.BACKWARD:
                resumed = i + 1
            elif side is Phase.FORWARD and 2 * held[resumed] < held[-1]:
                start = resumed
        return start

    def _blocks(self, cuts: list[int]) -> list[Block]:
        seconds, outputs = self.cost.node_seconds(self.graph), set(self.graph.outputs)
        blocks, due = [], self.turn
        for start, stop in reversed(list(itertools.pairwise(cuts))):
            nodes = self.graph.nodes[start:stop]
            made = {v for node in nodes for v in node.outputs}
            handed_on = {v for v in made if self.last_forward_use.get(v, 0) >= stop or v in outputs}
            late = [v for node in nodes for v in node.outputs if v in self.first_late_use]
            own = [v for v in late if v not in handed_on and v not in self.free]
            # What it is the last to be handed counts too: read before the rerun, the first copy would wait.
            handed = [v for node in nodes for v in node.inputs if v in self.first_late_use and v not in made]
            ending = own + [v for v in handed if start <= self.last_forward_use.get(v, -1) < stop]
            largest = max((v.bytes for v in ending), default=0)
            major = [v for v in ending if v.bytes >= _MINOR_RESIDUAL * largest]
            due = max(due, min(map(self.first_late_use.__getitem__, major), default=0))
            sizes = Counter({v: self.cost.size(v) for v in made - handed_on if v not in self.free})
            problem = pose(self.graph, slice(start, stop), seconds, own, sizes.__getitem__)
            blocks.append(Block(start, stop, due, nodes, problem))
        return blocks[::-1]

    @functools.cached_property
    def options(self) -> list[list[frozenset[int]]]:
        """For each block, ever more nodes to repeat."""

        @functools.cache
        def solved(problem: Problem) -> list[frozenset[int]]:
            cuts = (min_cut(problem, price) for price in prices(self.cost.rates.bandwidth))
            return list(dict.fromkeys([frozenset(), *cuts]))

        return [solved(block.problem) for block in self.blocks]

    def _rerun_seconds(self) -> np.ndarray:
        """The time to run each span of blocks again. What leads only to the span's result is left out.

        That result was kept. In a transformer's layer it is the last product, and with tiles the whole MLP.
        """
        count, seconds = len(self.blocks), self.cost.node_seconds(self.graph)
        earliness = [-block.due for block in self.blocks]
        # For each value, the first block whose backward pass cannot start without it.
        wanted_by = {v: bisect.bisect_left(earliness, -self.last_use[v]) for v in self.first_late_use}
        added = np.zeros((count, count + 1))
        for index, block in reversed(list(enumerate(self.blocks))):
            for node, time in reversed(list(zip(block.nodes, seconds[block.start : block.stop]))):
                first = min((wanted_by.get(v, count) for v in node.outputs), default=count)
                first = max(first, index)
                added[index, first] += time
                wanted_by.update((v, min(wanted_by.get(v, count), first)) for v in node.inputs)
        return added[::-1, :count].cumsum(axis=0)[::-1].cumsum(axis=1)

    def _owner(self, position: int) -> int:
        """The block of the node at `position`, or -1 before the first."""
        return bisect.bisect_right(self.blocks, position, key=lambda block: block.start) - 1

    def _crossing(self) -> tuple[np.ndarray, set[Var]]:
        """The chain's `crossing`, and the values that it counts."""
        count, handed_on = len(self.blocks), set()
        crossing = np.zeros((count, count + 1), np.int64)
        for v, last in self.last_forward_use.items():
            if 0 <= (first := self._owner(self.born[v])) < (end := self._owner(last)):
                crossing[: first + 1, first + 1 : end + 1] += self.cost.size(v)
                handed_on.add(v)
        return crossing, handed_on

    def _working(self) -> list[int]:
        """The peak in each block's two passes, once each block's values are taken out while they wait."""
        rest = self.memory.live.copy()
        for buffer in self.waiting:
            if 0 <= (index := self._owner(buffer.start)) < len(self.blocks) - 1:
                block = self.blocks[index]
                rest[block.stop : min(block.due, buffer.end + 1)] -= buffer.size
        ends = [max(b.end for b in self.waiting) + 1, *(block.due for block in self.blocks)]
        return [
            int(max(rest[block.start : block.stop].max(), rest[block.due : end].max(initial=0)))
            for block, end in zip(self.blocks, ends)
        ]

    @functools.cached_property
    def chain(self) -> Chain:
        crossing, handed_on = self._crossing()
        held: Counter[int] = Counter()
        for buffer in self.waiting:
            if buffer.value not in handed_on:
                held[self._owner(buffer.start)] += buffer.size
        options = []
        for index, block in enumerate(self.blocks):
            problem, passed = block.problem, int(crossing[index, index + 1])
            options.append([Option(passed + held[index], 0.0)])
            for repeated in self.options[index][1:]:
                size = passed + sum(problem.size[v] for v in problem.kept(repeated))
                options[-1].append(Option(size, sum(problem.seconds[n] for n in repeated)))
        return Chain(options, self._rerun_seconds(), self._working(), crossing)
