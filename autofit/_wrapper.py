"""A callable that stands in for a step, and keeps one executable for each signature."""

import abc
import dataclasses
import functools
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

import jax
from absl import logging

from autofit._plan import Plan
from autofit._transformed import call_transformed
from autofit.capture import Call, Captured, Step, abstract, capture
from autofit.graph import compat
from autofit.planner import Subject
from autofit.report import Report

P = ParamSpec("P")
R = TypeVar("R")


@dataclasses.dataclass
class Program:
    """One signature's plan. `lowered` is for the target, and `executable` for the arguments' devices."""

    subject: Subject
    plan: Plan
    report: Report | None = None
    lowered: jax.stages.Lowered | None = None
    executable: jax.stages.Compiled | None = None


class Wrapper(abc.ABC, Generic[P, R]):
    __name__: str

    def __init__(self, step: Callable[P, R], donate: Any = None) -> None:
        self._step = Step(step, donate)
        functools.update_wrapper(self, step, updated=())
        self._programs: list[tuple[Any, Any, list[Any], Program]] = []
        self._lock = threading.RLock()
        self._said: set[str] = set()

    @abc.abstractmethod
    def _plan(self, call: Call, captured: Captured, purpose: str) -> Program:
        """Decides what to run. `purpose` is "run", "inspect" or "transform"."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._step.enter(args, kwargs, self._run, runs=True)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """The step under its plan, lowered for the target with its compiler options. Runs nothing."""
        program = self._inspect(args, kwargs)
        if program.lowered is None:
            program.lowered = program.subject.lower(program.plan)
        return program.subject.captured.with_signature(program.lowered)

    def _inspect(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Program:
        return self._step.enter(args, kwargs, lambda *a, **k: self._program(a, k, "inspect")[1], runs=False)

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        eager = compat.is_eager()
        call, program = self._program(args, kwargs, "run" if eager else "transform")
        captured = program.subject.captured
        if not eager:
            self._say_once(
                f"autofit: {self._step.name} is called inside jax.jit or another transformation. From there "
                "autofit cannot see donation, shardings or the rest of the program, nor set compiler options, so "
                "the fit is unconfirmed. Put the decorator outermost to have it confirmed."
            )
            return captured.results(
                call_transformed(captured, program.subject.rewritten(program.plan), call.arrays)
            )
        return captured.results(self._execute(program, call))

    def _execute(self, program: Program, call: Call) -> Sequence[Any]:
        return (program.executable or self._compile_here(program))(*call.arrays)

    def _compile_here(self, program: Program) -> jax.stages.Compiled:
        subject = program.subject
        with self._lock:
            if not subject.target.attached:
                self._say_once(
                    f"autofit: the target of {self._step.name} is {subject.target}, but it is running on "
                    f"{subject.captured.devices[0].device_kind}. This is a dry run of the target's plan."
                )
                program.executable = program.executable or subject.lower_here(program.plan).compile()
            elif program.executable is None:
                program.lowered = program.lowered or subject.lower(program.plan)
                program.executable = program.lowered.compile()
            return program.executable

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            logging.warning("%s", message)

    def _find(self, call: Call, context: Any) -> Program | None:
        for entry in (programs := self._programs):
            if entry[2] == call.kinds and entry[1] == call.tree and entry[0] == context:
                if entry is not programs[0]:
                    self._programs = [entry, *(other for other in programs if other is not entry)]
                return entry[3]
        return None

    def _program(self, args: Sequence[Any], kwargs: dict[str, Any], purpose: str) -> tuple[Call, Program]:
        call, context = self._step.flatten(args, kwargs), (compat.trace_context(), purpose == "transform")
        program = self._find(call, context)
        if program is not None and (purpose != "inspect" or self._is_complete(program)):
            return call, program
        with self._lock:
            program = self._find(call, context) or self._equivalent(call, context)
            if program is None or (purpose == "inspect" and not self._is_complete(program)):
                call, captured = capture(self._step, args, kwargs)
                program = self._plan(call, captured, purpose)
            if not program.subject.captured.closed_over:
                self._programs = [(context, call.tree, call.kinds, program), *self._programs]
            return call, program

    def _is_complete(self, program: Program) -> bool:
        """Whether `program` has all that `lower` and `tune` give."""
        return True

    def _equivalent(self, call: Call, context: Any) -> Program | None:
        """A program that takes these arguments as they are, though it was made from other descriptions."""
        statics = [kind for kind in call.kinds if type(kind) is list]
        for other_context, tree, kinds, program in self._programs:
            alike = other_context == context and tree == call.tree and not context[1]
            if alike and list(map(type, kinds)) == list(map(type, call.kinds)):
                if statics == [k for k in kinds if type(k) is list] and _accepts(program, call):
                    return program
        return None


def _accepts(program: Program, call: Call) -> bool:
    captured = program.subject.captured
    compiled = program.executable.input_shardings[0] if program.executable else captured.shardings
    here = compat.single_device_sharding(captured.devices[0])
    for spec, expected, asked, given in zip(
        captured.specs, compiled, captured.in_formats, map(abstract, call.arrays)
    ):
        if (spec.shape, spec.dtype, spec.weak_type) != (given.shape, given.dtype, given.weak_type):
            return False
        if given.sharding is None:
            placed = spec.sharding is None or asked is not None
        else:
            placed = given.sharding.is_equivalent_to(expected or spec.sharding or here, given.ndim)
        if not placed:
            return False
    return True


class _Method:
    """A wrapper bound to an instance, with `tune` and `lower` bound too."""

    def __init__(self, wrapper: Wrapper, instance: Any) -> None:
        self._wrapper, self._instance = wrapper, instance
        self.__doc__, self.__wrapped__ = wrapper.__doc__, types.MethodType(wrapper, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._instance, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._wrapper, name)
        return functools.partial(found, self._instance) if name in ("tune", "lower") else found
