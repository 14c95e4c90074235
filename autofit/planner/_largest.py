"""The largest size whose bytes are within a budget: one root-finder, for a batch, a length or any other.

Memory need not be a line in a size: attention's scores grow with its square, until a plan tiles them. So a
parabola through the nearest known sizes says where to look next, within a bracket that keeps that safe.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from autofit._base.errors import InputError
from autofit.planner._step import TargetedStep

MAX_SIZE = 2**24
# The share of itself to which the largest size is found.
GRAIN = 0.02
# The parabola is followed this many times in a row, and then the search bisects.
_JUMPS = 4
# The most that one jump multiplies the size by. A line through two small sizes says little of a vast one.
_LONGEST_JUMP = 32
# The parabola is believed when it says that the next size is too large, this many grains from the budget.
_NEARLY_FULL = 2.5
# A parabola through points on a line bends by its rounding, and its roots are then far off.
_NOISE_BYTES = 0.01


@dataclasses.dataclass
class Size:
    """A size of the step that can vary, and what has been learnt of the values that it can take.

    Attributes:
      step_at: The step at a value. It remembers its answers, and raises an `InputError` if it has none.
      honoured: Given a value and what it is a multiple of, the value that the step really gets.
      most: The largest value that may be possible, and `limit` the reason if it is not `MAX_SIZE`.
    """

    name: str
    start: int
    step_at: Callable[[int], TargetedStep]
    multiple: int = 1
    honoured: Callable[[int, int], int] = lambda value, multiple: value
    most: int = MAX_SIZE
    limit: str = ""
    _data_ends: bool = False

    def rounded(self, value: float, grain: float) -> int:
        """Down to a multiple of the largest power of two within the share `grain` of it, as tiles like."""
        if value >= self.most and self._data_ends:
            return self.most
        value = min(value, self.most)
        return int(value) // self._unit(value, grain) * self._unit(value, grain)

    def after(self, value: int, grain: float) -> int:
        """The next round value. The unit may double on the way there."""
        near = (value // self._unit(value, grain) + 1) * self._unit(value, grain)
        near = math.ceil(near / self._unit(near, grain)) * self._unit(near, grain)
        return min(near, self.most) if self._data_ends and value < self.most else near

    def can_be(self, value: int, grain: float) -> bool:
        """If not, it learns why. A model may need a multiple of its block, or have a longest input."""
        if error := self.error_at(value):
            if value % self.start and not self.error_at(math.ceil(value / self.start) * self.start):
                multiples = range(self.multiple, self.start + 1, self.multiple)
                self.multiple = next(n for n in multiples if not self.start % n and value % n)
            else:
                self.most, self._data_ends = value - 1, False
                self.limit = f"No larger {self.name} could be tried. At {value:,}: {error}"
        elif not self._data_ends and (real := self.honoured(value, self._unit(value, grain))) < value:
            self.most, self._data_ends = real, True
            self.limit = f"example_args stops growing at {self.name} {real:,}, so no more could be tried."
        return not error and value <= self.most

    def why_no_more(self, value: int) -> str:
        """If something other than memory stopped the search at `value`, that."""
        return self.limit if self.after(value, GRAIN) > self.most else ""

    def check_that_it_matters(self) -> None:
        others = 2 * self.start, max(self.start // 2, 1)
        own = self.step_at(self.start).captured.fingerprint
        if all(not self.error_at(n) and self.step_at(n).captured.fingerprint == own for n in others):
            raise InputError(
                f"The step is the same at {self.name} {self.start} as at {2 * self.start}, so there is "
                f"nothing to maximise. Use `{self.name}` in the shapes that example_args gives."
            )

    def error_at(self, value: int) -> InputError | None:
        try:
            self.step_at(value)
        except InputError as error:
            return error
        return None

    def _unit(self, value: float, grain: float) -> int:
        return math.lcm(2 ** int(math.log2(max(grain * value, 1))), self.multiple)


def largest(
    size: Size,
    bytes_at: Callable[[int], float],
    budget: float,
    grain: float,
    looks: Iterable[int],
    low: int = 0,
    high: float = math.inf,
) -> int:
    """The largest round value under `high` whose bytes are within `budget`, and at least `low`.

    The search starts from the values in `looks`.
    """
    known = {value: bytes_at(value) for value in looks if size.can_be(value, grain)}
    for jumps in itertools.count():
        high = min(high, size.most + 1)
        below = max([low, *(value for value in known if known[value] <= budget and value < high)])
        above = min([high, *(value for value in known if value > below)])
        first, last = size.after(below, grain), size.rounded(above - 1, grain)
        if first > last:
            break
        guess = _crossing(size, known, budget, below, above)
        if guess < first and known.get(below, 0) >= (1 - _NEARLY_FULL * grain) * budget:
            break
        if jumps >= _JUMPS and below and above in known:
            guess = math.sqrt(first * last)
        value = max(size.rounded(min(guess, last, _LONGEST_JUMP * (below or last)), grain), first)
        if size.can_be(value, grain):
            known[value] = bytes_at(value)
    return below


def _crossing(size: Size, known: Mapping[int, float], budget: float, below: int, above: float) -> float:
    """The value between `below` and `above` at which a curve through the `known` bytes meets the budget."""
    if not known:
        return above / 2
    if len(known) == 1:
        known = _from_nothing(size, known, budget)
    nearest = sorted(known, key=lambda n: (n not in (below, above), abs(known[n] - budget)))[:3]
    curve = np.polynomial.Polynomial.fit(nearest, [known[n] - budget for n in nearest], len(nearest) - 1)
    curve = curve.trim(_NOISE_BYTES)
    roots = [root.real for root in map(complex, curve.roots()) if not root.imag]
    if inside := [root for root in roots if below <= root <= above]:
        return min(inside)
    if curve(below) <= 0:
        return above
    # Two sizes with unlike plans may take much the same bytes, which says little of the smaller ones.
    is_open = not below and 0 not in known
    return _crossing(size, _from_nothing(size, known, budget), budget, below, above) if is_open else below


def _from_nothing(size: Size, known: Mapping[int, float], budget: float) -> dict[int, float]:
    """With the bytes at size 0 too, if the arguments do not grow and all the rest does."""
    step = size.step_at(min(known))
    return {0: min(step.floor_bytes(step.base), *known.values(), 0.9 * budget), **known}
