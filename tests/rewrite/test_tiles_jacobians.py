"""Per-example gradients that are read only by products: natural gradients and tangent kernels."""

import functools

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_same, compiled_bytes, normal
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.sharding import AxisType
from test_tiles import checked, widest

import autofit
from autofit import Plan, graph
from autofit.rewrite.tiles import Sizes, tiled, wide_values

EXAMPLES, WIDTH = 64, 64
PLAN = Plan(tiles={"per-example gradients": 8})


def dense(params, x):
    for w in params["layers"]:
        x = jnp.tanh(x @ w / 8 + params["bias"])
    return x.mean()


def scanned(params, x):
    layers = jnp.stack(params["layers"])
    return lax.scan(lambda h, w: (jnp.tanh(h @ w / 8), None), x + params["bias"], layers)[0].mean()


def convolved(params, x):
    kernel = params["layers"][0].reshape(4, 16, WIDTH)
    h = lax.conv_general_dilated(x.reshape(1, 4, 16), kernel, [1], "SAME", None, None, ("NWC", "WIO", "NWC"))
    return jax.checkpoint(dense)(params, jax.nn.relu(h[0] / 8).max(0))


def by_vmap(model, params, x):
    return jax.vmap(jax.grad(model), (None, 0))(params, x)


def by_jacrev(model, params, x):
    return jax.jacrev(lambda params: jax.vmap(model, (None, 0))(params, x))(params)


def flat(tree):
    return jax.vmap(lambda row: ravel_pytree(row)[0])(tree)


def solved(gram, x):
    return jnp.linalg.solve(gram + jnp.eye(len(gram)), jnp.resize(x[:, 0], len(gram)))


def natural(params, x, model=dense, jacobian=by_vmap):
    rows = flat(jacobian(model, params, x))
    rows = (rows - rows.mean(0)) / 8
    return ravel_pytree(params)[1](rows.T @ solved(rows @ rows.T, x))


def as_a_tree(params, x, jacobian=by_vmap):
    gram, leaves = 0, []
    for leaf in jax.tree.leaves(jacobian(dense, params, x)):
        leaves.append(leaf := (leaf - leaf.mean(0)).reshape(len(x), -1))
        gram += leaf @ leaf.T
    weights = solved(gram, x)
    return [weights @ leaf for leaf in leaves]


def in_two_parts(params, x):
    """As the real and imaginary parts of a wave function are, with a weight for each example."""
    parts = [flat(by_vmap(model, params, x)) for model in (dense, lambda p, x: dense(p, -x))]
    rows = jnp.concatenate([jax.nn.softmax(x[:, 1])[:, None] * part for part in parts])
    return rows.T @ solved(rows @ rows.T, x), (rows**2).sum(0)


def two_outputs(params, x):
    rows = flat(by_jacrev(lambda p, x: jnp.stack([dense(p, x), dense(p, -x)]), params, x)).reshape(
        len(x), 2, -1
    )
    return jnp.einsum("iap,jbp->ijab", rows, rows)


def two_batches(params, x):
    left, right = (flat(by_vmap(dense, params, batch)) for batch in (x, jnp.cos(x[1:])))
    return (left - left.mean(0)) @ (right - right.mean(0)).T


def masked(params, x, jacobian=by_vmap):
    """Examples that are padding, whose gradients are NaN."""
    is_real = x[:, :1] > -1
    rows = jnp.where(is_real, flat(jacobian(dense, params, jnp.where(is_real, x, jnp.nan))), 0)
    return rows @ rows.T


def arguments():
    params = {"layers": [normal(WIDTH, WIDTH, seed=i) for i in (1, 2)], "bias": normal(WIDTH)}
    return params, normal(EXAMPLES, WIDTH)


STEPS = {
    "flat": natural,
    "jacrev": functools.partial(natural, jacobian=by_jacrev),
    "scanned": functools.partial(natural, model=scanned),
    "convolved": functools.partial(natural, model=convolved),
    "tree": as_a_tree,
    "two parts": in_two_parts,
    "two outputs": two_outputs,
    "two batches": two_batches,
    "masked": masked,
}


def depth(g):
    """How deeply loops of eight trips are nested."""
    return max(
        [0, *((node.params.get("length") == 8) + depth(body) for node in g.nodes for body in node.bodies)]
    )


@pytest.mark.parametrize("name", STEPS)
def test_they_are_never_stored(name):
    before, after = checked(STEPS[name], arguments(), PLAN)
    assert widest(after) <= widest(before) / 4
    # Where the network's own values are narrow, each tile is made once for both sides.
    assert (depth(after) == 2) == (name in ("jacrev", "two parts", "two outputs"))


def test_a_callback_between_the_products_keeps_its_turn():
    seen = []

    def step(params, x):
        rows = flat(by_jacrev(dense, params, x))
        jax.debug.callback(lambda mean: seen.append("mean"), rows.mean(0), ordered=True)
        gram = rows @ rows.T
        jax.debug.callback(lambda: seen.append("then"), ordered=True)
        return gram, (rows**2).sum(0)

    _, after = checked(step, arguments(), PLAN)
    jax.effects_barrier()
    assert depth(after) == 2 and seen == ["mean", "then"] * 2


def test_work_after_a_callback_does_not_hold_back_the_products_before_it():
    def step(params, x):
        rows = by_jacrev(dense, params, x)["layers"][0].reshape(len(x), -1)
        gram, other = rows @ rows.T, rows @ jnp.sin(rows).T
        jax.debug.callback(lambda gram: None, gram, ordered=True)
        jax.debug.callback(lambda: None, ordered=True)
        return 2 * other

    before = graph.trace(step, *arguments())
    after = tiled(before, Sizes.of_counts(wide_values(before), PLAN.tiles, skip_masked=False))
    assert depth(after) == 2 and [len(node.inputs) for node in after.nodes if node.effectful] == [1, 0]


def test_the_factors_of_an_optimizer_are_not_taken_for_them():
    def step(up, down, x):
        def loss_fn(up, down):
            hidden = jnp.tanh(jnp.tanh(x @ up) @ down)
            return (hidden @ down).sum(), hidden

        grads, hidden = jax.grad(loss_fn, (0, 1), has_aux=True)(up, down)
        return hidden.T @ hidden, [g @ g.T for g in grads]

    traced = graph.trace(step, normal(4, 64), normal(64, 64), normal(8192, 4))
    assert PLAN.tiles[0][0] not in {wide.kind for wide in wide_values(traced)}


@pytest.mark.slow
def test_with_the_examples_on_a_mesh():
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,), devices=jax.devices()[:2])
    (params, x), step = arguments(), jax.jit(in_two_parts)
    with jax.set_mesh(mesh):
        args = jax.device_put(params, jax.P()), jax.device_put(x, jax.P("data"))
        cut = autofit.apply(step, Plan(tiles={"per-example gradients": 16}))
        assert_same(step(*args), cut(*args))
        assert compiled_bytes(cut, *args) < compiled_bytes(step, *args) / 2


@pytest.mark.slow
def test_the_planner_finds_them_and_calls_them_so():
    args, step = arguments(), jax.jit(as_a_tree)
    fitted = autofit.fit_memory(step, budget=compiled_bytes(step, *args) // 3)
    assert_same(step(*args), fitted(*args))
    report = fitted.tune(*args)
    assert report.plan.describe().startswith("per-example gradients in")
    assert "attention" not in report.explain()
    assert (
        "per-example gradients"
        in report.explain().split("untouched (estimated)")[-1].split("with the plan")[0]
    )
