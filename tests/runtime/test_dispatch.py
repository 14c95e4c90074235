"""A fitted step tells calls apart wherever `jax.jit` does."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, normal
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType
from steps import SPLIT, compiles_of, sgd, weights

import autofit
from autofit import Plan, targets

ONE = np.float32(1)
COLUMNS = Layout((1, 0))


@dataclasses.dataclass(unsafe_hash=True)
class Settings:
    rate: float


@pytest.mark.parametrize(
    "wrap", [lambda f: f, lambda f: jax.jit(f, static_argnums=1)], ids=["bare", "jitted"]
)
def test_a_static_argument_that_is_changed_in_place(wrap):
    """The oracle is the step itself, because `jax.jit` misses such a change on JAX 0.10."""
    oracle, settings = wrap(lambda w, settings: w * settings.rate), Settings(0)
    step = autofit.apply(wrap(lambda w, settings: w * settings.rate), Plan())
    for settings.rate in (2.0, 3.0, 2.0):
        assert step(ONE, settings) == oracle(ONE, settings)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    "clear", [lambda _: jax.clear_caches(), lambda f: f.clear_cache()], ids=["all", "its own"]
)
def test_clearing_a_cache_traces_again(clear, nested):
    settings = Settings(2.0)
    jitted = jax.jit(lambda w: w * settings.rate)
    step = autofit.apply(jitted, Plan())
    run = (lambda: jax.jit(lambda w: step(w))(ONE)) if nested else lambda: step(ONE)
    run()
    settings.rate = 3.0
    assert run() == 2
    clear(jitted)
    assert run() == 3


def test_clearing_another_functions_cache_compiles_nothing():
    step, args = autofit.apply(jax.jit(sgd), SPLIT), (weights(), normal(4, 4, 8))
    step(*args)
    jax.jit(jnp.cumsum).clear_cache()
    with compiles_of("sgd") as compiles:
        step(*args)
    assert not compiles


def test_settings_that_change_a_trace():
    step = autofit.apply(jax.jit(lambda w: w * jnp.arange(2).dtype.itemsize), Plan())
    assert step(ONE) == 4
    with jax.enable_x64():
        assert step(ONE) == 8
    assert step(ONE) == 4


def test_settings_that_change_the_devices():
    step = autofit.apply(jax.jit(lambda w: w + 1), Plan())
    for devices in (jax.devices()[:2], jax.devices()[2:]):
        with jax.set_mesh(jax.make_mesh((2,), ("data",), (AxisType.Auto,), devices=devices)):
            assert step(ONE).devices() == set(devices)
    for device in jax.devices()[1:3]:
        with jax.default_device(device):
            assert step(ONE).devices() == {device}


def by_columns(x):
    return jax.device_put(x, Format(COLUMNS, x.sharding))


@pytest.mark.parametrize("order", [1, -1], ids=["default first", "own first"])
@pytest.mark.parametrize("fit", [autofit.fit_memory, lambda f: autofit.apply(f, SPLIT)], ids=["fit", "split"])
@pytest.mark.slow
def test_an_argument_keeps_its_layout(fit, order):
    jitted, x = jax.jit(sgd), jax.device_put(normal(16, 8), jax.devices()[0])
    step, both = fit(jitted), [x, by_columns(x)][::order]
    with compiles_of("sgd") as compiles:
        got = [step(weights(), x) for x in both * 2]
    assert len(compiles) == 2
    assert_same([jitted(weights(), x)] * 4, got)
    for x in both:
        assert step.lower(weights(), x).compile().input_formats[0][1].layout == x.format.layout


def test_a_layout_that_was_tuned_for_abstractly_serves_the_array():
    step, x = autofit.fit_memory(jax.jit(sgd)), by_columns(jnp.ones((16, 8)))
    plain, own = (
        step.tune(weights(), jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s))
        for s in (x.sharding, x.format)
    )
    with compiles_of("sgd") as compiles:
        step(weights(), x)
    assert not compiles
    assert plain.fingerprint != own.fingerprint


@pytest.mark.parametrize("target", ["tpu-v5e", "h100"])
def test_a_layout_is_kept_for_an_absent_target(target):
    try:
        targets.resolve(target).devices(1)
    except autofit.TargetError as error:
        pytest.skip(str(error))
    step, x = autofit.fit_memory(target=target)(jax.jit(lambda x: x + 1)), by_columns(jnp.ones((256, 512)))
    assert 'mhlo.layout_mode = "{0,1}"' in step.lower(x).as_text()
    assert_same(x + 1, step(x))
