"""Charts of memory, drawn as SVG."""

import math
from collections.abc import Iterable, Iterator, Sequence
from html import escape

from autofit._base.units import format_bytes
from autofit.planner import Breakdown, Weighed
from autofit.report._tables import basis

_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 980, 330, 84, 34, 300
# The axis ends this far above the highest figure, and has at most this many steps of a power of two.
_HEADROOM, _MOST_STEPS = 1.05, 6
# A budget is not drawn above this multiple of the peak, where it would flatten the rest.
_HIGHEST_BUDGET = 4
# Nor is a plan that takes over these multiples of the chosen plan's time, or of the budget.
_SLOWEST, _LARGEST = 2.5, 4
_BEFORE, _AFTER, _BUDGET, _CHOSEN = "#8a94a6", "#1f7ae0", "#d9480f", "#2b8a3e"


class _Frame:
    """An axis of bytes up to `peak`, with the budget's line and a legend."""

    def __init__(self, peak: int, budget: int) -> None:
        self._budget = budget
        self._top = _HEADROOM * max(peak, budget if budget <= _HIGHEST_BUDGET * peak else 1)

    def y(self, size: float) -> str:
        return f"{_BOTTOM - (_BOTTOM - _TOP) * size / self._top:.1f}"

    def around(self, title: str, marks: Iterable[str], legend: Sequence[tuple[str, str]]) -> str:
        """`legend` has labels with their colours."""
        parts = [*self._grid(), *marks]
        if self._budget <= self._top:
            parts.append(
                self._rule(self._budget, f'stroke="{_BUDGET}" stroke-width="2" stroke-dasharray="7 5"')
            )
        entries = [*legend, (f"budget: {format_bytes(self._budget)}", _BUDGET)]
        for i, (label, colour) in enumerate(entries):
            x = _LEFT + (_WIDTH - _LEFT) * i // len(entries)
            parts.append(f'<rect x="{x}" y="6" width="12" height="12" fill="{colour}"/>')
            parts.append(f'<text x="{x + 18}" y="17">{label}</text>')
        return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title}">{"".join(parts)}</svg>'

    def _grid(self) -> Iterator[str]:
        for size in range(0, int(self._top) + 1, max(int(_tick(self._top)), 1)):
            yield self._rule(size, 'stroke="#8884"')
            place = f'x="{_LEFT - 8}" y="{self.y(size)}" dy="4"'
            yield f'<text {place} text-anchor="end">{format_bytes(size)}</text>'

    def _rule(self, size: float, style: str) -> str:
        return f'<line x1="{_LEFT}" x2="{_WIDTH}" y1="{self.y(size)}" y2="{self.y(size)}" {style}/>'


def _tick(span: float) -> float:
    return 2.0 ** math.ceil(math.log2(span / _MOST_STEPS))


def _below(x: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{_HEIGHT - 10}" text-anchor="{anchor}">{text}</text>'


def memory(before: Breakdown, after: Breakdown, budget: int) -> str:
    """Memory over one step."""
    frame = _Frame(max(*before.timeline, *after.timeline, 1), budget)

    def area(sizes: Sequence[int], colour: str) -> str:
        step = (_WIDTH - _LEFT) / (len(sizes) - 1)
        points = " ".join(f"{_LEFT + i * step:.1f},{frame.y(size)}" for i, size in enumerate(sizes))
        return (
            f'<polygon points="{_LEFT},{_BOTTOM} {points} {_WIDTH},{_BOTTOM}" fill="{colour}" opacity=".22"/>'
            f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="1.6"/>'
        )

    curves = [("untouched", before, _BEFORE)]
    if after != before:
        curves.append(("with the plan", after, _AFTER))
    marks = [area(version.timeline, colour) for _, version, colour in curves]
    marks += [_below(_LEFT, "start of the step", "start"), _below(_WIDTH, "end", "end")]
    legend = [(f"{name}: {format_bytes(max(v.timeline))} ({basis(v)})", colour) for name, v, colour in curves]
    return frame.around("Memory over one step", marks, legend)


def trade_off(weighed: Sequence[Weighed], budget: int) -> str:
    """Memory against time, with a dot for each plan. The chosen one is last."""
    chosen = weighed[-1]
    most_bytes = _LARGEST * max(budget, chosen.bytes)
    shown = [w for w in weighed if w.slowdown <= _SLOWEST * chosen.slowdown and w.bytes <= most_bytes]
    frame, times = _Frame(max(w.bytes for w in shown) or 1, budget), [w.slowdown for w in shown]
    tick = _tick(_HEADROOM * max(times) - min(times) or 1)
    first, last = min(times) - tick / 2, max(times) + tick / 2

    def x(slowdown: float) -> float:
        return _LEFT + (_WIDTH - _LEFT) * (slowdown - first) / (last - first)

    def dot(each: Weighed) -> str:
        radius, colour = (8, _CHOSEN) if each is chosen else (5, _AFTER) if each.compiled else (4, _BEFORE)
        words = f"{escape(each.words)}: {format_bytes(each.bytes)}, {each.slowdown:.2f}x"
        place = f'cx="{x(each.slowdown):.1f}" cy="{frame.y(each.bytes)}"'
        return f'<circle {place} r="{radius}" fill="{colour}"><title>{words}</title></circle>'

    ticks = (i * tick for i in range(math.ceil(first / tick), math.ceil(last / tick)))
    marks = [*map(dot, shown), *(_below(x(each), f"{each:.3g}x the time", "middle") for each in ticks)]
    legend = [("estimated", _BEFORE), ("compiled", _AFTER), ("chosen", _CHOSEN)]
    return frame.around("Memory against time", marks, legend)
