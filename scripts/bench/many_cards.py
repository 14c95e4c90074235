"""One long sequence on several cards, with no mesh code. Each model is the Llama 3 config, resized."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import autofit
from bench.long_context import load_model
from bench.results import Row
from bench.settings import Settings, compiled_for
from bench.sharding import largest_collective
from bench.tuning import plan_figures

TABLE = "One long sequence on several cards"
_SIZES_OF_70B = {"DEPTH": 80, "WIDTH": 8192, "HIDDEN": 28672, "QUERY_HEADS": 64}


class Case(NamedTuple):
    length: int
    offloads: bool = False
    trains_all: bool = False
    is_70b: bool = False


CASES = {
    "131072": Case(131_072),
    "1048576": Case(1_048_576),
    "4194304-offload": Case(4_194_304, offloads=True),
    "262144-all-weights": Case(262_144, trains_all=True),
    "131072-70b": Case(131_072, is_70b=True),
}


def run(settings: Settings) -> Iterator[Row]:
    for target in settings.shard_targets:
        for name in settings.sequence_rows:
            basis = f"{compiled_for(target)}; times and cuDNN's workspace are estimated"
            yield Row(TABLE, {"target": target, "row": name}, _fitted(target, CASES[name]), basis)


def _fitted(target: str, case: Case) -> dict[str, Any]:
    model = load_model()
    vars(model).update(_SIZES_OF_70B if case.is_70b else {})
    step, make_args = _with_all_weights(model) if case.trains_all else (model.train_step, model.example_args)
    args = jax.eval_shape(lambda: make_args(1, case.length))
    allowed: Any = (
        {"placement": "allow-any", "host_budget": "2TiB"} if case.offloads else {"placement": "allow-shard"}
    )
    fitted = autofit.fit_memory(target=target, **allowed)(step)
    figures = plan_figures(lambda: fitted.tune(*args))
    if not figures["fits"]:
        return figures
    size, arrays = largest_collective(fitted.lower(*args).compile().as_text())
    return figures | {
        "largest collective": arrays,
        "of a layer's input": size / (case.length * model.WIDTH * jnp.bfloat16.dtype.itemsize),
    }


def _with_all_weights(model: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The step and its arguments, with float32 weights that are cast to bf16, and Adam's state for each."""

    def loss_fn(params: Any, batch: Any) -> jax.Array:
        return model.loss_fn(*jax.tree.map(lambda w: w.astype(jnp.bfloat16), params), batch)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def train_step(params: Any, opt_state: Any, batch: Any) -> Any:
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        updates, opt_state = model.optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    def make_args(batch_size: int, length: int) -> Any:
        lora, _, frozen, batch = model.example_args(batch_size, length)
        params = jax.tree.map(lambda w: w.astype(jnp.float32), (lora, frozen))
        return params, model.optimizer.init(params), batch

    return train_step, make_args
