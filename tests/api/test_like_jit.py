"""What works on the untouched step works on the fitted one: jit's methods, and the debugging modes."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from helpers import assert_same, normal

import autofit
from autofit import Plan

PLAN = Plan(microbatches=2, remat="max")
W, X = normal(4, 16) / 4, normal(12, 4, seed=1)
WRAPPERS = {"jit": jax.jit, "bare": lambda fn: fn, "filter_jit": eqx.filter_jit, "nnx": nnx.jit}
any_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


def sgd(w, x, key=None):
    def loss_fn(w):
        h = x if key is None else x * jax.random.normal(key, x.shape)
        for _ in range(2):
            h = h + jnp.tanh(h @ w) @ w.T
        return jnp.mean(jnp.log(h + 50))

    loss, grad = jax.value_and_grad(loss_fn)(w)
    return w - grad, {"loss": loss}


def test_trace_shows_the_plan_and_lowers_to_it():
    jitted = jax.jit(sgd, donate_argnums=0)
    step = autofit.apply(jitted, PLAN)
    want, got = jitted.trace(W, x=X), step.trace(W, x=X)
    assert (got.in_tree, got.out_info, got.fun_name) == (want.in_tree, want.out_info, "sgd")
    assert got.donate_argnums == want.donate_argnums == (0,)
    assert "scan" in str(got.jaxpr) and "scan" not in str(want.jaxpr)
    assert got.lower().as_text() == step.lower(W, x=X).as_text()
    assert_same(sgd(W, X), got.lower().compile()(W, x=X))


def test_export():
    exported = jax.export.export(autofit.apply(jax.jit(sgd), PLAN))(W, X)
    assert "stablehlo.while" in exported.mlir_module()
    assert_same(sgd(W, X), exported.call(W, X))


@any_wrapper
def test_eval_shape_needs_no_plan(wrap):
    x = jax.ShapeDtypeStruct((2**30, 4), jnp.float32)
    assert autofit.fit_memory("1MiB")(wrap(sgd)).eval_shape(W, x) == jax.eval_shape(sgd, W, x)


@pytest.mark.parametrize("wrap", [nnx.jit, WRAPPERS["bare"]], ids=["nnx", "bare"])
def test_the_methods_of_a_method_leave_its_object_alone(wrap):
    class Model(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(jnp.asarray(W))

        @autofit.fit_memory
        @wrap
        def step(self, x):
            self.w[...], metrics = sgd(self.w[...], x)
            return metrics

    model = Model()
    assert model.step.eval_shape(X) == {"loss": jax.ShapeDtypeStruct((), jnp.float32)}
    assert "tanh" in str(model.step.trace(X).jaxpr)
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="encountered in log"):
        model.step(X - 100)
    assert_same(jnp.asarray(W), model.w[...])


def test_the_methods_under_pmap():
    step, args = autofit.apply(jax.pmap(sgd, in_axes=(None, 0)), PLAN), (W, jnp.stack([X, X]))
    assert step.eval_shape(*args)[0].shape == step.trace(*args).out_info[0].shape == (2, *W.shape)


@any_wrapper
def test_clear_cache_reads_the_python_again(wrap):
    scale = [1.0]
    step = autofit.fit_memory(wrap(lambda x: x * scale[0]))
    step(X)
    scale[0] = 2.0
    assert_same(X, jax.device_get(step(X)))
    step.clear_cache()
    assert_same(2 * X, jax.device_get(step(X)))


@any_wrapper
def test_a_nan_is_traced_to_its_line_even_from_a_donated_argument(wrap):
    step, w = autofit.apply(wrap(sgd), PLAN, donate="w"), jnp.asarray(W)
    with jax.debug_nans(True):
        for _ in range(3):  # Later calls take a faster path.
            assert_same(sgd(w, X), step(w, X))
        with pytest.raises(FloatingPointError, match="encountered in log") as raised:
            step(w, X - 100)
    assert any("jnp.log" in str(entry.statement) for entry in raised.traceback if entry.name == "loss_fn")
    assert jnp.isnan(step(w, X - 100)[1]["loss"]) and w.is_deleted()


def test_an_infinity_that_only_the_plan_makes():
    big = jnp.full((8, 8), jnp.finfo(jnp.float32).max)  # It rounds up to infinity in bfloat16.
    step = autofit.apply(jax.jit(lambda x, w: x @ w), Plan(bf16=True))
    with (
        jax.debug_infs(True),
        pytest.raises(FloatingPointError, match=r"\(inf\).* in no operation of the untouched"),
    ):
        step(big, jnp.full((8, 8), 0.01))


def test_a_nan_is_reported_when_the_untouched_step_cannot_run():
    def too_large(x):
        if not isinstance(x, jax.core.Tracer):
            raise MemoryError
        return jnp.log(x)

    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="a few at a time"):
        autofit.fit_memory(too_large)(X)


@pytest.mark.parametrize("wrap", [jax.jit, WRAPPERS["bare"]], ids=["jit", "bare"])
def test_a_key_is_used_up_once_however_often_the_plan_draws_from_it(wrap):
    step = autofit.apply(wrap(sgd), PLAN)
    want = sgd(W, X, jax.random.key(0))
    with jax.debug_key_reuse(True):
        key = jax.random.key(0)
        assert_same(want, step(W, X, key))
        with pytest.raises(jax.errors.KeyReuseError):
            step(W, X, key)
        assert_same(want, jax.jit(lambda key: step(W, X, key))(jax.random.key(0)))
        twice = autofit.fit_memory(wrap(lambda key: (sgd(W, X, key), jax.random.bits(key))))
        with pytest.raises(jax.errors.KeyReuseError):
            twice(jax.random.key(1))


def test_under_a_plan_that_moves_its_arguments():
    step, w = autofit.apply(jax.jit(sgd, donate_argnums=0), Plan(shard="weights")), jnp.asarray(W)
    placed, _ = step(jnp.asarray(W), X)
    assert len(placed.sharding.device_set) == 4
    assert step.eval_shape(placed, X) == jax.eval_shape(sgd, W, X)
    assert_same(sgd(W, X), step.trace(W, X).lower().compile()(jnp.asarray(W), X))
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="encountered in log"):
        step(w, X - 100)


def guarded(w, x):
    return sgd(w, eqx.error_if(x, jnp.any(x > 100), "too large"))


@pytest.mark.parametrize("wrap", [eqx.filter_jit, WRAPPERS["bare"]], ids=["filter_jit", "bare"])
def test_error_if_raises_equinoxs_error(wrap, caplog):
    for fit in (functools.partial(autofit.apply, plan=PLAN), autofit.fit_memory):
        step = fit(wrap(guarded))
        for _ in range(3):  # Later calls are not otherwise waited for.
            assert_same(sgd(W, X), step(W, X))
        with pytest.raises(eqx.EquinoxRuntimeError, match=r"(?s)in guarded.*too large"):
            step(W, X + 200)
    assert "pure_callback failed" not in caplog.text
