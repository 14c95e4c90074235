"""A tiny train step whose activations dwarf its weights, and ways to watch what autofit does to it."""

import contextlib
import os
import pathlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
from helpers import assert_same, normal

from autofit import Plan

SPLIT = Plan(microbatches=2)
TIGHT = "3MiB"  # The untouched step needs about 8 MiB on `batch()`.


def weights():
    return {"up": jnp.asarray(normal(8, 256) / 3), "down": jnp.asarray(normal(256, 8, seed=1) / 16)}


def batch(rows=16, length=256):
    return jnp.asarray(normal(rows, length, 8, seed=2))


def loss(params, x):
    return jnp.mean((jnp.tanh(x @ params["up"]) @ params["down"] - x) ** 2)


def descend(params, grads, rate=0.1):
    return jax.tree.map(lambda p, g: p - rate * g, params, grads)


def sgd(params, x, rate=0.1):
    """One step of gradient descent."""
    value, grads = jax.value_and_grad(loss)(params, x)
    return descend(params, grads, rate), value


def mapped_sgd(params, x, rate=0.1):
    """The same, on one device's part of the axis "data"."""
    value, grads = jax.lax.pmean(jax.value_and_grad(loss)(params, x), "data")
    return descend(params, grads, rate), value


def is_split(step, *args, **kwargs):
    return "stablehlo.while" in step.lower(*args, **kwargs).as_text()


def deleted(tree):
    return [x.is_deleted() for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)]


def assert_same_placement(want, got):
    assert_same(want, got)
    for a, b in zip(jax.tree.leaves(want), jax.tree.leaves(got)):
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim)
        assert jax.typeof(a).weak_type == jax.typeof(b).weak_type


@contextlib.contextmanager
def compiles_of(name):
    """Yields a list that gains an entry whenever XLA is asked to compile the function `name`."""
    seen = []

    def listen(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration") and name in fun_name:
            seen.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def start_python(*args, **environment):
    """Starts a Python that can import autofit and this folder."""
    tests = pathlib.Path(__file__).parent
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (tests.parent, tests)))} | environment
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, *args], env=environment, stdout=pipe, stderr=pipe, text=True)


def finish(*processes, timeout=150):
    """Each process's stdout and stderr. None of them outlives this call."""
    try:
        with ThreadPoolExecutor() as pool:  # One that waits on a full pipe would hold up the others.
            outputs = list(pool.map(lambda process: process.communicate(timeout=timeout), processes))
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert not any(process.returncode for process in processes), "\n".join(error for _, error in outputs)
    return outputs
