"""`fit_memory(measure=True)`: running the best few plans against each other, with nothing left changed.

Only executables are called, on flat scratch arguments, so nothing is written back to the caller's objects.
Every process of a job takes each decision from what all of them found, and so makes the same calls.

Nothing is timed if the step has an effect, if its copies do not fit, or inside another transformation. Given
only types, plans are timed on zeros, unless there is a `while` loop, which might not end on those.
"""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import jax

from autofit._base.errors import TargetError
from autofit._base.units import parse_reserve
from autofit.graph import only_raises, source_line
from autofit.planner import Peers, Probe, Prober, TargetedStep, rivals
from autofit.rewrite import Plan
from autofit.runtime._choice import Choice
from autofit.runtime._out_of_memory import is_out_of_memory
from autofit.runtime._scratch import Scratch

# After a first run that is not counted, each plan runs in turn for about this long, within these counts.
_SECONDS_EACH, _FEWEST_RUNS, _MOST_RUNS = 0.2, 3, 20
# Two timings of one plan differ by about this much, so a smaller gain does not overturn the estimate.
_NOISE = 1.02


class Result(NamedTuple):
    """The plan to keep, the seconds of each that was timed, and a line that says so, or why none was."""

    probe: Probe
    seconds: Mapping[Plan, float]
    note: str


def race(step: TargetedStep, prober: Prober, chosen: Probe, arrays: Sequence[Any]) -> Result:
    """The fastest of `chosen` and its rivals, on stand-ins for `arrays`. `prober` holds its executable."""
    peers, runs = prober.peers, dict[Plan, Callable[[], float]]()

    def agreed(reason: str) -> str:
        return next(filter(None, peers.gather(reason)), "")

    def enter(probe: Probe) -> str:
        built = prober.built(step, probe.plan)
        assert built is not None
        choice = Choice(step, probe.plan, None, built.lowered, built.compiled)
        scratch = Scratch(choice, arrays)
        if not (shortage := agreed(scratch.shortage(probe, parse_reserve(step.settings.reserve)))):
            runs[probe.plan] = lambda: _seconds(choice, scratch, peers)
        return shortage

    if reason := agreed(_obstacle(step, arrays)) or enter(chosen):
        return _untimed(step, chosen, reason)
    probes = {chosen.plan: chosen}
    # A step that is left as it is still gets timed, for the sake of later estimates.
    for plan in (
        () if chosen.plan == step.base and step.settings.keeps_a_fit else rivals(step, prober, chosen)
    ):
        with contextlib.suppress(TargetError):  # There is a fit in hand.
            probes[plan] = prober.probe(step, plan, fresh=not prober.built(step, plan))
            if probes[plan].fits:
                enter(probes[plan])
    seconds = best_times(runs)
    if chosen.plan not in seconds:
        return _untimed(step, chosen, "the device ran out of memory with scratch copies of its arguments")
    best = min(seconds, key=lambda plan: seconds[plan] * (1 if plan == chosen.plan else _NOISE))
    times = "; ".join(f"{plan.describe()}, {1e3 * time:,.2f} ms" for plan, time in seconds.items())
    return Result(probes[best], seconds, f"Run on {step.target}: {times}.")


def _untimed(step: TargetedStep, chosen: Probe, reason: str) -> Result:
    return Result(
        chosen, {}, f"{step.captured.name} is not timed, because {reason}. Estimates chose its plan."
    )


def _obstacle(step: TargetedStep, arrays: Sequence[Any]) -> str:
    """Why an extra run could be noticed, or might not end."""
    nodes = list(step.captured.graph.walk())
    if any(spec.is_ref for spec in step.captured.specs):
        return "it takes a jax.Ref, which a run could change"
    noticed = (node for node in nodes if not node.repeatable or (node.primitive and only_raises(node)))
    if culprit := min(noticed, key=lambda node: bool(node.bodies), default=None):
        where = f" at {line}" if (line := source_line(culprit)) else ""
        return f"each run would repeat its {culprit.op}{where}"
    is_made_up = len(arrays) < len(step.captured.specs) or jax.ShapeDtypeStruct in map(type, arrays)
    if is_made_up and any(node.op == "while" for node in nodes):
        return "only the types of its arguments are known, and its while loop might not end on zeros"
    return ""


def best_times(runs: Mapping[Plan, Callable[[], float]]) -> dict[Plan, float]:
    """Plans take turns, so that a busy spell slows all alike. One that runs out of memory drops out."""
    first = {plan: seconds for plan, run in runs.items() if (seconds := run()) < math.inf}
    rounds = _SECONDS_EACH / max(*first.values(), 0, _SECONDS_EACH / _MOST_RUNS)
    best = dict.fromkeys(first, math.inf)
    for _ in range(max(round(rounds), _FEWEST_RUNS)):
        best = {plan: min(best[plan], seconds) for plan in best if (seconds := runs[plan]()) < math.inf}
    return best


def _seconds(choice: Choice, scratch: Scratch, peers: Peers) -> float:
    """One run on the slowest process, or infinity if any of them ran out of memory."""

    def timed() -> float:
        placed = scratch.in_place(made)
        start = perf_counter()
        jax.block_until_ready(choice.compile()(*placed))
        return perf_counter() - start

    with jax.transfer_guard("allow"):
        made = _unless_out_of_memory(scratch.made, None)
        if not all(peers.gather(made is not None)):
            return math.inf
        return max(peers.gather(_unless_out_of_memory(timed, math.inf)))


def _unless_out_of_memory(work: Callable[[], Any], otherwise: Any) -> Any:
    try:
        return work()
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if is_out_of_memory(error):
            return otherwise
        raise
