"""A report as HTML, with no scripts and nothing to fetch."""

from collections.abc import Sequence
from html import escape

from autofit._base.files import MARK
from autofit._base.units import format_bytes
from autofit.planner import Explanation, sizes_in_words
from autofit.report import _charts, _tables
from autofit.report._findings import Findings

# Scoped, and in the text's own colour, so that it sits in a light or a dark notebook.
_STYLE = """
.autofit { font: 15px/1.5 system-ui, sans-serif; max-width: 980px; margin: 0 auto; }
.autofit h1 { font-size: 24px; margin: 16px 0 4px; overflow-wrap: anywhere; }
.autofit h2 { font-size: 16px; margin: 28px 0 6px; }
.autofit p { margin: 4px 0; opacity: .75; }
.autofit .figures { display: flex; flex-wrap: wrap; gap: 12px 40px; margin: 14px 0; }
.autofit .figures b { display: block; font-size: 20px; }
.autofit .figures span { opacity: .75; font-size: 13px; }
.autofit .scroll { overflow-x: auto; }
.autofit table { border-collapse: collapse; font-size: 13.5px; font-variant-numeric: tabular-nums; }
.autofit th, .autofit td { padding: 4px 16px 4px 0; text-align: left; border-bottom: 1px solid #8884; }
.autofit td { white-space: pre-wrap; }
.autofit .figure { text-align: right; white-space: pre; }
.autofit svg { width: 100%; height: auto; font-size: 13px; fill: currentColor; }
"""


def _table(table: _tables.Table) -> str:
    if not table.rows:
        return ""
    kinds = [' class="figure"' if heading.startswith(">") else "" for heading in table.headings]

    def row(tag: str, cells: Sequence[str]) -> str:
        inside = "".join(f"<{tag}{kind}>{escape(cell)}</{tag}>" for kind, cell in zip(kinds, cells))
        return f"<tr>{inside}</tr>"

    head = row("th", [heading.removeprefix(">") for heading in table.headings])
    body = "".join(row("td", cells) for cells in table.rows)
    return f'<h2>{escape(table.title)}</h2><div class="scroll"><table>{head}{body}</table></div>'


def fragment(report: Findings, found: Explanation) -> str:
    batch = f", {sizes_in_words(report.batch_size, report.maximized)}" if report.batch_size else ""
    figures = {
        "plan": report.plan.describe(),
        f"peak ({report.basis})": format_bytes(report.peak_bytes),
        "budget": format_bytes(report.budget_bytes),
        **({f"on the host ({report.basis})": report.host_memory} if report.host_bytes else {}),
        "time against untouched (estimated)": f"{report.slowdown:.2f}x",
    }
    parts = [
        f"<h1>{escape(f'{report.name} on {report.target}{batch}')}</h1>",
        '<div class="figures">',
        *(f"<div><span>{name}</span><b>{escape(value)}</b></div>" for name, value in figures.items()),
        "</div>",
        *(f"<p>{escape(line)}</p>" for line in (report.usable_memory, *report.notes)),
        "<h2>Memory over one step (its course is estimated)</h2>",
        _charts.memory(found.before, found.after, report.budget_bytes),
        "<h2>The plans that were weighed (times are estimated)</h2>",
        _charts.trade_off(found.weighed, report.budget_bytes),
        _table(_tables.frontier(report)),
        *map(_table, _tables.explanation(report, found)),
        _table(_tables.probes(report)),
        f"<p>{escape(_tables.SCOPE)}</p>",
    ]
    return f'<style>{_STYLE}</style>\n<div class="autofit">\n' + "\n".join(parts) + "\n</div>"


def page(report: Findings, found: Explanation) -> str:
    return (
        f'<!doctype html>\n<!-- {MARK} -->\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width"><meta name="color-scheme" content="light dark">\n'
        f"<title>autofit: {escape(report.name)}</title>\n"
        f'<body style="margin: 16px">\n{fragment(report, found)}\n</body>\n</html>\n'
    )
