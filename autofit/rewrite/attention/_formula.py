"""What a fused call computes, written plainly.

    logits  = cap * tanh((scale * query @ key.T + bias) / cap)      then each mask in turn
    output  = softmax(logits) @ value

The operands are the query `[batch, queries, heads, width]`, the key and the value `[batch, keys, key heads,
width]`, and then *extras*: a bias and the masks' parts, which broadcast to `[batch, heads, queries, keys]`.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

# No score comes near this, so a key with such a fill has no weight beside one that is seen.
VANISHING_FILL = -1e8
# A fill up to this, such as -1e4 in bfloat16, counts as a mask. That it vanishes is then tested at run time.
WEAKEST_FILL = -9e3


class Mask(NamedTuple):
    """A conjunction. A hidden key's logit is replaced by `fill`, or has it added.

    Attributes:
      behind, ahead: How many positions before its own, and after it, a query sees.
      flags: The places among the extras of booleans that must be true.
      ids: The places of the queries' and the keys' segment ids, which must be equal.
    """

    fill: float
    is_added: bool = False
    behind: float = math.inf
    ahead: float = math.inf
    flags: tuple[int, ...] = ()
    ids: tuple[tuple[int, int], ...] = ()

    def seen(self, extras: Sequence[Any], queries: Any, keys: int) -> Any:
        """Which of the keys are seen by the queries at these positions."""
        offsets = jnp.arange(keys) - queries[:, None]
        parts = [extras[i] for i in self.flags] + [extras[i] == extras[j] for i, j in self.ids]
        parts += [offsets <= self.ahead] if self.ahead < math.inf else []
        parts += [offsets >= -self.behind] if self.behind < math.inf else []
        return functools.reduce(operator.and_, parts, jnp.ones((1, 1, 1, 1), bool))


@dataclasses.dataclass(frozen=True)
class Formula:
    """One call's static part.

    Attributes:
      has_bias: It is the first of the extras.
      zeroes_hidden: Hidden keys' weights are set to zero after the softmax. That shows only in empty rows.
      rounds_scores: The step itself rounds its scores to 16 bits.
    """

    scale: float
    cap: float | None = None
    has_bias: bool = False
    masks: tuple[Mask, ...] = ()
    zeroes_hidden: bool = False
    rounds_scores: bool = False

    @property
    def mask(self) -> Mask:
        """All the masks as one."""
        return Mask(
            -math.inf,
            behind=min((mask.behind for mask in self.masks), default=math.inf),
            ahead=min((mask.ahead for mask in self.masks), default=math.inf),
            flags=tuple(i for mask in self.masks for i in mask.flags),
            ids=tuple(pair for mask in self.masks for pair in mask.ids),
        )

    def capped(self, xp: Any, scores: Any, bias: Any) -> tuple[Any, Any]:
        """The logits before the masks, and their slope in the bias. `xp` is `numpy` or `jax.numpy`."""
        logits = self.scale * scores + bias
        if self.cap is None:
            return logits, 1.0
        share = xp.tanh(logits / self.cap)
        return self.cap * share, 1 - share**2

    def weights(self, xp: Any, logits: Any, seen: Sequence[Any], keys: tuple[int, ...]) -> Any:
        """`seen` has an array for each mask, and `keys` are the axes of the softmax."""
        for mask, is_seen in zip(self.masks, seen):
            logits = xp.where(is_seen, logits, logits + mask.fill if mask.is_added else mask.fill)
        weights = xp.exp(logits - logits.max(keys, keepdims=True))
        weights /= weights.sum(keys, keepdims=True)
        for is_seen in seen if self.zeroes_hidden else ():
            weights = xp.where(is_seen, weights, 0)
        return weights

    def plain(
        self, query: Any, key: Any, value: Any, *extras: Any, start: Any = 0, dtype: Any = "f4"
    ) -> jax.Array:
        """The output, for queries whose first is at position `start`. The scores are rounded to `dtype`."""
        scores = paired(query, key).astype(dtype).astype(jnp.float32)
        logits, _ = self.capped(jnp, scores, extras[0] if self.has_bias else 0)
        seen = [mask.seen(extras, start + jnp.arange(query.shape[1]), key.shape[1]) for mask in self.masks]
        return over_keys(self.weights(jnp, logits, seen, (3,)), value).astype(query.dtype)


def paired(by_query: Any, by_key: Any) -> jax.Array:
    """The product of each query's row with each key's, as `[batch, heads, queries, keys]` in float32."""
    grouped = by_query.reshape(*by_query.shape[:2], by_key.shape[2], -1, by_query.shape[3])
    pairs = jnp.einsum("bqhgd,bkhd->bhgqk", grouped, by_key, preferred_element_type=jnp.float32)
    return jax.lax.collapse(pairs, 1, 3)


def over_keys(weights: Any, by_key: Any) -> jax.Array:
    """A sum for each query. As in a kernel, the weights are first rounded."""
    grouped = weights.astype(by_key.dtype).reshape(len(weights), by_key.shape[2], -1, *weights.shape[2:])
    sums = jnp.einsum("bhgqk,bkhd->bqhgd", grouped, by_key, preferred_element_type=jnp.float32)
    return jax.lax.collapse(sums, 2, 4)


def over_queries(weights: Any, by_query: Any, key_heads: int) -> jax.Array:
    """A sum for each key."""
    grouped = weights.astype(by_query.dtype).reshape(len(weights), key_heads, -1, *weights.shape[2:])
    by_query = by_query.reshape(*by_query.shape[:2], key_heads, -1, by_query.shape[3])
    return jnp.einsum("bhgqk,bqhgd->bkhd", grouped, by_query, preferred_element_type=jnp.float32)
