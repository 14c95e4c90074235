"""What a constant's entries show before the step runs."""

from collections.abc import Mapping

import jax
import numpy as np

from autofit.graph import Const, Node, Var


def known_value(v: Var) -> np.ndarray | None:
    """The value of a constant, if this process can read it."""
    if not isinstance(v, Const) or isinstance(v.value, jax.core.Tracer):
        return None
    return np.asarray(v.value) if getattr(v.value, "is_fully_addressable", True) else None


def is_zero(v: Var, makers: Mapping[Var, Node]) -> bool:
    """Whether `v` is a constant of zeros, or a broadcast or a cast of one."""
    while (node := makers.get(v)) and node.op in ("broadcast_in_dim", "convert_element_type", "reshard"):
        v = node.inputs[0]
    return (value := known_value(v)) is not None and not value.any()


def arange_dim(v: Var) -> int | None:
    """The dimension along which a constant counts 0, 1, 2 and so on, if all its others have length 1."""
    value = known_value(v) if v.elements in v.shape else None
    counts = value is not None and np.array_equal(value.ravel(), np.arange(v.elements))
    return v.shape.index(v.elements) if counts else None
