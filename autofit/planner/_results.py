"""What planning finds out, as plain records. All sizes are bytes per device."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from autofit._base.units import format_bytes
from autofit.planner._options import Option
from autofit.rewrite import Plan
from autofit.targets import Memory


def sizes_in_words(batch_size: int | None, maximized: Mapping[str, int]) -> str:
    """Such as "batch size 1 and length 131,072". It is empty outside a search."""
    others = [f"{name} {size:,}" for name, size in maximized.items()]
    return " and ".join([f"batch size {batch_size}", *others]) if batch_size else ""


@dataclasses.dataclass(frozen=True)
class Probe:
    """One plan, compiled for the target.

    Attributes:
      model_bytes: What the cost model estimated. `predicted_bytes` is that as earlier probes corrected it.
      working_bytes: The part of `model_bytes` that is temporaries.
      compile_seconds: Zero if the figure came from the cache.
      options: The compiler options that it was compiled with.
      maximized: In a search for another size than the batch's, its name and its value here.
      host_bytes: The host memory that each process pins.
      seconds: The estimated time of one step.
    """

    plan: Plan
    batch_size: int | None
    memory: Memory
    fits: bool
    model_bytes: int
    working_bytes: int
    predicted_bytes: int
    compile_seconds: float
    options: Mapping[str, Any]
    maximized: Mapping[str, int] = dataclasses.field(default_factory=dict)
    host_bytes: int = 0
    seconds: float = 0.0
    devices: int = 1

    @property
    def peak_bytes(self) -> int:
        return self.memory.total

    @property
    def option(self) -> Option:
        fixed = self.model_bytes - self.working_bytes
        return Option(self.plan, fixed, self.working_bytes, self.seconds, self.devices)

    def size(self) -> str:
        """Its memory in words. A compile that itself ran out of memory has only a guess for `peak_bytes`."""
        if not self.memory.sized:
            return "the compiler failed" if self.memory.failure else "too large to compile"
        host = f" + {format_bytes(self.host_bytes)} on the host" if self.host_bytes else ""
        return format_bytes(self.peak_bytes) + host


class Row(NamedTuple):
    """One way to train, at its largest batch. Speed is estimated unless `measured`."""

    label: str
    plan: Plan
    batch_size: int
    peak_bytes: int
    examples_per_second: float
    compiled: bool = False
    measured: bool = False


class Share(NamedTuple):
    name: str
    bytes: int


class BufferGroup(NamedTuple):
    """Buffers that one line of the user's made in like modules, and that are all alive at the peak."""

    description: str
    module: str
    source: str
    shape: str
    buffers: int
    bytes: int
    grows_with_batch: bool


@dataclasses.dataclass(frozen=True)
class Breakdown:
    """One version of a step at its peak, as the cost model sees it.

    Attributes:
      shares: Arguments, outputs, activations, gradients and scratch.
      timeline: Memory at evenly spaced points of the step's estimated time.
      batch_bytes: The part of the peak that grows with the batch.
      compiled: Whether `peak_bytes` is the compiler's figure, which the rest was then brought into line with.
    """

    peak_bytes: int
    shares: Sequence[Share]
    groups: Sequence[BufferGroup]
    timeline: Sequence[int]
    batch_bytes: int
    flops: float
    compiled: bool = False


class Weighed(NamedTuple):
    """A plan, or a part of one, with its memory and its estimated time over the untouched step's."""

    words: str
    bytes: int
    slowdown: float
    compiled: bool = False


@dataclasses.dataclass(frozen=True)
class Explanation:
    """Where the memory goes, before and after the plan. Only the arguments' sizes are not estimates.

    Attributes:
      parts: The untouched step, and then the estimate as each of the plan's techniques is added.
      weighed: Every plan that the search estimated or compiled, with the chosen one last.
    """

    arguments: Sequence[Share]
    largest_arrays: Sequence[Share]
    before: Breakdown
    after: Breakdown
    parts: Sequence[Weighed]
    weighed: Sequence[Weighed]
