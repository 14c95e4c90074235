import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
import pytest
from helpers import normal, run
from jax.flatten_util import ravel_pytree

import autofit
from autofit import Plan, cost, graph
from autofit.rewrite import for_backend, rewrite

BF16 = Plan(bf16=True)


def narrowed(step, *args, plan=BF16):
    return rewrite(graph.trace(step, *args), plan)


def products(g):
    return [node for node in g.walk() if node.op in graph.kinds.PRODUCTS]


def is_narrow(node):
    return all(v.dtype == jnp.bfloat16 for v in node.inputs)


def error(want, got):
    want, got = ravel_pytree(want)[0], ravel_pytree(got)[0]
    return float(jnp.linalg.norm(want - got) / jnp.linalg.norm(want))


@pytest.mark.parametrize("model", [models.transformer, models.convnet])
@pytest.mark.slow
def test_the_gradient_is_as_good_as_by_hand(model):
    (step, args), (by_hand, _) = model(), model(dtype=jnp.bfloat16)
    exact = jax.jit(step)(*args)
    got = autofit.apply(step, BF16)(*args)
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, exact)
    assert 0 < error(exact[1], got[1]) <= 1.25 * error(exact[1], jax.jit(by_hand)(*args)[1])


def test_only_products_and_storage_are_narrow():
    step, args = models.transformer(length=64)
    after = narrowed(step, *args)
    assert all(is_narrow(node) and node.outputs[0].dtype == jnp.float32 for node in products(after))
    computing = [
        n for n in after.nodes if n.op not in {*graph.kinds.PRODUCTS, "convert_element_type", graph.BARRIER}
    ]
    assert not any(v.dtype == jnp.bfloat16 for node in computing for v in node.inputs)
    assert cost.REFERENCE.profile(after).peak < 0.75 * cost.REFERENCE.profile(graph.trace(step, *args)).peak


def test_a_weights_gradient_is_not_rounded():
    step, args = models.mlp(depth=3)
    for grad in jax.tree.leaves(autofit.apply(step, BF16)(*args)[1]):
        assert np.mean(grad == grad.astype(jnp.bfloat16)) < 0.05


def test_the_optimizers_products_stay_wide():
    step, args = models.mlp(depth=2)

    def orthogonalising(params, x):
        return jax.tree.map(lambda g: g - g @ g.T @ g, step(params, x)[1])

    assert sum(not is_narrow(node) for node in products(narrowed(orthogonalising, *args))) == 8


def test_each_use_of_a_weight_has_its_own_cast():
    step, args = models.mlp(depth=4, rows=8)
    memory = cost.REFERENCE.profile(narrowed(step, *args))
    weights = [b for b in memory.buffers if b.value.dtype == jnp.bfloat16 and b.value.elements == 32 * 128]
    assert weights and all(b.end - b.start < 4 for b in weights)


def test_an_explicit_precision_protects_a_layer():
    def loss_fn(params, x):
        return jnp.sum(jnp.dot(jnp.tanh(x @ params[0]), params[1], precision="highest") ** 2)

    found = products(narrowed(models.descent(loss_fn), [normal(8, 8)] * 2, normal(4, 8)))
    assert [is_narrow(node) for node in found] == [node.params["precision"] is None for node in found]
    assert {is_narrow(node) for node in found} == {True, False}


@pytest.mark.parametrize("dtype", [jnp.complex64, jnp.int32, jnp.float64])
def test_other_arithmetic_is_left_alone(dtype):
    with jax.enable_x64():
        x = jnp.ones((4, 4), dtype)
        assert [node.op for node in narrowed(lambda x: x @ x, x).nodes] == ["dot_general"]


def test_a_step_in_bf16_gains_no_casts():
    def with_a_wide_head(params, x):
        hidden = jnp.tanh(x.astype(jnp.bfloat16) @ params[0].astype(jnp.bfloat16))
        return jnp.sum((hidden.astype(jnp.float32) @ params[1]) ** 2)

    cases = (
        models.transformer(dtype=jnp.bfloat16),
        (models.descent(with_a_wide_head), ([normal(8, 8)] * 2, normal(4, 8))),
    )
    for step, args in cases:
        assert graph.fingerprint(narrowed(step, *args)) == graph.fingerprint(
            narrowed(step, *args, plan=Plan())
        )


def test_loops_stack_their_residuals_narrow():
    step, args = models.scanned()
    after = narrowed(step, *args)
    forward = next(node for node in after.nodes if node.op == "scan")
    assert {v.dtype for v in forward.outputs if v.shape == (12, 256, 128)} == {jnp.dtype(jnp.bfloat16)}
    assert all(is_narrow(n) for loop in after.nodes if loop.bodies for n in products(loop.body))


@pytest.mark.parametrize("model", [models.mlp, models.scanned])
def test_it_composes_with_remat_and_accumulation(model):
    step, args = model()
    plan = Plan(microbatches=4, remat="blocks", bf16=True)
    after = narrowed(step, *args, plan=plan)
    (loop,) = (node for node in after.nodes if node.op == "scan")
    assert all(map(is_narrow, products(loop.body)))
    assert all(v.dtype != jnp.bfloat16 for v in loop.outputs)
    assert 0 < error(jax.jit(step)(*args), autofit.apply(step, plan)(*args)) < 0.01


@pytest.mark.slow
def test_training_ends_near_the_float32_loss():
    gradient, (params, *_) = models.transformer(depth=1, rows=16, width=16)
    optimizer = optax.adam(3e-3)
    # Each token is the one before it plus 1, 2 or 3, so the loss can fall to log 3.
    batches = np.random.default_rng(0).integers(1, 4, (300, 16, 17), np.int32).cumsum(-1, np.int32) % 64

    @jax.jit
    def step(params, state, tokens):
        loss, grads = gradient(params, tokens[:, :-1], tokens[:, 1:])
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, loss

    def train(step):
        state, losses = (params, optimizer.init(params)), []
        for tokens in batches:
            *state, loss = step(*state, tokens)
            losses.append(float(loss))
        return losses

    wide, narrow = train(step), train(autofit.apply(step, BF16))
    assert wide[-1] < wide[0] / 2
    assert narrow != wide and narrow[-1] == pytest.approx(wide[-1], rel=0.02)


def test_a_table_of_positions_is_not_rounded():
    def loss_fn(w, x):
        table = jnp.cos(jnp.einsum("i,j->ij", jnp.arange(2048.0), jnp.array([1, 0.5, 0.25])))
        return jnp.mean((x @ w * table) ** 2), table

    step, args = jax.grad(loss_fn, has_aux=True), (normal(3, 3), normal(2048, 3))
    want, got = jax.jit(step)(*args), autofit.apply(step, BF16)(*args)
    assert 0 < error(want[0], got[0]) < 0.01 and error(want[1], got[1]) < 1e-5


def test_what_a_backward_pass_counts_on_is_not_rounded():
    top = jax.custom_vjp(lambda h: h.max(1, keepdims=True))
    top.defvjp(lambda h: (m := top(h), (h, m)), lambda kept, g: (g * (kept[0] == kept[1]),))

    def loss_fn(w, x):
        h = x @ w + x**2 @ w.T
        nearly_one = jax.nn.sigmoid(h / 10 + x @ w / 10 + 7)
        return top(h).mean() - jax.checkpoint(lambda p: jnp.log(1 - p).mean())(nearly_one)

    step, args = jax.grad(loss_fn), (normal(4, 4), normal(8, 4, seed=1))
    assert 0 < error(jax.jit(step)(*args), autofit.apply(step, BF16)(*args)) < 0.02


def test_products_of_the_optimizers_state_stay_wide():
    def step(w, basis, x):
        return w - basis @ basis.T @ jax.grad(lambda w: jnp.mean((x @ w) ** 2))(w)

    after = narrowed(step, normal(8, 8), normal(8, 8), normal(4, 8))
    assert sorted(map(is_narrow, products(after))) == [False, False, True, True]


def test_a_convolution_on_a_gpu_gives_bf16():
    """Asked for float32, XLA would cast the operands back up, and keep those."""
    step, args = models.convnet()
    after = for_backend(narrowed(step, *args), BF16, "gpu")
    types = [node.outputs[0].dtype for node in after.nodes if node.op == "conv_general_dilated"]
    assert set(types) == {jnp.dtype(jnp.bfloat16)}
    assert error(jax.jit(step)(*args), run(after, *args)) < 0.05


def test_attention_scores_are_still_made_in_pieces():
    step, args = models.transformer(rows=8, length=256)
    after = narrowed(step, *args, plan=Plan(remat="max", bf16=True))
    assert max(b.value.elements for b in cost.REFERENCE.profile(after).buffers) < 8 * 4 * 256 * 256
