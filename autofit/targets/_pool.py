"""The share of a GPU that JAX's allocator takes."""

import math
import numbers
import os
import re

from autofit._base.errors import InputError
from autofit.targets._flags import flag_value, is_true

# Newer JAX releases let the pool grow past this, but a step's temporaries are one contiguous block,
# so memory gained later cannot be counted on.
DEFAULT_FRACTION = 0.75
FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
# The CUDA context and loaded kernels live outside the pool, so it cannot have the whole card.
LARGEST_ADVISED_FRACTION = 0.95
# A pool that is not preallocated grows in regions of doubling size, which never join, and a block must lie
# within one. In a model of XLA's allocator, blocks that add up to this share of its limit always find room.
GROWING_SHARE = 0.5
PREALLOCATE_VARIABLE = "XLA_PYTHON_CLIENT_PREALLOCATE"
# The only spellings that JAX reads as "off".
_PREALLOCATE_OFF = ("false", "False", "0")

_POLICY_FLAG = "xla_gpu_memory_fraction_policy"
_ALLOCATOR = "XLA_PYTHON_CLIENT_ALLOCATOR"
_UNIFIED_MEMORY = "TF_FORCE_UNIFIED_MEMORY"


def allocator() -> str:
    """Returns the kind of allocator that JAX is told to use. "bfc" is its default, XLA's own pool."""
    kind = os.environ.get(_ALLOCATOR, "default").lower()
    return "bfc" if kind == "default" else kind


def preallocates() -> bool:
    """Returns whether JAX is left to reserve its whole pool as it starts."""
    return os.environ.get(PREALLOCATE_VARIABLE) not in _PREALLOCATE_OFF


def has_unified_memory() -> bool:
    """Returns whether the pool is paged to host memory, so that it can be larger than the card."""
    return allocator() == "bfc" and is_true(os.environ.get(_UNIFIED_MEMORY))


def fraction_setting() -> tuple[str, str | None]:
    """Returns the flag or variable that sizes the pool, and its value if it is set."""
    if allocator() == "bfc" and (policy := flag_value(_POLICY_FLAG)):
        return f"--{_POLICY_FLAG}", policy
    # JAX refuses to start a GPU if both variables are set.
    name = next((name for name in FRACTION_VARIABLES if os.environ.get(name)), FRACTION_VARIABLES[0])
    return name, os.environ.get(name) or None


def pool_fraction(mem_fraction: float | None = None) -> tuple[float, str]:
    """Returns the pool's share of the card, and where that figure comes from.

    Raises:
      InputError: If `mem_fraction` or JAX's setting is not a share of the card.
    """
    if mem_fraction is not None:
        is_number = isinstance(mem_fraction, numbers.Real) and not isinstance(mem_fraction, bool)
        if not is_number or not 0 < mem_fraction <= 1:
            raise InputError(
                f"The memory fraction {mem_fraction!r} is not a share of the card. "
                "Give a number above 0 and at most 1, such as 0.9."
            )
        return float(mem_fraction), "--mem-fraction"
    if allocator() == "platform":  # There is no pool: the driver hands out whatever is free.
        return LARGEST_ADVISED_FRACTION, f"{_ALLOCATOR}=platform"
    name, text = fraction_setting()
    fraction = DEFAULT_FRACTION if text is None else _first_reserved(name, text)
    if has_unified_memory():
        return max(fraction, 1.0), _UNIFIED_MEMORY
    return min(fraction, 1.0), "JAX's default" if text is None else name


def _first_reserved(name: str, text: str) -> float:
    """Returns the share in a setting. Of a policy that lets the pool grow, "0.8+" or "0.8-0.9", it is 0.8."""
    start = text if name in FRACTION_VARIABLES else re.sub(r"(?<=[\d.])(\+|-[\d.]+)$", "", text)
    try:
        fraction = float(start)
    except ValueError:
        fraction = math.nan
    if not 0 < fraction < math.inf:
        raise InputError(
            f"{name}={text!r} is not a share of the card. Set a number such as 0.9, or unset it."
        )
    return fraction
