"""A 3-D U-Net whose features steer a neural ODE, on one 64 x 496 x 496 scan.

The weights take 2 MiB, one full-resolution activation takes 480 MiB, and there is no batch to split.
"""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState

target = "t4"
batch_size = 1

VOLUME = (64, 496, 496)
WIDTHS = (8, 16, 40, 88)
FEATURES, STEPS = 4, 8


class ConvBlock(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(2):
            x = nn.silu(nn.GroupNorm(4)(nn.Conv(self.width, (3, 3, 3))(x)))
        return x


class UNet(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        skips = []
        for level, width in enumerate(WIDTHS[:-1]):
            skips.append(ConvBlock(width, name=f"down_{level}")(x))
            x = nn.avg_pool(skips[-1], (2, 2, 2), (2, 2, 2))
        x = ConvBlock(WIDTHS[-1], name="middle")(x)
        for level, skip in reversed(list(enumerate(skips))):
            x = nn.ConvTranspose(WIDTHS[level], (2, 2, 2), (2, 2, 2), name=f"grow_{level}")(x)
            x = ConvBlock(WIDTHS[level], name=f"up_{level}")(jnp.concatenate([x, skip], axis=-1))
        return nn.Dense(FEATURES)(x)


class Velocity(nn.Module):
    @nn.compact
    def __call__(self, level_set: jax.Array, features: jax.Array) -> jax.Array:
        hidden = nn.tanh(nn.Conv(8, (3, 3, 3))(jnp.concatenate([level_set, features], axis=-1)))
        return nn.Conv(1, (3, 3, 3))(hidden)


unet, velocity = UNet(), Velocity()
optimizer = optax.adam(1e-3)


def segment(params: dict[str, optax.Params], scan: jax.Array) -> jax.Array:
    """Evolves a level set from zero by the classical Runge-Kutta method. Its sign is the segmentation."""
    features = unet.apply(params["unet"], scan)
    slope = functools.partial(velocity.apply, params["velocity"], features=features)
    dt = 1 / STEPS

    def advance(y: jax.Array, _: None) -> tuple[jax.Array, None]:
        k1 = slope(y)
        k2 = slope(y + dt / 2 * k1)
        k3 = slope(y + dt / 2 * k2)
        k4 = slope(y + dt * k3)
        return y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4), None

    return jax.lax.scan(advance, jnp.zeros_like(scan), length=STEPS)[0]


@functools.partial(jax.jit, donate_argnums=0)
def train_step(state: TrainState, scan: jax.Array, mask: jax.Array) -> tuple[TrainState, jax.Array]:
    def loss_fn(params: dict[str, optax.Params]) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(segment(params, scan), mask).mean()

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), loss


def example_args(batch_size: int) -> tuple[TrainState, jax.Array, jax.Array]:
    unet_key, velocity_key = jax.random.split(jax.random.key(0))
    patch = jnp.zeros((1, 8, 8, 8, 1))
    params = {
        "unet": unet.init(unet_key, patch),
        "velocity": velocity.init(velocity_key, patch, patch.repeat(FEATURES, axis=-1)),
    }
    state = TrainState.create(apply_fn=segment, params=params, tx=optimizer)
    shape = (batch_size, *VOLUME, 1)
    return state, *jax.random.uniform(jax.random.key(1), (2, *shape))
