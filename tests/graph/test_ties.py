"""Decisions that break if their two sides come from two copies of a value.

Whether two copies really differ is up to XLA. So besides whole compiled programs, these tests run each
rewritten graph with noise on every product, which is then certain to differ from its other copies.
"""

import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
import programs
import pytest
from helpers import assert_same, compiled_bytes, count, normal, run
from jax import lax
from jax.flatten_util import ravel_pytree
from programs._build import NUMBERS, arrays, build

import autofit
from autofit import Plan, graph
from autofit.rewrite import rewrite


class Drifting(graph.Evaluator):
    """Each product with a weight is off by its own few roundings."""

    def __init__(self):
        super().__init__()
        self.copies = itertools.count()

    def node(self, node, args):
        results = super().node(node, args)
        if node.op != "dot_general" or node.params["dimension_numbers"][1][0]:
            return results
        return [results[0] * (1 + 2.0**-22 * (next(self.copies) % 7 + 1))]


def error(want, got):
    want, got = (np.float64(ravel_pytree(x)[0]) for x in (want, got))
    return np.linalg.norm(want - got) / np.linalg.norm(want)


@jax.custom_vjp
def custom_max(h):
    return h.max(1, keepdims=True)


custom_max.defvjp(lambda h: (top := custom_max(h), (h, top)), lambda kept, g: (g * (kept[0] == kept[1]),))


def segment_max(h):
    groups = jnp.arange(len(h)) % 4
    return jax.ops.segment_max(h, groups, 4)[groups]


def looped_max(h):
    return lax.scan(lambda top, column: (jnp.maximum(top, column), None), h[:, 0], h.T)[0][:, None]


def above_least(h, axis):
    return h - lax.stop_gradient(h.min(axis, keepdims=True))


def far(x):
    """More operations than the first search for a tie covers."""
    for _ in range(50):
        x = -x
    return x


# Each gives something of its operand's shape, and holds a tie.
TIES = {
    "row maximum": lambda h: h + h.max(1, keepdims=True),
    "batch minimum": lambda h: h + h.min(0),
    "overall maximum": lambda h: h / jnp.abs(h).max(),
    "elementwise maximum": lambda h: jnp.maximum(h, h / 4),
    "softmax by hand": lambda h: (e := jnp.exp(h - h.max(1, keepdims=True))) / e.sum(1, keepdims=True),
    "top-k threshold": lambda h: jnp.where(h >= lax.top_k(h, 3)[0][:, -1:], h, 0),
    "median of the batch": lambda h: h * (h >= jnp.median(h[1:], 0)),
    "picked by index": lambda h: h * (h >= jnp.take_along_axis(h, h.argmax(1)[:, None], 1)),
    "picked by a one-hot sum": lambda h: h * (h >= (h * jnp.eye(1, h.shape[1])).sum(1, keepdims=True)),
    "picked by a one-hot product": lambda h: (
        h * (h >= jnp.einsum("bi,bi->b", h, jax.nn.one_hot(h.argmax(1), 16))[:, None])
    ),
    "ranks": lambda h: h * (h[:, :, None] >= h[:, None]).sum(2) / 8,
    "rounded from its maximum": lambda h: (
        h * jnp.floor(1 + (h - lax.stop_gradient(h.max(1))[:, None])).clip(0)
    ),
    "root of a shift": lambda h: above_least(h, 0) ** 1.5,
    "segment maximum": lambda h: h + segment_max(h),
    "custom rule": lambda h: h + custom_max(h),
    "maximum from a loop": lambda h: h * (h == lax.stop_gradient(looped_max(h))),
    "compared in a branch": lambda h: lax.cond(
        h[0, 0] < 99, lambda h, top: h * (h == top), jnp.add, h, h.max(1, keepdims=True)
    ),
}
if jax.__version_info__ >= (0, 12):  # Before, XLA multiplies by a reciprocal, and `max / max` is often not 1.
    TIES["scaled to its maximum"] = lambda h: h * jnp.floor(h / lax.stop_gradient(h.max(1)[:, None])).clip(0)
ACROSS_ROWS = {
    "batch minimum",
    "root of a shift",
    "overall maximum",
    "median of the batch",
    "segment maximum",
    "compared in a branch",
}
PLANS = [Plan(remat="max"), Plan(remat="dots_saveable"), Plan(remat=0.6), Plan(4), Plan(4, "blocks")]


def model(layer, looped, depth=2):
    def block(h, w):
        return jnp.tanh(layer(jnp.sin(h @ w[0])) @ w[1]) + h, None

    def loss(ws, x):
        if looped:
            return jnp.mean(lax.scan(block, x, ws)[0] ** 2)
        return jnp.mean(functools.reduce(lambda h, *w: block(h, *w)[0], zip(*ws), x) ** 2)

    depth = 9 if looped else depth
    ws = normal(depth, 4, 16, seed=1) / 3, normal(depth, 16, 4, seed=2) / 12
    return jax.grad(loss), (ws if looped else tuple(map(list, ws)), normal(16, 4))


@pytest.mark.parametrize("looped", [False, True])
@pytest.mark.parametrize("name", TIES)
@pytest.mark.slow
def test_both_sides_of_a_tie_come_from_one_copy(name, looped):
    step, args = model(TIES[name], looped)
    traced, graphs = graph.trace(step, *args), []
    for plan in PLANS[:: 1 + looped]:
        try:
            graphs.append(rewrite(traced, plan))
        except autofit.CannotSplitError:
            assert name in ACROSS_ROWS
    assert max(count(g, "dot_general") for g in graphs) > count(traced, "dot_general")
    drifting = jax.jit(lambda *flat: [Drifting().graph(g, flat) for g in (traced, *graphs)])
    want, *results = drifting(*jax.tree.leaves(args))
    assert max(error(want, got) for got in results) < 1e-4


# Each takes what is zero by construction to the edge of a function's domain.
EDGES = {
    "log": lambda u: jnp.log(u + 1e-9),
    "log1p": lambda u: jnp.log1p(-jnp.exp(-u)),
    "rsqrt": lambda u: lax.rsqrt(u + 1e-12),
    "reciprocal": lambda u: 1e-8 / (u + 1e-9),
    "negative power": lambda u: (1e7 * u + 0.25) ** -2,
    "asin": lambda u: jnp.arcsin(1 - u / 2),
    "acos": lambda u: jnp.arccos(jnp.exp(-u)),
    "acosh": lambda u: jnp.arccosh(1 + u),
    "atanh": lambda u: jnp.arctanh(1 - u / 2),
    "erf_inv": lambda u: lax.erf_inv(1 - u / 2),
    "lgamma": lambda u: lax.lgamma(u + 1e-9),
    "far downstream": lambda u: jnp.sqrt(far(u)),
    "past a product": lambda u: jnp.sqrt(u @ jnp.eye(16)),
    "past a loop": lambda u: jnp.sqrt(lax.scan(lambda u, _: (u / 2, None), u, length=2)[0]),
}


AT_THE_MINIMUM = {name: lambda h, f=f: f(above_least(h, 0)) for name, f in EDGES.items()} | {
    "compared far downstream": lambda h: far(above_least(h, 0)) == 0,
    "minimum from far away": lambda h: h == far(h.min(0)),
    "shifted far from its minimum": lambda h: jnp.sqrt(far(h) - far(h.min(0))),
}


@pytest.mark.parametrize("name", AT_THE_MINIMUM)
@pytest.mark.slow
def test_the_least_entry_lands_exactly_on_an_edge(name):
    def loss(w, x):
        h = jnp.sin(x @ w)
        curve = jnp.tanh(AT_THE_MINIMUM[name](lax.stop_gradient(h)) / 16)
        return jnp.mean((h * curve) ** 2)

    args = normal(4, 16), normal(16, 4, seed=1)
    traced = graph.trace(jax.grad(loss), *args)
    split = rewrite(traced, Plan(4))
    assert count(split, "scan") >= 2
    want, got = jax.jit(lambda *flat: [Drifting().graph(g, flat) for g in (traced, split)])(*args)
    assert error(want, got) < 1e-4


def test_a_probability_is_tied_where_it_must_not_pass_one():
    step, args = model(lambda h: (1 - jax.nn.softmax(h)) ** 1.5, looped=False, depth=1)
    assert [node.op for node in graph.ties(graph.trace(step, *args))] == ["sub"]


@pytest.mark.parametrize("optimizer", [optax.adamw, optax.adafactor, optax.adamax])
def test_a_transformer_holds_no_tie(optimizer):
    net, tokens, optimizer = models.Transformer(), np.zeros((2, 8), np.int32), optimizer(1e-3)

    def step(params, state):
        grads = jax.grad(lambda p: jax.nn.log_softmax(net.apply(p, tokens))[..., 0].mean())(params)
        return optimizer.update(grads, state, params)

    params = jax.eval_shape(net.init, jax.random.key(0), tokens)
    traced = graph.trace(step, params, jax.eval_shape(optimizer.init, params))
    assert not graph.ties(graph.Program.of(traced).graph)


def test_the_ties_of_an_iteration_do_not_take_in_those_before():
    def loss(w, h):
        for _ in range(12):
            h = jnp.clip(h * w[0] + jnp.tanh(h @ w), -3, 3)
            h -= h.max(1, keepdims=True) / 8
        return h.sum()

    traced = graph.trace(jax.grad(loss), normal(4, 4), normal(8, 4))
    isolated = graph.Program.of(traced).graph
    assert 0 < max(len(tie.values) for tie in graph.ties(isolated).values()) < 12
    assert len(isolated.nodes) < 2 * len(traced.nodes)


def test_an_expression_that_is_written_twice_is_one_value():
    def loss(w, x):
        return jnp.sum(jnp.where(jnp.sin(x @ w) == jnp.sin(x @ w).max(0), x @ w, 0) ** 2)

    args = normal(4, 16), normal(16, 4, seed=1)
    split = rewrite(graph.trace(jax.grad(loss), *args), Plan(4))
    assert count(split, "scan") > 1
    assert error(jax.grad(loss)(*args), jax.jit(lambda *flat: Drifting().graph(split, flat))(*args)) < 1e-4


@pytest.mark.parametrize(
    ("op", "layer"),
    [
        ("top_k", lambda h: h + jnp.take_along_axis(h, lax.top_k(h, 16)[1], 1)),
        ("sort", lambda h: jnp.sort(h, 1)),
        ("argmax", lambda h: h * jax.nn.one_hot(h.argmax(1), 16)),
        ("floor", lambda h: (4 * h - (cell := jnp.floor(4 * h))) * jnp.arange(9.0)[cell.astype(int) + 4]),
    ],
)
@pytest.mark.parametrize("looped", [False, True])
@pytest.mark.slow
def test_a_choice_is_made_once(op, layer, looped):
    step, args = model(layer, looped, depth=5)
    before = graph.trace(step, *args)
    after = rewrite(before, Plan(remat="blocks"))
    assert count(after, "dot_general") > count(before, "dot_general")
    assert count(after, op) == count(before, op)
    assert_same(jax.tree.leaves(jax.jit(step)(*args)), graph.Evaluator().graph(after, jax.tree.leaves(args)))


def test_a_choice_is_made_in_one_pass_over_the_slices():
    def loss(w, x):
        h = jnp.tanh(x @ w)
        return jnp.sqrt(jnp.mean(jnp.take_along_axis(h, lax.top_k(h, 8)[1], 1) ** 2))

    args = normal(4, 16), normal(16, 4, seed=1)
    split = rewrite(graph.trace(jax.grad(loss), *args), Plan(4))
    assert (count(split, "tanh"), count(split, "top_k")) == (8, 4)
    assert_same([jax.grad(loss)(*args)], graph.Evaluator().graph(split, args))


@pytest.mark.parametrize(
    "layer",
    [jax.nn.relu, TIES["elementwise maximum"], jax.nn.softmax, lambda h: jax.nn.relu(jax.nn.standardize(h))],
)
def test_a_plain_threshold_is_no_tie(layer):
    step, args = model(layer, looped=False)
    traced = graph.trace(step, *args)
    isolated = graph.Program.of(traced).graph
    assert not graph.single_copies(isolated) and not graph.ties(isolated)


@pytest.mark.parametrize(
    "layer",
    [
        lambda h: h + lax.stop_gradient(jnp.round(127 * h / jnp.abs(h).max()).clip(-127, 127) / 127 - h),
        lambda h: h * (h > 0.9 * h.max()),
        lambda h: jnp.sqrt(jnp.exp(h - lax.stop_gradient(h.max()))),
        lambda h: h + jnp.round(127 * h).astype(jnp.int32).astype(h.dtype),
    ],
    ids=["quantized", "share of the maximum", "root of a positive", "integer that indexes nothing"],
)
def test_a_decision_that_is_far_from_its_jump_holds_nothing(layer):
    step, args = model(layer, looped=False)
    isolated = graph.Program.of(graph.trace(step, *args)).graph
    assert not graph.single_copies(isolated) and not graph.ties(isolated)


@pytest.mark.parametrize("setting", ["blocks", "max"])
def test_a_branch_with_a_choice_inside_is_repeated_whole(setting):
    def routed(h):
        return h + jnp.take_along_axis(jnp.tanh(jnp.tile(h, 8)), lax.top_k(h, 1)[1], 1)

    step, args = model(lambda h: lax.cond(h[0, 0] < 9, routed, lambda h: h, h), looped=False, depth=6)
    before = graph.trace(step, *args)
    after = rewrite(before, Plan(remat=setting))
    assert count(after, "cond") > count(before, "cond")
    assert_same(jax.tree.leaves(step(*args)), run(after, *args))


def test_xla_makes_no_second_copy_of_a_ties_source():
    """It would fuse the value into the reduction and into the comparison, and round each in its own way."""
    program = programs.Program((programs.Layer("dense"),), "pooled", "saliency", ties=True)
    step, args = jax.jit(build(program, [])), (*arrays(program, 1), *NUMBERS)

    def rows_with_a_gradient(step):
        ((_, _, slope), _), _ = step(*args)
        return int((slope != 0).any(1).sum())

    assert rows_with_a_gradient(autofit.apply(step, Plan(bf16=True))) >= 0.95 * rows_with_a_gradient(step)


class PointNet(nn.Module):
    dtype: object

    @nn.compact
    def __call__(self, points):
        for width in (32, 256):
            points = nn.relu(nn.LayerNorm(dtype=self.dtype)(nn.Dense(width, dtype=self.dtype)(points)))
        return nn.Dense(8, dtype=self.dtype)(points.max(-2))


@pytest.mark.parametrize("rows", [4096, 4099])
def test_a_maximum_over_the_batch_is_split_without_holding_it(rows):
    net, x = PointNet(jnp.float32), normal(rows, 3)
    x[rows // 2 :] = x[: rows - rows // 2]  # Equal points share the gradient, across slices too.
    step = jax.jit(jax.grad(lambda p, x: jnp.mean(net.apply(p, x) ** 2)))
    args = net.init(jax.random.key(0), x[:1]), x
    split = autofit.apply(step, Plan(16))
    assert error(step(*args), split(*args)) < 1e-4
    assert compiled_bytes(split, *args) < rows * 256 * 4 / 2


def test_equal_rows_in_different_slices_share_a_maximums_gradient():
    x = np.float32(np.arange(32).reshape(8, 4) % 12)
    step = jax.grad(lambda x, w: jnp.sum((x @ w).max(0) ** 2))
    got = autofit.apply(step, Plan(4))(x, np.eye(4, dtype=np.float32))
    assert_same(step(x, np.eye(4, dtype=np.float32)), got)
    assert np.count_nonzero(got) == 8


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("axis_type", [None, jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_maximum_over_the_batch_compiled_whole(dtype, axis_type):

    def loss(p, x):
        return jnp.mean((((x @ p[0]) * p[1] + 0.3 * p[1]).max(0) @ p[2]).astype(jnp.float32) ** 2)

    p = normal(64, 256) / 8, 1 + normal(256, seed=1) / 10, normal(256, 8, seed=2)
    p, x = jax.tree.map(lambda a: jnp.asarray(a, dtype), (p, normal(4096, 64, seed=3)))
    step = jax.jit(jax.grad(loss))
    want = step(p, x)
    if axis_type:
        mesh = jax.make_mesh((4,), ("data",), axis_types=(axis_type,))
        p, x = jax.device_put((p, x), tuple(jax.NamedSharding(mesh, s) for s in (jax.P(), jax.P("data"))))
    split = autofit.apply(step, Plan(4))
    assert "stablehlo.while" in split.lower(p, x).as_text()
    assert error(want[0], split(p, x)[0]) < (1e-5 if dtype == jnp.float32 else 0.1)
