"""A fused call on a sequence that is spread over devices. They swap it for heads, and swap back afterwards.

Each device needs whole key heads. Where the devices do not divide those, each is repeated, and its group of
query heads is shared out among the copies. A group that does not divide is padded with copies of its last.

Each copy's gradient is rounded to 16 bits before they are added.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from autofit.rewrite.attention._kernel import Arrays, Call

_KEY_AND_VALUE = 1, 2  # Their places among the operands, and those of their gradients among the results.


def _copies(call: Call, devices: int) -> int:
    return devices // math.gcd(devices, call.key.shape[2])


def padded_heads(call: Call, devices: int) -> int:
    """How many query heads are run, where `devices` share them."""
    key_heads = call.key.shape[2] * _copies(call, devices)
    return key_heads * math.ceil(call.shape[1] / key_heads)


@dataclasses.dataclass
class Swap:
    """The last three are entries of a `PartitionSpec`. With each array comes the dimension of its heads."""

    call: Call
    mesh: Any
    batch: Any
    heads: Any
    sequence: Any

    def __post_init__(self) -> None:
        names = tuple(jax.tree.leaves((self.heads, self.sequence)))
        devices = math.prod(self.mesh.shape[name] for name in names)
        self.by_heads = NamedSharding(self.mesh, PartitionSpec(self.batch, names, None))
        self._key_heads, self._copies = self.call.key.shape[2], _copies(self.call, devices)
        self._padding = (padded_heads(self.call, devices) - self.call.shape[1]) // self._key_heads

    def operands(self, operands: Arrays, dims: Sequence[int], has_cotangent: bool) -> Arrays:
        """A head that is padding gets no cotangent, and so adds nothing to the keys' gradients."""
        extras, swapped = range(3, 3 + len(self.call.extras)), []
        for i, (x, dim) in enumerate(zip(operands, dims)):
            if i in _KEY_AND_VALUE:
                x = jnp.repeat(x, self._copies, dim)
            elif self._padding and (i not in extras or x.shape[dim] > 1):
                edges = [(0, self._padding * (d == dim + 1)) for d in range(x.ndim + 1)]
                mode = "constant" if has_cotangent and i == len(operands) - 1 else "edge"
                x = lax.collapse(jnp.pad(self._grouped(x, dim), edges, mode), dim, dim + 2)
            swapped.append(x if i in extras else self._by_sequence(x, dim))
        return swapped

    def results(self, results: Arrays, dims: Sequence[int], are_gradients: bool) -> Arrays:
        restored = []
        for i, (x, dim) in enumerate(zip(results, dims)):
            x = x if i > 2 else self._by_sequence(x, dim)  # A bias's gradient stays with its heads.
            if are_gradients and i in _KEY_AND_VALUE:
                x = self._grouped(x, dim).sum(dim + 1, jnp.float32).astype(x.dtype) if self._copies > 1 else x
            elif self._padding:
                x = lax.slice_in_dim(self._grouped(x, dim), 0, -self._padding, axis=dim + 1)
                x = lax.collapse(x, dim, dim + 2)
            restored.append(x)
        return restored

    def _grouped(self, x: Any, dim: int) -> Any:
        return x.reshape(*x.shape[:dim], self._key_heads, -1, *x.shape[dim + 1 :])

    def _by_sequence(self, x: Any, dim: int) -> Any:
        """Next to the `shard_map` over heads, this gives an all-to-all. A centre has no sequence."""
        if x.ndim == 3 and x.shape[2] != self.call.shape[2]:
            return x
        entries = (self.sequence, self.heads) if dim == 2 else (self.heads, self.sequence)
        return lax.with_sharding_constraint(x, NamedSharding(self.mesh, PartitionSpec(self.batch, *entries)))
