"""Models whose state fills the card, or outgrows it."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import optax

import autofit
from bench.compiling import cold_plan_cache
from bench.long_context import CONFIG, load_model
from bench.results import GIB, Row
from bench.settings import Settings, compiled_for

TABLE = "Large models"
OFFLOADING = {"placement": "allow-offload", "host_budget": "1TiB"}
# The shipped decoder at other sizes. Llama 3 8B has 32 such layers, and the narrow one is 3B at 28.
NARROW = {"WIDTH": 3072, "HIDDEN": 8192, "VOCAB": 32000, "QUERY_HEADS": 24}
LLAMA = {"WIDTH": 4096, "HIDDEN": 14336, "VOCAB": 128256, "QUERY_HEADS": 32}


def run(settings: Settings) -> Iterator[Row]:
    """What fits with every argument left on the device."""
    for target in () if settings.hand_only else settings.long_targets:
        unclipped = decoder(NARROW | {"optimizer": optax.adamw(1e-4)}, length=1024, depth=28)
        yield _row("Adam, the most layers", unclipped, 1, target, maximize="depth", placement="keep")
        yield _row("3B, clipped", decoder(NARROW, length=2048, depth=28), 32, target, placement="keep")


def run_offloading(settings: Settings) -> Iterator[Row]:
    for target in () if settings.hand_only else settings.long_targets:
        yield _row("32B, clipped", decoder({}), 4, target, **OFFLOADING)
        yield _row("Llama 3 8B, LoRA, the longest", load_model(), 1, target, maximize="length", **OFFLOADING)
        trained = decoder(LLAMA, depth=32)
        yield _row(
            "Llama 3 8B, all weights, the longest", trained, 1, target, maximize="length", **OFFLOADING
        )


def decoder(constants: dict[str, Any], **sizes: int) -> Any:
    model = load_model(CONFIG.with_name("decoder_32b.py"))
    vars(model).update(constants)
    return with_sizes(model, **sizes)


def with_sizes(model: Any, **sizes: int) -> Any:
    example_args: Callable[..., Any] = model.example_args
    model.example_args = functools.partial(example_args, **sizes)
    return model


def _row(case: str, model: Any, batch_size: int, target: str, **settings: Any) -> Row:
    with cold_plan_cache():
        if "maximize" in settings:
            report = autofit.search(model, target=target, batch_size=batch_size, **settings)
        else:
            shapes = jax.eval_shape(lambda: model.example_args(batch_size))
            report = autofit.fit_memory(target=target, **settings)(model.train_step).tune(*shapes)
    trained = jax.eval_shape(lambda: model.example_args(batch_size, **report.maximized))[0]
    figures = {
        **report.maximized,
        "billions trained": sum(x.size for x in jax.tree.leaves(trained)) / 1e9,
        "plan": report.plan.describe(),
        "peak GiB": report.peak_bytes / GIB,
        "host GiB": report.host_bytes / GIB,
        "estimated s": report.seconds,
        "against untouched": report.slowdown,
        "compiles": report.compiles,
    }
    return Row(
        TABLE, {"model": case, "target": target}, figures, f"{compiled_for(target)}; times are estimated"
    )
