"""One call's arguments: which are traced, and which are part of the program."""

import copy
import dataclasses
import itertools
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from autofit import _compat as compat
from autofit._base.errors import InputError
from autofit.capture._order import keys_in_order

ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct, jax.Ref)
_NUMPY = (np.ndarray, np.generic)
NUMBERS = (int, float, complex)
_ANY_NUMBER = ["any number"]


@dataclasses.dataclass(frozen=True)
class Static:
    """A whole argument that the step's wrapper treats as static. It is one leaf, whatever it holds."""

    value: Any


def abstract(x: Any) -> jax.ShapeDtypeStruct:
    """The type of `x`, with its placement if it is committed to one."""
    if isinstance(x, jax.ShapeDtypeStruct):
        return x
    aval = jax.typeof(x)
    held = compat.ref_contents(x) if isinstance(x, jax.Ref) and not isinstance(x, jax.core.Tracer) else x
    sharding = held.sharding if compat.is_concrete(held) and compat.is_committed(held) else None
    return jax.ShapeDtypeStruct(
        aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=sharding, is_ref=compat.is_ref(aval)
    )


class Call:
    """Arguments as flat leaves. Python scalars are traced if their type is one of `scalars`.

    `kinds` and `places` tell calls apart as `jax.jit` would. Every call builds them, so they hold objects
    that already exist, and mostly compare by identity.

    A bare step sees more. Its Python numbers are all of one kind, and `numbers` tells them apart. `orders`
    has the keys of its dicts, and `numpy` the position and type of each NumPy value among `arrays`.
    """

    __slots__ = ("arrays", "kinds", "leaves", "numbers", "numpy", "orders", "places", "tree")
    tree: Any

    def __init__(
        self, args: Sequence[Any], kwargs: dict[str, Any], scalars: tuple[type, ...], is_bare: bool
    ) -> None:
        nodes: list[Any] = []
        collect: Any = nodes.append if is_bare else None
        leaves, self.tree = jax.tree_util.tree_flatten((tuple(args), kwargs), collect)
        self.orders = keys_in_order(nodes) if is_bare else []
        plain, self.leaves, self.arrays = compat.array_type(), leaves, leaves
        self.kinds = [x.aval if type(x) is plain else _kind(x, scalars, is_bare) for x in leaves]
        self.places = compat.placements(leaves)
        self.numbers: tuple[str, ...] = ()  # As text, which tells 1 from 1.0 and 0.0 from -0.0.
        if len(self.places) < len(leaves) and list in map(type, self.kinds):
            self.arrays = list(itertools.compress(leaves, self.mask))
            self.numbers = tuple(repr(x) for x, kind in zip(leaves, self.kinds) if kind is _ANY_NUMBER)
        self.numpy: list[tuple[int, Any]] = []
        if is_bare and len(self.places) < len(self.arrays):
            self.numpy = [(i, x.dtype) for i, x in enumerate(self.arrays) if isinstance(x, _NUMPY)]

    @property
    def mask(self) -> list[bool]:
        """Which leaves are traced."""
        return [type(kind) is not list for kind in self.kinds]

    def statics(self) -> list[Any]:
        """What tells the leaves that are not traced apart."""
        return [*(kind for kind in self.kinds if type(kind) is list), self.numbers]

    def layouts(self) -> dict[int, Any]:
        """The layouts other than the default, by position in `arrays`. Too slow to read on every call."""
        return {i: layout for i, x in enumerate(self.arrays) if (layout := compat.own_layout(x)) is not None}

    def with_arrays(self, arrays: Sequence[Any]) -> "Call":
        """This call, to be traced as if it had other arrays. It is still told apart by its own."""
        other, given = copy.copy(self), iter(arrays)
        other.arrays = list(arrays)
        other.leaves = [next(given) if m else x for x, m in zip(self.leaves, self.mask)]
        return other

    def rebuilt(self, arrays: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments, with `arrays` for the traced leaves."""
        given = iter(arrays)
        leaves = [
            next(given) if m else x.value if isinstance(x, Static) else x
            for x, m in zip(self.leaves, self.mask)
        ]
        return self.tree.unflatten(leaves)

    def traced_tree(self) -> Any:
        """The structure that a compiled step takes: no static arguments, and None for other non-arrays."""
        marks = [0 if m else x if isinstance(x, Static) else None for x, m in zip(self.leaves, self.mask)]
        args, kwargs = self.tree.unflatten(marks)
        args = tuple(x for x in args if not isinstance(x, Static))
        return jax.tree.structure((args, {k: x for k, x in kwargs.items() if not isinstance(x, Static)}))

    def paths(self) -> list[Any]:
        """The key path of each leaf."""
        return [path for path, _ in jax.tree.leaves_with_path(self.tree.unflatten(range(len(self.leaves))))]

    def number_positions(self) -> list[int]:
        """Where among the leaves each of `numbers` is."""
        return [i for i, kind in enumerate(self.kinds) if kind is _ANY_NUMBER]


def _kind(x: Any, scalars: tuple[type, ...], numbers_apart: bool) -> Any:
    """A tuple for a traced leaf, and a list for a static one."""
    if isinstance(x, jax.ShapeDtypeStruct):
        return (x, None)
    if isinstance(x, ARRAYS) or type(x) in scalars:
        try:
            spec = abstract(x)
        except (TypeError, OverflowError) as error:
            raise InputError(
                f"The step was given a value that JAX cannot take as an array: {error}"
            ) from None
        return (jax.typeof(x), spec.sharding)
    if numbers_apart and type(x) in NUMBERS:
        return _ANY_NUMBER
    value = x.value if isinstance(x, Static) else x
    if isinstance(value, numbers.Real):
        return [type(value), repr(value)]
    try:
        digest = hash(value)  # An object that was changed in place still equals itself.
    except TypeError:
        raise InputError(
            f"The step was given a {type(value).__name__}, which is neither an array nor hashable, so "
            "autofit could not tell if it changed between calls. Make it a pytree or a frozen dataclass, or "
            "bind it with functools.partial."
        ) from None
    return [type(value), digest, value]
