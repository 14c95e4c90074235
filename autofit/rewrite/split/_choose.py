"""Picking the axis to split, or saying why there is none."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Mapping, Sequence

from autofit._base.errors import CannotSplitError
from autofit.cost import node_flops
from autofit.graph import Graph, Node, Var, source_line
from autofit.graph.axes import Axis
from autofit.graph.batch import Follower, Labels, Seed, is_transparent, likely_batches
from autofit.rewrite.split._blame import held_bytes, held_whole, named, why_unknown
from autofit.rewrite.split._extremes import with_slice_extremes
from autofit.rewrite.split._opaque import VOUCHED
from autofit.rewrite.split._passes import Pass, PassPlanner, is_heavy
from autofit.rewrite.split._sliceable import SlicedGraph, slice_graph

# An operation may run in this many passes. One BatchNorm takes three, and each further one two more.
_MOST_RUNS = 4
# Each axis tried means slicing the whole step. Twice as many are looked at as a second tower's.
_AXES_TRIED = 4
# An axis is tried if it covers no less than the best one, less this share.
_CLOSE_SHARE = 1 / 4
# Another axis joins the batch if this share of its bytes is new. Less means that the two clash.
_JOINED_SHARE = 0.8
# Splits within these ratios of the best count as equal in what they save and in the work they do.
_FAIR_SAVING = 0.9
_FAIR_WORK = 1.02
# A split is not worth making unless it slices more than this, for each byte that its blockers make.
_LEAST_SLICED_SHARE = 1 / 4
# A loop that runs whole keeps its residuals for every step, however finely its backward pass is sliced.
_WHOLE_LOOP_WEIGHT = 8
# What runs whole is worth naming from this share of the largest value that is sliced.
_NAMED_SHARE = 1 / 16
_ADVICE = "Use remat instead: leave `microbatches` at 1, or let fit_memory choose the plan."


@dataclasses.dataclass
class Split:
    """One way to split a graph: what runs on slices, and in which passes."""

    sliced: SlicedGraph
    passes: list[Pass]

    @functools.cached_property
    def runs(self) -> Counter[Node]:
        return Counter(node for this in self.passes if this.in_slices for node in this.nodes)

    def sliced_bytes(self) -> int:
        """The size of the values that never exist in full, less that of those that pair rows up."""
        labels = self.sliced.labels
        made = {v for node in self.runs for v in node.outputs if labels.of(v)}
        made.difference_update(v for this in self.passes for v in this.results)
        inside = sum(
            v.bytes for body in self.sliced.bodies.values() for n in body.slicings for v in n.outputs
        )
        return inside + sum(v.bytes for v in made)

    def work(self) -> float:
        whole = (node for this in self.passes for node in this.before)
        return sum(map(node_flops, whole)) + sum(node_flops(n) for this in self.passes for n in this.nodes)

    def obstacle(self) -> str:
        """The largest operation that still runs whole, in words, unless it is too small to matter."""
        blockers = self.sliced.blockers
        largest = max((v.bytes for node in self.runs for v in node.outputs), default=0)
        worst = max(blockers, key=held_bytes, default=None)
        if worst is None or held_bytes(worst) < _NAMED_SHARE * largest:
            return ""
        return held_whole(blockers[worst], worst)

    def objection(self) -> str | None:
        """Why this split is not worth making, if it is not."""
        runs, sliced = self.runs, self.sliced
        costly = [node for node in runs if is_heavy(node)] or list(runs)
        if (most := max((runs[node] for node in costly), default=0)) > _MOST_RUNS:
            return _repeats(sliced, [this.results for this in self.passes], most)
        whole = sum(
            _weight(node) * (_WHOLE_LOOP_WEIGHT if node.op in ("scan", "shard_map") else 1)
            for node in sliced.blockers
        )
        if sliced.blockers and sum(map(_weight, runs)) <= _LEAST_SLICED_SHARE * whole:
            worst = max(sliced.blockers, key=_weight)
            return f"{held_whole(sliced.blockers[worst], worst)}. Little of the step lies outside it"
        return None if runs else "no operation works on the rows of its inputs one by one"


def _repeats(sliced: SlicedGraph, results: Sequence[Sequence[Var]], runs: int) -> str:
    """Blames the line that most often ends a pass. `results` are those of each pass."""
    makers = {v: node for node in sliced.nodes for v in node.outputs}
    blocked = {makers.get(v): node for node in reversed(sliced.blockers) for v in node.inputs}
    middle = [values for values in results if values][1:-1]
    links = [blocked.get(makers[v], makers[v]) for values in middle for v in values]
    links = [sliced.blockers.get(node, node) for node in links]
    lines = list(map(source_line, links))
    line, _ = Counter(lines).most_common(1)[0]
    culprit, cost = links[lines.index(line)], f"an exact split would run parts of the step {runs} times"
    if why_unknown(culprit):
        return f"{held_whole(culprit)}. Each such operation ends a pass over the slices, so {cost}"
    return f"{named(culprit)} links the examples, as BatchNorm does, and does so again and again: {cost}"


def _weight(node: Node) -> int:
    inner = sum(_weight(n) for body in node.bodies for n in body.nodes) if is_transparent(node) else 0
    return inner + sum(v.bytes for v in node.outputs) or sum(v.bytes for v in node.inputs)


class Chooser:
    """The axes of one graph. `seeds` are the user's choice of them, if any."""

    def __init__(self, graph: Graph, seeds: Sequence[Seed] = ()) -> None:
        self.graph, self.follower = graph, Follower(graph)
        if seeds:
            self.candidates = [(list(seeds), self.follower.labels(seeds))]
        else:
            self.candidates = [([seed], labels) for seed, labels in likely_batches(graph, self.follower)]
        self._sliced: dict[int, SlicedGraph] = {}
        self._splits: dict[tuple[int, int], Split | str] = {}

    def _split(self, candidate: int, slices: int) -> Split | str:
        """The split along one of the candidates, or the objection to it."""
        if candidate not in self._sliced:
            self._sliced[candidate] = slice_graph(self.graph, self._joined(*self.candidates[candidate]))
        if (candidate, slices) not in self._splits:
            self._splits[candidate, slices] = _plan(self.graph, self._sliced[candidate], slices)
        return self._splits[candidate, slices]

    def _joined(self, seeds: list[Seed], labels: Labels) -> Labels:
        """Adds other axes of the same length, such as a second tower's, which no operation ties to it."""
        for others, found in self.candidates[: 2 * _AXES_TRIED]:
            if found is not labels and found.rows == labels.rows and others[0] not in seeds:
                both = self.follower.labels([*seeds, *others])
                gain = both.covered_bytes() - labels.covered_bytes()
                if gain >= _JOINED_SHARE * found.covered_bytes() > 0:
                    seeds, labels = [*seeds, *others], both
        return labels

    def _close(self) -> list[int]:
        """The candidates that cover about the most bytes."""
        sizes = [labels.covered_bytes() for _, labels in self.candidates[:_AXES_TRIED]]
        return [i for i, size in enumerate(sizes) if size >= sizes[0] - _CLOSE_SHARE * abs(sizes[0])]

    def best(self) -> list[Labels]:
        """The axes that cover about the most bytes, each with those that join it."""
        return [self._joined(*self.candidates[i]) for i in self._close()]

    def choose(self, slices: int) -> Split:
        if not self.candidates:
            raise CannotSplitError(
                f"The step cannot be split: it has no batch axis of two rows or more. {_ADVICE}"
            )
        rows = [labels.rows for _, labels in self.candidates]
        long_enough = [i for i in self._close() if rows[i] >= slices]
        if not long_enough:
            raise CannotSplitError(
                f"The step cannot be split into {slices} microbatches: its batch has only "
                f"{rows[0]} row{'' if rows[0] == 1 else 's'}. Ask for fewer."
            )
        splits = [self._split(candidate, slices) for candidate in long_enough]
        useful = [split for split in splits if isinstance(split, Split)]
        if not useful:
            raise CannotSplitError(f"The step has no useful exact split: {splits[0]}. {_ADVICE}")
        if len(useful) == 1:
            return useful[0]
        most, least = max(s.sliced_bytes() for s in useful), min(s.work() for s in useful)
        fair = [s for s in useful if s.sliced_bytes() >= _FAIR_SAVING * most]
        return min(fair, key=lambda s: (s.work() > _FAIR_WORK * least, _leading_dim(s, self.graph.inputs)))


def batch_labels(graph: Graph, seeds: Mapping[Var, int]) -> list[Labels]:
    """Where the batch may lie, the likeliest first. `seeds` are the dimensions that the user named."""
    return Chooser(graph, [(v, Axis(dim)) for v, dim in seeds.items()]).best()


def _plan(graph: Graph, sliced: SlicedGraph, slices: int) -> Split | str:
    sliced = with_slice_extremes(graph, sliced, slices)
    # An opaque call that gives integers may have made a choice, which a second copy could make otherwise.
    calls = (node for node in sliced.slicings if node.op == VOUCHED)
    sliced.once.update(v for n in calls if not all(u.is_float for u in n.outputs) for v in n.outputs)
    planner = PassPlanner(graph, sliced, slices)
    if planner.count > _MOST_RUNS and (runs := planner.fewest_runs()) > _MOST_RUNS:
        return _repeats(sliced, planner.forced(), runs)
    split = Split(sliced, planner.passes())
    return split.objection() or split


def _leading_dim(split: Split, inputs: Sequence[Var]) -> int:
    return min((axis.dim for v in inputs if (axis := split.sliced.labels.of(v))), default=0)
