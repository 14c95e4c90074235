"""A device's host: how fast the link to it is, and how much of its memory a step may pin."""

import math
import os

import jax

from autofit._base.units import Budget, GiB, format_bytes
from autofit.targets._flags import is_true
from autofit.targets._host import host_memory_bytes
from autofit.targets._target import Target

HOST_LIMIT_VARIABLE = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
_PREALLOCATE_VARIABLE = "XLA_PJRT_GPU_HOST_MEMORY_PREALLOCATE"
# What XLA pins for a GPU unless the limit is set: as it is needed, and all at the start.
_DEFAULT_LIMIT, _DEFAULT_PREALLOCATED = 64 * GiB, 16 * GiB
# Nominal bytes a second, each way. A device that is not named is taken to have PCIe 4.
DEFAULT_LINK = 32e9
_LINKS = {
    15e9: ("tpu-v5e", "tpu-v5p"),
    16e9: ("t4", "v100", "tpu-v3", "tpu-v4"),
    64e9: ("h100", "h100-pcie", "h100-nvl", "h200", "b200", "rtx-5090"),
    225e9: ("gb200",),  # Two GPUs share one Grace.
    450e9: ("gh200",),
}
# The devices on one host, where none is attached to ask.
_PER_HOST = {"gpu": 8, "tpu": 4}
# The rest of a host's memory is for Python, the compiler, the input pipeline and the system.
_PINNED_SHARE = 0.75
# XLA read a loop's offloaded residuals back in the wrong order on a GPU, with no error (openxla/xla#46231).
_FIRST_SOUND_ON_GPU = (0, 11, 2)


def host_link(target: Target) -> float:
    return next((rate for rate, names in _LINKS.items() if target.name in names), DEFAULT_LINK)


def why_not_offload(target: Target) -> str:
    """Why nothing may move to this target's host, or "" if it may."""
    if target.platform == "cpu":
        return "On a cpu target, host memory is the device's own, so offloading would save nothing"
    if target.platform == "gpu" and jax.__version_info__ < _FIRST_SOUND_ON_GPU:
        return (
            f"JAX {jax.__version__} may read offloaded values back in the wrong order on a GPU, which gives "
            f"wrong gradients and no error. Upgrade to JAX {'.'.join(map(str, _FIRST_SOUND_ON_GPU))} or "
            "later to offload"
        )
    return ""


def pinned_limit() -> int:
    """What XLA will pin for a GPU in this process. It ignores a setting that is no whole number of GiB."""
    if (text := os.environ.get(HOST_LIMIT_VARIABLE, "").strip()).isdecimal():
        return int(text) * GiB
    return _DEFAULT_PREALLOCATED if is_true(os.environ.get(_PREALLOCATE_VARIABLE)) else _DEFAULT_LIMIT


def host_allowance(target: Target, budget: Budget) -> int:
    """The host memory that a step may pin in each process. For an absent device, any size stands."""
    machine = int(_PINNED_SHARE * host_memory_bytes())
    if target.platform == "gpu":
        most = min(pinned_limit(), machine) if target.attached else pinned_limit()
    else:  # A TPU sets no limit. An absent one's host is taken to have as much as a GPU may pin.
        most = machine if target.attached else _DEFAULT_LIMIT
    if budget.bytes is None:
        return int(most * (budget.fraction or 1))
    return min(budget.bytes, pinned_limit()) if target.attached and target.platform == "gpu" else budget.bytes


def devices_per_process(target: Target, devices: int) -> int:
    """How many of a step's `devices` share one process's host memory."""
    return min(
        devices, jax.local_device_count() if target.attached else _PER_HOST.get(target.platform, devices)
    )


def pinning_advice(target: Target, needed: int) -> str:
    """How to let JAX pin `needed` bytes, or "" if it already will."""
    if target.platform != "gpu" or needed <= pinned_limit():
        return ""
    return (
        f"JAX pins at most {format_bytes(pinned_limit())} for a GPU: set "
        f"{HOST_LIMIT_VARIABLE}={math.ceil(needed / GiB)} or more before it starts."
    )
