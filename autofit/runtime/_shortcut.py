"""Later calls that need nothing but their executable go to it through the dispatcher of `jax.jit`.

In Python, telling calls apart costs a tenth as much again as JAX's whole call.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from autofit import _compat as compat
from autofit.capture import Call, Step
from autofit.runtime._dispatch import Bound, Dispatcher


class Shortcut:
    def __init__(self, step: Step, dispatcher: Dispatcher) -> None:
        self._step, self._dispatcher = step, dispatcher
        self._dispatch: Callable[..., Any] | None = None
        self._epoch: object = None

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The step's results, or `NOT_RUN`."""
        if (dispatch := self._dispatch) is None or compat.checks_values() or compat.checks_key_reuse():
            return compat.NOT_RUN
        if self._epoch is not compat.traces_epoch():
            self.close()
            return compat.NOT_RUN
        return dispatch(*args, **kwargs)

    def open(self, call: Call, bound: Bound) -> None:
        """After a call that ran, if others like it could take the shortcut."""
        if self._dispatch is None and self._step.reads_calls_as_jit and _direct(call, bound):
            look_up = functools.partial(_look_up, self._step, self._dispatcher)  # No cycle through `self`.
            self._epoch, self._dispatch = compat.traces_epoch(), compat.dispatcher(self._step.name, look_up)

    def close(self) -> None:
        """Forgets every executable."""
        self._dispatch = None


def _look_up(step: Step, dispatcher: Dispatcher, /, *args: Any, **kwargs: Any) -> compat.DirectCall | None:
    dispatcher.notice_layouts(call := step.flatten(args, kwargs))
    bound = dispatcher.known(call, is_nested=False)
    return bound and _direct(call, bound)


def _direct(call: Call, bound: Bound) -> compat.DirectCall | None:
    choice, executable = bound.variant.choice, bound.variant.choice.executable
    if len(call.arrays) < len(call.leaves):  # A constant here, such as an `IntEnum`, is any number to JAX.
        return None
    if choice.is_watched or bound.extra or bound.results.statics or choice.captured.unchanged:
        return None
    if executable is None or not compat.is_dispatched(executable) or choice.mover.astray(call.arrays):
        return None
    return compat.DirectCall(executable, call.arrays, bound.results.tree)
