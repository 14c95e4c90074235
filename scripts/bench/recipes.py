"""Train steps as an expert would write them: untouched, with per-block remat, accumulated, or in bf16."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from bench.workloads import OPTIMIZER, Batch, State, Workload

POLICIES = ("nothing_saveable", "dots_with_no_batch_dims_saveable", "dots_saveable")


@dataclasses.dataclass(frozen=True)
class Recipe:
    policy: str | None = None
    slices: int = 1
    optax_microbatch: bool = False
    bf16: bool = False

    def __str__(self) -> str:
        parts = []
        if self.policy:
            parts.append(f"nn.remat {self.policy}")
        if self.slices > 1:
            parts.append(f"{'optax.microbatch' if self.optax_microbatch else 'scan'} x{self.slices}")
        if self.bf16:
            parts.append("dtype=bfloat16")
        return " + ".join(parts) or "untouched"


UNTOUCHED = Recipe()
PER_BLOCK = Recipe("nothing_saveable")


def make_step(workload: Workload, recipe: Recipe = UNTOUCHED) -> Callable[..., Any]:
    """Returns a jitted `(state, batch) -> (state, loss)` that donates its state."""
    network = workload.network.clone(policy=recipe.policy, dtype=jnp.bfloat16 if recipe.bf16 else jnp.float32)

    @functools.partial(jax.jit, donate_argnums=0)
    def train_step(state: State, batch: Batch) -> tuple[State, jax.Array]:
        count = batch["mask"].sum() if workload.padded else batch["labels"].size

        @jax.value_and_grad
        def share(params: Any, rows: Batch, key: jax.Array) -> jax.Array:
            logits = network.apply(params, rows["inputs"], rngs={"dropout": key}).astype(jnp.float32)
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, rows["labels"])
            return (losses * rows["mask"] if workload.padded else losses).sum() / count

        key = jax.random.fold_in(jax.random.key(0), state.step)
        loss, grads = _sum_over_slices(functools.partial(share, state.params), batch, key, recipe)
        updates, opt_state = OPTIMIZER.update(grads, state.opt_state)
        return State(optax.apply_updates(state.params, updates), opt_state, state.step + 1), loss

    return train_step


def _sum_over_slices(
    fn: Callable[[Batch, jax.Array], Any], batch: Batch, key: jax.Array, recipe: Recipe
) -> Any:
    if recipe.slices == 1:
        return fn(batch, key)
    rows = len(batch["labels"]) // recipe.slices
    if recipe.optax_microbatch:
        return optax.microbatch(lambda piece: fn(piece, key), 0, rows)(batch)

    def add(total: Any, piece: tuple[Batch, jax.Array]) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, fn(*piece)), None

    pieces = jax.tree.map(lambda x: x.reshape(recipe.slices, rows, *x.shape[1:]), batch)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(fn, batch, key))
    return jax.lax.scan(add, zeros, (pieces, jax.random.split(key, recipe.slices)))[0]
