"""A step that no plan can fit, to show what a refusal looks like.

One Dense layer maps a flattened 224 x 224 image to as many features, so its kernel alone takes 9.38 GiB.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

budget = "8GiB"
batch_size = 1

SIDE, HIDDEN, CODE = 224, 512, 20


class Autoencoder(nn.Module):
    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = images.reshape(len(images), SIDE * SIDE)
        x = nn.relu(nn.Dense(SIDE * SIDE, name="encoder_in")(x))
        x = nn.relu(nn.Dense(HIDDEN, name="encoder_hidden")(x))
        x = nn.Dense(CODE, name="code")(x)
        x = nn.relu(nn.Dense(HIDDEN, name="decoder_hidden")(x))
        return nn.Dense(SIDE * SIDE, name="decoder_out")(x).reshape(images.shape)


model = Autoencoder()
optimizer = optax.adam(1e-3)


@jax.jit
def train_step(
    params: optax.Params, opt_state: optax.OptState, images: jax.Array
) -> tuple[optax.Params, optax.OptState, jax.Array]:
    def loss_fn(params: optax.Params) -> jax.Array:
        return optax.squared_error(model.apply(params, images), images).mean()

    loss, grads = jax.value_and_grad(loss_fn)(params)
    updates, opt_state = optimizer.update(grads, opt_state)
    return optax.apply_updates(params, updates), opt_state, loss


def example_args(batch_size: int) -> tuple[optax.Params, optax.OptState, jax.Array]:
    images = jnp.zeros((batch_size, SIDE, SIDE))
    params = model.init(jax.random.key(0), images)
    return params, optimizer.init(params), images
