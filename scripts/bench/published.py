"""Estimated times against published ones. The steps for GPUs are compiled too, and none is run."""

import csv
import pathlib
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from autofit import graph, targets
from autofit.cost import CostModel
from bench.published_models import Llama, ResNet
from bench.results import Row
from bench.settings import Settings

TABLE = "Estimated against published step time"
PRODUCTS = "Estimated against measured time of one product"
_BASIS = "estimated here, against times that others ran"
_RATES = pathlib.Path(__file__).with_name("matmul_rates.csv")


class Published(NamedTuple):
    """`batch_size` is for each device. A row that is `held_out` had no part in setting any constant."""

    name: str
    model: Llama | ResNet
    target: str
    devices: int
    batch_size: int
    seconds: float
    held_out: bool


_SMALL = Llama(576, 7, 9, 9, 2016, 128_256, 4096, scanned=False)
_7B = Llama(4096, 32, 32, 32, 11_008, 32_000, 4096, "cudnn", "products and attention", scanned=False)
_8B = Llama(4096, 32, 32, 8, 14_336, 128_256, 8192, "splash", "projections on the host")
_70B_2 = Llama(8192, 80, 64, 8, 28_672, 32_000, 4096, "splash", "nothing")
_70B_3 = Llama(8192, 80, 64, 8, 28_672, 128_256, 8192, "splash", "queries, keys and values on the host")
_70B_7X = Llama(8192, 80, 64, 8, 28_672, 128_256, 8192, "splash", "queries, keys, values and attention")
_405B = Llama(
    16_384, 126, 128, 8, 53_248, 128_256, 8192, "splash", "keys and values, and outputs on the host"
)
_MISTRAL = Llama(4096, 32, 32, 8, 14_336, 32_000, 8192, "splash", "projections on the host")
_50 = (3, 4, 6, 3)

# docs/time.md gives each row's source.
ROWS = (
    Published("Llama 100M", _SMALL, "a100-40gb", 4, 1, 0.09, False),
    Published("Llama 100M", _SMALL, "tpu-v3", 8, 1, 0.20, False),
    Published("ResNet-50, f16", ResNet(_50, True, jnp.float16), "a100-40gb", 4, 256, 0.10, False),
    Published("Llama 2 7B", _7B, "h100", 8, 2, 0.721, False),
    Published("Llama 3.1 8B", _8B, "tpu-v6e", 8, 3, 3.443, False),
    Published("ResNet-50, bf16", ResNet(_50, True, jnp.bfloat16), "tpu-v3", 8, 128, 0.127, False),
    Published("Llama 100M", _SMALL, "h100", 4, 1, 0.04, True),
    Published("Llama 100M", _SMALL, "h200", 4, 1, 0.03, True),
    Published("Llama 100M", _SMALL, "b200", 4, 1, 0.02, True),
    Published("ResNet-18, f16", ResNet((2, 2, 2, 2), False, jnp.float16), "a100-40gb", 4, 256, 0.04, True),
    Published("ResNet-34, f16", ResNet(_50, False, jnp.float16), "a100-40gb", 4, 256, 0.06, True),
    Published("ResNet-101, f16", ResNet((3, 4, 23, 3), True, jnp.float16), "a100-40gb", 4, 256, 0.16, True),
    Published("ResNet-200, f16", ResNet((3, 24, 36, 3), True, jnp.float16), "a100-40gb", 4, 256, 0.32, True),
    Published("Llama 2 70B", _70B_2, "tpu-v6e", 256, 4, 17.373, True),
    Published("Llama 3.1 70B", _70B_3, "tpu-v6e", 256, 4, 34.562, True),
    Published("ResNet-50, f32", ResNet(_50, True, jnp.float32), "v100", 8, 64, 0.197, True),
    Published("ResNet-50, f16", ResNet(_50, True, jnp.float16), "v100", 8, 256, 0.248, True),
    Published("Mistral 7B", _MISTRAL, "tpu-v6e", 8, 6, 6.320, True),
    Published("Llama 3.1 70B", _70B_7X, "tpu-7x", 128, 2, 12.38, True),
    Published("Llama 3.1 405B", _405B, "tpu-7x", 512, 3, 97.84, True),
)


def run(settings: Settings) -> Iterator[Row]:
    for row in ROWS:
        seconds = estimate(row)
        figures = {
            "held out": row.held_out,
            "published s": row.seconds,
            "estimated s": seconds,
            "error, %": 100 * (seconds / row.seconds - 1),
        }
        yield Row(TABLE, {"model": row.name, "target": f"{row.target}:{row.devices}"}, figures, _BASIS)
    for chip, target in (("hopper", "h100"), ("b200", "b200")):
        for column, dtype in (("bf16_tflops", "bfloat16"), ("f32_tflops", "float32")):
            errors = sorted(100 * abs(ratio - 1) for ratio in _product_ratios(chip, column, target, dtype))
            figures = {
                "shapes": len(errors),
                "median error, %": statistics.median(errors),
                "9 in 10 within, %": statistics.quantiles(errors, n=10)[-1],
            }
            yield Row(PRODUCTS, {"target": target, "type": dtype}, figures, _BASIS)


def estimate(row: Published) -> float:
    step = row.model.trace(row.devices, row.batch_size)
    return CostModel.of(targets.resolve(row.target)).seconds(step.graph)


def _product_ratios(chip: str, column: str, target: str, dtype: str) -> Iterator[float]:
    cost = CostModel.of(targets.resolve(target))
    for row in csv.DictReader(line for line in _RATES.read_text().splitlines() if not line.startswith("#")):
        if row["chip"] == chip and row[column]:
            batch, m, n, k = (int(row[name]) for name in ("batch", "m", "n", "k"))
            operands = (jax.ShapeDtypeStruct(shape, dtype) for shape in ((batch, m, k), (batch, k, n)))
            measured = 2 * batch * m * n * k / (float(row[column]) * 1e12)
            yield cost.seconds(graph.trace(jax.lax.batch_matmul, *operands)) / measured
