"""Tiles, as a technique."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from autofit import targets
from autofit._base.checks import is_integer, suggestion
from autofit._base.errors import InputError
from autofit.graph import Program
from autofit.rewrite._plan import Plan
from autofit.rewrite._technique import Estimator, Room, Technique, register
from autofit.rewrite.tiles import (
    ATTENTION,
    HIDDEN,
    KINDS,
    Sizes,
    counts_for,
    sizes_within,
    tiled,
    wide_values,
)

# Under a limit on time, tiles are these many times the smallest size. The last halving saves little.
_LARGE, _SMALL = 8, (4, 2)
# Tiles that take no more than this share of the limit leave remat all the time that it needs.
_TIME_TO_SPARE = 0.8
# XLA copies the edges of a loop around convolutions into its own layout, which no estimate sees. That undoes
# the saving unless the tiled value is this many times larger than they are.
_WIDER_IN_CONVOLUTIONS = 6


@register
class Tiles(Technique):
    """With `tiles=None`, a share of memory given to `remat` tiles what it must. With `()`, nothing does."""

    name = "tiles"
    part_of = "remat"
    order = 25
    defaults = {"tiles": None, "skip_masked": True}

    def apply(self, program: Program, plan: Plan) -> Program:
        sizes = Sizes.of_counts(wide_values(program.graph), plan.tiles, plan.skip_masked)
        return program.with_graph(tiled(program.graph, sizes))

    def is_on(self, plan: Plan) -> bool:
        return bool(plan.tiles)

    def checked(self, settings: dict[str, Any]) -> dict[str, Any]:
        given, skip = settings["tiles"], settings["skip_masked"]
        if not isinstance(skip, bool):
            raise InputError(f"skip_masked must be True or False, not {skip!r}.")
        if given is None:
            return settings
        try:
            counts = dict(given.items() if isinstance(given, Mapping) else given)
        except (TypeError, ValueError):
            raise InputError(
                f"tiles maps a kind of value to a count, such as {{'attention': 64}}. Got {given!r}."
            ) from None
        for kind, count in counts.items():
            if kind not in KINDS:
                raise InputError(f"Unknown kind of value to tile: {kind!r}. {suggestion(kind, KINDS)}")
            if not is_integer(count) or count < 1:
                raise InputError(f"The count of tiles must be a whole number from 1 up, not {count!r}.")
        tiles = tuple((kind, int(counts[kind])) for kind in KINDS if counts.get(kind, 1) > 1)
        return {"tiles": tiles, "skip_masked": skip}

    def describe(self, plan: Plan) -> str:
        first, *others = (f"{kind} in {count}" for kind, count in plan.tiles)
        return ", ".join([f"{first} tiles", *others]) + ("" if plan.skip_masked else ", none skipped")

    def candidates(self, plan: Plan, estimator: Estimator, room: Room) -> Iterable[Plan]:
        """From the largest tiles down, to the first that fit. With remat on top, smaller ones may do.

        Bands of attention hold copies of their keys. So if tiles can be no smaller, none is skipped.
        """
        graph = self.given_graph(plan, estimator)
        found, sizes = wide_values(graph), sizes_within(room(plan.replace(remat=1.0)))
        ladder = list(filter(None, dict.fromkeys(counts_for(found, size) for size in sizes)))
        cuts = [plan.replace(tiles=counts) for counts in ladder]
        if ladder and ladder[-1] == counts_for(found, 0) and ATTENTION in dict(ladder[-1]):
            cuts.append(cuts[-1].replace(skip_masked=False))
        seen = {estimator.estimate(plan)}
        for cut in cuts:
            if (estimate := estimator.estimate(cut)) not in seen:
                seen.add(estimate)
                yield cut
                if estimate.working <= room(cut):
                    return

    def leanest(self, plan: Plan, estimator: Estimator, seconds: float, roughly: bool) -> Iterable[Plan]:
        """Tiles show their worth only once remat has dropped the rest, and they take time that it could use.

        So it is offered large tiles of all but the hidden layers, which cost the most to make again. Then
        two small sizes of everything, or the smallest if it leaves time to spare, each also with none
        skipped, since bands hold copies of their keys. Then no tiles.
        """
        graph = self.given_graph(plan, estimator)
        found = [
            w for w in wide_values(graph) if not w.convolves or w.width >= _WIDER_IN_CONVOLUTIONS * w.edge
        ]
        finest = dict(counts_for(found, 0))

        def cut(size: int, without: str = "") -> Plan:
            return plan.replace(tiles={k: math.ceil(n / size) for k, n in finest.items() if k != without})

        def time(plan: Plan) -> float:
            return estimator.estimate(plan).seconds

        def offers() -> Iterator[Plan]:
            yield cut(_LARGE, without=HIDDEN)
            for small in map(cut, _SMALL if time(cut(1)) > _TIME_TO_SPARE * seconds else [1]):
                yield small
                unskipped = small.replace(skip_masked=False)
                if ATTENTION in finest and estimator.estimate(unskipped) != estimator.estimate(small):
                    yield unskipped

        changing = (p for p in offers() if estimator.estimate(p) != estimator.estimate(plan))
        useful = (p for p in changing if time(p) <= seconds)
        return itertools.islice(itertools.chain(useful, [plan]), 1 if roughly else None)

    def compiler_options(self, plan: Plan, backend: targets.Backend, program: Program) -> Mapping[str, Any]:
        return targets.unless_flagged(backend.fill_late) if self.is_on(plan) else {}

    def least_slowdown(self, program: Program) -> float:
        return 0.5  # Skipping can spare no more than half of causal attention.
