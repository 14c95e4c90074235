"""How large tiles are. A plan gives a count for the widest value of each kind, and that fixes the size."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from autofit.rewrite.split._partials import WIDE
from autofit.rewrite.tiles._find import KINDS, SMALLEST, Wide

Counts = tuple[tuple[str, int], ...]
# A loop holds about four tiles at once. So the first size takes half of the room, and the others far less.
_SHARES_OF_ROOM = (1 / 8, 1 / 32, 1 / 128)
# Tiles smaller than these shares of a region's edges, or of the smallest value worth tiling, save nothing.
_LEAST_OF_EDGE, _LEAST_OF_SMALLEST = 1 / 4, 1 / 4


class Sizes(NamedTuple):
    """The most elements that a tile may have, for each kind of value that is tiled."""

    limits: tuple[tuple[str, int], ...]
    skip_masked: bool
    smallest: int = SMALLEST

    @classmethod
    def of_counts(cls, found: Sequence[Wide], counts: Counts, skip_masked: bool) -> "Sizes":
        widest = _widest(found)
        limits = ((kind, math.ceil(widest[kind].width / count)) for kind, count in counts if kind in widest)
        return cls(tuple(limits), skip_masked)

    def of(self, wide: Wide) -> int:
        return dict(self.limits).get(wide.kind, wide.width)

    def cuts(self, wide: Wide) -> bool:
        return self.of(wide) < wide.width


def sizes_within(room: float) -> list[float]:
    """The sizes of tile, in elements, that are worth trying in `room` bytes. The largest comes first."""
    return [max(room, 0) * share / WIDE.itemsize for share in _SHARES_OF_ROOM]


def counts_for(found: Sequence[Wide], elements: float) -> Counts:
    """The powers of two that bring tiles down to `elements`, or as near as is any use."""
    counts = []
    for kind, wide in _widest(found).items():
        least = max(elements, _LEAST_OF_EDGE * wide.edge, _LEAST_OF_SMALLEST * SMALLEST)
        if wide.width > least:
            counts.append((kind, 2 ** math.ceil(math.log2(wide.width / least))))
    return tuple(counts)


def rooms_for_counts(found: Sequence[Wide]) -> dict[Counts, float]:
    """Counts for ever smaller tiles, each with the least room in bytes for which its size is tried."""
    rooms: dict[Counts, float] = {}
    elements: float = max((wide.width for wide in found), default=0)
    finest = counts_for(found, 0)
    while finest and finest not in rooms:
        elements /= 2
        if counts := counts_for(found, elements):
            rooms.setdefault(counts, elements / sizes_within(1)[0])
    return rooms


def _widest(found: Sequence[Wide]) -> dict[str, Wide]:
    by_kind = {kind: [wide for wide in found if wide.kind == kind] for kind in KINDS}
    return {kind: max(sets, key=lambda wide: wide.width) for kind, sets in by_kind.items() if sets}
