"""JAX's debugging modes and Equinox's runtime errors, as they work on the untouched step.

Under `jax.debug_nans` a step donates copies, which take memory beyond its plan's. Inside another
transformation, `jax.debug_key_reuse` does not catch a later use of a key that the step was given. A step with
an `eqx.error_if` waits for its results on every call, as under Equinox.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import jax

from autofit import _compat as compat
from autofit.capture import Runner


@contextlib.contextmanager
def not_debugging() -> Iterator[None]:
    """For autofit's own work. A rewrite uses a key again on purpose, and a mask may hold infinities."""
    with jax.debug_key_reuse(False), jax.debug_nans(False), jax.debug_infs(False):
        yield


def with_checks(
    executable: jax.stages.Compiled, runner: Runner, closed: Any, has_error_if: bool
) -> Callable[..., Sequence[Any]]:
    """`runner` on `executable`, under the checks that now apply to the step whose jaxpr is `closed`."""

    def moved(*args: Any) -> Sequence[Any]:
        if compat.checks_values():  # A NaN is traced by running the step again, so only copies are donated.
            infos = jax.tree.leaves(executable.args_info)
            args = tuple(fresh_copy(x) if info.donated else x for x, info in zip(args, infos))
        return runner(executable, *args)

    run = functools.partial(compat.consuming_keys, closed, moved) if compat.checks_key_reuse() else moved
    return functools.partial(compat.raising_as_equinox, run) if has_error_if else run


def fresh_copy(x: Any) -> Any:
    """An array in the same place and layout, which can be donated in place of `x`."""
    place = x.format if compat.own_layout(x) else None
    return jax.device_put(x, place, may_alias=False) if isinstance(x, jax.Array) else x


def raise_at_source(name: str, kind: str, untouched: Callable[[], Any]) -> NoReturn:
    """After a step gave a NaN or an infinity: has JAX find the operation, in the step as it was written."""
    found = f"invalid value ({kind}) encountered in the results of {name}"
    try:
        with jax.debug_key_reuse(False):
            untouched()
    except FloatingPointError as error:
        raise error from None
    except Exception as error:
        raise FloatingPointError(
            f"{found}. JAX finds the operation by running the untouched step, and that failed with the error "
            "above. If it ran out of memory, call the step on the rows of the batch a few at a time."
        ) from error
    raise FloatingPointError(
        f"{found}, but in no operation of the untouched step. It may be an input or a constant that is "
        "returned as it is, or come of other rounding, as in bf16. `autofit check` compares the two steps."
    ) from None
