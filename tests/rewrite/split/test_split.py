"""Whole steps, split and compared with the untouched step."""

import functools
import inspect
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_same, count, evaluate, normal
from jax import lax

import autofit
from autofit import Plan, cost, graph
from autofit.rewrite import rewrite

B, D, H = 14, 4, 32
PARAMS = {"a": normal(D, H) / 2, "b": normal(H, D, seed=1) / 5}
X, LABELS = normal(B, D, seed=2), np.arange(B, dtype=np.int32) * 3 % D
MASK = (np.arange(B) % 3 > 0) * (np.arange(B) > 5) * np.float32(1)


def both_results(old, new, *args):
    """The outputs of two graphs, from one compile."""
    run = jax.jit(lambda *flat: [evaluate(g, flat) for g in (old, new)])
    return run(*jax.tree.leaves(args))


def product_flops(g):
    return sum(
        node.params.get("length", 1) * sum(map(product_flops, node.bodies))
        if node.bodies
        else cost.node_flops(node) * (node.op in graph.kinds.PRODUCTS)
        for node in g.nodes
    )


def largest(g):
    return max(v.elements for node in g.walk() if node.op != "reshape" for v in node.outputs)


def split(step, *args, slices=7, work=1.0, shrinks=True):
    """Checks the values, that the products cost at most `work` times as much, and that nothing stays big."""
    old = graph.trace(step, *args)
    new = rewrite(old, Plan(microbatches=slices))
    assert_same(*both_results(old, new, *args))
    assert any(node.op == "scan" for node in new.walk())
    assert product_flops(new) <= work * product_flops(old) * 1.0001
    assert not shrinks or largest(new) <= 0.6 * largest(old)
    return new


def hidden(p, x):
    return jnp.tanh(x @ p["a"])


def model(p, x):
    return hidden(p, x) @ p["b"]


def errors(p, x):
    return jnp.square(model(p, x) - x).sum(-1)


def drop(key, h):
    return jnp.where(jax.random.bernoulli(key, 0.7, h.shape), h / 0.7, 0)


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.01, 0.01),))


def two_views(p, x):
    z = model(p, jnp.concatenate([x, jnp.sin(x)]))
    return jnp.square(z[:B] - z[B:]).mean()


def per_row_keys(p, x, key):
    return jax.vmap(lambda row, key: (drop(key, hidden(p, row)) @ p["b"]).var())(x, jax.random.split(key, B))


def penalty(p, x):
    slopes = jax.grad(lambda x: model(p, x).sum())(x)
    return jnp.square(jnp.linalg.norm(slopes, axis=-1) - 1).mean()


ONE_PASS = {
    "sum": lambda p, x, y, m, k: errors(p, x).sum(),
    "masked mean": lambda p, x, y, m, k: (errors(p, x) * m).sum() / jnp.maximum(m.sum(), 1),
    "mean with where": lambda p, x, y, m, k: errors(p, x).mean(where=m > 0),
    "weight decay": lambda p, x, y, m, k: errors(p, x).mean() + optax.tree.norm(p),
    "normalised inputs": lambda p, x, y, m, k: errors(p, (x - x.mean(0)) / x.std(0)).mean(),
    "dropout": lambda p, x, y, m, k: jnp.square(drop(k, hidden(p, x)) @ p["b"]).mean(),
    "noise alone": lambda p, x, y, m, k: errors(p, jax.random.normal(k, (B, D))).mean(),
    "a key for each row": lambda p, x, y, m, k: per_row_keys(p, x, k).mean(),
    "part of a data set": lambda p, x, y, m, k: errors(p, x[1:].ravel()[:48].reshape(12, D)).mean(),
    "mixup": lambda p, x, y, m, k: errors(p, x + x[jax.random.permutation(k, B)]).mean(),
    "row numbers": lambda p, x, y, m, k: (errors(p, x) * 0.9 ** jnp.arange(B)).sum(),
    "constant rows": lambda p, x, y, m, k: (errors(p, X) * np.linspace(0, 1, B, dtype=np.float32)).sum(),
    "arange index": lambda p, x, y, m, k: jax.nn.log_softmax(hidden(p, x))[jnp.arange(B), y].mean(),
    "numpy arange index": lambda p, x, y, m, k: jax.nn.log_softmax(hidden(p, x))[np.arange(B), y].mean(),
    "embedding": lambda p, x, y, m, k: cross_entropy(jnp.tanh(p["a"][y]) @ p["b"], y).mean(),
    "time-major": lambda p, x, y, m, k: errors(p, jnp.stack([x, -2 * x]).reshape(-1, D)).mean(),
    "two views": lambda p, x, y, m, k: two_views(p, x),
    "custom rule": lambda p, x, y, m, k: jnp.square(clip_gradient(hidden(p, x)) @ p["b"]).sum(),
    "checkpoint": lambda p, x, y, m, k: jax.checkpoint(lambda p: drop(k, errors(p, x)))(p).mean(),
    "gradient penalty": lambda p, x, y, m, k: penalty(p, x),
}


@pytest.mark.parametrize("name", ONE_PASS)
@pytest.mark.slow
def test_one_pass_is_enough(name):
    args = PARAMS, X, LABELS, MASK, jax.random.key(0)
    split(jax.value_and_grad(ONE_PASS[name]), *args)


def contrastive(p, x):
    other = {"a": p["b"].T, "b": p["a"].T}
    logits = model(p, x) @ model(other, jnp.cos(x)).T
    return (cross_entropy(logits, jnp.arange(B)) + cross_entropy(logits.T, jnp.arange(B))).mean()


def covariance(p, x):
    z = model(p, x)
    return jnp.square(z.T @ z / B - jnp.eye(D)).sum()


TWO_PASSES = {
    "root mean square": lambda p, x: jnp.sqrt(errors(p, x).mean()),
    "hardest rows": lambda p, x: lax.top_k(errors(p, x), 3)[0].mean(),
    "contrastive": contrastive,
    "covariance": covariance,
}


@pytest.mark.parametrize("name", TWO_PASSES)
def test_a_loss_that_links_rows_costs_one_more_forward_pass(name):
    split(jax.value_and_grad(TWO_PASSES[name]), PARAMS, X, work=1.4)


@pytest.mark.parametrize("slices", [2, 4, 13])
def test_a_prime_batch(slices):
    loss = lambda p, x, key: (drop(key, errors(p, x)) * jnp.arange(13)).mean()  # noqa: E731
    split(jax.grad(loss), PARAMS, X[:13], jax.random.key(0), slices=slices)


def test_metrics_rows_clipping_and_loss_scaling():
    def step(p, x, y, mask, scale):
        def loss(p):
            logits = hidden(p, x)
            rows = cross_entropy(logits, y)
            return scale * (rows * mask).sum() / mask.sum(), (logits, rows)

        grads, (logits, rows) = jax.grad(loss, has_aux=True)(p)
        grads, _ = optax.clip_by_global_norm(0.1).update(optax.tree.scale(1 / scale, grads), ())
        hits = logits.argmax(-1) == y
        extremes = logits.max(), logits.min(), jnp.isfinite(logits).all(), hits.any()
        return grads, hits.sum(), extremes, rows / rows.sum(), jnp.bincount(logits.argmax(-1), length=H)

    split(step, PARAMS, X, LABELS, MASK, np.float32(1024))


def test_a_second_gradient_at_the_updated_weights():
    def step(p, x):
        for _ in range(2):
            p = optax.tree.add_scale(p, -0.1, jax.grad(lambda p: errors(p, x).mean())(p))
        return p

    split(step, PARAMS, X)


def test_a_loop_of_updates_is_split_inside():
    def update(p, x):
        return optax.tree.add_scale(p, -0.1, jax.grad(lambda p: errors(p, x).mean())(p)), None

    split(lambda p, xs: lax.scan(update, p, xs), PARAMS, normal(3, B, D))


def test_callbacks_fire_once_in_order_with_full_values():
    seen = []

    def step(p, x):
        def loss(p):
            rows = errors(p, x)
            jax.debug.callback(lambda rows: seen.append(rows.shape), rows, ordered=True)
            return rows.mean()

        jax.debug.callback(lambda: seen.append("start"), ordered=True)
        return jax.grad(loss)(p)

    autofit.apply(step, Plan(microbatches=7))(PARAMS, X)
    jax.effects_barrier()
    assert seen == ["start", (B,)]


def accumulators(new):
    loop = [node for node in new.nodes if node.op == "scan"][-1]
    return [v for v in loop.scan_outputs(loop.outputs)[0] if v.shape]


def test_tied_weights_share_one_accumulator():
    def loss(table, y):
        return cross_entropy(jnp.tanh(table[y]) @ table.T, y).mean()

    assert len(accumulators(split(jax.grad(loss), PARAMS["b"], LABELS))) == 1


def test_narrow_floats_accumulate_in_float32():
    w, x = jnp.ones((2, 2), jnp.bfloat16), jnp.ones((1024, 2), jnp.bfloat16)
    new = split(jax.grad(lambda w, x: (x @ w).sum()), w, x, slices=1024)
    assert [v.dtype for v in accumulators(new)] == [np.float32]


# Loops

STACK = normal(3, 8, 8) / 3
WIDE_X = normal(B, 8)


def layers(body):
    def loss(ws, x, key):
        h, extras = lax.scan(lambda h, item: body(h, *item), x, (ws, jax.random.split(key, len(ws))))
        return jnp.square(h).mean(), extras

    return loss


def dropped_layer(h, w, key):
    return h + drop(key, jnp.tanh(h @ (w / jnp.linalg.norm(w)))), None


def recurrent(ws, x, key):
    def cell(carry, item):
        h, total, key = carry
        key, now = jax.random.split(key)
        h = jax.vmap(drop)(jax.random.split(now, B), jnp.tanh(h @ ws[0] + item @ ws[1]))
        return (h, total + jnp.square(h).mean() + 1, key), h

    (_, total, key), states = lax.scan(cell, (jnp.zeros_like(x), 2.0, key), jnp.stack([x, -x, x * x, x]))
    return total + states.mean(), key


def masked_steps(ws, x, key):
    def cell(carry, mask):
        h, total, highest = carry
        h = jnp.tanh(h @ ws[0])
        return (h, total + (h[:, 0] * mask).sum() / mask.sum(), jnp.maximum(highest, h.max())), None

    (_, total, highest), _ = lax.scan(cell, (x, 1.0, -1.0), jax.random.uniform(key, (3, B)))
    return total, highest


def indexed_layers(ws, x, key):
    return jnp.square(lax.fori_loop(0, 3, lambda i, h: jnp.tanh(h @ ws[i]), x)).mean(), None


def nested(h, w, key):
    w = jnp.sin(w)
    return lax.scan(jax.checkpoint(lambda h, _: (jnp.tanh(h @ w), None)), h, length=2)


LOOPS = {
    "layers with dropout": layers(dropped_layer),
    "checkpointed layers": layers(jax.checkpoint(dropped_layer)),
    "statistics of each layer": layers(lambda h, w, key: (jnp.tanh(h @ w), (h.max(), h.mean(), w.sum()))),
    "nested": layers(nested),
    "recurrent": recurrent,
    "a masked mean at each step": masked_steps,
    "indexed layers": indexed_layers,
}


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.slow
def test_loops(name):
    split(jax.value_and_grad(LOOPS[name], has_aux=True), STACK, WIDE_X, jax.random.key(0))


def test_a_balancing_loss_in_scanned_layers():
    def layer(h, w, key):
        return jnp.tanh(h @ w), jnp.square(jax.nn.softmax(h).mean(0)).sum()

    def loss(*args):
        value, balance = layers(layer)(*args)
        return value + balance.sum()

    split(jax.value_and_grad(loss), STACK, WIDE_X, jax.random.key(0), work=1.34)


def test_an_associative_scan_has_empty_slices():
    loss = lambda p, x: lax.associative_scan(jnp.multiply, hidden(p, x), axis=1).mean()  # noqa: E731
    split(jax.grad(loss), PARAMS, normal(B, 2, D))


# Random numbers


def noisy(p, x, key):
    return jnp.square(drop(key, hidden(p, x)) @ p["b"]).mean()


def test_raw_keys():
    split(jax.grad(noisy), PARAMS, X, jax.random.PRNGKey(0))


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_other_generators_draw_whole(impl):
    def loss(p, x, key):
        return noisy(p, x, key) + per_row_keys(p, x, key).mean()

    split(jax.grad(loss), PARAMS, X, jax.random.key(0, impl=impl), shrinks=False)


def test_unpartitionable_threefry_in_scanned_layers():
    with jax.threefry_partitionable(False):
        split(jax.grad(layers(dropped_layer), has_aux=True), STACK, WIDE_X, jax.random.key(0), shrinks=False)


def test_64_bits():
    with jax.enable_x64():
        p, x = jax.tree.map(np.float64, (PARAMS, X))
        loss = lambda p, x, key: noisy(p, x, key) + model(p, x)[jnp.arange(B), LABELS].sum()  # noqa: E731
        split(jax.grad(loss), p, x, jax.random.key(0), slices=4)


# Choosing the axis


def adam_step(loss):
    optimizer = optax.adam(1e-2)

    def step(p, state, *batch):
        value, grads = jax.value_and_grad(loss)(p, *batch)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(p, updates), state, value

    return step, optimizer.init


def mlp(ws, x):
    return jnp.square(functools.reduce(lambda h, w: jnp.tanh(h @ w), ws, x)).mean()


def product_shapes(step, *args, slices=2, **plan):
    new = rewrite(graph.trace(step, *args), Plan(microbatches=slices, **plan))
    return [v.shape for node in new.walk() if node.op == "dot_general" for v in node.inputs]


@pytest.mark.parametrize("widths", [(2, 2), (64, 64), (8, 512, 8), (64, 64, 64, 64), (6, 6, 6)])
@pytest.mark.parametrize("adam", [False, True])
def test_the_batch_is_picked_however_narrow_or_wide_the_model(widths, adam):
    ws = [normal(*shape) for shape in itertools.pairwise(widths)]
    step, init = adam_step(mlp)
    args = (step, ws, init(ws)) if adam else (jax.grad(mlp), ws)
    shapes = product_shapes(*args, normal(6, widths[0]))
    assert (3, widths[0]) in shapes
    assert {w.shape for w in ws} <= set(shapes)


def test_frozen_weights_are_not_a_batch():
    def loss(head, frozen, x):
        return mlp([jnp.sin(w) for w in frozen] + [head], x)

    assert (3, 8) in product_shapes(
        jax.grad(loss), normal(8, 2), [normal(8, 512), normal(512, 8)], normal(6, 8)
    )


def test_a_gradient_for_each_row_is_still_a_batch():
    split(jax.grad(lambda x, p: errors(p, x).sum()), X, PARAMS)


def test_a_step_without_products():
    split(jax.grad(lambda w, x: jnp.square(x * w - 1).mean()), normal(D), X)


def test_batch_axes_overrides_the_pick():
    step, x = jax.grad(lambda p, x: errors(p, x).mean()), normal(6, 10, D)
    for axes, shape in [(None, "3x10x32"), ((None, 1), "6x5x32"), ({"x": -2}, "6x5x32")]:
        applied = autofit.apply(lambda p, x: step(p, x), Plan(microbatches=2), batch_axes=axes)
        text = applied.lower(PARAMS, x).as_text()
        assert shape in text
        assert "6x10x32" not in text
    assert_same(jax.jit(step)(PARAMS, x), applied(PARAMS, x))


@pytest.mark.parametrize("axes", [(None, 5), {"batch": 0}, (0, 0), "rows", (None, 0, 0)])
def test_bad_batch_axes(axes):
    with pytest.raises(autofit.InputError, match="batch_axes"):
        autofit.apply(lambda p, x: errors(p, x), Plan(microbatches=2), batch_axes=axes)(PARAMS, X)


# Refusals


def refusal(step, *args, slices=2, **options):
    with pytest.raises(autofit.CannotSplitError) as caught:
        autofit.apply(step, Plan(microbatches=slices), **options).lower(*args)
    return str(caught.value)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"test_split.py:{first + next(i for i, line in enumerate(lines) if text in line)}"


class Normed(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(4):
            x = nn.Dense(H)(x)
            x = nn.BatchNorm(use_running_average=False)(x)
            x = nn.relu(x)
        return x


def test_batch_norm_is_refused_by_operation_and_line():
    def loss(variables, x):
        return jnp.square(Normed().apply(variables, x, mutable="batch_stats")[0]).mean()

    message = refusal(jax.grad(loss), jax.eval_shape(Normed().init, jax.random.key(0), X), X)
    assert "`reduce_sum`" in message
    assert line_of(Normed, "BatchNorm") in message
    assert "remat" in message


def test_a_batch_statistic_in_a_scanned_layer_is_refused():
    def layer(h, w, key):
        mean = h.mean(0)
        return jnp.tanh((h - mean) @ w), None

    message = refusal(jax.grad(layers(layer), has_aux=True), STACK, WIDE_X, jax.random.key(0))
    assert "`reduce_sum`" in message
    assert line_of(layer, "h.mean") in message


def test_a_loop_over_the_batch_is_refused():
    def loss(p, x):
        return lax.map(lambda row: errors(p, row), x).mean()

    message = refusal(jax.grad(loss), PARAMS, X)
    assert "`scan`" in message
    assert line_of(loss, "lax.map") in message


def test_too_few_rows():
    step = jax.grad(lambda p, x: errors(p, x).mean())
    assert "only 14 rows" in refusal(step, PARAMS, X, slices=15)
    assert "no batch axis" in refusal(step, PARAMS, X[:1])


# A language model


class Block(nn.Module):
    @nn.compact
    def __call__(self, h):
        h += nn.MultiHeadDotProductAttention(2, dropout_rate=0.1, deterministic=False, use_bias=False)(
            nn.LayerNorm()(h)
        )
        return h + nn.Dropout(0.1, deterministic=False)(nn.Dense(8)(nn.gelu(nn.Dense(H)(h))))


class LanguageModel(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(11, 8)
        h = embed(tokens) + self.param("positions", nn.initializers.normal(), (tokens.shape[1], 8))
        return embed.attend(nn.remat(Block)()(h))


@pytest.mark.slow
def test_fifty_adam_steps_follow_the_untouched_loss_curve():
    def loss(p, tokens, lengths, seed):
        logits = LanguageModel().apply(p, tokens, rngs={"dropout": jax.random.key(seed)})
        mask = jnp.arange(tokens.shape[1]) < lengths[:, None]
        return (cross_entropy(logits, (tokens + 1) % 11) * mask).sum() / mask.sum()

    rng = np.random.default_rng(0)
    batches = [
        (rng.integers(0, 11, (8, 8), np.int32), rng.integers(0, 9, 8, np.int32), np.int32(i))
        for i in range(50)
    ]
    shapes = jax.eval_shape(LanguageModel().init, jax.random.key(0), batches[0][0])
    params = jax.tree.map(lambda s: rng.normal(0, 0.3, s.shape).astype(np.float32), shapes)
    step, init = adam_step(loss)
    step = jax.jit(step)

    old = graph.trace(step, params, init(params), *batches[0])
    new = rewrite(old, Plan(microbatches=4))
    assert product_flops(new) == product_flops(old)
    assert largest(new) == largest(old) / 4
    assert count(new, graph.BARRIER) >= 4

    def curve(step):
        state, losses = (params, init(params)), []
        for batch in batches:
            *state, value = step(*state, *batch)
            losses.append(value)
        return np.array(losses)

    want = curve(step)
    assert want[-1] < want[0] / 2
    np.testing.assert_allclose(curve(autofit.apply(step, Plan(microbatches=4))), want, rtol=1e-4)
