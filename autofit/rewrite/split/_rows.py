"""One slice of the batch: cutting it out, writing it back, and what depends on its position."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p

from autofit.graph.axes import Axis
from autofit.rewrite.split._typed import device_count, entry, here, regrouped


@dataclasses.dataclass(frozen=True)
class Rows:
    """Rows `start..start+count-1` of each of `groups` equal groups, out of `total` rows at hand.

    There is a group for each device that the batch is spread over, so that a slice is spread over them all.
    Under a `shard_map` the rows at hand are one device's, and `offset` is the number of its first.
    `number` counts the slices.
    """

    total: int
    groups: int
    start: Any
    count: int
    offset: Any = 0
    number: Any = 0

    def shape(self, shape: Sequence[int], axis: Axis) -> tuple[int, ...]:
        size = axis.outer * self.groups * self.count * axis.inner
        return (*shape[: axis.dim], size, *shape[axis.dim + 1 :])

    def _unfolded(self, x: Any, axis: Axis, rows: int) -> Any:
        """`x` with the groups in one dimension, and each group's rows in the next."""
        sizes = (axis.outer, self.groups, rows * axis.inner)
        names = entry(x, axis.dim)
        fits = self.groups % device_count(jax.typeof(x).sharding, names) == 0
        return regrouped(x, slice(axis.dim, axis.dim + 1), sizes, (None, names if fits else None, None))

    def _folded(self, x: Any, axis: Axis, like: Any) -> Any:
        dims = slice(axis.dim, axis.dim + 3)
        return regrouped(x, dims, [math.prod(x.shape[dims])], [entry(like, axis.dim)])

    def take(self, x: Any, axis: Axis) -> Any:
        unfolded = self._unfolded(x, axis, self.total // self.groups)
        part = lax.dynamic_slice_in_dim(
            unfolded,
            here(self.start) * axis.inner,
            self.count * axis.inner,
            axis.dim + 2,
            allow_negative_indices=False,
        )
        return self._folded(part, axis, x)

    def put(self, whole: Any, part: Any, axis: Axis) -> Any:
        unfolded = lax.dynamic_update_slice_in_dim(
            self._unfolded(whole, axis, self.total // self.groups),
            self._unfolded(part, axis, self.count),
            here(self.start) * axis.inner,
            axis.dim + 2,
            allow_negative_indices=False,
        )
        return self._folded(unfolded, axis, whole)

    def positions(self, size: int, axis: Axis) -> jax.Array:
        """Where the slice's entries lie along the full dimension of `size`."""
        shape = (axis.outer, self.groups, self.count, axis.inner)
        outer, group, row, inner = (lax.broadcasted_iota(np.uint32, shape, d) for d in range(4))
        group_start = group * np.uint32(self.total // self.groups)
        row += group_start + jnp.asarray(here(self.start) + here(self.offset), np.uint32)
        return (outer * np.uint32(size // axis.outer) + row * np.uint32(axis.inner) + inner).ravel()

    def pick(self, full: Any, axis: Axis) -> Any:
        """Like `take`, from a value that has every device's rows."""
        return jnp.take(full, self.positions(full.shape[axis.dim], axis), axis.dim, mode="clip")

    def on_one_of(self, devices: int) -> "Rows":
        """The same slice, as a `shard_map` sees it that divides the rows among `devices`."""
        return dataclasses.replace(self, total=self.total // devices, groups=self.groups // devices)

    def iota(self, shape: Sequence[int], axis: Axis, dtype: Any) -> jax.Array:
        numbers = self.positions(shape[axis.dim], axis).astype(dtype)
        return lax.broadcast_in_dim(numbers, self.shape(shape, axis), (axis.dim,))

    def random_bits(self, keys: Any, shape: Sequence[int], axis: Axis, width: int) -> jax.Array:
        """This slice of the full draw. Partitionable threefry hashes each element's 64-bit index."""
        sliced, drawn = self.shape(shape, axis), range(keys.ndim, len(shape))
        high = low = jnp.zeros(sliced, np.uint32)
        for d in drawn:
            index = (
                self.iota(shape, axis, np.uint32)
                if d == axis.dim
                else lax.broadcasted_iota(np.uint32, sliced, d)
            )
            stride = math.prod(shape[d + 1 :])
            if math.prod(shape[keys.ndim :]) < 2**32:
                low += index * np.uint32(stride)
            else:
                high, low = _add_product(high, low, index, stride)
        words = jax.random.key_data(keys)
        k1, k2 = (lax.broadcast_in_dim(words[..., i], sliced, range(keys.ndim)) for i in range(2))
        a, b = threefry2x32_p.bind(k1, k2, high, low)
        if width == 64:
            return (a.astype(np.uint64) << np.uint64(32)) | b.astype(np.uint64)
        return (a ^ b).astype(f"uint{width}")


def _add_product(high: Any, low: Any, index: Any, stride: int) -> tuple[Any, Any]:
    """`(high, low) + index * stride` in 64 bits, from products of 16-bit halves."""
    for index_shift, half in ((0, index & np.uint32(0xFFFF)), (16, index >> np.uint32(16))):
        for stride_shift in range(0, min(stride.bit_length(), 64 - index_shift), 16):
            term, shift = half * np.uint32(stride >> stride_shift & 0xFFFF), index_shift + stride_shift
            if shift >= 32:
                high += term << np.uint32(shift - 32)
                continue
            total = low + (term << np.uint32(shift))
            high += (total < low).astype(np.uint32) + (term >> np.uint32(16) if shift else np.uint32(0))
            low = total
    return high, low
