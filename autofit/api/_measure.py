"""Timing a plan on the attached device."""

import time
from typing import Any

import jax

from autofit.api._apply import on_trial
from autofit.config import Config, copied
from autofit.rewrite import Plan
from autofit.runtime import best_times


def seconds_per_step(config: Config, plan: Plan, batch_size: int, donate: Any) -> float:
    """Each run has arguments of its own. Only those that `example_args` did not make are copied."""
    step = on_trial(config.step(batch_size), plan, donate=donate)

    def run() -> float:
        older = {id(x): x for x in jax.live_arrays()}
        args = copied(config.arguments(batch_size), lambda x: x.copy() if id(x) in older else x)
        jax.block_until_ready(args)
        start = time.perf_counter()
        jax.block_until_ready((step(*args), [x for x in jax.tree.leaves(args) if _is_alive(x)]))
        return time.perf_counter() - start

    return best_times({plan: run})[plan]


def _is_alive(x: Any) -> bool:
    return isinstance(x, jax.Array) and not x.is_deleted()
