"""Reading and binding equations."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend import core as extend
from jax.extend import source_info_util

from autofit._compat._private import Private

_config = Private("config", "rewrite a `shard_map`")
_core = Private("core", "tell collectives from side effects")
_partial_eval = Private(
    "interpreters.partial_eval", "read hijax types, and take the arrays that a step closes over"
)


def open_jaxpr(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr in primitives that lower, and its constants. `ClosedJaxpr` is `Jaxpr` from 0.11 on."""
    if jaxpr.is_high:  # jax_remat3 and hijax leave call_hi_primitive in the trace.
        jaxpr = _partial_eval.lower_jaxpr2(
            jaxpr if hasattr(jaxpr, "consts") else extend.ClosedJaxpr(jaxpr, ())
        )
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def with_constants_as_inputs(closed: Any) -> Any:
    """A jaxpr that takes the constants of `closed`, and then its inputs."""
    return _partial_eval.convert_constvars_jaxpr(closed.jaxpr)


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, extend.Jaxpr | extend.ClosedJaxpr)


def is_closed_jaxpr(value: Any) -> bool:
    return isinstance(value, extend.ClosedJaxpr)


def scan_counts(eqn: Any) -> tuple[int, int]:
    """A scan's numbers of consts and carries, which 0.11 moved into `ft_in`."""
    if "ft_in" in eqn.params:
        consts, carry, _ = eqn.params["ft_in"].unpack()
        return len(consts), len(carry)
    return eqn.params["num_consts"], eqn.params["num_carry"]


def has_side_effects(eqn: Any) -> bool:
    """Collectives carry an effect that only names their axis."""
    return any(not isinstance(effect, _core.NamedAxisEffect) for effect in eqn.effects)


def bind(primitive: Any, args: Sequence[Any], params: Mapping[str, Any]) -> list[Any]:
    if primitive.name == "psum_invariant" and not _config._check_vma.value:  # It checks regardless.
        primitive, params = jax.lax.psum_p, {**params, "axis_index_groups": None}
    result = primitive.bind(*args, **primitive.get_bind_params(dict(params)))
    return list(result) if primitive.multiple_results else [result]


@contextlib.contextmanager
def in_place_of(eqn: Any) -> Iterator[None]:
    """What is traced inside has the source line, scopes and settings of `eqn`."""
    source = eqn.source_info
    names = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), eqn.ctx.manager:
        yield


def transforms(source: Any) -> list[str]:
    """The transformations, such as "jvp" and "transpose", that an equation came out of."""
    return [entry.name for entry in source.name_stack.stack if type(entry).__name__ == "Transform"]


def scopes(source: Any) -> list[str]:
    """The named scopes, such as Flax modules, that an equation was traced in."""
    return [entry.name for entry in source.name_stack.stack if type(entry).__name__ == "Scope"]


def instructions(source: Any) -> list[tuple[Any, int]]:
    """The stack that an equation was traced in, from the innermost: each frame's code and offset."""
    return list(zip(*source.traceback.raw_frames())) if source.traceback else []


def is_threefry(dtype: Any) -> bool:
    return getattr(getattr(dtype, "_impl", None), "name", None) == "threefry2x32"


def is_ref(aval: Any) -> bool:
    return type(aval).__name__ == "AbstractRef"
