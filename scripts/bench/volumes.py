"""One volume that is too large for a small card."""

from collections.abc import Iterator

import jax

import autofit
from bench.compiling import cold_plan_cache
from bench.long_context import CONFIG, load_model
from bench.results import GIB, Row
from bench.settings import Settings, compiled_for

TARGET = "rtx-3060"


def run(settings: Settings) -> Iterator[Row]:
    if settings.hand_only:
        return
    model = load_model(CONFIG.with_name("unet_3d.py"))
    shapes = jax.eval_shape(lambda: model.example_args(1))
    with cold_plan_cache():
        report = autofit.fit_memory(model.train_step, target=TARGET).tune(*shapes)
    figures = {
        "plan": report.plan.describe(),
        "peak GiB": report.peak_bytes / GIB,
        "budget GiB": report.budget_bytes / GIB,
        "FLOPs against untouched": report.flops / report.untouched_flops,
        "time against untouched": report.slowdown,
        "compiles": report.compiles,
    }
    case = {"model": "3-D U-Net, 256 cubed", "target": TARGET}
    yield Row("One large volume", case, figures, f"{compiled_for(TARGET)}; times are estimated")
