"""Regions, roles and placement: what every technique builds on."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_same, count, normal, run
from jax import lax

from autofit import Plan, cost, graph
from autofit.graph import Argument, Program, Role
from autofit.rewrite import Rewriter, rewrite


def halve(x, limit):
    def trip(carry):
        return carry[0] / 2, carry[1] + 1, jnp.sin(carry[2]), jax.random.split(carry[3])[0]

    x, trips, _, key = lax.while_loop(
        lambda c: jnp.abs(c[0]).max() > limit, trip, (x, 0, x, jax.random.key(0))
    )
    return x, trips, key


def pick(x, limit):
    branches = [lambda a, b: (a, jnp.sin(b)), lambda a, b: (-a, jnp.sin(a)), lambda a, b: (a * limit, b)]
    return lax.switch(jnp.int32(x.sum()), branches, x, jnp.sin(x))[0]


CONTROL_FLOW = {
    "while": halve,
    "while under vmap": lambda x, limit: jax.vmap(halve, (0, None))(x, limit),
    "fori with a traced bound": lambda x, limit: lax.fori_loop(
        0, jnp.int32(1 / limit), lambda i, x: x * i + 1, x
    ),
    "switch": pick,
}


@pytest.mark.parametrize("name", CONTROL_FLOW)
def test_control_flow_is_imported_pruned_and_run(name):
    args = normal(5, 3) * np.float32(4) ** np.arange(5, dtype=np.float32)[:, None], np.float32(0.3)
    traced = graph.trace(CONTROL_FLOW[name], *args)
    assert any(len(node.bodies) > 1 for node in traced.nodes)
    assert count(traced, "sin") == 0  # Only a dead carry or result needs it.
    assert_same(jax.tree.leaves(jax.jit(CONTROL_FLOW[name])(*args)), run(traced, *args))


def test_a_branch_for_another_platform_is_never_lowered():
    def step(x):
        return lax.platform_dependent(x, cpu=jnp.cos, default=jax.ffi.ffi_call("missing", jax.typeof(x)))

    assert_same([jnp.cos(jnp.ones(3))], run(graph.trace(step, jnp.ones(3)), jnp.ones(3)))


def test_data_is_followed_around_a_carry():
    def swapped(a, b, c):
        return lax.while_loop(lambda s: s[2] > 0, lambda s: (s[1], jnp.sin(s[0]), s[2] - 1), (a, b, c))

    traced = graph.trace(swapped, 1.0, 2.0, 3)
    reached = graph.flow(traced).downstream(traced.inputs[:1])
    assert [v in reached for v in traced.outputs] == [True, True, False]


def test_remat_reaches_a_gradient_inside_a_branch():
    def update(ws, x):
        def loss(ws, h):
            for w in ws:
                h = jnp.tanh(h @ w)
            return h.sum()

        return lax.cond(x[0, 0] < 9, lambda: jax.grad(loss)(ws, x), lambda: ws)

    args = [normal(16, 16, seed=i) / 4 for i in range(12)], normal(512, 16)
    before = graph.trace(update, *args)
    after = rewrite(before, Plan(remat=0.6))
    assert cost.REFERENCE.profile(after).peak <= 0.6 * cost.REFERENCE.profile(before).peak
    assert_same(update(*args), run(after, *args))


@pytest.mark.parametrize("optimizer", [optax.adam(0.1), optax.adafactor(0.1, min_dim_size_to_factor=2)])
@pytest.mark.parametrize("inside", ["plain", "scan", "cond"])
def test_roles_come_from_data_flow_and_not_from_names(optimizer, inside):
    def update(model, opt_state, frozen, batch):
        def loss(model):
            return jnp.sum(jnp.tanh(batch["x"] @ frozen @ model["multihead"]) ** 2) / batch["num_tokens"]

        value, grads = jax.value_and_grad(loss)(model)
        updates, opt_state = optimizer.update(grads, opt_state, model)
        return (optax.apply_updates(model, updates), opt_state), value

    def step(model, opt_state, *rest):
        if inside == "scan":
            return lax.scan(lambda state, _: update(*state, *rest), (model, opt_state), length=2)
        if inside == "cond":
            return lax.cond(rest[0][0, 0] > 0, update, lambda *a: (a[:2], 0.0), model, opt_state, *rest)
        return update(model, opt_state, *rest)

    model = {"multihead": normal(4, 4)}
    args = model, optimizer.init(model), normal(4, 4), {"num_tokens": np.float32(8), "x": normal(8, 4)}
    traced = graph.trace(step, *args)
    found = jax.tree.unflatten(jax.tree.structure(args), map(graph.roles(traced).of, traced.inputs))
    assert found[0] == {"multihead": Role.WEIGHT}
    assert jax.tree.leaves(found[2:]) == [Role.DATA] * 3
    moments = [role for role, x in zip(*map(jax.tree.leaves, (found[1], args[1]))) if x.size > 1]
    assert moments == [Role.OPTIMIZER_STATE] * 2
    made = {graph.roles(traced).of(node.outputs[0]) for node in traced.walk() if node.op == "dot_general"}
    assert {Role.RESIDUAL, Role.GRADIENT} <= made


def test_placing_a_graph_again_leaves_the_first_as_it_was():
    traced = graph.trace(
        jax.grad(lambda w, x: jnp.tanh(jnp.tanh(x @ w) @ w.T).sum()), normal(8, 64), normal(256, 8)
    )
    mesh = jax.make_mesh((4,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    rows = [Argument(), Argument(sharding=jax.NamedSharding(mesh, jax.P("data")))]

    def peak(program):
        return cost.REFERENCE.profile(Rewriter(program)(Plan(2)).graph).peak

    alone, whole = peak(Program.of(traced)), Program.of(traced)
    assert peak(whole.with_arguments(rows)) < alone / 2
    assert peak(whole) == alone
    assert not any(v.sharding for node in traced.walk() for v in node.outputs)
    with pytest.raises(AttributeError):
        traced.inputs[0].sharding = ()
    with pytest.raises(dataclasses.FrozenInstanceError):
        whole.arguments = rows
