"""What the command line tells every section."""

import dataclasses
from collections.abc import Sequence

import jax

from autofit import targets
from bench.compiling import HandCache, usable_cores
from bench.results import GIB

# Just under what JAX can use of each device.
BUDGETS = {"h100": 59 * GIB, "tpu-v5e": 15 * GIB}


@dataclasses.dataclass(frozen=True)
class Settings:
    models: list[str]
    tpu_models: list[str]
    rounds: int
    hand_only: bool
    cache: HandCache
    long_targets: Sequence[str] = ("h100",)
    shard_targets: Sequence[str] = ("h100:8",)
    long_rows: Sequence[str] = ()
    sequence_rows: Sequence[str] = ()


def compiled_for(target: str) -> str:
    return f"compiled for {target} with JAX {jax.__version__}, not run"


def run_here() -> str:
    device = jax.devices()[0]
    cores = f" (cores: {usable_cores()})" * (device.platform == "cpu")
    return f"run on {device.device_kind}{cores} with JAX {jax.__version__}"


def why_not(target: str) -> str | None:
    """What is wrong with the compiler that `target` needs, if anything."""
    if target.startswith("cpu"):
        return None
    compiler = targets.tpu_compiler() if target.startswith("tpu") else targets.cuda_compiler()
    return None if compiler.installed else f"{compiler.status}. Try: {compiler.install}"
