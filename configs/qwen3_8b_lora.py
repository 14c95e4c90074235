"""Qwen3 8B, fine-tuned with LoRA on frozen bf16 weights, with its 36 layers unrolled.

The model is written plainly: nothing is rematerialized or tiled by hand. To find the longest sequence:

    autofit search configs/qwen3_8b_lora.py --maximize length

The batch decides the attention mask. `example_args` makes a "causal" one, a "padded" one or a "packed" one.
"""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax

target = "h100"
batch_size = 1

DEPTH, WIDTH, HIDDEN, VOCAB = 36, 4096, 12288, 151936
QUERY_HEADS, KEY_HEADS, HEAD_WIDTH, ROPE_BASE = 32, 8, 128, 1_000_000.0
RANK, LORA_SCALE = 16, 2.0
MASKED = -2.3819763e38  # Finite, so that a row of padding gives no NaN.
PACKED_DOCUMENTS = 4  # In each row of the example batch.

Params = dict[str, Any]

optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))


def dense(x: jax.Array, weights: Params, name: str) -> jax.Array:
    down, up = (factor.astype(x.dtype) for factor in weights["lora"][name])
    return x @ weights[name] + LORA_SCALE * (x @ down) @ up


def rms_norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + 1e-6)).astype(x.dtype) * scale


def rotate(x: jax.Array, positions: jax.Array) -> jax.Array:
    """Applies rotary position embeddings to a (batch, length, heads, head width) array."""
    angles = positions[:, :, None, None] * ROPE_BASE ** (-jnp.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def attention_mask(batch: Params) -> jax.Array:
    """Which keys each query sees, as a (batch or 1, queries, keys) array."""
    length = batch["tokens"].shape[1]
    mask = jnp.tril(jnp.ones((1, length, length), bool))
    if "input_mask" in batch:
        mask &= batch["input_mask"][:, None, :]
    if "segment_ids" in batch:
        mask &= batch["segment_ids"][:, :, None] == batch["segment_ids"][:, None, :]
    return mask


def attend(x: jax.Array, weights: Params, positions: jax.Array, mask: jax.Array) -> jax.Array:
    """Each key head serves a group of query heads."""
    x, rows = rms_norm(x, weights["attention_norm"]), x.shape[:2]
    query = dense(x, weights, "query").reshape(*rows, QUERY_HEADS, HEAD_WIDTH)
    key = dense(x, weights, "key").reshape(*rows, KEY_HEADS, HEAD_WIDTH)
    value = dense(x, weights, "value").reshape(*rows, KEY_HEADS, HEAD_WIDTH)
    query = rotate(rms_norm(query, weights["query_norm"]), positions)
    key = rotate(rms_norm(key, weights["key_norm"]), positions)
    query = query.reshape(*rows, KEY_HEADS, -1, HEAD_WIDTH)
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", query, key).astype(jnp.float32) * HEAD_WIDTH**-0.5
    scores = jnp.where(mask[:, None, None], scores, MASKED)
    mixed = jnp.einsum("bhgqk,bkhd->bqhgd", jax.nn.softmax(scores).astype(value.dtype), value)
    return dense(mixed.reshape(*rows, -1), weights, "out")


def feed_forward(x: jax.Array, weights: Params) -> jax.Array:
    x = rms_norm(x, weights["mlp_norm"])
    return dense(jax.nn.silu(dense(x, weights, "gate")) * dense(x, weights, "up"), weights, "down")


def loss_fn(lora: list[Params], frozen: Params, batch: Params) -> jax.Array:
    x, mask = frozen["embedding"][batch["tokens"]], attention_mask(batch)
    for weights, factors in zip(frozen["layers"], lora, strict=True):
        weights = weights | {"lora": factors}
        x += attend(x, weights, batch["positions"], mask)
        x += feed_forward(x, weights)
    logits = (rms_norm(x, frozen["final_norm"]) @ frozen["head"]).astype(jnp.float32)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
    return losses.mean(where=batch.get("input_mask"))


@functools.partial(jax.jit, donate_argnums=(0, 1))
def train_step(
    lora: list[Params], opt_state: optax.OptState, frozen: Params, batch: Params
) -> tuple[list[Params], optax.OptState, jax.Array]:
    loss, grads = jax.value_and_grad(loss_fn)(lora, frozen, batch)
    updates, opt_state = optimizer.update(grads, opt_state, lora)
    return optax.apply_updates(lora, updates), opt_state, loss


def example_batch(batch_size: int, length: int, mask: str) -> Params:
    text = jax.random.randint(jax.random.key(1), (batch_size, length + 1), 0, VOCAB)
    index = jnp.broadcast_to(jnp.arange(length), (batch_size, length))
    batch = {"tokens": text[:, :-1], "labels": text[:, 1:]}
    if mask == "causal":
        return batch | {"positions": index}
    if mask == "padded":
        padding = length // 4  # On the left, as a prompt is padded.
        return batch | {"positions": jnp.maximum(index - padding, 0), "input_mask": index >= padding}
    if mask == "packed":
        document, positions = jnp.divmod(index, -(-length // PACKED_DOCUMENTS))
        return batch | {"positions": positions, "segment_ids": document + 1}
    raise ValueError(f'mask must be "causal", "padded" or "packed", not {mask!r}.')


def example_args(
    batch_size: int, length: int = 8192, mask: Literal["causal", "padded", "packed"] = "causal"
) -> tuple[list[Params], optax.OptState, Params, Params]:
    shapes = {
        "query": (WIDTH, QUERY_HEADS * HEAD_WIDTH),
        "key": (WIDTH, KEY_HEADS * HEAD_WIDTH),
        "value": (WIDTH, KEY_HEADS * HEAD_WIDTH),
        "out": (QUERY_HEADS * HEAD_WIDTH, WIDTH),
        "gate": (WIDTH, HIDDEN),
        "up": (WIDTH, HIDDEN),
        "down": (HIDDEN, WIDTH),
    }
    norms = {"attention_norm": WIDTH, "mlp_norm": WIDTH, "query_norm": HEAD_WIDTH, "key_norm": HEAD_WIDTH}
    keys = iter(jax.random.split(jax.random.key(0), 3 * len(shapes) * DEPTH + 2))

    def normal(*shape: int, dtype: Any = jnp.bfloat16) -> jax.Array:
        return 0.02 * jax.random.normal(next(keys), shape, dtype)

    def layer() -> Params:
        scales = {name: jnp.ones(width, jnp.bfloat16) for name, width in norms.items()}
        return scales | {name: normal(*shape) for name, shape in shapes.items()}

    def factors(rows: int, columns: int) -> tuple[jax.Array, jax.Array]:
        return normal(rows, RANK, dtype=jnp.float32), normal(RANK, columns, dtype=jnp.float32)

    frozen = {
        "embedding": normal(VOCAB, WIDTH),
        "layers": [layer() for _ in range(DEPTH)],
        "final_norm": jnp.ones(WIDTH, jnp.bfloat16),
        "head": normal(WIDTH, VOCAB),
    }
    lora = [{name: factors(*shape) for name, shape in shapes.items()} for _ in range(DEPTH)]
    return lora, optimizer.init(lora), frozen, example_batch(batch_size, length, mask)
