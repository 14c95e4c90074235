"""Exact gradient accumulation, as a technique."""

import contextlib
import math
from collections.abc import Iterable
from typing import Any

from autofit._base.checks import is_integer
from autofit._base.errors import CannotSplitError, InputError
from autofit.graph import Graph, Program, meshes, remembered
from autofit.rewrite._broadcasts import sink_broadcasts
from autofit.rewrite._plan import Plan
from autofit.rewrite._technique import Estimator, Room, Technique, register
from autofit.rewrite.layerwise import accumulated_in_place
from autofit.rewrite.split import Splitter, with_independent_rows

# Halving the slices again must leave less than this share of the working memory, or it has stopped helping.
_WORTH_HALVING = 0.98
# Where the batch's divisors lie more than twice apart, counts this far apart fill the gap.
_FILLING_STRIDE = 1.5


@register
class Microbatch(Technique):
    name = "microbatches"
    order = 10
    defaults = {"microbatches": 1, "batch_axes": (), "independent_rows": False}
    slices_batch = True

    def apply(self, program: Program, plan: Plan) -> Program:
        return program.with_graph(accumulated_in_place(_splitter(program, plan).split(plan.microbatches)))

    def checked(self, settings: dict[str, Any]) -> dict[str, Any]:
        count, given = settings["microbatches"], settings["batch_axes"]
        if not is_integer(count) or count < 1:
            raise InputError(f"microbatches must be a whole number from 1 up, not {count!r}.")
        try:
            axes = tuple((str(path), int(axis)) for path, axis in given)
        except (TypeError, ValueError):
            raise InputError(f"A plan's batch_axes are (path, axis) pairs, not {given!r}.") from None
        if not isinstance(word := settings["independent_rows"], bool):
            raise InputError(f"independent_rows must be True or False, not {word!r}.")
        return {"microbatches": int(count), "batch_axes": axes, "independent_rows": word}

    def describe(self, plan: Plan) -> str:
        return f"{plan.microbatches} microbatches" + (" of independent rows" if plan.independent_rows else "")

    def candidates(self, plan: Plan, estimator: Estimator, room: Room) -> Iterable[Plan]:
        """The splits met on the way to the coarsest that fits: doubling the count, and then bisecting."""
        counts = _slice_counts(_most_slices(estimator)[0])
        tried: dict[Plan, int] = {}
        low, high = -1, len(counts)  # counts[low] does not fit, and counts[high] does.
        while high - low > 1:
            doubling = high == len(counts)
            aim = 2 * counts[low] if low >= 0 else 2
            doubled = next((i for i, n in enumerate(counts) if n >= aim), len(counts) - 1)
            index = doubled if doubling else (low + high) // 2
            split = _as_given(plan, estimator).replace(microbatches=counts[index])
            try:
                working = estimator.estimate(split).working
            except CannotSplitError:
                break
            fits = working <= room(split)
            if doubling and not fits and len(tried) > 1 and working > _WORTH_HALVING * [*tried.values()][-1]:
                break
            tried[split] = working
            low, high = (low, index) if fits else (index, high)
        return tried

    def obstacle(self, estimator: Estimator) -> str:
        if refusal := _most_slices(estimator)[1]:
            return refusal.split(". Use remat")[0]
        for chooser in _splitter(estimator.program(Plan()), _as_given(Plan(), estimator)).choosers:
            with contextlib.suppress(CannotSplitError):
                if held := chooser.choose(2).obstacle():
                    return f"In a split, {held}"
        return ""


def _as_given(plan: Plan, estimator: Estimator) -> Plan:
    """`plan` with what the user said of the batch."""
    return plan.replace(
        **{name: value for name, value in estimator.given.items() if name in Microbatch.defaults}
    )


def _splitter(program: Program, plan: Plan) -> Splitter:
    found = meshes(program.graph, [argument.sharding for argument in program.arguments])
    axes = tuple(program.find_axes(plan.batch_axes).items())
    return _shared_splitter(program.graph, tuple(found), axes, plan.independent_rows)


@remembered
def _shared_splitter(
    graph: Graph, meshes: tuple[Any, ...], axes: tuple[tuple[int, int], ...], independent_rows: bool
) -> Splitter:
    graph, batch_axes = sink_broadcasts(graph), dict(axes)
    if independent_rows:
        graph, batch_axes = with_independent_rows(graph, batch_axes)
    return Splitter(graph, meshes, batch_axes)


def _most_slices(estimator: Estimator) -> tuple[int, str]:
    """How finely the batch can be split, and why not, if it cannot be."""
    try:
        return _splitter(estimator.program(Plan()), _as_given(Plan(), estimator)).rows(), ""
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
