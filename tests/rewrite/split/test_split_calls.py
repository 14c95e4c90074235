"""Calls that only differ from their bodies under JAX's transformations."""

import jax
import jax.numpy as jnp
import pytest
from helpers import count
from jax.custom_derivatives import linear_call
from test_split import PARAMS, D, X, hidden, split

from autofit import graph


def system(h):
    return jnp.eye(D) + h[:, :D, None] * h[:, None, :D], h[:, D : 2 * D, None]


@jax.custom_batching.custom_vmap
def with_vmap_rule(h):
    return jnp.sin(h)


@jax.custom_vjp
def with_vjp_rule(h):
    return jnp.sin(h)


with_vmap_rule.def_vmap(lambda _, batched, h: (jnp.sin(h), batched[0]))
with_vjp_rule.defvjp(lambda h: (jnp.sin(h), jnp.cos(h)), lambda cos, g: (cos * g,), optimize_remat=True)
CALLS = {
    "solve": lambda h: jnp.linalg.solve(*system(h)),
    "positive definite solve": lambda h: jax.scipy.linalg.solve(*system(h), assume_a="pos"),
    "custom_vmap": lambda h: h * with_vmap_rule(jax.lax.stop_gradient(h)),
    "linear_call": lambda h: linear_call(lambda _, x: 2 * x, lambda _, x: 2 * x, (), h),
    "optimize_remat": with_vjp_rule,
}


@pytest.mark.parametrize("name", CALLS)
def test_a_split_goes_through(name):
    new = split(jax.grad(lambda p, x: jnp.square(CALLS[name](hidden(p, x))).sum()), PARAMS, X)
    assert count(new, "tanh") == 7


def test_an_iterative_solve_stays_one_call():
    g = graph.trace(lambda a, b: jax.scipy.sparse.linalg.cg(a, b)[0], jnp.eye(D), X[0])
    assert count(g, "custom_linear_solve") == 1
