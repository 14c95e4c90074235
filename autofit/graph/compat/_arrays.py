"""Arrays and their placement."""

from typing import Any

import jax
from jax._src import array

ArrayImpl = array.ArrayImpl


def specified(sharding: Any) -> Any:
    """A sharding from a jit equation's parameters, or None where the user gave none."""
    return sharding if isinstance(sharding, jax.sharding.Sharding) else None


def single_device_sharding(device: Any) -> Any:
    make = getattr(jax.sharding, "make_single_device_sharding", None)  # 0.12 deprecates the class.
    return (make or jax.sharding.SingleDeviceSharding)(device)


def is_concrete(value: Any) -> bool:
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)


def is_committed(array: Any) -> bool:
    return getattr(array, "_committed", True)


def ref_contents(ref: Any) -> Any:
    """The array inside a concrete `jax.Ref`, not a copy of it."""
    return ref._refs._buf
