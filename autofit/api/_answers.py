"""A search's whole answer, kept in the cache, so that asking again costs little more than a trace.

An answer is a fit that is believed with no compile and no rewrite. That is sound because a rewritten step
follows from the step, the plan and autofit's source, and all three are in the key or the entry.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from autofit._base.errors import InputError
from autofit.planner import Probe, Row, TargetedStep, cache, explain
from autofit.report import Report, in_shardings
from autofit.rewrite import Plan
from autofit.targets import Memory


class Answers:
    """For one `question`, which holds every setting, about the step that the search would `start` from.

    An answer with a frontier serves whoever wants none too, but not the reverse.
    """

    def __init__(self, start: TargetedStep, question: tuple[Any, ...], has_frontier: bool) -> None:
        self._has_frontier = has_frontier
        self._key = start.digest and ("answer", start.digest, question)

    def keep(self, report: Report, step: TargetedStep) -> None:
        """`step` is at the size that was found. A compile that gave no figure may give one next time."""
        if self._key and all(probe.memory.sized for probe in report.probes) and step.digest:
            entry = {"step": step.digest, "report": report.to_dict(), "has_frontier": self._has_frontier}
            cache.store(self._key, entry)

    def recall(self, step_at: Callable[[dict[str, Any]], TargetedStep]) -> tuple[Report, TargetedStep] | None:
        """The answer, if the step that `step_at` gives for its stored fields is still the one that fitted."""
        if not self._key or (entry := cache.load(self._key)) is None:
            return None
        if self._has_frontier and not entry["has_frontier"]:
            return None
        try:
            step = step_at(entry["report"])
        except InputError:  # The config no longer has that size.
            return None
        return (_restored(entry["report"], step), step) if step.digest == entry["step"] else None


def _restored(stored: dict[str, Any], step: TargetedStep) -> Report:
    plan = Plan.from_dict(stored["plan"])
    probes = tuple(
        _record(Probe, p, plan=Plan.from_dict(p["plan"]), memory=Memory(**p["memory"]), compile_seconds=0.0)
        for p in stored["probes"]
    )
    own = [p for p in probes if (p.batch_size, p.maximized) == (step.batch_size, step.maximized)]
    return _record(
        Report,
        stored,
        plan=plan,
        probes=probes,
        frontier=tuple(Row(**row | {"plan": Plan.from_dict(row["plan"])}) for row in stored["frontier"]),
        notes=tuple(stored["notes"]),
        compiles=0,
        compile_seconds=0.0,
        _explain=functools.cache(lambda: explain(step, plan, own)),
        _in_shardings=functools.cache(lambda: in_shardings(step, plan, step.captured.arrangement)),
    )


def _record(kind: Any, stored: dict[str, Any], **others: Any) -> Any:
    return kind(**{f.name: stored[f.name] for f in dataclasses.fields(kind) if f.name in stored} | others)
