"""Llama 3 70B with frozen 4-bit weights and LoRA, both put in by qwix, which this file needs.

The model is written plainly, from the parts of the 8B one. To find the longest sequence:

    autofit search configs/llama3_70b_qlora.py --maximize length
"""

import jax
import jax.numpy as jnp
import optax
import qwix
from flax import nnx
from llama3_8b_lora import HEAD_WIDTH, KEY_HEADS, LORA_SCALE, RANK, VOCAB, attend, optimizer, rms_norm, rotate

target = "h100"
batch_size = 1

WIDTH, HIDDEN = 8192, 28672
WEIGHTS_PER_SCALE = 64


def linear(rows: int, columns: int, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(rows, columns, use_bias=False, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16, rngs=rngs)


class Layer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.attention_norm, self.mlp_norm = (nnx.Param(jnp.ones(WIDTH, jnp.bfloat16)) for _ in range(2))
        self.query, self.out = (linear(WIDTH, WIDTH, rngs) for _ in range(2))
        self.key, self.value = (linear(WIDTH, KEY_HEADS * HEAD_WIDTH, rngs) for _ in range(2))
        self.gate, self.up = (linear(WIDTH, HIDDEN, rngs) for _ in range(2))
        self.down = linear(HIDDEN, WIDTH, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        h, positions = rms_norm(x, self.attention_norm[...]), jnp.arange(x.shape[1])
        query, key, value = (
            f(h).reshape(*x.shape[:2], -1, HEAD_WIDTH) for f in (self.query, self.key, self.value)
        )
        x += self.out(attend(rotate(query, positions), rotate(key, positions), value, positions))
        h = rms_norm(x, self.mlp_norm[...])
        return x + self.down(jax.nn.silu(self.gate(h)) * self.up(h))


class Llama(nnx.Module):
    def __init__(self, depth: int, qtype: str, scanned: bool) -> None:
        def layer(key: jax.Array) -> Layer:
            provider = qwix.LoraProvider(
                module_path=".+",
                rank=RANK,
                alpha=LORA_SCALE * RANK,
                weight_qtype=qtype,
                tile_size=WEIGHTS_PER_SCALE,
            )
            rngs, x = nnx.Rngs(key), jnp.ones((1, 1, WIDTH), jnp.bfloat16)
            return qwix.apply_lora_to_model(Layer(rngs), provider, x, rngs=rngs)

        rngs = nnx.Rngs(0)
        keys = jax.random.split(rngs(), depth)
        self.layers = nnx.vmap(layer)(keys) if scanned else nnx.List(map(layer, keys))
        self.embedding = nnx.Embed(VOCAB, WIDTH, param_dtype=jnp.bfloat16, rngs=rngs)
        self.final_norm, self.head = nnx.Param(jnp.ones(WIDTH, jnp.bfloat16)), linear(WIDTH, VOCAB, rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.embedding(tokens)
        if isinstance(self.layers, Layer):
            x = nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, self.layers)
        else:
            for layer in self.layers:
                x = layer(x)
        return self.head(rms_norm(x, self.final_norm[...])).astype(jnp.float32)


@nnx.jit(donate_argnums=(0, 1))
def train_step(model: Llama, state: nnx.Optimizer, text: jax.Array) -> jax.Array:
    def loss_fn(model: Llama) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(text[:, :-1]), text[:, 1:]).mean()

    loss, grads = nnx.value_and_grad(loss_fn, argnums=nnx.DiffState(0, nnx.LoRAParam))(model)
    state.update(model, grads)
    return loss


def example_args(
    batch_size: int, length: int = 8192, depth: int = 80, qtype: str = "nf4", scanned: bool = True
) -> tuple[Llama, nnx.Optimizer, jax.Array]:
    model = Llama(depth, qtype, scanned)
    text = jax.random.randint(jax.random.key(1), (batch_size, length + 1), 0, VOCAB)
    return model, nnx.Optimizer(model, optimizer, wrt=nnx.LoRAParam), text
