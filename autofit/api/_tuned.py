"""Opening a tuned config: the step under its stored plan, checked at its first call on the target."""

import contextlib
import functools
import inspect
import os
import pathlib
import shlex
import sys
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from autofit._base.checks import is_integer, suggestion
from autofit._base.errors import CannotSplitError, InputError
from autofit._base.log import say
from autofit._base.units import format_bytes
from autofit.api._fit import Tuner
from autofit.config import Config, check_batch_size, command_line, is_within_command
from autofit.planner import Settings, TargetedStep
from autofit.rewrite import Plan, check_format, visible_part
from autofit.runtime import Choice, Request, Wrapper

_MISSING: Any = object()  # A file that has lost a line must not get a TypeError.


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
        for warning in targeted.idleness(plan):
            request.say_once(warning)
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
    format_version: int = _MISSING,
    config: str = _MISSING,
    batch_size: int = _MISSING,
    plan: Plan = _MISSING,
    fingerprint: str = _MISSING,
    searched_at: str | None = None,
    donate: Any = None,
    maximized: Mapping[str, int] | None = None,
    config_args: Sequence[str] | None = None,
    **settings: Any,
) -> tuple[Wrapper, Callable[[int], Any]]:
    """Returns a tuned config's `train_step` and `example_args`. The files that `search` writes call this.

    The config is looked for at `config`, relative to the tuned `file`, and then at `searched_at`, if that
    is given. The `maximized` size becomes the default of `example_args`. With `config_args` the config has
    those for its command line, and not this program's.
    """
    if format_version is not _MISSING:  # A later format may have other settings.
        check_format(format_version, "tuned config")
    own = {
        "format_version": (format_version, int),
        "config": (config, str | os.PathLike),
        "batch_size": (batch_size, object),
        "plan": (plan, Plan),
        "fingerprint": (fingerprint, str),
        "searched_at": (searched_at, str | os.PathLike | None),
        "donate": (donate, object),
        "maximized": (maximized, Mapping | None),
        "config_args": (config_args, list | tuple | None),
    }
    try:
        _check_names_and_types(own, settings)
        check_batch_size(batch_size, "batch_size")
        for name, size in (maximized or {}).items():
            if not isinstance(name, str) or not is_integer(size) or size < 1:
                raise InputError(
                    f"maximized gives a keyword its size, such as {{'length': 8192}}, not {maximized!r}."
                )
        if not all(isinstance(word, str) for word in config_args or ()):
            raise InputError(f"config_args is a command line, so it holds only strings, not {config_args!r}.")
        parsed = Settings(**settings)
    except InputError as error:
        raise InputError(f"{file}: {error} Correct it there, or search again with --force.") from None
    places = [pathlib.Path(file).resolve().parent / place for place in (config, searched_at or config)]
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
        source = StoredPlan(parsed, plan, fingerprint)
        step = Wrapper(loaded.step(batch_size), source, donate)
    step.plan, step.settings, step.tuned_from = plan, settings | {"donate": donate}, loaded
    example_args = loaded.module.example_args
    if loaded.sizes:
        example_args = functools.partial(example_args, **loaded.sizes)
    return step, own_line()(example_args) if own_line else example_args


def _check_names_and_types(own: Mapping[str, tuple[Any, Any]], settings: Mapping[str, Any]) -> None:
    """`own` has the value and the type of each of `load_tuned`'s keywords, and `settings` the others."""
    known = [*own, *inspect.signature(Settings).parameters]
    for name in settings.keys() - known:
        raise InputError(f"A tuned config has no setting {name!r}. {suggestion(name, known)}")
    for name, (value, kind) in own.items():
        if value is _MISSING:
            raise InputError(f"load_tuned is not given `{name}`.")
        if not isinstance(value, kind):
            wanted = " or ".join(option.__name__ for option in typing.get_args(kind) or [kind])
            raise InputError(f"`{name}` must be a {wanted.replace('NoneType', 'None')}, not {value!r}.")
