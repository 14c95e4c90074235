"""Checks `autofit.fit_tunix` on Tunix's own trainers and models. It downloads nothing, and needs no GPU.

Tunix pins its JAX, so give it an environment of its own:

    pip install google-tunix ".[cuda]"
    python scripts/trainers/with_tunix.py small   # Three steps on the CPU, against the unfitted run.
    python scripts/trainers/with_tunix.py qwen3   # Qwen3 8B with LoRA, compiled for an H100.

It exits with 1 if a check fails.
"""

import os

# Nothing may look for a cloud or report to one. A trainer with no logging options starts no wandb.
os.environ.update(
    JAX_PLATFORMS="cpu",
    JAX_NUM_CPU_DEVICES="2",
    TPU_SKIP_MDS_QUERY="1",
    NO_GCE_CHECK="true",
    WANDB_MODE="disabled",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    ENABLE_ORBAX_PROMETHEUS_TELEMETRY="false",
)

import argparse
import contextlib
import dataclasses
import logging
import pathlib
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import qwix
import tunix
from flax import nnx
from tunix.models.qwen3.model import ModelConfig, Qwen3
from tunix.sft import peft_trainer, utils
from tunix.sft.dpo import dpo_trainer

import autofit

GIB = 2**30
STEPS, ROWS, LENGTH = 3, 4, 256
SMALL = dataclasses.replace(
    ModelConfig.qwen3_8b(),
    num_layers=2,
    vocab_size=512,
    embed_dim=32,
    hidden_dim=64,
    num_heads=4,
    head_dim=8,
    num_kv_heads=2,
)
# As a share of an array's largest entry. It allows for float32 sums' order.
TOLERANCE = 1e-5
ADAPTED = ".*(q_proj|k_proj|v_proj|o_proj|gate_proj|up_proj|down_proj)"
MOST_SECONDS = 7


class Case(NamedTuple):
    is_dpo: bool = False
    has_lora: bool = False
    accumulation: int = 1
    has_mesh: bool = False
    budget: str = "6MiB"


CASES = {
    "sft": Case(),
    "lora": Case(has_lora=True),
    "lora-accumulated": Case(has_lora=True, accumulation=2),
    "lora-on-a-mesh": Case(has_lora=True, has_mesh=True, budget="4MiB"),
    "dpo": Case(is_dpo=True, has_lora=True),
}


def with_lora(model: Qwen3, rank: int) -> Qwen3:
    provider = qwix.LoraProvider(module_path=ADAPTED, rank=rank, alpha=2.0 * rank)
    return qwix.apply_lora_to_model(model, provider, **model.get_model_input(), rngs=nnx.Rngs(1))


def model_input(batch: peft_trainer.TrainingInput) -> dict[str, Any]:
    is_token = batch.input_tokens != 0
    return {
        "input_tokens": batch.input_tokens,
        "input_mask": batch.input_mask,
        "positions": utils.build_positions_from_mask(is_token),
        "attention_mask": utils.make_causal_attn_mask(is_token),
    }


def small_model(case: Case) -> Qwen3:
    """With random weights throughout: Tunix starts its MLPs at zero, which would hide them from the check."""
    model, random = Qwen3(SMALL, rngs=nnx.Rngs(0)), np.random.default_rng(0)
    state = jax.tree.map(lambda x: x + random.normal(0, 0.1, x.shape).astype(x.dtype), nnx.state(model))
    if case.has_mesh:
        mesh = jax.interpreters.pxla.thread_resources.env.physical_mesh
        state = jax.device_put(state, nnx.get_named_sharding(state, mesh))
    nnx.update(model, state)
    return model


def small_batch(case: Case, seed: int) -> Any:
    """Rows of unequal lengths. Prompts are padded on the left, and all else on the right."""
    random = np.random.default_rng(seed)

    def padded(rows: int, length: int, order: int = 1) -> tuple[np.ndarray, np.ndarray]:
        mask = (np.arange(length) < random.integers(length // 2, length, (rows, 1)))[:, ::order]
        return random.integers(1, SMALL.vocab_size, mask.shape, np.int32) * mask, mask

    if not case.is_dpo:
        return peft_trainer.TrainingInput(*padded(ROWS, LENGTH))
    half = ROWS // 2, LENGTH // 2
    return dpo_trainer.TrainingInput(*padded(*half, order=-1), *padded(*half), *padded(*half))


def small_run(case: Case, is_fitted: bool) -> Any:
    """The losses, the weights and the momentum, which shows a gradient's error at its own scale."""
    base = small_model(case)
    model = with_lora(base, 4) if case.has_lora else base
    options = {"eval_every_n_steps": STEPS, "gradient_accumulation_steps": case.accumulation}
    optimizer = optax.sgd(0.1, momentum=0.9)
    if case.is_dpo:
        trainer = tunix.DPOTrainer(model, base, optimizer, tunix.DPOTrainingConfig(beta=0.01, **options))
    else:
        trainer = tunix.PeftTrainer(model, optimizer, tunix.TrainingConfig(**options))
        trainer.with_gen_model_input_fn(model_input)
    if is_fitted:
        autofit.fit_tunix(trainer, case.budget)
    trainer.train([small_batch(case, i) for i in range(STEPS * case.accumulation)], [small_batch(case, 99)])
    losses = {mode: trainer.metrics_logger.get_metric_history("", "loss", mode) for mode in ("train", "eval")}
    assert trainer.train_steps == len(losses["train"]) == STEPS
    return jax.device_get((losses, nnx.state(model, nnx.Param), nnx.state(trainer.optimizer)))


@contextlib.contextmanager
def plans_chosen() -> Iterator[dict[str, str]]:
    """Yields the plan that autofit logs for each step, by the step's name."""
    plans = {}

    def note(record: logging.LogRecord) -> bool:
        if found := re.match(r"autofit: (\w+) on cpu\S*: (.*?), [\d.]+ \w+ of ", record.getMessage()):
            plans[found[1]] = found[2]
        return record.getMessage().startswith("autofit")

    logger = logging.getLogger("absl")
    logger.setLevel(logging.INFO)
    logging.basicConfig(format="%(message)s")
    logger.addFilter(note)
    yield plans
    logger.removeFilter(note)


def difference(want: Any, got: Any) -> float:
    """The worst of the arrays', as a share of the array's largest entry."""
    errors = jax.tree.map(lambda a, b: np.abs(a - b).max() / (np.abs(a).max() or 1), want, got)
    return float(np.max(jax.tree.leaves(errors)))


def check_small(name: str) -> bool:
    if name == "recipe":
        page = (pathlib.Path(__file__).parents[2] / "docs" / "recipes.md").read_text()
        (recipe,) = re.findall(r"(?s)## Tunix\n.*?```python\n(.*?)```", page)
        programs, steps = {re.sub(r"(?m)^autofit\.fit_.*$", "", recipe): {}, recipe: {}}, ["_train_step"]
        with plans_chosen() as plans:
            for program, names in programs.items():
                exec(program, names)
        want, got = (names["weights"] for names in programs.values())
    else:
        case = CASES[name]
        mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 1)), ("fsdp", "tp"))
        with mesh if case.has_mesh else contextlib.nullcontext(), plans_chosen() as plans:
            want, got = small_run(case, False), small_run(case, True)
        steps = ["_train_step", "_eval_step", *["compute_logps"] * case.is_dpo]
    error, is_rewritten = difference(want, got), all(plans.get(s, "untouched") != "untouched" for s in steps)
    holds = error <= TOLERANCE and is_rewritten
    print(f"{'ok' if holds else 'FAILED'} {name}: differs by {error:.1e}, under {plans}")
    return holds


def check_qwen3(length: int, layers: int) -> bool:
    """The trainer holds only shapes, so nothing of the model's size is allocated."""
    config = dataclasses.replace(
        ModelConfig.qwen3_8b(), num_layers=layers, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16
    )
    model = nnx.eval_shape(lambda: with_lora(Qwen3(config, rngs=nnx.Rngs(0)), 16))
    trainer = tunix.PeftTrainer(model, optax.adamw(1e-4), tunix.TrainingConfig(eval_every_n_steps=100))
    trainer.with_gen_model_input_fn(model_input)
    autofit.fit_tunix(trainer, target="h100")
    train, evaluate = trainer.jit_train_and_eval_step()
    batch = peft_trainer.TrainingInput(*(jax.ShapeDtypeStruct((1, length), t) for t in (jnp.int32, bool)))
    weights = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(model))
    holds = True
    for report in train.tune(batch, is_update_step=jnp.array(True)), evaluate.tune(batch):
        for probe in report.probes:
            print(
                f"  {probe.plan.describe()}: {probe.size()}, estimated at {probe.model_bytes / GIB:.1f} GiB"
            )
        memory = next(probe.memory for probe in report.probes if probe.plan == report.plan)
        copies = (memory.arguments + memory.outputs - memory.aliased) / weights
        is_good = bool(report.plan.kernels) and copies < 1.5 and report.seconds <= MOST_SECONDS
        print(
            f"{'ok' if is_good else 'FAILED'} {report.name}: {report.peak_bytes / GIB:.1f} GiB of "
            f"{report.budget_bytes / GIB:.1f} (compiled), with arguments and results of {copies:.2f} times "
            f"the weights, {report.seconds:.2f} s (estimated), {report.compiles} compiles"
        )
        holds &= is_good
    return holds


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    names = [*CASES, "recipe"]
    commands.add_parser("small").add_argument("--cases", nargs="+", choices=names, default=names)
    qwen3 = commands.add_parser("qwen3")
    qwen3.add_argument("--length", type=int, default=32768)
    qwen3.add_argument("--layers", type=int, default=ModelConfig.qwen3_8b().num_layers)
    options = parser.parse_args()
    print(f"Tunix {tunix.__version__} on JAX {jax.__version__}")
    if options.command == "qwen3":
        return int(not check_qwen3(options.length, options.layers))
    return int(not all([check_small(name) for name in options.cases]))


if __name__ == "__main__":
    sys.exit(main())
