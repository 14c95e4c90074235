"""Compiling plans for the target, and keeping what comes back."""

import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

from autofit import _compat as compat
from autofit._base.errors import AutofitError, TargetError
from autofit._base.log import say
from autofit.planner import _cache
from autofit.planner._calibration import Calibration
from autofit.planner._options import Option, Room
from autofit.planner._peers import Peers
from autofit.planner._results import Probe, sizes_in_words
from autofit.planner._step import TargetedStep
from autofit.rewrite import Plan, offloads
from autofit.targets import Memory, compile_rounds, measure, measure_apart

# Told of each compile as it starts, with None, and of each probe.
Progress = Callable[[Plan, TargetedStep, Probe | None], None]

# A compile that ran out of memory gives no figure. The plan is taken to be at least this far over the budget.
_OVER_WHEN_UNSIZED = 1.25
# How many of the latest compiles the estimates are corrected by.
_REMEMBERED = 16


def say_what_compiles(plan: Plan, step: TargetedStep, probe: Probe | None) -> None:
    if probe is None:
        sizes = f" at {sizes_in_words(step.batch_size, step.maximized)}" if step.batch_size else ""
        say(f"compiling {step.captured.name}{sizes} for {step.target}: {plan.describe()}", logging.INFO)


@dataclasses.dataclass
class Built:
    lowered: jax.stages.Lowered
    compiled: jax.stages.Compiled | None


class Prober:
    """The compiles of one tuning run. `earlier` are probes of the same step at other shapes.

    Attributes:
      calibration: What the compiles so far say of the estimates.
      extra_options: What the compiler turned out to need, for want of a device.
    """

    def __init__(
        self,
        budget: int,
        peers: Peers | None = None,
        earlier: Sequence[Probe] = (),
        progress: Progress = say_what_compiles,
    ) -> None:
        self.budget, self.peers, self.earlier, self.progress = budget, peers or Peers(), earlier, progress
        self.probes: list[Probe] = []
        self.compiles = 0
        self.compile_seconds = 0.0
        self.extra_options: dict[str, Any] = {}
        self._built: dict[tuple[TargetedStep, Plan], Built] = {}
        self._measured: dict[Any, dict[str, Any]] = {}  # This run's own figures, which outrank the cache's.
        self._calibrate()

    def room(self, step: TargetedStep, chance: float, calibration: Calibration | None = None) -> Room:
        """The estimated working memory with which a plan would fit the budget, with that `chance`."""

        @functools.cache
        def room(plan: Plan) -> float:
            return (calibration or self.calibration).room(
                Option.filling(step.costing, plan, self.budget), self.budget, chance
            )

        return room

    def probes_of(self, step: TargetedStep) -> dict[Plan, Probe]:
        """The latest for each plan. A search has those of other sizes too."""
        sizes = step.batch_size, step.maximized
        return {probe.plan: probe for probe in self.probes if (probe.batch_size, probe.maximized) == sizes}

    def _calibrate(self) -> None:
        latest = {probe.option: probe for probe in (*self.earlier, *self.probes) if not probe.memory.failure}
        self.calibration = Calibration(
            [(option, p.peak_bytes) for option, p in latest.items()][-_REMEMBERED:]
        )

    def probe(self, step: TargetedStep, plan: Plan, fresh: bool = False) -> Probe:
        """The compiler's figure for `plan`. Unless `fresh`, one from the cache will do."""
        option = Option.of(step.costing, plan)
        predicted, spent = int(self.calibration.bytes(option)), self.compile_seconds
        memory = self._compiled(step, plan, fresh)
        if not memory.sized:
            guess = max(predicted, int(_OVER_WHEN_UNSIZED * self.budget))
            memory = dataclasses.replace(memory, temporaries=guess)
        host_bytes = step.costing.per_process(plan, memory.host)
        # What the user's own step keeps on the host is no reason to refuse it.
        host_is_short = offloads(plan) and host_bytes > step.costing.host_limit_for(plan)
        probe = Probe(
            plan=plan,
            batch_size=step.batch_size,
            memory=memory,
            fits=memory.total <= self.budget and not memory.rejected and not host_is_short,
            model_bytes=int(option.bytes),
            working_bytes=int(option.working),
            predicted_bytes=predicted,
            compile_seconds=self.compile_seconds - spent,
            options=step.lowering.options(plan, step.target.platform) | self.extra_options,
            maximized=step.maximized,
            host_bytes=host_bytes,
            seconds=option.seconds,
            devices=option.devices,
        )
        self.probes.append(probe)
        self._calibrate()
        if not probe.fits:
            self._built.pop((step, plan), None)
        self.progress(plan, step, probe)
        return probe

    def built(self, step: TargetedStep, plan: Plan) -> Built | None:
        """The executable behind a probe that fitted, unless its figure came from the cache."""
        return self._built.get((step, plan))

    def _compiled(self, step: TargetedStep, plan: Plan, fresh: bool) -> Memory:
        try:
            entry = self._entry(step, plan, fresh)
        except TargetError as error:
            if not offloads(plan):
                raise
            return Memory(rejected=True, sized=False, failure=str(error).splitlines()[0])
        self.extra_options = entry["extra_options"]
        return Memory(**entry["memory"])

    def _entry(self, step: TargetedStep, plan: Plan, fresh: bool) -> dict[str, Any]:
        """A figure is kept under all that reaches the compiler, so nothing can be left out of its key."""
        start, lowered = time.perf_counter(), list[jax.stages.Lowered]()
        self.peers.together(lambda: lowered.append(self._lower(step, plan)))
        target, constants = step.target, step.costing.boundary(plan).constant_bytes
        key = (
            "probe",
            compat.digest(lowered[0]),
            constants,
            target.name,
            target.attached,
            target.capacity_bytes,
        )
        entry = None if fresh else self.peers.common(self._measured.get(key) or _cache.load(key))
        if entry is None:
            self.progress(plan, step, None)
            entry = self._measured[key] = self._agreed(step, plan, lowered[0])
            if entry["memory"]["sized"]:  # Other users of the card may be why it ran out.
                _cache.store(key, entry)
            self.compiles += 1
            self.compile_seconds += time.perf_counter() - start
        memory = step.costing.boundary(plan).with_unread(Memory(**entry["memory"]), lowered[0])
        return entry | {"memory": dataclasses.asdict(memory)}

    def _agreed(self, step: TargetedStep, plan: Plan, lowered: jax.stages.Lowered) -> dict[str, Any]:
        """The worst of the processes' figures, in the last round or the first that is over the budget."""

        def measured(options: dict[str, Any]) -> dict[str, Any]:
            return self._measure(step, plan, self._lower(step, plan, **options) if options else lowered)

        for options in compile_rounds(step.target.platform, self.peers.processes):
            entries = self.peers.together(functools.partial(measured, options))
            entry = max(entries, key=lambda found: _severity(Memory(**found["memory"])))
            if (memory := Memory(**entry["memory"])).rejected or memory.total > self.budget:
                break
        return entry

    def _lower(self, step: TargetedStep, plan: Plan, **options: Any) -> jax.stages.Lowered:
        try:
            return step.lower(plan, self.extra_options | options)
        except AutofitError:
            raise
        except _COMPILER_ERRORS as error:
            raise _failure(step, plan, error) from error

    def _measure(self, step: TargetedStep, plan: Plan, lowered: jax.stages.Lowered) -> dict[str, Any]:
        embedded = step.costing.boundary(plan).constant_bytes - compat.constant_argument_bytes(lowered)
        try:
            with compat.eagerly():
                compile_it = (
                    functools.partial(measure_apart, target=step.target) if offloads(plan) else measure
                )
                memory, compiled = compile_it(lowered, constant_bytes=max(embedded, 0))
        except _COMPILER_ERRORS as error:
            fallback = step.target.fallback_options(error)
            if not fallback or fallback.items() <= self.extra_options.items():
                raise _failure(step, plan, error) from error
            self.extra_options = self.extra_options | fallback
            return self._measure(step, plan, self._lower(step, plan))
        self._built[step, plan] = Built(lowered, compiled)
        return {"memory": dataclasses.asdict(memory), "extra_options": self.extra_options}


_COMPILER_ERRORS = (RuntimeError, SystemError, NotImplementedError, ValueError)


def _severity(memory: Memory) -> tuple[bool, int]:
    """A compile that one process's compiler refused is refused for all."""
    return memory.rejected, memory.total


def _failure(step: TargetedStep, plan: Plan, error: Exception) -> TargetError:
    advice = "Try another target" if step.target.attached else "Tune on the device itself"
    return TargetError(
        f"The {step.target} compiler failed on the step ({plan.describe()}): {str(error)[:600]}\n"
        f"{advice}, or check that it compiles without autofit. Finished compiles are cached."
    )
