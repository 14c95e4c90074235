"""`search`: the best plan for a config, at a given batch size or at the largest."""

import contextlib
import os
import pathlib
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal

from autofit._base.errors import InputError
from autofit._base.files import check_output, save
from autofit.api._job import SearchJob, settings_of
from autofit.config import Config, arguments_to_keep, check_batch_size, set_up_for
from autofit.planner import SETTINGS, Objective, Placement, Precision, Progress, Settings, say_what_compiles
from autofit.report import Report, tuned_config

_SIZES = ("batch_size", "batch_multiple", "maximize")


def search(
    config: str | os.PathLike[str] | Any,
    *,
    budget: int | str | None = None,
    target: str | None = None,
    batch_size: int | Literal["max"] | None = None,
    precision: Precision | None = None,
    reserve: int | str | None = None,
    donate: Any = None,
    independent_rows: bool | None = None,
    kernels: bool | None = None,
    placement: Placement | None = None,
    host_budget: int | str | None = None,
    mem_fraction: float | None = None,
    maximize: str | None = None,
    max_slowdown: float | None = None,
    objective: Objective | Literal["batch"] | None = None,
    measure: bool = False,
    output: str | os.PathLike[str] | None = None,
    force: bool = False,
    config_args: Sequence[str] = (),
    _progress: Progress = say_what_compiles,
    _on_answer: Callable[[Report], None] | None = None,
    _frontier: bool = True,
) -> Report:
    """Finds the fastest plan for a batch size, or the largest batch or other size that fits.

    Nothing of the model's size is allocated, unless `measure` is set. A setting left at None comes from
    the config, then from a decorator on its step, and failing that is as for `fit_memory`. The directory,
    the environment variables, `sys.argv` and JAX's choice of devices are left as they were.

    Args:
      config: A Python file, or an object, with `train_step` and `example_args(batch_size)`.
      batch_size: A number, or "max" for the largest that fits without accumulation.
      mem_fraction: The share of a GPU that JAX's pool will have when the step runs.
      maximize: An integer keyword of `example_args`, such as "length", to make as large as fits at a fixed
        batch size. The search starts at its default.
      max_slowdown: The most estimated time per example, over the untouched step's, to pay for a larger size.
        By default 1.5 for the batch size, and unlimited for any other.
      objective: As for `fit_memory`. With "throughput", "max" takes the fastest row of the frontier and not
        the largest. "batch" is the same as "fit".
      measure: Time the best few candidates on the attached device, and believe that over the estimates.
      output: Where to write the tuned config, if anywhere.
      force: Overwrite `output` even if autofit did not write it, or it has been edited.
      config_args: The config's own command line, for its `argparse` or absl flags.

    Raises:
      DoesNotFitError: If nothing fits.
    """
    start = time.perf_counter()
    objective = "fit" if objective == "batch" else objective
    given = {name: value for name, value in locals().items() if name in SETTINGS and value is not None}
    Settings(**given)
    _check_options(batch_size, maximize, max_slowdown)
    is_file = isinstance(config, str | os.PathLike)
    if config_args and not is_file:
        raise InputError("config_args is the command line of a config's file, so give `config` as a path.")
    if output is not None:
        if not is_file:
            raise InputError("A tuned config refers to its config's file, so give `config` as a path.")
        _check_is_not_config(pathlib.Path(output), pathlib.Path(config))
        check_output(pathlib.Path(output), force)
    path = None if output is None else pathlib.Path(output).absolute()  # The config may change directory.

    with set_up_for(pathlib.Path(config), target, config_args) if is_file else contextlib.nullcontext():
        loaded = Config.load(config).to_search(maximize)
        if path:
            _check_is_not_config(path, pathlib.Path(loaded.module.__file__))
        fixed, name = _sizes(loaded, batch_size, maximize)
        if name and (measure or objective == "throughput"):
            raise InputError(
                f"--measure and --objective choose among batch sizes, and maximising {name} keeps the batch "
                "size fixed. Drop them, or pass --maximize batch_size."
            )
        chosen = {key: value for key, value in settings_of(loaded, fixed).items() if key not in _SIZES}
        chosen |= given
        job = SearchJob(loaded, Settings(**chosen), max_slowdown, start, _progress, _on_answer, _frontier)
        report = job.over_batches(fixed, measure) if name is None else job.over_size(name, fixed)
        if path:
            if (arguments := arguments_to_keep()) is not None:
                chosen["config_args"] = arguments
            save(path, tuned_config(report, pathlib.Path(loaded.module.__file__), path, chosen), force)
    return report


def _sizes(config: Config, batch_size: Any, maximize: str | None) -> tuple[int | None, str | None]:
    """The batch size, if it is fixed, and the other size to maximise, if there is one."""
    size = config.settings.get("batch_size", "max") if batch_size is None else batch_size
    name = maximize or (None if batch_size == "max" else config.settings.get("maximize"))
    if name == "batch_size":
        size, name = batch_size or "max", None
    return None if size == "max" else check_batch_size(size), name


def _check_is_not_config(output: pathlib.Path, config: pathlib.Path) -> None:
    if output.resolve() == config.resolve():
        raise InputError(f"{output} is the config itself, which the tuned config needs. Choose another path.")


def _check_options(batch_size: Any, maximize: Any, max_slowdown: Any) -> None:
    if maximize is not None and not (isinstance(maximize, str) and maximize):
        raise InputError(f'maximize names a keyword of example_args, such as "length", not {maximize!r}.')
    if maximize and batch_size is not None and (batch_size == "max") != (maximize == "batch_size"):
        raise InputError(
            f"--maximize {maximize} contradicts --batch-size {batch_size}: one size is maximised, and the "
            "others stay fixed. Drop one of the two."
        )
    if batch_size is not None and batch_size != "max":
        check_batch_size(batch_size, 'The batch size, unless "max",')
    if max_slowdown is not None and not (isinstance(max_slowdown, int | float) and max_slowdown >= 1):
        raise InputError(
            f"--max-slowdown is a ratio of step times, so it must be 1 or more, not {max_slowdown!r}."
        )
