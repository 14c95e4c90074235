"""LoRA on one long sequence: autofit on the unedited step, against an expert with the same fused kernel.

The expert calls cuDNN's attention, as autofit does on a GPU. It has remat per layer, and takes the
MLP and the loss in whichever chunks are fastest and fit. Both are priced by one time model.
"""

import functools
import importlib.util
import itertools
import pathlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import autofit
from autofit import _compat as compat
from autofit import graph, planner, targets
from autofit.cost import CostModel
from bench import secant
from bench.chunks import Chunks, in_chunks
from bench.compiling import tree_bytes
from bench.results import GIB, Row
from bench.settings import Settings, compiled_for
from bench.tuning import plan_figures

CONFIG = pathlib.Path(__file__).parents[2] / "configs" / "llama3_8b_lora.py"
TABLE = "LoRA on one long sequence"
EXPERT, AUTOFIT = "expert", "autofit"

_CHUNK_ROWS = (None, 16_384, 4096, 1024)
_LEANEST = Chunks(mlp_rows=_CHUNK_ROWS[-1], loss_rows=_CHUNK_ROWS[-1])
# Where nothing fits, the expert is still timed, in the fastest chunks within this factor of its least memory.
_NEARLY_LEANEST = 1.03
_LENGTH_STEP = 4096


class Case(NamedTuple):
    """With no `length`, the longest that fits. With a `mask`, the model is Qwen3 8B, and else Llama 3 8B."""

    length: int | None
    offloads: bool = False
    has_expert: bool = True
    mask: str | None = None


CASES = {
    "8192": Case(8192),
    "32768": Case(32_768),
    "131072": Case(131_072),
    "131072-offload": Case(131_072, offloads=True),
    "longest": Case(None),
    "524288-offload": Case(524_288, offloads=True, has_expert=False),
    **{f"qwen3-{mask}": Case(32_768, has_expert=False, mask=mask) for mask in ("causal", "padded", "packed")},
}


def run(settings: Settings) -> Iterator[Row]:
    for target, name in itertools.product(settings.long_targets, settings.long_rows):
        case, basis = CASES[name], f"{compiled_for(target)}; times and cuDNN's workspace are estimated"
        model = load_model(CONFIG.with_name("qwen3_8b_lora.py") if case.mask else CONFIG)
        where = {"target": target, "row": name}
        if case.has_expert and targets.resolve(target).platform == "gpu":
            expert = Expert(settings, model, target)
            yield Row(TABLE, where | {"step": EXPERT}, expert.at(case.length or expert.longest()), basis)
        if not settings.hand_only:
            yield Row(TABLE, where | {"step": AUTOFIT}, _fitted(model, target, case), basis)


def _fitted(model: Any, target: str, case: Case) -> dict[str, Any]:
    placement: Any = {"placement": "allow-offload", "host_budget": "1TiB"} if case.offloads else {}
    if case.length is None:
        return plan_figures(lambda: autofit.search(model, target=target, maximize="length", **placement))
    args = _shapes(model, case.length, **({"mask": case.mask} if case.mask else {}))
    fitted = autofit.fit_memory(target=target, **placement)(model.train_step)
    return {"tokens": case.length} | plan_figures(lambda: fitted.tune(*args))


def _shapes(model: Any, length: int, **options: str) -> Any:
    return jax.eval_shape(lambda: model.example_args(1, length, **options))


class Expert:
    """The step by hand, within the budget that autofit has by default."""

    def __init__(self, settings: Settings, model: Any, target: str) -> None:
        self._cache, self._model, self._target = settings.cache, model, target
        self._cost = CostModel.of(targets.resolve(target))
        self._budget = planner.Settings().allowance(targets.resolve(target)).bytes

    def longest(self) -> int:
        def peak_at(steps: int) -> int:
            return self._peak(_LEANEST, steps * _LENGTH_STEP)

        weights = tree_bytes(_shapes(self._model, 1))
        return _LENGTH_STEP * secant.largest_batch(peak_at, self._budget, 32, weights, tolerance=0).batch_size

    def at(self, length: int) -> dict[str, Any]:
        """Chunks are compiled from the fastest, unless estimated to need twice the room that is left."""
        args, least = _shapes(self._model, length), self._peak(_LEANEST, length)
        limit = self._budget if least <= self._budget else _NEARLY_LEANEST * least
        sizes = [rows for rows in _CHUNK_ROWS if rows is None or (rows < length and length % rows == 0)]
        graphs = {
            chunks: graph.trace(by_hand(self._model, chunks), *args)
            for chunks in (Chunks(mlp_rows=mlp, loss_rows=loss) for mlp in sizes for loss in sizes)
        }
        most = self._cost.working_bytes(graphs[_LEANEST]) + 2 * (limit - least)
        likely = [chunks for chunks in graphs if self._cost.working_bytes(graphs[chunks]) <= most]
        likely.sort(key=lambda chunks: self._cost.seconds(graphs[chunks]))
        chunks = next(chunks for chunks in likely if self._peak(chunks, length) <= limit)
        peak = self._peak(chunks, length)
        return {
            "tokens": length,
            "plan": str(chunks) or "no chunks",
            "peak GiB": peak / GIB,
            "fits": peak <= self._budget,
            "estimated s": self._cost.seconds(graphs[chunks]),
        }

    def _peak(self, chunks: Chunks, length: int) -> int:
        return self._cache.peak_bytes(
            self._target, by_hand(self._model, chunks), _shapes(self._model, length)
        )


def load_model(path: pathlib.Path = CONFIG) -> Any:
    """A config, as a module of its own whose sizes may be changed."""
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None and spec.loader is not None
    model = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(model)
    return model


def by_hand(model: Any, chunks: Chunks, implementation: Any = "cudnn") -> Callable[..., Any]:
    """The Llama 3 config's step with a fused kernel, remat per layer, and the MLP and loss in chunks."""

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def layer(x: jax.Array, weights: Any) -> tuple[jax.Array, None]:
        projected = model.project(x, weights, jnp.arange(x.shape[1]))
        mixed = jax.nn.dot_product_attention(*projected, is_causal=True, implementation=implementation)
        x += model.dense(mixed.reshape(*x.shape[:2], -1), weights, "out")
        return x + in_chunks(chunks.mlp_rows, lambda rows: model.feed_forward(rows, weights), x), None

    def loss_fn(lora: Any, frozen: Any, batch: Any) -> jax.Array:
        x, _ = jax.lax.scan(layer, frozen["embedding"][batch["tokens"]], frozen["layers"] | {"lora": lora})
        losses = functools.partial(model.token_losses, frozen=frozen)
        return in_chunks(chunks.loss_rows, losses, x, batch["labels"]).mean()

    def train_step(lora: Any, opt_state: Any, frozen: Any, batch: Any) -> Any:
        with compat.assuming_cudnn():
            loss, grads = jax.value_and_grad(loss_fn)(lora, frozen, batch)
        updates, opt_state = model.optimizer.update(grads, opt_state, lora)
        return optax.apply_updates(lora, updates), opt_state, loss

    return jax.jit(train_step, donate_argnums=(0, 1))
