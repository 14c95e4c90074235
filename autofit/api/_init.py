"""`init`: making a model's first weights without running out of memory on the way."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from autofit import _compat as compat
from autofit._base.errors import InputError
from autofit._base.user_code import blaming_user
from autofit.api._fit import Tuner
from autofit.api._in_place import State
from autofit.capture import abstract_arguments
from autofit.planner import Settings
from autofit.runtime import Wrapper

R = TypeVar("R")


def init(
    fn: Callable[..., R], /, *args: Any, budget: int | str = "auto", out_shardings: Any = None, **kwargs: Any
) -> R:
    """Returns `fn(*args, **kwargs)`, computed under `jit` once it is known to fit.

    Run eagerly, an initialiser such as `model.init` also runs the forward pass and holds its activations.

    Args:
      fn: The initialiser.
      budget: Memory per device, as for `fit_memory`.
      out_shardings: Where the results are to live, as for `jax.jit`: usually the state's part of
        `Report.in_shardings`. They are made a part at a time, so state for the host may exceed `budget`.

    Raises:
      DoesNotFitError: If the result cannot fit in `budget`. Nothing has been allocated then.
    """
    settings = Settings(budget)
    # Python numbers are an initialiser's sizes, so only arrays and NNX objects are traced.
    tree: Any
    leaves, tree = jax.tree.flatten((args, kwargs), is_leaf=compat.is_nnx_node)
    traced = {
        i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray) or compat.is_nnx_node(x)
    }

    def initialiser(arguments: dict[int, Any]) -> R:
        args, kwargs = tree.unflatten([arguments.get(i, x) for i, x in enumerate(leaves)])
        return fn(*args, **kwargs)

    initialiser.__name__ = getattr(fn, "__name__", "initialiser")
    if out_shardings is not None:
        if compat.holds_nnx(traced):
            raise InputError(
                f"With out_shardings, {initialiser.__name__} cannot be given an NNX object, whose changes "
                "would be lost. Make it inside the initialiser, as in `lambda: Model(nnx.Rngs(0))`."
            )
        return State(initialiser, traced, out_shardings).made(settings)
    step: Any = initialiser
    if nnx := sys.modules.get("flax.nnx"):
        with blaming_user(initialiser.__name__):
            result = abstract_arguments(lambda: initialiser(nnx.clone(traced)))
        if any(map(compat.is_nnx_node, jax.tree.leaves(result, is_leaf=compat.is_nnx_node))):
            step = nnx.jit(initialiser)  # A module that is returned keeps its shared parts shared.
    return Wrapper(step, Tuner(settings, only_budget=True), is_initialiser=True)(traced)
