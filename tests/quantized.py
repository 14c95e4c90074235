"""A small NNX model that qwix gives quantized weights and LoRA."""

import jax
import jax.numpy as jnp
import qwix
from flax import nnx


class Block(nnx.Module):
    def __init__(self, width, hidden, rngs):
        self.up = nnx.Linear(width, hidden, use_bias=False, rngs=rngs)
        self.down = nnx.Linear(hidden, width, use_bias=False, rngs=rngs)

    def __call__(self, x):
        return x + self.down(jnp.tanh(self.up(x)))


class Model(nnx.Module):
    def __init__(self, depth, width, hidden, form, rngs):
        self.form = form
        if form == "scanned":
            self.blocks = nnx.vmap(lambda key: Block(width, hidden, nnx.Rngs(key)))(
                jax.random.split(rngs(), depth)
            )
        else:
            self.blocks = nnx.List([Block(width, hidden, rngs) for _ in range(depth)])

    def __call__(self, x):
        if self.form == "scanned":
            return nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)(x, self.blocks)
        for block in self.blocks:
            x = (nnx.remat(Block.__call__) if self.form == "checkpointed" else Block.__call__)(block, x)
        return x


def with_qlora(form, qtype, tile_size, depth, width, hidden):
    def adapted(module):
        provider = qwix.LoraProvider(
            rank=2,
            alpha=2.0,
            weight_qtype=qtype,
            tile_size=tile_size,
            lora_b_initializer=nnx.initializers.normal(),
        )
        return qwix.apply_lora_to_model(module, provider, jnp.ones((1, width)), rngs=nnx.Rngs(1))

    model = Model(depth, width, hidden, form, nnx.Rngs(0))
    if form == "scanned":
        model.blocks = nnx.vmap(adapted)(model.blocks)
        return model
    return adapted(model)


@nnx.jit
def gradients(model, x):
    return nnx.grad(lambda model: jnp.mean(model(x) ** 2), argnums=nnx.DiffState(0, nnx.LoRAParam))(model)
