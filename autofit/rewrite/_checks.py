"""A plan's settings in their stored form, or an error that says what each may be."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

from autofit._base.checks import check_choice, check_switch, is_integer
from autofit._base.errors import InputError
from autofit.cost import REFERENCE, CostModel, Summary
from autofit.rewrite import attention, offload, remat, shard, tiles
from autofit.targets import MAX_DEVICES


def checked(name: str, value: Any) -> Any:
    return _CHECKS.get(name, check_switch)(name, value)


def _kernel(name: str, value: Any) -> bool | str:
    if isinstance(value, str):
        return check_choice("kernel", value, tuple(attention.KERNELS))
    return check_switch(name, value)


def _count(name: str, value: Any, most: int | None = None) -> int:
    if not is_integer(value) or not 1 <= value <= (most or value):
        limit = f"to {most:,}" if most else "up"
        raise InputError(f"{name} must be a whole number from 1 {limit}, not {value!r}.")
    return int(value)


def _share(name: str, value: Any, what: str = "The share to offload") -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise InputError(f"{what} is a number from 0 to 1, not {value!r}.")
    return float(value)


def _axes(name: str, value: Any) -> tuple[tuple[str, int], ...]:
    try:
        return tuple((str(path), int(axis)) for path, axis in value)
    except (TypeError, ValueError):
        raise InputError(f"A plan's {name} are (path, axis) pairs, not {value!r}.") from None


def _remat(name: str, value: Any) -> float | str:
    if isinstance(value, str):
        return check_choice("remat setting", value, ("max", *remat.NAMES))
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) <= 1:
        raise InputError(
            f"remat must be None, a name such as 'blocks' or 'dots_saveable', or the share of "
            f"working memory to keep, above 0 and at most 1. Got {value!r}."
        )
    return float(value)


def _device(name: str, value: Any) -> Summary:
    try:
        return CostModel.from_summary(value).summary
    except (TypeError, ValueError):
        raise InputError(
            f"{name} is a platform, its float32 and bf16 TFLOP/s and its GB/s, such as "
            f"{REFERENCE.summary!r}. Got {value!r}."
        ) from None


def _by_kind(kinds: Sequence[str], check: Callable[[str, Any], Any], off: int) -> Callable[[str, Any], Any]:
    """For a mapping from some of `kinds` to numbers, of which `off` asks for nothing."""

    def pairs(name: str, value: Any) -> tuple[tuple[str, Any], ...]:
        try:
            given = dict(value)
        except (TypeError, ValueError):
            raise InputError(
                f"{name} maps each kind to a number, such as {{{kinds[0]!r}: {off + 1}}}. Got {value!r}."
            ) from None
        given = {check_choice(f"kind in {name}", kind, kinds): check(name, n) for kind, n in given.items()}
        return tuple((kind, given[kind]) for kind in kinds if given.get(kind, off) != off)

    return pairs


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "microbatches": _count,
    "table_tiles": _count,
    "remat": _remat,
    "batch_axes": _axes,
    "remat_for": _device,
    "tiles": _by_kind(tiles.KINDS, _count, off=1),
    "shard": lambda name, value: check_choice("last thing to shard", value, shard.RUNGS),
    "shard_devices": lambda name, value: _count(name, value, MAX_DEVICES),
    "shard_sequence": lambda name, value: _count(name, value, MAX_DEVICES),
    "shard_batch_axes": _axes,
    "offload": _by_kind(offload.KINDS, _share, off=0),
    "offload_residuals": _share,
    "kernels": _kernel,
    "slabs": _count,
    "slab_memory": lambda name, value: _share(name, value, name),
    "residuals": lambda name, value: check_choice(name, value, tuple(offload.KEPT)),
}
