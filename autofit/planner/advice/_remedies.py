"""Finding the changes that make a refused step fit, alone or in pairs."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from autofit.planner._refusal import Refusal
from autofit.planner.advice._caller import Caller
from autofit.planner.advice._changes import Change, Changes
from autofit.planner.advice._judge import Judge
from autofit.planner.advice._what_if import Outcome, WhatIf

# Pairs are looked for until there are this many remedies.
_ENOUGH = 4


class Found(NamedTuple):
    what_if: WhatIf
    outcome: Outcome

    @property
    def is_sure(self) -> bool:
        return self.outcome.basis != "close"


def remedies(refusal: Refusal, caller: Caller, judge: Judge) -> list[Found]:
    """Single changes from the least upheaval to the most, and then pairs. Close calls are among them."""
    start, changes = WhatIf(refusal.step, refusal.budget_bytes), Changes(caller, judge)
    firsts, budget = changes.to_the_step(), changes.larger_budget
    machines: list[Change] = [changes.more_devices, changes.larger_device]
    smaller = [functools.partial(changes.smaller, size) for size in caller.sizes]
    ordered: list[Change] = [*firsts, budget, *smaller, *machines, changes.no_optimizer_state]

    found: list[Found] = []
    solved: dict[Change, Found] = {}

    def note_solved(change: Change, by: Found) -> None:
        """With a larger budget, the device in hand will do."""
        solved.update(dict.fromkeys([change, *machines] if change == budget else [change], by))

    for change in ordered:
        if change not in solved:
            found += (forms := list(_mildest(change, start, judge)))
            if forms and forms[-1].is_sure:
                note_solved(change, forms[-1])

    for first, second in itertools.combinations(ordered, 2):
        # Donation costs nothing, so it is shown with the budget that it needs even if a larger one would do.
        is_needless = first in solved or (second in solved and (first, second) != (changes.donation, budget))
        if first not in firsts or len(found) >= _ENOUGH:
            break
        if is_needless or (now := next(first(start), None)) is None:
            continue
        if now.dropped and second == changes.no_optimizer_state:  # That would replace the first edit.
            continue
        for pair in _mildest(second, now, judge):
            if pair.is_sure and (second not in solved or pair.what_if.budget < solved[second].what_if.budget):
                found.append(pair)
                note_solved(second, pair)
    return found


def _mildest(change: Change, now: WhatIf, judge: Judge) -> Iterator[Found]:
    """The first form of `change` that fits, after the first before it that might."""
    is_first = True
    for what_if, outcome in ((each, each.outcome or judge.outcome(each)) for each in change(now)):
        # More host memory is no remedy for a plan that does not pin it.
        is_for_host = what_if.has_more_host and "placement" not in what_if.settings
        if outcome and not (is_for_host and outcome.host_bytes <= what_if.base.costing.host_limit):
            found = Found(what_if, outcome)
            if found.is_sure or is_first:
                yield found
            if found.is_sure:
                return
            is_first = False
