"""What each command does. Each returns its result as text, and its exit code."""

import argparse
import json
import pathlib
from typing import Any

from autofit import api
from autofit import targets as devices
from autofit._base.errors import DoesNotFitError, InputError
from autofit._base.files import check_output, save
from autofit._base.units import format_bytes
from autofit.cli import _check, _doctor
from autofit.cli._exit_codes import NOTHING_FITS
from autofit.cli._progress import progress
from autofit.planner import KEYWORDS
from autofit.report import Report, table


def _tuned_path(config: pathlib.Path) -> pathlib.Path:
    return config.parent / f"{config.stem}_tuned.py"


def _plan(flags: argparse.Namespace, **options: Any) -> Report:
    if flags.html:
        if flags.html.resolve() in {
            path.resolve() for path in (flags.config, options.get("output", flags.config))
        }:
            raise InputError(
                f"--html {flags.html} would replace the config or the tuned config. Choose another path."
            )
        check_output(flags.html, flags.force)
    options |= {name: getattr(flags, name) for name in KEYWORDS}
    report, html = None, flags.html and flags.html.absolute()  # The config may change directory.
    try:
        with progress() as (show, show_answer):
            report = api.search(flags.config, **options, _progress=show, _on_answer=show_answer)
        return report
    except DoesNotFitError as error:
        report = error.report
        raise
    finally:
        if html and report:
            save(html, report.to_html(), flags.force)


def search(flags: argparse.Namespace) -> tuple[str, int]:
    """Find the fastest plan for a batch size, or the largest batch or length, and write a tuned config."""
    output = flags.output or _tuned_path(flags.config)
    options = {name: getattr(flags, name) for name in ("measure", "force")}
    report = _plan(flags, output=output, **options)
    if flags.json:
        return json.dumps(report.to_dict() | {"output": str(output)}, indent=2), 0
    return f"{report}\nWrote {output}", 0


def explain(flags: argparse.Namespace) -> tuple[str, int]:
    """Show where a step's memory goes, before and after its plan."""
    try:
        return _plan(flags, _frontier=bool(flags.html)).explain(), 0
    except DoesNotFitError as error:
        return f"{error.report.explain()}\n\n{error}", NOTHING_FITS


def check(flags: argparse.Namespace) -> tuple[str, int]:
    """Run the tuned and the untouched step on the same inputs, and compare every output."""
    return _check.run(flags, _tuned_path(flags.config))


def targets(flags: argparse.Namespace) -> tuple[str, int]:
    """List the devices that autofit can compile for, with their usable memory."""
    rows = [
        (
            row.name,
            row.description,
            format_bytes(row.capacity_bytes),
            format_bytes(row.usable_bytes),
            "installed" if row.installed else f"missing: {row.install}",
        )
        for row in devices.catalog(mem_fraction=flags.mem_fraction)
    ]
    title = 'Memory per device. Add a count for several, as in "h100:8".'
    return table(title, ("target", "device", ">memory", ">usable", "compiler"), rows), 0


def doctor(flags: argparse.Namespace) -> tuple[str, int]:
    """Look for whatever takes or hides accelerator memory on this machine."""
    devices.prepare_process("auto")
    return _doctor.render(_doctor.findings()), 0
