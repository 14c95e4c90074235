"""Arrays and their placement."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Layout

from autofit._compat._private import Private

_array = Private("array", "read where arguments lie")
_pxla = Private("interpreters.pxla", "keep the layouts of arguments")
_literals = Private("literals", "compile a step's constants for another device")
_lax = Private("lax.lax", "keep weak types, and make arrays in host memory")

# XLA packs elements of these widths into bytes. One of 1 or 6 bits takes a whole byte.
_PACKED_BITS = (2, 4)


def array_bytes(shape: Sequence[int], dtype: Any) -> int:
    """What XLA stores an array in. `itemsize` and `nbytes` count a byte for each 4-bit element."""
    return (math.prod(shape) * _element_bits(dtype) + 7) // 8


@functools.cache
def _element_bits(dtype: Any) -> int:
    if dtype is None:  # A token.
        return 0
    if jax.dtypes.issubdtype(dtype, np.number) and (bits := jax.dtypes.itemsize_bits(dtype)) in _PACKED_BITS:
        return bits
    return 8 * getattr(dtype, "itemsize", 0)


def array_type() -> Any:
    """The class of concrete arrays, other than those of keys."""
    return _array.ArrayImpl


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


def placements(leaves: Sequence[Any]) -> list[Any]:
    """The shardings of the plain arrays among `leaves`, or False for one that is not committed to its own."""
    return [x._committed and x._sharding for x in leaves if type(x) is _array.ArrayImpl]


def own_layout(x: Any) -> Layout | None:
    """The layout that `jax.jit` would take from an argument, or None if that is the default one."""
    if not (isinstance(x, jax.ShapeDtypeStruct) or (type(x) is _array.ArrayImpl and x._committed)):
        return None
    layout, aval = x.format.layout, jax.typeof(x)
    if not isinstance(layout, Layout) or _pxla.is_default_layout(layout, x.sharding, aval):
        return None
    # The CPU spells out that it has no tiles, which would forbid a TPU the ones that it needs.
    is_plain = not layout.tiling and jax.dtypes.itemsize_bits(x.dtype) >= 8
    return Layout(layout.major_to_minor) if is_plain else layout


def typed_as(x: Any, aval: Any) -> Any:
    """`x`, weakly typed if and only if `aval` is."""
    weak = getattr(aval, "weak_type", False)
    same = getattr(jax.typeof(x), "weak_type", False) == weak
    return x if same else _lax._convert_element_type(x, aval.dtype, weak_type=weak)


def without_mesh(constant: Any) -> Any:
    """A constant whose type names no mesh, and so no kind of device. Even a literal's does.

    Nor is it committed to a device.
    """
    if isinstance(constant, jax.Ref | jax.core.Tracer):
        return constant
    aval = jax.typeof(constant)
    is_tied = (
        is_concrete(constant) and is_committed(constant) and aval.memory_space is jax.memory.Space.Device
    )
    if aval.sharding.mesh.empty and not is_tied:
        return constant
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
        with jax.core.eval_context():
            data: Any = np.asarray(jax.random.key_data(constant))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(constant))
    plain = jax.core.ShapedArray(aval.shape, aval.dtype, weak_type=aval.weak_type)
    return _literals.TypedNdArray(np.asarray(constant, aval.dtype), aval=plain)


def ref_contents(ref: Any) -> Any:
    """The array inside a concrete `jax.Ref`, not a copy of it."""
    return ref._refs._buf


def blank(aval: Any) -> Any:
    """An array for a loop to fill. One on the host is never made on the device, and is not initialised."""
    if aval.memory_space is not jax.memory.Space.Host:
        return jax.numpy.zeros_like(aval)
    scalar = _lax.empty2(aval.dtype, memory_space=aval.memory_space)
    sharding = None if aval.sharding.mesh.empty else aval.sharding
    return jax.lax.broadcast(scalar, aval.shape, out_sharding=sharding)
