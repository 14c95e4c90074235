"""Grouping a sliced graph into passes over the slices.

A sum that feeds work on rows, such as a token count, must be finished before that work starts, so the
work goes in a later pass. A pass makes again whatever rows it needs from earlier ones, unless they are
small enough to have been stacked. A result that could come from several passes goes where it adds the
least work, so that the loss costs no forward pass of its own.

For example, the gradient of the root mean square of `h = tanh(x @ w)` has two sums over rows, and the
second needs the first finished:

    pass 0   each slice:  h = tanh(x @ w);  total += sum(h * h)
    pass 1   before:      scale = 1 / (n * sqrt(total / n))
             each slice:  h = tanh(x @ w);  dw += x.T @ (scale * h * (1 - h * h))
    pass 2   before:      w - rate * dw

`total` can only come from pass 0 and `dw` from pass 1. A metric `max(h)` could come from either, and
joins one that makes `h` anyway. `h` is made twice, as stacking it would undo the saving.

Some values must not be made twice (see `graph/_ties.py`): a choice such as `top_k`, and the source of a tie
whose two sides fall in different passes. The first pass that makes one stacks it, whatever its size.
"""

import dataclasses
import heapq
from collections.abc import Callable, Collection, Iterable, Iterator

from autofit.cost import node_flops
from autofit.graph import BARRIER, Graph, Node, Tie, Var, choices, kinds, ragged, ties
from autofit.graph.batch import is_transparent
from autofit.rewrite.split._extremes import EXTREME_OPS
from autofit.rewrite.split._sliceable import SlicedGraph

# These two are shares of one slice of the largest value, which is the least that a split must hold.
# A value this small in full may be stacked for a later pass, rather than made again.
_SMALL_SHARE = 1 / 16
# What one pass may stack in all, and the largest value that a pass may make without being sliced.
_WHOLE_SHARE = 1 / 4


@dataclasses.dataclass
class Pass:
    """`before` runs whole, once. Then `nodes` run on each slice, and give `results` in full.

    A pass that is not `in_slices` does so little, such as counting tokens, that it runs on all rows at once.
    """

    before: list[Node] = dataclasses.field(default_factory=list)
    nodes: list[Node] = dataclasses.field(default_factory=list)
    results: list[Var] = dataclasses.field(default_factory=list)
    finished: set[Var] = dataclasses.field(default_factory=set)  # Read as earlier passes gave them.
    in_slices: bool = True


def is_heavy(node: Node) -> bool:
    return node.op in kinds.PRODUCTS or node.op in ragged.PRODUCTS or is_transparent(node)


class PassPlanner:
    """Plans the passes of one sliced graph, for one number of slices."""

    def __init__(self, graph: Graph, sliced: SlicedGraph, slices: int) -> None:
        self.sliced, self.slicings, self.slices = sliced, sliced.slicings, slices
        self.maker = {v: node for node in sliced.nodes if node in self.slicings for v in node.outputs}
        self.order = {node: i for i, node in enumerate(sliced.nodes)}
        self.largest = max((v.bytes for v in self.maker if v not in sliced.partial), default=0)
        self.on_rows = {node for node, at in self.slicings.items() if any((*at.inputs, *at.outputs))}
        left_whole = self.small_tails()
        self.slicings = {node: slicing for node, slicing in self.slicings.items() if node not in left_whole}
        self.maker = {v: node for v, node in self.maker.items() if node not in left_whole}
        self.once = set(sliced.once)
        self.inside_ties: set[Var] = set()  # Made along with their decision, and never stacked apart.
        needed = [v for node in sliced.nodes for v in node.inputs if self.needs_finished(node, v)]
        self.results = dict.fromkeys(v for v in (*needed, *graph.outputs) if v in self.maker)
        self.find_single_copies(graph)
        # The first and last pass that may give each result, with as few passes as there can be.
        self.first: dict[Var, int] = {}
        self.earliest(self.first.setdefault)
        self.count = max(self.first.values(), default=-1) + 1
        self.last = self.latest(self.count)

    def needs_finished(self, node: Node, v: Var) -> bool:
        """Whether `node` reads `v` in full, and not as made in the same slice."""
        if node not in self.slicings or v not in self.maker:
            return True
        return v in self.sliced.partial and node in self.on_rows

    def find_single_copies(self, graph: Graph) -> None:
        # A whole loop is run again with its choices, and its residuals are all of the second copy.
        self.once.update(v for node in choices(graph) if not node.bodies for v in node.outputs)
        spanning = []
        for tie in ties(graph).values():
            if self.is_within_a_slice(tie):
                self.inside_ties.update(tie.values - self.sources(tie))
            elif tie.between is None:
                spanning.append(tie)
            elif tie.decision in self.order:
                self.keep_sources(tie)
        # A tie across a call is made afresh by any pass that needs it, unless part of it is stacked.
        given = self.results.keys() | self.sliced.partial.keys()
        while held := [t for t in spanning if any(v in given or v in self.once for v in t.values)]:
            for tie in held:
                self.keep_sources(tie)
                spanning.remove(tie)
        self.inside_ties.update(*(tie.values for tie in spanning))
        self.once = (self.once - self.inside_ties - self.sliced.local.keys()) & self.maker.keys()

    def sources(self, tie: Tie) -> set[Var]:
        """A source inside a loop shows here as the loop's results."""
        return {v for v in tie.values if v in self.maker and tie.values.isdisjoint(self.maker[v].inputs)}

    def keep_sources(self, tie: Tie) -> None:
        sources = self.sources(tie)
        self.once.update(sources, *(self.maker[v].outputs for v in sources if not self.maker[v].bodies))

    def is_within_a_slice(self, tie: Tie) -> bool:
        if tie.between is None or not all(node in self.slicings for node in (*tie.between, tie.decision)):
            return False
        return tie.values.isdisjoint(self.sliced.partial)

    def small_tails(self) -> set[Node]:
        """Small work on rows that waits for a sum and ends there, such as the variance of the losses.

        Run whole, it needs a few values stacked. Run on slices, it would need a pass.
        """
        small: set[Node] = set()
        feeds_more: set[Var] = set()
        for node in filter(self.slicings.__contains__, reversed(self.sliced.nodes)):
            rows = filter(self.sliced.labels.of, (*node.inputs, *node.outputs))
            is_light = not is_heavy(node) and node.op not in EXTREME_OPS
            is_light &= not self.sliced.origins((*node.inputs, *node.outputs))
            if is_light and feeds_more.isdisjoint(node.outputs) and all(map(self.is_small, rows)):
                small.add(node)
            else:
                feeds_more.update(v for v in node.inputs if not self.needs_finished(node, v))
        tails, waiting = set(), set[Var]()
        for node in self.sliced.nodes:
            if any(v in waiting or (v in self.maker and self.needs_finished(node, v)) for v in node.inputs):
                if node in small:
                    tails.add(node)
                if node in small or node not in self.slicings:
                    waiting.update(node.outputs)
        return tails

    def earliest(self, choose: Callable[[Var, int], int]) -> dict[Node, int]:
        """The first pass of each node. `choose` gives each result its pass, from the first possible."""
        level: dict[Node, int] = {}
        full: dict[Var, int] = {}
        last_effect = 0
        for node in self.sliced.nodes:
            waits = (
                full.get(v, 0) if self.needs_finished(node, v) else level[self.maker[v]] for v in node.inputs
            )
            level[node] = max(waits, default=0)
            if node.effectful:
                level[node] = last_effect = max(level[node], last_effect)
            for v in node.outputs:
                full[v] = choose(v, level[node]) + 1 if v in self.results else level[node]
        return level

    def latest(self, count: int) -> dict[Var, int]:
        """The last of `count` passes that may give each result."""
        full_by: dict[Var, int] = {}
        rows_by: dict[Var, int] = {}
        next_effect = count
        for node in reversed(self.sliced.nodes):
            is_sliced = node in self.slicings
            bounds = [min(full_by.get(v, count) - is_sliced, rows_by.get(v, count)) for v in node.outputs]
            level = min(bounds, default=count)
            if node.effectful:
                level = next_effect = min(level, next_effect)
            for v in node.inputs:
                deadlines = full_by if self.needs_finished(node, v) else rows_by
                deadlines[v] = min(deadlines.get(v, count), level)
        return {v: full_by.get(v, count) - 1 for v in self.results}

    def behind(
        self, values: Iterable[Var], have: Collection[Node], stop: Collection[Var] = ()
    ) -> Iterator[Node]:
        """The sliced nodes that `values` need, other than those in `have` and behind `stop`."""
        found: set[Node] = set()
        stack = [self.maker[v] for v in values]
        while stack:
            node = stack.pop()
            if node not in found and node not in have:
                found.add(node)
                yield node
                stack += [
                    self.maker[v] for v in node.inputs if not (self.needs_finished(node, v) or v in stop)
                ]

    def forced(self) -> list[list[Var]]:
        """For each pass, the results that no other could give."""
        results: list[list[Var]] = [[] for _ in range(self.count)]
        for v in self.results:
            if self.first[v] == self.last[v]:
                results[self.first[v]].append(v)
        return results

    def fewest_runs(self) -> int:
        """How often the most repeated costly node must run, however the passes are filled.

        Listing the nodes of every pass takes passes times nodes, and each BatchNorm adds two passes. This
        is one sweep, in which a set of passes is the bits of an integer.
        """
        needed_in = {v: 1 << p for p, results in enumerate(self.forced()) for v in results}
        has_heavy = any(map(is_heavy, self.slicings))
        most = 0
        for node in filter(self.slicings.__contains__, reversed(self.sliced.nodes)):
            passes = 0
            for v in node.outputs:
                passes |= needed_in.pop(v, 0)
            if is_heavy(node) if has_heavy else self.needs_slicing(node):
                most = max(most, passes.bit_count())
            for v in node.inputs:
                may_be_stacked = v in self.results or v in self.once or self.is_small(v)
                if not (self.needs_finished(node, v) or may_be_stacked):
                    needed_in[v] = needed_in.get(v, 0) | passes
        return most

    def least_added(self, v: Var, options: range, work: list[set[Node]]) -> tuple[int, list[Node]]:
        """The pass to which making `v` adds the fewest FLOPs, the last of equals, and the nodes it adds.

        The cheapest search so far is always the one to go on, so a costly option is never walked in full.
        """
        searches = {p: self.behind([v], work[p], self.sliced.once) for p in options}
        added: dict[int, list[Node]] = {p: [] for p in options}
        queue = sorted((0.0, -p) for p in options)
        while True:
            cost, p = queue[0][0], -queue[0][1]
            node = next(searches[p], None)
            if node is None:
                return p, added[p]
            added[p].append(node)
            heapq.heapreplace(queue, (cost + node_flops(node), -p))

    def passes(self) -> list[Pass]:
        """The last pass has only nodes that run whole."""
        first, last, count = self.first, self.last, self.count
        passes = [Pass() for _ in range(count + 1)]
        work: list[set[Node]] = [set() for _ in range(count)]

        def cheapest(v: Var, soonest: int) -> int:
            options = range(last[v], soonest - 1, -1)
            best = next((p for p in options if self.maker[v] in work[p]), None)
            if best is None:
                best, added = self.least_added(v, options, work)
                work[best].update(added)
            return best

        # The results with the least choice go first, so that the others can join them.
        for v in sorted(self.results, key=lambda v: (first[v] != last[v], last[v])):
            cheapest(v, first[v])

        def choose(v: Var, soonest: int) -> int:
            best = cheapest(v, soonest)
            passes[best].results.append(v)
            return best

        for node, level in self.earliest(choose).items():
            if node not in self.slicings:
                passes[level].before.append(node)
        self.fill_all(passes[:count])
        return passes

    def fill_all(self, passes: list[Pass]) -> None:
        """Finds each pass's nodes from its results, and adds the results that later passes read."""
        stacked: set[Var] = set()
        small: dict[Var, Pass] = {}
        for this in passes:
            this.results = [v for v in this.results if v not in stacked]
            self.fill(this, stacked, small)
            made = [v for node in this.nodes for v in node.outputs]
            if this is not passes[-1]:
                given = stacked.union(this.results)
                this.results += [v for v in made if v in self.once and v not in given]
            stacked.update(this.results)
            for v in made:
                if this.in_slices and self.is_small(v) and v not in self.inside_ties:
                    small.setdefault(v, this)

    def is_small(self, v: Var) -> bool:
        labels = self.sliced.labels
        cheap = v.bytes * self.slices <= _SMALL_SHARE * self.largest or v.elements == labels.rows
        return cheap and labels.of(v) is not None

    def needs_slicing(self, node: Node) -> bool:
        size = max((v.bytes for v in node.outputs), default=0)
        is_large = node.op != BARRIER and size * self.slices > _WHOLE_SHARE * self.largest
        return is_large or is_heavy(node) or node.op in EXTREME_OPS

    def fill(self, this: Pass, stacked: set[Var], small: dict[Var, Pass]) -> None:
        """Finds the nodes of `this`, given what earlier passes have `stacked` or could stack."""
        this.finished = {v for v in stacked if v in self.sliced.partial or v in self.once}
        nodes = set(self.behind(this.results, (), stacked | small.keys()))
        edge = [v for node in sorted(nodes, key=self.order.__getitem__) for v in node.inputs if v in small]
        room = _WHOLE_SHARE * self.largest / self.slices
        for v in reversed(dict.fromkeys(edge)):
            if v in stacked or self.maker[v] in nodes:
                continue
            fits = v.bytes <= room or v.elements == self.sliced.labels.rows
            if fits and any(map(is_heavy, self.behind([v], nodes, stacked))):
                room -= v.bytes
                small[v].results.append(v)
                stacked.add(v)
            else:
                nodes |= set(self.behind([v], nodes, stacked))
        this.nodes = sorted(nodes, key=self.order.__getitem__)
        this.in_slices = any(map(self.needs_slicing, nodes))
