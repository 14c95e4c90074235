"""`fit_tunix`: `fit_memory` for each step that one of Tunix's trainers runs.

Tunix jits its steps in a method, and a DPO trainer runs its reference model through a function that the train
step calls too. Each step also runs beside arrays of the trainer's that it is not given, and so cannot count.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax

from autofit import _compat as compat
from autofit._base.errors import InputError
from autofit._base.units import parse_reserve
from autofit.api._fit import fit_memory
from autofit.graph import is_on_host

# These name the arguments of the train step.
_FOR_TRAINING = ("donate", "batch_axes")


def fit_tunix(trainer: Any, budget: int | str = "auto", **settings: Any) -> None:
    """Makes the train step, the evaluation step and any reference model's pass of a Tunix trainer fit.

    Call it before `trainer.train`. A second call replaces the settings of the first.

    Args:
      trainer: A `PeftTrainer`, or a subclass such as `DPOTrainer`. It is changed in place.
      budget: As for `fit_memory`. It covers the trainer's models and optimizer, whichever step runs.
      **settings: Any other setting of `fit_memory`. `donate` and `batch_axes` are for the train step.
    """
    sft = sys.modules.get("tunix.sft.peft_trainer")
    if sft is None or not isinstance(trainer, sft.PeftTrainer):
        raise InputError(
            f"fit_tunix takes a PeftTrainer, not a {type(trainer).__name__}. For a step, use fit_memory."
        )
    fit_memory(budget, **settings)  # A bad setting is refused now.
    beside = {name: value for name, value in settings.items() if name not in _FOR_TRAINING}

    def fitted(step: Callable[..., Any], given: Sequence[Any], settings: dict[str, Any]) -> Any:
        reserve = parse_reserve(settings.get("reserve", 0)) + _bytes_beside(trainer, given)
        return fit_memory(step, budget, **settings | {"reserve": f"{reserve}B"})

    @functools.lru_cache(maxsize=1)  # Tunix keeps its steps until the loss changes.
    def fitted_steps(train: Callable[..., Any], evaluate: Callable[..., Any]) -> tuple[Any, Any]:
        state = [trainer.model, trainer.optimizer, trainer.grad_accumulator]
        return fitted(train, state, settings), fitted(evaluate, [trainer.model], beside)

    def jit_train_and_eval_step(skip_jit: bool = False, cache_nnx_graph: bool = False) -> tuple[Any, Any]:
        steps = type(trainer).jit_train_and_eval_step(trainer, skip_jit, cache_nnx_graph)
        return steps if skip_jit else fitted_steps(*steps)

    trainer.jit_train_and_eval_step = jit_train_and_eval_step
    dpo = sys.modules.get("tunix.sft.dpo.dpo_trainer")
    if dpo and isinstance(trainer, dpo.DPOTrainer):
        _fit_reference(trainer, dpo, lambda step: fitted(step, [trainer.ref_model], beside))


def _fit_reference(trainer: Any, module: Any, fit: Callable[[Any], Any]) -> None:
    """The function is replaced only while inputs are prepared, so that the steps see the plain one."""
    fitted = functools.cache(fit)

    def prepare_inputs(inputs: Any) -> Any:
        plain = module.compute_logps
        module.compute_logps = fitted(plain)
        try:
            return type(trainer)._prepare_inputs(trainer, inputs)
        finally:
            module.compute_logps = plain

    trainer._prepare_inputs = prepare_inputs


def _bytes_beside(trainer: Any, given: Sequence[Any]) -> int:
    """What each device holds of the trainer's NNX objects, less the arrays that those `given` have too."""
    held = jax.tree.leaves(list(filter(compat.is_nnx_node, vars(trainer).values())))
    shared = set(map(id, jax.tree.leaves(given)))
    others = {id(x): x for x in held if compat.is_concrete(x) and id(x) not in shared}.values()
    on_device = (x for x in others if not is_on_host(x.sharding))
    return sum(compat.array_bytes(x.sharding.shard_shape(x.shape), x.dtype) for x in on_device)
