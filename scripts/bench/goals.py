"""The goals, each judged from the rows measured so far."""

import math
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from bench import (
    accumulation,
    attention,
    bf16,
    estimates,
    largest_batch,
    long_context,
    many_cards,
    overhead,
    published,
    scaling,
    step_time,
    tuning,
    vit_l16,
)

Tables = dict[str, list[dict[str, Any]]]
_TRANSFORMERS = ("vit", "decoder", "scanned")


class Goal(NamedTuple):
    """It is met if `reduce(values)` is "at least" or "at most" the limit, as `relation` says."""

    measure: str
    values: list[float]
    reduce: Callable[[list[float]], float]
    relation: str
    limit: float
    basis: str


def summary(tables: Tables) -> list[dict[str, Any]]:
    """One row for each goal that has figures."""
    rows = []
    for group in (_time, _long_context, _many_cards, _batch, _memory_estimate, _tuning, _rewrites):
        for measure, values, reduce, relation, limit, basis in group(tables):
            if values:
                result = reduce(values)
                met = result >= limit if relation == "at least" else result <= limit
                verdict = {"goal": f"{relation} {limit:g}", "result": result, "met": met}
                rows.append({"measure": measure, **verdict, "cases": len(values), "basis": basis})
    return rows


def _rows(tables: Tables, table: str, **where: Any) -> list[dict[str, Any]]:
    return [row for row in tables.get(table, []) if where.items() <= row.items()]


def _column(tables: Tables, table: str, name: str, **where: Any) -> list[float]:
    return [row[name] for row in _rows(tables, table, **where) if row.get(name) is not None]


def _median_and_worst(
    measure: str, values: list[float], median: float, worst: float, basis: str
) -> list[Goal]:
    sizes = [abs(value) for value in values]
    return [
        Goal(f"{measure}: median", sizes, statistics.median, "at most", median, basis),
        Goal(f"{measure}: worst", sizes, max, "at most", worst, basis),
    ]


def _time(tables: Tables) -> Iterator[Goal]:
    errors = _column(tables, published.TABLE, "error, %", **{"held out": True})
    measure = "Error of the step time on published rows held out, %"
    yield from _median_and_worst(measure, errors, 15, 25, "estimated against published")

    for row in _rows(tables, attention.TABLE, target=attention.ALL, **{"held out": True}):
        measure = f"Error of attention's time on rows held out, {row['attention']}, %"
        basis = "estimated against measured"
        yield Goal(f"{measure}: median", [row["median error, %"]], max, "at most", 10, basis)
        yield Goal(f"{measure}: worst", [-row["lowest, %"], row["highest, %"]], max, "at most", 25, basis)

    right = _column(tables, step_time.ORDER, "right")
    measure = "Share of pairs of plans in the right order"
    yield Goal(measure, right, statistics.fmean, "at least", 0.9, "estimated against run")

    # A refusal where a hand recipe fits counts as infinitely slow.
    timed = [row for row in _rows(tables, step_time.TABLE) if row["hand ms"] is not None]
    shares = [row["ratio"] or math.inf for row in timed if row["memory"] != step_time.PER_BLOCK_BUDGET]
    yield from _median_and_worst("Step time against the best hand recipe", shares, 0.95, 1.05, "run")
    timed = [row for row in timed if row["memory"] == step_time.PER_BLOCK_BUDGET and row["splittable"]]
    ratios = [row["ratio"] or math.inf for row in timed]
    yield Goal("Step time against per-block remat at its memory: worst", ratios, max, "at most", 0.9, "run")
    spreads = _column(tables, step_time.PLANS, "spread, %")
    yield Goal("Spread of one plan timed twice, %: worst", spreads, max, "at most", 3, "run")


def _long_context(tables: Tables) -> Iterator[Goal]:
    def figure(name: str, row: str, step: str = long_context.AUTOFIT) -> list[float]:
        """A refusal counts as infinitely slow."""
        found = _rows(tables, long_context.TABLE, target="h100", row=row, step=step)
        return [each.get(name, math.inf) or 0 for each in found]

    def ratio(name: str, row: str, *other: str) -> list[float]:
        return [ours / theirs for ours, theirs in zip(figure(name, row), figure(name, *other))]

    seconds, expert = "estimated s", long_context.EXPERT
    for row, limit in (("8192", 0.75), ("32768", 0.85), ("131072", 1), ("131072-offload", 0.9)):
        measure = f"Llama 3 8B, {row}: step time against the expert"
        yield Goal(measure, ratio(seconds, row, row, expert), max, "at most", limit, "estimated")
    measure = "Llama 3 8B, 524288-offload: seconds a step"
    yield Goal(measure, figure(seconds, "524288-offload"), max, "at most", 800, "estimated")
    for row in ("qwen3-padded", "qwen3-packed"):
        measure = f"{row}: step time against causal"
        yield Goal(measure, ratio(seconds, row, "qwen3-causal"), max, "at most", 1.15, "estimated")
    measure = "Llama 3 8B: the longest sequence"
    yield Goal(measure, figure("tokens", "longest"), min, "at least", 262_144, "compiled")
    longer = ratio("tokens", "longest", "longest", expert)
    yield Goal(f"{measure}, against the expert's", longer, min, "at least", 2, "compiled")


def _many_cards(tables: Tables) -> Iterator[Goal]:
    def figure(name: str, **case: str) -> list[float]:
        """A refusal counts as infinitely slow, and as endless compiles."""
        return [each.get(name, math.inf) for each in _rows(tables, many_cards.TABLE, target="h100:8", **case)]

    seconds, measure = "estimated s", "Llama 3 8B on eight cards"
    yield Goal(
        f"{measure}, 1048576: seconds a step",
        figure(seconds, row="1048576"),
        max,
        "at most",
        420,
        "estimated",
    )
    alone = _rows(tables, long_context.TABLE, target="h100", row="131072", step=long_context.AUTOFIT)
    faster = [one.get(seconds, 0) / eight for one, eight in zip(alone, figure(seconds, row="131072"))]
    yield Goal(f"{measure}, 131072: speed against one", faster, min, "at least", 7, "estimated")
    yield Goal(
        "One sequence on eight cards: compiles for a fit", figure("compiles"), max, "at most", 4, "counted"
    )


def _batch(tables: Tables) -> Iterator[Goal]:
    found = _rows(tables, largest_batch.TABLE, step="autofit")
    patient = _rows(tables, largest_batch.TABLE, step=largest_batch.AS_SLOW)
    as_slow = {(row["model"], row["target"]): row["against the expert"] for row in (*found, *patient)}
    loose = [not within for within in _column(tables, largest_batch.TIGHTNESS, "within 3%")]
    for measure, values, limit in (
        (
            "against per-block remat: worst transformer",
            [row["against per-block"] for row in found if row["model"] in _TRANSFORMERS],
            2,
        ),
        (
            "against the stronger expert: worst model",
            _column(tables, largest_batch.TABLE, "against the expert", step="autofit"),
            1,
        ),
        ("against the stronger expert, allowed its time: worst model", list(as_slow.values()), 1),
        ("with bf16 over the exact one: worst width", _column(tables, bf16.LARGEST, "ratio"), 1.3),
    ):
        yield Goal(f"Largest batch {measure}", values, min, "at least", limit, "compiled")
    yield Goal("Searches that stop over 3% short of their plan's batch", loose, sum, "at most", 0, "compiled")


def _memory_estimate(tables: Tables) -> Iterator[Goal]:
    for models, table in (("unseen", estimates.TABLE), ("the benchmark's own", tuning.ESTIMATES)):
        for name, median, worst in ((estimates.BEFORE, 10, 25), (estimates.AFTER, 3, 10)):
            measure, errors = f"Memory estimate on {models} models, {name}", _column(tables, table, name)
            yield from _median_and_worst(measure, errors, median, worst, "estimated against compiled")


def _tuning(tables: Tables) -> Iterator[Goal]:
    for mode, limit in (("decorator", 3), ("largest batch", 4), ("warm cache", 1)):
        compiles = _column(tables, tuning.COMPILES, "compiles", mode=mode)
        yield Goal(f"Compiles, {mode}: worst", compiles, max, "at most", limit, "counted")
    for name, limit, basis in (("compiles", 0, "counted"), ("against tracing", 2, "run")):
        values = _column(tables, vit_l16.REPEATED, name)
        yield Goal(f"A repeated ViT-L/16 search: {name}", values, max, "at most", limit, basis)
    planning = [row["planning s"] / row["one compile s"] for row in _rows(tables, vit_l16.TABLE)]
    yield Goal("Planning for ViT-L/16 against one compile", planning, max, "at most", 1, "run")
    growth = _column(tables, scaling.TABLE, "ratio")
    yield Goal("Planning time at ten times the size: worst", growth, max, "at most", 12, "run")


def _rewrites(tables: Tables) -> Iterator[Goal]:
    def accumulated(name: str) -> list[float]:
        return _column(tables, accumulation.TABLE, name, step="autofit")

    for measure, values, limit, basis in (
        ("Extra FLOPs for ViT-L/16, %", _column(tables, vit_l16.TABLE, "extra FLOPs, %"), 5, "counted"),
        ("Call overhead against jax.jit", _column(tables, overhead.TABLE, "ratio", leaves=1000), 1.1, "run"),
        ("Accumulation: memory against hand", accumulated("memory against hand"), 1.05, "compiled"),
        ("Accumulation: FLOPs against hand", accumulated("FLOPs against hand"), 1.02, "counted"),
        ("bf16: gradient error against hand: worst", _column(tables, bf16.ERROR, "ratio"), 1.25, "run"),
        ("bf16: memory against hand: worst", _column(tables, bf16.MEMORY, "ratio"), 1.1, "compiled"),
    ):
        yield Goal(measure, values, max, "at most", limit, basis)
