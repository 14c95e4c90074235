"""Compile a step, and read how much memory it needs on each device."""

import re
from dataclasses import dataclass
from typing import Any

import jax

from autofit import _compat as compat
from autofit._base.errors import TargetError

_SIZE = r"(\d+(?:\.\d+)?(?:[KMGTPE]i?)?B?)"

# How a failed allocation on the device reads. A card's autotuner runs each kernel on buffers of its real
# size, and quotes the failure under any status: INTERNAL, or NOT_FOUND for "All configs failed during
# profiling". Nor is RESOURCE_EXHAUSTED a sign, as it also reports a lack of registers or on-chip memory.
_FAILED_ALLOCATION = re.compile(
    "|".join(
        (
            r"Out of memory while trying to allocate",  # XLA's pool.
            r"Failed to allocate request for",  # The platform allocator.
            r"Failed to allocate (work area|scratch memory)",
            r"CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|hipErrorOutOfMemory",
            r"CU(BLAS|DNN)_STATUS_(ALLOC|INTERNAL_ERROR_DEVICE_ALLOCATION)_FAILED",
            r"Ran out of memory (on HBM|in memory space hbm)",
            r"Attempting to (allocate|reserve) .* That was not possible",  # A TPU, loading the program.
        )
    )
)


@dataclass(frozen=True)
class Memory:
    """A compiled step's bytes per device.

    Attributes:
      arguments: Its inputs.
      outputs: Its results.
      aliased: The part of the results that reuses donated inputs.
      temporaries: Everything in between, at its peak.
      code: The program, with the constants compiled into it.
      rejected: Whether the compiler refused the step for lack of memory. The sizes are then rounded
        lower bounds from its message, and what that does not itemise counts as temporaries.
      sized: Whether the compiler gave a figure for the step. If it ran out of memory itself, it gave
        none: the sizes are 0, and the same step may compile once the device has more free.
      host: What it pins in host memory, which is no part of the total.
      failure: Why it is not sized, if the compiler failed for another reason than memory.
    """

    arguments: int = 0
    outputs: int = 0
    aliased: int = 0
    temporaries: int = 0
    code: int = 0
    rejected: bool = False
    sized: bool = True
    host: int = 0
    failure: str = ""

    @property
    def total(self) -> int:
        return self.arguments + self.outputs - self.aliased + self.temporaries + self.code


def measure(
    lowered: jax.stages.Lowered, *, constant_bytes: int = 0
) -> tuple[Memory, jax.stages.Compiled | None]:
    """Compiles a step, and returns its memory and its executable.

    The TPU compiler refuses a step that exceeds the device's memory, and on an attached card the
    compiler can itself run out as it times kernels. Both give a `Memory` marked as rejected, and no
    executable. Any other failure of the compiler propagates.

    Args:
      lowered: The step, lowered against the target's devices.
      constant_bytes: Closed-over data that is not among the arguments. Some compilers count it as
        code and others not at all; here it counts once.
    """
    try:
        compiled = compat.compile_lowered(lowered)
    except jax.errors.JaxRuntimeError as error:
        if memory := parse_rejection(str(error)):
            return memory, None
        raise
    stats = compiled.memory_analysis()
    if stats is None:
        raise TargetError(
            "This backend compiled the step but does not report its memory, so no fit can be confirmed. "
            "Name a target from `autofit targets`."
        )
    return memory_of(stats, constant_bytes), compiled


def memory_of(stats: Any, constant_bytes: int) -> Memory:
    pinned = (
        stats.host_argument_size_in_bytes + stats.host_output_size_in_bytes + stats.host_temp_size_in_bytes
    )
    return Memory(
        arguments=stats.argument_size_in_bytes,
        outputs=stats.output_size_in_bytes,
        aliased=stats.alias_size_in_bytes,
        temporaries=stats.temp_size_in_bytes,
        code=max(stats.generated_code_size_in_bytes, constant_bytes),
        host=pinned - stats.host_alias_size_in_bytes,
    )


def parse_rejection(text: str) -> Memory | None:
    """Returns what a compiler's error says of the step's size, or None if device memory is not its cause."""
    sizes = _needed_and_available(text)
    if not sizes:
        return Memory(rejected=True, sized=False) if _FAILED_ALLOCATION.search(text) else None
    needed, available = sizes
    needed = max(needed, available + 1)  # Rounding can print the two alike.
    (arguments,) = _sizes(rf"(?m)^\s*arguments\s+{_SIZE}\s*$", text) or (0,)
    outputs, aliased = _sizes(rf"Output size {_SIZE}; shares {_SIZE} with arguments", text) or (0, 0)
    temporaries = max(needed - (arguments + outputs - aliased), 0)
    return Memory(arguments, outputs, aliased, temporaries, rejected=True)


def _needed_and_available(text: str) -> tuple[int, ...]:
    """Returns the two figures in any of the TPU compiler's refusals, or nothing for another text."""
    usage = rf"TensorCore Hbm usage:? {_SIZE}, SparseCore Hbm usage:? {_SIZE}"
    if by_core := _sizes(rf"{usage}, exceeding available bytes:? {_SIZE}", text):
        tensor_core, sparse_core, available = by_core
        return tensor_core + sparse_core, available
    # The first form says "temporaries", but its figure includes the arguments and outputs.
    return (
        _sizes(rf"required for HLO temporaries \({_SIZE}\) exceeds available HBM \({_SIZE}\)", text)
        or _sizes(rf"Used {_SIZE} of {_SIZE} hbm", text)
        or _sizes(r"Allocation \(size=(\d+)\) would exceed memory \(size=(\d+)\)[^\n]*space=hbm", text)
        or _sizes(rf"Aborting compilation early[^\n]*Requires {_SIZE}, has {_SIZE} available", text)
    )


def _sizes(pattern: str, text: str) -> tuple[int, ...]:
    match = re.search(pattern, text)
    return tuple(map(_to_bytes, match.groups())) if match else ()


def _to_bytes(size: str) -> int:
    number = size.rstrip("KMGTPEiB")
    return round(float(number) * 1024 ** "BKMGTPE".index(size[len(number) :][:1] or "B"))
