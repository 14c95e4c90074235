"""Small train steps with the shapes of real ones."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from helpers import normal


def descent(loss_fn):
    """The step that returns a loss and its gradient."""
    return lambda params, *batch: jax.value_and_grad(loss_fn)(params, *batch)


def mlp(depth=8, rows=256, width=32):
    def loss_fn(params, x):
        for up, down in params:
            x = x + jnp.tanh(x @ up) @ down
        return jnp.mean(x**2)

    params = [
        (normal(width, 4 * width, seed=i) / width, normal(4 * width, width, seed=-i + 99) / width)
        for i in range(depth)
    ]
    return descent(loss_fn), (params, normal(rows, width))


def scanned(depth=12, rows=256, width=32, reverse=False):
    def loss_fn(params, x):
        def layer(x, w):
            x = x + jnp.tanh(x @ w[0]) @ w[1]
            return x, jnp.mean(x**2)

        x, sizes = jax.lax.scan(layer, x, params, reverse=reverse)
        return jnp.mean(x**2) + sizes @ jnp.arange(depth) / depth

    params = normal(depth, width, 4 * width) / width, normal(depth, 4 * width, width, seed=1) / width
    return descent(loss_fn), (params, normal(rows, width))


class Transformer(nn.Module):
    depth: int = 2
    width: int = 32
    vocab: int = 64
    dropout: float = 0.0
    dtype: object = None

    @nn.compact
    def __call__(self, tokens):
        options = {"dtype": self.dtype}
        x = nn.Embed(self.vocab, self.width, **options)(tokens)
        for _ in range(self.depth):
            attend = nn.MultiHeadDotProductAttention(4, use_bias=False, **options)
            x += attend(nn.LayerNorm(**options)(x), mask=nn.make_causal_mask(tokens))
            hidden = nn.gelu(nn.Dense(4 * self.width, **options)(nn.LayerNorm(**options)(x)))
            x += nn.Dropout(self.dropout, deterministic=False)(nn.Dense(self.width, **options)(hidden))
        return nn.Dense(self.vocab, **options)(nn.LayerNorm(**options)(x))


class ConvNet(nn.Module):
    dtype: object = None

    @nn.compact
    def __call__(self, x):
        for _ in range(3):
            x = nn.gelu(nn.GroupNorm(2, dtype=self.dtype)(nn.Conv(8, (3, 3), dtype=self.dtype)(x)))
        return nn.Dense(4, dtype=self.dtype)(x.mean((1, 2)))


def classifier(model, inputs, labels):
    """Returns the step for a Flax model, and its arguments."""

    def loss_fn(params, inputs, labels):
        logits = model.apply(params, inputs, rngs={"dropout": jax.random.key(1)}).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    return descent(loss_fn), (jax.jit(model.init)(jax.random.key(0), inputs), inputs, labels)


def transformer(rows=4, length=16, **options):
    tokens = jax.random.randint(jax.random.key(2), (rows, length + 1), 0, 64)
    return classifier(Transformer(**options), tokens[:, :-1], tokens[:, 1:])


def convnet(**options):
    return classifier(ConvNet(**options), normal(8, 12, 12, 3), jnp.arange(8) % 4)
