"""A small decoder on packed sequences, written for one device."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from helpers import normal

WIDTH, HIDDEN, HEAD, VOCAB = 64, 288, 8, 400
SGD = optax.sgd(0.03, momentum=0.9)
BUDGET = "1.8MiB"  # Less than one device needs for the state, its update and the gradients.


def decoder_loss(params, batch, dtype=jnp.float32, mix=lambda x: x):
    """Positions start again in each document, the labels are shifted, and padding is left out of the mean."""
    params, (tokens, ids) = jax.tree.map(lambda w: w.astype(dtype), params), batch
    index = jnp.arange(tokens.shape[1])
    positions = index - jax.lax.cummax(jnp.where(ids != jnp.roll(ids, 1, 1), index, 0), 1)
    seen = (ids[:, :, None] == ids[:, None]) & (index[:, None] >= index)

    def layer(x, w):
        query, key, value = (jnp.einsum("btd,d...->bt...", x, w[name]) for name in ("query", "key", "value"))
        scores = jnp.einsum("bqhgd,bkhd->bhgqk", query, key).astype(jnp.float32) / HEAD**0.5
        weights = jax.nn.softmax(jnp.where(seen[:, None, None], scores, -1e30)).astype(dtype)
        x += jnp.einsum("bqhgd,hgde->bqe", jnp.einsum("bhgqk,bkhd->bqhgd", weights, value), w["out"])
        return x + jnp.tanh(mix(x) @ w["up"] + w["bias"]) @ w["down"], None

    x = params["embedding"][tokens] + jnp.sin(positions[..., None] / jnp.arange(1, WIDTH + 1)).astype(dtype)
    logits = (jax.lax.scan(layer, x, params["layers"])[0] @ params["head"]).astype(jnp.float32)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:])
    return losses.mean(where=(ids[:, 1:] == ids[:, :-1]) & (ids[:, 1:] > 0))


def packed_batch(rows, length, seed=0):
    """Three documents of random lengths in each row, and then padding, whose id is 0."""
    rng = np.random.default_rng(seed)
    ends = np.sort(rng.integers(1, length, (rows, 3, 1)), 1)
    ids = (np.arange(length) < ends).sum(1)
    return rng.integers(0, VOCAB, (rows, length), np.int32), ids.astype(np.int32)


def decoder_args(rows=1, length=96, key_heads=4, group=2, tx=SGD):
    shapes = {
        "query": (WIDTH, key_heads, group, HEAD),
        "key": (WIDTH, key_heads, HEAD),
        "value": (WIDTH, key_heads, HEAD),
        "out": (key_heads, group, HEAD, WIDTH),
        "up": (WIDTH, HIDDEN),
        "bias": (HIDDEN,),
        "down": (HIDDEN, WIDTH),
    }
    layers = {name: normal(2, *shape, seed=i) / 8 for i, (name, shape) in enumerate(shapes.items())}
    params = {"embedding": normal(VOCAB, WIDTH), "layers": layers, "head": normal(WIDTH, VOCAB, seed=9) / 8}
    params = jax.tree.map(jnp.asarray, params)
    return params, tx.init(params), packed_batch(rows, length)


def twenty_steps(step, rows, length=96):
    """The losses, and the weights at the end. Every batch is packed differently."""
    (*state, _), losses = decoder_args(rows, length), []
    for seed in range(20):
        *state, loss = step(*state, packed_batch(rows, length, seed))
        losses.append(float(loss))
    return np.float32(losses), state[0]
