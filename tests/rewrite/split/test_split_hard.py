"""Steps whose rows look independent, or whose sort looks cancelled, when that is not quite so."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, normal
from jax import lax
from jax.experimental import pallas as pl
from test_independent_rows import ROWS, SPLIT, W, X, around, on_host, shapes_seen
from test_split import both_results

import autofit
from autofit import Plan, graph
from autofit.graph import axes
from autofit.rewrite import rewrite

EXPERTS, K = 3, 2


def transposed(x):
    return lax.broadcast_in_dim(x, x.shape[::-1], (1, 0))


@pytest.mark.parametrize("what", ["keys", "tokens"])
def test_a_broadcast_that_transposes_reorders_the_routing(what):
    def loss(w, x):
        _, ids = lax.top_k(x[:, :EXPERTS], K)
        tokens = lax.broadcasted_iota(np.int32, ids.shape, 0)
        order = jnp.argsort((transposed(ids) if what == "keys" else ids).ravel())
        rows = x[(transposed(tokens) if what == "tokens" else tokens).ravel()[order]]
        y = lax.ragged_dot(rows, w, jnp.bincount(ids.ravel(), length=EXPERTS))
        return jnp.tanh(y[jnp.argsort(order)].reshape(ROWS, K, -1).sum(1) * (x @ w[0])).sum()

    args = normal(EXPERTS, 5, 7), X
    old = graph.trace(jax.grad(loss), *args)
    assert_same(*both_results(old, rewrite(old, Plan(microbatches=2)), *args))


def test_an_index_map_that_asks_for_its_position_is_not_shared():
    def kernel(x, table, out):
        out[...] = x[...] + table[...]

    row = pl.BlockSpec((1, 5), lambda i: (i, 0))
    asking = pl.BlockSpec((1, 5), lambda _: (pl.program_id(0), 0))
    like = jax.ShapeDtypeStruct(X.shape, X.dtype)
    call = pl.pallas_call(kernel, like, grid=(ROWS,), in_specs=[row, asking], out_specs=row, interpret=True)
    (node,) = graph.trace(call, X, normal(ROWS + 2, 5)).nodes
    assert not axes.grid_factors(node)


def test_a_filled_operand_as_long_as_the_batch_may_be_shared():
    step = around(lambda x: on_host(lambda x, taps: x * taps.sum(), x, x, jnp.full(ROWS, 0.1)))
    assert shapes_seen(step, (W, X)) == {X.shape}
    assert_same(jax.jit(step)(W, X), autofit.apply(step, SPLIT)(W, X))


def test_an_operand_that_vmap_copies_for_each_example_is_sliced():
    def scaled(x):
        return jax.pure_callback(np.multiply, x, x, W[:, 0], vmap_method="broadcast_all")

    assert shapes_seen(around(jax.vmap(scaled)), (W, X)) == {(4, 5)}
