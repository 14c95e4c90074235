"""Whether a step that is left as it is could spend its spare memory on speed.

Every step that fits is asked this, so it is a glance and not a search: each technique's shortcut is taken if
it saves time. Most steps have none. Only if the gain is large and does not fit are other plans estimated.
"""

from autofit.planner._prober import Prober
from autofit.planner._step import TargetedStep

# A plan that is this many times as fast is worth a line.
_WORTH_SAYING = 1.15
# The chance with which it must be expected to fit.
_LIKELY = 0.65


def spare_speed(step: TargetedStep, prober: Prober) -> str:
    """The line to say, if any, of a step whose base plan fits."""
    options, room = step.options(), prober.room(step, _LIKELY)
    fastest, limit = options.base, options.base.seconds / _WORTH_SAYING
    for technique in options.techniques:
        if settings := technique.shortcut(fastest.plan, step.costing):
            fastest = min(fastest, options.estimated(fastest.plan.replace(**settings)), key=lambda o: o.price)
    if fastest.seconds >= limit:
        return ""
    found = [option for option in options.known.values() if option.working <= room(option.plan)]
    if not any(option.seconds < limit for option in found):
        saving = step.options(
            lambda t: not t.is_visible and not t.shortcut(step.base, step.costing), fastest.plan
        )
        found = [saving.any_within(room, limit)]
    best = min(found, key=lambda option: option.seconds)
    if best.seconds >= limit or best.working > room(best.plan):
        return ""
    return (
        f'{step.captured.name} fits as it is, but objective="throughput" would take at most '
        f"{best.seconds / options.base.seconds:.2f}x the time (estimated), with {best.plan.describe()}."
    )
