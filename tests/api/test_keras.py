"""`fit_keras`, against the same model without it."""

import logging
import re

import jax
import keras
import numpy as np
import pytest
from helpers import assert_same, normal

import autofit

X, Y = normal(4096 + 512, 8), normal(4096 + 512, 1, seed=1)


def make_model(**options):
    keras.utils.set_random_seed(0)
    hidden = keras.layers.Dense(256, activation="tanh")
    model = keras.Sequential([keras.Input((8,)), hidden, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse", **options)
    return model


def assert_trains_alike(train, budget="2MiB", placement="keep", **options):
    results = []
    for is_fitted in (False, True):
        model = make_model(**options)
        if is_fitted:
            autofit.fit_keras(model, budget, placement=placement)
        results.append((train(model), model.get_weights()))
    assert_same(*results)
    return model


def fit(model):
    return model.fit(X, Y, batch_size=2048, shuffle=False, verbose=0).history


@pytest.fixture
def said(caplog):
    caplog.set_level(logging.INFO, "absl")
    return lambda: [message for message in caplog.messages if re.match("autofit: (?!compiling)", message)]


def test_several_steps_at_a_time_and_a_short_last_batch(said, tmp_path):
    model = assert_trains_alike(fit, steps_per_execution=2)
    full, _short = said()
    assert "microbatches" in full and model.jit_compile
    model.save(tmp_path / "model.keras")
    assert_same(model.get_weights(), keras.saving.load_model(tmp_path / "model.keras").get_weights())


def test_compiling_again_takes_the_new_loss(said):
    def train(model):
        first = model.train_on_batch(X, Y)
        model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "log_cosh")
        return first, model.train_on_batch(X, Y)

    assert_trains_alike(train)
    assert len(said()) == 2


def test_data_parallel(said):
    with keras.distribution.DataParallel().scope():
        model = assert_trains_alike(lambda m: m.fit(X, Y, len(X), shuffle=False, verbose=0).history, "1MiB")
    assert len(model.weights[0].value.sharding.device_set) == 4
    assert ["microbatches" in line for line in said()] == [True]


def test_state_that_a_plan_spreads_over_devices():
    def train(model):
        return model.fit(X, Y, len(X), epochs=2, shuffle=False, verbose=0).history, model.predict(
            X[:4], verbose=0
        )

    model = assert_trains_alike(train, "1MiB", placement="allow-shard")
    assert len(model.weights[0].value.sharding.device_set) == 4


@pytest.mark.slow
def test_validation_and_prediction_are_fitted_and_reported():
    def train(model):
        history = model.fit(X, Y, len(X), validation_data=(X, Y), shuffle=False, verbose=0).history
        return history, model.predict(np.concatenate([X, X]), len(X), verbose=0)

    want, model = train(make_model()), make_model()
    fitted = autofit.fit_keras(model, "2MiB", batch_axes={"data": (0, 0)})
    before = fitted.tune(X, Y)
    assert list(fitted.reports) == ["train_step"] and model.optimizer.iterations == 0
    assert_same(want, train(model))
    assert list(fitted.reports) == ["train_step", "test_step", "predict_step"]
    assert fitted.reports["train_step"].plan == before.plan
    assert all(r.plan != autofit.Plan() and r.peak_bytes <= 2**21 for r in fitted.reports.values())
    assert "predict_step" not in vars(model)


def test_a_prediction_that_cannot_fit_the_budget_still_runs(said):
    def predict(is_fitted):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(2**15, name="wide")], name="net")
        if is_fitted:
            autofit.fit_keras(model, "1MiB")
        return model.predict_on_batch(X[:2])

    assert_same(predict(False), predict(True))
    assert "runs over that budget" in said()[-1] and "state.trainable['net/wide/kernel']" in said()[-1]


@pytest.mark.slow
def test_weights_on_the_host_are_evaluated_from_there():
    def evaluate(model):
        return model.test_on_batch(X[:8], Y[:8]), model.predict(X[:8], 4, verbose=0)

    want = evaluate(model := make_model())
    fitted, kernel = autofit.fit_keras(model), model.layers[0].kernel
    kernel.assign(jax.device_put(kernel.value, kernel.value.sharding.with_memory_kind("pinned_host")))
    assert_same(want, evaluate(model))
    assert kernel.value.sharding.memory_kind == "pinned_host"
    assert all(report.plan.offload for report in fitted.reports.values())


def test_a_refusal_keeps_the_weights_and_a_second_call_replaces_the_budget():
    model, x = make_model(), np.zeros((2**16, 8), np.float32)
    before = model.get_weights()
    autofit.fit_keras(model, "1MiB")
    with pytest.raises(autofit.DoesNotFitError):
        model.fit(x, x[:, :1], batch_size=len(x), verbose=0)
    assert_same(before, model.get_weights())
    autofit.fit_keras(model, "1GiB")
    assert model.fit(x, x[:, :1], batch_size=len(x), verbose=0).history == {"loss": [0.0]}


def test_an_eager_model_is_left_alone(said):
    assert_trains_alike(lambda model: model.train_on_batch(X[:4], Y[:4]), run_eagerly=True)
    assert "is not fitted" in said()[0]


def test_bad_input(monkeypatch):
    model = make_model()
    with pytest.raises(autofit.InputError, match=r"takes a keras\.Model"):
        autofit.fit_keras(model.train_step)
    with pytest.raises(autofit.InputError, match="budget"):
        autofit.fit_keras(model, "lots")
    with pytest.raises(autofit.InputError, match=r"model\.compile first"):
        autofit.fit_keras(keras.Sequential([keras.layers.Dense(1)])).tune(X, Y)
    monkeypatch.setattr(keras.config, "is_nnx_enabled", lambda: True)
    with pytest.raises(autofit.InputError, match="NNX mode"):
        autofit.fit_keras(model)
    monkeypatch.setattr(keras.config, "backend", lambda: "torch")
    with pytest.raises(autofit.InputError, match="KERAS_BACKEND=jax"):
        autofit.fit_keras(model)
