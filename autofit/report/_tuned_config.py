"""The tuned config. Every value that came from the user is written as a Python literal."""

import ast
import os
import pathlib
from collections.abc import Mapping
from typing import Any

from autofit._base.errors import InputError
from autofit._base.files import MARK, sealed
from autofit._base.units import format_bytes
from autofit.report._findings import Findings
from autofit.rewrite import FORMAT_VERSION

# What a tuned config defines itself. A size of the same name gets no variable of its own.
_TAKEN = ("autofit", "format_version", "plan", "fingerprint", "train_step", "example_args")


def _literal(name: str, value: Any) -> str:
    try:
        ast.literal_eval(repr(value))
    except (ValueError, SyntaxError):
        raise InputError(
            f"{name}={value!r} cannot be stored. Use plain numbers, strings, tuples and dicts."
        ) from None
    return repr(value)


def tuned_config(
    report: Findings, config: pathlib.Path, output: pathlib.Path, settings: Mapping[str, Any]
) -> str:
    config = config.resolve()
    try:
        relative = pathlib.Path(os.path.relpath(config, output.resolve().parent)).as_posix()
    except ValueError:  # No relative path leads to another drive.
        relative = config.as_posix()
    options = {"config": relative, **settings}
    lines = "".join(f"    {name}={_literal(name, value)},\n" for name, value in options.items())
    sizes = ""
    for name, size in report.maximized.items():
        sizes += "" if name in _TAKEN else f"{name} = {size}\n"
        lines += f"    maximized={{{name!r}: {size if name in _TAKEN else name}}},\n"
    text = f'''"""{MARK}. Import `train_step` from here, and train with `batch_size`.

It compiled to {format_bytes(report.peak_bytes)} per device, of {format_bytes(report.budget_bytes)}.
"""

import autofit

format_version = {FORMAT_VERSION}
batch_size = {report.batch_size}
{sizes}plan = autofit.{report.plan!r}
fingerprint = {report.fingerprint!r}

train_step, example_args = autofit.load_tuned(
    __file__,
    format_version=format_version,
    batch_size=batch_size,
    plan=plan,
    fingerprint=fingerprint,
{lines})
'''
    return sealed(text)
