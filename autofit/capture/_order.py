"""The order of a dict's keys, which Python keeps and a pytree sorts."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax

from autofit import _compat as compat
from autofit.capture._contents import Path, follow, walk


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class KeyOrder:
    """The dicts of a tree that come out of a pytree in another order, each with its own."""

    dicts: tuple[tuple[Path, tuple[Any, ...]], ...] = ()

    @classmethod
    def lost(cls, original: Any, copy: Any, kind: type = object) -> "KeyOrder":
        """Any object of that `kind` counts, with its attributes for keys."""
        found = []
        for path, x, other in walk(copy, original):
            ours, theirs = _table(x), _table(other)
            if isinstance(x, kind) and ours.keys() == theirs.keys() and list(ours) != list(theirs):
                found.append((path, tuple(theirs)))
        return cls(tuple(found))

    @classmethod
    def of(cls, tree: Any) -> "KeyOrder":
        return cls.lost(tree, jax.tree.map(lambda x: x, tree, is_leaf=compat.is_nnx_node), dict)

    def restore(self, copy: Any) -> Any:
        """Reorders the dicts of `copy` in place."""
        for path, keys in self.dicts:
            table = _table(follow(copy, path))
            for key in keys:
                table[key] = table.pop(key)
        return copy


def _table(x: Any) -> dict[Any, Any]:
    """The dict that `x` is, or that it keeps its attributes in."""
    table = x if isinstance(x, dict) else getattr(x, "__dict__", None)
    return table if isinstance(table, dict) else {}


def keys_in_order(nodes: Iterable[Any]) -> list[tuple[Any, ...]]:
    """What tells two trees apart that differ only in order. Every call reads this, so arrays go first."""
    plain = compat.array_type()
    return [tuple(x) for x in nodes if type(x) is not plain and (type(x) is dict or isinstance(x, Mapping))]
