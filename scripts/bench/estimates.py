"""The memory estimate against the compiler, on models that set none of its constants.

Each trial is two compiles, in the order in which the planner would make them. Both are held against the bare
estimate. The second is also held against the estimate as the first alone corrected it.
"""

import itertools
from collections.abc import Iterator

from autofit.capture import Step, capture
from autofit.planner import Probe, Prober, TargetedStep
from autofit.planner import Settings as Asked
from autofit.rewrite import Plan, Stage
from bench.compiling import cold_plan_cache
from bench.results import GIB, Row
from bench.settings import Settings, compiled_for
from bench.unseen_models import UNSEEN, Model

TABLE = "Memory estimate on unseen models"
BEFORE, AFTER = "error before, %", "error after one compile, %"
TARGET = "h100"
# Budgets leave these shares of the untouched step's estimated temporaries. With the first, the planner begins
# by compiling the untouched step. With the second it does not.
_LOOSE, _TIGHT = 0.5, 0.2
# How far a search for the largest batch jumps after its first compile.
_JUMP = 1.25


def run(settings: Settings) -> Iterator[Row]:
    """To halve the compiles, the models take turns at the two tight trials."""
    for (name, model), tight in zip(UNSEEN.items(), itertools.cycle((_next_size, _next_plan))):
        step = _targeted(model, model.batch_size)
        for trial in (_after_untouched, tight):
            with cold_plan_cache():
                label, probes = trial(model, step)
            for number, probe in enumerate(probes, 1):
                case = {"model": name, "trial": label, "compile": number}
                yield Row(
                    TABLE, case, _figures(probe, number > 1), f"estimated, against {compiled_for(TARGET)}"
                )


def _after_untouched(model: Model, step: TargetedStep) -> tuple[str, list[Probe]]:
    prober = _prober(step, _LOOSE)
    prober.probe(step, Plan())
    prober.probe(step, _untried(step, prober))
    return "a plan after the untouched step", prober.probes


def _next_plan(model: Model, step: TargetedStep) -> tuple[str, list[Probe]]:
    prober = _prober(step, _TIGHT)
    for _ in range(2):
        prober.probe(step, _untried(step, prober))
    return "the next plan", prober.probes


def _next_size(model: Model, step: TargetedStep) -> tuple[str, list[Probe]]:
    prober = _prober(step, _TIGHT)
    plan = _untried(step, prober, whole_batch=True)
    for size in (step, _targeted(model, int(_JUMP * model.batch_size))):
        prober.probe(size, plan)
    return "the next batch size", prober.probes


def _targeted(model: Model, batch_size: int) -> TargetedStep:
    _, captured = capture(Step(model.step()), model.shapes(batch_size), {})
    return TargetedStep.of(captured, Asked(target=TARGET), batch_size=batch_size)


def _prober(step: TargetedStep, share: float) -> Prober:
    fixed, working, _ = step.costing.estimate(Plan())
    return Prober(int(fixed + share * working))


def _untried(step: TargetedStep, prober: Prober, whole_batch: bool = False) -> Plan:
    """The planner's first choice among those whose estimates differ from what was compiled."""
    options = step.options(lambda technique: not whole_batch or technique.stage is not Stage.MICROBATCHES)
    options.missed = [probe.option for probe in prober.probes]
    return options.fastest(prober.room(step, 0.5)).plan


def _figures(probe: Probe, is_corrected: bool) -> dict[str, object]:
    """The peak includes arguments and results, which are known exactly. So its error is the smaller."""
    fixed = probe.model_bytes - probe.working_bytes

    def error(estimate: int, compiled: int) -> float:
        return 100 * (estimate / compiled - 1)

    figures = {
        "plan": probe.plan.describe(),
        "batch": probe.batch_size,
        "peak GiB": probe.peak_bytes / GIB,
        BEFORE: error(probe.model_bytes, probe.peak_bytes),
        "temporaries before, %": error(probe.working_bytes, probe.memory.temporaries),
    }
    if is_corrected:
        figures[AFTER] = error(probe.predicted_bytes, probe.peak_bytes)
        figures["temporaries after, %"] = error(probe.predicted_bytes - fixed, probe.memory.temporaries)
    return figures
