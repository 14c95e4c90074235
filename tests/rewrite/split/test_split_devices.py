"""Splitting a batch that is spread over four devices."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, normal
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import autofit
from autofit import Plan

B, D, H = 40, 12, 56
PARAMS = {"a": normal(D, H) / 3, "b": normal(H, D, seed=1) / 7}
X, LABELS = normal(B, D, seed=2), np.arange(B, dtype=np.int32) * 5 % D
REPLICATED = {"a": P(), "b": P()}
LAYOUTS = {
    "data parallel": ((4, 1), "data", REPLICATED),
    "batch over two axes": ((2, 2), ("data", "model"), REPLICATED),
    "tensor parallel": ((2, 2), "data", {"a": P(None, "model"), "b": P("model")}),
    "fully sharded": ((4, 1), "data", {"a": P("data"), "b": P("data")}),
}


def make_mesh(shape, kind=AxisType.Auto):
    return jax.make_mesh(shape, ("data", "model"), (kind, kind))


def place(mesh, values, specs):
    return jax.device_put(values, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def in_loops(text):
    """The compiled code that `while` loops run."""
    blocks = {block.split()[0]: block for block in re.findall(r"^%\S+ .*?^}", text, re.M | re.S)}
    names = re.findall(r"body=(%[\w.-]+)", text)
    for name in names:
        names += {found for found in re.findall(r"%[\w.-]+", blocks[name]) if found in blocks} - set(names)
    assert names
    return "\n".join(blocks[name] for name in names)


def split(step, *args, slices=5):
    """Checks the values and their shardings, and returns the compiled code."""
    compiled = autofit.apply(step, Plan(microbatches=slices)).lower(*args).compile()
    want, got = step.lower(*args).compile()(*args), compiled(*args)
    assert_same(want, got)
    for a, b in zip(jax.tree.leaves(want), jax.tree.leaves(got)):
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim), (a.shape, a.sharding, b.sharding)
    return compiled.as_text()


def hidden_rows(text, width=H):
    """The numbers of rows in which one device holds the hidden layer."""
    return {int(rows) for rows in re.findall(rf"f32\[(\d+),{width}\]", text)} - {D, D // 2, D // 4, 1}


def make_step(rows=None):
    """A step with dropout, row numbers, a masked mean and a per-row output. `rows` is for explicit axes."""

    def loss(p, x, y, key):
        h = jnp.tanh(jnp.dot(x, p["a"], out_sharding=rows and P(rows, jax.typeof(p["a"]).sharding.spec[1])))
        keep = jax.random.bernoulli(key, 0.8, h.shape, out_sharding=rows and jax.typeof(h).sharding.spec)
        logits = jnp.dot(h * keep, p["b"], out_sharding=rows and P(rows))
        losses = -(jax.nn.log_softmax(logits) * jax.nn.one_hot(y, D)).sum(-1) * (1 + jnp.arange(B) / B)
        return (losses * (y > 2)).sum() / (y > 2).sum(), (losses, logits.max())

    @jax.jit
    def step(p, x, y, key):
        value, grads = jax.value_and_grad(loss, has_aux=True)(p, x, y, key)
        return jax.tree.map(lambda w, g: w - g, p, grads), value

    return step


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.slow
def test_slices_stay_spread(layout, kind):
    shape, rows, weights = LAYOUTS[layout]
    mesh, explicit = make_mesh(shape, kind), kind == AxisType.Explicit
    args = place(mesh, (PARAMS, X, LABELS, jax.random.key(0)), (weights, P(rows), P(rows), P()))
    with jax.set_mesh(mesh) if explicit or shape == (2, 2) else contextlib.nullcontext():
        text = split(make_step(rows if explicit else None), *args)
    loops = in_loops(text)
    if layout == "tensor parallel":
        assert hidden_rows(text, H // 2) == {4}
        assert not re.search(rf"f32\[({D},{H // 2}|{H // 2},{D})\][^=\n]* all-reduce", loops)
    elif weights is REPLICATED:
        assert hidden_rows(text) == {2}
        assert not re.search("all-reduce|all-gather|all-to-all|collective-permute", loops)
    else:
        assert max(hidden_rows(text)) <= B // 5
        assert f"f32[{B},{D}]" not in text


@pytest.mark.parametrize(
    ("layout", "kind"), [("data parallel", AxisType.Auto), ("fully sharded", AxisType.Explicit)]
)
def test_a_remainder_on_each_device(layout, kind):
    shape, rows, weights = LAYOUTS[layout]
    mesh = make_mesh(shape, kind)
    args = place(mesh, (PARAMS, X, LABELS, jax.random.key(0)), (weights, P(rows), P(rows), P()))
    with jax.set_mesh(mesh):
        in_loops(split(make_step(rows if kind == AxisType.Explicit else None), *args, slices=4))


def errors(p, x):
    return jnp.square(jnp.tanh(x @ p["a"]) @ p["b"] - x).sum(-1)


def test_constraints_and_a_sharded_optimizer_state():
    mesh = make_mesh((4, 1))
    rows, whole = NamedSharding(mesh, P("data")), NamedSharding(mesh, P())

    def loss(p, x):
        h = lax.with_sharding_constraint(jnp.tanh(x @ p["a"]), rows)
        return jnp.square(h @ p["b"])[jnp.arange(B), LABELS].mean()

    def step(p, momentum, x):
        momentum = jax.tree.map(jnp.add, momentum, jax.grad(loss)(p, x))
        return jax.tree.map(jnp.subtract, p, momentum), momentum

    text = split(
        jax.jit(step, in_shardings=(whole, rows, rows), out_shardings=(whole, rows)), PARAMS, PARAMS, X
    )
    assert hidden_rows(text) == {2}
    assert "all-reduce" not in in_loops(text)


def gathered(x):
    return jax.sharding.reshard(x, NamedSharding(jax.typeof(x).sharding.mesh, P()))


def all_pairs(p, x):
    z = jnp.tanh(x @ p["a"]) @ p["b"]
    return jax.nn.logsumexp(z @ gathered(z).T, -1)


def finer(p, x):
    return jax.sharding.reshard(
        errors(p, x), NamedSharding(jax.typeof(x).sharding.mesh, P(("data", "model")))
    )


EXPLICIT = {
    "replicated batch": (errors, REPLICATED, P()),
    "gathered weights": (
        lambda p, x: errors(jax.tree.map(gathered, p), x),
        LAYOUTS["fully sharded"][2],
        P("data"),
    ),
    "two views": (lambda p, x: errors(p, jnp.concatenate([x, -x])), REPLICATED, P("data")),
    "all pairs": (all_pairs, REPLICATED, P("data")),
    "rows resharded more finely": (finer, REPLICATED, P("data")),
}


def with_rows(per_row):
    return jax.jit(jax.grad(lambda p, x: ((rows := per_row(p, x)).mean(), rows), has_aux=True))


@pytest.mark.parametrize("name", EXPLICIT)
def test_explicit_axes_without_a_mesh_in_context(name):
    per_row, *specs = EXPLICIT[name]
    args = place(make_mesh((2, 2), AxisType.Explicit), (PARAMS, X), tuple(specs))
    assert max(hidden_rows(split(with_rows(per_row), *args, slices=10))) <= 4


@pytest.mark.parametrize("layout", ["tensor parallel", "fully sharded"])
def test_an_automatic_region_under_explicit_axes(layout):
    shape, rows, weights = LAYOUTS[layout]

    @jax.sharding.auto_axes(out_sharding=P(rows))
    def per_row(p, x):
        return errors(jax.tree.map(jnp.sin, p), x) * jnp.arange(B)

    with jax.set_mesh(mesh := make_mesh(shape, AxisType.Explicit)):
        in_loops(split(with_rows(per_row), *place(mesh, (PARAMS, X), (weights, P(rows)))))


def local_step(p, x, key):
    def loss(p):
        noise = jax.random.normal(jax.random.fold_in(key, lax.axis_index("data")), x.shape)
        return errors(p, x + noise).sum() / lax.psum((x[:, 0] > 0).sum(), "data")

    return lax.psum(jax.grad(loss)(p), "data")


def test_pmap():
    step = jax.pmap(local_step, "data", in_axes=(None, 0, None))
    text = split(step, PARAMS, X.reshape(4, -1, D), jax.random.key(0))
    assert hidden_rows(text) == {2}
    assert "all-reduce" not in in_loops(text)


@pytest.mark.parametrize("check_vma", [False, True])
def test_a_shard_map_around_the_step(check_vma):
    specs = {"in_specs": (P(), P("data"), P()), "out_specs": P()}
    step = jax.jit(jax.shard_map(local_step, mesh=make_mesh((4, 1)), check_vma=check_vma, **specs))
    text = split(step, PARAMS, X, jax.random.key(0))
    assert hidden_rows(text) == {2}
    assert "all-reduce" not in in_loops(text)


@pytest.mark.parametrize(("slices", "rows"), [(3, {4, 2}), (5, {2})])
def test_a_shard_map_inside_the_gradient(slices, rows):
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("data"), P()), out_specs=P())
    def loss(p, x, key):
        noise = jax.random.normal(jax.random.fold_in(key, lax.axis_index("data")), x.shape)
        return lax.pmean((errors(p, x + noise) * jnp.arange(len(x))).mean() + 1, "data")

    args = place(mesh, (PARAMS, X, jax.random.key(0)), (REPLICATED, P("data"), P()))
    text = split(jax.jit(jax.value_and_grad(loss)), *args, slices=slices)
    assert hidden_rows(text) == rows


def test_a_tensor_parallel_shard_map_inside_the_gradient():
    mesh, weights = jax.make_mesh((4,), ("model",), (AxisType.Auto,)), LAYOUTS["tensor parallel"][2]

    @jax.shard_map(mesh=mesh, in_specs=(weights, P()), out_specs=P())
    def layer(p, x):
        return lax.psum(jnp.tanh(x @ p["a"]) @ p["b"], "model")

    step = jax.jit(jax.grad(lambda p, x: jnp.square(layer(p, x)).mean()))
    assert hidden_rows(split(step, *place(mesh, (PARAMS, X), (weights, P()))), H // 4) == {B // 5}


def test_more_slices_than_rows_on_a_device():
    args = place(make_mesh((4, 1)), (PARAMS, X), (REPLICATED, P("data")))
    with pytest.raises(autofit.CannotSplitError, match="each device holds only 10"):
        autofit.apply(jax.grad(lambda p, x: errors(p, x).mean()), Plan(microbatches=20)).lower(*args)


@pytest.mark.parametrize(
    "kind, check_vma, looped",
    [(AxisType.Auto, True, False), (AxisType.Auto, False, True), (AxisType.Explicit, True, True)],
)
def test_a_tensor_parallel_shard_map_is_split(kind, check_vma, looped):
    mesh, (_, rows, specs) = make_mesh((2, 2), kind), LAYOUTS["tensor parallel"]

    @jax.shard_map(mesh=mesh, in_specs=(specs, P(rows)), out_specs=P(rows), check_vma=check_vma)
    def layer(p, x):
        return lax.psum(jnp.tanh(x @ p["a"]) @ p["b"], "model")

    def loss(p, x):
        y = lax.fori_loop(0, 2, lambda _, x: layer(p, x), x) if looped else layer(p, layer(p, x))
        return jnp.sqrt(jnp.square(y - x).mean())

    with jax.set_mesh(mesh):
        text = split(jax.jit(jax.value_and_grad(loss)), *place(mesh, (PARAMS, X), (specs, P(rows))), slices=3)
    assert hidden_rows(text, H // 2) <= {7, 6}


@pytest.mark.parametrize("looped", [False, True])
def test_unreduced_gradients_cross_devices_once(looped):
    def loss(p, x):
        p = jax.sharding.reshard(p, P(reduced={"data"}))

        def layer(_, x):
            return jnp.tanh(x @ p["a"]) @ p["b"]

        return jnp.square(lax.fori_loop(0, 2, layer, x, unroll=not looped)).mean()

    with jax.set_mesh(mesh := make_mesh((4, 1), AxisType.Explicit)):
        text = split(jax.jit(jax.grad(loss)), *place(mesh, (PARAMS, X), (REPLICATED, P("data"))))
    assert hidden_rows(text) == {2}
    assert "all-reduce" not in in_loops(text)


def test_each_device_stops_its_own_loop():
    def step(p, x, trips):
        def settle(x, n):
            return lax.fori_loop(0, n, lambda _, x: jnp.tanh(x @ p["a"]) @ p["b"], x)

        return jax.vmap(settle)(x, trips).mean(0)

    with jax.set_mesh(mesh := make_mesh((4, 1))):
        args = place(mesh, (PARAMS, X, np.arange(B, dtype=np.int32) // 9), (REPLICATED, P("data"), P("data")))
        assert hidden_rows(split(jax.jit(step), *args)) == {2}
