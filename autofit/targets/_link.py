"""A device's host: how fast the link to it is, and how much of its memory a step may pin."""

import math
import os

import jax

from autofit._base.units import Budget, GiB, format_bytes
from autofit.targets._flags import is_true
from autofit.targets._host import host_memory_bytes
from autofit.targets._pool import GROWING_SHARE
from autofit.targets._target import Target

HOST_LIMIT_VARIABLE = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
_PREALLOCATE_VARIABLE = "XLA_PJRT_GPU_HOST_MEMORY_PREALLOCATE"
# What XLA pins for each GPU unless the limit is set: as it is needed, and all at the start.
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
    """The limit of each GPU's own pinned pool. XLA ignores a setting that is no whole number of GiB."""
    if (text := os.environ.get(HOST_LIMIT_VARIABLE, "").strip()).isdecimal():
        return int(text) * GiB
    return _DEFAULT_PREALLOCATED if _is_preallocated() else _DEFAULT_LIMIT


def host_allowance(target: Target, budget: Budget, devices: int = 1) -> int:
    """What a step on `devices` may pin in each process. For an absent device, any size stands."""
    machine = int(_PINNED_SHARE * host_memory_bytes())
    if target.platform == "gpu":
        pools = int(_certain_share() * pinned_limit()) * devices_per_process(target, devices)
        if target.attached and budget.bytes is not None:
            return min(budget.bytes, pools)
        most = min(pools, int(_certain_share() * machine)) if target.attached else pools
    else:  # A TPU sets no limit. An absent one's host is taken to have as much as a GPU may pin.
        most = machine if target.attached else _DEFAULT_LIMIT
    return int(most * (budget.fraction or 1)) if budget.bytes is None else budget.bytes


def devices_per_process(target: Target, devices: int) -> int:
    """How many of a step's `devices` share one process's host memory."""
    return min(
        devices, jax.local_device_count() if target.attached else _PER_HOST.get(target.platform, devices)
    )


def pinning_environment(target: Target, needed: int, devices: int | None = None) -> dict[str, str]:
    """What to set, if anything, for each process to pin `needed` bytes for `devices`, or for the target's."""
    each = needed / devices_per_process(target, devices or target.count or 1)
    if target.platform != "gpu" or each <= _certain_share() * pinned_limit():
        return {}
    return {HOST_LIMIT_VARIABLE: str(math.ceil(each / _certain_share() / GiB))}


def pinning_advice(target: Target, needed: int, devices: int | None = None) -> str:
    """The same in words."""
    if not (limit := pinning_environment(target, needed, devices).get(HOST_LIMIT_VARIABLE)):
        return ""
    advice = (
        f"JAX's pinned pool is sure to hold only {format_bytes(int(_certain_share() * pinned_limit()))} for "
        f"each GPU: set {HOST_LIMIT_VARIABLE}={limit} or more before it starts."
    )
    if _is_preallocated():
        return advice
    return f"{advice} With {_PREALLOCATE_VARIABLE}=true, {math.ceil(GROWING_SHARE * int(limit))} will do."


def _is_preallocated() -> bool:
    return is_true(os.environ.get(_PREALLOCATE_VARIABLE))


def _certain_share() -> float:
    return 1.0 if _is_preallocated() else GROWING_SHARE
