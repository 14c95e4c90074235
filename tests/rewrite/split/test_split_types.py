"""Partial sums in narrow types, and what may be done to one before it is finished.

The data make each slice's part overflow, vanish or cancel, so that rounding a part changes the result.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import autofit
from autofit import Plan, graph
from autofit.rewrite import rewrite

ROWS, WIDTH = 32, 4
F16, BF16 = jnp.float16, jnp.bfloat16
EYE = np.eye(WIDTH, dtype=np.float32)


def check(step, *args, slices=2):
    """The compiled step gives the very same values, and no product sees all the rows."""
    want = jax.jit(step)(*args)
    got = autofit.apply(jax.jit(step), Plan(microbatches=slices))(*args)
    for a, b in zip(jax.tree.leaves(want), jax.tree.leaves(got), strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_array_equal(np.asarray(b, np.float32), np.asarray(a, np.float32))
    new = rewrite(graph.trace(step, *args), Plan(microbatches=slices))
    operands = [v for node in new.walk() if node.op in graph.kinds.PRODUCTS for v in node.inputs]
    assert operands
    assert not any(ROWS in v.shape for v in operands)
    return new


def halves(first, second, dtype=np.float32):
    return jnp.asarray(np.repeat([first, second], ROWS // 2)[:, None] * np.ones(WIDTH), dtype)


def cancelling(dtype):
    """Each half's sum is beyond the range of float16 and the precision of bfloat16. The whole is 1."""
    return halves(8192, -8192, dtype).at[0].set(1).at[-1].set(0)


def weighted(layer):
    """The gradient of `layer(w, x)` for the cotangent `c`."""
    return lambda w, x, c: jax.vjp(lambda w: layer(w, x), w)[1](c)


def convolved(w, x):
    return lax.conv_general_dilated(x[..., None], w[..., None], (1,), "SAME")[..., 0]


def stacked(w, x):
    return lax.scan(lambda h, w: (h + x @ w.T, None), x, jnp.stack([w, w]))[0]


def shared(w, x):
    return lax.scan(lambda h, _: (h + x @ w, None), x, length=2)[0]


LAYERS = {
    "product": lambda w, x: x @ w,
    "tied": lambda w, x: x @ w + x @ w.T,
    "stacked by a scan": stacked,
    "carried by a scan": shared,
    "nested scans": lambda w, x: lax.scan(lambda h, w: (h + shared(w, x), None), x, jnp.stack([w, w]))[0],
    "scaled in a scan": lambda w, x: lax.scan(lambda h, _: (h + x @ (w * 2), None), x, length=2)[0],
}


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("name", LAYERS)
def test_a_gradient_is_rounded_once(name, dtype):
    check(weighted(LAYERS[name]), EYE.astype(dtype), halves(1, 1, dtype), cancelling(dtype), slices=3)


def test_a_float16_kernel_gradient_is_rounded_once():
    check(weighted(convolved), EYE.astype(F16), halves(1, 1, F16), cancelling(F16))


def test_a_bfloat16_kernel_gradient_is_rounded_once_a_slice():
    """Added up in bfloat16, the parts after the first would be lost."""
    c = halves(1, 1, BF16).at[0].set(256)
    new = check(weighted(convolved), EYE.astype(BF16), halves(1, 1, BF16), c, slices=ROWS)
    assert {n.outputs[0].dtype for n in new.walk() if n.op == "conv_general_dilated"} == {np.dtype(BF16)}


SUMS = {
    "reduction": lambda h: lax.reduce_sum(h, (0,)),
    "scatter-add": lambda h: jnp.ones((2, WIDTH), h.dtype).at[jnp.zeros(ROWS, int)].add(h)[0] - 1,
}


@pytest.mark.parametrize("name", SUMS)
def test_other_sums_are_rounded_once(name):
    """XLA may add these up in float16 itself, so the true sum is the oracle."""
    step = autofit.apply(jax.jit(lambda w, x: SUMS[name](x @ w)), Plan(microbatches=2))
    np.testing.assert_array_equal(step(EYE.astype(F16), cancelling(F16)), np.ones(WIDTH, F16))


def test_parts_too_small_for_float16_still_count():
    x, c = halves(2**-13, 2**-13, F16), halves(2**-14, 2**-14, F16)
    check(weighted(LAYERS["product"]), EYE.astype(F16), x, c, slices=16)


def test_a_product_of_rows_is_rounded_once():
    step = autofit.apply(jax.jit(lambda w, x: lax.reduce_prod(x @ w, (0,))), Plan(microbatches=2))
    np.testing.assert_array_equal(step(EYE.astype(F16), halves(4, 0.25, F16)), np.ones(WIDTH, F16))


def test_a_scan_adds_narrow_gradients_in_place():
    def layers(ws, x):
        return lax.scan(lambda h, w: (h @ w, None), x, ws)[0]

    ws = np.stack([EYE, 2 * EYE, 4 * EYE]).astype(BF16)
    new = check(weighted(layers), ws, halves(1, 1, BF16), cancelling(BF16), slices=3)
    scans = [node for node in new.walk() if node.op == "scan"]
    assert not [v for node in scans for v in node.scan_outputs(node.outputs)[1] if v.dtype == np.float32]


@pytest.mark.parametrize("inside", [False, True])
def test_sums_cross_devices_in_float32(inside):
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    layer, rows = LAYERS["product"], jax.P("data")
    if inside:
        layer = jax.shard_map(layer, mesh=mesh, in_specs=(jax.P(), rows), out_specs=rows)
    x, c = jax.device_put((halves(1, 1, F16), cancelling(F16)), jax.NamedSharding(mesh, rows))
    (got,) = autofit.apply(jax.jit(weighted(layer)), Plan(microbatches=2))(EYE.astype(F16), x, c)
    np.testing.assert_array_equal(got, np.ones((WIDTH, WIDTH), F16))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("in_scan", [False, True])
def test_a_sum_in_a_shard_map_is_finished_first(kind, in_scan):
    mesh = jax.make_mesh((2,), ("data",), (kind,))

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("data"), jax.P()), out_specs=(jax.P("data"), jax.P()))
    def layer(w, x, d):
        return x @ w, lax.psum((x @ w).sum(0) / (d * (1 + lax.axis_index("data"))), "data")

    def loss(w, x, d):
        if in_scan:
            return lax.scan(lambda h, _: layer(w, h, d), x, length=2)[1].sum()
        return layer(w, x, d)[1].sum()

    x = np.tile(halves(3, -1)[::2], (2, 1))
    with jax.set_mesh(mesh):
        step = jax.value_and_grad(loss)
        check(step, EYE, jax.device_put(x, jax.P("data")), np.float32([0, 1, 2, 4]))


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e4m3fnuz, jnp.float8_e5m2])
def test_extremes_of_types_with_and_without_infinity(dtype):
    def step(w, x):
        h = (x @ w).astype(dtype)
        return (-h).max(0), h.min(0)

    check(step, EYE, halves(2, 3))


UNFINISHED = {
    "int8 to float": (lambda h, d: h.astype("int8").sum(dtype="int8").astype("float32"), 0),
    "int8 to int32": (lambda h, d: h.astype("int8").sum(dtype="int8").astype("int32"), 0),
    "to float16 and back": (lambda h, d: (h * 1024).sum().astype(F16).astype("float32"), 0),
    "divided by zero": (lambda h, d: h.sum() / d, 0),
    "divided by a constant zero": (lambda h, d: h.sum() / 0.0, 0),
    "times infinity": (lambda h, d: h.sum() * d, np.inf),
    "times a constant infinity": (lambda h, d: h.sum() * np.inf, 0),
    "a product with infinity": (lambda h, d: h.sum(0) @ jnp.full(WIDTH, d), np.inf),
}


@pytest.mark.parametrize(
    ("name", "depth"), [*((name, 1) for name in UNFINISHED), ("divided by zero", 2), ("int8 to float", 2)]
)
def test_a_sum_in_a_scan_is_finished_first(name, depth):
    use, d = UNFINISHED[name]

    def loop(depth, w, h, d):
        if not depth:
            return h @ w, use(h @ w, d)
        return lax.scan(lambda h, _: loop(depth - 1, w, h, d), h, length=2)

    check(lambda *args: loop(depth, *args)[1], EYE, halves(3, -1), np.float32(d))
