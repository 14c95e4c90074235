"""Exact gradient accumulation, as a technique."""

import contextlib
import math
from collections.abc import Iterable
from typing import Any

from autofit._base.errors import CannotSplitError
from autofit.graph import Graph, Program, meshes, remembered
from autofit.rewrite._broadcasts import sink_broadcasts
from autofit.rewrite._plan import Plan, without
from autofit.rewrite._technique import TECHNIQUES, Estimator, Series, Stage, Technique, register
from autofit.rewrite.layerwise import accumulated_in_place
from autofit.rewrite.remat import dequantized_late
from autofit.rewrite.split import Splitter, with_independent_rows

# Where the batch's divisors lie more than twice apart, counts this far apart fill the gap.
_FILLING_STRIDE = 1.5


@register
class Microbatch(Technique):
    name = "microbatches"
    stage = Stage.MICROBATCHES
    settings = ("microbatches", "batch_axes", "independent_rows")

    def apply(self, program: Program, plan: Plan) -> Program:
        return program.with_graph(accumulated_in_place(_splitter(program, plan).split(plan.microbatches)))

    def describe(self, plan: Plan) -> str:
        return f"{plan.microbatches} microbatches" + (" of independent rows" if plan.independent_rows else "")

    def options(self, plan: Plan, estimator: Estimator) -> Iterable[Series]:
        counts, working = _slice_counts(_most_slices(plan, estimator)[0]), estimator.estimate(plan).working
        settings = [{"microbatches": count, **estimator.given} for count in counts]
        return [Series(settings, [working / count for count in counts])]

    def obstacle(self, estimator: Estimator) -> str:
        if refusal := _most_slices(Plan(), estimator)[1]:
            return refusal.split(". Use remat")[0]
        for chooser in _splitter(estimator.program(Plan()), Plan(**estimator.given)).choosers:
            with contextlib.suppress(CannotSplitError):
                if held := chooser.choose(2).obstacle():
                    return f"In a split, {held}"
        return ""


def _splitter(program: Program, plan: Plan) -> Splitter:
    found = meshes(program.graph, [argument.sharding for argument in program.arguments])
    axes = tuple(program.find_axes(plan.batch_axes).items())
    return _shared_splitter(program.graph, tuple(found), axes, plan.independent_rows)


@remembered
def _shared_splitter(
    graph: Graph, meshes: tuple[Any, ...], axes: tuple[tuple[int, int], ...], independent_rows: bool
) -> Splitter:
    graph, batch_axes = sink_broadcasts(dequantized_late(graph)), dict(axes)
    if independent_rows:
        graph, batch_axes = with_independent_rows(graph, batch_axes)
    return Splitter(graph, meshes, batch_axes)


def _most_slices(plan: Plan, estimator: Estimator) -> tuple[int, str]:
    """How finely the batch can be split, and why not, if it cannot be."""
    earlier = without(plan, (t for t in TECHNIQUES if t.stage >= Stage.MICROBATCHES))
    try:
        return _splitter(estimator.program(earlier), Plan(**estimator.given)).rows(), ""
    except CannotSplitError as error:
        return 1, str(error)


def _slice_counts(rows: int) -> list[int]:
    """The divisors of `rows`, and other counts where those lie far apart. A remainder compiles slowly."""
    small = [n for n in range(1, math.isqrt(rows) + 1) if rows % n == 0]
    counts = [1]
    for divisor in sorted({*small, *(rows // n for n in small)})[1:]:
        while divisor > 2 * counts[-1]:
            counts.append(math.ceil(_FILLING_STRIDE * counts[-1]))
        counts.append(divisor)
    return counts[1:]
