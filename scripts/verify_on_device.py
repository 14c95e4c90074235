"""Checks autofit's promises on the attached GPU or TPU, with no network and nothing to install.

    python scripts/verify_on_device.py --output results                 # every section
    python scripts/verify_on_device.py --output results margin retry    # some
    python scripts/verify_on_device.py --output results --small         # the same logic on a Linux CPU

Each section is stopped within five minutes, and is printed and written to SECTION.json as it ends.
The exit code is 1 if a check fails or a section does not finish.

A real peak is the allocator's, and may exceed the compiled figure by 128 MiB. A gradient may differ by three
times the untouched step's own error against `highest` precision, or by 5% in bf16.
"""

import argparse
import dataclasses
import itertools
import json
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))  # This checkout's autofit.

import jax
import rich
from bench import device_jobs as jobs
from bench import device_kernels
from bench.device_jobs import Device, Rows
from bench.isolation import JobError, isolated
from bench.models import Decoder, UNet
from bench.results import GIB, MIB
from bench.workloads import Workload
from rich.table import Column, Table

from autofit import Plan

# Leaves time to start and to report within five minutes.
SECTION_SECONDS = 280
# What a real peak may exceed a compiled figure by. XLA's pool leaves up to this much of a block unsplit, and
# a CPU's peak is the whole process's. A real peak is given no slack against an accelerator's whole budget.
SLACK_BYTES = 128 * MIB
# bfloat16 keeps 8 bits, and a gradient goes through dozens of products.
BF16_TOLERANCE = 0.05
FILLED_SHARE = 0.99
# A budget that the weights and their momentum cannot both stay within.
SHARE_OF_STATE = 0.7
# With --small: the card whose offloading is planned, since a CPU's never is, and the budget that is filled.
SMALL_OFFLOADING_TARGET, SMALL_BUDGET = "h100", 16 * MIB

REWRITES = {
    "untouched": Plan(),
    "microbatches": Plan(microbatches=4),
    "remat": Plan(remat=0.5, tiles=()),
    "tiles": Plan(tiles={"attention": 4, "loss": 4, "hidden layers": 4}),
    "layerwise": Plan(layerwise=True),
    "bf16": Plan(bf16=True),
    "XLA's remat": Plan(xla_remat=True),
}
# Accumulating on the host and reading residuals back are where XLA has been silently wrong, or could be.
OFFLOADS = {
    "state": Plan(microbatches=2, offload={"optimizer state": 1, "gradients": 1, "weights": 1}),
    "tables": Plan(table_tiles=4, offload={"optimizer state": 1, "weights": 1}),
    "residuals": Plan(offload_residuals=1, residuals="inputs"),
}
COLUMNS = {
    "budget_bytes": ("budget MiB", 1 / MIB, ".0f"),
    "compile_only_bytes": ("no card MiB", 1 / MIB, ".0f"),
    "compiled_bytes": ("compiled MiB", 1 / MIB, ".0f"),
    "real_bytes": ("real MiB", 1 / MIB, ".0f"),
    "estimated_seconds": ("estimated ms", 1e3, ".1f"),
    "real_seconds": ("real ms", 1e3, ".1f"),
    "gradient_error": ("error", 1, ".0e"),
    "output_ratio": ("output error", 1, ".1f"),
    "gradient_ratio": ("gradient error", 1, ".1f"),
}


class Section:
    """One section's figures and verdicts. Its jobs share one deadline."""

    def __init__(self, device: Device) -> None:
        self.device, self.is_small, self.start = device, device.platform == "cpu", time.monotonic()
        self.rows: Rows = {}
        self.checks: dict[str, bool] = {}
        self.notes: list[str] = []

    def run(self, job: Callable[..., Rows], *args: Any) -> Rows:
        rows = isolated(self.start + SECTION_SECONDS, job, *args)
        for name, row in rows.items():
            self.rows.setdefault(name, {}).update(row)
        return rows

    def decoder(self, share_of_device: float = 0.0) -> Workload:
        """A decoder whose untouched step takes about that share of the device, or else a few percent."""
        if self.is_small:
            return Workload(Decoder(2, 32, heads=4, classes=512, scanned=True), (128,), (128,), 8)
        capacity = self.device.capacity_bytes
        length = 1024 if share_of_device or capacity > 64 * GIB else 256  # A GiB an example, at 1,024.
        batch_size = 4 * max(1, round(share_of_device * capacity / (4 * GIB)))
        return Workload(Decoder(4, 1024, scanned=True), (length,), (length,), batch_size)

    def check_step(self, name: str, tolerance: float | None = None) -> None:
        """What holds for every step that ran, as far as it was measured."""
        row = self.rows[name]
        if "gradient_error" in row:
            is_close = row["gradient_error"] <= (tolerance or row["tolerance"])
            self.checks[f"{name}: the gradient is the untouched step's"] = is_close
        if "real_bytes" in row:
            is_within = row["real_bytes"] <= row["compiled_bytes"] + SLACK_BYTES
            self.checks[f"{name}: the real peak is as compiled"] = is_within
            first, *_, last = row["losses"]
            self.checks[f"{name}: the loss falls"] = math.isfinite(last) and last < first

    def force(self, plans: dict[str, Plan], workload: Workload | None = None) -> None:
        # Nothing brings a TPU back up to the most that it has reserved, so there each plan gets a process.
        for group in [{name: plans[name]} for name in plans] if self.device.platform == "tpu" else [plans]:
            self.run(jobs.forced, workload or self.decoder(), group)
        for name in plans:
            row = self.rows[name]
            self.checks[f"{name}: runs"] = "failure" not in row
            self.check_step(name, BF16_TOLERANCE if plans[name].bf16 else None)
            if plans[name].replace(xla_remat=False) != Plan():  # That one is only a compiler option.
                self.checks[f"{name}: the step is rewritten"] = row.get("is_rewritten", False)


def techniques(section: Section) -> None:
    """Forces each technique that moves nothing: values, real and compiled peak, real and estimated time."""
    section.force(REWRITES)
    try:
        section.run(jobs.compile_only, section.decoder(), REWRITES, section.device.target)
    except JobError as error:  # Not every device can be named as a target.
        section.notes.append(f"Nothing was compiled without the card: {error}")


def volumes(section: Section) -> None:
    """The same for a U-Net on one image, cut into slabs."""
    side, network = (64, UNet(1, 8)) if section.is_small else (1024, UNet(3, 64))
    section.force({"slabs": Plan(slabs=4)}, Workload(network, (side, side, 3), (side, side), 1))


def kernels(section: Section) -> None:
    """Forces each attention kernel: values, real peak against the stand-in's, real and estimated time."""
    size = (1, 128) if section.is_small else (8, 8192)
    cases = [device_kernels.Attention(*size, is_padded) for is_padded in (False, True)]
    missing = isolated(section.start + SECTION_SECONDS, device_kernels.available)
    section.notes += [f"{kernel} was not tried: {why}" for kernel, why in missing.items() if why]
    tried = [kernel for kernel, why in missing.items() if not why]
    for kernel, case in itertools.product(tried, cases):
        section.run(device_kernels.measured, kernel, case)
    try:
        section.run(device_kernels.without_card, tried, cases, section.device.target)
    except JobError as error:  # Not every device can be named as a target.
        section.notes.append(f"Nothing was compiled without the card: {error}")
    for name, row in section.rows.items():
        section.checks[f"{name}: runs"] = "failure" not in row
        if "failure" in row:
            continue
        section.check_step(name)
        for result in ("output", "gradient"):
            is_close = row[f"{result}_ratio"] <= device_kernels.TIMES_OWN_ERROR
            section.checks[f"{name}: the {result} is about as near float32's as it was"] = is_close
        if "compile_only_bytes" in row:
            is_within = row["real_bytes"] <= row["compile_only_bytes"] + SLACK_BYTES
            section.checks[f"{name}: the real peak is as compiled with no card"] = is_within
    section.notes.append("Errors are distances from float32's results, over the untouched step's.")


def placements(section: Section) -> None:
    """The same for offloading, and for sharding if there are several devices."""
    if section.device.count > 1:
        section.force({"sharded": Plan(shard="weights", shard_devices=2)})
    else:
        section.notes.append("Sharding was not tried: there is one device.")
    if section.device.why_not_offload and not section.is_small:
        section.notes.append(f"Offloading was not tried. {section.device.why_not_offload}.")
    else:
        section.force(OFFLOADS)


def offload(section: Section) -> None:
    """Lets the planner offload, under a budget smaller than the state, and makes that state in place."""
    if section.device.why_not_offload:
        section.notes.append(f"Offloading was not tried. {section.device.why_not_offload}.")
        return
    workload, target = Workload(Decoder(16, 1024, scanned=True), (512,), (512,), 4), "auto"
    if section.is_small:
        workload = Workload(Decoder(16, 64, heads=2, classes=64, scanned=True), (8,), (8,), 2)
        target = SMALL_OFFLOADING_TARGET
    row = section.run(jobs.offloaded, workload, SHARE_OF_STATE, target)["fitted"]
    section.checks["the plan uses the host"] = row["host_bytes"] > 0
    section.checks["the state is made in place, with the same values"] = row["state_is_made_in_place"]
    section.check_step("fitted")


def margin(section: Section) -> None:
    """Trains a batch of twice the device's size, with 99% of the default budget in use."""
    workload, budget = section.decoder(2), SMALL_BUDGET if section.is_small else "auto"
    section.run(jobs.tuned, workload, budget)
    row = section.run(jobs.filled, workload, budget, FILLED_SHARE)["filled"]
    section.checks["it needs a plan, and no retry"] = (
        row["plan"] != Plan().describe() and row["kept_its_plan"]
    )
    is_within = row["real_bytes"] <= row["budget_bytes"] + SLACK_BYTES * section.is_small
    section.checks["the real peak is within the budget"] = is_within
    section.check_step("filled")
    excess = row["real_bytes"] - row["compiled_bytes"]
    section.notes.append(f"Real less compiled: {excess / row['budget_bytes']:.2%} of the budget.")


def retry(section: Section) -> None:
    """Fills the device behind a tuned step's back, so that it runs out and must take a tighter plan."""
    workload = section.decoder(0.25)
    if section.is_small:  # The step must be large beside what the compiler itself takes.
        workload = dataclasses.replace(workload, input_shape=(1024,), label_shape=(1024,))
    rows = section.run(jobs.retried, workload)
    section.checks["it takes a tighter plan"] = (
        rows["retry"]["compiled_bytes"] < rows["first"]["compiled_bytes"]
    )
    section.check_step("retry")


def measure(section: Section) -> None:
    """Fits with measure=True in the memory of per-block remat by hand, and times both."""
    rows = section.run(jobs.against_hand, section.decoder(0.2))
    fitted = rows["fitted"]
    section.checks["plans were timed"] = any(note.startswith("Run on") for note in fitted["notes"])
    section.checks["timing left the arguments as they were"] = fitted["arguments_are_intact"]
    section.check_step("fitted")
    section.notes += fitted["notes"]


# To add a section, write a function like those above, and list it here.
SECTIONS = {
    each.__name__: each
    for each in (techniques, volumes, kernels, placements, offload, margin, retry, measure)
}


def verify(name: str, device: Device, folder: Path) -> bool:
    """Runs, saves and prints one section, and returns whether it passed."""
    section = Section(device)
    try:
        SECTIONS[name](section)
    except JobError as error:
        section.checks["it finishes"] = False
        section.notes.append(str(error))
    record = {
        "jax": jax.__version__,
        "device": device._asdict(),
        "environment": {name: value for name, value in os.environ.items() if name.startswith("XLA_")},
        "seconds": round(time.monotonic() - section.start),
        "rows": section.rows,
        "checks": section.checks,
        "notes": section.notes,
    }
    (folder / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n")
    show(f"{name}: {device.kind}, JAX {jax.__version__}, {record['seconds']} s", section)
    return all(section.checks.values())


def show(title: str, section: Section) -> None:
    columns = {key: form for key, form in COLUMNS.items() if any(key in row for row in section.rows.values())}
    table = Table(Column("step", no_wrap=True), *(heading for heading, _, _ in columns.values()))
    for name, row in section.rows.items():
        cells = (format(row[key] * by, spec) if key in row else "-" for key, (_, by, spec) in columns.items())
        table.add_row(name, *cells)
    print(title)
    rich.print(table)
    for name, row in section.rows.items():
        if remark := row.get("plan") or row.get("failure"):
            print(f"{name}: {remark}")
    failed = [f"FAILED  {check}" for check, passed in section.checks.items() if not passed]
    count = f"{len(section.checks) - len(failed)} of {len(section.checks)} checks passed.\n"
    print(*section.notes, *failed, count, sep="\n", flush=True)


def main() -> int:
    listed = "\n".join(f"  {name:<12}{each.__doc__}" for name, each in SECTIONS.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"sections:\n{listed}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="by default, all")
    parser.add_argument("--small", action="store_true", help="use tiny models on the CPU")
    parser.add_argument("--output", type=Path, default=Path("verification"), help="the folder to write to")
    flags = parser.parse_args()
    if unknown := set(flags.sections) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)!r}. Choose from: {', '.join(SECTIONS)}.")
    with tempfile.TemporaryDirectory() as caches:
        # The jobs inherit these, and so share plans and executables.
        os.environ.update(
            AUTOFIT_CACHE_DIR=f"{caches}/plans",
            JAX_COMPILATION_CACHE_DIR=f"{caches}/executables",
            JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
        )
        if flags.small:
            os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
        try:
            flags.output.mkdir(parents=True, exist_ok=True)
            offloading_target = SMALL_OFFLOADING_TARGET if flags.small else "auto"
            device = isolated(time.monotonic() + SECTION_SECONDS, jobs.describe, offloading_target)
        except (OSError, JobError) as error:
            parser.error(f"cannot start: {error}")
        if device.platform == "cpu" and not flags.small:
            parser.error("JAX found no GPU or TPU. To try the logic on the CPU, add --small.")
        passed = [verify(name, device, flags.output) for name in flags.sections or SECTIONS]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
