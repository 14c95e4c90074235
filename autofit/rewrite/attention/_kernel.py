"""What a kernel is asked, and a plain one that stands for all where there is no device.

A kernel gives the output and each row's log-sum-exp, and its backward pass starts from those. It may give
anything in a row that sees no key, if the log-sum-exp there is hugely negative. `_rows.py` mends such rows.
"""

import abc
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from autofit.rewrite.attention._formula import Formula, Mask, over_keys, over_queries, paired

Arrays = Sequence[Any]
WIDEST_HEAD = 256


class Call(NamedTuple):
    """A formula with its operands, or with anything that has their shapes and types.

    Attributes:
      gives_bias: The backward pass gives the bias's gradient too, before it is summed to the bias's shape.
      is_emulated: There is no device for the kernel, so its library's own implementation for a CPU runs.
    """

    formula: Formula
    query: Any
    key: Any
    value: Any
    extras: Arrays
    gives_bias: bool = False
    is_emulated: bool = False

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """That of the scores."""
        batch, queries, heads, _ = self.query.shape
        return batch, heads, queries, self.key.shape[1]

    @property
    def mask(self) -> Mask:
        """What the kernel must hide. A part that hides whole rows is left to `_rows.py`."""
        mask = self.formula.mask
        return mask._replace(flags=tuple(i for i in mask.flags if self.extras[i].shape[3] > 1))

    def seen(self, mask: Mask) -> Any:
        return mask.seen(self.extras, jnp.arange(self.shape[2]), self.shape[3])

    def bias(self, least: float) -> Any:
        """Kernels overflow on the most negative floats, so those are raised to `least`."""
        if not self.formula.has_bias:
            return None
        bias = jnp.maximum(self.extras[0], max(least, float(jnp.finfo(self.extras[0].dtype).min) / 2))
        return jnp.broadcast_to(bias, self.shape) if self.gives_bias else bias

    def joined(self, mask: Mask, *shapes: Sequence[int]) -> tuple[int, ...]:
        """The shape of `mask`'s flags and ids as one array, broadcast to `shapes` too."""
        places = [*mask.flags, *(i for pair in mask.ids for i in pair)]
        return np.broadcast_shapes(*shapes, *(self.extras[i].shape for i in places))

    @property
    def bias_types(self) -> list[jax.ShapeDtypeStruct]:
        biases = self.extras[: self.formula.has_bias]
        return [jax.ShapeDtypeStruct(self.shape if self.gives_bias else x.shape, x.dtype) for x in biases]


class Kernel(abc.ABC):
    """`platform` is a target's. `capabilities` are the major versions of CUDA that it runs on."""

    title: ClassVar[str]
    platform: ClassVar[str]
    capabilities: ClassVar[range] = range(0)

    @abc.abstractmethod
    def forward(self, call: Call) -> Arrays:
        """The output, and the log-sum-exp as `[batch, heads, queries]`."""

    @abc.abstractmethod
    def backward(self, call: Call, output: Any, statistics: Any, cotangent: Any) -> Arrays:
        """The gradients of the query, the key and the value, and perhaps the bias."""

    def why_missing(self) -> str:
        return ""

    def why_not(self, call: Call, capability: int | None = None) -> str:
        """What it cannot do on any device, or on a card of that capability."""
        width = max(call.query.shape[3], call.value.shape[3])
        return f"takes heads up to {WIDEST_HEAD} wide, not {width}" if width > WIDEST_HEAD else ""

    def skips(self, call: Call, backward: bool) -> tuple[bool, int | None]:
        """Whether it leaves out the keys after each query, and the most keys that it visits for one."""
        window = call.mask.behind + call.mask.ahead + 1
        return call.mask.ahead == 0, max(int(window), 1) if window < math.inf else None

    def fails_rows(self, call: Call) -> bool:
        """Whether it may fail on other rows than the empty ones, or not show that a row is empty."""
        return False

    def dense(self, call: Call) -> Arrays:
        """The types of the bias and the mask that are built for it."""
        return []

    def workspace(self, call: Call, backward: bool) -> int:
        """An estimate of the bytes that it takes besides its operands, its results and those."""
        return 0


class Reference(Kernel):
    """For a dry run. It rounds where a kernel does, but holds all the scores."""

    title, platform = "a plain reference", "cpu"

    def _logits(self, call: Call) -> tuple[Any, Any]:
        bias = call.extras[0] if call.formula.has_bias else 0
        logits, slope = call.formula.capped(jnp, paired(call.query, call.key), bias)
        return jnp.where(call.seen(call.mask), logits, -jnp.inf), slope

    def forward(self, call: Call) -> Arrays:
        logits, _ = self._logits(call)
        largest = logits.max(3, keepdims=True)
        weights = jnp.exp(logits - jnp.where(largest == -jnp.inf, 0, largest))
        total = weights.sum(3)
        return over_keys(weights, call.value) / total.mT[..., None], largest[..., 0] + jnp.log(total)

    def backward(self, call: Call, output: Any, statistics: Any, cotangent: Any) -> Arrays:
        (logits, slope), scale, heads = self._logits(call), call.formula.scale, call.key.shape[2]
        weights = jnp.exp(logits - statistics[..., None])
        means = jnp.einsum("bqhd,bqhd->bhq", output, cotangent, preferred_element_type=jnp.float32)
        by_logit = slope * weights * (paired(cotangent, call.value) - means[..., None])
        return (
            scale * over_keys(by_logit, call.key),
            scale * over_queries(by_logit, call.query, heads),
            over_queries(weights, cotangent, heads),
            by_logit,
        )

    def why_not(self, call: Call, capability: int | None = None) -> str:
        return ""
