"""A user's step behind its wrappers: `jax.jit`, `pmap`, NNX, Equinox, `partial` and methods."""

import functools
import inspect
import itertools
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from autofit import _compat as compat
from autofit._base.checks import is_integer
from autofit._base.errors import InputError
from autofit.capture._arguments import NUMBERS, Call, Static
from autofit.capture._order import keys_in_order
from autofit.capture._python import BareFunction, nodes_of

# NNX must be told the donated positions before any call shows how many `*args` there are.
_MOST_ARGUMENTS = 256


def _unbind(fn: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """Takes bound arguments off a wrapper or an NNX object. Any others stay part of the function."""
    inner: Any = fn
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}
    while True:
        if isinstance(inner, functools.partial):
            inner, args, kwargs = inner.func, (*inner.args, *args), {**inner.keywords, **kwargs}
        elif inspect.ismethod(inner):
            inner, args = inner.__func__, (inner.__self__, *args)
        elif cached := compat.nnx_cached_partial(inner):
            inner, args = cached[0], (*cached[1], *args)
        elif compat.is_nnx_node(inner):
            inner, args = type(inner).__call__, (inner, *args)
        elif compat.is_wrapper(inner) or compat.holds_nnx((args, kwargs)):
            return inner, args, kwargs
        else:
            return fn, (), {}


class Step:
    """Turns calls of a step into flat calls of a pure function, and gives those to a handler.

    Attributes:
      bare: For a bare step that is to be called more than once, what stands in for its Python code.
      reads_calls_as_jit: Every leaf of a call is traced, Python's numbers too.
      is_initialiser: It is called once, and each of its results gets memory of its own, to be donated later.
    """

    def __init__(self, fn: Any, donate: Any = None, is_initialiser: bool = False) -> None:
        if not callable(fn):
            raise InputError(f"The step must be a function, not {type(fn).__name__}.")
        self.fn, self.bound_args, self.bound_kwargs = _unbind(fn)
        self.name, self.is_initialiser = _name(self.fn), is_initialiser
        self.is_bare = not compat.is_wrapper(self.fn)
        self.compiler_options = compat.compiler_options(self.fn)
        self._static_positions, self._static_names = compat.static_arguments(self.fn)
        self.parameters = [] if compat.is_nnx_jit_partial(self.fn) else _positional_parameters(self.fn)
        self.donated = self._donated(donate)
        # `jax.jit` traces Python scalars. Equinox does not, and a bare step sees them as they are.
        self._scalars = () if self.is_bare or compat.is_filter_jit(self.fn) else (bool, *NUMBERS)
        self.reads_calls_as_jit = bool(self._scalars) and not (self._static_positions or self._static_names)
        self._lock = threading.Lock()
        self._bridge: compat.NnxBridge | compat.PmapBridge | None = None
        self.bare: BareFunction | None = None
        if self.is_bare and not is_initialiser:
            self.bare = BareFunction(self.fn, self.name, functools.partial(_argument_name, self.parameters))
        self.pure = self.bare or compat.nestable(self.fn)
        if compat.is_pmap(self.fn):
            self._bridge = compat.PmapBridge(self.fn)
            self.pure = self._bridge.pure
        elif compat.is_nnx_jit(self.fn):
            self._connect_nnx()

    def _donated(self, donate: Any) -> set[str]:
        chosen = () if donate is None else donate if isinstance(donate, tuple | list | set) else (donate,)
        known = _parameters(self.fn) if self.parameters else []
        is_open = not known or any(p.kind is p.VAR_POSITIONAL for p in known)
        names = set()
        for item in chosen:
            if (
                is_integer(item)
                and item >= 0
                and (is_open or item + len(self.bound_args) < len(self.parameters))
            ):
                names.add(self.argument_name(item + len(self.bound_args)))
            elif isinstance(item, str) and (not known or item in (p.name for p in known)):
                names.add(item)
            else:
                raise InputError(
                    f"donate takes the positions or names of arguments, and {item!r} is neither. "
                    f"The step's are: {', '.join(self.parameters[len(self.bound_args) :])}."
                )
        return names

    def argument_name(self, key: int | str) -> str:
        return key if isinstance(key, str) else _argument_name(self.parameters, key)

    def leaf_names(self, call: Call) -> list[tuple[str, str]]:
        """For each traced leaf, its argument's name and its path within that argument."""
        paths = compat.attribute_paths(call.tree.unflatten(range(len(call.leaves))))
        return list(map(self._leaf_name, itertools.compress(paths, call.mask)))

    def names(self, call: Call, positions: Sequence[int]) -> list[str]:
        """What the user would call the leaves at `positions`, traced or not."""
        paths = call.paths()
        return ["".join(self._leaf_name(paths[i])) for i in positions]

    def _leaf_name(self, path: Any) -> tuple[str, str]:
        key = getattr(path[1], "key", getattr(path[1], "idx", 0))
        return self.argument_name(key), jax.tree_util.keystr(path[2:])

    def batch_axes(self, call: Call, given: Any) -> tuple[tuple[str, int], ...]:
        """`given`, which is like `vmap`'s `in_axes` or maps argument names to such, as (path, axis) pairs."""
        if given is None:
            return ()
        args, kwargs = call.tree.unflatten([i if m else None for i, m in enumerate(call.mask)])
        arguments = {self.argument_name(i): value for i, value in enumerate(args)} | kwargs
        if is_integer(given) and args:
            given = {self.argument_name(len(args) - 1): given}
        elif isinstance(given, tuple | list):
            given = {self.argument_name(i + len(self.bound_args)): axes for i, axes in enumerate(given)}
        names = dict(zip((i for i, m in enumerate(call.mask) if m), map("".join, self.leaf_names(call))))
        try:
            if not isinstance(given, Mapping):
                raise TypeError("it is neither a tuple nor a dict")
            pairs = [
                (i, axis)
                for name, axes in given.items()
                for axis, part in _by_prefix(axes, arguments[name])
                for i in jax.tree.leaves(part)
            ]
            ranks = {i: len(getattr(call.leaves[i], "shape", ())) for i, _ in pairs}
            found = tuple((names[i], range(ranks[i])[axis]) for i, axis in pairs if ranks[i])
            if not found:
                raise ValueError("it names no axis of any array")
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise InputError(
                f"batch_axes={given!r} does not match the step's arguments ({type(error).__name__}: "
                f"{error}). Give an axis or None for each of ({', '.join(arguments)}), or a dict such as "
                "{'batch': 0}."
            ) from None
        return found

    def flatten(self, args: Sequence[Any], kwargs: dict[str, Any], has_static: bool = True) -> Call:
        """`has_static` is False for the arguments of a compiled `jit`, which leave the static ones out."""
        if has_static and (self._static_positions or self._static_names):
            positions = {i + len(args) if i < 0 else i for i in self._static_positions}
            args = [Static(x) if i in positions else x for i, x in enumerate(args)]
            kwargs = {k: Static(x) if k in self._static_names else x for k, x in kwargs.items()}
        call = Call(args, kwargs, self._scalars, self.is_bare)
        if self.bare and self._bridge:  # Flax has sorted these arguments.
            call.orders = keys_in_order(nodes_of(self.bare.current.given))
        return call

    def enter(self, args: Sequence[Any], kwargs: dict[str, Any], handler: Callable, runs: bool) -> Any:
        """Calls `handler` on the arguments of `pure`.

        If it `runs` the step, its results are made the step's: changes are written back to NNX objects, say.
        """
        if self.bound_args or self.bound_kwargs:
            args, kwargs = self.bind(args, kwargs)
        return self.enter_bound(args, kwargs, handler, runs)

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """The arguments of `fn`, given those of the step."""
        return (*self.bound_args, *args), {**self.bound_kwargs, **kwargs}

    def run_eagerly(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Runs the step's Python without its `jit`, so that nothing is donated, and on copies of objects."""
        args, kwargs = with_objects_cloned(self.bind(args, kwargs))
        is_kept = self.is_bare or compat.is_pmap(self.fn) or compat.is_nnx_jit_partial(self.fn)
        (self.fn if is_kept else self.fn.__wrapped__)(*args, **kwargs)

    def enter_bound(self, args: Sequence[Any], kwargs: dict[str, Any], handler: Callable, runs: bool) -> Any:
        if self.is_bare and self._bridge is None and compat.holds_nnx((args, kwargs)):
            self._connect_nnx()
        if self.bare is None:
            return self._bridge(handler, runs, args, kwargs) if self._bridge else handler(*args, **kwargs)
        current, bridge = self.bare.current, self._bridge
        outer, current.given = current.given, (args, kwargs)
        try:
            result = bridge(handler, runs, args, kwargs) if bridge else handler(*args, **kwargs)
        finally:
            current.given = outer
        if bridge and runs:
            result, order = result
            order.restore(result)
        return result

    def _connect_nnx(self) -> None:
        with self._lock:
            if self._bridge is None:
                positions = [i for i in range(_MOST_ARGUMENTS) if self.argument_name(i) in self.donated]
                bridge = compat.NnxBridge(self.bare or self.fn, positions, self.donated)
                self.pure, self._bridge = bridge.pure, bridge


def with_objects_cloned(tree: Any) -> Any:
    """`tree` with new NNX objects, which hold the same arrays."""
    return sys.modules["flax.nnx"].clone(tree, graph=True) if compat.holds_nnx(tree) else tree


def _argument_name(parameters: Sequence[str], position: int) -> str:
    return parameters[position] if position < len(parameters) else f"args[{position}]"


def _name(fn: Any) -> str:
    return _name(fn.func) if isinstance(fn, functools.partial) else getattr(fn, "__name__", type(fn).__name__)


def _by_prefix(axes: Any, tree: Any) -> list[tuple[int, Any]]:
    structure: Any
    leaves, structure = jax.tree.flatten(axes, is_leaf=lambda x: x is None)
    return [(axis, part) for axis, part in zip(leaves, structure.flatten_up_to(tree)) if axis is not None]


def _parameters(fn: Any) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        return []


def _positional_parameters(fn: Any) -> list[str]:
    return [p.name for p in _parameters(fn) if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
