"""From a device's memory and a budget to the bytes that a step may use."""

from dataclasses import dataclass

from autofit._base.errors import InputError
from autofit._base.units import Budget, format_bytes
from autofit.targets._pool import (
    GROWING_SHARE,
    LARGEST_ADVISED_FRACTION,
    PREALLOCATE_VARIABLE,
    allocator,
    fraction_setting,
    pool_fraction,
    preallocates,
)
from autofit.targets._target import Target

# Held back from an "auto" budget on a GPU, for what the compiler's figure misses: the allocator's rounding,
# gaps between arrays, and the small arrays of a training loop. An estimate, not yet measured on a card.
_GPU_MARGIN = 0.03
# The rest is for Python, the compiler, the input pipeline and the system.
_CPU_FRACTION = 0.75


@dataclass(frozen=True)
class Allowance:
    """The memory that a step may use on each device.

    Attributes:
      bytes: What the step must fit in, after the reserve and any margin.
      last_resort_bytes: What it may take rather than be refused. For an "auto" budget on a GPU, that is
        all that plain `jax.jit` could have had: the margin too, and what an attached card's pool can grow to.
        Under any budget, it includes the part of a growing pool that cannot be counted on.
      pool_bytes: The most that the device gives JAX. On the CPU, an explicit budget may exceed it.
      notes: Lines for the user, such as that the budget was lowered.
      explanation: One line on how the pool follows from the device.
    """

    bytes: int
    last_resort_bytes: int
    pool_bytes: int
    notes: tuple[str, ...]
    explanation: str


def usable(
    target: Target, budget: Budget, *, reserve: int = 0, mem_fraction: float | None = None
) -> Allowance:
    """Returns what a step may use on each device of a target.

    Args:
      target: The device.
      budget: What the user asked for. A size above an accelerator's pool is lowered to the pool.
        "auto" is the pool, less a margin on a GPU. Of a pool that grows, only a share is counted on.
      reserve: Bytes to leave free, taken from the budget.
      mem_fraction: The share of a GPU that JAX's pool will have, in place of JAX's own setting.

    Raises:
      InputError: If the reserve leaves nothing, or the memory fraction is not a share.
    """
    pool, explanation, remedy = _pool(target, mem_fraction)
    allowed = budget.bytes if budget.bytes is not None else int(pool * (budget.fraction or 1))
    notes: tuple[str, ...] = ()
    most = 0
    if budget == Budget() and target.platform == "gpu":
        most = max(pool, target.limit_bytes or 0)
        allowed -= int(pool * _GPU_MARGIN)
        explanation += f" An auto budget holds back {_GPU_MARGIN:.0%}, which leaves {format_bytes(allowed)}."
    if allowed > pool and target.platform != "cpu":
        notes = (f"Budget lowered from {budget} to {format_bytes(pool)}, {remedy}",)
        allowed = pool
    grows = target.platform == "gpu" and allocator() == "bfc" and not preallocates()
    if grows and allowed > (certain := int(GROWING_SHARE * pool)):
        why = (
            f"With {PREALLOCATE_VARIABLE} off, the pool grows in regions, and a step's temporaries must lie "
            f"in one. So the budget is lowered to {format_bytes(certain)}. Unset it to use the whole pool."
        )
        notes, explanation = (why,), f"{explanation} {why}"
        most, allowed = max(most, allowed), certain
    if allowed <= reserve:
        raise InputError(
            f"A reserve of {format_bytes(reserve)} leaves nothing of the {format_bytes(allowed)} budget "
            f"on {target}. Reserve less, or raise the budget."
        )
    return Allowance(allowed - reserve, max(most, allowed) - reserve, pool, notes, explanation)


def _pool(target: Target, mem_fraction: float | None) -> tuple[int, str, str]:
    """Returns the pool's size, how it comes about, and how to end a line on a budget lowered to it."""
    if target.platform == "gpu":
        return _gpu_pool(target, mem_fraction)
    if mem_fraction is not None:
        pool_fraction(mem_fraction)  # It has no effect here, but a bad one is still a mistake.
    capacity = format_bytes(target.capacity_bytes)
    if target.platform == "tpu":
        return (
            target.capacity_bytes,
            f"{target.description} gives a program {capacity} per device, after the runtime's own share.",
            f"all that a {target.name} device gives a program. For more, shard the step or use a larger TPU.",
        )
    count = target.count or len(target.real_devices) or 1
    pool = int(target.capacity_bytes * _CPU_FRACTION) // count
    shared = f" for each of {count} devices" if count > 1 else ""
    explanation = (
        f"This machine has {capacity} of memory. Unless the budget is a size, autofit counts on "
        f"{_CPU_FRACTION:.0%} of it: {format_bytes(pool)}{shared}."
    )
    return pool, explanation, ""


def _gpu_pool(target: Target, mem_fraction: float | None) -> tuple[int, str, str]:
    fraction, source = pool_fraction(mem_fraction)
    pool = int(target.capacity_bytes * fraction)
    explanation = (
        f"{target.description} has {format_bytes(target.capacity_bytes)}, and JAX's pool takes "
        f"{fraction * 100:g}% of it ({source}): {format_bytes(pool)}"
    )
    if target.limit_bytes is not None and target.limit_bytes < pool:
        if format_bytes(target.limit_bytes) != format_bytes(pool):
            explanation += f", but the running allocator's limit is {format_bytes(target.limit_bytes)}"
        pool = target.limit_bytes

    # A running pool has the size that the environment gave it, whatever `mem_fraction` plans for.
    current = min(fraction, pool_fraction()[0]) if target.attached else fraction
    if current >= LARGEST_ADVISED_FRACTION:
        advice = "For more, shard the step or use a larger card."
    else:
        advice = f"To raise it, set {fraction_setting()[0]}={LARGEST_ADVISED_FRACTION} before JAX starts"
        advice += "." if target.attached else f" (--mem-fraction {LARGEST_ADVISED_FRACTION} plans for that)."
    return pool, explanation + ".", f"the size of JAX's pool on {target.name}. {advice}"
