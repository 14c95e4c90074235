"""Testing a kernel on the attached device before it is used.

The call is shrunk, and keeps its formula, its widths, its masks' parts and what is odd about its lengths. Its
output and gradients must be no further from those in float32 than twice the plain 16-bit ones are.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autofit import _compat as compat
from autofit.graph import Node
from autofit.rewrite.attention._calls import backward_p, call_of, forward_p, uncentred
from autofit.rewrite.attention._formula import Formula
from autofit.targets import Target

# A few of any kernel's blocks.
_LENGTH, _BLOCK = 384, 128
_RESULTS = "output", "queries' gradient", "keys' gradient", "values' gradient", "bias's gradient"
_MOST_FURTHER = 2
# The scores' standard deviation, and the keys' and the values' offsets: even weights, then peaked ones.
_DRAWS = (1, 0, 0), (3, 1, 4)


def why_failed(node: Node, target: Target) -> str:
    """What went wrong with a fused call's kernel on an attached target, if anything did."""
    device = jax.local_devices(backend=target.real_devices[0].platform)[0]
    call = call_of(node.op, node.inputs, node.params)
    batch, heads, *lengths = call.shape
    queries, keys = (min(length, _LENGTH + length % _BLOCK) for length in lengths)
    key_heads = min(call.key.shape[2], 2)
    shape = min(batch, 2), key_heads * heads // call.key.shape[2], queries, keys

    def nearer(reach: float) -> float:
        return reach if reach == math.inf else max(min(reach, keys // 2), -keys // 2)

    masks = tuple(m._replace(behind=nearer(m.behind), ahead=nearer(m.ahead)) for m in call.formula.masks)
    leading = (queries, shape[1]), (keys, key_heads), (keys, key_heads)
    types: list[Any] = [((shape[0], *dims, v.shape[3]), v.dtype) for dims, v in zip(leading, call[1:4])]
    types += [(tuple(map(min, v.shape, shape)), v.dtype) for v in call.extras]
    formula = dataclasses.replace(call.formula, masks=masks)
    return _tested(node.params["kernel"], formula, tuple(types), call.gives_bias, device)


@functools.cache
def _tested(kernel: str, formula: Formula, types: Sequence[Any], gives_bias: bool, device: Any) -> str:
    random, count = np.random.default_rng(0), 3 + gives_bias
    (shape, dtype), width = types[0], types[2][0][3]

    def arguments(spread: float, *offsets: float) -> list[np.ndarray]:
        query = random.normal(size=shape) * spread / formula.scale / math.sqrt(shape[3])
        others = (
            random.normal(offset * random.normal(size=each[2:]), size=each)
            for offset, (each, _) in zip(offsets, types[1:3])
        )
        arrays = random.normal(size=(*shape[:3], width)), query, *others
        return [*(x.astype(dtype) for x in arrays), *(_drawn(random, *each) for each in types[3:])]

    def in_kernel(cotangent: Any, *xs: Any) -> Sequence[Any]:
        saved = forward_p.bind(*xs, kernel=kernel, formula=formula)
        found = backward_p.bind(*xs, *saved, cotangent, kernel=kernel, formula=formula, gives_bias=gives_bias)
        return uncentred(*saved), *found

    def plainly(dtype: Any, cotangent: Any, *xs: Any) -> Sequence[Any]:
        varied = [x.astype(dtype) for x in xs[:3]]
        varied += (
            [jnp.broadcast_to(xs[3], (shape[0], shape[2], shape[1], xs[1].shape[1]))] if gives_bias else []
        )
        with jax.default_matmul_precision("highest" if dtype == np.float32 else "default"):
            plain = functools.partial(formula.plain, dtype=dtype if formula.rounds_scores else np.float32)
            output, pull_back = jax.vjp(lambda *first: plain(*first, *xs[count:]), *varied)
            return output, *pull_back(cotangent.astype(dtype))

    ways = [jax.jit(in_kernel), *(jax.jit(functools.partial(plainly, each)) for each in (dtype, np.float32))]
    try:
        with compat.eagerly(), jax.set_mesh(None):
            draws = jax.device_put([arguments(*draw) for draw in _DRAWS], device)
            results = [[np.asarray(x, np.float64) for xs in draws for x in way(*xs)] for way in ways]
    except Exception as error:  # A library may raise anything, and the step can do without it.
        return f"it did not run: {str(error).strip().partition(chr(10))[0] or type(error).__name__}"
    for name, found, plain, exact in zip(_RESULTS[: 1 + count] * len(_DRAWS), *results):
        known = np.isfinite(exact)
        distance, usual = (np.linalg.norm((x - exact)[known]) for x in (found, plain))
        least = float(jnp.finfo(dtype).eps) / 8 * np.linalg.norm(exact[known])  # About one rounding.
        if not distance <= _MOST_FURTHER * max(usual, least):
            return (
                f"its {name} is {distance / max(usual, least):.1f} times as far from float32's as the step's"
            )
    return ""


def _drawn(random: np.random.Generator, shape: Sequence[int], dtype: Any) -> np.ndarray:
    """Flags begin with padding, and ids come in three runs."""
    length = max(shape[2:])
    positions = np.arange(length).reshape(shape[2:]) if min(shape[2:]) == 1 else length
    if dtype == np.bool_:
        return (random.random(shape) < 0.9) & (positions >= length // 4)
    if dtype == np.int32:
        return np.broadcast_to(3 * positions // length, shape).astype(dtype)
    return random.normal(size=shape).astype(dtype)
