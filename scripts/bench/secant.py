"""The largest batch of a fixed recipe in few compiles, and what plain bisection would have cost."""

from collections.abc import Callable
from typing import NamedTuple


class Largest(NamedTuple):
    batch_size: int
    peak_bytes: int
    compiles: int


def largest_batch(
    peak_at: Callable[[int], int], budget: int, start: int, fixed_bytes: int, tolerance: float
) -> Largest:
    """Takes secant steps inside a bracket. The batch size is 0 if nothing fits.

    It stops when the bracket is within `tolerance`, or a fitting batch leaves under that share of the budget.

    Args:
      peak_at: Compiles at a batch size and returns the bytes.
      budget: The bytes allowed.
      start: The first batch size to compile.
      fixed_bytes: A guess at the bytes that do not grow with the batch, for the first step.
      tolerance: The relative error allowed.
    """
    peaks = {0: fixed_bytes}
    low, high, size = 0, None, start
    while True:
        peaks[size] = peak_at(size)
        if peaks[size] <= budget:
            low = size
        else:
            high = size
        margin = max(1, int(tolerance * low))
        if (high is not None and high - low <= margin) or (low and peaks[low] >= (1 - tolerance) * budget):
            return Largest(low, peaks[low], len(peaks) - 1)
        # XLA's own remat flattens the curve just past the budget, so a miss is extrapolated from the origin.
        a, b = (0, size) if high is None or len(peaks) <= 4 else (low, high)
        slope = (peaks[b] - peaks[a]) / (b - a)
        size = int(b + ((1 - tolerance / 2) * budget - peaks[b]) / slope) if slope > 0 else 2 * b
        if high is not None and (len(peaks) > 6 or not low <= size <= high):
            size = (low + high) // 2
        size = max(size, low + margin)
        if high is not None:
            size = min(size, high - 1)


def bisection_compiles(answer: int, tolerance: float) -> int:
    """Counts the compiles of doubling from 1 and then halving, until within `tolerance` of `answer`."""
    low, high, compiles = 0, 1, 1
    while high <= answer:
        low, high, compiles = high, 2 * high, compiles + 1
    while high - low > max(1, tolerance * low):
        middle = (low + high) // 2
        low, high = (middle, high) if middle <= answer else (low, middle)
        compiles += 1
    return compiles
