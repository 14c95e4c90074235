"""Fine-tuning ViT-L/16 at 384 px in float32. At batch 64 its activations outgrow an 80 GB card."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState

target = "a100-80gb"
batch_size = 64

DEPTH, WIDTH, HEADS, PATCH, RESOLUTION, CLASSES = 24, 1024, 16, 16, 384, 1000


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x += nn.MultiHeadDotProductAttention(HEADS, name="attention")(nn.LayerNorm()(x))
        hidden = nn.gelu(nn.Dense(4 * WIDTH, name="mlp_in")(nn.LayerNorm()(x)))
        return x + nn.Dense(WIDTH, name="mlp_out")(hidden)


class ViT(nn.Module):
    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.Conv(WIDTH, (PATCH, PATCH), PATCH, name="patches")(images).reshape(len(images), -1, WIDTH)
        class_token = self.param("class_token", nn.initializers.zeros, (1, 1, WIDTH))
        x = jnp.concatenate([jnp.tile(class_token, (len(x), 1, 1)), x], axis=1)
        x += self.param("positions", nn.initializers.normal(0.02), x.shape[1:])
        for i in range(DEPTH):
            x = Block(name=f"block_{i}")(x)
        return nn.Dense(CLASSES, name="head")(nn.LayerNorm()(x)[:, 0])


model = ViT()
optimizer = optax.sgd(0.01, momentum=0.9)


@functools.partial(jax.jit, donate_argnums=0)
def train_step(state: TrainState, images: jax.Array, labels: jax.Array) -> tuple[TrainState, jax.Array]:
    def loss_fn(params: optax.Params) -> jax.Array:
        logits = state.apply_fn(params, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), loss


def example_args(batch_size: int) -> tuple[TrainState, jax.Array, jax.Array]:
    images = jax.random.uniform(jax.random.key(1), (batch_size, RESOLUTION, RESOLUTION, 3))
    params = model.init(jax.random.key(0), images[:1])
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optimizer)
    return state, images, jnp.zeros(batch_size, jnp.int32)
