"""`objective="throughput"`, and the line that names it."""

import runpy
import types

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_same, normal

import autofit
from autofit import Plan
from autofit.config import Config

ARGS = normal(6, 128, 512) / 64, normal(512, 128, seed=1)
HINT = 'objective="throughput"'


def step_under(wrap=jax.checkpoint):
    def loss_fn(weights, h):
        for w in weights:
            h = wrap(lambda h, w: jnp.tanh(h + jnp.tanh(h @ w) @ w.T))(h, w)
        return jnp.mean(h**2)

    return jax.jit(jax.value_and_grad(loss_fn))


def test_a_step_that_fits_gets_a_faster_plan_and_the_same_values(capsys):
    fitted = autofit.fit_memory(step := step_under(), objective="throughput")
    report = fitted.tune(*ARGS)
    assert report.plan.drop_checkpoints and report.flops < 0.8 * report.untouched_flops
    assert report.probes[0].plan == Plan() and report.probes[0].fits
    assert_same(step(*ARGS), fitted(*ARGS))
    assert HINT not in "".join(report.notes)


@pytest.mark.slow
def test_checkpoints_are_loosened_as_far_as_the_budget_allows():
    free = autofit.fit_memory(step_under(), objective="throughput").tune(*ARGS)
    budget = int(0.8 * free.peak_bytes)
    report = autofit.fit_memory(step_under(), budget, objective="throughput").tune(*ARGS)
    assert report.peak_bytes <= budget < free.peak_bytes
    assert report.plan.drop_checkpoints and report.slowdown < 1


@pytest.mark.slow
def test_a_step_that_does_not_fit_may_lose_its_checkpoints_by_default():
    args = ARGS[0], normal(4096, 128)
    untouched = autofit.fit_memory(step_under()).tune(*args).peak_bytes
    report = autofit.fit_memory(step_under(), int(0.9 * untouched)).tune(*args)
    assert report.plan.drop_checkpoints and report.slowdown < 1


def test_a_step_that_nothing_makes_faster_is_left_in_one_compile():
    report = autofit.fit_memory(step_under(lambda f: f), objective="throughput").tune(*ARGS)
    assert (report.plan, report.compiles) == (Plan(), 1)


@pytest.mark.parametrize(
    ("wrap", "is_said"),
    [
        (jax.checkpoint, True),
        (lambda f: lambda h, w: jax.checkpoint(jnp.sin)(f(h, w)), False),
        (lambda f: f, False),
    ],
    ids=["products again", "little to gain", "no checkpoint"],
)
def test_the_default_says_when_throughput_would_pay(wrap, is_said, caplog, capsys):
    report = autofit.fit_memory(step_under(wrap)).tune(*ARGS)
    assert (report.plan, report.compiles) == (Plan(), 1)
    assert (caplog.text + capsys.readouterr().err).count(HINT) == is_said


@pytest.mark.slow
def test_measuring_times_the_untouched_step_too():
    report = autofit.fit_memory(step_under(), objective="throughput", measure=True).tune(*ARGS)
    (times,) = (note for note in report.notes if note.startswith("Run on"))
    assert "untouched," in times and "own checkpoints dropped," in times


def test_an_unknown_objective_is_refused():
    with pytest.raises(autofit.InputError, match="throughput"):
        autofit.fit_memory(objective="speed")


@pytest.mark.slow
def test_the_command_stores_the_objective(config, command):
    text = config.read_text().replace('"4MiB"', '"64MiB"').replace("h + jnp.tanh(h @ w) @ w.T", "layer(h, w)")
    config.write_text(text + "layer = jax.checkpoint(lambda h, w: jnp.tanh(h + jnp.tanh(h @ w) @ w.T))\n")
    assert command("search", config, "--objective", "throughput")[0] == 0
    tuned = runpy.run_path(str(config.with_name("config_tuned.py")))
    assert tuned["plan"].drop_checkpoints and tuned["train_step"].settings["objective"] == "throughput"


@pytest.mark.parametrize(("given", "taken"), [("throughput",) * 2, ("v_prediction", None), (jnp.mean, None)])
def test_a_config_may_have_an_objective_of_its_own(given, taken):
    config = types.SimpleNamespace(train_step=step_under(), example_args=lambda n: ARGS, objective=given)
    assert Config.load(config).settings.get("objective") == taken
