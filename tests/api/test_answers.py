"""A repeated search is answered from the cache, and never from a stale entry."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import autofit
from autofit.api import _job
from autofit.planner import BatchSearch, _cache


def shape(*sizes):
    return jax.ShapeDtypeStruct(sizes, jnp.float32)


def sgd(w, x):
    return w - jax.grad(lambda w: jnp.mean(jnp.tanh(x @ w) ** 2))(w)


def search(step=sgd, width=lambda n: 256, **options):
    config = types.SimpleNamespace(
        train_step=step, example_args=lambda n, depth=16: (shape(depth, width(n)), shape(n, depth))
    )
    return autofit.search(config, **{"budget": "1MiB", "batch_size": 64} | options)


@pytest.fixture
def searches(monkeypatch):
    """Grows by one for each search that is not answered from the cache."""
    made, summarise = [], _job.summarise
    monkeypatch.setattr(_job, "summarise", lambda *args: made.append(None) or summarise(*args))
    return made


@pytest.mark.parametrize("options", [{"batch_size": 2048}, {"batch_size": "max"}, {"maximize": "depth"}])
def test_the_same_question_gets_the_same_report_with_no_search(options, searches):
    cold, warm = search(**options), search(**options)
    probes = tuple(dataclasses.replace(probe, compile_seconds=0.0) for probe in cold.probes)
    times = {"compile_seconds": 0, "planning_seconds": warm.planning_seconds}
    assert len(searches) == 1 and cold.compiles
    assert warm == dataclasses.replace(cold, compiles=0, probes=probes, **times)
    assert (warm.explain(), warm.in_shardings) == (cold.explain(), cold.in_shardings)


@pytest.mark.slow
def test_any_other_question_is_searched(searches):
    def masked(mask):
        return lambda w, x: sgd(w, x * mask)

    def scoped(w, x):
        with jax.named_scope("block"):
            return sgd(w, x)

    scoped.__name__ = "sgd"
    questions = [
        {},
        {"budget": "2MiB"},
        {"donate": 0},
        {"step": scoped},
        {"step": masked(jnp.ones((64, 16)))},
        {"step": masked(jnp.asarray(np.tri(64, 16)))},
    ]
    for count, question in enumerate(questions, start=1):
        search(**question)
        assert len(searches) == count, question


def test_a_step_that_changed_only_at_the_size_found_is_searched_again():
    before = search(batch_size="max")
    after = search(batch_size="max", width=lambda n: 256 if n < 100 else 512)
    assert 100 < after.batch_size < before.batch_size


def test_a_file_of_flags_counts_by_what_it_holds(tmp_path, monkeypatch):
    flags = tmp_path / "flags"
    monkeypatch.setenv("XLA_FLAGS", str(flags))
    flags.write_text("--xla_disable_hlo_passes=cse")
    _cache.store("key", 1)
    assert _cache.load("key") == 1
    flags.write_text("--xla_disable_hlo_passes=fusion")
    assert _cache.load("key") is None


def test_the_answer_is_shown_before_the_frontier_is_estimated(config, command, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(BatchSearch, "_ways", interrupt)
    code, _, err = command("search", config, "--batch-size", 8)
    assert code == 130 and "train_step at batch size 8 on cpu: untouched" in err


def test_an_answer_with_a_frontier_serves_those_who_want_none_but_not_the_reverse(searches):
    assert [row.label for row in search(_frontier=False).frontier] == ["chosen"]
    assert len(search().frontier) > 1 and len(searches) == 2
    search(_frontier=False)
    assert len(searches) == 2


@pytest.mark.slow
def test_explain_estimates_no_frontier_that_it_would_not_show(config, command, tmp_path):
    explain = "explain", config, "--batch-size", 8
    assert "frontier" not in command(*explain)[2]
    assert "frontier" in command(*explain, "--html", tmp_path / "page.html")[2]
