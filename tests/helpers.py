"""Comparing a rewritten step with the untouched one."""

import jax
import numpy as np
import pytest
from jax.extend.core import check_jaxpr, jaxpr_as_fun

import autofit
from autofit import graph, targets


def assert_same(want, got, tolerance=2e-5):
    """Equal structure, types and integers; floats equal up to rounding, relative to each array's size."""
    assert jax.tree.structure(want) == jax.tree.structure(got)
    for (path, a), b in zip(jax.tree.leaves_with_path(want), jax.tree.leaves(got)):
        name = jax.tree_util.keystr(path)
        if isinstance(a, jax.Array):
            assert (a.shape, a.dtype) == (b.shape, b.dtype), name
            if jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key):
                a, b = jax.random.key_data(a), jax.random.key_data(b)
        a, b = np.asarray(a), np.asarray(b)
        if jax.numpy.issubdtype(a.dtype, np.inexact):
            scale = np.abs(a[np.isfinite(a)]).max(initial=0)
            np.testing.assert_allclose(b, a, rtol=0, atol=tolerance * float(scale) + 5e-7, err_msg=name)
        else:
            np.testing.assert_array_equal(b, a, err_msg=name)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def evaluate(g, flat):
    """The outputs of a graph on flat arguments, once its jaxpr has passed JAX's type check."""
    closed = jax.make_jaxpr(lambda *flat: graph.Evaluator().graph(g, flat))(*flat)
    check_jaxpr(closed.jaxpr)
    return jaxpr_as_fun(closed)(*flat)


def run(g, *args):
    """The flat outputs of a graph on pytrees of arrays."""
    return jax.jit(lambda *flat: evaluate(g, flat))(*jax.tree.leaves(args))


def count(g, op):
    """How many times a graph runs `op`, loops multiplied out."""
    return sum(
        (node.op == op) + node.params.get("length", 1) * sum(count(body, op) for body in node.bodies)
        for node in g.nodes
    )


def compiled_bytes(step, *args):
    m = (step if hasattr(step, "lower") else jax.jit(step)).lower(*args).compile().memory_analysis()
    return m.argument_size_in_bytes + m.output_size_in_bytes - m.alias_size_in_bytes + m.temp_size_in_bytes


def needs(target):
    try:
        targets.resolve(target).devices(4)
    except autofit.TargetError as error:
        pytest.skip(str(error))
