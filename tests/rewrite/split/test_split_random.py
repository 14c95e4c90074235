"""Random losses: a forced split equals the untouched step or is refused."""

import contextlib

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, count, normal
from hypothesis import strategies as st
from jax import lax
from test_split import both_results, product_flops

from autofit import CannotSplitError, Plan, graph
from autofit.rewrite import rewrite

# Each maps `h` of shape (batch, width) to the same shape, given a square weight and a key.
ROW_WISE = {
    "dense": lambda h, w, key: jnp.tanh(h @ w),
    "transposed dense": lambda h, w, key: jnp.sin(w @ h.T).T,
    "bias": lambda h, w, key: h + w[0],
    "softmax": lambda h, w, key: jax.nn.softmax(h) * 3,
    "layer norm": lambda h, w, key: jax.nn.standardize(h, epsilon=0.1),
    "cumsum": lambda h, w, key: jnp.cumsum(h, 1) / 2,
    "roll": lambda h, w, key: jnp.roll(h, 1, 1),
    "dropout": lambda h, w, key: h * jax.random.bernoulli(key, 0.8, h.shape),
    "transposed noise": lambda h, w, key: h + jax.random.uniform(key, h.shape[::-1]).T,
    "row numbers": lambda h, w, key: h + jnp.arange(len(h))[:, None] / 4,
    "flattened": lambda h, w, key: (h.T.ravel() * jnp.cos(jnp.arange(h.size))).reshape(h.shape[::-1]).T,
    "doubled": lambda h, w, key: jnp.subtract(*jnp.split(jnp.tanh(jnp.concatenate([h, h * h]) @ w), 2)),
    "outer product": lambda h, w, key: jnp.tanh(h[:, :, None] * h[:, None] + w).mean(1),
    "first column": lambda h, w, key: h * h[jnp.arange(len(h)), jnp.arange(len(h)) % 2][:, None],
    "scan": lambda h, w, key: lax.scan(lambda h, row: (jnp.tanh(h @ w + row), None), h, w)[0],
    "scan over columns": lambda h, w, key: lax.scan(lambda c, x: (c / 2 + x, c * x), h[:, 0], h.T)[1].T,
    "checkpoint": lambda h, w, key: jax.checkpoint(lambda h, w: jnp.sin(h @ w))(h, w),
}
ROW_MIXING = {
    "centre": lambda h, w, key: h - h.mean(0),
    "scale": lambda h, w, key: h / jnp.sqrt(1 + jnp.square(h).mean()),
    "softmax of rows": lambda h, w, key: jax.nn.softmax(h, 0) * 3,
    "cumsum of rows": lambda h, w, key: jnp.cumsum(h, 0) / 2,
    "roll of rows": lambda h, w, key: h + jnp.roll(h, 1, 0),
    "reversed": lambda h, w, key: h * h[::-1],
    "first row": lambda h, w, key: h + h[0],
    "set a row": lambda h, w, key: h.at[1].set(w[0]),
    "attention": lambda h, w, key: jax.nn.softmax(h @ h.T / 4) @ h,
    "regrouped": lambda h, w, key: h.T.reshape(h.shape),
    "transposed": lambda h, w, key: h + h.T if h.shape == w.shape else h,
    "weight on rows": lambda h, w, key: w @ h if h.shape == w.shape else h,
    "segments": lambda h, w, key: (
        h + jax.ops.segment_sum(h, jnp.arange(len(h)) % 2, 2)[jnp.arange(len(h)) % 2]
    ),
    "scan over rows": lambda h, w, key: lax.scan(lambda c, x: (c / 2 + x, c * x), w[0], h)[1],
    "centre in a scan": lambda h, w, key: lax.scan(lambda h, _: (jnp.tanh(h - h.mean(0)), None), h, length=2)[
        0
    ],
}
ROW_WISE_ENDS = {
    "mean": lambda h, mask: jnp.square(h).mean(),
    "masked mean": lambda h, mask: (jnp.cos(h) * mask).sum() / mask.sum(),
    "mean of columns": lambda h, mask: jnp.cos(h).mean(0) @ jnp.arange(1.0, h.shape[1] + 1),
}
MIXING_ENDS = {
    "logsumexp": lambda h, mask: jax.nn.logsumexp(h),
    "variance": lambda h, mask: h.sum(1).var(),
    "all pairs": lambda h, mask: jnp.cos(h[:, None] - h).mean(),
}
SHAPES = st.sampled_from([(4, 4), (5, 5), (6, 6), (6, 3), (7, 4), (4, 8)])
SETTINGS = hypothesis.settings(
    max_examples=10, deadline=None, database=None, phases=[hypothesis.Phase.generate]
)


def some(table, **sizes):
    return st.lists(st.sampled_from(sorted(table)), **sizes)


def split_exactly(layers, end, shape, slices):
    def loss(ws, x, mask, key):
        h = x @ ws[0]
        for i, name in enumerate(layers):
            h = (ROW_WISE | ROW_MIXING)[name](h, ws[i % 2], jax.random.fold_in(key, i))
        return (ROW_WISE_ENDS | MIXING_ENDS)[end](h, mask), h

    rows, width = shape
    mask = np.float32(np.arange(width) < np.arange(rows)[:, None])
    args = (
        [normal(width, width, seed=i) / width**0.5 for i in (1, 2)],
        normal(*shape),
        mask,
        jax.random.key(0),
    )
    args = jax.tree.map(jnp.asarray, args)
    old = graph.trace(jax.value_and_grad(loss, has_aux=True), *args)
    new = rewrite(old, Plan(microbatches=slices))
    assert_same(*both_results(old, new, *args))
    return old, new


@hypothesis.seed(0)
@SETTINGS
@hypothesis.given(
    some(ROW_WISE, min_size=2, max_size=4), st.sampled_from(sorted(ROW_WISE_ENDS)), SHAPES, st.integers(2, 4)
)
@pytest.mark.slow
def test_row_wise_losses_are_always_split(layers, end, shape, slices):
    old, new = split_exactly(layers, end, shape, slices)
    assert product_flops(new) <= product_flops(old)
    assert any(node.op == "scan" and product_flops(node.body) for node in new.nodes)


@pytest.mark.slow
def test_losses_that_mix_rows_are_exact_and_seldom_refused():
    were_split = []

    @hypothesis.seed(0)
    @SETTINGS
    @hypothesis.given(
        st.tuples(some(ROW_WISE, max_size=2), some(ROW_MIXING, min_size=1, max_size=2)).flatmap(
            lambda pair: st.permutations(pair[0] + pair[1])
        ),
        st.sampled_from(sorted(ROW_WISE_ENDS | MIXING_ENDS)),
        SHAPES,
        st.integers(2, 4),
    )
    def exact_or_refused(layers, end, shape, slices):
        with contextlib.suppress(CannotSplitError):
            old, new = split_exactly(layers, end, shape, slices)
            were_split.append(count(new, "scan") > count(old, "scan"))

    exact_or_refused()
    assert sum(were_split) >= SETTINGS.max_examples / 2
