"""Routed experts: a sort, `ragged_dot` and an unsort are split by token, or else left as they were."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, count, evaluate, normal
from jax import lax
from test_split_rules import X, Y, check, only, tilings

from autofit import graph
from autofit._base.errors import CannotSplitError
from autofit.cost import flops
from autofit.graph.ragged import RAGGED_DOT, ROUTED_DOT
from autofit.rewrite._broadcasts import sink_broadcasts
from autofit.rewrite.split import Splitter
from autofit.rewrite.split.experts._routing import unsorted

TOKENS, WIDTH, HIDDEN, EXPERTS, K = 40, 5, 6, 4, 2


def arguments(*layers):
    shapes = {
        "scale": (WIDTH,),
        "router": (WIDTH, EXPERTS),
        "up": (EXPERTS, WIDTH, HIDDEN),
        "gate": (EXPERTS, WIDTH, HIDDEN),
        "bias": (EXPERTS, HIDDEN),
        "down": (EXPERTS, HIDDEN, WIDTH),
    }
    params = {name: normal(*layers, *shape, seed=i) / 2 for i, (name, shape) in enumerate(shapes.items())}
    return params, normal(TOKENS, WIDTH, seed=9)


@jax.custom_vjp
def permute(x, order):
    return x[order]


permute.defvjp(lambda x, order: (x[order], order), lambda order, g: (g[jnp.argsort(order)], None))


def inverse_by_scatter(order):
    return jnp.zeros_like(order).at[order].set(jnp.arange(len(order)))


def mix(rows, gates):
    return jnp.einsum("tkd,tk->td", rows.reshape(-1, K, WIDTH), gates)


DISPATCH = {
    "divide": lambda x, order: x[order // K],
    "repeat": lambda x, order: jnp.take(jnp.repeat(x, K, axis=0), order, axis=0),
    "tokens": lambda x, order: x[jnp.repeat(jnp.arange(len(x)), K)[order]],
    "custom": lambda x, order: permute(jnp.repeat(x, K, axis=0), order),
}
SIZES = {
    "bincount": lambda ids, order: jnp.bincount(ids.ravel(), length=EXPERTS),
    "one_hot": lambda ids, order: jax.nn.one_hot(ids, EXPERTS).sum((0, 1)).astype(np.int32),
    "compare": lambda ids, order: (ids.ravel()[order][:, None] == jnp.arange(EXPERTS)).sum(0),
    "at": lambda ids, order: jnp.zeros(EXPERTS, np.int32).at[ids].add(1),
    "capped": lambda ids, order: jnp.minimum(jnp.bincount(ids.ravel(), length=EXPERTS), 15),
    "of_others": lambda ids, order: jnp.bincount(ids.ravel() // 2, length=EXPERTS),
}
BIAS = {
    "ids": lambda bias, ids, sizes: bias[ids],
    "repeat": lambda bias, ids, sizes: jnp.repeat(bias, sizes, axis=0, total_repeat_length=len(ids)),
    "position": lambda bias, ids, sizes: jnp.arange(len(ids))[:, None] / len(ids),
}
COMBINE = {
    "argsort": lambda y, order, gates: mix(y[jnp.argsort(order)], gates),
    "custom": lambda y, order, gates: mix(permute(y, jnp.argsort(order)), gates),
    "inverse": lambda y, order, gates: mix(y[inverse_by_scatter(order).reshape(-1, K)], gates),
    "set": lambda y, order, gates: mix(jnp.zeros_like(y).at[order].set(y), gates),
    "add": lambda y, order, gates: jax.ops.segment_sum(
        y * gates[order // K, order % K][:, None], order // K, len(gates)
    ),
    "sorted_again": lambda y, order, gates: mix(y[order], gates),
}


def layer(
    x, p, dispatch="divide", sizes="bincount", bias="ids", combine="argsort", gated=False, capacity=None
):
    """Experts with biases and top-k routing. Gives the new tokens and a balancing loss."""
    x *= p["scale"]
    probs = jax.nn.softmax(x @ p["router"])
    gates, ids = lax.top_k(probs, K)
    order = jnp.argsort(ids.ravel())
    counts, experts = SIZES[sizes](ids, order), ids.ravel()[order]
    rows = DISPATCH[dispatch](x, order)
    h = lax.ragged_dot(rows, p["up"], counts) + BIAS[bias](p["bias"], experts, counts)
    y = (
        lax.ragged_dot(h * jax.nn.silu(lax.ragged_dot(rows, p["gate"], counts)), p["down"], counts)
        if gated
        else h[:, :WIDTH]
    )
    if capacity:
        rank = jnp.arange(len(order)) - (jnp.cumsum(counts) - counts)[experts]
        y = jnp.where((rank < capacity)[:, None], y, 0)
    return x + jnp.tanh(COMBINE[combine](y, order, gates)), (counts / ids.size) @ probs.mean(0)


def step_of(model):
    def loss(params, x):
        y, balance = model(x, params)
        return jnp.mean(y**2) + balance.sum()

    return jax.value_and_grad(loss)


def assert_equals_step(rewritten, step, args):
    flat = jax.tree.leaves(args)
    assert_same(jax.tree.leaves(jax.jit(step)(*args)), jax.jit(lambda *xs: evaluate(rewritten, xs))(*flat))


def assert_split_by_token(step, args, slices=4):
    whole = graph.trace(step, *args)
    split = Splitter(sink_broadcasts(whole)).split(slices)
    assert_equals_step(split, step, args)
    rows = [max(node.inputs[0].shape) for node in split.walk() if node.op == RAGGED_DOT]
    assert rows and max(rows) <= K * -(-TOKENS // slices)
    assert not count(split, ROUTED_DOT)
    return whole, split


@pytest.mark.parametrize(
    "style",
    [
        ("custom", "one_hot", "repeat", "custom", "gated"),
        ("tokens", "compare", "ids", "add"),
        ("repeat", "at", "ids", "inverse"),
    ],
    ids="-".join,
)
@pytest.mark.slow
def test_ways_to_route(style):
    whole, split = assert_split_by_token(step_of(lambda x, p: layer(x, p, *style)), arguments())
    assert count(split, RAGGED_DOT) == 4 * count(whole, RAGGED_DOT)


@pytest.mark.parametrize(
    ("wrap", "style"),
    [(lambda f: f, {"combine": "set"}), (jax.checkpoint, {"sizes": "one_hot"})],
    ids=["plain", "checkpoint"],
)
def test_scanned_layers(wrap, style):
    body = wrap(functools.partial(layer, **style))
    assert_split_by_token(step_of(lambda x, p: lax.scan(body, x, p)), arguments(2))


def test_checkpoint_that_saves_sorted_rows():
    saved = jax.checkpoint(layer, policy=lambda primitive, *_, **__: primitive.name == RAGGED_DOT)
    assert_split_by_token(step_of(saved), arguments())


def test_each_device_routes_its_own_tokens():
    mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))

    @functools.partial(
        jax.shard_map, mesh=mesh, in_specs=(jax.P("data"), jax.P()), out_specs=jax.P("data"), check_vma=False
    )
    def model(x, p):
        return layer(x, p)[0]

    assert_split_by_token(step_of(lambda x, p: (model(x, p), jnp.zeros(()))), arguments())


def given_ids(sizes):
    def loss(w, x, ids):
        order = jnp.argsort(ids)
        return jnp.sum(jnp.tanh(lax.ragged_dot(x[order], w, sizes(ids)))[jnp.argsort(order)] * x[:, :1])

    params, x = arguments()
    return jax.value_and_grad(loss), (params["up"], x, np.arange(TOKENS, dtype=np.int32) * 5 % 7 - 1)


def test_ids_out_of_range_and_a_remainder():
    assert_split_by_token(*given_ids(lambda ids: jnp.bincount(ids, length=EXPERTS)), slices=3)


def test_uncounted_negative_ids_are_left_sorted():
    step, args = given_ids(lambda ids: jax.nn.one_hot(ids, EXPERTS, dtype=np.int32).sum(0))
    whole = graph.trace(step, *args)
    assert unsorted(whole) is whole


@pytest.mark.parametrize(
    "change",
    [{"sizes": "capped"}, {"sizes": "of_others"}, {"bias": "position"}, {"combine": "sorted_again"}],
    ids=str,
)
def test_what_depends_on_position_is_left_sorted(change):
    whole = graph.trace(step_of(functools.partial(layer, **change)), *arguments())
    assert count(unsorted(whole), RAGGED_DOT)


@pytest.mark.parametrize("change", [{"capacity": 15}, {"bias": "position"}], ids=str)
def test_a_rank_in_the_batch_is_exact_or_refused(change):
    step, args = step_of(functools.partial(layer, **change)), arguments()
    with contextlib.suppress(CannotSplitError):
        assert_equals_step(Splitter(graph.trace(step, *args)).split(4), step, args)


def test_each_row_costs_one_matrix():
    params, x = arguments()
    product = functools.partial(lax.ragged_dot, group_sizes=np.full(EXPERTS, TOKENS // EXPERTS, np.int32))
    both = graph.trace(lambda x, w, g: jax.vjp(product, x, w)[1](g), x, params["up"], normal(TOKENS, HIDDEN))
    assert flops(both) == 2 * (2 * TOKENS * WIDTH * HIDDEN)


@pytest.mark.parametrize(("summed", "group_dims"), [(([2], [1]), [0]), (([0], [1]), [])], ids=["rows", "sum"])
def test_rules(summed, group_dims):
    numbers = lax.RaggedDotDimensionNumbers((summed, ([], [])), [0], group_dims)
    product = functools.partial(lax.ragged_dot_general, ragged_dot_dimension_numbers=numbers)
    ragged, operands = only(RAGGED_DOT, product, X, Y, np.array([1, 0, 2], np.int32))
    (node,) = ragged.nodes
    params = {**node.params, "primitive": node.primitive, "groups": 3}
    routed = ragged.with_nodes([node.replace(op=ROUTED_DOT, primitive=None, params=params)])
    check([(ragged, operands), (routed, operands)])
    assert len(list(tilings(routed))) == len(list(tilings(ragged))) + 1 == 5 - len(group_dims)
