"""Attention as people write it, and look-alikes. Each takes `[batch, length, heads, width]` arrays."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from helpers import normal

BATCH, LENGTH, HEADS, WIDTH = 2, 40, 4, 16
BF16, F32 = jnp.bfloat16, jnp.float32


def example_ids(length=LENGTH):
    """Padding on the left, and a row whose padding and first id each come in two runs."""
    runs = [[0, 0, 1, 1, 1, 2, 2, 2], [0, 1, 2, 2, 1, 3, 3, 0]]
    return np.repeat(np.array(runs, np.int32), length // 8, 1)


def operands(length=LENGTH, width=WIDTH):
    return [normal(BATCH, length, HEADS, width, seed=seed).astype(BF16) for seed in range(4)], example_ids(
        length
    )


@functools.cache  # So that tests share what it compiles to.
def both_passes(attend):
    def step(arrays, ids):
        output, pull_back = jax.vjp(lambda *xs: attend(*xs, ids), *arrays[:3])
        return output, *pull_back(arrays[3])

    return step


def causal(length):
    return jnp.tril(jnp.ones((length, length), bool))


def scores_of(q, k):
    return jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(F32) * q.shape[-1] ** -0.5


def mixed(weights, v):
    return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v)


def by_hand(logits=lambda s, ids: s, weights=jax.nn.softmax):
    return lambda q, k, v, ids: mixed(weights(logits(scores_of(q, k), ids)), v)


def selected(mask, fill=-1e30):
    return by_hand(lambda s, ids: jnp.where(mask(ids), s, fill))


def added(mask, fill=-1e9):
    return by_hand(lambda s, ids: s + jnp.where(mask(ids), 0, fill))


def bare(ids):
    return causal(ids.shape[1])


def padded(ids):
    return bare(ids) & (ids > 0)[:, None, None]


def packed(ids):
    return bare(ids) & (ids[:, None, :, None] == ids[:, None, None])


def window(ids):
    positions = jnp.arange(ids.shape[1])
    return jnp.abs(positions[:, None] - positions) < 9


def grouped(q, k, v, ids):
    q = q.reshape(*q.shape[:2], 2, -1, q.shape[3])
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", q, k[:, :, :2]).astype(F32) / np.sqrt(q.shape[-1])
    weights = jax.nn.softmax(jnp.where(padded(ids)[:, None], scores, -2.38e38)).astype(v.dtype)
    return jnp.einsum("bhgqk,bkhd->bqhgd", weights, v[:, :, :2]).reshape(v.shape)


def repeated(q, k, v, ids):
    return selected(bare, -jnp.inf)(q, *(jnp.repeat(x[:, :, :1], q.shape[2], 2) for x in (k, v)), ids)


def merged(q, k, v, ids):
    """The heads are folded into the batch for the products, and not for the mask."""
    batch, length, heads, _ = q.shape
    q, k, v = (x.swapaxes(1, 2).reshape(batch * heads, length, -1) for x in (q, k, v))
    scores = jnp.where(packed(ids), (q @ k.mT).reshape(batch, heads, length, length) * 0.25, -1e9)
    output = jax.nn.softmax(scores).reshape(-1, length, length) @ v
    return output.reshape(batch, heads, length, -1).swapaxes(1, 2)


def keys_first(q, k, v, ids):
    scores = jnp.where(bare(ids).T[..., None], jnp.einsum("bkhd,bqhd->bkqh", k, q) / 4, -1e9)
    return jnp.einsum("bkhd,bkqh->bqhd", v, jax.nn.softmax(scores, 1))


def own_softmax(x):
    weights = jnp.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def multiplied(s, ids):
    seen = jnp.tril(jnp.ones((1, 1, 256, 256)))[..., : s.shape[2], : s.shape[3]]
    return s * seen - 1e10 * (1 - seen)


def normalised_last(q, k, v, ids):
    scores = scores_of(q, k)
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    return (mixed(weights, v) / weights.sum(-1).mT[..., None]).astype(v.dtype)


def learned_bias(q, k, v, ids):
    bias = jnp.einsum("qh,kh->hqk", q[0, :, :, 0], v[0, :, :, 1])
    return mixed(jax.nn.softmax(scores_of(q, k) + (bias + jnp.where(padded(ids), 0, -1e9))), v)


def linen(q, k, v, ids):
    mask = nn.combine_masks(nn.make_causal_mask(ids), nn.make_attention_mask(ids > 0, ids > 0))
    return nn.dot_product_attention(q, k, v, mask=mask)


def with_nnx(q, k, v, ids):
    return nnx.dot_product_attention(q, k, v, mask=nnx.make_attention_mask(ids, ids, jnp.equal))


def with_equinox(q, k, v, ids):
    def head(q, k, v):
        return eqx.nn._attention.dot_product_attention(q, k, v, bare(ids))

    return jax.vmap(jax.vmap(head, 1, 1))(q, k, v)


def from_jax(q, k, v, ids):
    return jax.nn.dot_product_attention(
        q, k[:, :, :2], v[:, :, :2], is_causal=True, local_window_size=(11, 0)
    )


def with_lengths(q, k, v, ids):
    lengths = (ids > 1).sum(1, np.int32)
    return jax.nn.dot_product_attention(q, k, v, query_seq_lengths=lengths, key_value_seq_lengths=lengths)


# Each with the parts that its masks should fall into.
WAYS = {
    "plain": (by_hand(), ""),
    "causal": (selected(bare), "causal"),
    "padded": (selected(padded), "causal keys"),
    "packed": (selected(packed), "causal ids"),
    "window": (selected(window), "window"),
    "dense": (
        selected(lambda ids: bare(ids) & (ids[:, None, :, None] >= ids[:, None, None])),
        "causal dense",
    ),
    "numpy": (
        selected(lambda ids: np.tril(np.ones(2 * ids.shape[1:])) * (ids > 0)[:, None, None]),
        "causal keys",
    ),
    "cut down": (selected(lambda ids: causal(256)[: ids.shape[1], : ids.shape[1]]), "causal"),
    "cut and multiplied": (by_hand(multiplied), "causal"),
    "added with numpy": (
        by_hand(lambda s, ids: s + np.triu(np.full(s.shape[2:], -np.inf, "f4"), 1)),
        "causal",
    ),
    "cut from the end": (selected(lambda ids: causal(48)[-ids.shape[1] :, : ids.shape[1]]), "dense"),
    "added": (added(padded), "causal keys"),
    "weakly added": (by_hand(lambda s, ids: s + (1 - padded(ids).astype(F32)) * -1e4), "causal keys"),
    "two fills": (
        by_hand(lambda s, ids: jnp.where(bare(ids), s, -1e30) - 1e9 * (ids == 0)[:, None, None]),
        None,
    ),
    "zeroed": (
        by_hand(weights=lambda s: jax.nn.softmax(s, where=jnp.tri(s.shape[-1], k=-3, dtype=bool))),
        "window",
    ),
    "given bias": (by_hand(lambda s, ids: s + (ids.clip(0, 1) - 1).astype(F32)[:, None, None] * 1e9), "bias"),
    "capped": (by_hand(lambda s, ids: jnp.where(padded(ids), 3 * jnp.tanh(s / 3), -1e30)), "causal keys"),
    "own softmax": (by_hand(weights=own_softmax), ""),
    "log softmax": (by_hand(weights=lambda s: jnp.exp(s - jax.nn.logsumexp(s, -1, keepdims=True))), ""),
    "cross": (lambda q, k, v, ids: by_hand()(q, k[:, :10], v[:, :10], ids), ""),
    "grouped": (grouped, "causal keys"),
    "repeated": (repeated, "causal"),
    "merged": (merged, "causal ids"),
    "keys first": (keys_first, "causal"),
    "normalised last": (normalised_last, ""),
    "learned bias": (learned_bias, "bias causal keys"),
    "bf16 bias": (
        by_hand(lambda s, ids: s + (ids[:, None, :, None] * ids[:, None, None]).astype(jnp.bfloat16)),
        "bias",
    ),
    "linen": (linen, "causal keys queries"),
    "nnx": (with_nnx, "ids"),
    "equinox": (with_equinox, "causal"),
    "jax.nn": (from_jax, "causal window"),
    "lengths": (with_lengths, "keys queries"),
}


def dropped(s):
    return jnp.where(jax.random.bernoulli(jax.random.key(0), 0.9, s.shape), jax.nn.softmax(s) / 0.9, 0)


def stopped_sum(s):
    weights = jnp.exp(s)
    return weights / jax.lax.stop_gradient(weights.sum(-1, keepdims=True))


def with_entropy(q, k, v, ids):
    weights = jax.nn.softmax(scores_of(q, k))
    return mixed(weights, v) + jnp.square(weights).mean().astype(v.dtype)


def talking_heads(q, k, v, ids):
    weights = jax.nn.softmax(scores_of(q, k))
    return mixed(weights + 0.1 * weights.sum(1, keepdims=True), v)


LOOK_ALIKES = {
    "dropout": by_hand(weights=dropped),
    "over queries": by_hand(weights=lambda s: jax.nn.softmax(s, -2)),
    "over heads": by_hand(weights=lambda s: jax.nn.softmax(s, 1)),
    "stopped sum": by_hand(weights=stopped_sum),
    "plus one": by_hand(weights=lambda s: jnp.exp(s) / (1 + jnp.exp(s).sum(-1, keepdims=True))),
    "sink": by_hand(weights=lambda s: jax.nn.softmax(jnp.concatenate([s, 0 * s[..., :1]], -1))[..., :-1]),
    "multiplied by another": by_hand(lambda s, ids: multiplied(s * (ids > 0)[:, None, None], ids)),
    "epsilon": by_hand(weights=lambda s: jnp.exp(s) / (1e-6 + jnp.exp(s).sum(-1, keepdims=True))),
    "clipped": by_hand(lambda s, ids: s.clip(-50, 50)),
    "clipped weights": by_hand(weights=lambda s: jax.nn.softmax(s).clip(max=0.999)),
    "symmetric": by_hand(lambda s, ids: s + s.mT),
    "transposed": by_hand(weights=lambda s: jax.nn.softmax(s).mT),
    "mild fill": selected(bare, -3.0),
    "masked afterwards": by_hand(weights=lambda s: jax.nn.softmax(s) * causal(s.shape[-1])),
    "mask under the cap": by_hand(lambda s, ids: 3 * jnp.tanh(jnp.where(bare(ids), s, -1e9) / 3)),
    "eight bits": by_hand(weights=lambda s: jax.nn.softmax(s).astype(jnp.float8_e4m3fn)),
    "entropy": with_entropy,
    "talking heads": talking_heads,
}
