"""Calling an executable on a step's arrays, for all of the step's results."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from autofit import _compat as compat
from autofit.capture._captured import Captured
from autofit.capture._devices import Placements


@dataclasses.dataclass
class Runner:
    """`move` brings the arguments to their `placements`. Those that come back unchanged are handed back.

    `lower_whole` lowers the step with those among its results, for an executable that must stand alone.
    """

    captured: Captured
    placements: Placements
    move: Callable[[Sequence[Any]], Sequence[Any]]
    lower_whole: Callable[[], jax.stages.Lowered]

    def __call__(self, executable: jax.stages.Compiled, *arrays: Any) -> Sequence[Any]:
        moved = self.move(arrays)
        if not self.captured.unchanged:
            return executable(*moved)
        moved = self._as_results(executable, list(moved))
        return self.captured.all_results(executable(*moved), moved)

    def whole(self) -> "Runner":
        """For an executable that gives every result itself."""
        return dataclasses.replace(self, captured=dataclasses.replace(self.captured, unchanged={}))

    def described(self, outputs: Sequence[Any], describe: Callable[[Any], Any]) -> list[Any]:
        """A fact for each result: `outputs` has the executable's, and `describe` reads one off a type."""
        specs = (spec.update(sharding=place) for spec, place in zip(self.captured.specs, self._places))
        return self.captured.all_results(outputs, list(map(describe, specs)))

    @functools.cached_property
    def _places(self) -> list[Any]:
        return self.placements.of_all_arguments()

    @functools.cached_property
    def _commits(self) -> bool:
        """Whether the results are committed to their devices."""
        captured = self.captured
        places = (
            *captured.shardings,
            *captured.out_formats,
            *self.placements.arguments.values(),
            captured.mesh,
        )
        return any(places) or len(captured.devices) > 1

    def _as_results(self, executable: jax.stages.Compiled, arrays: list[Any]) -> list[Any]:
        """As from `jax.jit`: on the step's devices, and distinct, so that they can be donated together."""
        taken = {id(x) for x, donated in zip(arrays, self.captured.donated) if donated}
        read_at = functools.cache(lambda: compat.input_shardings(executable))
        for i in self.captured.unchanged.values():
            x = arrays[i]
            # On a CPU, an array may go on using the memory of a NumPy array that the caller writes to.
            is_numpy = not isinstance(x, jax.Array)
            if is_numpy or id(x) in taken:
                arrays[i] = x.copy()
            taken.add(id(x))
            if is_numpy or (self._commits and not compat.is_committed(x)):
                place = (read_at()[i] or self._places[i]) if self._commits else None
                arrays[i] = jax.device_put(arrays[i], place)
        return arrays
