"""The on-device check's measurements of fused attention. As in `device_jobs.py`, each is a process."""

import dataclasses
import traceback
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import autofit
from autofit import cost, graph, targets
from autofit.rewrite import attention
from bench.comparing import relative_error
from bench.compiling import compiled_bytes
from bench.device_jobs import Rows, trained

# A kernel's results may be this many times as far from float32's as the untouched step's are.
TIMES_OWN_ERROR = 2
# Values are compared at no more than this, since the untouched step holds all of its scores.
_COMPARED_LENGTH = 2048
_HEADS, _KEY_HEADS, _WIDTH = 8, 2, 128


@dataclasses.dataclass(frozen=True)
class Attention:
    """Causal attention alone, trained on its own queries, keys and values. Padding is on the left."""

    batch_size: int
    length: int
    is_padded: bool

    def numpy_arrays(self, batch_size: int) -> tuple[Any, Any]:
        random, rows = np.random.default_rng(0), (batch_size, self.length)
        *state, direction = (
            random.standard_normal((*rows, heads, _WIDTH), np.float32).astype(jnp.bfloat16)
            for heads in (_HEADS, _KEY_HEADS, _KEY_HEADS, _HEADS)
        )
        is_token = np.broadcast_to(np.arange(self.length) >= self.length // 4, rows)
        return state, (direction, is_token if self.is_padded else None)


def _results(state: Any, batch: Any) -> tuple[jax.Array, ...]:
    """The output, and the three gradients."""
    direction, is_token = batch
    mask = None if is_token is None else is_token[:, None, None]
    output, pull_back = jax.vjp(
        lambda *x: jax.nn.dot_product_attention(*x, mask=mask, is_causal=True), *state
    )
    return output, *pull_back(direction)


def _step(state: Any, batch: Any) -> tuple[Any, jax.Array]:
    output, *gradients = _results(state, batch)
    loss = jnp.mean(output.astype(jnp.float32) * batch[0])
    return [x - gradient / 8 for x, gradient in zip(state, gradients)], loss


def _fused(step: Any, kernel: str, target: str = "auto") -> Any:
    return autofit.apply(jax.jit(step), autofit.Plan(kernels=kernel), target=target)


def row_name(kernel: str, case: Attention) -> str:
    return f"{kernel}, {'padded' if case.is_padded else 'causal'}"


def available() -> dict[str, str]:
    """Each kernel of the attached platform, and why it is missing, if it is."""
    platform = targets.resolve("auto").platform
    return {name: each.why_missing() for name, each in attention.KERNELS.items() if each.platform == platform}


def measured(kernel: str, case: Attention) -> Rows:
    """Its errors, and the real memory and time of both passes."""
    name, args, step = row_name(kernel, case), case.numpy_arrays(case.batch_size), _fused(_step, kernel)
    try:
        rewritten = graph.from_jaxpr(step.trace(*args).jaxpr)
        if [node.params["kernel"] for node in attention.calls(rewritten)] != [kernel] * 2:
            return {name: {"failure": "It was not used for both passes."}}
        row = {
            "compiled_bytes": compiled_bytes(step.lower(*args).compile()),
            "estimated_seconds": cost.CostModel.of(targets.resolve("auto")).seconds(rewritten),
        }
        return {name: row | trained(step, case) | _errors(kernel, case)}
    except Exception as error:
        traceback.print_exc()
        return {name: {"failure": f"{type(error).__name__}: {error}"}}


def _errors(kernel: str, case: Attention) -> dict[str, float]:
    """Distances from float32's results, over the untouched step's."""
    args = dataclasses.replace(case, length=min(case.length, _COMPARED_LENGTH)).numpy_arrays(1)
    wide = jax.tree.map(lambda x: x.astype(np.float32) if x.dtype == jnp.bfloat16 else x, args)
    with jax.default_matmul_precision("highest"):
        exact = jax.jit(_results)(*wide)

    def errors(step: Any) -> np.ndarray:
        pairs = zip(step(*args), exact)
        return np.array([relative_error(np.float64(got), np.float64(want)) for got, want in pairs])

    ratios = errors(_fused(_results, kernel)) / errors(jax.jit(_results))
    return {"output_ratio": float(ratios[0]), "gradient_ratio": float(ratios[1:].max())}


def without_card(kernels: list[str], cases: list[Attention], target: str) -> Rows:
    """What a machine without the device would have been told. There cuDNN is a stand-in."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    rows = {}
    for case in cases:
        args = case.numpy_arrays(case.batch_size)
        for kernel in kernels:
            memory, _ = targets.measure(_fused(_step, kernel, target).lower(*args))
            rows[row_name(kernel, case)] = {"compile_only_bytes": memory.total}
    return rows
