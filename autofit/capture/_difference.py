"""Whether two jaxprs are the same computation but for the values of some constants, and which those are."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from autofit import _compat as compat

# Where a constant is. `(3, 1)` is operand 1 of equation 3, and `(3, "branches", 0, 5, 1)` is operand 1 of
# equation 5 in that equation's first branch. `(CONSTS, 0)` and `(RESULTS, 0)` stand in for an equation.
Site = tuple[int | str, ...]
CONSTS, RESULTS = "consts", "results"

# The other parameters of these only guide differentiation, and are new Python functions in every trace.
_MEANINGFUL = {
    "custom_jvp_call": ("call_jaxpr",),
    "custom_vjp_call": ("call_jaxpr",),
    "remat2": ("jaxpr", "prevent_cse", "differentiated"),
}


class Constant(NamedTuple):
    aval: Any
    value: Any

    def array(self) -> np.ndarray:
        if jax.dtypes.issubdtype(self.aval.dtype, jax.dtypes.prng_key):
            with compat.eagerly():
                return np.asarray(jax.random.key_data(self.value))
        return np.asarray(self.value, self.aval.dtype)

    def bits(self) -> bytes:
        return self.array().tobytes()


class Difference:
    """Compares two jaxprs for their values. Their derivatives may differ unseen.

    Attributes:
      constants: For each constant that differs, what it is in the first jaxpr and in the second.
      is_only_constants: Whether all else is known to be the same. If not, `constants` may be incomplete.
    """

    def __init__(self, old: Any, new: Any) -> None:
        self.constants: dict[Site, tuple[Constant, Constant]] = {}
        self._open: set[tuple[int, int]] = set()
        self.is_only_constants = self._jaxprs(old, new, ())

    def _jaxprs(self, old: Any, new: Any, here: Site) -> bool:
        (a, a_consts), (b, b_consts) = compat.open_jaxpr(old), compat.open_jaxpr(new)
        twins: dict[Any, Any] = {}

        def define(xs: Sequence[Any], ys: Sequence[Any]) -> bool:
            twins.update(zip(xs, ys))
            return [x.aval for x in xs] == [y.aval for y in ys]

        def read(xs: Sequence[Any], ys: Sequence[Any], where: int | str) -> bool:
            return len(xs) == len(ys) and all(
                self._constant(Constant(x.aval, x.val), Constant(y.aval, y.val), (*here, where, i))
                if isinstance(x, core.Literal) and isinstance(y, core.Literal)
                else not isinstance(x, core.Literal) and twins[x] is y
                for i, (x, y) in enumerate(zip(xs, ys))
            )

        if len(a.eqns) != len(b.eqns) or not (
            define(a.constvars, b.constvars) and define(a.invars, b.invars)
        ):
            return False
        same = True
        for i, (v, x, y) in enumerate(zip(a.constvars, a_consts, b_consts)):
            same &= self._constant(Constant(v.aval, x), Constant(v.aval, y), (*here, CONSTS, i))
        for i, (p, q) in enumerate(zip(a.eqns, b.eqns)):
            if p.primitive is not q.primitive or p.params.keys() != q.params.keys():
                return False
            same &= read(p.invars, q.invars, i) & define(p.outvars, q.outvars) & (p.ctx == q.ctx)
            if len(p.outvars) != len(q.outvars):
                return False
            for name in _MEANINGFUL.get(p.primitive.name, p.params):
                same &= self._parameter(p.params[name], q.params[name], (*here, i, name))
        return read(a.outvars, b.outvars, RESULTS) and same

    def _parameter(self, old: Any, new: Any, here: Site) -> bool:
        if old is new:  # An inner `jit` is traced once, so most of a large step is skipped here.
            return True
        if type(old) is not type(new):
            return False
        if compat.is_jaxpr(old):
            return self._jaxprs(old, new, here)
        if isinstance(old, tuple | list):
            same = [self._parameter(x, y, (*here, i)) for i, (x, y) in enumerate(zip(old, new))]
            return len(old) == len(new) and all(same)
        if isinstance(old, float | complex | np.generic):
            return repr(old) == repr(new)
        if (parts := _parts(old)) is None:
            return _is_equal(old, new)
        if (pair := (id(old), id(new))) in self._open:  # A function that calls itself.
            return True
        self._open.add(pair)
        same_parts = self._parameter(parts, _parts(new), here)
        self._open.remove(pair)
        return same_parts

    def _constant(self, old: Constant, new: Constant, site: Site) -> bool:
        if old.aval != new.aval:
            return False
        if old.value is new.value:
            return True
        if not (_is_readable(old) and _is_readable(new)):
            return False
        if old.bits() != new.bits():
            self.constants[site] = old, new
        return True


def _parts(value: Any) -> tuple[Any, ...] | None:
    """What a callback or a kernel's description is made of. Each trace makes its own, equal to no other."""
    if isinstance(value, Mapping):
        return tuple(value.items())
    if type(value) is functools.partial:
        return value.func, value.args, value.keywords
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("jax."):
        return tuple(getattr(value, field.name, None) for field in dataclasses.fields(value))
    if inspect.isfunction(value):
        with contextlib.suppress(ValueError):  # A variable that it closes over is not set.
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return id(value.__code__), id(value.__globals__), value.__defaults__, value.__kwdefaults__, cells
    return None


def _is_equal(old: Any, new: Any) -> bool:
    """A callback may close over anything, such as a dataclass of arrays or tracers, whose `==` raises."""
    with contextlib.suppress(Exception):
        return not isinstance(old, np.ndarray | jax.Array) and (old == new) is True
    return False


def _is_readable(constant: Constant) -> bool:
    is_array = isinstance(constant.aval, jax.core.ShapedArray) and not isinstance(
        constant.value, jax.core.Tracer
    )
    return is_array and getattr(constant.value, "is_fully_addressable", True)
