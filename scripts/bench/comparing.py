"""How far apart two steps' results are."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from bench.workloads import Batch, State


def gradient(step: Callable[..., Any], state: State, batch: Batch) -> np.ndarray:
    """The flattened gradient that a step applies to an initial state, which is left intact."""
    state, _ = step(jax.device_put(jax.tree.map(np.array, state)), batch)
    return np.concatenate([np.asarray(x, np.float64).ravel() for x in jax.tree.leaves(state.opt_state)])


def relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
