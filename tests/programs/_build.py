"""Turning a program into a step and its arguments."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from programs._kinked import EDGES, KINKED, features
from programs._narrow import METRICS, NARROW
from programs._nests import NESTS
from programs._program import VOCABULARY, WEIGHTS, WIDE, Program, Scope
from programs._smooth import DRAWING, SMOOTH
from programs._volumes import VOLUMES
from programs._wide import ATTENTIONS, WIDE_LAYERS

_LEAVES = SMOOTH | KINKED | EDGES | WIDE_LAYERS | ATTENTIONS | VOLUMES
_LEAVES |= {name: layer for name, (layer, _) in NARROW.items()}
# The step's last arguments: `gain`, `zero` and `count`.
NUMBERS = 0.9, 0.0, 3


def _run(layers, h, scope):
    for i, layer in enumerate(layers):
        if layer.inside:
            h = NESTS[layer.name](functools.partial(_run, layer.inside), layer.choice, h, scope)
        else:
            w = scope.weights[layer.choice % WEIGHTS]
            h = _LEAVES[layer.name](h, w, scope.folded(i) if layer.name in DRAWING else scope)
    return h


LOSSES = {
    "mean": lambda h, mask, up: jnp.square(h - 1).mean(),
    "masked": lambda h, mask, up: jnp.vdot(jnp.square(h - 1).mean(1), mask) / mask.sum(),
    "logits": lambda h, mask, up: -jax.nn.log_softmax(h @ up)[:, 0].mean(),
    "contrastive": lambda h, mask, up: jax.nn.logsumexp(h @ jnp.cos(h).T / 8, 1).mean(),
    "pooled": lambda h, mask, up: jnp.square(features(h, up[:, : len(up)]).max(0) - 1).mean(),
    "best logit": lambda h, mask, up: jnp.square(features(h, up).max(1) - 1).mean(),
}


def _descent(loss_fn, weights, x, count):
    (loss, h), grads = jax.value_and_grad(loss_fn, has_aux=True)(weights, x)
    return loss, grads, h


def _scheduled(loss_fn, weights, x, count):
    """A clipped update, written so that values made of the inputs alone are shared between its parts."""
    loss, grads, h = _descent(loss_fn, weights, x, count)
    count = count + 1
    rate = 1 / (1 + count)
    scale = lax.rsqrt(count + sum(jnp.square(g).sum() for g in grads))
    return loss * rate, [w - scale * g for w, g in zip(weights, grads)], grads, h.mean(0) * rate, count


def _twice(loss_fn, weights, x, count):
    grads = _descent(loss_fn, weights, x, count)[1]
    return _descent(loss_fn, [w - g / 16 for w, g in zip(weights, grads)], x, count)


def _looped(loss_fn, weights, x, count):
    def update(weights, x):
        loss, grads, _ = _descent(loss_fn, weights, x, count)
        return [w - g / 16 for w, g in zip(weights, grads)], (loss, grads)

    return lax.scan(update, weights, jnp.stack([x, -x]))


def _penalised(loss_fn, weights, x, count):
    def penalised(weights, x):
        (loss, h), slope = jax.value_and_grad(loss_fn, 1, has_aux=True)(weights, x)
        return loss + jnp.square(slope).sum(), h

    return _descent(penalised, weights, x, count)


def _saliency(loss_fn, weights, x, count):
    """The inputs' gradient shows how a tie's gradient is shared. Scaled, so that no entry is negligible."""
    (loss, _), (grads, slope) = jax.value_and_grad(loss_fn, (0, 1), has_aux=True)(weights, x)
    return loss, grads, slope * len(x)


STEPS = {
    "descent": _descent,
    "scheduled": _scheduled,
    "twice": _twice,
    "looped": _looped,
    "penalised": _penalised,
    "saliency": _saliency,
}


def _norm(arrays):
    return jnp.sqrt(sum(jnp.square(x).sum() for x in jax.tree.leaves(arrays)))


# Each gives the factor on the gradient, and a metric.
OPTIMIZERS = {
    "momentum": lambda grads, weights: (1.0, jnp.zeros(())),
    "measured": lambda grads, weights: (1.0, _norm(grads) + _norm(weights)),
    "clipped": lambda grads, weights: (1 / (1 + _norm(grads)), jnp.zeros(())),
    "orthogonal": lambda grads, weights: (1.0, jnp.zeros(())),
}


def _orthogonalised(m):
    """Two steps towards an orthogonal matrix, for each layer, as in Muon. A table is left as it is."""
    if m.shape[-2] != m.shape[-1]:
        return m
    m /= 1 + jnp.linalg.norm(m, axis=(-2, -1), keepdims=True)
    return lax.fori_loop(0, 2, lambda _, x: 1.5 * x - 0.5 * x @ x.mT @ x, m)


def _words(rows):
    """Some occur twice, and some are out of range on either side."""
    return (np.arange(rows, dtype=np.int32) ** 2) % (VOCABULARY + 40) - 20


def _predicted(h, table):
    logits = h @ table.T
    return jnp.mean(jax.nn.logsumexp(logits, 1) - logits[jnp.arange(len(h)), _words(len(h)) % VOCABULARY])


# Each gives what a table adds to the inputs, and to the loss.
TABLES = {
    "embedding": (lambda table, words: table[words], lambda h, table: 0),
    "decayed": (
        lambda table, words: table.at[words].get(mode="clip"),
        lambda h, table: jnp.square(table).mean(),
    ),
    "head": (lambda table, words: 0, _predicted),
    "tied": (lambda table, words: jnp.take(table, words, axis=0, fill_value=0), _predicted),
}


def _with_table(table, loss_fn):
    def both(trained, x):
        (weights, rows), (embed, predict) = trained, TABLES[table]
        loss, h = loss_fn(weights, x + embed(rows, _words(len(x))))
        return loss + predict(h, rows), h

    return both


def _optimized(optimizer, loss_fn, state, x):
    weights, momentum = state
    (loss, h), grads = jax.value_and_grad(loss_fn, has_aux=True)(weights, x)
    scale, metric = OPTIMIZERS[optimizer](grads, weights)
    momentum = jax.tree.map(lambda m, g: m / 2 + scale * g, momentum, grads)
    updates = jax.tree.map(_orthogonalised, momentum) if optimizer == "orthogonal" else momentum
    return jax.tree.map(lambda w, u: w - u / 16, weights, updates), momentum, loss, metric, h


def _run_stacked(layers, x, scope):
    def layer(h, w):
        return _run(layers, h @ w, dataclasses.replace(scope, weights=[w, w.T, w[::-1]])) / 2 + h / 2, None

    return lax.scan(layer, x, scope.weights)[0]


def _metric(metric, x, w, zero):
    """From a product of its own that no plan narrows, so that it is exact whatever the layers do."""

    def once(h, _):
        z = jnp.dot(h, w, precision="highest") * 0.9 + 0.1
        return z, METRICS[metric.name](z, zero)

    return (lax.scan(once, x, length=2) if metric.choice & 1 else once(x, None))[1]


def build(program: Program, log: list):
    """The step, whose effects append to `log`. It returns the results of training, and the metric."""

    def step(weights, up, x, mask, key, gain, zero, count):
        def loss_fn(weights, x):
            scope = Scope(weights, up, gain, key, log)
            h = (
                _run_stacked(program.layers, x, scope)
                if program.stacked
                else _run(program.layers, x @ weights[0], scope)
            )
            return LOSSES[program.loss](h, mask, up), h

        if program.table:
            results = _optimized(program.optimizer, _with_table(program.table, loss_fn), weights, x)
            weights = weights[0][0]
        elif program.optimizer:
            results, weights = _optimized(program.optimizer, loss_fn, weights, x), weights[0]
        else:
            results = STEPS[program.step](loss_fn, weights, x, jnp.int32(count))
        # As Equinox trains a field only if it is an array.
        decayed = gain * 0.5 if isinstance(gain, jax.Array) else jnp.float32(gain)
        return (results, decayed), program.metric and _metric(program.metric, x, weights[1], zero)

    return step


def arrays(program: Program, seed: int, noise: float = 0.0, noise_seed: int = 0):
    """The step's arguments but for `NUMBERS`, with each float off by up to the share `noise`."""
    rng, noise_rng = np.random.default_rng(seed), np.random.default_rng([seed, 1 + noise_seed])
    rows, width = program.shape

    def normal(*shape, scale=width**-0.5):
        return np.float32(scale * rng.normal(size=shape) * (1 + noise * noise_rng.uniform(-1, 1, shape)))

    weights, up, x = (
        [normal(width, width) for _ in range(WEIGHTS)],
        normal(width, WIDE),
        normal(rows, width, scale=1),
    )
    if program.ties:
        x = x[np.arange(rows) % (rows // 2)]
    if program.optimizer:
        # The momentum is small, so that an error in the gradient shows in it.
        weights = weights, [normal(width, width, scale=1e-4) for _ in weights]
        weights = tuple(map(np.stack, weights)) if program.stacked else weights
    if program.table:
        weights = tuple(zip(weights, (normal(VOCABULARY, width), normal(VOCABULARY, width, scale=1e-4))))
    return weights, up, x, np.float32(np.arange(rows) % 3 != 1), jax.random.key(seed)
