"""`fit_keras`, against the same model without it."""

import logging
import re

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
    monkeypatch.setattr(keras.config, "is_nnx_enabled", lambda: True)
    with pytest.raises(autofit.InputError, match="NNX mode"):
        autofit.fit_keras(model)
    monkeypatch.setattr(keras.config, "backend", lambda: "torch")
    with pytest.raises(autofit.InputError, match="KERAS_BACKEND=jax"):
        autofit.fit_keras(model)
