"""The Python state that a function can reach, as it was before a trace: to see what changed, and undo it.

The walk starts at the function and its arguments, and goes through containers, attributes, closures and
globals. Of a user's own objects and modules it follows only the names that their code mentions, which keeps
it short, and away from what other threads own. A library's code is not read, so its objects are taken whole.
"""

import collections
import dis
import functools
import inspect
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from autofit import _compat as compat
from autofit._base.user_code import is_library_file
from autofit.capture import _contents as contents
from autofit.capture._contents import ABSENT, ATOMS, WHOLE, holds_tracers

# Code that has one of these may reach any attribute.
_REFLECTION = {"getattr", "setattr", "vars", "globals", "__dict__"}
# Bases that never touch an instance's attributes.
_INERT_MODULES = ("builtins", "abc", "typing", "types")


class Change(NamedTuple):
    """One attribute or item. A lazy change is one that filling a cache would make, and stores no tracer."""

    name: str
    holder: Any
    key: Any
    is_lazy: bool
    undo: Callable[[], None]


class _Held(NamedTuple):
    name: str
    holder: Any
    attributes: dict[str, Any]
    items: dict[Any, Any]
    is_users: bool


class _Globals:
    """A function's globals, as attributes."""

    def __init__(self, function: Any) -> None:
        self.__dict__ = function.__globals__


class Snapshot:
    """`package` is the user's even if it is installed. `skipped` objects may change as they like."""

    def __init__(self, roots: Iterable[tuple[str, Any]], package: str, skipped: Iterable[Any] = ()) -> None:
        self._package = package
        self._held: list[_Held] = []
        self._mentioned: set[str] = set()
        self._unmentioned: dict[str, list[tuple[str, Any]]] = collections.defaultdict(list)
        self._seen = {id(x): x for x in skipped}
        self._todo = collections.deque(roots)
        while self._todo:
            name, x = self._todo.popleft()
            if not isinstance(x, ATOMS) and id(x) not in self._seen:
                self._seen[id(x)] = x
                self._visit(name, x)

    def changes(self) -> Iterator[Change]:
        for name, holder, attributes, items, is_users in self._held:
            for key, old, new in _differences(attributes, contents.attributes(holder)):
                if not is_users or self._is_mentioned(key) or holds_tracers(new):
                    is_private = not is_users and key.startswith("_")
                    undo = functools.partial(contents.set_attribute, holder, key, old)
                    is_lazy = (is_private or old is ABSENT or old is None) and not holds_tracers(new)
                    yield Change(_attribute_name(name, holder, key), holder, key, is_lazy, undo)
            for key, old, new in _differences(items, contents.items(holder)):
                is_cache = isinstance(holder, dict) or callable(holder)
                is_lazy = is_cache and old is ABSENT and not holds_tracers(new)
                undo = functools.partial(contents.set_items, holder, items)
                changed = _item_name(name, key) if isinstance(holder, dict) else name
                yield Change(changed, holder, key, is_lazy, undo)

    def _visit(self, name: str, x: Any) -> None:
        if compat.is_wrapper(x):  # Its Python code runs only as it is traced, whoever calls it.
            return
        if x is random or x is np.random:
            self._todo.append((x.__name__, x.random.__self__))
        elif isinstance(x, types.FunctionType):
            self._visit_function(x)
        elif isinstance(x, types.ModuleType):
            if self._is_users(x.__name__):
                self._hold(name, x, is_users=True)
        elif isinstance(x, type):
            if self._is_users(x.__module__):
                self._hold(x.__name__, x, self._is_all_users(x))
                self._todo += [(name, base) for base in x.__bases__]
        elif contents.is_opaque(x):
            self._todo.append((name, getattr(x, "__dict__", {}).get("__wrapped__")))
        else:
            self._hold(name, x, self._is_all_users(type(x)))
            self._todo.append((name, type(x)))

    def _visit_function(self, function: Any) -> None:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        closure = {key: contents.attributes(cell).get("cell_contents") for key, cell in cells.items()}
        if not self._is_users(function.__globals__.get("__name__")):  # It may wrap a function of the user's.
            self._todo += [(key, value) for key, value in closure.items() if callable(value)]
            return
        self._hold(function.__name__, function, is_users=True)
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        self._todo += [*cells.items(), *((f"a default of {function.__name__}", x) for x in defaults)]
        names, chains, imports = _mentions(function.__code__)
        if id(function.__globals__) not in self._seen:
            self._seen[id(function.__globals__)] = function.__globals__
            namespace = _Globals(function)
            self._held.append(_Held("", namespace, contents.attributes(namespace), {}, is_users=True))
        for first, *rest in chains:  # Such as `np.random.beta`.
            value = closure.get(first, function.__globals__.get(first))
            while rest and isinstance(value, types.ModuleType) and not self._is_users(value.__name__):
                first, value = f"{first}.{rest[0]}", vars(value).get(rest.pop(0))
            self._todo.append((first, value))
            if isinstance(value, type):  # Only a class that is named can be called.
                self._todo.append((first, inspect.getattr_static(value, "__init__")))
        for module in imports:  # With those under it, such as `numpy.random`.
            for key in (module, *(f"{module}.{name}" for name in names)):
                self._todo.append((key, sys.modules.get(key)))
        self._mentioned |= names
        for key in list(filter(self._is_mentioned, self._unmentioned)):
            self._todo += self._unmentioned.pop(key)

    def _hold(self, name: str, x: Any, is_users: bool) -> None:
        held = _Held(name, x, contents.attributes(x), contents.items(x), is_users)
        self._held.append(held)
        self._todo += [(_item_name(name, k), v) for k, v in held.items.items() if not isinstance(v, ATOMS)]
        for key, value in held.attributes.items():
            is_operator = isinstance(x, type) and key.startswith("__") and callable(value)
            is_reached = self._is_mentioned(key) or (key != "__init__" if is_operator else not is_users)
            queue = self._todo if is_reached else self._unmentioned[key]
            queue.append((_attribute_name(name, x, key), value))

    def _is_mentioned(self, key: str) -> bool:
        is_reflected = not self._mentioned.isdisjoint(_REFLECTION) and not key.startswith("__")
        return is_reflected or key in self._mentioned

    def _is_users(self, module: Any) -> bool:
        package = str(module).split(".")[0]
        if not isinstance(module, str) or package in sys.builtin_module_names:
            return False
        if (file := getattr(sys.modules.get(module), "__file__", None)) is None:
            return True  # A notebook, or a file that was run and not imported.
        return not is_library_file(file) and (package == self._package or "-packages" not in file)

    def _is_all_users(self, cls: type) -> bool:
        """A base from a library may use any attribute or method."""
        modules = [base.__module__ for base in cls.__mro__ if base.__module__ not in _INERT_MODULES]
        return bool(modules) and all(map(self._is_users, modules))


class _Mentions(NamedTuple):
    names: set[str]  # Strings too, for `getattr`.
    chains: list[list[str]]  # Each global or enclosing variable, with the attributes after it.
    imports: set[str]


@functools.lru_cache(maxsize=4096)
def _mentions(code: types.CodeType) -> _Mentions:
    names = {*code.co_names, *(x for x in code.co_consts if isinstance(x, str))}
    found, chain = _Mentions(names, [], set()), []
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME"):
            found.chains.append(chain := [instruction.argval])
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            found.imports.add(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            chain = []
    for inner in (_mentions(x) for x in code.co_consts if isinstance(x, types.CodeType)):
        found.names.update(inner.names)
        found.chains.extend(inner.chains)
        found.imports.update(inner.imports)
    return found


def _differences(before: Mapping[Any, Any], after: Mapping[Any, Any]) -> Iterator[tuple[Any, Any, Any]]:
    for key in {**before, **after}:
        old, new = before.get(key, ABSENT), after.get(key, ABSENT)
        if old is not new and not (type(old) is type(new) and isinstance(old, ATOMS) and old == new):
            yield key, old, new


def _attribute_name(name: str, holder: Any, key: str) -> str:
    if isinstance(holder, types.CellType | types.MethodType | types.BuiltinMethodType):
        return name
    return f"{name}.{key}" if name else key


def _item_name(name: str, key: Any) -> str:
    return name if key is WHOLE else f"{name}[{repr(key) if isinstance(key, ATOMS) else '...'}]"
