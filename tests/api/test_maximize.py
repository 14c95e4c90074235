"""`search --maximize`: the largest value of a size other than the batch's."""

import json
import runpy
import types

import jax.numpy as jnp
import pytest
from helpers import assert_same, compiled_bytes

import autofit
from autofit import InputError, Plan

SEQUENCES = """
import jax
import jax.numpy as jnp
import numpy as np

budget = "1MiB"
batch_size = 4


def make_train_step(batch_size, length=16):
    def loss_fn(w, x):
        h = x @ w
        return jnp.sum(jnp.tanh(h @ h.mT) @ h) / length

    return jax.jit(jax.grad(loss_fn))


def example_args(batch_size, length=16, rate=0.1):
    normal = lambda *shape: np.float32(np.random.default_rng(0).normal(size=shape))
    return normal(4, 4) / 4, normal(batch_size, length, 4)
"""


def search(shape, step=jnp.sin, budget="4MiB", **options):
    """No plan shrinks this step, so the answer can be worked out by hand."""
    config = types.SimpleNamespace(
        train_step=step, example_args=lambda batch_size, length=64: (jnp.zeros(shape(length)),)
    )
    return autofit.search(config, budget=budget, maximize="length", **options)


@pytest.fixture
def sequences(tmp_path):
    (tmp_path / "config.py").write_text(SEQUENCES)
    return tmp_path / "config.py"


def test_the_length_found_is_stored_used_and_checked(sequences, command):
    page = sequences.with_suffix(".html")
    code, out, err = command("search", sequences, "--maximize", "length", "--json", "--html", page)
    result = json.loads(out)
    length = result["length"]
    assert code == 0 and result["maximized"] == {"length": length} and result["batch_size"] == 4
    assert result["compiles"] <= 6 and f"length {length:,}" in page.read_text()
    assert f"Compiling batch size 4 and length {length:,}, " in err

    tuned, plain = runpy.run_path(result["output"]), runpy.run_path(str(sequences))
    args, untouched = tuned["example_args"](4), plain["make_train_step"](4, length)
    assert tuned["length"] == args[1].shape[1] == length and tuned["plan"] != Plan()
    assert_same(untouched(*args), tuned["train_step"](*args))
    assert compiled_bytes(tuned["train_step"], *args) <= 2**20 < compiled_bytes(untouched, *args) / 2

    code, out, _ = command("check", sequences)
    assert code == 0 and "run at batch size 4, at length 16 and at" in out


@pytest.mark.parametrize(
    ("shape", "budget", "length"),
    [
        (lambda n: (n,), "1.12 MB", 139_264),  # 68 times 2,048.
        (lambda n: (n, n), "72 MB", 2976),  # 93 times 32.
        (lambda n: (n, n, 1000), "3.5 MB", 20),  # Below the default.
    ],
)
def test_a_round_size_in_few_compiles(shape, budget, length):
    report = search(shape, budget=budget)
    assert report.maximized == {"length": length} and report.compiles <= 2 and report.batch_size == 1


def test_a_model_that_needs_a_multiple():
    assert (
        search(lambda n: (n, 1000), lambda x: jnp.sin(x.reshape(-1, 32, 1000)), "2 MB").maximized["length"]
        == 224
    )


def test_a_model_with_a_longest_input():
    report = search(lambda n: (n,), lambda x: x + jnp.arange(512.0)[: len(x)])
    assert report.maximized["length"] == 512 and "No larger length could be tried" in str(report)


def test_data_that_runs_out():
    report = search(lambda n: (min(n, 1024),))
    assert report.maximized["length"] == 1024 and "stops growing at length 1,024" in str(report)


def test_nothing_fits():
    with pytest.raises(autofit.DoesNotFitError, match="at batch size 1 and length 1") as caught:
        search(lambda n: (n, 2**20))
    assert "length 1" in caught.value.report.explain()


def test_a_slowdown_limit_holds_if_it_is_given(sequences):
    assert autofit.search(sequences, maximize="length", max_slowdown=1).slowdown <= 1


def test_a_size_that_changes_nothing():
    with pytest.raises(InputError, match="nothing to maximise"):
        search(lambda n: (8,))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["lenght"], "Did you mean 'length'?"),
        (["rate"], "must be a whole number"),
        ([""], "names a keyword"),
        (["length", "--batch-size", "max"], "contradicts"),
        (["batch_size", "--batch-size", "4"], "contradicts"),
        (["length", "--measure"], "keeps the batch size fixed"),
    ],
)
def test_bad_flags(sequences, command, flags, words):
    code, _, err = command("search", sequences, "--maximize", *flags)
    assert code == 2 and words in err
