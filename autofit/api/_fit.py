"""`fit_memory`: a step that tunes itself for each signature."""

import dataclasses
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, overload

import jax

from autofit import _compat as compat
from autofit._base.checks import check_switch
from autofit._base.errors import DoesNotFitError, InputError
from autofit._base.log import say
from autofit._base.units import format_bytes
from autofit.api._advice import with_advice
from autofit.api._corrected import with_corrected_times
from autofit.capture import Captured
from autofit.planner import (
    Objective,
    Peers,
    Placement,
    Precision,
    Probe,
    Prober,
    Refusal,
    Settings,
    TargetedStep,
    faster_by_donation,
    likeliest,
    tune,
)
from autofit.report import summarise
from autofit.rewrite import Plan
from autofit.runtime import Choice, PlanSource, Request, Wrapper, race

P = ParamSpec("P")
R = TypeVar("R")
# More signatures than training, evaluation and their short last batches account for.
_MANY_TUNINGS = 8
# The share of a failed plan's memory to try next. Three retries then free about 40%.
_TIGHTER = 0.85
# A step that must go over its budget to run at all takes at most this factor of the least that it can.
_SPARE = 1.05


class Tuner(PlanSource):
    """Searches for the fastest plan that fits.

    With `only_budget`, a refusal advises no other setting. With `times`, the best few plans are run.
    """

    def __init__(self, settings: Settings, only_budget: bool = False, times: bool = False) -> None:
        self._settings, self._only_budget, self._times = settings, only_budget, times
        self._chosen: dict[Any, Plan] = {}  # By graph, so that each device's thread finds the same plan.
        self._probes: list[Probe] = []
        self._has_advised = False
        self._by_size: dict[float, Probe] = {}  # The choices, by the untouched step's working memory.
        self._ceiling: int | None = None  # Lowered when the device runs out of memory despite a plan.

    def choose(self, request: Request) -> Choice:
        return self.measure(request)

    def measure(self, request: Request) -> Choice:
        try:
            return self._tuned(request)
        except Refusal as refusal:
            raise with_advice(refusal, request, self._only_budget) from None

    def _tuned(self, request: Request) -> Choice:
        start, settings, captured = time.perf_counter(), self._settings, request.captured
        spread = _devices_around(captured) if request.is_nested else 0
        # Inside a transformation, the function around the step decides where arrays live.
        targeted = request.on(settings.replace(placement="keep") if request.is_nested else settings)
        if self._times and not targeted.target.attached:
            raise InputError(
                f"measure=True runs {captured.name} on its target, but no {targeted.target} is attached. "
                "Drop it, or the target."
            )
        if self._times and request.is_nested:
            request.say_once(
                f"{captured.name} is not timed, because it is called inside jax.jit or another "
                "transformation. Estimates chose its plan."
            )
        devices = targeted.devices() if jax.process_count() > 1 else captured.devices
        peers = Peers(jax.devices() if spread > jax.local_device_count() else devices)
        budget, last_resort = map(min, zip(*peers.together(lambda: self._budgets(targeted))))
        prober = Prober(budget, peers, self._probes)
        if spread:  # The step cannot be compiled apart from the program around it.
            plan = likeliest(targeted, prober)
            self._record(
                request, plan, f"{captured.name} on {targeted.target}: {plan.describe()} (estimated)"
            )
            return Choice(targeted, plan)

        known = self._known_plan(request, targeted)
        size = targeted.costing.estimate(Plan()).working
        try:
            probe = tune(targeted, prober, executable=True, known=known, larger=self._next_larger(size))
        except DoesNotFitError as error:
            if error.least_bytes > last_resort or last_resort == budget:
                raise
            prober.budget = (
                min(last_resort, int(_SPARE * error.least_bytes)) if prober.probes else last_resort
            )
            probe = tune(targeted, prober, executable=True)
            request.say_once(
                f"no plan for {captured.name} fits the budget of {format_bytes(budget)}, so it gets "
                f"{format_bytes(prober.budget)} of what plain jax.jit could use. That leaves no margin."
            )
        result = None
        # A plan that this step already has is not put in doubt again, nor is a retry for lack of memory.
        if self._times and not request.is_nested and peers.common(known is None):
            result = race(targeted, prober, probe, request.call.arrays)
            probe = result.probe
        self._by_size[size] = probe
        advice = self._on_donation(request, targeted, prober, probe)
        report = summarise(targeted, probe, prober, time.perf_counter() - start)
        if advice:
            report = dataclasses.replace(report, notes=(*report.notes, advice))
        for note in (*report.notes, *([result.note] if result and not result.seconds else [])):
            request.say_once(note)
        if result:
            report = dataclasses.replace(report, notes=(*report.notes, result.note))
        report = with_corrected_times(report, targeted, result.seconds.get(probe.plan) if result else None)
        self._record(request, probe.plan, report.headline())
        self._probes += prober.probes
        built = prober.built(targeted, probe.plan)
        assert built is not None
        return Choice(
            targeted, probe.plan, report, built.lowered, built.compiled if targeted.target.attached else None
        )

    def tighten(self, request: Request, peak_bytes: int) -> Choice | None:
        self._ceiling = int(_TIGHTER * peak_bytes)
        try:
            return self._tuned(request)
        except DoesNotFitError:
            self._ceiling = None
            return None

    def _known_plan(self, request: Request, targeted: TargetedStep) -> Plan | None:
        return self._chosen.get(request.captured.fingerprint, request.likely)

    def _next_larger(self, size: float) -> Probe | None:
        """The choice for the nearest call that was no smaller. Plans to be timed are searched afresh."""
        sizes = [other for other in self._by_size if other >= size]
        return self._by_size[min(sizes)] if sizes and not self._times else None

    def _on_donation(self, request: Request, targeted: TargetedStep, prober: Prober, probe: Probe) -> str:
        """It is given once, and only where `donate` would have an effect."""
        if request.is_nested or self._only_budget or self._has_advised:
            return ""
        advice = faster_by_donation(targeted, prober, probe, sorted(request.step.donated))
        self._has_advised = bool(advice)
        return advice

    def _budgets(self, targeted: TargetedStep) -> list[int]:
        """What the step should fit in, and what it may take rather than be refused."""
        allowance = self._settings.allowance(targeted.target)
        return [min(size, self._ceiling or size) for size in (allowance.bytes, allowance.last_resort_bytes)]

    def _record(self, request: Request, plan: Plan, headline: str) -> None:
        fingerprint = request.captured.fingerprint
        if self._chosen.get(fingerprint, request.likely) != plan:
            say(headline, logging.INFO)
        self._chosen[fingerprint] = plan
        if len(self._chosen) >= _MANY_TUNINGS:
            request.say_once(
                f"{request.captured.name} has been tuned for {_MANY_TUNINGS} different signatures, and each "
                "costs compiles. Pad the inputs to a few fixed shapes, and pass changing numbers as arrays."
            )


def _devices_around(captured: Captured) -> int:
    """The size of the mesh that a transformation holds the step's inputs on, or 0 if there is none."""
    meshes = [v.aval.sharding.mesh for v in captured.graph.inputs if hasattr(v.aval, "sharding")]
    sizes = [mesh.size for mesh in (*meshes, jax.sharding.get_abstract_mesh()) if not mesh.empty]
    return max(sizes, default=int(compat.has_named_axes()))


@overload
def fit_memory(step: Callable[P, R], /, budget: int | str = "auto", **settings: Any) -> Wrapper[P, R]: ...
@overload
def fit_memory(
    budget: int | str = "auto",
    *,
    target: str = "auto",
    precision: Precision = "exact",
    donate: int | str | Sequence[int | str] | None = None,
    reserve: int | str = 0,
    batch_axes: Any = None,
    independent_rows: bool = False,
    kernels: bool = True,
    placement: Placement = "keep",
    host_budget: int | str = "auto",
    objective: Objective = "fit",
    measure: bool = False,
) -> Callable[[Callable[P, R]], Wrapper[P, R]]: ...
def fit_memory(  # type: ignore[misc]
    step: Any = "auto",
    /,
    budget: Any = "auto",
    *,
    target: str = "auto",
    precision: Precision = "exact",
    donate: Any = None,
    reserve: int | str = 0,
    batch_axes: Any = None,
    independent_rows: bool = False,
    kernels: bool = True,
    placement: Placement = "keep",
    host_budget: int | str = "auto",
    objective: Objective = "fit",
    measure: bool = False,
) -> Any:
    """Makes a training step fit in memory, with the fastest plan that the target's compiler confirms.

    Put it above `jax.jit`, `pmap`, `nnx.jit` or `eqx.filter_jit`, or on a bare function. The step tunes
    once for each signature of its arguments, and by default one that already fits is left as it is.

    Args:
      step: Leave it out to get a decorator. The budget may then come first.
      budget: Memory per device: bytes, a size such as "80GiB", a share such as "90%", or "auto".
      target: "auto" for the attached device, "cpu", or a name such as "h100" or "tpu-v5e:64".
      precision: "exact" keeps results equal up to rounding. "allow-bf16" lets the planner use bfloat16,
        and "bf16" makes it.
      donate: Positions or names of further arguments to donate. The caller's arrays are then deleted.
      reserve: Memory to leave free for everything other than this step.
      batch_axes: The axis to split, like `vmap`'s `in_axes` or by name, as in `{"batch": 0}`. By default
        autofit picks one.
      independent_rows: Your word that calls which autofit cannot see into, such as `pure_callback` and
        `ffi_call`, treat examples independently, so that they can be split. `autofit check` tests it.
      kernels: Whether the planner may run 16-bit attention in a fused kernel, such as cuDNN's.
      placement: Where arrays may live. "keep" leaves them where they are. "allow-shard" lets the planner
        spread the batch and the state over the target's devices, "allow-offload" lets it use host memory,
        and "allow-any" both. Values stay exact, and results come back where the plan keeps them.
      host_budget: Pinned host memory per process, spelt like `budget`.
      objective: "fit" leaves a step that fits as it is. "throughput" gives the fastest plan within the budget
        even then, and may drop the step's own checkpoints.
      measure: Time the best few plans on the attached device, on scratch copies, and keep the fastest.
        A step with effects is not timed, nor one whose copies do not fit.

    Raises:
      DoesNotFitError: At the first call, if no plan fits.
    """
    if not callable(step) and budget == "auto":
        budget = step
    elif not callable(step) and step != "auto":
        raise InputError(f"fit_memory takes a step and one budget, but was given {step!r} and {budget!r}.")
    settings = Settings.among(locals())
    check_switch("measure", measure)

    def decorate(step: Callable[P, R]) -> Wrapper[P, R]:
        wrapper = Wrapper(step, Tuner(settings, times=measure), donate)
        wrapper.settings = settings.given()
        return wrapper

    return decorate(step) if callable(step) else decorate
