"""Volumes in slabs with halos: equal values on whole compiled programs, up to the borders."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, compiled_bytes, count, normal, run
from jax import lax
from jax.sharding import AxisType
from volumes import LAYERS, conv

import autofit
from autofit import Plan, cost, graph
from autofit.rewrite import rewrite
from autofit.rewrite.tiles.slabs import has_volumes

LINE, IMAGE, VOLUME = (211, 2), (67, 9, 2), (45, 4, 5, 2)
# Halos add up along each chain. Lengths are odd, so that the last slab reaches beyond the end.
CHAINS = {
    "kernels": (LINE, "same", "valid", "even kernel", "causal", "cropping", "dilated", "depthwise"),
    "strides": (LINE, "strided", "transposed", "sparse stride", "resampled"),
    "pools": (LINE, "padded max pool", "min pool", "max pool", "repeated", "overlapping max pool"),
    "resizes": (IMAGE, "mean pool", "nearest", "maximum of pairs", "linear"),
    "borders": (LINE, "reflected", "periodic", "rolled", "undefined beyond the ends"),
    "norms": (IMAGE, "laplacian", "group norm", "positions"),
    "noise": (LINE, "dropout", "same"),
    "skips": (VOLUME, "skip", "checkpoint", "strongest channel"),
}


def chain(*names):
    def loss(w, x):
        h = jnp.tanh(conv(x, w) + 0.25)
        for i, name in enumerate(names):
            h = LAYERS[name](h, w[i:])
        return jnp.sin(conv(h, w[::-1]) + 1).sum()

    return jax.value_and_grad(loss, (0, 1))


def checked(step, args, plan, tolerance=2e-5):
    before = graph.Program.of(graph.trace(step, *args)).graph
    after = rewrite(before, plan)
    assert_same(run(before, *args), run(after, *args), tolerance)
    return before, after


def whole(g):
    """The operations outside any loop."""
    return {node.op for node in g.nodes}


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.slow
def test_values_and_gradients_are_equal(name):
    shape, *layers = CHAINS[name]
    _, after = checked(chain(*layers), (normal(37), normal(*shape, seed=1)), Plan(slabs=11))
    assert "scan" in whole(after)
    assert whole(after).isdisjoint({"conv_general_dilated", "select_and_scatter_add", "reduce_window_sum"})


def test_what_reads_all_rows_runs_whole_between_loops():
    _, after = checked(chain("flipped", "running sum", "peak"), (normal(37), normal(*LINE)), Plan(slabs=4))
    assert {"cumsum", "eq", "scan"} <= whole(after) and "conv_general_dilated" not in whole(after)


def test_nearest_upsampling_by_a_whole_factor_holds_no_volume():
    def loss(w, x):
        h = jax.image.resize(jnp.tanh(conv(x, w)), (3 * 67, 2 * 9, 2), "nearest")
        return jnp.sin(conv(h, w)).sum()

    _, after = checked(jax.grad(loss), (normal(37), normal(*IMAGE)), Plan(slabs=7))
    assert max(v.elements for node in after.nodes for v in node.outputs) < normal(*IMAGE).size


@pytest.mark.parametrize("rows", [np.arange(400) % 200, np.arange(1, 401) // 2 % 200])
def test_other_gathers_are_not_taken_for_upsampling(rows):
    def loss(w, x):
        return jnp.sin(conv(jnp.tanh(conv(x, w))[rows], w)).sum()

    _, after = checked(jax.grad(loss), (normal(37), normal(200, 2)), Plan(slabs=4))
    assert count(after, "gather") > 1


def test_a_nan_in_a_row_that_nothing_reads_reaches_no_gradient():
    x = normal(208, 2)
    x[-1] = np.nan
    step = jax.grad(lambda w, x: jnp.sin(conv(x, w, stride=2, padding="VALID")).sum())
    _, after = checked(step, (normal(37), x), Plan(slabs=11))
    assert "conv_general_dilated" not in whole(after)


def in_loops(g, op):
    return [node for loop in g.nodes for body in loop.bodies for node in body.nodes if node.op == op]


def test_no_convolution_reads_a_nan_from_beyond_the_ends():
    """One by FFT would spread it to every row."""

    class Watching(graph.Evaluator):
        def bind(self, node, args, params):
            if node.op == "conv_general_dilated":
                jax.debug.callback(lambda x: finite.append(np.isfinite(x).all()), args[0])
            return super().bind(node, args, params)

    finite, args = [], (normal(37), normal(*LINE))
    before = graph.trace(lambda w, x: conv(x / jnp.abs(x), w, padding="VALID").sum(), *args)
    jax.jit(lambda *args: Watching().graph(rewrite(before, Plan(slabs=4)), args))(*args)
    jax.effects_barrier()
    assert len(finite) > 1 and all(finite)


def test_indices_from_beyond_the_ends_are_not_promised_to_be_unique():
    def step(w, x):
        rows = 2 * jnp.arange(len(x))
        return jnp.zeros((422, 2)).at[rows].add(conv(x, w), indices_are_sorted=True, unique_indices=True)

    _, after = checked(step, (normal(37), normal(*LINE)), Plan(slabs=4))
    (scatter,) = in_loops(after, "scatter-add")
    assert not scatter.params["unique_indices"] and not scatter.params["indices_are_sorted"]


def test_a_tie_that_leaves_a_loop_is_made_from_one_copy():
    def step(w, x):
        def advance(scale, _):
            h = conv(jnp.tanh(conv(jnp.tile(x, 8) * scale, w)), w)[:, :2] * scale
            return scale + 1, (h.T, h.max(-1))

        h, top = jax.lax.scan(advance, 1.0, length=2)[1]
        return (h == top[:, None]).sum()

    _, after = checked(step, (normal(37), normal(*LINE)), Plan(slabs=4))
    assert count(after, "conv_general_dilated") == 4


@pytest.mark.parametrize("pool", ["max pool", "overlapping max pool"])
@pytest.mark.slow
def test_neighbouring_slabs_agree_on_the_winners_of_a_pool(pool):
    """On a constant background the last bit decides, and Winograd's rounding depends on the row's place."""

    class ByPosition(graph.Evaluator):
        def bind(self, node, args, params):
            results = super().bind(node, args, params)
            if node.op != "conv_general_dilated":
                return results
            return [x * (1 + lax.broadcasted_iota(x.dtype, x.shape, 1) % 3 * 2**-22) for x in results]

    def loss(w, x):
        return jnp.sin(LAYERS[pool](conv(jnp.tanh(conv(jnp.tile(x, 4), w)), w[1:]), w)).sum()

    args = normal(37), np.ones((840, 1), np.float32)
    before = graph.trace(jax.grad(loss), *args)
    after = rewrite(before, Plan(slabs=21))
    assert_same(run(before, *args), jax.jit(lambda *args: ByPosition().graph(after, args))(*args))
    assert max(v.bytes for node in after.nodes for v in node.outputs) < 4 * args[1].nbytes


def test_less_memory_costs_more_convolutions():
    before = graph.trace(chain(*["same", "instance norm"] * 4), normal(37), normal(4096, 8))
    roomy, lean = (rewrite(before, Plan(slabs=32, slab_memory=share)) for share in (1, 0))
    peaks = [cost.REFERENCE.profile(g).peak for g in (roomy, lean)]
    assert peaks[1] < peaks[0] / 2
    assert cost.flops(roomy) < 1.2 * cost.flops(before) < cost.flops(lean)


def test_a_statistic_of_the_channels_ends_no_loop():
    def step(w, x):
        return conv(jax.nn.standardize(conv(jax.nn.softmax(conv(x, w)), w)), w).sum()

    assert (
        count(rewrite(graph.trace(jax.grad(step), normal(37), normal(4096, 32)), Plan(slabs=8)), "scan") == 1
    )


def test_a_rollout_stacks_no_volume_but_its_state():
    def loss(w, x):
        def advance(u, _):
            wide = jnp.tanh(LAYERS["periodic"](jnp.tile(u, 8), w))
            return u + conv(wide, w)[:, :1] / 4, None

        return (jax.lax.scan(advance, x, length=3)[0] ** 2).mean()

    _, after = checked(jax.grad(loss), (normal(37), normal(256, 1)), Plan(slabs=8))
    assert max(v.elements for node in after.nodes for v in node.outputs) == 3 * 256
    assert not any("conv_general_dilated" in whole(body) for node in after.nodes for body in node.bodies)


@pytest.mark.parametrize("spec, loops", [(jax.P("data"), True), (jax.P(None, None, "data"), False)])
def test_with_explicit_shardings_only_an_unsharded_axis_is_cut(spec, loops):
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit,))

    def loss(w, x):
        for _ in range(2):
            x = jax.lax.conv_general_dilated(x, w, (1,), "SAME", out_sharding=spec)
            x = jnp.tanh(x - x.mean(2, keepdims=True))
        return (x**2).sum()

    with jax.set_mesh(mesh):
        args = jax.device_put((normal(3, 3, 3) / 3, normal(2, 3, 202)), (jax.P(), spec))
        _, after = checked(jax.grad(loss), args, Plan(slabs=7))
    assert ("conv_general_dilated" not in whole(after)) == loops


def test_a_callback_between_loops_fires_once_on_the_whole_volume():
    seen = []

    def step(w, x):
        h = conv(jnp.tanh(conv(x, w)), w)
        jax.debug.callback(lambda h: seen.append(np.array(h)), h, ordered=True)
        return conv(jnp.tanh(conv(h, w)), w).sum()

    _, after = checked(step, (normal(37), normal(*LINE)), Plan(slabs=4))
    jax.effects_barrier()
    assert len(seen) == 2 and count(after, "scan") == 2
    assert_same(*seen)


def test_a_narrow_sum_over_slabs_is_rounded_once():
    def step(w, x):
        return jax.lax.reduce_sum(conv(x, w), (0,))

    x = np.float16(np.repeat([[500], [-500]], 256, 0))  # Each half alone sums to more than float16 holds.
    after = rewrite(graph.trace(step, w := np.ones(1, np.float16), x), Plan(slabs=8))
    assert count(after, "conv_general_dilated") == 8 and run(after, w, x)[0] == 0


@pytest.mark.parametrize("way", ["sharded", "shard_map", "microbatches"])
def test_each_example_of_a_batch_is_in_slabs(way):
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,))
    w, x = normal(37), normal(2, 1024, 4)

    def step(w, x):
        loss = jax.vmap(
            lambda x, w: (conv(jnp.tanh(conv(jnp.tanh(conv(x, w)), w)), w) ** 2).mean(), (0, None)
        )
        return jax.grad(lambda w: loss(x, w).sum())(w)

    if way == "shard_map":
        step = jax.shard_map(step, mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())
    if way != "microbatches":
        x = jax.device_put(x, jax.NamedSharding(mesh, jax.P("data")))
    base = Plan(microbatches=2 if way == "microbatches" else 1)
    fitted = autofit.apply(step, base.replace(slabs=16))
    assert_same(jax.jit(step)(w, x), fitted(w, x))
    assert compiled_bytes(fitted, w, x) < 0.6 * compiled_bytes(autofit.apply(step, base), w, x)


class UNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        skip = nn.silu(nn.Conv(8, (3, 3))(x))
        up = nn.ConvTranspose(8, (2, 2), (2, 2))(nn.avg_pool(skip, (2, 2), (2, 2)))
        x = nn.Conv(8, (3, 3))(jnp.concatenate([skip, up], -1))
        return nn.Conv(1, (1, 1))(nn.silu(nn.GroupNorm(2)(x)))


def unet(batch, height):
    x = jax.ShapeDtypeStruct((batch, height, 64, 1), np.float32)
    params = jax.eval_shape(UNet().init, jax.random.key(0), x)
    return jax.grad(lambda params, x: (UNet().apply(params, x) ** 2).mean()), params, x


@pytest.mark.slow
def test_the_planner_fits_one_image_in_a_few_of_its_activations():
    step, *args = unet(1, 512)
    activation = 512 * 64 * 8 * 4
    report = autofit.fit_memory(budget=4 * activation)(step).tune(*args)
    assert report.plan.slabs > 1 and report.peak_bytes <= 4 * activation
    assert Plan.from_dict(report.plan.to_dict()) == report.plan


def test_slabs_are_not_offered_for_a_batch_of_small_images():
    assert has_volumes(graph.trace(*unet(1, 512))) and not has_volumes(graph.trace(*unet(32, 64)))


def test_a_share_for_remat_still_cuts_no_slabs():
    assert "scan" not in whole(rewrite(graph.trace(*unet(1, 512)), Plan(remat="max")))


@pytest.mark.parametrize("settings", [{"slabs": 0}, {"slabs": 2.5}, {"slab_memory": 2}])
def test_a_bad_setting_is_named(settings):
    with pytest.raises(autofit.InputError, match=next(iter(settings))):
        Plan(**settings)
