"""Skipped keys: the work is saved whatever else a mask holds, and wholly masked rows stay exact."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, normal
from jax import lax
from jax.sharding import AxisType
from test_tiles import product_flops, tiles

import autofit
from autofit import cost, graph
from autofit.rewrite import rewrite

LENGTH = 1024
AT = np.arange(LENGTH)
# Segment ids, with 0 for padding. Each is the second row of a batch whose first row is all tokens.
IDS = {
    "padded on the right": AT < 900,
    "padded within the first band": AT >= 100,
    "padded over three bands": AT >= 800,
    "packed, with a gap": (1 + AT // 200) * ((AT < 300) | (AT > 600)),
}
LEAST = float(np.finfo(np.float32).min)


def causal(window=LENGTH, length=LENGTH):
    back = jnp.arange(length)[:, None] - jnp.arange(length)
    return (back >= 0) & (back < window)


def padded(ids):
    return causal() & (ids > 0)[:, None, None]


def packed(ids):
    return causal() & (ids[:, None] == ids[..., None])[:, None]


def counted(ids):
    ones = jnp.ones((1, LENGTH, LENGTH), np.int32)
    return ((ones.cumsum(1) >= ones.cumsum(2)) & (ids[:, None] > 0) & (ids[..., None] > 0))[:, None]


def products(q, k):
    return jnp.einsum("bqhd,bkhd->bhqk", q, k) / 2


def selected(q, k, ids, fill=-1e30):
    return jax.nn.softmax(jnp.where(padded(ids), products(q, k), fill))


def added(q, k, ids):
    slopes = q.mean((0, 1, 3))[:, None, None]
    scores = products(q, k) * jnp.exp(k.mean()) + slopes * (jnp.arange(LENGTH) / LENGTH)
    return jax.nn.softmax(scores + (1 - counted(ids).astype(q.dtype)) * -1e9)


def added_apart(q, k, ids):
    padding = (1 - (ids > 0).astype(q.dtype))[:, None, None] * LEAST
    return jax.nn.softmax(products(q, k) + jnp.where(causal(200), 0, LEAST) + padding)


def inside_the_product(q, k, ids):
    q, k = q.at[..., 0].set(1), k.at[..., 0].set(jnp.where(ids > 0, 0, -2e30)[..., None])
    return jax.nn.softmax(jnp.where(causal(), products(q, k), -1e30))


def above_the_fill(q, k, ids):
    """No row is wholly masked, but the scores of padding are so large that an added mask cannot hide them."""
    q, k = jnp.sign(abs(q)), jnp.where(ids[..., None, None] > 0, k, 2.0**13)
    return jax.nn.softmax(products(q, k) + jnp.where(causal(), 0, -1e4))


def with_a_sink(q, k, ids):
    scores = jnp.where(causal(100) & packed(ids), 3 * jnp.tanh(products(q, k) / 3), -1e9)
    top = scores.max(-1, keepdims=True)
    weights = jnp.exp(scores - top)
    kept = jax.random.bernoulli(jax.random.key(0), 0.8, scores.shape)
    return kept * weights / (weights.sum(-1, keepdims=True) + jnp.exp(-top))


def by_flax(q, k, ids):
    mask = nn.combine_masks(nn.make_causal_mask(ids), nn.make_attention_mask(ids > 0, ids > 0))
    return nn.dot_product_attention_weights(q, k, mask=mask)


def stepping(weigh):
    def loss_fn(qkv, ids):
        out = jnp.einsum("bhqk,bkhd->bqhd", weigh(qkv[0], qkv[1], ids), qkv[2])
        return jnp.sin(out).sum() / LENGTH, out

    return jax.jit(jax.value_and_grad(loss_fn, has_aux=True))


def batch(ids):
    return np.stack([AT >= 0, ids]).astype(np.int32)


def share(step, *args):
    """The FLOPs of the products, over what they are with nothing skipped."""
    before = graph.trace(step, *args)
    skipping, full = (rewrite(before, tiles(8, skip_masked=skip)) for skip in (True, False))
    return product_flops(skipping) / product_flops(full)


WEIGHTS = {
    "selected": selected,
    "rows of NaN": lambda *args: selected(*args, fill=-np.inf),
    "added, with a learned scale and bias": added,
    "added apart, in a window": added_apart,
    "inside the product": inside_the_product,
    "above the fill": above_the_fill,
    "a cap, a sink and dropout": with_a_sink,
    "flax": by_flax,
}


@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.slow
def test_keys_are_skipped_and_every_row_is_exact(name):
    step, qkv = stepping(WEIGHTS[name]), normal(3, 2, LENGTH, 1, 4)
    assert share(step, qkv, batch(AT)) < 0.65
    cut = autofit.apply(step, tiles(8))
    for ids in map(batch, IDS.values()):
        assert_same(step(qkv, ids), cut(qkv, ids))


@pytest.mark.slow
def test_bands_of_two_lengths():
    def weigh(q, k, ids):
        return jax.nn.softmax(jnp.where(causal(100, LENGTH + 3) & ids, products(q, k), -1e9))

    step, qkv = stepping(weigh), normal(3, 1, LENGTH + 3, 1, 4)
    ids = np.arange(LENGTH + 3) % 600 < 250
    assert share(step, qkv, ids) < 0.5
    assert_same(step(qkv, ids), autofit.apply(step, tiles(8))(qkv, ids))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.slow
def test_one_device_has_padding(axis_type):
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (axis_type,), devices=jax.devices()[:2])):
        qkv = jax.device_put(normal(3, 2, LENGTH, 1, 4), jax.P(None, "data"))
        ids, step = jax.device_put(batch(AT >= 300), jax.P("data")), stepping(selected)
        cut = autofit.apply(step, tiles(8))
        assert "autofit_fallback" in cut.lower(qkv, ids).as_text(debug_info=True)
        assert_same(step(qkv, ids), cut(qkv, ids))


@pytest.mark.parametrize("layers", ["scanned", "checkpointed"])
@pytest.mark.parametrize(
    "masking", [packed, counted, lambda dense: causal() & dense], ids=["ids", "sums", "dense"]
)
@pytest.mark.slow
def test_a_mask_that_is_smaller_than_the_activations_is_still_read(masking, layers):
    def loss_fn(x, scales, ids):
        mask = masking(ids)

        def layer(h, scale):
            weights = jax.nn.softmax(jnp.where(mask, products(h * scale, h), -1e30))
            return jnp.einsum("bhqk,bkhd->bqhd", weights, h), None

        if layers == "scanned":
            return jnp.sin(lax.scan(layer, x, scales)[0]).sum()
        return jnp.sin(jax.checkpoint(layer)(x, scales[0])[0]).sum()

    given = batch(AT) if masking in (packed, counted) else np.ones((2, 1, LENGTH, LENGTH), bool)
    x = jax.ShapeDtypeStruct((2, LENGTH, 32, 64), np.float32)
    assert share(jax.grad(loss_fn), x, normal(2), given) < 0.65


def test_the_fallback_takes_no_time_in_estimates():
    step, args = stepping(selected), (normal(3, 2, LENGTH, 1, 4), batch(AT))
    plans = [tiles(8, skip_masked=skip) for skip in (True, False)]
    skipping, full = (rewrite(graph.trace(step, *args), plan) for plan in plans)
    (tile,) = (node.body for node in skipping.nodes if graph.is_tiled(node))
    seconds = zip(tile.nodes, cost.REFERENCE.node_seconds(tile))
    assert [time for node, time in seconds if graph.is_fallback(node)] == [0]
    assert cost.flops(skipping) < 0.7 * cost.flops(full)


def test_bands_hold_no_copy_of_an_operand_where_heads_are_independent():
    qkv = jax.ShapeDtypeStruct((3, 2, LENGTH, 32, 64), np.float32)
    before = graph.trace(stepping(selected), qkv, batch(AT))
    skipping, full = (rewrite(before, tiles(32, skip_masked=skip)) for skip in (True, False))
    assert cost.flops(skipping) < 0.7 * cost.flops(full)
    more = cost.REFERENCE.profile(skipping).peak - cost.REFERENCE.profile(full).peak
    assert more < qkv.size // 3 * qkv.dtype.itemsize
