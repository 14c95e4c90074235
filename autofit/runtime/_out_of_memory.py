"""When the device runs out of memory although the plan fits: something else is holding it."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax

from autofit import _compat as compat
from autofit import targets
from autofit._base.errors import DoesNotFitError
from autofit._base.units import format_bytes
from autofit.capture import Call, Captured
from autofit.graph import is_on_host
from autofit.report import Report


def is_out_of_memory(error: BaseException) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error)


def is_out_of_host_memory(error: BaseException) -> bool:
    """A tighter plan would offload more, and so be no help."""
    return "Out of host memory" in str(error)


def may_retry(captured: Captured, call: Call) -> bool:
    """Whether calling again is safe: nothing was donated, no callback can have fired, and no peer waits."""
    intact = not any(x.is_deleted() for x in call.arrays if compat.is_concrete(x))
    return intact and all(node.repeatable for node in captured.graph.nodes) and jax.process_count() == 1


def explain_host_failure(captured: Captured, report: Report) -> DoesNotFitError:
    return DoesNotFitError(
        f"{captured.name} ran out of pinned host memory, although it compiles to "
        f"{format_bytes(report.host_bytes)} of it and JAX may pin {format_bytes(targets.pinned_limit())}. "
        "Other arrays share that pool, and it grows in blocks of doubling size, which leave gaps.\n"
        f"Raise {targets.HOST_LIMIT_VARIABLE} before JAX starts, as far as the machine allows, and pass "
        "host_budget= to keep the plan well under it.",
        report.peak_bytes,
        report.budget_bytes,
    )


def explain_failure(captured: Captured, own: Sequence[Any], report: Report) -> DoesNotFitError:
    """`own` are the step's arguments and results, which its compiled figure counts."""
    device = next(d for d in captured.devices if d.process_index == jax.process_index())
    ours = set(map(id, own))
    others: Counter[str] = Counter()
    for array in jax.live_arrays(device.platform):
        if id(array) not in ours and device in array.devices() and not is_on_host(array.sharding):
            shard = array.sharding.shard_shape(array.shape)
            others[f"{array.dtype}{list(array.shape)}"] += compat.array_bytes(shard, array.dtype)
    lines = [
        f"{captured.name} ran out of memory on {device}, although it compiles to "
        f"{format_bytes(report.peak_bytes)} of a budget of {format_bytes(report.budget_bytes)}. "
        "That figure covers this step only.",
        f"Other JAX arrays hold {format_bytes(others.total())} there:",
        *(f"  {format_bytes(size):>11}  {name}" for name, size in others.most_common(5)),
    ]
    with contextlib.suppress(RuntimeError, KeyError, TypeError):
        stats = device.memory_stats()
        lines.append(
            f"The pool has {format_bytes(stats['bytes_in_use'])} in use, "
            f"of {format_bytes(stats['bytes_limit'])}."
        )
    lines.append(
        "Delete what you no longer need, or leave room with reserve=. "
        "`autofit doctor` shows other users of the card."
    )
    return DoesNotFitError("\n".join(lines), report.peak_bytes, report.budget_bytes)
