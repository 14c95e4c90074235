"""What a refusal's advice is told of the user's call: its keywords, and the sizes that could be smaller."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from autofit._base.errors import DoesNotFitError
from autofit.capture import from_trace, trace
from autofit.planner import Caller, Refusal, Settings, Size, Smaller, TargetedStep, advised
from autofit.runtime import Request

_KEYWORDS = ("budget", "target", "precision", "independent_rows")
# Inside a transformation, the function around the step decides what is donated and where arrays live.
_WHEN_OUTERMOST = ("donate", "placement", "host_budget")
# How many of the arguments that share an axis are named.
_MOST_NAMED = 3


def with_advice(refusal: Refusal, request: Request, only_budget: bool) -> DoesNotFitError:
    """The error for a decorated step, or with `only_budget` for a function that has no other setting."""
    is_outermost = not request.is_nested
    caller = Caller(
        ["budget"] if only_budget else _KEYWORDS + _WHEN_OUTERMOST * is_outermost,
        donated=sorted(request.step.donated),
        sizes=_sizes(refusal.step, request) if is_outermost and not only_budget else (),
    )
    return advised(refusal, caller)


def _sizes(step: TargetedStep, request: Request) -> Iterator[Smaller]:
    """The batch, and the longest other axis of the arguments that have one, which is taken for a length."""
    if not (batch := step.batch_dims):
        return
    yield _size("batch_size", batch, request, step.settings)
    shapes = {i: request.captured.specs[i].shape for i, _ in batch}
    others = [(i, d) for i, shape in shapes.items() for d in range(len(shape)) if (i, d) not in batch]
    if longest := max((shapes[i][d] for i, d in others), default=0):
        yield _size("length", [(i, d) for i, d in others if shapes[i][d] == longest], request, step.settings)


def _size(name: str, axes: list[tuple[int, int]], request: Request, settings: Settings) -> Smaller:
    captured, call = request.captured, request.call
    specs, (first, dim) = captured.specs[: len(call.arrays)], axes[0]
    value = specs[first].shape[dim]
    spread = [(specs[i], d) for i, d in axes if specs[i].sharding]
    multiple = math.lcm(*(value // spec.sharding.shard_shape(spec.shape)[d] for spec, d in spread))

    @functools.cache
    def step_at(size: int) -> TargetedStep:
        smaller = call.with_arrays(
            [
                spec.update(shape=tuple(size if (i, d) in axes else n for d, n in enumerate(spec.shape)))
                for i, spec in enumerate(specs)
            ]
        )
        traced = from_trace(request.step, smaller, trace(request.step, smaller))
        return dataclasses.replace(request, captured=traced).on(settings)

    def advice(size: int) -> tuple[str, Mapping[str, Any]]:
        where = " and ".join(f"axis {d} of {captured.names[i]}" for i, d in axes[:_MOST_NAMED])
        more = f" and {len(axes) - _MOST_NAMED} more" if len(axes) > _MOST_NAMED else ""
        return f"Lower the {name.replace('_', ' ')} from {value:,} to {size:,} ({where}{more}).", {}

    return Smaller(Size(name, value, step_at, multiple), advice)
