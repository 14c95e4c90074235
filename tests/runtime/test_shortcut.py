"""Later calls go through the dispatcher of `jax.jit`, and behave as they did before it."""

import enum
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, normal
from jax.experimental.layout import Format, Layout
from steps import SPLIT, assert_same_placement, sgd, weights

import autofit
from autofit import Plan
from autofit.capture import Step
from autofit.planner import Settings
from autofit.runtime import Choice, PlanSource, Wrapper


@pytest.fixture
def settle(monkeypatch):
    """Calls a step until autofit's Python no longer reads its arguments."""
    reads, flatten = [], Step.flatten
    monkeypatch.setattr(Step, "flatten", lambda *args: reads.append(None) or flatten(*args))

    def run(step, *args, **kwargs):
        for _ in range(3):
            step(*args, **kwargs)
        reads.clear()
        results = step(*args, **kwargs)
        assert not reads
        return results

    return run


def scaled(w, by, key):
    return {"w": w * by, "key": jax.random.split(key)[0]}


def test_each_signature_keeps_its_own_executable(settle):
    oracle, step, key = jax.jit(scaled), autofit.apply(jax.jit(scaled), Plan()), jax.random.key(0)
    w = jnp.asarray(normal(2, 4))
    columns = jax.device_put(w, Format(Layout((1, 0)), w.sharding))
    arrays = w, w[:1], w.astype(jnp.bfloat16), jax.device_put(w, jax.devices()[1]), columns, np.asarray(w)
    for x in (*arrays, w):
        for by in (2.0, jnp.float32(3)):
            want, got = oracle(x, key=key, by=by), settle(step, x, key=key, by=by)
            assert want.pop("key") == got.pop("key")
            assert_same_placement(want, got)


def test_a_subclass_of_a_number_keeps_its_value(settle):
    stages = enum.IntEnum("Stage", ["WARMUP", "DECAY"])
    step, x = autofit.apply(jax.jit(lambda stage, x: stage * x), Plan()), jnp.arange(2.0)
    settle(step, 0.5, x)
    for stage in sorted(list(stages) * 4):
        assert_same(int(stage) * x, step(stage, x))


def test_a_rewritten_step_takes_it(settle):
    args = weights(), normal(4, 4, 8)
    assert_same(sgd(*args), settle(autofit.apply(jax.jit(sgd), SPLIT), *args))


def test_debugging_and_clearing_a_cache_still_apply(settle):
    rates = [2.0]
    jitted = jax.jit(lambda x: jnp.log(x) * rates[0])
    step = autofit.apply(jitted, Plan())
    settle(step, jnp.ones(2))
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="log"):
        step(-jnp.ones(2))
    rates[0] = 0.0
    jitted.clear_cache()
    assert_same(settle(step, jnp.full(2, 3.0)), jnp.zeros(2))


def test_a_measured_plan_replaces_a_provisional_one(settle):
    class Source(PlanSource):
        def choose(self, request):
            return Choice(request.on(Settings()), Plan(), is_provisional=True)

        def measure(self, request):
            return Choice(request.on(Settings()), Plan(bf16=True))

    step, w = Wrapper(jax.jit(lambda w: w @ w), Source()), jnp.asarray(normal(128, 128))
    exact = settle(step, w)
    step.lower(w)
    rounded = autofit.apply(jax.jit(lambda w: w @ w), Plan(bf16=True))(w)
    assert (rounded != exact).any()
    assert_same(rounded, settle(step, w))


def test_it_keeps_no_executable_alive(settle):
    step = autofit.apply(jax.jit(jnp.sin), Plan())
    settle(step, jnp.ones(2))
    gone = weakref.ref(step._shortcut._dispatch)
    gc.disable()
    try:
        del step
        assert gone() is None
    finally:
        gc.enable()
