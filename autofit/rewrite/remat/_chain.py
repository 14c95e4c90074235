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
        count = len(chain.seconds)
        # The left half is padding, so that spending more memory than there is reads infinity.
        self.table = np.full((count, count, 2 * slots + 2), np.inf, np.float32)
        self.shifted = np.lib.stride_tricks.sliding_window_view(self.table, slots + 1, axis=2)
        for length in range(count):
            for i in range(count - length):
                self.table[i, i + length, slots + 1 :] = self._choices(i, i + length).min(axis=0)

    def _start(self, size: np.ndarray | int) -> np.ndarray:
        """Where to read a row of the table once `size` bytes are spent."""
        return self.slots + 1 - np.minimum(np.rint(size / self.slot), self.slots + 1).astype(int)

    def _choices(self, i: int, j: int) -> np.ndarray:
        """The time of each first move, for each limit: block `i`'s options, then the cuts."""
        chain = self.chain
        if i == j:
            return np.where(np.arange(self.slots + 1) + 0.5 >= chain.working[i] / self.slot, 0.0, np.inf)[
                None
            ]
        sizes, times = np.array(chain.options[i]).T
        keep = self.shifted[i + 1, j, self._start(sizes)] + times[:, None] + self.shifted[i, i, -1]
        cuts = np.arange(i + 1, j + 1)
        again = self.table[i, i:j, self.slots + 1 :] + chain.seconds[i, i:j, None]
        return np.concatenate([keep, self.shifted[cuts, j, self._start(chain.crossing[i, cuts])] + again])

    def least_bytes(self) -> float:
        """The lowest limit that has a schedule worth running, or infinity."""
        usable = np.flatnonzero(self.shifted[0, -1, -1] <= _MOST_REPEATS * self.chain.seconds[0, -1])
        return usable[0] * self.slot if usable.size else np.inf

    def reruns(self, limit: float) -> list[Rerun]:
        """The schedule for `limit`, in the order in which it runs."""
        return self._reruns(0, len(self.chain.seconds) - 1, min(int(limit / self.slot + 1e-6), self.slots))

    def _reruns(self, i: int, j: int, slots: int) -> list[Rerun]:
        if i == j:
            return []
        move, options = int(self._choices(i, j)[:, slots].argmin()), self.chain.options[i]
        if move < len(options):
            rest = self._reruns(i + 1, j, slots - round(options[move].bytes / self.slot))
            return [*rest, Rerun(i, i, move)] if move else rest
        k = i + 1 + move - len(options)
        rest = self._reruns(k, j, slots - round(self.chain.crossing[i, k] / self.slot))
        return [*rest, Rerun(i, k - 1), *self._reruns(i, k - 1, slots)]
