import gc

import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
from helpers import assert_same, compiled_bytes, count, normal, run
from jax.sharding import AxisType, PartitionSpec

import autofit
from autofit import Plan, cost, graph
from autofit.rewrite import rewrite
from autofit.rewrite.remat import _blocks, _nesting


@pytest.fixture(autouse=True, params=[False, True], ids=["remat2", "remat3"])
def remat3(request):
    before = jax.config.jax_remat3
    jax.config.update("jax_remat3", request.param)
    yield
    jax.config.update("jax_remat3", before)


def rewritten(step, args, setting):
    """The graph before and after, once their values are seen to be equal."""
    before = graph.trace(step, *args)
    after = rewrite(before, Plan(remat=setting))
    assert_same(jax.tree.leaves(jax.jit(step)(*args)), run(after, *args))
    return before, after


def share(before, after):
    return cost.REFERENCE.profile(after).peak / cost.REFERENCE.profile(before).peak


@pytest.mark.parametrize("setting", [0.7, 0.4, "blocks", "max"])
@pytest.mark.slow
def test_the_compiler_sees_less_memory(setting):
    step, args = models.mlp()
    before, after = rewritten(step, args, setting)
    assert count(after, "tanh") > count(before, "tanh")
    assert share(before, after) <= (setting if isinstance(setting, float) else 0.5)
    assert compiled_bytes(autofit.apply(step, Plan(remat=setting)), *args) < 0.85 * compiled_bytes(
        step, *args
    )


def test_a_tighter_share_costs_more_time():
    step, args = models.mlp(depth=12)
    traced = graph.trace(step, *args)
    times = [cost.REFERENCE.seconds(rewrite(traced, Plan(remat=setting))) for setting in (1.0, 0.7, 0.4, 0.2)]
    assert times == sorted(set(times))


def test_checkpoints_nest_to_go_below_one_per_block():
    step, args = models.mlp(depth=24)
    traced = graph.trace(step, *args)
    blocks, least = (
        cost.REFERENCE.profile(rewrite(traced, Plan(remat=name))).peak for name in ("blocks", "max")
    )
    assert least < 0.7 * blocks


def test_a_rerun_is_not_charged_for_what_only_leads_to_its_kept_result():
    step, args = models.mlp(rows=4096)
    traced, model = graph.trace(step, *args), cost.REFERENCE
    forward = _blocks.ForwardPass(traced, model, _blocks.turns(traced, model.profile(traced))[0])
    block, seconds = forward.blocks[1], forward.chain.seconds
    whole = sum(model.node_seconds(traced)[block.start : block.stop])
    assert 0.4 * whole < seconds[1, 1] < 0.6 * whole  # The first of its two products.
    assert seconds[1, 2] == pytest.approx(whole + seconds[2, 2])


def test_a_value_that_one_block_hands_to_the_next_is_not_held_twice():
    def loss_fn(params, x):
        for up, down in params:
            x = jnp.sin(x @ up[:, :32]) + x @ (up @ down)  # The last product's gradient reads `x` first.
        return jnp.mean(x**2)

    args = models.mlp(rows=4096)[1]
    _, after = rewritten(models.descent(loss_fn), args, "max")
    assert cost.REFERENCE.profile(after).peak < 7 * args[1].nbytes


@pytest.mark.parametrize("model", [models.mlp, models.scanned])
@pytest.mark.parametrize(
    ("policy", "products", "tanh"),
    [("nothing_saveable", True, True), ("dots_saveable", False, True), ("everything_saveable", False, False)],
)
@pytest.mark.slow
def test_policies_repeat_what_they_do_not_save(model, policy, products, tanh):
    before, after = rewritten(*model(depth=4), policy)
    assert (count(after, "dot_general") > count(before, "dot_general")) == products
    assert (count(after, "tanh") > count(before, "tanh")) == tanh


@pytest.mark.slow
def test_elementwise_repeats_no_product():
    before, after = rewritten(*models.transformer(depth=1, dropout=0.1), "elementwise")
    assert count(after, "dot_general") == count(before, "dot_general")
    assert count(after, "tanh") > count(before, "tanh")


@pytest.mark.slow
def test_attention_scores_are_made_in_pieces():
    before, after = rewritten(*models.transformer(rows=8, length=128, dropout=0.1), "max")
    assert count(after, "scan") > 0
    scores = 8 * 4 * 128 * 128
    assert max(b.value.elements for b in cost.REFERENCE.profile(after).buffers) < scores
    assert share(before, after) < 0.3


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("setting", [0.5, "max"])
@pytest.mark.slow
def test_scanned_layers(setting, reverse):
    before, after = rewritten(*models.scanned(reverse=reverse), setting)
    assert count(after, "tanh") > count(before, "tanh")
    assert share(before, after) <= (0.25 if setting == "max" else setting)


@pytest.mark.parametrize("length", [61, 1009])
@pytest.mark.slow
def test_long_loops_nest_and_stay_rolled(length):
    def loss_fn(gain, start, forcing):
        def advance(u, force):
            u = u + 0.01 * (force - jnp.tanh(gain * u))
            return u, jnp.mean(u**2)

        return jax.lax.scan(advance, start, forcing)[1].mean()

    _, after = rewritten(models.descent(loss_fn), (normal(512), normal(512, seed=1), normal(length)), "max")
    assert (
        cost.REFERENCE.profile(after).peak < length * 512 * 4 / 2
    )  # Less than one carry for every other step.
    assert len(list(after.walk())) < 400


def test_a_loop_of_32_layers_gets_checkpoints_inside_checkpoints():
    def loss_fn(gain, start, layers):
        return jax.lax.scan(lambda u, w: (jnp.tanh(gain * u + w), None), start, layers)[0].mean()

    def depth(graph):
        return max((1 + depth(body) for node in graph.nodes for body in node.bodies), default=0)

    _, after = rewritten(models.descent(loss_fn), (normal(4096), normal(4096, seed=1), normal(32)), "max")
    assert depth(after) == 3


@pytest.mark.parametrize(("reverse", "layerwise"), [(False, False), (True, False), (False, True)])
def test_some_steps_of_a_loop_keep_more_than_the_others(reverse, layerwise):
    def step(weights, x):
        def layer(x, w):
            x = x + jnp.tanh(x @ w) @ w.T
            return x, jnp.mean(x**2)

        def loss_fn(weights):
            return jax.lax.scan(layer, x, weights, reverse=reverse)[1] @ jnp.arange(12.0)

        return weights - jax.grad(loss_fn)(weights)

    def lengths(g):
        return [node.params["length"] for node in g.nodes if node.op == "scan"]

    def traced(*args):
        return rewrite(graph.trace(jax.jit(step, donate_argnums=0), *args), Plan(layerwise=layerwise))

    before = traced(*(jax.ShapeDtypeStruct(shape, np.float32) for shape in ((12, 1024, 8192), (65536, 1024))))
    after = rewrite(before, Plan(remat=0.4, tiles=()))
    lean = lengths(after)[0]
    assert lengths(after) == [lean, 12 - lean, 12 - lean, lean] and share(before, after) <= 0.4
    assert count(after, "dot_general") == count(before, "dot_general") + lean

    args = normal(12, 8, 32) / 16, normal(16, 8, seed=1)
    choosers = lambda problem, _: problem.closure(lambda n: True), lambda *_: frozenset()
    parted = _nesting.in_two_parts(traced(*args), cost.REFERENCE, *choosers, 0.25)
    assert lengths(parted) == [9, 3, 3, 9]
    assert_same([jax.jit(step)(*args)], run(parted, *args))


def test_a_gradient_inside_a_loop():
    step, (params, x) = models.mlp()

    def several(params, xs):
        def update(params, x):
            loss, grads = step(params, x)
            return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), loss

        return jax.lax.scan(update, params, xs)

    before, after = rewritten(several, (params, np.stack([x, -x])), "blocks")
    assert count(after, "tanh") > count(before, "tanh")
    assert share(before, rewrite(before, Plan(remat=0.7))) <= 0.7


def test_each_of_two_gradients_is_treated():
    step, args = models.mlp(depth=6)

    def twice(params, x):
        params = jax.tree.map(lambda p, g: p - g, params, step(params, x)[1])
        return step(params, x)

    assert share(*rewritten(twice, args, 0.65)) <= 0.65


def test_a_gradient_taken_outside_a_shard_map():
    mesh = jax.make_mesh((4,), ("rows",), axis_types=(AxisType.Auto,))

    def layers(params, x):
        for w in params:
            x = jnp.sin(x @ w)
        return jax.lax.pmean(jnp.mean(x**2), "rows")

    specs = {"in_specs": (PartitionSpec(), PartitionSpec("rows")), "out_specs": PartitionSpec()}
    step = models.descent(jax.shard_map(layers, mesh=mesh, **specs))
    args = [normal(16, 16, seed=i) / 4 for i in range(12)], normal(2048, 16)
    fitted = autofit.apply(step, Plan(remat=0.5))
    assert_same(jax.jit(step)(*args), fitted(*args))
    assert compiled_bytes(fitted, *args) < 0.7 * compiled_bytes(step, *args)


def test_the_users_checkpoints_are_kept():
    def loss_fn(params, x):
        for w in params:
            x = jax.checkpoint(lambda x, w: jnp.sin(jnp.tanh(x @ w) @ w.T))(x, w)
        return jnp.mean(x**2)

    args = [normal(16, 64, seed=i) / 8 for i in range(12)], normal(256, 16)
    before, after = rewritten(models.descent(loss_fn), args, "max")
    assert count(before, graph.BARRIER) == 12
    assert count(after, graph.BARRIER) > 12
    assert share(before, after) < 0.9


@pytest.mark.parametrize("looped", [False, True])
def test_callbacks_fire_once_and_in_order(looped):
    seen = []

    def layer(x, w):
        x = jnp.tanh(x @ w)
        jax.debug.callback(lambda value: seen.append(float(value)), x[0, 0], ordered=True)
        return x, None

    def loss_fn(params, x):
        if looped:
            return jnp.mean(jax.lax.scan(layer, x, params)[0] ** 2)
        for w in params:
            x, _ = layer(x, w)
        return jnp.mean(x**2)

    args = normal(8, 16, 16) / 4, normal(256, 16)
    before, after = rewritten(models.descent(loss_fn), args, "max")
    jax.effects_barrier()
    assert count(after, "tanh") > count(before, "tanh")
    assert len(seen) == 16
    np.testing.assert_allclose(seen[8:], seen[:8], rtol=1e-5)


@pytest.mark.parametrize("setting", ["max", "blocks", "elementwise"])
def test_a_step_with_nothing_to_recompute(setting):
    before, after = rewritten(lambda x: (x, x + 1), (normal(4),), setting)
    assert cost.flops(after) == cost.flops(before)


@pytest.mark.parametrize("enabled", [True, False])
def test_a_rewrite_leaves_the_cycle_collector_as_it_was(enabled):
    traced = graph.trace(jax.grad(lambda x: jnp.sin(jnp.sin(x)).sum()), jnp.ones(8))
    (gc.enable if enabled else gc.disable)()
    try:
        rewrite(traced, Plan(remat="blocks"))
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
