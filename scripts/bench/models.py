"""The benchmark's networks. Each takes the two settings an expert would change by hand: remat and dtype."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp


class Network(nn.Module):
    """A stack of blocks.

    Attributes:
      policy: The name of a `jax.checkpoint_policies` policy to put around every block, or None for no remat.
      dtype: The dtype of the computation. Weights stay in float32.
    """

    depth: int
    width: int
    policy: str | None = None
    dtype: Any = jnp.float32

    def checkpointed(self, block: type[nn.Module], prevent_cse: bool = True) -> type[nn.Module]:
        if self.policy is None:
            return block
        return nn.remat(block, policy=getattr(jax.checkpoint_policies, self.policy), prevent_cse=prevent_cse)


class TransformerBlock(nn.Module):
    heads: int
    dtype: Any
    causal: bool = False
    dropout: float = 0.0

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, None]:
        """Returns the new activations and None, as a `scan` body does."""
        _, length, width = x.shape
        mask = jnp.tri(length, dtype=bool)[None, None] if self.causal else None
        drop = nn.Dropout(self.dropout, deterministic=False)
        attend = nn.MultiHeadDotProductAttention(self.heads, dtype=self.dtype)
        x += drop(attend(nn.LayerNorm(dtype=self.dtype)(x), mask=mask))
        hidden = nn.gelu(nn.Dense(4 * width, dtype=self.dtype)(nn.LayerNorm(dtype=self.dtype)(x)))
        return x + drop(nn.Dense(width, dtype=self.dtype)(hidden)), None


class ViT(Network):
    heads: int = 16
    patch: int = 16
    classes: int = 1000

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.Conv(self.width, (self.patch, self.patch), self.patch, dtype=self.dtype)(images)
        x = x.reshape(len(x), -1, self.width)
        x += self.param("positions", nn.initializers.normal(0.02), x.shape[1:]).astype(self.dtype)
        for i in range(self.depth):
            x, _ = self.checkpointed(TransformerBlock)(self.heads, self.dtype, name=f"block_{i}")(x)
        return nn.Dense(self.classes, dtype=self.dtype)(nn.LayerNorm(dtype=self.dtype)(x.mean(1)))


class Decoder(Network):
    heads: int = 16
    classes: int = 8192
    dropout: float = 0.0
    scanned: bool = False

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(self.classes, self.width, dtype=self.dtype)(tokens)
        x += self.param("positions", nn.initializers.normal(0.02), x.shape[1:]).astype(self.dtype)
        block = self.checkpointed(TransformerBlock, prevent_cse=not self.scanned)
        settings = {"heads": self.heads, "dtype": self.dtype, "causal": True, "dropout": self.dropout}
        if self.scanned:
            rngs = {"params": True, "dropout": True}
            stack = nn.scan(block, variable_axes={"params": 0}, split_rngs=rngs, length=self.depth)
            x, _ = stack(**settings, name="blocks")(x)
        else:
            for i in range(self.depth):
                x, _ = block(**settings, name=f"block_{i}")(x)
        return nn.Dense(self.classes, dtype=self.dtype)(nn.LayerNorm(dtype=self.dtype)(x))


class StateSpaceBlock(nn.Module):
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        # Batch normalisation links the examples, so accumulating by hand would change the result.
        u = jax.nn.standardize(x, axis=(0, 1))
        decay = nn.sigmoid(self.param("decay", nn.initializers.normal(1.0), (width,))).astype(self.dtype)
        terms = jnp.broadcast_to(decay, u.shape), nn.Dense(width, dtype=self.dtype)(u)
        _, states = jax.lax.associative_scan(lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), terms, axis=1)
        y = nn.gelu(nn.Dense(width, dtype=self.dtype)(states))
        return x + y * nn.sigmoid(nn.Dense(width, dtype=self.dtype)(y))


class StateSpaceModel(Network):
    classes: int = 10

    @nn.compact
    def __call__(self, signal: jax.Array) -> jax.Array:
        x = nn.Dense(self.width, dtype=self.dtype)(signal)
        for i in range(self.depth):
            x = self.checkpointed(StateSpaceBlock)(self.dtype, name=f"block_{i}")(x)
        return nn.Dense(self.classes, dtype=self.dtype)(x.mean(1))


class ConvBlock(nn.Module):
    width: int
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(2):
            x = nn.Conv(self.width, (3, 3), dtype=self.dtype)(x)
            x = nn.silu(nn.GroupNorm(4, dtype=self.dtype)(x))
        return x


class UNet(Network):
    """Labels every pixel. It halves the resolution `depth` times, so it has `2 * depth + 1` blocks."""

    classes: int = 8

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        block, skips = self.checkpointed(ConvBlock), []
        for level in range(self.depth):
            skips.append(block(self.width << level, self.dtype, name=f"down_{level}")(x))
            x = nn.avg_pool(skips[-1], (2, 2), (2, 2))
        x = block(self.width << self.depth, self.dtype, name="middle")(x)
        for level in reversed(range(self.depth)):
            x = jnp.concatenate([x.repeat(2, axis=1).repeat(2, axis=2), skips[level]], axis=-1)
            x = block(self.width << level, self.dtype, name=f"up_{level}")(x)
        return nn.Dense(self.classes, dtype=self.dtype)(x)
