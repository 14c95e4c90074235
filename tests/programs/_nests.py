"""Layers that run other layers: loops, branches, checkpoints and the like."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from programs._program import WEIGHTS


def _scan_layers(inside, choice, h, scope):
    """Each step has its own first weight and key."""

    def body(h, xs):
        h = inside(h, dataclasses.replace(scope, weights=[xs[0], *scope.weights[1:]], key=xs[1]))
        return h, (jnp.cos(h), h.mean()) if choice & 4 else None

    xs = jnp.stack(scope.weights), jax.random.split(scope.key, WEIGHTS)
    h, ys = lax.scan(body, h, xs, reverse=bool(choice & 1), unroll=2 if choice & 2 else 1)
    return h if ys is None else h / 2 + ys[0].mean(0) * ys[1][0]


def _scan_time(inside, choice, h, scope):
    """Long enough to nest, with a counter and a key among the carries and the results."""

    def body(carry, force):
        h, count, key = carry
        h = 0.8 * h + 0.2 * inside(h + force, dataclasses.replace(scope, key=key))
        return (h, count + 1, jax.random.fold_in(key, count) if choice & 2 else key), (h, key)

    forces = jnp.linspace(0, 1, (5, 9, 17, 70)[choice >> 2 & 3]) * scope.weights[0][0, 0]
    (h, count, _), (path, keys) = lax.scan(body, (h, 0, scope.key), forces, reverse=bool(choice & 1))
    return h + (path[1] * jax.random.uniform(keys[2]) / count if choice & 2 else 0)


def _cast_around(inside, choice, h, scope):
    """The weights are stored in bfloat16, and a loop adds up their gradients in float32."""
    weights = [w.astype(jnp.bfloat16).astype(w.dtype) for w in scope.weights]
    return _scan_time(inside, choice, h, dataclasses.replace(scope, weights=weights))


def _scan_twice(inside, choice, h, scope):
    """A second loop reads what the first stacks, as a backward pass would."""
    _, path = lax.scan(lambda h, _: (h := inside(h, scope), h), h, length=4, reverse=bool(choice & 1))
    return lax.scan(lambda c, x: (jnp.sin(c / 2 + x / 2), None), h, path, reverse=bool(choice & 2))[0]


def _cond(inside, choice, h, scope):
    """The branch depends on a weight, or on the whole batch."""
    positive = (jnp.cos(h).mean() + 2 if choice & 2 else jnp.abs(scope.weights[0][0, 0])) > 0
    return lax.cond(positive ^ bool(choice & 4), lambda h: inside(h, scope), jnp.sin, h)


def _switch(inside, choice, h, scope):
    """Three branches, one of which needs a mean over the batch."""
    index = jnp.int32(jnp.abs(scope.weights[0][0, 0]) > 0) * (choice % 3)
    branches = [lambda h: inside(h, scope), lambda h: jnp.sin(inside(h, scope)), lambda h: h - h.mean(0) / 2]
    return lax.switch(index, branches, h)


def _counted(inside, choice, h, scope):
    """A `fori_loop` with traced bounds is a `while`, which has no reverse derivative."""
    trips = jnp.int32(jnp.abs(scope.weights[0][0, 0]) > 0) * (choice % 4)
    frozen = dataclasses.replace(scope, weights=lax.stop_gradient(scope.weights))
    end = lax.fori_loop(0, trips, lambda i, h: inside(h, frozen.folded(i)), lax.stop_gradient(h))
    return h * jnp.cos(end)


def _checkpoint(inside, choice, h, scope):
    policy = jax.checkpoint_policies.dots_saveable if choice & 1 else None
    return jax.checkpoint(lambda h: inside(h, scope), policy=policy, prevent_cse=choice % 8 < 6)(h)


def _inner_gradient(inside, choice, h, scope):
    return h / 2 + jnp.tanh(jax.grad(lambda h: jnp.sin(inside(h, scope)).sum())(h) / 2)


NESTS = {
    "skip": lambda inside, choice, h, scope: (h + inside(h, scope)) / 2,
    "gate": lambda inside, choice, h, scope: jnp.cos(h) * inside(h, scope),
    "frozen": lambda inside, choice, h, scope: (h + lax.stop_gradient(inside(h, scope))) / 2,
    "jit": lambda inside, choice, h, scope: jax.jit(lambda h: inside(h, scope))(h),
    "fori": lambda inside, choice, h, scope: lax.fori_loop(
        0, choice % 4, lambda i, h: inside(h, scope.folded(i)), h
    ),
    "scan layers": _scan_layers,
    "scan time": _scan_time,
    "cast around a loop": _cast_around,
    "scan twice": _scan_twice,
    "cond": _cond,
    "switch": _switch,
    "traced fori": _counted,
    "checkpoint": _checkpoint,
    "inner gradient": _inner_gradient,
}
