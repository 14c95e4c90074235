"""One record for each of XLA's backends: the flags that it needs, and what it does badly."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from autofit import _compat as compat


class Backend(NamedTuple):
    """What autofit must do differently on one platform.

    Attributes:
      keep_barriers: Compiler options without which XLA drops barriers, and merges or fuses through them.
      fill_late: Those without which it fills the result buffers of all loops as the step starts. A step
        with few loops is better off without them: they put each weight's gradient off.
      keep_casts: Those without which it cancels a cast down with the cast back up.
      update_in_place: Those without which it copies a stack that a loop reads and writes a layer at a time.
      only_store_on_host: Those without which it quietly does arithmetic there too, where it should fail.
      remat_pass: The name of XLA's own rematerialization pass, if it can be turned off.
      has_mixed_dots: Every dot can take 16-bit operands and give float32.
      has_mixed_convolutions: So can a convolution, without its operands being cast up and stored.
      fills_early: It makes the blanks that loops start from long before them, and shares equal ones.
      needs_channels_last: Inside a loop, only a channels-last convolution gets a fast kernel.
    """

    keep_barriers: Mapping[str, Any] = {}
    fill_late: Mapping[str, Any] = {}
    keep_casts: Mapping[str, Any] = {}
    update_in_place: Mapping[str, Any] = {}
    only_store_on_host: Mapping[str, Any] = {}
    remat_pass: str | None = None
    has_mixed_dots: bool = True
    has_mixed_convolutions: bool = True
    fills_early: bool = False
    needs_channels_last: bool = False


_NO_EXCESS_PRECISION = {"xla_allow_excess_precision": False}
_NO_HOST_COMPUTE = {"xla_disable_automatic_host_compute_offload": True}
# The CPU backend wraps a small loop in a call. This analysis then misses what the loop reads, and lets a
# result overwrite a donated argument first. So that pass is off.
_REGION_ANALYSIS = {
    "xla_cpu_copy_insertion_use_region_analysis": True,
    "xla_disable_hlo_passes": "small-while-loop-hoisting",
}

BACKENDS = {
    "cpu": Backend(
        keep_barriers=compat.CPU_KEEP_BARRIERS,
        fill_late={"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"},
        keep_casts=_NO_EXCESS_PRECISION,
        update_in_place=_REGION_ANALYSIS,
        has_mixed_dots=compat.CPU_HAS_MIXED_DOTS,
        needs_channels_last=True,
    ),
    "gpu": Backend(
        keep_casts=_NO_EXCESS_PRECISION,
        only_store_on_host=_NO_HOST_COMPUTE,
        remat_pass="rematerialization",
        has_mixed_convolutions=False,
        fills_early=True,
    ),
    "tpu": Backend(only_store_on_host=_NO_HOST_COMPUTE),
}
