"""Dropping a step's own checkpoints: the same values, and each product made as often as with none."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, count, normal, run
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive
from jax.interpreters import mlir

import autofit
from autofit import Plan, graph
from autofit.rewrite import rewrite

DROP = Plan(drop_checkpoints=True)
POLICIES = jax.checkpoint_policies
OFFLOAD = POLICIES.save_and_offload_only_these_names(
    names_which_can_be_saved=[],
    names_which_can_be_offloaded=["hidden"],
    offload_src="device",
    offload_dst="pinned_host",
)
ARGS = {"stack": normal(4, 8, 8) / 3, "shared": normal(8, 8, seed=1) / 3}, normal(16, 8, seed=2)


def mlp(h, w, shared):
    return h + jnp.tanh(checkpoint_name(h @ w, "hidden")) @ jnp.sin(shared)


def unrolled(layer, wrap, params, h):
    for w in params["stack"]:
        h = wrap(layer)(h, w, params["shared"])
    return h


def scanned(layer, wrap, params, h):
    return lax.scan(lambda h, w: (wrap(layer)(h, w, params["shared"]), None), h, params["stack"])[0]


def around_a_scan(layer, wrap, params, h):
    return wrap(functools.partial(scanned, layer, lambda f: f))(params, h)


def nested(layer, wrap, params, h):
    def group(h, stack):
        return scanned(layer, wrap, params | {"stack": stack}, h), None

    return lax.scan(wrap(group), h, params["stack"].reshape(2, 2, 8, 8))[0]


def mapped(layer, wrap, params, h):
    return lax.map(lambda rows: wrap(layer)(rows, params["stack"][0], params["shared"]), h.reshape(4, 4, 8))


def on_devices(fn, **options):
    mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.shard_map(fn, mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P("data"), **options)


def in_a_shard_map(layer, wrap, params, h):
    return on_devices(functools.partial(scanned, layer, wrap))(params, h)


def around_a_shard_map(layer, wrap, params, h):
    return wrap(on_devices(functools.partial(unrolled, layer, lambda f: f), check_vma=False))(params, h)


def step_of(model, layer, wrap):
    return jax.value_and_grad(lambda params, x: jnp.mean(model(layer, wrap, params, x) ** 2))


def check(model, layer=mlp, policy=None, plan=DROP):
    """Compares values, and gives the rewritten graph with that of the step that has no checkpoint."""
    step = step_of(model, layer, functools.partial(jax.checkpoint, policy=policy))
    traced, plain = graph.trace(step, *ARGS), graph.trace(step_of(model, layer, lambda f: f), *ARGS)
    dropped = rewrite(traced, plan)
    assert_same(jax.tree.leaves(jax.jit(step)(*ARGS)), run(dropped, *ARGS))
    assert any(count(traced, op) > count(plain, op) for op in ("dot_general", "tanh"))
    return dropped, plain


@pytest.fixture
def remat3(request):
    before = jax.config.jax_remat3
    jax.config.update("jax_remat3", request.param)
    yield
    jax.config.update("jax_remat3", before)


MODELS = unrolled, scanned, around_a_scan, nested, mapped, in_a_shard_map, around_a_shard_map


@pytest.mark.parametrize(
    ("model", "remat3"), [*((model, False) for model in MODELS), (scanned, True)], indirect=["remat3"]
)
def test_no_product_is_made_twice(model, remat3):
    dropped, plain = check(model)
    assert count(dropped, "dot_general") <= count(plain, "dot_general")
    assert not count(dropped, graph.BARRIER)


@pytest.mark.parametrize("model", [unrolled, scanned])
@pytest.mark.parametrize(
    "policy", [POLICIES.save_only_these_names("hidden"), OFFLOAD], ids=["save", "offload"]
)
def test_a_policy_is_dropped_too(model, policy):
    dropped, plain = check(model, policy=policy)
    assert count(dropped, "dot_general") <= count(plain, "dot_general")
    assert count(dropped, "tanh") == count(plain, "tanh")
    assert not any(v.on_host for node in dropped.walk() for v in node.outputs)


def tied(h, w, shared):
    scaled = jnp.exp(shared) / jnp.max(jnp.exp(shared))
    z = jnp.tanh(h @ w) * 1.1 + 0.3
    order = jnp.argsort(z[:, 0])
    return jnp.sqrt(z - z.min() + 1e-3) * z.max(0) + jnp.cumsum(z[order], 0) @ scaled / 16


@jax.custom_vjp
def clipped(h):
    return jnp.sin(h)


clipped.defvjp(lambda h: (jnp.sin(h), jnp.cos(h)), lambda slope, g: (jnp.clip(g * slope, -1e-3, 1e-3),))


def noisy(h, w, shared):
    key = jax.random.fold_in(jax.random.key(0), jnp.argmax(w))
    return clipped(h @ w) * jax.random.bernoulli(key, 0.7, h.shape) @ shared + h


@pytest.mark.parametrize(("model", "layer"), [(unrolled, tied), (scanned, tied), (scanned, noisy)])
@pytest.mark.slow
def test_ties_choices_random_numbers_and_custom_rules(model, layer):
    dropped, plain = check(model, layer)
    for op in ("dot_general", "sort", "random_bits"):
        assert count(dropped, op) <= count(plain, op)
    assert not graph.spanning_ties(dropped)


@pytest.mark.parametrize(
    "plan",
    [DROP.replace(remat="max"), DROP.replace(microbatches=2), DROP.replace(offload_residuals=1.0)],
    ids=str,
)
def test_other_techniques_follow(plan):
    step = jax.jit(step_of(scanned, mlp, jax.checkpoint))
    assert_same(step(*ARGS), autofit.apply(step, plan)(*ARGS))


def test_what_follows_a_second_choice_is_made_again():
    """The rerun sorts outside its loop and the first run inside, where the two could differ."""

    def layer(h, w, shared):
        return jnp.tanh(h[:, jnp.argsort(jnp.sin(shared[0]))] @ w)

    dropped, _ = check(nested, layer)
    assert count(dropped, "tanh") > 4
    dropped, _ = check(scanned, layer)
    assert (count(dropped, "tanh"), count(dropped, "sort")) == (4, 1)


@pytest.mark.slow
def test_remat_keeps_ties_whole_afterwards():
    dropped, plain = check(scanned, tied, plan=DROP.replace(remat="max"))
    assert count(dropped, "dot_general") > count(plain, "dot_general")


def test_effects_run_as_often_as_before():
    seen = []

    def layer(h, w, shared):
        jax.debug.callback(seen.append, (z := h @ w).sum(), ordered=True)
        return jnp.tanh(z) @ shared

    step = jax.jit(step_of(scanned, layer, jax.checkpoint))
    want = step(*ARGS)
    jax.effects_barrier()
    before, seen[:] = seen[:], []
    fitted = autofit.apply(step, DROP)
    assert_same(want, fitted(*ARGS))
    jax.effects_barrier()
    np.testing.assert_allclose(seen, before, rtol=1e-4)
    assert count(rewrite(graph.trace(step, *ARGS), DROP), "tanh") == 4


def test_loops_that_only_start_alike_are_not_merged():
    def model(layer, wrap, params, h):
        def other(h, w, shared):
            return 0.5 * layer(h, w, shared)

        first = lax.stop_gradient(scanned(other, lambda f: f, params, h))
        backward = lax.scan(
            lambda h, w: (layer(h, w, params["shared"]), None), h, params["stack"], reverse=True
        )
        return first * lax.stop_gradient(backward[0]) * around_a_scan(layer, wrap, params, h)

    check(model)


def test_primitives_that_share_a_name_are_not_merged():
    def scaling(factor):
        primitive = Primitive("scale")
        primitive.def_abstract_eval(lambda x: x)
        mlir.register_lowering(primitive, mlir.lower_fun(lambda x: factor * x, multiple_results=False))
        return lambda x: primitive.bind(lax.stop_gradient(x))

    half, double = scaling(0.5), scaling(2.0)
    check(mapped, lambda h, w, shared: jnp.tanh(half(h) @ w) * jnp.tanh(double(h) @ shared))


def test_the_steps_own_barrier_stays():
    dropped, plain = check(unrolled, lambda h, w, shared: jnp.tanh(lax.optimization_barrier(h @ w)) @ shared)
    assert count(dropped, graph.BARRIER) == count(plain, graph.BARRIER)
    assert count(dropped, "dot_general") == count(plain, "dot_general")


def test_a_step_with_no_checkpoint_is_untouched():
    step = jax.jit(step_of(scanned, mlp, lambda f: f))
    assert (
        autofit.apply(step, DROP).lower(*ARGS).as_text() == autofit.apply(step, Plan()).lower(*ARGS).as_text()
    )
