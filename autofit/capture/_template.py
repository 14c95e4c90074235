"""One program for all the values of a bare step's Python numbers.

A Python number cannot be swapped for a tracer. `i * 2**20` would wrap at 32 bits, `10 ** -e` would be an
integer, and `isinstance(x, float)` would take the other branch. Agreeing on some values proves nothing of
the next, so the step is traced for each new value, and Python does its own arithmetic. What comes of a
number is then only constants in the jaxpr:

    step(w, i) = w * (i / 10)        i=1: mul w 0.1        i=2: mul w 0.2

Those that are seen to differ are hoisted, giving `mul w c`. A later trace that differs in no other way runs
that executable on its own `c`. Constants that have never changed stay in sight of the compiler.

Each value still gets its own executable if a `shard_map`, a kernel or a callback closes over it, or inside
another transformation. The result of `.lower` is for the numbers that it was given.
"""

import dataclasses
import math
from collections import defaultdict
from typing import Any

import jax
import numpy as np

from autofit.capture._difference import Constant, Difference, Site
from autofit.capture._hoist import CannotHoistError, hoist
from autofit.capture._trace import Trace

# Hoisted values are remembered on the host and sent with every call, so they must be small.
_MOST_ELEMENTS = 4096


@dataclasses.dataclass(frozen=True)
class Template:
    """A jaxpr, and those of its constants that are inputs. Sites that always agreed share an input."""

    closed: Any
    groups: tuple[dict[Site, Constant], ...] = ()

    def compare(self, traced: Trace) -> Difference:
        return Difference(self.closed, traced.closed)

    def inputs(self, difference: Difference) -> list[np.ndarray] | None:
        """The inputs on which this computes what the other jaxpr does, if there are any."""
        groups = self._regrouped(difference)
        if groups is None or [group.keys() for group in groups] != [group.keys() for group in self.groups]:
            return None
        return [_first(group).array() for group in groups]

    def widened(self, traced: Trace, difference: Difference) -> tuple["Template", Trace] | None:
        """A template that serves `traced` too, and `traced` with that template's constants hoisted."""
        groups = self._regrouped(difference)
        if not groups or not all(_can_be_input(_first(group).aval) for group in groups):
            return None
        constants = list(map(_first, groups))
        try:
            closed = hoist(traced.closed, list(map(list, groups)), [c.aval for c in constants])
        except CannotHoistError:
            return None
        return Template(traced.closed, groups), Trace(closed, traced.results, [c.array() for c in constants])

    def _regrouped(self, difference: Difference) -> tuple[dict[Site, Constant], ...] | None:
        """The other jaxpr's constants at every site that has changed, grouped by all their values so far."""
        if not difference.is_only_constants:
            return None
        groups: dict[Any, dict[Site, Constant]] = defaultdict(dict)
        changed = dict(difference.constants)
        for number, group in enumerate(self.groups):
            for site, old in group.items():
                _, new = changed.pop(site, (old, old))
                groups[number, new.bits()][site] = new
        for site, (old, new) in changed.items():
            groups[old.aval, old.bits(), new.bits()][site] = new
        return tuple(groups.values())


def _first(group: dict[Site, Constant]) -> Constant:
    return next(iter(group.values()))


def _can_be_input(aval: Any) -> bool:
    is_plain = not jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended) and not any(
        aval.sharding.spec.partitions
    )
    return is_plain and math.prod(aval.shape) <= _MOST_ELEMENTS
