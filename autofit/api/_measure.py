"""Timing a plan on the attached device."""

import time
from typing import Any

import jax

from autofit.api._apply import on_trial
from autofit.config import Config, copied
from autofit.rewrite import Plan

_RUNS = 3


def seconds_per_step(config: Config, plan: Plan, batch_size: int, donate: Any) -> float:
    """The best of a few runs after a first, each on arguments made for it alone."""
    step = on_trial(config.step(batch_size), plan, donate=donate)

    def run() -> float:
        args = jax.block_until_ready(copied(config.arguments(batch_size)))
        start = time.perf_counter()
        jax.block_until_ready((step(*args), [x for x in jax.tree.leaves(args) if _is_alive(x)]))
        return time.perf_counter() - start

    run()
    return min(run() for _ in range(_RUNS))


def _is_alive(x: Any) -> bool:
    return isinstance(x, jax.Array) and not x.is_deleted()
