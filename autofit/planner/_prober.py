"""Compiling plans for the target, and correcting the cost model by what comes back."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

from autofit import _compat as compat
from autofit._base.errors import AutofitError, TargetError
from autofit.planner import _cache
from autofit.planner._peers import Peers
from autofit.planner._results import Probe
from autofit.planner._step import TargetedStep
from autofit.rewrite import Plan, Room, in_use, offloads, visible_part
from autofit.targets import BACKENDS, Kernels, Memory, compile_rounds, measure, measure_apart, read_kernels

# Told of each probe twice: what is about to be compiled, with None, and then its result.
Progress = Callable[[Plan, TargetedStep, Probe | None], None]

# A compile that ran out of memory gives no figure. The plan is taken to be at least this far over the budget.
_OVER_WHEN_UNSIZED = 1.25
# However small the temporaries compile to, the next plan is not believed to take under this share.
_LEAST_CORRECTION = 0.05
# No published step's time is corrected by more than 1.41x. What is over this is put down to the plan itself.
_MOST_SHARED_CORRECTION = 1.5


@dataclasses.dataclass
class Built:
    lowered: jax.stages.Lowered
    compiled: jax.stages.Compiled | None


class Prober:
    """The compiles of one tuning run. `earlier` are probes of the same step at other shapes.

    Attributes:
      extra_options: What the compiler turned out to need, for want of a device.
    """

    def __init__(
        self,
        budget: int,
        peers: Peers | None = None,
        earlier: Sequence[Probe] = (),
        progress: Progress | None = None,
    ) -> None:
        self.budget, self.peers, self.earlier, self.progress = budget, peers or Peers(), earlier, progress
        self.probes: list[Probe] = []
        self.compiles = 0
        self.compile_seconds = 0.0
        self.extra_options: dict[str, Any] = {}
        self._built: dict[tuple[TargetedStep, Plan], Built] = {}
        self._measured: dict[Any, dict[str, Any]] = {}  # This run's own figures, which outrank the cache's.

    def correction(self, plan: Plan, working: float) -> float:
        """Compiled over estimated working memory, for the probe that is most like this one."""
        techniques = set(in_use(plan))

        def distance(probe: Probe) -> float:
            unlike = len(techniques.symmetric_difference(in_use(probe.plan)))
            return abs(math.log((probe.working_bytes + 1) / (working + 1))) + unlike

        known = (probe for probe in (*reversed(self.probes), *self.earlier) if not probe.memory.failure)
        nearest = min(known, key=distance, default=None)
        if nearest is None or not nearest.working_bytes:
            return 1.0
        is_lean = any(t.changes == "nothing" and not t.slices_batch for t in in_use(nearest.plan))
        if is_lean and plan == visible_part(plan):
            return 1.0  # What a lean plan leaves is mostly scratch, whose error says little of the whole.
        fixed = nearest.model_bytes - nearest.working_bytes
        return max((nearest.peak_bytes - fixed) / nearest.working_bytes, _LEAST_CORRECTION)

    def predict(self, step: TargetedStep, plan: Plan) -> int:
        fixed, working, _ = step.costing.estimate(plan)
        return int(fixed + working * self.correction(plan, working))

    def seconds(self, step: TargetedStep, plan: Plan) -> float:
        """The estimate, corrected as it was for the probe with most of these techniques and no other.

        Without one it gets the least correction so far: a plan's own loops and copies may be what slowed it.
        """
        known = [probe for probe in (*reversed(self.probes), *self.earlier) if probe.model_seconds]
        alike = [probe for probe in known if set(in_use(probe.plan)) <= set(in_use(plan))]
        alike.sort(key=lambda probe: (probe.plan != plan, -len(in_use(probe.plan))))
        factor = min((probe.seconds / probe.model_seconds for probe in alike[:1] or known), default=1.0)
        factor = factor if alike else min(factor, _MOST_SHARED_CORRECTION)
        return factor * step.costing.estimate(plan).seconds

    def room(self, step: TargetedStep, aim: float = 1.0) -> Room:
        """The share `aim` of the estimated working memory that would compile to the budget."""

        def room(plan: Plan) -> float:
            spare = max(self.budget - step.costing.boundary(plan).total_bytes, 1)
            return aim * spare / self.correction(plan, spare / self.correction(plan, spare))

        return room

    def probe(self, step: TargetedStep, plan: Plan, fresh: bool = False) -> Probe:
        """The compiler's figure for `plan`. Unless `fresh`, one from the cache will do."""
        if self.progress:
            self.progress(plan, step, None)
        predicted, spent = self.predict(step, plan), self.compile_seconds
        memory, kernels = self._compiled(step, plan, fresh)
        if not memory.sized:
            guess = max(predicted, int(_OVER_WHEN_UNSIZED * self.budget))
            memory = dataclasses.replace(memory, temporaries=guess)
        fixed, working, seconds = step.costing.estimate(plan)
        host_bytes = step.costing.per_process(plan, memory.host)
        # What the user's own step keeps on the host is no reason to refuse it.
        host_is_short = offloads(plan) and host_bytes > step.costing.host_limit_for(plan)
        probe = Probe(
            plan=plan,
            batch_size=step.batch_size,
            memory=memory,
            fits=memory.total <= self.budget and not memory.rejected and not host_is_short,
            model_bytes=fixed + working,
            working_bytes=working,
            predicted_bytes=predicted,
            compile_seconds=self.compile_seconds - spent,
            options=step.lowering.options(plan, step.target.platform) | self.extra_options,
            maximized=step.maximized,
            host_bytes=host_bytes,
            model_seconds=seconds,
            seconds=step.costing.seconds(plan, kernels) if kernels else self.seconds(step, plan),
        )
        self.probes.append(probe)
        if not probe.fits:
            self._built.pop((step, plan), None)
        if self.progress:
            self.progress(plan, step, probe)
        return probe

    def built(self, step: TargetedStep, plan: Plan) -> Built | None:
        """The executable behind a probe that fitted, unless its figure came from the cache."""
        return self._built.get((step, plan))

    def _compiled(self, step: TargetedStep, plan: Plan, fresh: bool) -> tuple[Memory, Kernels | None]:
        try:
            entry = self._entry(step, plan, fresh)
        except TargetError as error:
            if not offloads(plan):
                raise
            return Memory(rejected=True, sized=False, failure=str(error).splitlines()[0]), None
        self.extra_options = entry["extra_options"]
        return Memory(**entry["memory"]), Kernels(*entry["kernels"]) if entry.get("kernels") else None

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
        text = compiled.as_text() if compiled and BACKENDS[step.target.platform].runs_in_turn else None
        kernels = read_kernels(text or "")
        return {"memory": dataclasses.asdict(memory), "kernels": kernels, "extra_options": self.extra_options}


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
