"""A fitted step inside someone else's transformation."""

import functools

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from helpers import assert_same, compiled_bytes
from jax import lax
from jax.experimental import io_callback
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from steps import SPLIT, TIGHT, batch, compiles_of, descend, is_split, loss, mapped_sgd, sgd, weights

import autofit
from autofit import Plan

PLANS = pytest.mark.parametrize("plan", [SPLIT, Plan(remat="blocks")], ids=str)
BUDGET = 3 * 2**20


def is_rewritten(step, plan, *args):
    return ("stablehlo.while" if plan == SPLIT else "optimization_barrier") in step.lower(*args).as_text()


def test_under_jit_it_fits_and_says_once_what_it_cannot_see(caplog):
    fitted = autofit.fit_memory(TIGHT)(jax.jit(sgd, compiler_options={"xla_embed_ir_in_executable": True}))
    twice = jax.jit(lambda params, x: fitted(fitted(params, x)[0], x))
    assert_same(sgd(sgd(weights(), batch())[0], batch()), twice(weights(), batch()))
    assert compiled_bytes(twice, weights(), batch()) < 2 * BUDGET < compiled_bytes(sgd, weights(), batch())
    assert sum("unconfirmed" in message for message in caplog.messages) == 1
    assert_same(sgd(weights(), batch()), fitted(weights(), batch()))


def test_under_pmap():
    args, fitted = (weights(), batch(64).reshape(4, 16, 256, 8)), autofit.fit_memory(TIGHT)(mapped_sgd)
    want, got = (jax.pmap(f, "data", in_axes=(None, 0)) for f in (mapped_sgd, fitted))
    assert_same(want(*args), got(*args))
    assert compiled_bytes(got, *args) < compiled_bytes(want, *args) / 2


def checked_sgd(params, x):
    """With `check_vma`, the gradient of replicated weights is summed over devices unasked."""
    shift = lax.ppermute(lax.axis_index("data") / 4, "data", [(0, 1), (1, 0)])
    shift += lax.all_gather(shift, "data", to="invarying").sum() + lax.pmax(shift, "data")
    shift += lax.psum_scatter(lax.all_gather(shift, "data"), "data")

    def halve(s, _):
        return lax.cond(lax.psum(s, "data") > 0, lambda: s / 2 + lax.pmean(s, "data"), lambda: s), None

    x += lax.scan(halve, shift, length=2)[0] / 50
    value, grads = jax.value_and_grad(lambda p: lax.pmean(loss(p, x), "data"))(params)
    return descend(params, grads), value, lax.pcast(jnp.ones(1), "data", to="varying")


@pytest.mark.parametrize("inside", [True, False], ids=["decorator inside", "decorator outside"])
@PLANS
def test_a_shard_map_that_checks_variance(plan, inside):
    mesh = jax.make_mesh((4,), ("data",), axis_types=(AxisType.Auto,))
    spread = functools.partial(
        jax.shard_map, mesh=mesh, in_specs=(P(), P("data")), out_specs=(P(), P(), P("data"))
    )
    step = (
        jax.jit(spread(autofit.apply(checked_sgd, plan)))
        if inside
        else autofit.apply(spread(checked_sgd), plan)
    )
    untouched, args = jax.jit(spread(checked_sgd)), (weights(), batch(16, 64))
    assert_same(untouched(*args), step(*args))
    marker = "stablehlo.while" if plan == SPLIT else "optimization_barrier"
    assert step.lower(*args).as_text().count(marker) > untouched.lower(*args).as_text().count(marker)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_under_a_jit_whose_arguments_are_sharded(axis_type):
    """The batch alone is over the budget of one device."""
    mesh = jax.make_mesh((4,), ("data",), axis_types=(axis_type,))
    x = jax.device_put(batch(256), NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        step = jax.jit(autofit.fit_memory("2MiB")(sgd))
        assert_same(jax.jit(sgd)(weights(), x), step(weights(), x))
        assert is_split(step, weights(), x)


@PLANS
def test_inside_scan_and_vmap(plan):
    params, xs = weights(), batch(12, 4).reshape(3, 4, 4, 8)
    for outer in (lambda f: functools.partial(lax.scan, f), lambda f: jax.vmap(f, (None, 0))):
        step = jax.jit(outer(autofit.apply(sgd, plan)))
        assert_same(jax.jit(outer(sgd))(params, xs), step(params, xs))
    assert is_rewritten(step, plan, params, xs)


def test_an_eager_transformation_compiles_once():
    step, args = jax.vmap(autofit.apply(sgd, SPLIT), (None, 0)), (weights(), batch(8, 4).reshape(2, 4, 4, 8))
    step(*args)
    with compiles_of("") as compiles:
        step(*args)
    assert not compiles


@jax.custom_vjp
def halve_gradient(x):
    return x


halve_gradient.defvjp(lambda x: (x, None), lambda _, g: (g / 2,))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_gradient_around_the_step_keeps_custom_rules(wrap):
    def inner(params, x, rate):
        params, _ = sgd(params, x, halve_gradient(rate) + lax.stop_gradient(rate))
        return params, jnp.argmax(x), jax.random.key(0)

    def gradient(step):
        outer = wrap(lambda params, rate: loss(step(params, batch(4, 4), rate)[0], batch(4, 4)))
        return jax.grad(outer, (0, 1))(weights(), 0.1)

    assert_same(gradient(inner), gradient(autofit.apply(inner, SPLIT)))


def test_closing_over_an_outer_tracer():
    scale = []
    step = autofit.apply(lambda params, x: sgd(params, x * scale[-1]), SPLIT)

    @jax.jit
    def outer(params, x):
        scale.append(x.max())
        first = step(params, x)
        scale.append(x.min())
        return first, step(params, x)

    x = batch(4, 4)
    assert_same((sgd(weights(), x * x.max()), sgd(weights(), x * x.min())), outer(weights(), x))
    assert is_split(outer, weights(), x)


def test_callbacks_fire_once():
    events = []

    def step(params, x):
        io_callback(lambda: events.append("io"), None, ordered=True)
        jax.debug.callback(lambda: events.append("debug"))
        return sgd(params, x)

    outer = jax.jit(functools.partial(lax.scan, autofit.apply(step, SPLIT)))
    xs = batch(8, 4).reshape(2, 4, 4, 8)
    assert_same(lax.scan(sgd, weights(), xs), outer(weights(), xs))
    jax.effects_barrier()
    assert sorted(events) == ["debug", "debug", "io", "io"]


def test_a_step_with_refs_runs_untouched_and_says_so(caplog):
    def step(params, x, total):
        total[...] += sgd(params, x)[1]

    total = jax.new_ref(jnp.zeros(()))
    jax.jit(autofit.apply(step, SPLIT))(weights(), batch(4, 4), total)
    assert_same(loss(weights(), batch(4, 4)), total[...])
    assert "uses a jax.Ref" in caplog.text


def test_under_nnx_jit():
    def step(params, x):
        params.set_value(sgd(params.get_value(), x)[0])

    params = nnx.Param(weights())
    nnx.jit(autofit.apply(step, SPLIT))(params, batch(4, 4))
    assert_same(sgd(weights(), batch(4, 4))[0], params.get_value())
