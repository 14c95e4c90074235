"""Nodes are named by the model's own lines, whatever lies between them and the step."""

import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

from autofit import graph


def model(x):
    x = jnp.tanh(x)
    x = jnp.cumsum(x)
    return jnp.std(x)


def lines_of(op, fn, within):
    """The lines of the nodes that run `op`, counted from the `def` of `within`."""
    first = inspect.getsourcelines(within)[1]
    nodes = [node for node in graph.trace(fn, jnp.ones(4)).walk() if node.op == op]
    places = [graph.source_line(node).rpartition(":") for node in nodes]
    assert places and all(file.endswith("test_source_lines.py") for file, _, _ in places)
    return sorted({int(line) - first for _, _, line in places})


@pytest.mark.parametrize(
    "wrap", [jax.jit, jax.checkpoint, eqx.filter_jit, eqx.filter_checkpoint, nnx.jit, nnx.remat]
)
def test_lines_under_nested_wrappers(wrap):
    step = jax.value_and_grad(wrap(lambda x: wrap(model)(x)))
    assert [lines_of(op, step, model) for op in ("tanh", "cumsum", "sqrt")] == [[1], [2], [3]]


def test_a_librarys_function_is_named_by_each_of_its_callers():
    def twice(x):
        x = jax.nn.softplus(x) * jnp.std(x)
        return jax.nn.softplus(x).sum() * jnp.std(x)

    for op in ("sqrt", "log1p"):
        assert lines_of(op, jax.value_and_grad(twice), twice) == [1, 2]


def test_a_librarys_branch_is_named_by_its_caller():
    optimizer = optax.apply_if_finite(optax.adam(0.1), 1)

    def update(x):
        return optimizer.update(x, optimizer.init(x))

    assert lines_of("sqrt", update, update) == [1]
