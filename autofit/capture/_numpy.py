"""What a bare step does to its NumPy arguments before JAX sees them.

When the step is called, `t - t[0]` and `x /= 255` are NumPy's: in 64 bits, and in place. In a trace they are
JAX's: in 32 bits, and on a copy. They are the equations that read only NumPy arguments and constants. One
that works in place is refused. The rest are run both ways on a call's own values, and refused if they differ.

A trace does not tell `x.sum()` from `jnp.sum(x)`, so both count. Equations in control flow do not.

That is done on the first call, and again when the arguments reach another power of two. Integers must agree,
and floats to 1e-4 of the largest.
"""

import dis
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from autofit import _compat as compat
from autofit._base.errors import InputError
from autofit._base.user_code import is_library_file, short_path
from autofit.capture._arguments import Call
from autofit.capture._step import Step

# What the operators and methods of an array trace to: primitives, and the names of JAX's own `jit`s.
_VIEWS = {"slice", "dynamic_slice", "squeeze", "reshape", "transpose", "rev", "broadcast_in_dim"}
_MOVES = _VIEWS | {"gather", "copy", "select_n"}
_OPERATIONS = _MOVES | {
    *("add", "sub", "mul", "div", "neg", "abs", "pow", "integer_pow", "_power", "remainder", "floor_divide"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not", "convert_element_type", "clip", "round"),
    *("shift_left", "shift_right_arithmetic", "shift_right_logical", "argmax", "argmin", "argsort"),
    *("reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "cumsum", "cumprod", "_std", "_var"),
}
_WIDER = {np.dtype(f"{kind}4"): np.dtype(f"{kind}8") for kind in "iuf"}
# A float is wrong if it is off by this share of the largest. That is a thousand roundings.
_TOLERANCE = 1e-4
# Rounding alone takes the odd float across a threshold, so this share of an operation's results may differ.
_TIES = 0.01
# Integers below this would not overflow if the arguments doubled, even as products of four.
_SAFE_INTEGER = 2**27
_FLOATS_SAMPLED = 1024  # Enough to tell an array's order of magnitude.


class NumpyPart:
    """The equations of a trace that NumPy would have computed.

    Raises:
      InputError: If one of them changes an argument in place.
    """

    def __init__(self, step: Step, call: Call, closed: Any) -> None:
        jaxpr, consts = closed.jaxpr, closed.consts
        self._step, self._eqns = step, []
        self._inputs = {jaxpr.invars[i]: i for i, _ in call.numpy}
        self._constants = {v: x for v, x in zip(jaxpr.constvars, consts) if not isinstance(x, jax.Array)}
        self._returned = {v for v in jaxpr.outvars if not isinstance(v, core.Literal)}
        self._passed: set[tuple[int, ...]] = set()
        views = {v: i for v, i in self._inputs.items() if isinstance(call.arrays[i], np.ndarray)}
        # For each value that NumPy would hold, the 64-bit arguments that it comes from.
        self._sources: dict[Any, set[int]] = {v: set() for v in self._constants}
        for v, i in self._inputs.items():
            is_narrowed = v.aval.dtype in _WIDER and call.arrays[i].dtype != v.aval.dtype
            self._sources[v] = {i} if is_narrowed else set()
        for eqn in jaxpr.eqns:
            operands = [v for v in eqn.invars if not isinstance(v, core.Literal)]
            if not eqn.outvars or not _is_numpys(eqn) or not all(v in self._sources for v in operands):
                continue
            self._eqns.append(eqn)
            self._sources[eqn.outvars[0]] = {i for v in operands for i in self._sources[v]}
            if operands and eqn.invars[0] is operands[0] and operands[0] in views:
                if _name(eqn) in _VIEWS:
                    views[eqn.outvars[0]] = views[operands[0]]
                else:
                    self._refuse_in_place(eqn, call, views[operands[0]])
        computed = [eqn.outvars[0] for eqn in self._eqns if _name(eqn) not in _MOVES]
        whole = [v for v in self._returned if v in self._sources and v.aval.dtype.kind in "iu"]
        self.watched = sorted({i for v in (*computed, *whole) for i in self._sources[v]})
        self._eqns = _needed(self._eqns, {v for v in (*computed, *whole) if self._sources[v]})

    def _refuse_in_place(self, eqn: Any, call: Call, position: int) -> None:
        if operator := _in_place_operator(eqn):
            raise InputError(
                f"{self._step.name} changes the NumPy array {self._names(call, [position])} in place, with "
                f"`{operator}` at {_line(eqn)}. The step is compiled, so the caller's array would stay as it "
                f"is. Write `x = x {operator[:-1]} y`, and return x if the caller needs it."
            )

    def check(self, call: Call) -> None:
        """Refuses a call that needs 64 bits. Arguments as large as some that passed are not tried again."""
        magnitudes = tuple(_magnitude(call.arrays[i]) for i in self.watched)
        if magnitudes not in self._passed:
            with compat.eagerly(), jax.debug_nans(False), jax.debug_infs(False), np.errstate(all="ignore"):
                if self._compare(call) < _SAFE_INTEGER:
                    self._passed.add(magnitudes)

    def _compare(self, call: Call) -> float:
        """Returns the largest integer that was computed."""
        given = {v: call.arrays[i] for v, i in self._inputs.items()} | self._constants
        narrow, wide, largest = _Values(given, is_wide=False), _Values(given, is_wide=True), 0.0
        for eqn in self._eqns:
            narrow.run(eqn)
            wide.run(eqn)
            result = eqn.outvars[0]
            if not self._sources[result] or _name(eqn) in _MOVES:
                continue
            got, want = np.asarray(narrow[result]), np.asarray(wide[result])
            wrong, allowed = _wrong(got, want), 0.0
            if any(v.aval.dtype.kind == "f" for v in eqn.invars):
                # A sum near zero is all rounding. If that matters, it shows in what is made from it.
                allowed = 1.0 if _name(eqn) == "reduce_sum" else _TIES
            if wrong.sum() > allowed * wrong.size:
                self._refuse(call, result, f"`{_name(eqn)}` at {_line(eqn)}", got[wrong][0], want[wrong][0])
            wide[result] = np.where(wrong, got, want).astype(want.dtype)
            if want.dtype.kind in "iu":
                largest = max(largest, _largest(want))
        for v in self._returned & self._sources.keys():
            if self._sources[v] and v.aval.dtype.kind in "iu":
                got, want = np.asarray(narrow[v]), np.asarray(wide[v])
                if (wrong := got != want).any():
                    self._refuse(call, v, "a result", got[wrong][0], want[wrong][0])
                largest = max(largest, _largest(want))
        return largest

    def _refuse(self, call: Call, value: Any, what: str, got: Any, want: Any) -> None:
        raise InputError(
            f"{self._step.name} needs NumPy's 64 bits for {self._names(call, sorted(self._sources[value]))}. "
            f"The step is compiled, so it computes in 32, and {what} would be {got} and not {want}. "
            "Do that arithmetic before the call and pass in its result, or set jax_enable_x64."
        )

    def _names(self, call: Call, positions: Sequence[int]) -> str:
        names = self._step.leaf_names(call)
        return ", ".join("".join(names[i]) for i in positions)


class _Values(dict[Any, Any]):
    """Runs equations as they were traced, or with 64 bits wherever they have 32."""

    def __init__(self, given: dict[Any, Any], is_wide: bool) -> None:
        super().__init__(given)
        self._is_wide = is_wide

    def __getitem__(self, v: Any) -> Any:
        traced_as = v.aval.dtype
        dtype = self._dtype(traced_as)
        if not isinstance(v, core.Literal):
            return np.asarray(super().__getitem__(v)).astype(dtype, copy=False)
        # The 0.1 in the source was rounded as it was traced. Its shortest spelling gives it back.
        value = np.asarray(v.val, traced_as)
        return (value.astype(str) if value.dtype == np.float32 else value).astype(dtype)

    def _dtype(self, dtype: Any) -> Any:
        return _WIDER.get(dtype, dtype) if self._is_wide else dtype

    def run(self, eqn: Any) -> None:
        operands = [self[v] for v in eqn.invars]
        if eqn.primitive.name == "jit":
            body, consts = compat.open_jaxpr(eqn.params["jaxpr"])
            inner = _Values(dict(zip((*body.constvars, *body.invars), (*consts, *operands))), self._is_wide)
            for step in body.eqns:
                inner.run(step)
            results = [inner[v] for v in body.outvars]
        else:
            params = {k: self._dtype(x) if isinstance(x, np.dtype) else x for k, x in eqn.params.items()}
            with jax.enable_x64(self._is_wide):
                results = compat.bind(eqn.primitive, operands, params)
        self.update(zip(eqn.outvars, results))


def _name(eqn: Any) -> str:
    return eqn.params["name"] if eqn.primitive.name == "jit" else eqn.primitive.name


def _needed(eqns: list[Any], wanted: set[Any]) -> list[Any]:
    for eqn in reversed(eqns):
        if eqn.outvars[0] in wanted:
            wanted.update(v for v in eqn.invars if not isinstance(v, core.Literal))
    return [eqn for eqn in eqns if eqn.outvars[0] in wanted]


def _is_numpys(eqn: Any) -> bool:
    return _name(eqn) in _OPERATIONS and "transpose" not in compat.transforms(eqn.source_info)


def _wrong(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    if want.dtype.kind in "biu":  # JAX narrows what NumPy hands it, so that much is the same either way.
        return got != want.astype(got.dtype)
    got, want = got.astype(np.complex128), want.astype(np.complex128)
    scale = np.abs(want[np.isfinite(want)]).max(initial=0)
    return np.isfinite(want) & ~(np.abs(got - want) <= _TOLERANCE * scale)


def _largest(x: Any) -> float:
    return max(float(x.max()), -float(x.min())) if x.size else 0.0


def _magnitude(x: Any) -> int:
    return math.frexp(_largest(x.flat[:_FLOATS_SAMPLED] if x.dtype.kind == "f" else x))[1]


def _instruction(eqn: Any) -> tuple[Any, dis.Instruction | None]:
    """The innermost code of the user's that led to `eqn`, and the instruction in it."""
    for code, offset in compat.instructions(eqn.source_info):
        if not is_library_file(code.co_filename):
            return code, [i for i in dis.get_instructions(code) if i.offset <= offset][-1]
    return None, None


def _in_place_operator(eqn: Any) -> str | None:
    _, at = _instruction(eqn)
    return at.argrepr if at and at.opname == "BINARY_OP" and at.argrepr.endswith("=") else None


def _line(eqn: Any) -> str:
    code, at = _instruction(eqn)
    if at is None or at.positions is None:
        return "an unknown line"
    return f"{short_path(code.co_filename)}:{at.positions.lineno}"
