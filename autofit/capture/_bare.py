"""What a bare step can do that a compiled one cannot: take something new on each call."""

import queue
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from autofit._base.errors import InputError
from autofit.capture._arguments import Call
from autofit.capture._contents import ATOMS
from autofit.capture._difference import Difference
from autofit.capture._python import DRAW_OUTSIDE
from autofit.capture._step import Step
from autofit.capture._trace import Trace, trace

_CONSUMED = (
    Iterator,
    np.random.Generator,
    np.random.RandomState,
    random.Random,
    queue.Queue,
    queue.SimpleQueue,
)


def trace_checked(step: Step, call: Call) -> Trace:
    """Traces a bare step twice. State that no snapshot can see shows as a difference between the two."""
    assert step.bare is not None
    for i, x in enumerate(call.leaves):
        if isinstance(x, _CONSUMED):
            raise InputError(
                f"{step.name} was given a {type(x).__name__} as {step.names(call, [i])[0]}. The step is "
                f"compiled, so every call would see only what the first took from it. {DRAW_OUTSIDE}"
            )
    with step.bare.traced_twice():
        first, second = trace(step, call), trace(step, call)
        if _outline(first) != _outline(second) or Difference(first.closed, second.closed).constants:
            raise InputError(
                f"{step.name} computes on other values each time its Python code runs, as it would if it "
                "read a clock, a file, a cache or a new random generator. The step is compiled, so every "
                f"call would see only the first of those values. {DRAW_OUTSIDE}"
            )
    return first


def _outline(traced: Trace) -> tuple[Any, ...]:
    numbers = [repr(x) for x in traced.results.statics.values() if isinstance(x, ATOMS)]
    return [eqn.primitive for eqn in traced.closed.jaxpr.eqns], len(traced.extra), numbers
