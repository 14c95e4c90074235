"""A bidirectional S5 state-space classifier for long sequences.

BatchNorm in every layer links the examples, so the batch cannot be split and remat has to do the work.
"""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training import train_state

target = "a100-80gb"
batch_size = 600

DEPTH, WIDTH, STATE, LENGTH, CLASSES = 6, 512, 384, 1024, 10
# The eigenvalues come in conjugate pairs, and one of each pair is stored.
MODES = STATE // 2

Affine = tuple[jax.Array, jax.Array]


def compose(first: Affine, second: Affine) -> Affine:
    return second[0] * first[0], second[0] * first[1] + second[1]


class StateSpace(nn.Module):
    def complex_matrix(self, name: str, rows: int, columns: int) -> jax.Array:
        real, imaginary = self.param(name, nn.initializers.normal(rows**-0.5), (2, rows, columns))
        return jax.lax.complex(real, imaginary)

    @nn.compact
    def __call__(self, u: jax.Array) -> jax.Array:
        damping = self.param("damping", nn.initializers.constant(-0.5), (MODES,))
        frequency = self.param("frequency", lambda _: jnp.pi * jnp.arange(MODES))
        log_step = self.param("log_step", lambda _: jnp.log(jnp.geomspace(0.001, 0.1, MODES)))
        eigenvalues = jax.lax.complex(jnp.minimum(damping, -1e-4), frequency)
        decay = jnp.exp(eigenvalues * jnp.exp(log_step))
        b = self.complex_matrix("B", WIDTH, MODES) * (decay - 1) / eigenvalues
        c = self.complex_matrix("C", 2 * MODES, WIDTH)

        def respond(sequence: jax.Array) -> jax.Array:
            terms = jnp.broadcast_to(decay, (LENGTH, MODES)), sequence.astype(b.dtype) @ b
            _, forward = jax.lax.associative_scan(compose, terms)
            _, backward = jax.lax.associative_scan(compose, terms, reverse=True)
            return 2 * (jnp.concatenate([forward, backward], axis=-1) @ c).real

        return jax.vmap(respond)(u) + self.param("D", nn.initializers.normal(1.0), (WIDTH,)) * u


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        drop = nn.Dropout(0.1, broadcast_dims=(1,), deterministic=False)
        y = drop(nn.gelu(StateSpace()(nn.BatchNorm(use_running_average=False, momentum=0.95)(x))))
        return x + drop(y * nn.sigmoid(nn.Dense(WIDTH, name="gate")(y)))


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, pixels: jax.Array) -> jax.Array:
        x = nn.Dense(WIDTH, name="encoder")(pixels)
        for i in range(DEPTH):
            x = Layer(name=f"layer_{i}")(x)
        return nn.Dense(CLASSES, name="head")(x.mean(axis=1))


class TrainState(train_state.TrainState):
    batch_stats: Any


model = Classifier()
optimizer = optax.adamw(1e-3, weight_decay=0.07)


@functools.partial(jax.jit, donate_argnums=0)
def train_step(
    state: TrainState, pixels: jax.Array, labels: jax.Array, key: jax.Array
) -> tuple[TrainState, jax.Array]:
    def loss_fn(params: optax.Params) -> tuple[jax.Array, Any]:
        variables = {"params": params, "batch_stats": state.batch_stats}
        logits, changed = model.apply(variables, pixels, rngs={"dropout": key}, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), changed["batch_stats"]

    (loss, batch_stats), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads, batch_stats=batch_stats), loss


def example_args(batch_size: int) -> tuple[TrainState, jax.Array, jax.Array, jax.Array]:
    key = jax.random.key(0)
    pixels = jax.random.uniform(jax.random.key(1), (batch_size, LENGTH, 1))
    state = TrainState.create(apply_fn=model.apply, tx=optimizer, **model.init(key, pixels[:1]))
    return state, pixels, jnp.zeros(batch_size, jnp.int32), key
