"""Tiles, as a technique."""

from collections.abc import Iterator, Mapping
from typing import Any

from autofit import targets
from autofit.graph import Program
from autofit.rewrite._plan import Plan, without
from autofit.rewrite._technique import TECHNIQUES, Estimator, Series, Stage, Technique, register
from autofit.rewrite.tiles import (
    ATTENTION,
    HIDDEN,
    OTHER,
    PER_EXAMPLE,
    Sizes,
    rooms_for_counts,
    tiled,
    wide_values,
    with_sums_in_turn,
)

# Skipping is given up only for this many of the smallest sizes, where the copies that bands hold can tell.
_UNSKIPPED = 3
# XLA copies the edges of a loop around convolutions into its own layout, which no estimate sees. That undoes
# the saving unless the tiled value is this many times larger than they are.
_WIDER_IN_CONVOLUTIONS = 6
_WORDS = {OTHER: "other large arrays"}


@register
class Tiles(Technique):
    """With `tiles=None`, a share of memory given to `remat` tiles what it must. With `()`, nothing does."""

    name = "tiles"
    stage = Stage.TILES
    settings = ("tiles", "skip_masked")
    idle = "No value of such a kind is wide, or none can be cut: see 'Tiles' in docs/exactness.md"

    def apply(self, program: Program, plan: Plan) -> Program:
        sizes = Sizes.of_counts(wide_values(program.graph), plan.tiles, plan.skip_masked)
        graph = tiled(program.graph, sizes)
        is_tight = graph is not program.graph and HIDDEN in dict(plan.tiles)
        return program.with_graph(with_sums_in_turn(graph) if is_tight else graph)

    def describe(self, plan: Plan) -> str:
        first, *others = (f"{_WORDS.get(kind, kind)} in {count}" for kind, count in plan.tiles)
        return ", ".join([f"{first} tiles", *others]) + ("" if plan.skip_masked else ", masked ones included")

    def options(self, plan: Plan, estimator: Estimator) -> Iterator[Series]:
        """Ever smaller tiles of every kind, or of all but the hidden layers, which cost most to repeat."""
        graph = estimator.program(without(plan, (t for t in TECHNIQUES if t.stage >= self.stage))).graph
        found = [
            w for w in wide_values(graph) if not w.convolves or w.width >= _WIDER_IN_CONVOLUTIONS * w.edge
        ]
        # Per-example gradients may also pass for another kind, under which less of them is tiled.
        theirs = {v for wide in found if wide.kind == PER_EXAMPLE for v in wide.values}
        found = [wide for wide in found if wide.kind == PER_EXAMPLE or theirs.isdisjoint(wide.values)]
        rooms = rooms_for_counts(found)
        cuts, aims = [{"tiles": counts} for counts in rooms], list(rooms.values())
        yield Series(cuts, aims)
        kinds = {wide.kind for wide in found}
        if kinds > {HIDDEN}:
            yield Series([{"tiles": dict(counts) | {HIDDEN: 1}} for counts in rooms], aims)
        if ATTENTION in kinds:
            yield Series([cut | {"skip_masked": False} for cut in cuts[-_UNSKIPPED:]], aims[-_UNSKIPPED:])

    def compiler_options(self, plan: Plan, backend: targets.Backend, program: Program) -> Mapping[str, Any]:
        return targets.unless_flagged(backend.fill_late) if plan.tiles else {}
