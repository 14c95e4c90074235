"""The two passes of each library's attention kernel, apart. Their public functions hide the statistics."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp

from autofit._compat._cudnn import assuming_cudnn
from autofit._compat._private import Private

Arrays = Sequence[Any]

_cudnn = Private("cudnn.fused_attention_stablehlo", "call cuDNN's attention")
_core = Private("core", "fuse attention on a mesh with explicit axes")


def sharding_type_error() -> type[Exception]:
    return _core.ShardingTypeError


def cudnn(
    operands: Arrays,
    scale: float,
    is_causal: bool,
    window: int | None,
    saved: Arrays = (),
    gives_bias: bool = False,
) -> Arrays:
    """On one device's query, key, value, and bias or None.

    Given the statistics, the output and its cotangent, it runs backward. JAX's own rule for that gives every
    bias a gradient, which takes as much memory as the scores.
    """
    (*arrays, bias), unused = operands, jnp.zeros(0, operands[0].dtype)
    arrays += [unused if bias is None else bias, *[unused] * 6]  # Lengths, offsets and page tables.
    params = {
        "scale": scale,
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (bias is not None, gives_bias),
        "mask_type": _cudnn.MaskType.CAUSAL if is_causal else _cudnn.MaskType.NO_MASK,
        "layout": _cudnn.AttentionLayout.BTNH.value,
        "sliding_window_length": window,
    }
    if "score_mod" in inspect.signature(_cudnn.dot_product_attention).parameters:  # New in 0.11 or 0.12.
        params |= {"score_mod_name": None, "score_mod_jaxpr": None}
    with assuming_cudnn():
        if saved:
            return _cudnn._dot_product_attention_bwd_p.bind(*arrays, *saved, **params)
        return _cudnn._dot_product_attention_fwd_p.bind(*arrays, **params, is_training=True)


@functools.cache
def why_no_tokamax() -> str:
    try:
        with _mosaic(is_emulated=False):
            return ""
    except Exception as error:  # A release for another JAX fails in many ways.
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == "tokamax"
        return "tokamax is not installed" if is_absent else f"tokamax fails to load ({error})"


@contextlib.contextmanager
def _mosaic(is_emulated: bool) -> Iterator[tuple[Any, Any]]:
    """Both passes. With its tuned settings ignored, it is one kernel on every machine, and logs no misses."""
    from tokamax._src import config
    from tokamax._src.ops.attention import api, base

    forward = api.IMPLEMENTATIONS["xla" if is_emulated else "mosaic_gpu"]
    with config.ignore_autotuning_cache(True):
        yield forward, forward.vjp or base.DotProductAttentionVjp()


def tokamax_mask(*args: Any, **parts: Any) -> Any:
    from tokamax._src.ops.attention import base

    return base.Mask(*args, **parts)


def mosaic_forward(operands: Arrays, keywords: dict[str, Any], is_emulated: bool) -> Arrays:
    with _mosaic(is_emulated) as (forward, _):
        output, (largest, total) = forward(*operands, **keywords, return_residuals=True)
    return output, largest + jnp.log(total)


def mosaic_backward(operands: Arrays, keywords: dict[str, Any], saved: Arrays, is_emulated: bool) -> Arrays:
    statistics, output, cotangent = saved
    with _mosaic(is_emulated) as (forward, backward):
        bound = forward.bind(*operands, **keywords).kwargs
        found = backward((statistics, jnp.ones_like(statistics)), output, cotangent, *operands, **bound)
    return [found[name] for name in ("q", "k", "v", "bias")]


def splash(
    shape: Sequence[int], window: Sequence[int | None], block: int, cap: float | None, is_emulated: bool
) -> Callable[..., Arrays]:
    """For one example, with the heads first. Given its own results and a cotangent, it runs backward."""
    from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as kernels
    from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_mask as masks

    heads, *lengths = shape
    mask = masks.FullMask(tuple(lengths))  # type: ignore[arg-type]
    if any(side is not None for side in window):
        mask = masks.LocalMask(tuple(lengths), tuple(window), 0)  # type: ignore[arg-type, assignment]
    kernel = kernels.make_splash_mha_single_device(
        masks.MultiHeadMask([mask] * heads),
        block_sizes=kernels.BlockSizes(*[block] * 8),  # type: ignore[arg-type]
        attn_logits_soft_cap=cap,
        save_residuals=True,
        interpret=is_emulated,
    )

    def run(ids: Arrays, query: Any, key: Any, value: Any, *saved: Any) -> Arrays:
        segments = kernels.SegmentIds(*ids) if ids else None
        if not saved:
            output, (statistics,) = kernel(query, key, value, segments)
            return output, statistics
        residuals = query, key, value, segments, None, *saved[:2], kernel.dq_mask_info, kernel.dkv_mask_info
        return kernels._splash_attention_bwd(**kernel.kwargs, res=residuals, do=saved[2])[3:6]  # type: ignore[arg-type]

    return run
