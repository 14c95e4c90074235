"""A refusal in words."""

import math
from collections.abc import Iterator, Sequence

from autofit import targets
from autofit._base.errors import DoesNotFitError, Remedy
from autofit._base.units import format_bytes, parse_budget
from autofit.planner._explain import largest_arrays
from autofit.planner._refusal import Refusal
from autofit.planner._results import Share
from autofit.planner.advice._caller import Caller, keywords
from autofit.planner.advice._changes import accumulator
from autofit.planner.advice._holders import LISTED, holders
from autofit.planner.advice._judge import Judge
from autofit.planner.advice._remedies import Found, remedies
from autofit.planner.advice._what_if import rounded_up, state_bytes
from autofit.rewrite import TECHNIQUES, Plan, in_use

_MOST_ARRAYS = 3
# What is advised, over the estimate of what a plan pins, and of its time where there is a limit on that.
_HOST_MARGIN, _TIME_MARGIN = 1.05, 1.05


def advised(refusal: Refusal, caller: Caller) -> DoesNotFitError:
    """The error for the user. It plans the step several times, and may compile it a few."""
    probes = refusal.prober.probes
    # A compiler that never gave a figure would do no better with a change.
    can_tell = refusal.is_floor or any(probe.memory.sized for probe in probes)
    judge = Judge(refusal)
    found = remedies(refusal, caller, judge) if can_tell else []
    sure = [_remedy(each, refusal, caller) for each in found if each.is_sure]
    close = [_remedy(each, refusal, caller) for each in found if not each.is_sure]

    lines = [str(refusal), *(caller.spelled(cause, {}) for cause in _causes(refusal, found))]
    arrays = largest_arrays(refusal.step, refusal.plan)[:_MOST_ARRAYS]
    lines += _sizes("What holds it:", holders(refusal))
    lines += _sizes("The largest arrays:", [a for a in arrays if a.bytes >= LISTED * refusal.least_bytes])
    lines += _bullets("What would fit, any one of these:" if len(sure) > 1 else "What would fit:", sure)
    lines += _bullets("Too close to call on an estimate:", close)
    if found and not (judge.prober.earlier or judge.prober.probes):
        lines.append("Nothing was compiled, so a remedy was kept only if it fits with a wide margin.")
    if judge.gave_up:
        lines.append("Other changes may fit too. They were not tried, as this step is slow to plan.")
    elif can_tell and not found:
        lines.append("No setting that was tried makes it fit, alone or in a pair. Shrink what holds it.")
    return DoesNotFitError("\n".join(lines), refusal.least_bytes, refusal.budget_bytes, sure)


def _causes(refusal: Refusal, found: Sequence[Found]) -> Iterator[str]:
    costing = refusal.step.costing
    for technique in TECHNIQUES:
        if (refusal.least or technique.moves_arguments) and (why := technique.obstacle(costing)):
            yield f"{why.rstrip('.')}."
    yield from dict.fromkeys(probe.memory.failure for probe in refusal.prober.probes if probe.memory.failure)
    if "offload" in costing.permissions and any(
        each.outcome.host_bytes > costing.host_limit for each in found
    ):
        yield f"Host memory is short too: host_budget allows {format_bytes(costing.host_limit)}."
    if size := state_bytes(refusal.step, accumulator(refusal.step), refusal.plan):
        yield f"optax.MultiSteps keeps {format_bytes(size)} of gradients between steps."


def _remedy(found: Found, refusal: Refusal, caller: Caller) -> Remedy:
    what_if, (plan, peak, _, basis, host_bytes) = found
    step, settings, environment = what_if.step, dict(what_if.settings), dict(what_if.environment)
    first, *others = what_if.sentences
    words = [f"Both of these. (1) {first} (2) {others[0]}" if others else first]
    reached = (
        f"{format_bytes(peak)} (compiled)"
        if basis == "compiled"
        else f"about {format_bytes(peak)} (estimated)"
    )
    how = "Untouched," if plan == Plan() else f"With {plan.describe()}"
    words.append(f"{how} it reaches {reached}.")
    words += [note for t in in_use(plan) if t.tolerance and (note := t.note(plan, step.costing))]

    if what_if.has_more_host and host_bytes > what_if.base.costing.host_limit:
        settings["host_budget"] = asked = rounded_up(_HOST_MARGIN * host_bytes)
        words.append(f"That pins about {format_bytes(host_bytes)}: pass {keywords(host_budget=asked)}.")
        pinning = step.target, parse_budget(asked).bytes or 0, step.device_count(plan)
        if needed := targets.pinning_environment(*pinning):
            words.append(targets.pinning_advice(*pinning))
            environment |= needed
    if not step.costing.is_within(plan, caller.max_slowdown):
        slowdown = step.costing.estimate(plan).seconds / step.costing.reference_seconds(plan)
        settings["max_slowdown"] = limit = math.ceil(10 * _TIME_MARGIN * slowdown) / 10
        words.append(f"That plan is slower than the limit, so pass {keywords(max_slowdown=limit)} too.")

    saves = refusal.least_bytes - refusal.budget_bytes + what_if.budget - peak
    remedy = Remedy(caller.spelled(" ".join(words), settings), saves)
    remedy.settings, remedy.environment, remedy.sizes = settings, environment, dict(what_if.sizes)
    remedy.peak_bytes, remedy.compiled = peak, basis == "compiled"
    return remedy


def _sizes(title: str, shares: Sequence[Share]) -> list[str]:
    return [title, *(f"  {format_bytes(size):>11}  {name}" for name, size in shares)] if shares else []


def _bullets(title: str, listed: Sequence[Remedy]) -> list[str]:
    return [title, *(f"  - {remedy.advice}" for remedy in listed)] if listed else []
