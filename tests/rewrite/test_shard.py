"""Sharding by a given plan: the same values, and arrays that really are divided."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_same, compiled_bytes, normal
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from unsharded import (
    ADAM,
    CLIPPED,
    language_args,
    language_loss,
    scanned_args,
    scanned_loss,
    stack,
    train,
    training,
    unrolled_loss,
)

import autofit
from autofit import Plan, graph, targets
from autofit.cost._collectives import traffic

step = training(scanned_loss)


def donating(fn, **options):
    return jax.jit(fn, donate_argnums=(0, 1), **options)


def shards(x):
    return x.size // x.addressable_data(0).size


def mesh_of(*types, **sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types or (AxisType.Auto,) * len(sizes))


@pytest.mark.parametrize(
    ("plan", "weights", "state"),
    [
        (Plan(shard="batch"), 1, 1),
        (Plan(2, shard="optimizer"), 1, 4),
        (Plan(2, shard="gradients", shard_devices=2), 1, 2),
        (Plan(2, "blocks", shard="weights", layerwise=True), 4, 4),
    ],
    ids=str,
)
def test_each_rung_shards_what_it_names(plan, weights, state):
    fitted = autofit.apply(donating(step), plan)
    params, (adam, _), _ = got = train(fitted, scanned_args())
    assert_same(train(jax.jit(step), scanned_args()), got)
    assert (shards(params["up"]), shards(adam.mu["down"])) == (weights, state)
    assert adam.nu["up"].addressable_data(0).shape[0] == 8  # Never by layers.
    assert shards_of_input(fitted, scanned_args(), 2) == (plan.shard_devices or 4)


def shards_of_input(fitted, args, position):
    shape = args[position].shape
    return np.prod(shape) // np.prod(
        fitted.lower(*args).compile().input_shardings[0][position].shard_shape(shape)
    )


def test_sharded_gradients_are_not_accumulated_whole():
    whole, sharded = (
        compiled_bytes(autofit.apply(donating(step), Plan(2, shard=rung)), *scanned_args())
        for rung in ("optimizer", "gradients")
    )
    assert sharded < whole - 2**20 / 4


@pytest.mark.parametrize(
    ("tx", "rows"),
    [(CLIPPED, 8), (optax.adafactor(1e-2, min_dim_size_to_factor=8), 7)],
    ids=["adam", "factored"],
)
@pytest.mark.slow
def test_embeddings_batch_statistics_dropout_and_sizes_that_do_not_divide(tx, rows):
    language = training(language_loss, tx)
    got = train(autofit.apply(language, Plan(shard="weights")), language_args(rows, tx), steps=2)
    assert_same(train(jax.jit(language), language_args(rows, tx), steps=2), got)
    assert got[0]["embedding"].sharding.spec == P(None, "data")


def test_a_constant_on_one_device_and_a_callback():
    scale, seen = jax.device_put(normal(64), jax.devices()[-1]), []

    def logged(params, state, x):
        jax.debug.callback(seen.append, x.sum())
        return step(params, state, x * scale)

    got = autofit.apply(logged, Plan(shard="weights"))(*scanned_args())
    assert_same(jax.jit(logged)(*scanned_args()), got)
    jax.effects_barrier()
    assert shards(got[0]["up"]) == 4 and len(seen) == 2


def test_activations_stay_with_their_rows():
    args = scanned_args(rows=4 * 37)
    text = autofit.apply(donating(step), Plan(shard="weights")).lower(*args).compile().as_text()
    assert "f32[37,256]" in text and "f32[148," not in text


def test_unrolled_layers_are_gathered_and_reduced_one_at_a_time():
    params = [stack(seed=i) for i in range(8)]
    unrolled, args = training(unrolled_loss, CLIPPED), (params, CLIPPED.init(params), normal(16, 64))
    fitted = autofit.apply(unrolled, Plan(shard="weights"))
    assert_same(jax.jit(unrolled)(*args), fitted(*args))
    whole_model = sum(x.nbytes for x in jax.tree.leaves(params))
    assert fitted.lower(*args).compile().memory_analysis().temp_size_in_bytes < whole_model * 3 / 4


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("model", [1, 2])
def test_a_steps_own_mesh_and_shardings_are_kept(kind, model):
    mesh = mesh_of(kind, kind, data=4 // model, model=model)
    up = P(None, None, "model") if model > 1 else P()

    def loss_fn(params, x):
        def layer(x, w):
            typed = {"out_sharding": P("data")} if kind is AxisType.Explicit else {}
            return x + jnp.dot(jnp.tanh(x @ w["up"]), w["down"], **typed), None

        return jnp.mean(jax.lax.scan(layer, x, params)[0] ** 2)

    def placed():
        params, _, x = scanned_args()
        params = jax.device_put(params, {"up": up, "down": P(None, "model") if model > 1 else P()})
        return params, ADAM.init(params), jax.device_put(x, P("data"))

    want = train(jax.jit(step), scanned_args())
    with jax.set_mesh(mesh):
        got = train(autofit.apply(donating(training(loss_fn)), Plan(model, shard="weights")), placed())
    assert_same(want, got)
    assert got[0]["up"].sharding == NamedSharding(mesh, P(None, "data", *up[2:]))
    assert shards(got[1][0].mu["down"]) == 4 and got[2].sharding.mesh == mesh


def test_the_user_names_the_axis_to_spread():
    args = (*scanned_args()[:2], normal(8, 4, 64))
    for axis in (0, 1):
        fitted = autofit.apply(step, Plan(shard="batch"), batch_axes={"args[2]": axis})
        assert fitted.lower(*args).compile().input_shardings[0][2].spec == P(*[None] * axis, "data")


def test_results_are_paired_with_arguments_by_data_flow():
    def shuffled(mu, w, average, x):
        mu = 0.9 * mu + jax.grad(lambda w: jnp.sum(jnp.tanh(x @ w)))(w)
        w = w - mu
        return 0.9 * average + 0.1 * w, jnp.sum(w), mu, w

    assert graph.successors(graph.trace(shuffled, *[normal(4, 4)] * 3, normal(2, 4))) == {0: 2, 1: 3, 2: 0}


@pytest.mark.parametrize(
    ("left", "right", "result", "sent"),
    [
        (P("data"), P(), P("data"), 0),
        (P("data"), P("data"), P("data"), 3 / 4 * 16 * 32),  # The weight is gathered.
        (P(None, "data"), P("data"), P(), 2 * 3 / 4 * 8 * 32),  # All-reduce.
        (P(None, "data"), P("data"), P("data"), 3 / 4 * 8 * 32),  # Reduce-scatter.
    ],
)
def test_traffic_follows_from_the_shardings(left, right, result, sent):
    (node,) = graph.trace(jnp.dot, normal(8, 16), normal(16, 32)).nodes
    a, b, c = (
        graph.Var(v.aval, graph.sharding_of(NamedSharding(mesh_of(data=4), spec), 2))
        for v, spec in zip((*node.inputs, *node.outputs), (left, right, result))
    )
    assert traffic(node.replace(inputs=[a, b], outputs=[c])).sent == 4 * sent


def test_what_cannot_be_sharded_says_what_to_change():
    def ordered(*args):
        jax.debug.print("step", ordered=True)
        return step(*args)

    with pytest.raises(autofit.InputError, match=r"test_shard.py:\d+ runs on one device only. Drop ordered"):
        autofit.apply(ordered, Plan(shard="weights"))(*scanned_args())
    with pytest.raises(autofit.InputError, match="Did you mean 'weights'"):
        Plan(shard="weight")
    with pytest.raises(autofit.InputError, match="shard_devices"):
        Plan(shard="weights", shard_devices=0)


@pytest.mark.skipif(not targets.cuda_compiler().installed, reason="no GPU compiler")
def test_a_plan_for_more_devices_than_are_here_is_compiled_for_them_and_run_on_these():
    fitted = autofit.apply(donating(step), Plan(2, shard="weights"), target="h100:8")
    assert "mhlo.num_partitions = 8" in fitted.lower(*scanned_args()).as_text()
    got = train(fitted, scanned_args())
    assert_same(train(jax.jit(step), scanned_args()), got)
    assert shards(got[0]["up"]) == 4
