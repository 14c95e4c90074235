"""A report's tables, which the text and the page both show."""

from collections.abc import Sequence
from typing import NamedTuple

from autofit._base.units import format_bytes
from autofit.planner import Breakdown, Explanation, Row
from autofit.report._findings import Findings
from autofit.rewrite import in_use

SCOPE = "Figures cover this step only. Leave room for evaluation and prefetching with reserve= or --reserve."
# A group of buffers is listed from this share of the peak.
_LISTED = 0.005


class Table(NamedTuple):
    """A heading that starts with ">" marks a column of figures."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]


def is_chosen(report: Findings, row: Row) -> bool:
    return row.compiled and (row.plan, row.batch_size) == (report.plan, report.batch_size)


def basis(version: Breakdown) -> str:
    return "compiled" if version.compiled else "estimated"


def frontier(report: Findings) -> Table:
    rows = [
        (
            ("* " if is_chosen(report, row) else "  ") + row.label,
            row.plan.describe(),
            f"{row.batch_size:,}",
            format_bytes(row.peak_bytes),
            "compiled" if row.compiled else "estimated",
            f"{row.examples_per_second:,.{0 if row.examples_per_second >= 100 else 2}f}",
            "run" if row.measured else "estimated",
        )
        for row in report.frontier
    ]
    headings = ("", "plan", ">batch", ">memory", "", ">examples/s", "")
    rounding = {t.name for row in report.frontier for t in in_use(row.plan) if t.tolerance}
    warning = "".join(f" {name} changes results." for name in sorted(rounding))
    return Table(f"The largest batch of each kind, and the choice (*).{warning}", headings, rows)


def probes(report: Findings) -> Table:
    rows = [
        (
            probe.plan.describe(),
            f"{probe.batch_size or ''}",
            *(f"{size:,}" for size in probe.maximized.values()),
            probe.size(),
            "fits" if probe.fits else "over",
            f"{probe.compile_seconds:.1f} s" if probe.compile_seconds else "cached",
        )
        for probe in report.probes
    ]
    sizes = (">batch" if report.batch_size else "", *(f">{name}" for name in report.maximized))
    return Table("Candidates compiled", ("plan", *sizes, ">memory", "", ">compile"), rows)


def explanation(report: Findings, found: Explanation) -> list[Table]:
    before, after = found.before, found.after
    versions = {"untouched": before} | ({} if before == after else {"with the plan": after})
    names = dict.fromkeys(share.name for version in versions.values() for share in version.shares)
    sizes = [dict(version.shares) for version in versions.values()]
    peak = [(name, *(format_bytes(size.get(name, 0)) for size in sizes)) for name in names]
    peak.append(("peak", *(format_bytes(version.peak_bytes) for version in versions.values())))
    peak.append(("", *(basis(version) for version in versions.values())))
    peak.append(("of which grows with the batch", *(format_bytes(v.batch_bytes) for v in versions.values())))
    peak.append(("FLOPs", *(f"{version.flops:.3g}" for version in versions.values())))
    arguments = [(format_bytes(size), name) for name, size in found.arguments]
    arguments += [(format_bytes(size), f"  largest: {name}") for name, size in found.largest_arrays]
    parts = [(part.words, format_bytes(part.bytes), f"{part.slowdown:.2f}x") for part in found.parts]
    return [
        Table(
            "What each part saves and costs (estimated)", ("", ">memory", ">time"), parts if parts[1:] else []
        ),
        Table(
            "Where the peak goes (its parts are estimated)", ("", *(f">{name}" for name in versions)), peak
        ),
        Table("Arguments, and the largest arrays", (">size", "path"), arguments),
        *(_buffers(name, version) for name, version in versions.items()),
    ]


def _buffers(name: str, version: Breakdown) -> Table:
    rows = [
        (
            format_bytes(group.bytes),
            f"{group.buffers} x {group.shape}",
            group.description,
            group.source,
            group.module,
            "yes" if group.grows_with_batch else "no",
        )
        for group in version.groups
        if group.bytes >= _LISTED * version.peak_bytes
    ]
    headings = (">size", "buffers", "what", "made at", "module", "grows with batch")
    return Table(f"Largest buffers at the peak, {name} (estimated)", headings, rows)
