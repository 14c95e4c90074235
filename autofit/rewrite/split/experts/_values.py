"""What can be proved of a value before the step runs: which others it equals, its bounds, its entries.

Each value has an *origin*, the first one that is sure to equal it. Origins reach across barriers and from a
forward loop into its backward loop, so a residual is known for what it was when it was made. Inside a loop,
equal means equal at the same step. An origin may be out of scope: it is there to be asked about, not read.
"""

from collections.abc import Callable, Hashable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from autofit.graph import Const, Node, Var, kinds, ragged
from autofit.rewrite.split._known import known_value

Bounds = tuple[float, float]
_PURE = kinds.LIGHT | kinds.PRODUCTS | kinds.ORDERING | ragged.PRODUCTS
_RESHAPES = {"reshape", "squeeze", "broadcast_in_dim", "copy", "sharding_constraint"}
# Every entry of a result is an entry of the first operand.
_PICKS = _RESHAPES | {"slice", "dynamic_slice", "transpose", "rev", "split", "unstack", "tile"}

_NEVER_FILLING = (lax.GatherScatterMode.CLIP, lax.GatherScatterMode.PROMISE_IN_BOUNDS)


def _broadcast(node: Node, x: np.ndarray) -> np.ndarray:
    places = node.params["broadcast_dimensions"]
    sizes = dict(zip(places, x.shape))
    x = x.transpose(sorted(range(x.ndim), key=places.__getitem__))
    return x.reshape([sizes.get(d, 1) for d in range(len(node.outputs[0].shape))])


def _transposes(node: Node) -> bool:
    """A `reshape` may take its operand's dimensions in another order, and so may a `broadcast_in_dim`."""
    dims = node.params.get("dimensions" if node.op == "reshape" else "broadcast_dimensions") or ()
    return list(dims) != sorted(dims)


def _iota(node: Node) -> np.ndarray:
    shape, dim = node.outputs[0].shape, node.params["dimension"]
    return np.arange(shape[dim]).reshape(-1, *[1] * (len(shape) - dim - 1))


def _entrywise(fn: Callable[..., Any]) -> Callable[..., Any]:
    return lambda node, *args: fn(*args)


# The integer arithmetic that JAX makes indices with. `div` and `rem` round toward zero.
_EVALUATE: dict[str, Callable[..., Any]] = {
    "iota": _iota,
    "broadcast_in_dim": _broadcast,
    "reshape": lambda node, x: x.transpose(node.params["dimensions"] or range(x.ndim)).reshape(
        node.outputs[0].shape
    ),
    "tile": lambda node, x: np.tile(x, node.params["reps"]),
    "concatenate": lambda node, *xs: np.concatenate(xs, node.params["dimension"]),
    "convert_element_type": lambda node, x: x,
    "select_n": lambda node, which, *cases: np.choose(which.astype(np.intp), cases),
    "div": lambda node, x, y: (x - np.fmod(x, y)) // y if y.all() else None,
    "rem": lambda node, x, y: np.fmod(x, y) if y.all() else None,
    "add": _entrywise(np.add),
    "sub": _entrywise(np.subtract),
    "mul": _entrywise(np.multiply),
    "max": _entrywise(np.maximum),
    "min": _entrywise(np.minimum),
    "sign": _entrywise(np.sign),
    "and": _entrywise(np.bitwise_and),
    "eq": _entrywise(np.equal),
    "ne": _entrywise(np.not_equal),
    "lt": _entrywise(np.less),
}


def is_integer(v: Var) -> bool:
    return v.dtype is not None and jnp.issubdtype(v.dtype, jnp.integer)


class Values:
    """Told of a graph's nodes in order, it answers for the values made so far.

    Attributes:
      makers: The node that makes each value, in that value's own graph or body.
    """

    def __init__(self) -> None:
        self.makers: dict[Var, Node] = {}
        self._origins: dict[Var, Var] = {}
        self._first: dict[Hashable, Any] = {}
        self._parts: dict[tuple[Var, Hashable], Var] = {}
        self._bounds: dict[Var, Bounds] = {}
        self._varying: dict[Var, set[int]] = {}
        self._computable: set[Var] = set()
        self._entries: dict[Var, np.ndarray | None] = {}

    def add(self, node: Node) -> None:
        """Takes note of a node without bodies."""
        self.makers.update(dict.fromkeys(node.outputs, node))
        if node.op not in _PURE:
            return
        key = (node.op, *map(self.origin, node.inputs), *node.params.items())
        first = self._first.setdefault(key, node)
        if first is not node:
            self._origins.update(zip(node.outputs, first.outputs))
            return
        for v in filter(is_integer, node.outputs):
            found, limits = self._find_bounds(node, v), jnp.iinfo(v.dtype)
            if found and limits.min <= found[0] and found[1] <= limits.max:
                self._bounds[v] = found
        out = node.outputs[0]
        if (varying := self._find_varying(node)) is not None:
            self._varying[out] = varying
        is_exact = node.op == "broadcast_in_dim" or all(
            is_integer(v) or v.dtype == bool for v in (*node.inputs, out)
        )
        given = (isinstance(v, Const) or v in self._computable for v in map(self.origin, node.inputs))
        if node.op in _EVALUATE and is_exact and all(given) and node.params.get("out_dtype") is None:
            self._computable.add(out)

    def equate(self, v: Var, source: Var) -> None:
        self._origins[v] = self.origin(source)

    def join(self, whole: Var, part: Var, way: Hashable) -> None:
        """`whole` holds `part` as each step or device made it. `way` says how they are laid together."""
        self._parts[whole, way] = self.origin(part)

    def take(self, part: Var, whole: Var, way: Hashable) -> None:
        """`part` is one step's or device's share of `whole`."""
        self._origins[part] = self._parts.setdefault((self.origin(whole), way), part)

    def origin(self, v: Var) -> Var:
        if isinstance(v, Const):
            return self._first.setdefault(v.identity, v)
        return self._origins.get(v, v)

    def maker(self, v: Var, *ops: str) -> Node | None:
        """The node that makes the origin of `v`, if it is one of `ops`."""
        node = self.makers.get(self.origin(v))
        return node if node and node.op in ops else None

    def flat(self, v: Var) -> Var:
        """The first integer value with the entries of `v` in the same order, whatever its shape and type."""
        while (node := self.makers.get(v := self.origin(v))) and (source := self._unchanged(node)):
            v = source
        return v

    def _unchanged(self, node: Node) -> Var | None:
        out = node.outputs[0]
        if node.op in _RESHAPES:
            return None if _transposes(node) or out.elements != node.inputs[0].elements else node.inputs[0]
        if node.op == "convert_element_type":
            return node.inputs[0] if out in self._bounds and is_integer(node.inputs[0]) else None
        source = self.clipped(out) or self.wrapped(out)
        return source if source and self.bounds(source)[0] >= 0 else None

    def clipped(self, v: Var) -> Var | None:
        """`x`, if `v` is `maximum(x, 0)`."""
        if node := self.maker(v, "max"):
            for x, zero in (node.inputs, node.inputs[::-1]):
                if self.bounds(zero) == (0, 0) and x.shape == v.shape:
                    return x
        return None

    def wrapped(self, v: Var) -> Var | None:
        """`x`, if `v` is `x` wherever that is not negative. This is how JAX counts indices from the end."""
        node = self.makers.get(v) or self.maker(v, "select_n")
        if node and node.op == "select_n" and (test := self.maker(node.inputs[0], "lt")):
            x, zero = test.inputs
            if self.bounds(zero) == (0, 0) and self.origin(x) is self.origin(node.inputs[1]):
                return node.inputs[1]
        return None

    def bounds(self, v: Var) -> Bounds:
        """No entry of `v` lies outside these."""
        v = self.origin(v)
        if not is_integer(v):
            return -np.inf, np.inf
        if v not in self._bounds and v.elements and (value := known_value(v)) is not None:
            self._bounds[v] = int(value.min()), int(value.max())
        return self._bounds.get(v, (jnp.iinfo(v.dtype).min, jnp.iinfo(v.dtype).max))

    def _find_bounds(self, node: Node, v: Var) -> Bounds | None:
        op, given = node.op, list(map(self.bounds, node.inputs))
        if op in _PICKS or op == "convert_element_type":
            return given[0]
        if op == "gather" and node.params["mode"] in _NEVER_FILLING:
            return given[0]
        if op == "iota":
            return 0, v.shape[node.params["dimension"]] - 1
        if op in ("argmax", "argmin"):
            return 0, node.inputs[0].shape[node.params["axes"][0]] - 1
        if op == "top_k" and v is node.outputs[1]:
            return 0, node.inputs[0].shape[node.params.get("axis", -1)] - 1
        if op == "sort":
            return given[node.outputs.index(v)]
        if op == "select_n" and (x := self.wrapped(v)) and self.bounds(x)[0] >= 0:
            return self.bounds(x)
        if op in ("select_n", "concatenate", "stack"):
            lows, highs = zip(*(given[1:] if op == "select_n" else given))
            return min(lows), max(highs)
        if op in ("add", "max", "min"):
            combine: Any = {"add": sum, "max": max, "min": min}[op]
            lows, highs = zip(*given)
            return combine(lows), combine(highs)
        return None

    def is_uniform(self, v: Var, dim: int) -> bool:
        """Whether `v` is the same all along `dim`."""
        return dim not in self._dims(v)

    def _dims(self, v: Var) -> set[int]:
        return self._varying.get(self.origin(v), {d for d, size in enumerate(v.shape) if size > 1})

    def _find_varying(self, node: Node) -> set[int] | None:
        if node.op == "broadcast_in_dim":
            return {node.params["broadcast_dimensions"][d] for d in self._dims(node.inputs[0])}
        if node.op == "iota":
            return {node.params["dimension"]}
        return set[int]().union(*map(self._dims, node.inputs)) if node.op in kinds.ELEMENTWISE else None

    def entries(self, v: Var) -> np.ndarray | None:
        """The value of `v`, if constants and integer arithmetic alone make it."""
        v = self.origin(v)
        if v not in self._computable:
            return known_value(v)
        if v not in self._entries:
            node = self.makers[v]
            args = list(map(self.entries, node.inputs))
            with np.errstate(over="ignore"):
                value = None if any(x is None for x in args) else _EVALUATE[node.op](node, *args)
            self._entries[v] = (
                None if value is None else np.broadcast_to(np.asarray(value).astype(v.dtype), v.shape)
            )
        return self._entries[v]

    def is_filled(self, v: Var, value: int) -> bool:
        return (found := self.entries(v)) is not None and bool((found == value).all())

    def is_range(self, v: Var) -> bool:
        """Whether the entries of `v` are 0, 1, 2 and so on."""
        found = self.entries(v) if is_integer(v) else None
        return found is not None and np.array_equal(found.ravel(), np.arange(v.elements))
