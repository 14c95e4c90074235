"""A callable that stands in for a step, and runs it under the plans that its source chooses."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

import jax

from autofit import _compat as compat
from autofit._base.errors import InputError
from autofit._base.log import say
from autofit.capture import Arrangement, Call, Step, traced_with_signature, with_signature
from autofit.report import Report, in_shardings
from autofit.rewrite import Plan
from autofit.runtime._choice import Choice, PlanSource
from autofit.runtime._debugging import raise_at_source, with_checks
from autofit.runtime._dispatch import Bound, Dispatcher
from autofit.runtime._out_of_memory import (
    explain_failure,
    explain_host_failure,
    is_out_of_host_memory,
    is_out_of_memory,
    may_retry,
)
from autofit.runtime._shortcut import Shortcut

P = ParamSpec("P")
R = TypeVar("R")

# Each retry costs a tuning, and after three the fault is unlikely to be this step's.
_RETRIES = 3
_PGLE_PLATFORMS = ("gpu",)
_TAKE_ARGUMENTS = ("tune", "lower", "trace", "eval_shape")


class Wrapper(Generic[P, R]):
    """What `fit_memory`, `apply` and a tuned config give: use it as a `jax.jit`, or call `tune`.

    Attributes:
      plan: From `apply` and a tuned config, the plan that was given.
      settings: The keywords that it was made with, as they were given. `search` starts from them.
      tuned_from: From a tuned config, the config that it was searched on.
    """

    __name__: str
    plan: Plan
    settings: dict[str, Any]
    tuned_from: Any

    def __init__(
        self, step: Callable[P, R], source: PlanSource, donate: Any = None, is_initialiser: bool = False
    ) -> None:
        self._step = Step(step, donate, is_initialiser)
        functools.update_wrapper(self, step, updated=())
        # `functools.wraps`, as in `nnx.cached_partial`, sees only these, and not what `__getattr__` finds.
        if compat.is_nnx_jit(step) or inspect.isfunction(step):
            vars(self).update({name: x for name, x in vars(step).items() if _is_passed_on(name)})
        self.__name__ = self._step.name
        self._untouched = step
        self._raises_as_equinox = self._step.is_bare or compat.is_filter_jit(self._step.fn)
        self._say_once = functools.partial(_say_once, set())  # No cycle delays freeing executables.
        self._dispatcher = Dispatcher(self._step, source, self._say_once)
        self._shortcut = Shortcut(self._step, self._dispatcher)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if compat.is_jit_disabled():
            return self._untouched(*args, **kwargs)
        try:
            return self._step.enter(args, kwargs, self._run, runs=True)
        except compat.InvalidValueError as error:
            kind = error.ty
        raise_at_source(self._step.name, kind, lambda: self._step.run_eagerly(args, kwargs))

    def __getattr__(self, name: str) -> Any:
        """The step's own attributes, such as `jitted_fn` of an `nnx.jit`, or `func` of a `partial`."""
        if name.startswith("__") or name in Wrapper.__annotations__ or "_untouched" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._untouched, name)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        is_bound = isinstance(self._untouched, functools.partial | types.MethodType)
        binds = not is_bound and hasattr(type(self._untouched), "__get__")
        return _Method(self, instance) if binds and instance is not None else self

    def __deepcopy__(self, memo: Any) -> "Wrapper[P, R]":
        return self  # As for any function.

    def tune(self, /, *args: Any, **kwargs: Any) -> Report:
        """Chooses the plan for these arguments, which may be `ShapeDtypeStruct`s.

        It runs nothing, unless `measure` is set.

        Raises:
          DoesNotFitError: If no plan fits the budget.
        """
        call, bound = self._inspect(args, kwargs, self._dispatcher.to_tune)
        choice = bound.variant.choice
        if choice.report is None:
            raise InputError(
                f"{self._step.name} was given its plan by `apply`, so there is nothing to tune. Use "
                "`fit_memory`, or `.lower(...).compile().memory_analysis()` for this plan's memory."
            )
        arranged = functools.partial(in_shardings, choice.targeted, choice.plan, Arrangement(args, call))
        return dataclasses.replace(choice.report, _in_shardings=functools.cache(arranged))

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """The step under its plan, lowered for the target with its compiler options. Runs nothing."""
        call, bound = self._inspect(args, kwargs, self._dispatcher.to_lower)
        choice = bound.variant.choice
        return with_signature(self._step, call, bound.results, choice.lower(), choice.runner)

    def trace(self, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """The step under its plan, as a jaxpr. Its `lower()` gives what `lower` does. Runs nothing."""
        call, bound = self._inspect(args, kwargs, self._dispatcher.to_lower)
        choice = bound.variant.choice
        return traced_with_signature(
            self._step, call, bound.results, choice.trace(), choice.lower, choice.runner
        )

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """The types of the step's results. Neither plans nor compiles."""
        return self._dispatcher.result_types(args, kwargs)

    def clear_cache(self) -> None:
        """Forgets the step's traces and executables. The next call traces its Python code again."""
        compat.clear_traces(self._step.fn)
        compat.clear_traces(self._step.pure)
        self._dispatcher.clear()
        self._shortcut.close()

    def _inspect(
        self, args: Sequence[Any], kwargs: dict[str, Any], bind: Callable[[Call], Bound]
    ) -> tuple[Call, Bound]:
        def handler(*args: Any, **kwargs: Any) -> tuple[Call, Bound]:
            call = self._step.flatten(args, kwargs)
            bound = bind(call)
            self._shortcut.close()  # A measured choice may have taken the place of the one that it runs.
            return call, bound

        return self._step.enter(args, kwargs, handler, runs=False)

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        if compat.is_eager():
            return self._run_eagerly(args, kwargs)
        bound = self._dispatcher.to_run(call := self._step.flatten(args, kwargs), is_nested=True)
        self._say_once(
            f"{self._step.name} is called inside jax.jit or another transformation. From there autofit "
            "cannot see donation, shardings or the rest of the program, nor move arguments or set compiler "
            "options, so the fit is unconfirmed. Put the decorator outermost to have it confirmed."
        )
        return bound.results(bound.variant.choice.transformable(*call.arrays, *bound.extra))

    def _run_eagerly(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            if (results := self._shortcut(args, kwargs)) is not compat.NOT_RUN:
                return results
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            call = self._step.flatten(args, kwargs)
            if not self._tighten(call, (), self._dispatcher.to_run(call, is_nested=False), error, _RETRIES):
                raise
        return self._run_compiled(self._step.flatten(args, kwargs))

    def _run_compiled(self, call: Call, retries: int = _RETRIES) -> Any:
        bound = self._dispatcher.to_run(call, is_nested=False)
        choice = bound.variant.choice
        if is_early := choice.is_watched:
            self._prepare(choice)
        if waits := is_early and choice.promise is not None:
            # An error in the arguments is an earlier computation's, and no plan would mend it.
            jax.block_until_ready([x for x in call.arrays if compat.is_concrete(x)])
        outputs: Sequence[Any] = ()
        try:
            has_error_if = self._raises_as_equinox and choice.has_error_if
            run = with_checks(choice.compile(), choice.runner, bound.variant.template.closed, has_error_if)
            outputs = run(*call.arrays, *bound.extra)
            if waits:
                jax.block_until_ready(outputs)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if self._tighten(call, outputs, bound, error, retries):
                outputs = ()  # A retry needs their room.
                retries -= 1
            # The executable checks layouts before it runs, so the usual call need not read them.
            elif not (isinstance(error, ValueError) and self._dispatcher.notice_layouts(call)):
                raise
        else:
            choice.finished_calls += is_early
            self._shortcut.open(call, bound)
            return bound.results(outputs)
        return self._run_compiled(call, retries)

    def _tighten(
        self, call: Call, outputs: Sequence[Any], bound: Bound, error: Exception, retries: int
    ) -> bool:
        """Whether the device ran out of memory. If so, it takes a smaller plan, or explains the failure."""
        captured, report = bound.variant.choice.captured, bound.variant.choice.promise
        if report is None or not is_out_of_memory(error):
            return False
        self._shortcut.close()
        if is_out_of_host_memory(error):
            raise explain_host_failure(captured, report) from error
        failure = explain_failure(captured, [*call.arrays, *outputs], report)
        if not (
            retries
            and may_retry(captured, call)
            and self._dispatcher.tighten(call, bound.variant, report.peak_bytes)
        ):
            raise failure from error
        say(f"{failure}\nRetrying with a tighter plan.")
        return True

    def _prepare(self, choice: Choice) -> None:
        """Compiles `choice`, and says how running it differs from running the step."""
        name, device = self._step.name, choice.captured.devices[0]
        with self._dispatcher.lock:
            if self._step.bare:
                self._say_once(
                    f"{name} was not under jax.jit, and is now compiled. As under jax.jit, the attributes, "
                    "globals and closures that it reads are frozen when it is traced. Pass what changes as "
                    "an argument."
                )
            if not choice.target.attached:
                self._say_once(
                    f"the target of {name} is {choice.target}, but it is running on {device.device_kind}. "
                    "This is a dry run of the target's plan."
                )
            if device.platform in _PGLE_PLATFORMS and compat.wants_auto_pgle():
                self._say_once(
                    f"jax_enable_pgle has no effect on {name}. autofit runs the executable that it compiled "
                    "ahead of time, and JAX profiles and recompiles only calls of jax.jit. To use a profile, "
                    "collect one and set --xla_gpu_pgle_profile_file_or_directory_path in XLA_FLAGS."
                )
            choice.compile()


def _is_passed_on(name: str) -> bool:
    return not (name.startswith("_") or hasattr(Wrapper, name) or name in Wrapper.__annotations__)


def _say_once(said: set[str], message: str) -> None:
    if message not in said:
        said.add(message)
        say(message)


class _Method:
    """A wrapper bound to an instance, with `tune`, `lower` and their like bound too."""

    def __init__(self, wrapper: Wrapper, instance: Any) -> None:
        self._wrapper, self._instance = wrapper, instance
        self.__doc__, self.__wrapped__ = wrapper.__doc__, types.MethodType(wrapper, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._instance, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._wrapper, name)
        return functools.partial(found, self._instance) if name in _TAKE_ARGUMENTS else found
