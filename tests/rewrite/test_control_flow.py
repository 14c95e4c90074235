"""Rewrites inside `cond` and `while`, and slices through them, against the untouched step."""

import diffrax
import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, compiled_bytes, normal, run
from jax import lax

import autofit
from autofit import Plan, cost, graph
from autofit.rewrite import rewrite

B, D, H = 14, 4, 32
PARAMS = {"a": normal(D, H) / 2, "b": normal(H, D, seed=1) / 5}
X = normal(B, D, seed=2)
# The slowest rows are all in the last slice, and the first slice makes no trip.
TRIPS = np.int32([0, 0, 0, 0, 0, 1, 2, 0, 1, 2, 5, 3, 1, 4])


def model(p, x):
    return jnp.tanh(x @ p["a"]) @ p["b"]


def error(p, x):
    return jnp.square(model(p, x) - x).mean()


def products(g):
    return [node for node in g.walk() if node.op == "dot_general"]


def split(step, *args, slices=3):
    """Checks the values, and returns the sizes of all dimensions that a product has."""
    new = rewrite(graph.trace(step, *args), Plan(microbatches=slices))
    assert_same(jax.tree.leaves(jax.jit(step)(*args)), run(new, *args))
    return {size for node in products(new) for v in (*node.inputs, *node.outputs) for size in v.shape}


def is_held_whole(step, *args):
    try:
        return B in split(step, *args)
    except autofit.CannotSplitError:
        return True


BRANCHES = [
    error,
    lambda p, x: p["a"].sum(),  # The same in every slice, where the others give a sum.
    lambda p, x: jnp.sqrt(error(p, x)),  # It waits for the finished sum.
]


@pytest.mark.parametrize("index", range(3))
def test_a_switch_is_sliced(index):
    assert B not in split(lambda p, x, i: lax.switch(i, BRANCHES, p, x), PARAMS, X, index)


@pytest.mark.parametrize("taken", [True, False])
def test_a_differentiated_cond_is_sliced(taken):
    step = jax.value_and_grad(lambda p, x, taken: lax.cond(taken, *BRANCHES[:2], p, x))
    assert B not in split(step, PARAMS, X, taken)


def test_a_branch_chosen_by_the_whole_batch_is_the_same_in_every_slice():
    def loss(p, x):
        return jnp.square(lax.cond(x.max() >= X.max(), model, lambda p, x: -2 * model(p, x), p, x)).mean()

    assert B not in split(jax.value_and_grad(loss), PARAMS, X)


def descend(p, x):
    return jax.tree.map(lambda w, g: w - g / 4, p, jax.grad(error)(p, x))


@pytest.mark.parametrize(
    "step",
    [
        lambda p, x, n: lax.cond(n > 1, descend, lambda p, x: p, p, x),
        lambda p, x, n: lax.fori_loop(0, n, lambda _, p: descend(p, x), p),
    ],
    ids=["cond", "while"],
)
def test_a_gradient_taken_inside_is_split(step):
    assert B not in split(step, PARAMS, X, 2)


@pytest.mark.parametrize("trips", [0, 3])
def test_a_sum_builds_up_in_a_loop_with_traced_bounds(trips):
    def step(p, x, n):
        return lax.fori_loop(
            0, n, lambda i, c: (model(p, c[0]), c[1] + c[0].sum() + i, c[2] * 2), (x, 1.0, 1)
        )

    assert B not in split(step, PARAMS, X, trips)


def vmapped(p, x, trips):
    return jax.vmap(lambda x, n: lax.fori_loop(0, n, lambda i, x: model(p, x) + i, x))(x, trips)


def by_hand(p, x, trips, mask=lambda left: left > 0):
    def trip(carry):
        i, left, x = carry
        return i + 1, jnp.where(left > 0, left - 1, left), jnp.where(mask(left)[:, None], model(p, x) + i, x)

    return lax.while_loop(lambda c: (c[1] > 0).any() & (c[0] < 4), trip, (0, trips, x))


def with_flags(p, x, trips):
    def trip(carry):
        i, done, x = carry
        return i + 1, done | (i + 1 >= trips), jnp.where(done[:, None], x, model(p, x))

    return lax.while_loop(lambda c: ~c[1].all(), trip, (0, trips == 0, x))[2]


@pytest.mark.parametrize("step", [vmapped, lambda *args: by_hand(*args)[2], with_flags])
def test_a_loop_with_uneven_trip_counts_is_sliced(step):
    assert B not in split(step, PARAMS, X, TRIPS)


def until_small(norm):
    return lambda p, x, _: lax.while_loop(lambda x: norm(x) > 0.5, lambda x: model(p, x) / 2, x)


def counted_too(p, x, trips):
    count, _, x = by_hand(p, x, trips)
    return x * count


COUPLED = {
    "a global norm": until_small(jnp.linalg.norm),
    "the slowest row": until_small(lambda x: (jnp.abs(x) > 0.3).any()),
    "the user's unvmap": until_small(lambda x: eqxi.unvmap_any(jnp.abs(x) > 0.3)),
    "another mask": lambda *args: by_hand(*args, mask=lambda left: left >= 0)[2],
    "the count is used": counted_too,
}


@pytest.mark.parametrize("name", COUPLED)
def test_a_loop_whose_trip_count_couples_the_rows_is_held_whole(name):
    assert is_held_whole(COUPLED[name], PARAMS, X, TRIPS)


def test_training_runs_are_split_by_seed():
    def train(key):
        start = jax.tree.map(lambda w: w + jax.random.normal(key, w.shape) / 9, PARAMS)
        return lax.scan(lambda p, _: (descend(p, X), None), start, length=2)[0]

    def step(key):
        return jax.vmap(train)(jax.random.split(key, 6))

    sizes = split(step, jax.random.key(0), slices=2)
    assert 6 not in sizes and {3, B} <= sizes
    # With more slices than seeds, each update's batch is split.
    assert B not in split(step, jax.random.key(0), slices=7)


@pytest.mark.parametrize("kind", ["checkpointed", "bounded"])
def test_equinoxs_loops_are_sliced_with_their_gradients(kind):
    def settle(p, x, n):
        def trip(carry):
            return carry[0] + 1, eqx.error_if(model(p, carry[1]), n > 9, "Too many.")

        return eqxi.while_loop(lambda c: c[0] < n, trip, (0, x), max_steps=6, kind=kind)[1]

    step = jax.value_and_grad(lambda p, x, n: jnp.square(jax.vmap(settle, (None, 0, 0))(p, x, n)).mean())
    assert B not in split(step, PARAMS, X, TRIPS, slices=2)


def test_an_adaptive_solve_is_sliced_with_its_adjoint():
    def solve(p, x):
        term, control = diffrax.ODETerm(lambda t, y, p: model(p, y)), diffrax.PIDController(1e-3, 1e-3)
        return diffrax.diffeqsolve(
            term, diffrax.Bosh3(), 0, 3, 0.1, x, p, stepsize_controller=control, max_steps=32
        ).ys

    step = jax.value_and_grad(lambda p, x: jnp.square(jax.vmap(solve, (None, 0))(p, x)).mean())
    assert B not in split(step, PARAMS, X * np.float32(TRIPS[:, None]), slices=2)


def guarded(on_error):
    def step(p, x, trips):
        return model(
            p, jax.vmap(lambda x, n: eqx.error_if(x, n > 4, "Too many.", on_error=on_error))(x, trips)
        )

    return step


def test_an_error_in_one_slice_is_raised():
    step = autofit.apply(jax.jit(guarded("raise")), Plan(microbatches=2))
    assert_same(model(PARAMS, X), step(PARAMS, X, TRIPS // 2))
    with pytest.raises(Exception, match="Too many"):
        jax.block_until_ready(step(PARAMS, X, TRIPS))


def test_an_error_that_gives_nan_spoils_every_slice():
    assert B not in split(guarded("nan"), PARAMS, X, TRIPS)


LAYERS = [normal(16, 128, seed=i) / 8 for i in range(6)]
TALL = normal(512, 16)


def deep(ws, x):
    for w in ws:
        x = x + jnp.tanh(x @ w) @ w.T
    return jnp.square(x).mean()


def scanned(ws, x):
    return jnp.square(lax.scan(lambda x, w: (x + jnp.tanh(x @ w) @ w.T, None), x, jnp.stack(ws))[0]).mean()


def in_branch(loss):
    return jax.grad(lambda ws, x, n: lax.cond(n > 0, loss, lambda ws, x: loss(ws[:2], -x), ws, x))


def deep_update(ws, x):
    return [w - g for w, g in zip(ws, jax.grad(deep)(ws, x))]


DEEP = {
    "a differentiated cond": in_branch(deep),
    "a scan in a differentiated cond": in_branch(scanned),
    "a gradient in a cond": lambda ws, x, n: lax.cond(n > 0, deep_update, lambda ws, x: ws, ws, x),
    "a gradient in a while": lambda ws, x, n: lax.fori_loop(0, n, lambda _, ws: deep_update(ws, x), ws),
}


@pytest.mark.parametrize("setting", ["blocks", 0.5])
@pytest.mark.parametrize("name", DEEP)
def test_remat_reaches_inside(name, setting):
    step = jax.jit(DEEP[name])
    lean = autofit.apply(step, Plan(remat=setting))
    for n in (0, 1):
        assert_same(step(LAYERS, TALL, n), lean(LAYERS, TALL, n))
    assert compiled_bytes(lean, LAYERS, TALL, 1) < 0.6 * compiled_bytes(step, LAYERS, TALL, 1)


@pytest.mark.parametrize("name", DEEP)
def test_the_account_of_memory_reaches_inside(name):
    args = LAYERS, TALL, 1
    compiled = jax.jit(DEEP[name]).lower(*args).compile().memory_analysis().temp_size_in_bytes
    assert 0.6 < cost.REFERENCE.profile(graph.trace(DEEP[name], *args)).peak / compiled < 1.4


@pytest.mark.parametrize("name", DEEP)
def test_bf16_reaches_inside(name):
    args = LAYERS, TALL, 1
    old = graph.trace(DEEP[name], *args)
    new = rewrite(old, Plan(bf16=True))
    assert {v.dtype for node in products(new) for v in node.inputs} == {np.dtype(jnp.bfloat16)}
    assert cost.REFERENCE.profile(new).peak < cost.REFERENCE.profile(old).peak
    for want, got in zip(run(old, *args), run(new, *args)):
        assert np.linalg.norm(got - want) < 0.03 * np.linalg.norm(want)


def test_bf16_leaves_a_loop_that_runs_to_a_tolerance_alone():
    new = rewrite(graph.trace(COUPLED["a global norm"], PARAMS, X, TRIPS), Plan(bf16=True))
    assert {v.dtype for node in products(new) for v in node.inputs} == {np.dtype(np.float32)}


@pytest.mark.parametrize("name", DEEP)
def test_sharded_sizes_reach_inside(name):
    whole = graph.trace(DEEP[name], LAYERS, TALL, 1)
    placed = graph.place(whole, [()] * len(LAYERS) + [(graph.MeshAxis("data", -2, 4),), ()])
    assert {v.shards for node in products(placed) for v in node.inputs if len(TALL) in v.shape} == {4}


@pytest.mark.slow
def test_many_loops_that_run_again_in_turn_do_not_hold_all_their_stacks():
    def loss(weights, x):
        for w in weights:
            x += lax.scan(lambda h, row, w=w: (jnp.tanh(row + h @ w),) * 2, x[0], x)[1]
        return jnp.mean(x**2)

    step, args = jax.jit(jax.grad(loss)), ([normal(8, 8) / 8] * 12, normal(16, 64, 8))
    lean = autofit.apply(step, Plan(remat=0.4, tiles=()))
    assert compiled_bytes(lean, *args) < 0.5 * compiled_bytes(step, *args)
    assert_same(step(*args), lean(*args))
