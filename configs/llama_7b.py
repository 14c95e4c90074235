"""A 7B Llama-style decoder with scanned layers, computed in bf16 from float32 weights.

The weights, the optimizer state and the batch are sharded over every device there is, so the same file
serves `--target h100:8` and `--target tpu-v5e:64`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

target = "h100:8"
batch_size = 64

DEPTH, WIDTH, HEADS, HIDDEN, LENGTH, VOCAB = 32, 4096, 32, 11008, 2048, 32000
HEAD_WIDTH = WIDTH // HEADS

Params = dict[str, Any]

mesh = Mesh(np.array(jax.devices()), ("fsdp",))
rows = NamedSharding(mesh, PartitionSpec("fsdp"))
optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4, b2=0.95, weight_decay=0.1))


def by_rows(x: jax.Array) -> jax.Array:
    return jax.lax.with_sharding_constraint(x, rows)


def dense(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return by_rows(x @ kernel.astype(x.dtype))


def rms_norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + 1e-5) * scale).astype(x.dtype)


def rotate(x: jax.Array) -> jax.Array:
    """Applies rotary position embeddings to a (batch, length, heads, head width) array."""
    angles = jnp.arange(LENGTH)[:, None, None] * 10000 ** (-jnp.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def attention(x: jax.Array, weights: Params) -> jax.Array:
    heads = (len(x), LENGTH, HEADS, HEAD_WIDTH)
    query, key, value = (dense(x, weights[name]).reshape(heads) for name in ("query", "key", "value"))
    scores = by_rows(jnp.einsum("bqhd,bkhd->bhqk", rotate(query), rotate(key))).astype(jnp.float32)
    scores = jnp.where(jnp.tri(LENGTH, dtype=bool), scores * HEAD_WIDTH**-0.5, -1e30)
    mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(x.dtype), value)
    return dense(by_rows(mixed).reshape(x.shape), weights["out"])


def layer(x: jax.Array, weights: Params) -> tuple[jax.Array, None]:
    x += attention(rms_norm(x, weights["attention_norm"]), weights)
    h = rms_norm(x, weights["mlp_norm"])
    x += dense(jax.nn.silu(dense(h, weights["gate"])) * dense(h, weights["up"]), weights["down"])
    return by_rows(x), None


def loss_fn(params: Params, tokens: jax.Array) -> jax.Array:
    x = by_rows(params["embedding"].astype(jnp.bfloat16)[tokens[:, :-1]])
    x, _ = jax.lax.scan(layer, x, params["layers"])
    logits = dense(rms_norm(x, params["final_norm"]), params["head"]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def init_state() -> tuple[Params, optax.OptState]:
    keys = iter(jax.random.split(jax.random.key(0), 9))

    def normal(*shape: int) -> jax.Array:
        return 0.02 * jax.random.normal(next(keys), shape)

    layers = {name: normal(DEPTH, WIDTH, WIDTH) for name in ("query", "key", "value", "out")}
    layers |= {name: normal(DEPTH, WIDTH, HIDDEN) for name in ("gate", "up")}
    layers |= {name: jnp.ones((DEPTH, WIDTH)) for name in ("attention_norm", "mlp_norm")}
    params = {
        "embedding": normal(VOCAB, WIDTH),
        "layers": layers | {"down": normal(DEPTH, HIDDEN, WIDTH)},
        "final_norm": jnp.ones(WIDTH),
        "head": normal(WIDTH, VOCAB),
    }
    return params, optimizer.init(params)


def shard_model_axis(array: jax.ShapeDtypeStruct) -> NamedSharding:
    """Splits a weight along its axis of size WIDTH. Scalars are replicated."""
    spec = [None] * array.shape.index(WIDTH) + ["fsdp"] if array.ndim else []
    return NamedSharding(mesh, PartitionSpec(*spec))


state_shardings = jax.tree.map(shard_model_axis, jax.eval_shape(init_state))


@functools.partial(
    jax.jit,
    in_shardings=(*state_shardings, rows),
    out_shardings=(*state_shardings, None),
    donate_argnums=(0, 1),
)
def train_step(
    params: Params, opt_state: optax.OptState, tokens: jax.Array
) -> tuple[Params, optax.OptState, jax.Array]:
    loss, grads = jax.value_and_grad(loss_fn)(params, tokens)
    updates, opt_state = optimizer.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, loss


def example_args(batch_size: int) -> tuple[Params, optax.OptState, jax.Array]:
    params, opt_state = jax.jit(init_state, out_shardings=state_shardings)()
    tokens = jax.random.randint(jax.random.key(1), (batch_size, LENGTH + 1), 0, VOCAB)
    return params, opt_state, jax.device_put(tokens, rows)
