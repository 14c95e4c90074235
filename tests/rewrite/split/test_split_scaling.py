"""The analysis for a split grows in step with the graph. Work is counted in lines run, and not in time."""

import contextlib
import os
import sys

import jax
import jax.numpy as jnp
import pytest

import autofit
from autofit import graph
from autofit.rewrite.split import Splitter
from autofit.rewrite.tiles import wide_values

PACKAGE = os.path.dirname(autofit.__file__)


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def deep(layer):
    def loss(weights, h):
        for a, b in weights:
            h = h + jnp.tanh(layer(h @ a)) @ b
        return jnp.mean(h * h)

    return loss


def two_passes(weights, x):
    """The metric needs a second pass, so each gradient has a choice of two."""
    errors = jnp.tanh(x @ weights[0][0])
    return jax.grad(deep(jnp.sin))(weights, x), jnp.abs(errors - errors.mean()).max()


def joined(join):
    return jax.grad(lambda p, x: jnp.tanh((x + join(p[1]).sum()) @ p[0]).mean())


def layers(count):
    return [(shaped(8, 16), shaped(16, 8))] * count


STEPS = {
    "layers": (jax.grad(deep(jnp.sin)), layers, 4),
    "layers and two passes": (two_passes, layers, 4),
    "BatchNorm layers": (jax.grad(deep(lambda z: z - z.mean(0))), layers, 4),
    "stacked leaves": (joined(jnp.stack), lambda n: (shaped(8, 16), [shaped(8)] * n), 30),
    "joined leaves": (
        joined(lambda leaves: jax.lax.concatenate(leaves, 0)),
        lambda n: (shaped(8, 16), [shaped(2 + i % 7) for i in range(n)]),
        30,
    ),
}


def split(g):
    with contextlib.suppress(autofit.CannotSplitError):
        splitter = Splitter(g)
        splitter.rows()
        splitter.split(4)


def lines_run(g, work=split):
    count = 0

    def each_line(frame, event, arg):
        nonlocal count
        count += 1
        return each_line

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: each_line if frame.f_code.co_filename.startswith(PACKAGE) else None)
    try:
        work(g)
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize("name", STEPS)
def test_ten_times_the_step_is_at_most_twelve_times_the_work(name):
    step, weights, size = STEPS[name]
    small, large = (lines_run(graph.trace(step, weights(n), shaped(256, 8))) for n in (size, 10 * size))
    assert small < large <= 12 * small


def test_looking_for_tiles_in_a_loop_over_microbatches_grows_with_its_weights():
    def sliced(count):
        weights = [(shaped(1024, 1024), shaped(1024, 1024))] * count
        return Splitter(graph.trace(jax.grad(deep(jnp.sin)), weights, shaped(4096, 1024))).split(4)

    small, large = (lines_run(sliced(count), wide_values) for count in (4, 40))
    assert small < large <= 12 * small


def test_a_deep_refusal_counts_the_runs():
    step, weights, _ = STEPS["BatchNorm layers"]
    with pytest.raises(autofit.CannotSplitError, match=r"`reduce_sum` at .* 81 times"):
        Splitter(graph.trace(step, weights(40), shaped(256, 8))).rows()
