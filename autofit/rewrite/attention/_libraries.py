"""The kernels, which all come from libraries. A new one is one more row in `KERNELS`."""

import functools
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autofit import _compat as compat
from autofit.rewrite.attention._formula import Formula, Mask
from autofit.rewrite.attention._kernel import WIDEST_HEAD, Arrays, Call, Kernel, Reference

_NEEDS_MOSAIC = f"Mosaic's kernel has that: {compat.GET_MOSAIC}"
# JAX's own fill for cuDNN, which fails on differences of larger ones.
_HIDDEN = -(2.0**41)
# From this length one head has several blocks of keys for each multiprocessor, and so fills a card alone.
_LONG = 65_536


class Cudnn(Kernel):
    """It skips what a causal mask or window hides. It reads the rest of a mask as a dense bias."""

    title, platform, capabilities = "cuDNN", "gpu", range(8, 13)

    def _parts(self, call: Call) -> tuple[bool, int | None, Mask]:
        """Whether it is causal, its window, and the rest. Older releases take no window beside a bias."""
        mask, (*_, queries, keys) = call.mask, call.shape
        if mask.ahead != 0:
            return False, None, mask
        is_alone = not (mask.flags or mask.ids or call.formula.has_bias)
        if is_alone and queries == keys and 0 <= mask.behind < math.inf:
            return True, int(mask.behind) + 1, Mask(mask.fill)
        return True, None, mask._replace(ahead=math.inf)

    def _is_dense(self, call: Call) -> bool:
        return call.formula.has_bias or self._parts(call)[2] != Mask(-math.inf)

    def _arguments(self, call: Call) -> tuple[Arrays, float, bool, int | None]:
        (is_causal, window, rest), bias, dtype = self._parts(call), call.bias(_HIDDEN), call.query.dtype
        if self._is_dense(call):
            hidden = jnp.asarray(max(_HIDDEN, float(jnp.finfo(dtype).min) / 2), dtype)
            bias = jnp.where(call.seen(rest), 0 if bias is None else bias, hidden)
            bias = jnp.broadcast_to(bias, (*bias.shape[:2], *call.shape[2:]))
        return (*call[1:4], bias), call.formula.scale, is_causal, window

    def forward(self, call: Call) -> Arrays:
        return compat.cudnn(*self._arguments(call))

    def backward(self, call: Call, output: Any, statistics: Any, cotangent: Any) -> Arrays:
        (*arrays, bias), scale, is_causal, window = self._arguments(call)
        settings, saved = (scale, is_causal, window), (statistics, output, cotangent)
        if (turns := self._turns(call)) == 1:
            return compat.cudnn([*arrays, bias], *settings, saved, call.gives_bias)

        def turn(index: Any, gradients: Arrays) -> Arrays:
            def part(x: Any, axis: int = 2) -> Any:
                return lax.dynamic_slice_in_dim(
                    x, index * (x.shape[axis] // turns), x.shape[axis] // turns, axis
                )

            own = part(statistics, 1), part(output), part(cotangent)
            found = compat.cudnn([*map(part, arrays), bias], *settings, own)
            return [
                lax.dynamic_update_slice_in_dim(g, x, index * x.shape[2], 2) for g, x in zip(gradients, found)
            ]

        return lax.fori_loop(0, turns, turn, list(map(jnp.zeros_like, arrays)))

    def _turns(self, call: Call) -> int:
        """The backward workspace is four times the queries, so on long sequences key heads take turns."""
        is_shared = not call.gives_bias and all(x.shape[1] == 1 for x in call.extras)
        return call.key.shape[2] if is_shared and min(call.shape[2:]) >= _LONG else 1

    def why_not(self, call: Call, capability: int | None = None) -> str:
        width, widest = call.query.shape[3], WIDEST_HEAD if capability in (None, 9) else 128
        if call.formula.cap is not None:
            return f"has no soft cap. {_NEEDS_MOSAIC}"
        if call.formula.has_bias and call.extras[0].dtype != call.query.dtype:
            return f"takes no {call.extras[0].dtype} bias. Cast it to {call.query.dtype}, or {_NEEDS_MOSAIC}"
        if width != call.value.shape[3]:
            return f"takes no values of another width than the keys'. {_NEEDS_MOSAIC}"
        if width % 8 or width > widest:
            return f"takes heads whose width is a multiple of 8, up to {widest} on this card, not {width}"
        if self._is_dense(call) and any(length % 2 for length in call.shape[2:]):
            return "takes such a mask or bias only at even lengths. Pad the sequence by one"
        return ""

    def skips(self, call: Call, backward: bool) -> tuple[bool, int | None]:
        return self._parts(call)[:2]

    def fails_rows(self, call: Call) -> bool:
        return call.query.dtype == jnp.float16 and self._is_dense(call)  # It has no fill that vanishes.

    def dense(self, call: Call) -> Arrays:
        shape = call.joined(self._parts(call)[2], call.shape[2:], *(x.shape for x in call.bias_types))
        return [jax.ShapeDtypeStruct(shape, call.query.dtype)] if self._is_dense(call) else []

    def workspace(self, call: Call, backward: bool) -> int:
        params = {"layout": 0, "variadic_args": (True, call.gives_bias)}
        size = compat.cudnn_workspace([call.query, call.key], params, backward)
        if not backward or (turns := self._turns(call)) == 1:
            return size
        # A turn copies its part of the query, the output, the key and the value, and of their cotangents.
        return (size + 2 * 4 * (math.prod(call.query.shape) + math.prod(call.key.shape))) // turns


class Mosaic(Kernel):
    """tokamax's kernel for Mosaic GPU. A window and a run of equal ids become a range of keys for each query.

    Its backward pass skips keys only under a causal mask, and only if no range has an end.
    """

    title, platform, capabilities = "Mosaic", "gpu", range(8, 11)
    # jaxlib assembles every Mosaic kernel of a process for the card of the first. This is its capability.
    built_for: ClassVar[int | None] = None

    def _parts(self, call: Call) -> tuple[Arrays, Mask]:
        """The ids that become ranges, if any do, and what stays an array of booleans."""
        mask = call.mask._replace(behind=math.inf, ahead=math.inf)
        if mask.ids and all(call.extras[i].shape[1] == 1 for i in mask.ids[0]):
            return [call.extras[i] for i in mask.ids[0]], mask._replace(ids=mask.ids[1:])
        return [], mask

    def _arguments(self, call: Call) -> tuple[dict[str, Any], Any]:
        """Its keywords, and for each row 0, or -inf if it is empty, or NaN if its keys are not one run."""
        (ids, rest), (*_, queries, keys), mask = self._parts(call), call.shape, call.mask
        positions, is_causal, outcome = jnp.arange(queries), mask.ahead == 0, jnp.zeros((), np.float32)
        starts = [positions - mask.behind] if mask.behind < math.inf else []
        ends = [positions + mask.ahead + 1] if 0 != mask.ahead < math.inf else []
        if ids:
            ids = [jnp.broadcast_to(x.reshape(len(x), -1), (call.shape[0], x[0].size)) for x in ids]
            first, last, count = (x[:, None] for x in jax.vmap(_runs)(*ids))
            is_run = (last - first + 1 == count) & ((last >= positions) if is_causal else True)
            outcome = jnp.where(count == 0, -jnp.inf, jnp.where(is_run, 0, jnp.nan))
            starts, ends = [*starts, first], ends if is_causal else [*ends, last + 1]
        ranges = {
            name: functools.reduce(join, found).clip(0, keys).astype(np.int32)
            for name, join, found in (("k_start", jnp.maximum, starts), ("k_end", jnp.minimum, ends))
            if found
        }
        seen = call.seen(rest) if rest.flags or rest.ids else None
        return {
            "mask": compat.tokamax_mask(seen, is_causal=is_causal, **ranges),
            "bias": call.bias(_HIDDEN),
            "logits_scale": call.formula.scale,
            "logits_soft_cap": call.formula.cap,
        }, outcome

    def forward(self, call: Call) -> Arrays:
        keywords, outcome = self._arguments(call)
        output, statistics = compat.mosaic_forward(call[1:4], keywords, call.is_emulated)
        return output, statistics + outcome

    def backward(self, call: Call, output: Any, statistics: Any, cotangent: Any) -> Arrays:
        saved = statistics, output, cotangent
        return compat.mosaic_backward(call[1:4], self._arguments(call)[0], saved, call.is_emulated)

    def why_missing(self) -> str:
        return compat.why_no_tokamax()

    def why_not(self, call: Call, capability: int | None = None) -> str:
        if capability and self.built_for not in (None, capability):
            return "has been compiled for another generation of card. Tune for this one in a new process"
        return super().why_not(call)

    def skips(self, call: Call, backward: bool) -> tuple[bool, int | None]:
        is_causal, window = super().skips(call, backward)
        return is_causal, None if backward else window

    def fails_rows(self, call: Call) -> bool:
        return bool(self._parts(call)[0])

    def dense(self, call: Call) -> Arrays:
        return [jax.ShapeDtypeStruct(call.joined(self._parts(call)[1]), bool), *call.bias_types]

    def workspace(self, call: Call, backward: bool) -> int:
        """Its backward pass transposes the mask, and beside any bias writes a gradient for every score."""
        scores = call.extras[0].dtype.itemsize * math.prod(call.shape) if call.formula.has_bias else 0
        return self.dense(call)[0].size + scores if backward else 0


def _runs(query_ids: Any, key_ids: Any) -> Arrays:
    """For each query, the first and the last key that has its id, and how many have."""
    order = jnp.argsort(key_ids, stable=True)
    low, high = (jnp.searchsorted(key_ids[order], query_ids, side) for side in ("left", "right"))
    return order.take(low, mode="clip"), order.take(high - 1, mode="clip"), high - low


class Splash(Kernel):
    """JAX's kernel for TPUs. A hidden key is given a segment id that no query has."""

    title, platform = "splash", "tpu"
    _BLOCKS = 512, 256, 128

    def _scaled(self, formula: Formula, query: Any, key: Any) -> Arrays:
        """It takes no scale. If rounding the scaled query would add an error, the rest goes beside it."""
        scaled = formula.scale * query.astype(jnp.float32)
        if formula.rounds_scores or math.log2(formula.scale).is_integer():
            return scaled.astype(query.dtype), key
        kind = jnp.finfo(query.dtype)
        remainder = lax.stop_gradient(scaled - lax.reduce_precision(scaled, kind.nexp, kind.nmant))
        return jnp.concatenate([scaled, remainder], 3).astype(query.dtype), jnp.concatenate([key, key], 3)

    def _run(self, call: Call, query: Any, key: Any, *saved: Any) -> Arrays:
        mask, (batch, heads, queries, keys) = call.mask, call.shape
        ids = []
        if mask.flags or mask.ids:
            by_query, by_key = (call.extras[i] for i in mask.ids[0]) if mask.ids else (np.int32(0),) * 2
            by_key = jnp.where(call.seen(Mask(0, flags=mask.flags)), by_key, np.iinfo(np.int32).min)
            by_query = jnp.broadcast_to(by_query, (batch, 1, queries, 1))
            ids = [by_query[:, 0, :, 0], jnp.broadcast_to(by_key, (batch, 1, 1, keys))[:, 0, 0]]
        block = next(size for size in self._BLOCKS if queries % size == keys % size == 0)
        window = [None if side == math.inf else int(side) for side in (mask.behind, mask.ahead)]
        kernel = compat.splash((heads, queries, keys), window, block, call.formula.cap, call.is_emulated)
        operands = [x.swapaxes(1, 2) if x.ndim == 4 else x for x in (query, key, call.value, *saved)]
        return [x.swapaxes(1, 2) if x.ndim == 4 else x for x in jax.vmap(kernel)(ids, *operands)]

    def forward(self, call: Call) -> Arrays:
        return self._run(call, *self._scaled(call.formula, call.query, call.key))

    def backward(self, call: Call, output: Any, statistics: Any, cotangent: Any) -> Arrays:
        scaled, pull_back = jax.vjp(functools.partial(self._scaled, call.formula), call.query, call.key)
        by_query, by_key, by_value = self._run(call, *scaled, output, statistics, cotangent)
        return *pull_back((by_query, by_key)), by_value

    def why_not(self, call: Call, capability: int | None = None) -> str:
        mask, extras = call.mask, call.extras
        is_dense = len(mask.ids) > 1 or any(extras[i].shape[2] > 1 for i in mask.flags)
        if call.formula.has_bias or is_dense or any(x.shape[1] > 1 for x in extras):
            return "takes no bias, and no mask but a causal one, a window, padding and segment ids"
        if any(length % self._BLOCKS[-1] for length in call.shape[2:]):
            return f"takes lengths that are multiples of {self._BLOCKS[-1]}. Pad the sequence"
        if call.query.dtype != jnp.bfloat16 or min(mask.behind, mask.ahead) < 0:
            return "takes only bfloat16, and only windows that hold the query's own position"
        return super().why_not(call)

    def workspace(self, call: Call, backward: bool) -> int:
        """Copies with the heads first, and a log-sum-exp that fills a vector's 128 lanes."""
        rows, width = math.prod(call.shape[:3]), call.query.shape[3]
        return rows * (2 * width * (6 if backward else 3) + 4 * 128)


KERNELS: dict[str, Kernel] = {
    "cudnn": Cudnn(),
    "mosaic": Mosaic(),
    "splash": Splash(),
    "reference": Reference(),
}
