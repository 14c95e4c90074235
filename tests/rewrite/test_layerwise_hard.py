"""Unusual steps under in-place updates, offloading and sharding."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_same
from layered import arguments, layer, rewritten, scanned, step_of, trained, weights

import autofit
from autofit import Plan
from autofit.graph import stepped_values
from autofit.rewrite import for_backend

ALL = {"optimizer state": 1, "gradients": 1, "weights": 1}
OFFLOADED, SHARDED = Plan(offload=ALL), Plan(offload=ALL, shard="weights", shard_devices=2)
MOMENTUM = optax.sgd(0.1, momentum=0.9)
X = arguments(MOMENTUM)[2]


def descended(params, x):
    return jax.tree.map(lambda w, g: w - 0.1 * g, params, jax.grad(scanned)(params, x))


def memory_of(params):
    return params["layers"]["up"].sharding.memory_kind


def same_training(step, args, plan):
    step = jax.jit(step, donate_argnums=(0, 1))
    results = trained(autofit.apply(step, plan), args)
    assert_same(trained(step, args), results, tolerance=1e-4)
    return results


def test_a_result_does_not_overwrite_an_argument_that_a_small_loop_has_yet_to_read():
    def optimistic(params, last, x):
        grads = jax.grad(scanned)(params, x)
        return jax.tree.map(lambda w, g, old: w - 0.1 * (2 * g - old), params, grads, last), grads

    params, _ = same_training(optimistic, (weights(), weights(), X), Plan(2, offload=ALL))
    assert memory_of(params) == "pinned_host"


def test_a_donated_argument_goes_to_a_result_in_its_own_memory():
    def step(params, state, x):
        updates, state = MOMENTUM.update(jax.grad(scanned)(params, x), state)
        return state, optax.apply_updates(params, updates)

    step = jax.jit(step, donate_argnums=(0, 1))
    state, params = autofit.apply(step, Plan(offload={"optimizer state": 1}))(*arguments(MOMENTUM))
    assert (memory_of(state[0].trace), memory_of(params)) == ("pinned_host", "device")
    assert_same(step(*arguments(MOMENTUM)), (state, params))


@pytest.mark.parametrize("plan", [OFFLOADED, SHARDED], ids=["offloaded", "sharded"])
def test_weights_that_come_back_twice_and_beside_the_old_ones(plan):
    def step(params, old, x):
        return (new := descended(params, x)), params, new

    assert set(map(memory_of, same_training(step, (weights(), weights(), X), plan))) == {"pinned_host"}


def test_state_that_is_reset_to_a_constant():
    def step(params, pull, x):
        new = jax.tree.map(jnp.add, descended(params, x), pull)
        return new, jax.tree.map(lambda w: np.full(w.shape, 0.01, w.dtype), pull)

    assert memory_of(same_training(step, (weights(), weights(), X), OFFLOADED)[1]) == "pinned_host"


def test_state_that_arrives_pinned_is_sharded():
    step, (params, state, x) = step_of(MOMENTUM), arguments(MOMENTUM)
    want = trained(step, (params, state, x), steps=2)
    params, state, *_ = autofit.apply(step, OFFLOADED)(params, state, x)
    fitted = autofit.apply(step, SHARDED)
    places = jax.tree.map(lambda w: w.sharding, fitted(*arguments(MOMENTUM))[0])
    whole = jax.tree.map(lambda s: s.update(spec=jax.P()), places)
    results = fitted(jax.device_put(jax.device_get(params), whole), jax.device_get(state), x)
    assert_same(want, results, tolerance=1e-4)
    assert not results[0]["layers"]["up"].is_fully_replicated


def test_a_loop_over_stacks_on_the_host_is_not_unrolled():
    """The remainder would be cut from the stack on the host, which the GPU's compiler refuses."""

    def loss(params, x):
        return jnp.mean(jax.lax.scan(layer, x, params["layers"], unroll=4)[0] @ params["head"])

    graph = for_backend(rewritten(step_of(MOMENTUM, loss), arguments(MOMENTUM), OFFLOADED), OFFLOADED, "gpu")
    loops = [node for node in graph.walk() if any(v.on_host for v in stepped_values(node))]
    assert loops and all(node.params["unroll"] == 1 for node in loops)


@pytest.mark.parametrize("plan", [OFFLOADED, Plan(offload_residuals=1)], ids=["state", "residuals"])
def test_an_ordered_callback_is_named(plan):
    step = step_of(MOMENTUM, metrics=lambda g, _: jax.debug.callback(len, g["head"], ordered=True))
    with pytest.raises(autofit.InputError, match=r"test_layerwise_hard\.py:\d+\. Drop ordered=True"):
        autofit.apply(step, plan)(*arguments(MOMENTUM))
