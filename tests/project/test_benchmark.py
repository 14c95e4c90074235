"""The benchmark's expert trains as the untouched step does, and its tables are judged rightly."""

import pathlib
import sys

import jax
import numpy as np
import pytest
from helpers import assert_same, count, normal

from autofit import graph, targets

sys.path.insert(0, str(pathlib.Path(__file__).parents[2] / "scripts"))

import benchmark
from bench import goals, long_context, step_time, timing
from bench.chunks import Chunks
from bench.models import Decoder, StateSpaceModel, ViT
from bench.recipes import Recipe, make_step
from bench.results import Results, Row
from bench.workloads import Workload

CASES = {
    "everything at once": (
        Workload(Decoder(2, 8, heads=2, classes=11), (12,), (12,), padded=True),
        Recipe("nothing_saveable", slices=2, chunks=Chunks(2, 3, 4), in_place=True, stacked=True),
    ),
    "masked keys skipped": (
        Workload(Decoder(1, 8, heads=2, classes=11), (12,), (12,)),
        Recipe(chunks=Chunks(queries=6, skip_masked=True)),
    ),
    "vit": (
        Workload(ViT(1, 8, heads=2, patch=2, classes=3), (4, 4, 1), ()),
        Recipe(chunks=Chunks(queries=2)),
    ),
    "ssm": (Workload(StateSpaceModel(1, 8), (4, 3), ()), Recipe(chunks=Chunks(mlp_rows=2))),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_a_recipe_gives_the_untouched_values(case):
    workload, recipe = CASES[case]
    steps = make_step(workload), make_step(workload, recipe)
    untouched, by_hand = (count(graph.trace(step, *workload.shapes(4)), "dot_general") for step in steps)
    assert by_hand > untouched
    state, batch = workload.numpy_arrays(4)
    # Under the workload's own small weights, attention is nearly a mean whatever the queries are.
    state = state._replace(params=jax.tree.map(lambda x: 0.5 * normal(*x.shape), state.params))
    assert_same(*(step(*jax.tree.map(np.array, (state, batch))) for step in steps))


def test_a_rival_is_kept_if_it_is_nearly_the_fastest_within_some_budget():
    seconds = {"fast": 1.0, "close": 1.1, "slow": 1.5, "lean": 3.0, "too large": 0.1}
    peaks = {"fast": 8, "close": 8, "slow": 6, "lean": 2, "too large": 11}
    assert step_time.contenders(seconds, peaks, [10, 3, 1]) == {"fast", "close", "lean"}


def test_only_plans_that_clearly_differ_are_judged_for_order(tmp_path):
    run, estimated = {"a": 1.0, "b": 1.05, "c": 2.0}, {"a": 3.0, "b": 1.0, "c": 3.0}
    results = Results(tmp_path / "results.json")
    for row in step_time.ordered_pairs("model", run, estimated, "made up"):
        results.add(row)
    pairs = [(row["faster"], row["slower"], row["right"]) for row in results.tables()[step_time.ORDER]]
    assert pairs == [("a", "c", False), ("b", "c", True)]
    (goal,) = goals.summary(results.tables())
    assert (goal["result"], goal["met"], goal["cases"]) == (0.5, False, 2)


def test_long_sequences_are_judged_against_the_expert_and_a_refusal_fails():
    def row(name, step, **figures):
        return {"target": "h100", "row": name, "step": step, **figures}

    rows = [
        row("8192", "expert", **{"estimated s": 2.0}),
        row("8192", "autofit", **{"estimated s": 1.0}),
        row("32768", "expert", **{"estimated s": 2.0}),
        row("32768", "autofit", fits=False),
        row("longest", "expert", tokens=200_000),
        row("longest", "autofit", tokens=300_000),
    ]
    verdicts = [(goal["result"], goal["met"]) for goal in goals.summary({long_context.TABLE: rows})]
    assert verdicts == [(0.5, True), (float("inf"), False), (300_000, True), (1.5, False)]


def test_a_new_run_replaces_only_the_models_that_it_measures(tmp_path):
    for cases in (["a old", "b old"], ["a new", "a newer"]):
        results = Results(tmp_path / "results.json")
        for case in cases:
            results.add(Row("table", dict(zip(("model", "plan"), case.split())), {}, "made up"))
    assert [row["model"] + row["plan"] for row in results.tables()["table"]] == ["bold", "anew", "anewer"]


def test_what_has_no_compiler_is_skipped_with_a_line(monkeypatch, tmp_path, capsys):
    for name in ("tpu_compiler", "cuda_compiler"):
        monkeypatch.setattr(targets, name, lambda: targets.Compiler(False, "it is missing", "install it"))
    monkeypatch.setattr(benchmark, "pool_host_memory", lambda: None)
    flags = ["--sections", "largest", "sharding", "--shard-targets", "tpu-v5e:64"]
    monkeypatch.setattr(sys, "argv", ["", *flags, f"--cache={tmp_path}", f"--output={tmp_path}/results.json"])
    assert benchmark.main() == 0
    skipped = ("largest for tpu-v5e", "sharding for tpu-v5e:64", "largest for h100")
    assert capsys.readouterr().err.splitlines() == [
        f"Skipped {what}: it is missing. Try: install it" for what in skipped
    ]


def test_a_slow_spell_that_falls_on_every_step_is_taken_out():
    steady = timing.without_drift({"a": [1, 2, 1], "b": [3, 6, 3], "c": [2, 4, 3]})
    assert steady == {"a": [1, 1, 1], "b": [3, 3, 3], "c": [pytest.approx(x) for x in (2, 2, 3)]}
