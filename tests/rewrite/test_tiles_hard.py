"""Steps whose wide values are easy to tile wrongly, or to leave whole."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_same, count, normal, run
from jax import lax
from jax.sharding import AxisType
from test_tiles import checked, tiles, widest
from wide_models import energy, with_gradient

from autofit import graph
from autofit.rewrite.tiles._picks import with_picks_compared

cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def attend(q, k, mask=True):
    return jax.nn.softmax(jnp.where(mask, q @ k.T / 4, -1e9)) @ k


def layers(x, weights, mask=True):
    return lax.scan(lambda h, w: (h + attend(h @ w, h, mask), None), x, weights)[0]


def shifted_logits():
    labels = np.arange(128)[None] * 7

    def loss_fn(x, head, bias):
        logits = 9 * jnp.tanh((x @ head + bias) / 9)[:, :-1]
        return cross_entropy(logits, labels).mean(), logits.argmax(-1)

    return jax.value_and_grad(loss_fn, (0, 1, 2), True), [normal(1, 129, 4), normal(4, 2048), normal(2048)]


def contrastive_loss():
    def loss_fn(a, b):
        logits, labels = a @ b.T, jnp.arange(512)
        return jnp.mean(cross_entropy(logits, labels) + cross_entropy(logits.T, labels))

    return with_gradient(loss_fn, (512, 4), (512, 4))


def gradient_penalty():
    slope = jax.grad(lambda x: jnp.sin(attend(x, x)).sum())
    return with_gradient(lambda x: jnp.mean(slope(x) ** 2), (512, 4))


def checkpointed_scan():
    def loss_fn(x, weights):
        segments = jnp.cumsum(x[:, 0] > 2)
        mask = jnp.tri(512, dtype=bool) & (segments[:, None] == segments)
        return energy(jax.checkpoint(layers)(x, weights, mask))

    return with_gradient(loss_fn, (512, 4), (2, 4, 4))


def nested_scans():
    def loss_fn(x, weights):
        return energy(lax.scan(lambda h, w: (layers(h, w) / 4, None), x, weights / 2)[0])

    return with_gradient(loss_fn, (512, 4), (2, 2, 4, 4))


def branch_in_a_scan():
    def layer(h, w):
        return h + lax.cond(w[0, 0] > -9, lambda: attend(h @ w, h), lambda: h), None

    return with_gradient(lambda x, w: energy(lax.scan(layer, x, w)[0]), (512, 4), (2, 4, 4))


def sum_over_devices():
    mesh = jax.make_mesh((2,), ("model",), (AxisType.Auto,), devices=jax.devices()[:2])

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(None, "model"), jax.P("model")), out_specs=jax.P())
    def loss_fn(x, head):
        return cross_entropy(lax.psum(x @ head, "model"), jnp.arange(128)).mean()

    return with_gradient(loss_fn, (128, 4), (4, 2048))


STEPS = [
    shifted_logits,
    contrastive_loss,
    gradient_penalty,
    checkpointed_scan,
    nested_scans,
    branch_in_a_scan,
    sum_over_devices,
]


@pytest.mark.parametrize("build", STEPS)
@pytest.mark.slow
def test_nothing_wide_is_stored(build):
    _, after = checked(*build(), tiles(16), 1e-4)
    assert widest(after) <= 2**16


@pytest.mark.parametrize("mode", ["fill", "clip"])
def test_picking_by_comparison_keeps_layouts_and_indices_out_of_range(mode):
    def picks(x, rows, columns):
        picked, back = jax.vjp(lambda x: jnp.take_along_axis(x, rows, 0, mode=mode), x)
        by_column = jax.vmap(lambda x, i: jnp.take(x, i, 0, mode=mode), (2, 0))(x, columns)
        return picked, back(jnp.arange(8.0).reshape(picked.shape)), by_column

    args = normal(3, 2, 4), np.int32([[[0, 2, 3, -1], [-9, 1, 7, 0]]]), np.int32([2, 5, 0, -7])
    before = graph.trace(picks, *args)
    after = with_picks_compared(before, {*before.inputs, *before.producers()})
    assert count(after, "gather") + count(after, "scatter-add") == 0
    assert_same(run(before, *args), run(after, *args), 0)


def test_a_loop_with_effects_keeps_its_turn():
    def step(x, weights):
        seen = jax.new_ref(jnp.zeros(()))

        def add(total, w):
            seen[...] += w
            return total + jnp.tanh(x @ x.T * w), None

        total = lax.scan(add, jnp.zeros((512, 512)), weights)[0]
        return seen[...], total @ jnp.cos(x)

    checked(step, [normal(512, 4), normal(3)], tiles(4))


def test_a_product_that_mixes_masked_scores_may_hide_a_whole_row():
    def step(x, mixing):
        scores = jnp.where(jnp.eye(1024, dtype=bool), -1e32, jnp.einsum("qhd,khd->hqk", x, x))
        scores = jnp.where(jnp.tri(1024, dtype=bool), jnp.einsum("hqk,hg->gqk", scores, mixing), -1e30)
        return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores), x)

    _, after = checked(step, [normal(1024, 2, 4), abs(normal(2, 2))], tiles(4))
    assert any(map(graph.is_fallback, after.walk()))
