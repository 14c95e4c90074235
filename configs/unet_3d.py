"""A 3-D U-Net with GroupNorm, trained on one whole volume of 256 cubed, as in medical segmentation.

There is no batch to split, and each activation at the top level takes 2 GiB.

    autofit search configs/unet_3d.py --target rtx-3060 --batch-size 1
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

batch_size = 1
WIDTHS, GROUPS, CLASSES = (32, 64, 128, 256), 8, 3
WINDOW, KERNEL = (2, 2, 2), (3, 3, 3)


class Block(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(2):
            x = nn.relu(nn.GroupNorm(GROUPS)(nn.Conv(self.width, KERNEL)(x)))
        return x


class UNet(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        skips = []
        for width in WIDTHS[:-1]:
            skips.append(Block(width)(x))
            x = nn.max_pool(skips[-1], WINDOW, WINDOW)
        x = Block(WIDTHS[-1])(x)
        for skip in reversed(skips):
            width = skip.shape[-1]
            x = Block(width)(jnp.concatenate([skip, nn.ConvTranspose(width, WINDOW, WINDOW)(x)], -1))
        return nn.Conv(CLASSES, (1, 1, 1))(x)


model, optimizer = UNet(), optax.adamw(1e-3)


@jax.jit(donate_argnums=(0, 1))
def train_step(params: Any, state: Any, volume: jax.Array, labels: jax.Array) -> tuple[Any, Any, jax.Array]:
    def loss_fn(params: Any) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, volume), labels).mean()

    loss, grads = jax.value_and_grad(loss_fn)(params)
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss


def example_args(batch_size: int, side: int = 256) -> tuple[Any, ...]:
    volume = jax.random.normal(jax.random.key(0), (batch_size, side, side, side, 1))
    params = model.init(jax.random.key(1), volume[:1, :8, :8, :8])
    return params, optimizer.init(params), volume, (volume[..., 0] > 0.5).astype(jnp.int32)
