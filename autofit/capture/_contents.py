"""What any Python object holds: reading it, putting it back, and finding it again by a path."""

import array
import collections
import contextlib
import functools
import gc
import inspect
import io
import logging
import operator
import pickle
import random
import threading
import types
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

# A larger NumPy array is a data set, and too costly to copy for each trace.
_LARGEST_COPY = 64 * 2**20
_SEQUENCES = (list, tuple, collections.deque, set, frozenset)
_CACHED_FUNCTION = type(functools.cache(id))
_CODE = (type, types.ModuleType, types.FunctionType)
_NOT_STATE = (io.IOBase, logging.Filterer, logging.LoggerAdapter, threading.Thread)

ATOMS = (type(None), int, float, complex, str, bytes, np.generic, np.dtype)
ABSENT: Any = object()
WHOLE: Any = object()  # The key of a state that has no parts, such as a random generator's.
Path = tuple[tuple[bool, Any], ...]  # For each step, whether it is to an attribute, and its key.


def is_opaque(x: Any) -> bool:
    """Whether what `x` holds is the business of JAX or of a log, and no part of the training."""
    if isinstance(x, (functools.partial, *_SEQUENCES)):
        return False
    return isinstance(x, _NOT_STATE) or str(type(x).__module__).split(".")[0] in ("jax", "jaxlib", "autofit")


def attributes(x: Any) -> dict[Any, Any]:
    found = {} if isinstance(x, types.MethodType) else dict(getattr(x, "__dict__", ()))
    for name in _slots(x):
        with contextlib.suppress(AttributeError, ValueError):  # It is not set.
            found[name] = object.__getattribute__(x, name)
    return found


def set_attribute(x: Any, name: str, value: Any) -> None:
    """Goes round the object's own `__setattr__`. `ABSENT` deletes."""
    base: Any = type if isinstance(x, type) else object
    if base is object and name not in _slots(x):
        vars(x).pop(name) if value is ABSENT else vars(x).update({name: value})
    elif value is ABSENT:
        base.__delattr__(x, name)
    else:
        base.__setattr__(x, name, value)


def _slots(x: Any) -> list[str]:
    cls: Any = type(x)
    return _slots_of_class(cls)


@functools.lru_cache(maxsize=1024)
def _slots_of_class(cls: type) -> list[str]:
    special = {types.CellType: ["cell_contents"], types.BuiltinMethodType: ["__self__"]}
    if issubclass(cls, _CODE) or cls in special:
        return special.get(cls, [])
    members = (item for base in cls.__mro__ for item in vars(base).items())
    return [name for name, member in members if inspect.ismemberdescriptor(member) and name != "__dict__"]


def items(x: Any) -> dict[Any, Any]:
    """What `x` holds other than in attributes."""
    if isinstance(x, dict):
        return dict(dict.items(x))
    if isinstance(x, _SEQUENCES):
        return dict(enumerate(list(x)))
    if isinstance(x, _CACHED_FUNCTION):
        return dict.fromkeys(range(x.cache_info().currsize), True)
    return {} if (state := _state(x)) is None else {WHOLE: state}


def _state(x: Any) -> bytes | str | None:
    if isinstance(x, np.ndarray):
        can_copy = not x.dtype.hasobject and 0 < x.nbytes <= _LARGEST_COPY
        return x.tobytes() if can_copy and x.flags.writeable else None
    if isinstance(x, bytearray | array.array):
        return bytes(x)
    if isinstance(x, np.random.RandomState):
        return pickle.dumps(x.get_state(legacy=False))
    if isinstance(x, np.random.Generator):
        return pickle.dumps(x.bit_generator.state)
    if isinstance(x, random.Random) and not isinstance(x, random.SystemRandom):
        return pickle.dumps(x.getstate())
    if isinstance(x, Iterator) and not is_opaque(x):  # Its position shows in what it refers to, if anywhere.
        held = [value if isinstance(value, ATOMS) else id(value) for value in gc.get_referents(x)]
        return repr((held, operator.length_hint(x), type(x).__module__ == "itertools" and repr(x)))
    return None


def set_items(x: Any, held: dict[Any, Any]) -> None:
    """Undoes a change, given the `items` from before it. An iterator cannot be wound back."""
    if isinstance(x, dict):
        base: Any = collections.OrderedDict if isinstance(x, collections.OrderedDict) else dict
        base.clear(x)
        for key, value in held.items():
            base.__setitem__(x, key, value)
    elif isinstance(x, list | collections.deque | set):
        x.clear()
        x.update(held.values()) if isinstance(x, set) else x.extend(held.values())
    elif isinstance(x, _CACHED_FUNCTION):
        x.cache_clear()
    elif isinstance(x, np.ndarray):
        x[...] = np.frombuffer(held[WHOLE], x.dtype).reshape(x.shape)
    elif isinstance(x, bytearray | array.array):
        x[:] = array.array(x.typecode, held[WHOLE]) if isinstance(x, array.array) else held[WHOLE]
    elif isinstance(x, np.random.RandomState):
        x.set_state(pickle.loads(held[WHOLE]))
    elif isinstance(x, np.random.Generator):
        x.bit_generator.state = pickle.loads(held[WHOLE])
    elif isinstance(x, random.Random):
        x.setstate(pickle.loads(held[WHOLE]))


def walk(root: Any, shared_with: Any = ABSENT) -> Iterator[tuple[Path, Any, Any]]:
    """Each value in `root` with its path, and what `shared_with` has there. What they share is left out."""
    todo: list[tuple[Path, Any, Any]] = [((), root, shared_with)]
    seen: dict[int, Any] = {}
    while todo:
        path, x, other = todo.pop()
        if x is other or id(x) in seen or isinstance(x, (*ATOMS, *_CODE, np.ndarray)):
            continue
        seen[id(x)] = x
        yield path, x, other
        if not is_opaque(x):
            for read in (attributes, items):
                others = read(other) if type(other) is type(x) else {}
                for key, value in read(x).items():
                    todo.append(((*path, (read is attributes, key)), value, others.get(key, ABSENT)))


def holds_tracers(root: Any) -> bool:
    return any(isinstance(x, jax.core.Tracer) for _, x, _ in walk(root))


def follow(root: Any, path: Path) -> Any:
    for is_attribute, key in path:
        root = object.__getattribute__(root, key) if is_attribute else root[key]
    return root
