"""From the planner's findings to a `Report`."""

import functools
from collections.abc import Sequence
from typing import Any

from autofit import _compat as compat
from autofit import targets
from autofit.capture import Arrangement
from autofit.cost import flops
from autofit.planner import Probe, Prober, Row, TargetedStep, explain, spare_speed
from autofit.report._report import Report
from autofit.rewrite import Plan, Stage, in_use


def summarise(
    step: TargetedStep,
    probe: Probe | None,
    prober: Prober,
    seconds: float,
    frontier: Sequence[Row] = (),
) -> Report:
    """With no `probe`, the step was refused without a compile, and the report is of its estimate."""
    plan, target = probe.plan if probe else Plan(), step.target
    allowance = step.settings.allowance(target)
    notes = [*allowance.notes, *step.notes(plan), compat.untested_note()]
    if extra := [f"{name}={value}" for name, value in prober.extra_options.items()]:
        notes.append(
            f"With no card, the compiler needed {', '.join(extra)}. That can change memory a little."
        )
    ops = (node.op for node in step.costing.program(plan).graph.walk())
    calls_cudnn = plan.kernels == "cudnn" or compat.CUDNN_FORWARD in ops
    if target.platform == "gpu" and not target.attached and calls_cudnn:
        notes.append(
            "With no card, cuDNN's attention was compiled as a stand-in, and its workspace is estimated. The "
            "first call on the card compiles the real kernel, and checks the fit."
        )
    host_bytes = probe.host_bytes if probe else 0
    notes.append(targets.pinning_advice(target, host_bytes, step.device_count(plan)))
    notes += [f"{p.memory.failure} That plan was passed over." for p in prober.probes if p.memory.failure]
    placing = [technique for technique in step.techniques if technique.moves_arguments]
    fusing = [t for t in step.techniques if t.stage is Stage.KERNELS and in_use(plan) and not plan.kernels]
    notes += [f"{why}." for technique in (*fusing, *placing) if (why := technique.obstacle(step.costing))]
    if (devices := step.device_count(plan)) < (target.count or 0):
        why = "the plan needs no more" if placing else 'autofit shards it only with placement="allow-shard"'
        why = "its own mesh is kept" if len(step.captured.devices) > 1 else why
        notes.append(f"The step uses {devices} of the {target.count} devices of {target}: {why}.")
    if probe and probe.fits and plan == step.base and step.settings.keeps_a_fit:
        notes.append(spare_speed(step, prober))
    compiled, estimate = list(prober.probes_of(step).values()), step.costing.estimate(plan)
    return Report(
        name=step.captured.name,
        plan=plan,
        peak_bytes=probe.peak_bytes if probe else estimate.fixed + estimate.working,
        budget_bytes=prober.budget,
        host_bytes=host_bytes,
        host_budget_bytes=step.costing.host_limit_for(plan),
        compiles=prober.compiles,
        batch_size=step.batch_size,
        maximized=step.maximized,
        target=str(target),
        fingerprint=step.captured.fingerprint,
        flops=flops(step.costing.program(plan).graph),
        untouched_flops=flops(step.costing.program(Plan()).graph),
        seconds=estimate.seconds,
        slowdown=step.costing.slowdown(plan),
        planning_seconds=seconds - prober.compile_seconds,
        compile_seconds=prober.compile_seconds,
        probes=tuple(prober.probes),
        frontier=_without_repeats(frontier),
        usable_memory=allowance.explanation,
        notes=tuple(filter(None, notes)),
        _explain=functools.cache(lambda: explain(step, plan, compiled)),
        _in_shardings=functools.cache(lambda: in_shardings(step, plan, step.captured.arrangement)),
    )


def _without_repeats(rows: Sequence[Row]) -> tuple[Row, ...]:
    """Less the estimates that repeat another row."""
    seen, kept = {(row.plan.describe(), row.batch_size) for row in rows if row.compiled}, []
    for row in rows:
        key = row.plan.describe(), row.batch_size
        if row.compiled or key not in seen:
            kept.append(row)
        seen.add(key)
    return tuple(kept)


def in_shardings(step: TargetedStep, plan: Plan, arrangement: Arrangement | None) -> tuple[Any, ...]:
    """Where `plan` takes each argument: flat, unless the caller's own `arrangement` of them is known."""
    flat = step.placements(plan).of_all_arguments()
    return arrangement(flat) if arrangement else tuple(flat)
