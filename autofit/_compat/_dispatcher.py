"""The dispatcher of `jax.jit`, which tells calls apart and runs their executables with no Python between."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from autofit._compat._private import Private

_pxla = Private("interpreters.pxla", "call a step as fast as `jax.jit` does")

NOT_RUN: Any = object()


class DirectCall(NamedTuple):
    """`executable` takes `arrays`, which are all of a call's leaves, and gives the leaves of `results`."""

    executable: jax.stages.Compiled
    arrays: Sequence[Any]
    results: Any


def is_dispatched(executable: jax.stages.Compiled) -> bool:
    """Whether JAX's own calls of it went that way. With a callback they do not."""
    return hasattr(executable._call, "_cache_miss") and _pxla.get("JitGlobalCppCacheKeys") is not None


def dispatcher(name: str, look_up: Callable[..., DirectCall | None]) -> Callable[..., Any]:
    """It asks `look_up` about each new signature, and gives `NOT_RUN` for as long as that has no answer."""
    registry = _pxla.tree_util.dispatch_registry

    def on_miss(*args: Any, **kwargs: Any) -> tuple[Any, Any, bool]:
        """The results, how to run such calls from now on, and whether to forget this one."""
        if (call := look_up(*args, **kwargs)) is None:
            return NOT_RUN, None, True
        outputs, how, forget = call.executable._call._cache_miss(*call.arrays)  # type: ignore[attr-defined]
        results = call.results.unflatten(outputs)
        return results, how and how._replace(out_pytree_def=registry.flatten(results, None)[1]), forget

    return _pxla._jax.pjit(
        name, None, on_miss, [], [], _pxla.JitGlobalCppCacheKeys(), registry, _pxla.cc_shard_arg
    )
