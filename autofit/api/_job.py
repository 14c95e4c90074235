"""Running the planner's searches on a config, and reporting what they find."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from autofit._base.errors import DoesNotFitError, InputError
from autofit.api._answers import Answers
from autofit.api._corrected import with_corrected_times
from autofit.api._measure import seconds_per_step
from autofit.capture import Arrangement, Step, capture
from autofit.config import Config, check_arguments_taken, check_batch_size
from autofit.planner import (
    KEYWORDS,
    BatchSearch,
    Caller,
    Maximizer,
    Probe,
    Prober,
    Progress,
    Refusal,
    Row,
    Settings,
    Size,
    Smaller,
    TargetedStep,
    advised,
    least_probe,
    say_what_compiles,
)
from autofit.report import Report, summarise

# Where a search for the largest batch starts. It is only traced at this size, and never compiled.
_FIRST_GUESS = 8
# The most time to pay for a larger batch, unless the user says. Accumulation is another way to one.
_BATCH_SLOWDOWN = 1.5


@dataclasses.dataclass
class SearchJob:
    """One call of `search`, which `started` at that reading of `time.perf_counter`.

    `on_answer` is given a report with no frontier, if there is one still to estimate.
    """

    config: Config
    settings: Settings
    max_slowdown: float | None
    started: float
    progress: Progress
    on_answer: Callable[[Report], None] | None
    has_frontier: bool

    def over_batches(self, batch_size: int | None, measure: bool) -> Report:
        """The fastest plan for `batch_size`, or with None the largest batch."""
        config = self.config
        step_at = functools.cache(functools.partial(self._captured, config))
        # This traces `example_args` twice more, which an answer from the cache for a given size does without.
        starting_size = functools.cache(lambda: _starting_size(config, batch_size))
        try:
            start = step_at(batch_size or starting_size()[0])
        except InputError:
            starting_size()  # If the batch size is at fault, this says so.
            raise
        if measure and not start.target.attached:
            raise InputError(
                f"--measure runs the step, but no {start.target} is attached. Drop it, or the target."
            )
        answers = None if measure else self._answers(start, batch_size)
        if answers and (known := answers.recall(lambda found: step_at(found["batch_size"]))):
            return self._recalled(*known)

        first, multiple = starting_size()
        multiple = math.lcm(multiple, start.batch_multiple())
        first = batch_size or math.ceil(first / multiple) * multiple
        prober = Prober(self.settings.allowance(start.target).bytes, progress=self.progress)
        size = Size("batch size", first, step_at, multiple, lambda n, _: config.honoured(n, multiple))
        timer = functools.partial(seconds_per_step, config, donate=self.settings.donate) if measure else None

        def on_answer(probe: Probe) -> None:
            if self.on_answer:
                self.on_answer(self._report(step_at(probe.batch_size), probe, prober))

        slowdown = self.max_slowdown or _BATCH_SLOWDOWN
        run = BatchSearch(size, prober, slowdown, timer, on_answer, self.has_frontier)
        try:
            probe, rows = run.fastest() if batch_size else run.largest()
        except DoesNotFitError as error:
            step = step_at(first if batch_size else multiple)
            if batch_size:
                raise self._refused(error, step, prober, None, self._sizes(batch_size, multiple)) from None
            raise self._refused(error, step, prober, slowdown, self._sizes(multiple, multiple)) from None
        limit = "" if batch_size else size.why_no_more(probe.batch_size or 0)
        return self._found(step_at(probe.batch_size), probe, prober, answers, rows, limit)

    def over_size(self, name: str, batch_size: int | None) -> Report:
        """The largest value of the size `name`, at `batch_size` or else the smallest batch there can be."""
        first = self.config.default_size(name)
        config = self.config.at({name: first})
        batch = _starting_size(config, batch_size)[0] if batch_size else config.batch_multiple(1)
        if not batch_size and "shard" in self.settings.permissions:
            batch = math.lcm(batch, self._captured(config, batch).batch_multiple())
        step_at = functools.cache(lambda size: self._captured(config.at({name: size}), batch))
        answers = self._answers(step_at(first), name)
        if known := answers.recall(lambda found: step_at(found["maximized"][name])):
            return self._recalled(*known)

        prober = Prober(self.settings.allowance(step_at(first).target).bytes, progress=self.progress)
        size = Size(name, first, step_at, honoured=config.along(name, batch).honoured)
        size.check_that_it_matters()
        run = Maximizer(size, prober, step_at(first).base, lambda technique: True, self.max_slowdown)
        try:
            probe = run.compiled()
        except DoesNotFitError as error:
            raise self._refused(error, step_at(run.smallest), prober, self.max_slowdown) from None
        found = probe.maximized[name]
        return self._found(step_at(found), probe, prober, answers, note=size.why_no_more(found))

    def _answers(self, start: TargetedStep, *question: Any) -> Answers:
        multiple = self.config.settings.get("batch_multiple")
        question += (self.settings.allowance(start.target), self.max_slowdown, multiple)
        return Answers(start, question, self.has_frontier)

    def _recalled(self, report: Report, step: TargetedStep) -> Report:
        report = dataclasses.replace(report, planning_seconds=time.perf_counter() - self.started)
        return with_corrected_times(report, step)

    def _found(
        self,
        step: TargetedStep,
        probe: Probe,
        prober: Prober,
        answers: Answers | None,
        rows: Sequence[Row] = (),
        note: str = "",
    ) -> Report:
        """A `note` says that something besides memory ended the search, and that may be gone next time."""
        report = self._report(step, probe, prober, rows)
        if note:
            report = dataclasses.replace(report, notes=(*report.notes, note))
        elif answers:
            answers.keep(report, step)
        run = (
            row
            for row in rows
            if row.measured and (row.plan, row.batch_size) == (probe.plan, step.batch_size)
        )
        return with_corrected_times(
            report, step, next((r.batch_size / r.examples_per_second for r in run), None)
        )

    def _refused(
        self,
        error: DoesNotFitError,
        step: TargetedStep,
        prober: Prober,
        max_slowdown: float | None,
        sizes: Iterable[Smaller] = (),
    ) -> DoesNotFitError:
        """`error` with its advice and its report. Only the command shows progress in its own way."""
        report = self._report(step, least_probe(step, prober), prober)
        if isinstance(error, Refusal):
            donated = Step(self.config.step(step.batch_size or 1), self.settings.donate).donated
            caller = Caller(
                KEYWORDS,
                sorted(donated),
                max_slowdown,
                sizes,
                uses_flags=self.progress is not say_what_compiles,
            )
            error = advised(error, caller)
        error.report = report
        return error

    def _sizes(self, batch_size: int, multiple: int) -> Iterator[Smaller]:
        """The batch size, and each whole-number keyword of `example_args`."""

        def fewer_rows(size: int) -> tuple[str, Mapping[str, Any]]:
            return f"Lower the batch size to {size:,}: pass batch_size={size}.", {"batch_size": size}

        def maximizing(name: str, size: int) -> tuple[str, Mapping[str, Any]]:
            sentence = (
                f"Lower {name} to {size:,} in example_args, or find its largest with "
                f'maximize="{name}" and batch_size={batch_size}.'
            )
            return sentence, {"maximize": name, "batch_size": batch_size}

        def step_with(name: str, size: int) -> TargetedStep:
            return self._captured(self.config.at({**self.config.sizes, name: size}), batch_size)

        step_at = functools.cache(functools.partial(self._captured, self.config))
        yield Smaller(Size("batch_size", batch_size, step_at, multiple), fewer_rows)
        for name, value in self.config.whole_keywords().items():
            step_at = functools.cache(functools.partial(step_with, name))
            yield Smaller(Size(name, value, step_at), functools.partial(maximizing, name))

    def _report(
        self, step: TargetedStep, probe: Probe | None, prober: Prober, rows: Sequence[Row] = ()
    ) -> Report:
        return summarise(step, probe, prober, time.perf_counter() - self.started, rows)

    def _captured(self, config: Config, batch_size: int) -> TargetedStep:
        step, args = (
            Step(config.step(batch_size), self.settings.donate),
            config.abstract_arguments(batch_size),
        )
        call, captured = step.enter(args, {}, lambda *a, **k: capture(step, a, k), runs=False)
        check_arguments_taken()
        captured.arrangement = Arrangement(args, call)
        axes = step.batch_axes(call, self.settings.batch_axes)
        return TargetedStep.of(
            captured, self.settings, batch_axes=axes, batch_size=batch_size, maximized=config.sizes
        )


def settings_of(config: Config, batch_size: int | None) -> dict[str, Any]:
    """The config's settings, over those of a decorator that only `make_train_step` can show."""
    if not hasattr(config.module, "make_train_step"):
        return config.settings
    return config.made_with(_starting_size(config, batch_size)[0]) | config.settings


def _starting_size(config: Config, size: int | None) -> tuple[int, int]:
    """The batch size to start from, and what every batch size must be a multiple of."""
    hint = config.settings.get("batch_size")
    start = size or (check_batch_size(hint) if hint not in (None, "max") else _FIRST_GUESS)
    multiple = config.batch_multiple(start)
    if size and size % multiple:
        nearest = max(round(size / multiple), 1) * multiple
        raise InputError(
            f"The batch size must be a multiple of {multiple} here, and {size} is not. Try {nearest}."
        )
    return math.ceil(start / multiple) * multiple, multiple
