"""Every private JAX or Flax API that autofit touches, and every difference between their releases."""

import contextlib
import copy
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax._src import array, config, core, mesh, pjit
from jax._src.interpreters import partial_eval
from jax.extend import core as extend

NEWEST_TESTED_JAX = (0, 12)

trace_context: Callable[[], Any] = config.trace_context
is_eager: Callable[[], bool] = core.trace_state_clean
has_named_axes: Callable[[], bool] = core.nonempty_axis_env
eagerly = core.eval_context
ArrayImpl = array.ArrayImpl


def untested_note() -> str:
    if jax.__version_info__[:2] <= NEWEST_TESTED_JAX:
        return ""
    return (
        f"JAX {jax.__version__} is newer than any that this autofit was tested on. "
        "Confirm the plan with `autofit check`, or upgrade autofit."
    )


# Jaxprs


def open_jaxpr(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr in primitives that lower, and its constants. `ClosedJaxpr` is `Jaxpr` from 0.11 on."""
    if jaxpr.is_high:  # jax_remat3 and hijax leave call_hi_primitive in the trace.
        jaxpr = partial_eval.lower_jaxpr2(
            jaxpr if hasattr(jaxpr, "consts") else extend.ClosedJaxpr(jaxpr, ())
        )
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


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
    return any(not isinstance(effect, core.NamedAxisEffect) for effect in eqn.effects)


def bind(primitive: Any, args: Sequence[Any], params: Mapping[str, Any]) -> list[Any]:
    result = primitive.bind(*args, **primitive.get_bind_params(dict(params)))
    return list(result) if primitive.multiple_results else [result]


def transforms(source: Any) -> list[str]:
    """The transformations, such as "jvp" and "transpose", that an equation came out of."""
    return [entry.name for entry in source.name_stack.stack if type(entry).__name__ == "Transform"]


def scopes(source: Any) -> list[str]:
    """The named scopes, such as Flax modules, that an equation was traced in."""
    return [entry.name for entry in source.name_stack.stack if type(entry).__name__ == "Scope"]


def is_threefry(dtype: Any) -> bool:
    return getattr(getattr(dtype, "_impl", None), "name", None) == "threefry2x32"


def is_ref(aval: Any) -> bool:
    return type(aval).__name__ == "AbstractRef"


@contextlib.contextmanager
def abstract_mesh(value: Any) -> Iterator[None]:
    """`use_abstract_mesh`, without its check that the size stays the same."""
    previous = config.abstract_mesh_context_manager.swap_local(value)
    try:
        yield
    finally:
        config.abstract_mesh_context_manager.set_local(previous)


def checks_variance() -> bool:
    """Whether a `shard_map` with `check_vma=True` is being traced."""
    return bool(config._check_vma.value)


def context_mesh() -> Any:
    """The concrete mesh of `jax.set_mesh`, or None."""
    concrete = mesh.get_concrete_mesh()
    return None if concrete.empty else concrete


# jit, pmap and their stages


def is_jit(fn: Any) -> bool:
    return type(fn).__name__ == "PjitFunction"


def _nnx_jit(fn: Any) -> Any:
    inner = getattr(fn, "jitted_fn", None) if type(fn).__module__.startswith("flax.nnx") else None
    return inner if is_jit(inner) else None


def is_nnx_jit(fn: Any) -> bool:
    return _nnx_jit(fn) is not None


def is_filter_jit(fn: Any) -> bool:
    return type(fn).__module__.startswith("equinox") and type(fn).__name__ in ("_JitWrapper", "_PmapWrapper")


def is_pmap(fn: Any) -> bool:
    return inspect.isfunction(fn) and fn.__code__.co_qualname == "pmap.<locals>.wrapped"


def static_arguments(fn: Any) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """The positions and names that a `jit`, `nnx.jit` or `pmap` treats as static."""
    if is_pmap(fn):
        infer_params = inspect.getclosurevars(fn).nonlocals["infer_params"]
        return inspect.getclosurevars(infer_params).nonlocals["static_broadcasted_tuple"], ()
    jitted = fn if is_jit(fn) else _nnx_jit(fn)
    return (jitted._jit_info.static_argnums, jitted._jit_info.static_argnames) if jitted else ((), ())


def nestable(fn: Any) -> tuple[Any, dict[str, Any]]:
    """A `jit` that traces to one equation inside another trace, and the compiler options it had."""
    if not is_jit(fn):
        return fn, {}
    info = fn._jit_info
    plain = info._replace(compiler_options_kvs=(), inline=jax.jit(id)._jit_info.inline)
    same = not info.compiler_options_kvs and info.inline == plain.inline
    return fn if same else pjit._cpp_pjit(fn._fun, plain), dict(info.compiler_options_kvs)


def specified(sharding: Any) -> Any:
    """A sharding from a jit equation's parameters, or None where the user gave none."""
    return sharding if isinstance(sharding, jax.sharding.Sharding) else None


def single_device_sharding(device: Any) -> Any:
    make = getattr(jax.sharding, "make_single_device_sharding", None)  # 0.12 deprecates the class.
    return (make or jax.sharding.SingleDeviceSharding)(device)


def is_concrete(value: Any) -> bool:
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)


def is_committed(array: Any) -> bool:
    return getattr(array, "_committed", True)


def with_signature(lowered: jax.stages.Lowered, in_tree: Any, out_tree: Any) -> jax.stages.Lowered:
    """The lowering of a flat function, taking and returning pytrees. It shares the executable."""
    result = copy.copy(lowered)
    result.args_info = jax.tree.unflatten(in_tree, jax.tree.leaves(lowered.args_info))
    result.out_tree = out_tree
    return result


def constant_argument_bytes(lowered: jax.stages.Lowered) -> int:
    """Closed-over bytes that JAX passes as arguments, as it does from 0.11 on."""
    return sum(getattr(value, "nbytes", 0) for value in lowered._lowering.const_args)


def remat_options(platform: str) -> dict[str, Any]:
    """Compiler options without which XLA would undo recomputation: 0.10 does so on the CPU."""
    undone = platform == "cpu" and jax.__version_info__ < (0, 12)
    return {"xla_disable_hlo_passes": "cse_barrier_expander"} if undone else {}


# Flax NNX


def is_nnx_node(value: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, nnx.Pytree | nnx.Variable)


class NnxBridge:
    """An `nnx.jit` of `step`, with a handler standing in for the `jax.jit` of `pure` inside it.

    Flax then does what it always does to turn objects into pytrees and to write changes back.
    """

    def __init__(self, step: Any, donated: Sequence[int]) -> None:
        from flax import nnx

        names = ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames")
        inner = _nnx_jit(step)
        options: dict[str, Any] = {name: getattr(inner._jit_info, name) if inner else () for name in names}
        options["donate_argnums"] = tuple({*options["donate_argnums"], *donated})
        self._wrapper: Any = nnx.jit(lambda *args, **kwargs: step(*args, **kwargs), **options)
        self.pure = self._wrapper.jitted_fn._fun
        self._current = threading.local()

        def stand_in(*args: Any, **kwargs: Any) -> Any:
            return self._current.handler(*args, **kwargs)

        self._wrapper.jitted_fn = stand_in
        self._wrapper.jitted_fn.lower = stand_in

    def __call__(self, handler: Callable, runs: bool, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self._current.handler = handler
        return self._wrapper(*args, **kwargs) if runs else self._wrapper.lower(*args, **kwargs).lowered
