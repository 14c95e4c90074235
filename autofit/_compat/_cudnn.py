"""JAX's cuDNN attention with no card: traced on trust, sized by a stand-in, and run as plain attention."""

import contextlib
import contextvars
import functools
import itertools
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from autofit._base.errors import TargetError
from autofit._compat._private import Private
from autofit._compat._stand_in import stand_in_for

T = TypeVar("T")

CUDNN_FORWARD, CUDNN_BACKWARD = "dot_product_attention_fwd_wrapper", "dot_product_attention_bwd_wrapper"

_cudnn = Private("cudnn.fused_attention_stablehlo", "trace cuDNN's attention with no card")
_is_assumed = contextvars.ContextVar("autofit assumes cuDNN", default=False)
# What JAX asks of the machine as it traces, and the answers of a recent cuDNN on a recent card.
_ANSWERS = {"check_cudnn_version": 99_999, "check_compute_capability": True}
_HEADS_FIRST = 1  # The layouts are BTNH and BNTH.
# Either pass keeps a few counters and descriptors, and pads its buffers. This is a generous round figure.
_SMALL_BUFFERS = 1 << 20


class CudnnShape(NamedTuple):
    """`heads` and `key_heads` are counted over the whole batch."""

    heads: int
    key_heads: int
    queries: int
    keys: int
    width: int


def cudnn_shape(operands: Sequence[Any], params: Mapping[str, Any]) -> CudnnShape:
    query, key = (x.shape for x in operands[:2])
    head, position = (1, 2) if params["layout"] == _HEADS_FIRST else (2, 1)
    return CudnnShape(query[0] * query[head], key[0] * key[head], query[position], key[position], query[3])


def cudnn_workspace(operands: Sequence[Any], params: Mapping[str, Any], backward: bool) -> int:
    """An estimated bound: the sum of the buffers that cudnn-frontend's attention nodes can ask for."""
    if not backward:
        return _SMALL_BUFFERS
    heads, key_heads, queries, keys, width = cudnn_shape(operands, params)
    size = 4 * heads * queries * (width + 1)  # The queries' gradient and a sum for each row, in float32.
    if key_heads < heads:  # The gradients of the keys and the values, in 16 bits, for each query head.
        size += 2 * 2 * heads * keys * width
    if params["variadic_args"][1]:  # A bias's gradient is summed from that of all the scores, in 16 bits.
        size += 2 * heads * queries * keys
    return size + _SMALL_BUFFERS


@contextlib.contextmanager
def assuming_cudnn() -> Iterator[None]:
    """In this thread, JAX traces cuDNN's attention whatever the machine has."""
    _install()
    token = _is_assumed.set(True)
    try:
        yield
    finally:
        _is_assumed.reset(token)


def even_without_cudnn(trace: Callable[[], T]) -> T:
    """`trace()`, tried again if it failed for want of a card.

    A step that tests for cuDNN, and does without it, is so left to trace as it would under `jax.jit`.
    """
    with contextlib.suppress(Exception):  # If JAX has moved these names, only steps that call cuDNN fail.
        _install()
    try:
        return trace()
    except Exception as error:
        functions = {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
        asked = functions & {"check_cudnn_version", "check_is_flash_attention"}
        if not asked or jax.default_backend() == "gpu":
            raise
    with assuming_cudnn():
        return trace()


@functools.cache
def _install() -> None:
    """Outside `assuming_cudnn`, this changes only what would have failed."""
    for name, answer in _ANSWERS.items():
        real = getattr(_cudnn, name)
        real.__globals__[name] = functools.partial(_ask, real, answer)
    for backward, inner, outer, reference in (
        (False, _cudnn._dot_product_attention_fwd_p, _cudnn._dot_product_attention_fwd_p_wrapper, _forward),
        (True, _cudnn._dot_product_attention_bwd_p, _cudnn._dot_product_attention_bwd_p_wrapper, _backward),
    ):
        # The outer primitive shards the call, so the inner one sees what a single device does.
        stand_in_for(inner, functools.partial(cudnn_workspace, backward=backward))
        for primitive, platform in itertools.product((inner, outer), ("cpu", "tpu")):
            mlir.register_lowering(primitive, mlir.lower_fun(reference), platform=platform)


def _ask(real: Callable[..., Any], answer: Any, *args: Any) -> Any:
    return answer if _is_assumed.get() else real(*args)


def _forward(*operands: jax.Array, is_training: bool, **params: Any) -> list[jax.Array]:
    output, statistics = _attend(*operands[:10], **params)
    return [output, statistics] if is_training else [output]


def _backward(*operands: jax.Array, **params: Any) -> list[jax.Array]:
    """The operands are the forward pass's ten, its statistics, its output and that output's cotangent."""
    _, pull_back = jax.vjp(lambda *first: _attend(*first, *operands[4:10], **params)[0], *operands[:4])
    _, has_bias_gradient = params["variadic_args"]
    return list(pull_back(operands[12])[: 3 + has_bias_gradient])


def _attend(*operands: jax.Array, **params: Any) -> tuple[jax.Array, jax.Array]:
    """The output and the log-sum-exp, computed in float32. A row that sees no key gives zeros."""
    query, key, value, bias = (x.astype(jnp.float32) for x in operands[:4])
    query_lengths, key_lengths, *packing = operands[4:]
    kind, window = params["mask_type"].name, params["sliding_window_length"]
    has_score_mod = params.get("score_mod") or params.get("score_mod_name")
    if params["dropout_rate"] or has_score_mod or kind == "ALIBI" or any(x.size for x in packing):
        raise TargetError(
            "cuDNN's attention with dropout, `score_mod`, ALiBi, or packed or paged sequences runs only on a "
            "GPU. Such a step can be tuned here, with a GPU for its target, but not given a dry run."
        )
    if params["layout"] != _HEADS_FIRST:
        query, key, value = (x.swapaxes(1, 2) for x in (query, key, value))
    key, value = (jnp.repeat(x, query.shape[1] // x.shape[1], axis=1) for x in (key, value))
    scores = params["scale"] * query @ key.mT + (bias if bias.size else 0)

    rows, columns = jnp.arange(query.shape[2])[:, None], jnp.arange(key.shape[2])
    seen = columns <= rows if "CAUSAL" in kind else jnp.ones((), bool)
    if window:
        seen &= columns > rows - window
    if "PADDING" in kind:
        seen &= (rows < query_lengths[:, None, None, None]) & (columns < key_lengths[:, None, None, None])
    scores = jnp.where(seen, scores, jnp.finfo(jnp.float32).min)
    output = (jnp.where(seen, jax.nn.softmax(scores), 0) @ value).astype(operands[0].dtype)
    return output if params["layout"] == _HEADS_FIRST else output.swapaxes(1, 2), jax.nn.logsumexp(scores, -1)
