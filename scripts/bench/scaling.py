"""How the time to plan remat grows with the number of layers. Nothing is compiled."""

import time
from collections.abc import Iterator

import autofit
from autofit import graph, rewrite
from bench.recipes import make_step
from bench.results import Row
from bench.settings import Settings, run_here
from bench.workloads import LARGE

TABLE = "Planning time by depth"
DEPTHS = (24, 240)


def run(settings: Settings) -> Iterator[Row]:
    if settings.hand_only:
        return
    for depth in DEPTHS:
        workload = LARGE["vit"].with_depth(depth)
        args = workload.shapes(workload.batch_size)
        start = time.process_time()
        traced = graph.trace(make_step(workload), *args)
        middle = time.process_time()
        rewrite.rewrite(traced, autofit.Plan(remat=0.2))
        figures = {"tracing s": middle - start, "planning s": time.process_time() - middle}
        yield Row(TABLE, {"layers": depth}, figures, f"processor time, {run_here()}")
