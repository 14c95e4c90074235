"""Splitting a whole step: which graph holds the batch, how it lies over devices, and the new graph."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax

from autofit import _compat as compat
from autofit._base.errors import CannotSplitError
from autofit.cost import flops, node_flops
from autofit.graph import (
    Evaluator,
    Graph,
    Node,
    Phase,
    Var,
    from_jaxpr,
    holds_gradient,
    phase,
    place,
    read,
    regions,
    source_line,
    tied_values,
)
from autofit.graph.axes import Axis
from autofit.graph.batch import Follower, is_transparent
from autofit.rewrite.split._choose import Chooser, Split
from autofit.rewrite.split._masked_loops import mark_masked_loops
from autofit.rewrite.split._prepare import prepared
from autofit.rewrite.split._sliceable import slice_graph
from autofit.rewrite.split._slices import PassRunner
from autofit.rewrite.split._spread import Spread
from autofit.rewrite.split._typed import has_reduced_type

# The batch is looked for inside the calls that hold a gradient if they do more than this share of the
# step's FLOPs, or inside a `shard_map` with no gradient if it does nearly all of them.
_GRADIENT_SHARE = 0.5
_SHARD_MAP_SHARE = 0.9
# Each axis that may count independent runs means slicing the whole step.
_RUN_AXES_TRIED = 3


class Splitter:
    """Splits one graph into any number of slices. `batch_axes` maps input positions to dimensions.

    `meshes` are the meshes of real devices that the step mentions. With `along`, the graph itself is split
    along those axes of its inputs, whichever of its loops holds a gradient.
    """

    def __init__(
        self,
        graph: Graph,
        meshes: Sequence[Any] = (),
        batch_axes: dict[int, int] | None = None,
        along: dict[int, Axis] | None = None,
    ) -> None:
        self.graph, self.meshes = mark_masked_loops(prepared(graph)), meshes
        seeds = {graph.inputs[i]: dim for i, dim in (batch_axes or {}).items()}
        axes = [(graph.inputs[i], axis) for i, axis in (along or {}).items()]
        self.choosers = [Chooser(self.graph, axes)] if axes else _choosers(self.graph, seeds)
        self.by_run = None if axes else _by_run(self.graph, seeds)

    def _splits(self, slices: int) -> dict[Graph, tuple[Split, Spread]]:
        if self.by_run:
            with contextlib.suppress(CannotSplitError):
                split = self.by_run.choose(slices)
                spread = Spread(self.graph, split, self.meshes)
                if split.sliced.labels.rows // spread.groups >= slices:
                    return {self.graph: (split, spread)}
        return self._splits_of_the_batch(slices)

    def _splits_of_the_batch(self, slices: int) -> dict[Graph, tuple[Split, Spread]]:
        splits, refusals = {}, []
        for chooser in self.choosers:
            try:
                split = chooser.choose(slices)
            except CannotSplitError as error:
                refusals.append(error)
            else:
                splits[chooser.graph] = split, Spread(self.graph, split, self.meshes)
        if not splits:
            raise refusals[0]
        return splits

    def rows(self) -> int:
        """The most slices there can be: the rows on each device."""
        most = _fewest_rows(self._splits(2))
        with contextlib.suppress(CannotSplitError):
            return max(most, _fewest_rows(self._splits_of_the_batch(2)))
        return most

    def split(self, slices: int) -> Graph:
        splits = self._splits(slices)
        for split, spread in splits.values():
            if (rows := split.sliced.labels.rows // spread.groups) < slices:
                raise CannotSplitError(
                    f"The step cannot be split into {slices} microbatches: each device holds only {rows} "
                    "of the batch's rows. Ask for fewer."
                )
        runner = _Runner(splits, slices)
        avals = [v.aval for v in self.graph.inputs]
        try:
            jaxpr = jax.make_jaxpr(lambda *args: runner.graph(self.graph, args))(*avals)
        except Exception as error:
            # Few primitives have a rule for such types, and the rest raise errors of several classes.
            if (node := next(filter(has_reduced_type, self.graph.walk()), None)) is None:
                raise
            raise CannotSplitError(
                f"The step cannot be split: `{node.op}` at {source_line(node)} has a reduced or unreduced "
                "sharding, which JAX cannot keep through these slices. Use remat instead, or take that "
                "sharding off."
            ) from error
        return place(from_jaxpr(jaxpr), [v.sharding for v in self.graph.inputs])


def _fewest_rows(splits: dict[Graph, tuple[Split, Spread]]) -> int:
    return min(split.sliced.labels.rows // spread.groups for split, spread in splits.values())


def _holders(graph: Graph) -> list[Node]:
    """The calls inside which the step's work is done, if there are such."""
    # A call that is itself differentiated holds only one side of the gradient, whatever it recomputes.
    calls = [node for node in graph.nodes if is_transparent(node) and phase(node) is Phase.OUTSIDE]
    holders = [node for node in calls if any(map(holds_gradient, node.bodies))]
    holders = holders or [
        n for n in calls if n.op == "shard_map" and node_flops(n) > _SHARD_MAP_SHARE * flops(graph)
    ]
    return holders if sum(map(node_flops, holders)) > _GRADIENT_SHARE * flops(graph) else []


def _by_run(graph: Graph, seeds: dict[Var, int]) -> Chooser | None:
    """The axis of whole training runs under `vmap`, one for each seed, say.

    Slicing that shrinks all that a run holds, its weights and optimizer too, and not only its batch.
    """
    loops = [node for node in _holders(graph) if regions.rule(node).is_loop]
    if not any("vmap" in compat.transforms(node.source) for node in loops):
        return None
    follower, results = Follower(graph), {v for node in loops for v in node.outputs}
    given = [(v, Axis(dim)) for v, dim in seeds.items()]
    axes = (
        [(given, follower.labels(given))]
        if given
        else [([s], found) for s, found in follower.candidates(graph)]
    )
    axes = [(axis, labels) for axis, labels in axes if any(map(labels.of, results))]
    for axis, labels in sorted(axes, key=lambda found: -found[1].covered_bytes())[:_RUN_AXES_TRIED]:
        sliced = slice_graph(graph, labels)
        if sliced.blockers.keys().isdisjoint(loops) and results.isdisjoint(sliced.partial):
            return Chooser(graph, axis)
    return None


def _choosers(graph: Graph, seeds: dict[Var, int]) -> list[Chooser]:
    """The batch is split where the gradient is taken: inside `pmap`, say, or a loop of several updates."""
    if not (holders := _holders(graph)):
        return [Chooser(graph, [(v, Axis(dim)) for v, dim in seeds.items()])]
    choosers = []
    for node in holders:
        for body, positions in zip(node.bodies, regions.rule(node).operands(node)):
            if len(node.bodies) == 1 or holds_gradient(body):
                pairs = zip((node.inputs[i] for i in positions), body.inputs)
                inner = {b: seeds[a] + len(b.shape) - len(a.shape) for a, b in pairs if a in seeds}
                choosers += _choosers(body, {v: dim for v, dim in inner.items() if dim >= 0})
    return choosers


class _Runner(Evaluator):
    def __init__(self, splits: dict[Graph, tuple[Split, Spread]], slices: int) -> None:
        super().__init__()
        self.splits, self.slices = splits, slices

    def graph(self, graph: Graph, args: Sequence[Any]) -> list[Any]:
        if graph not in self.splits:
            return super().graph(graph, args)
        split, spread = self.splits[graph]
        env = dict(zip(graph.inputs, args))
        for this in split.passes:
            for node in this.before if this.in_slices else (*this.before, *this.nodes):
                self.step(node, env)
            if this.in_slices and this.results:
                with this.nodes[0].context.manager:
                    runner = PassRunner(split.sliced, this, self.slices, spread, tied_values(graph))
                    env.update(zip(this.results, runner.run(env)))
        return [read(env, v) for v in graph.outputs]
