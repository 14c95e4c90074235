"""What `jax.jit` would tell calls apart by, and when one executable serves two such signatures."""

from typing import Any, NamedTuple

import jax
from jax.experimental.layout import Format

from autofit import _compat as compat
from autofit.capture import Call, abstract
from autofit.runtime._choice import Choice


class Signature(NamedTuple):
    """It holds no array, and leaves out the values of a bare step's Python numbers."""

    context: Any
    kinds: list[Any]
    places: list[Any]
    layouts: dict[int, Any]
    tree: Any
    python: Any  # What only a bare step can tell: the order of its dicts, and which arrays are NumPy's.

    def without_arrays(self) -> "Signature":
        kinds = [kind if type(kind) is list else None for kind in self.kinds]
        return self._replace(kinds=kinds, places=[], layouts={}, python=None)


def accepts(choice: Choice, call: Call, layouts: dict[int, Any]) -> bool:
    """Whether `choice` takes these arrays as they are, though it was made from other descriptions of them."""
    captured, executable = choice.captured, choice.executable
    compiled = compat.input_shardings(executable) if executable else captured.shardings
    here = compat.single_device_sharding(captured.devices[0])
    returned = set(captured.unchanged.values())
    for i, given in enumerate(map(abstract, call.arrays)):
        spec, expected, asked = captured.specs[i], compiled[i], captured.in_formats[i]
        if expected is not None and i in choice.mover.places:  # It is moved from where it was planned to be.
            expected = spec.sharding or here
        if _type(spec) != _type(given):
            return False
        step_sets_layout = isinstance(asked, Format) and i not in captured.layouts
        if not step_sets_layout and layouts.get(i) != captured.layouts.get(i):
            return False
        if expected is None and executable and i not in returned:
            placed = True  # The step does not read it.
        elif given.sharding is None:
            placed = spec.sharding is None or asked is not None
        else:
            placed = given.sharding.is_equivalent_to(expected or spec.sharding or here, given.ndim)
        if not placed:
            return False
    return True


def _type(spec: jax.ShapeDtypeStruct) -> tuple[Any, ...]:
    dtype = jax.dtypes.canonicalize_dtype(spec.dtype, allow_extended_dtype=True)
    return spec.shape, dtype, spec.weak_type, spec.is_ref
