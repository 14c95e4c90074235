"""The fastest way through a chain of blocks within a memory limit, by dynamic programming.

This is the recurrence of Rotor (Beaumont et al., 2019) with Rockmate's several options per block (Zhao
et al., 2023). To run blocks `i..j` forward and then backward, either keep what one option of block `i`
keeps and go on from `i + 1`; or keep only what crosses some cut `k`, finish `k..j`, and start `i..k-1`
afresh. The second case nests, which gives checkpoints inside checkpoints.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# Memory is counted in this many steps. The table's size and time grow with it.
_SLOTS = 384
# Past this many extra forward passes, a plan saves little and compiles slowly.
_MOST_REPEATS = 3


class Option(NamedTuple):
    bytes: int
    seconds: float


class Rerun(NamedTuple):
    """Run blocks `first..last` again just before the backward pass of `last`.

    With an `option`, only that option's nodes of the one block are run.
    """

    first: int
    last: int
    option: int | None = None


@dataclasses.dataclass
class Chain:
    """Per block, in forward order.

    Attributes:
      options: What the block may keep, and the time to make up the rest. The first keeps everything.
      seconds: `seconds[i, j]` is the time to run blocks `i..j` again, as far as their backward passes need.
      working: The memory that its backward pass needs, besides what earlier blocks keep.
      crossing: `crossing[i, k]` is the size of what blocks `i..k-1` hand to block `k` and later ones.
    """

    options: Sequence[Sequence[Option]]
    seconds: np.ndarray
    working: Sequence[int]
    crossing: np.ndarray


class Schedules:
    """The best schedule of `chain` for every limit up to `top` bytes."""

    def __init__(self, chain: Chain, top: int, slots: int = _SLOTS) -> None:
        self.chain, self.slots, self.slot = chain, slots, max(top / slots, 1)
        count, most = len(chain.seconds), max(map(len, chain.options))
        options = np.array([[*each, *[Option(0, np.inf)] * (most - len(each))] for each in chain.options])
        self.option_starts, self.option_seconds = self._start(options[..., 0]), options[..., 1]
        self.cut_starts = self._start(chain.crossing)
        # The left half is padding, so that spending more memory than there is reads infinity.
        table = np.full((count, count, 2 * slots + 2), np.inf, np.float32)
        self.shifted = np.lib.stride_tricks.sliding_window_view(table, slots + 1, axis=2)
        self.best = table[..., slots + 1 :]  # The least time of blocks `i..j`, for each limit.
        again = np.empty((count, slots + 1))
        for i in reversed(range(count)):
            fits = np.arange(slots + 1) + 0.5 >= chain.working[i] / self.slot
            self.best[i, i, fits] = 0
            for j in range(i + 1, count):
                again[j - 1] = self.best[i, j - 1] + chain.seconds[i, j - 1 : j]
                keep, cut = self._moves(i, j, again[i:j])
                self.best[i, j] = np.minimum(keep.min(axis=0), cut.min(axis=0))

    def _start(self, size: np.ndarray) -> np.ndarray:
        """Where to read a row of the table once `size` bytes are spent."""
        return self.slots + 1 - np.minimum(np.rint(size / self.slot), self.slots + 1).astype(int)

    def _moves(self, i: int, j: int, again: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The time of each first move, for each limit: of block `i`'s options, and of the cuts.

        `again` is, for each cut, the time to run the blocks before it again and to finish them.
        """
        keep = self.shifted[i + 1, j, self.option_starts[i]] + self.option_seconds[i, :, None]
        after_cuts = self.shifted[np.arange(i + 1, j + 1), j, self.cut_starts[i, i + 1 : j + 1]]
        return keep + self.best[i, i], after_cuts + again

    def least_bytes(self) -> float:
        """The lowest limit that has a schedule worth running, or infinity."""
        usable = np.flatnonzero(self.best[0, -1] <= _MOST_REPEATS * self.chain.seconds[0, -1])
        return usable[0] * self.slot if usable.size else np.inf

    def reruns(self, limit: float) -> list[Rerun]:
        """The schedule for `limit`, in the order in which it runs."""
        return self._reruns(0, len(self.chain.seconds) - 1, min(int(limit / self.slot + 1e-6), self.slots))

    def _reruns(self, i: int, j: int, slots: int) -> list[Rerun]:
        if i == j:
            return []
        again = self.best[i, i:j] + self.chain.seconds[i, i:j, None]
        keep, cut = (times[:, slots] for times in self._moves(i, j, again))
        if keep.min() <= cut.min():
            option = int(keep.argmin())
            rest = self._reruns(i + 1, j, slots - round(self.chain.options[i][option].bytes / self.slot))
            return [*rest, Rerun(i, i, option)] if option else rest
        k = i + 1 + int(cut.argmin())
        rest = self._reruns(k, j, slots - round(self.chain.crossing[i, k] / self.slot))
        return [*rest, Rerun(i, k - 1), *self._reruns(i, k - 1, slots)]
