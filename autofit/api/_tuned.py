"""Opening a tuned config: the step under its stored plan, checked at its first call on the target."""

import contextlib
import functools
import os
import pathlib
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from autofit._base.errors import CannotSplitError, InputError
from autofit._base.log import say
from autofit._base.units import format_bytes
from autofit.api._fit import Tuner
from autofit.config import Config, command_line, is_within_command
from autofit.planner import Settings, TargetedStep
from autofit.rewrite import Plan, check_format, visible_part
from autofit.runtime import Choice, Request, Wrapper


class StoredPlan(Tuner):
    """Takes the stored plan while it fits, and tunes when it no longer does."""

    def __init__(self, settings: Settings, plan: Plan, fingerprint: str) -> None:
        super().__init__(settings)
        self.plan, self._fingerprint = plan, fingerprint

    def _known_plan(self, request: Request, targeted: TargetedStep) -> Plan | None:
        if known := super()._known_plan(request, targeted):
            return known
        try:
            plan = targeted.adapted(self.plan)
            Choice(targeted, plan).check()
        except (CannotSplitError, InputError):  # A short last batch, or arguments that have changed.
            return None
        return plan

    def choose(self, request: Request) -> Choice:
        targeted = request.on(self._settings)
        if targeted.target.attached:
            return self.measure(request)
        # A dry run must work where the target's compiler is not installed.
        plan = self._known_plan(request, targeted) or targeted.adapted(visible_part(self.plan))
        return Choice(targeted, plan, is_provisional=True)

    def measure(self, request: Request) -> Choice:
        choice, captured = super().measure(request), request.captured
        if choice.report and choice.plan != choice.targeted.adapted(self.plan):
            same = captured.fingerprint == self._fingerprint
            changed = "the device, the budget, JAX or autofit" if same else "the model, its arguments or JAX"
            say(
                f"the stored plan for {captured.name} ({self.plan.describe()}) no longer fits in "
                f"{format_bytes(choice.report.budget_bytes)}, because {changed} changed. Retuned to: "
                f"{choice.plan.describe()}. Run `autofit search` again to store that."
            )
        return choice


def load_tuned(
    file: str | os.PathLike[str],
    *,
    format_version: int,
    config: str,
    searched_at: str,
    batch_size: int,
    plan: Plan,
    fingerprint: str,
    donate: Any = None,
    maximized: Mapping[str, int] | None = None,
    config_args: Sequence[str] | None = None,
    **settings: Any,
) -> tuple[Wrapper, Callable[[int], Any]]:
    """Returns a tuned config's `train_step` and `example_args`. The files that `search` writes call this.

    The config is looked for at `config`, relative to the tuned `file`, and then at `searched_at`. The
    `maximized` size becomes the default of `example_args`. With `config_args` the config has those for
    its command line, and not this program's.
    """
    check_format(format_version, "tuned config")
    places = [pathlib.Path(file).resolve().parent / config, pathlib.Path(searched_at)]
    path = next((place for place in places if place.is_file()), None)
    if path is None:
        raise InputError(
            f"{file} was tuned for {places[0]}, which is gone. Correct its `config` path, or search again."
        )
    if config_args is not None and not is_within_command() and sys.argv[1:] not in ([], list(config_args)):
        searched_with = shlex.join(config_args) or "none"
        say(
            f"{path.name} is given the arguments that it was searched with ({searched_with}), and not this "
            f"program's. To change that, edit or delete `config_args` in {file}."
        )
    own_line = None if config_args is None else functools.partial(command_line, path, config_args)
    with own_line() if own_line else contextlib.nullcontext():
        loaded = Config.load(path).at(maximized or {})
        for name in loaded.sizes:
            loaded.default_size(name)
        source = StoredPlan(Settings.parse(**settings), plan, fingerprint)
        step = Wrapper(loaded.step(batch_size), source, donate)
    step.plan, step.settings, step.tuned_from = plan, settings | {"donate": donate}, loaded
    example_args = loaded.module.example_args
    if loaded.sizes:
        example_args = functools.partial(example_args, **loaded.sizes)
    return step, own_line()(example_args) if own_line else example_args
