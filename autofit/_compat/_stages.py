"""JAX's lowered and compiled functions."""

import contextlib
import functools
import hashlib
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
from jax.extend.mlir import ir

from autofit._base.errors import TargetError
from autofit._compat._arrays import array_bytes

_KIND, _ALIAS = "mhlo.memory_kind", "tf.aliasing_output"


def constant_argument_bytes(lowered: jax.stages.Lowered) -> int:
    """Closed-over bytes that JAX passes as arguments, as it does from 0.11 on."""
    return sum(array_bytes(x.shape, x.dtype) for x in map(jax.typeof, lowered._lowering.const_args))


def kept_inputs(lowered: jax.stages.Lowered) -> set[int]:
    """The positions of the flat arguments that the executable is given. JAX drops those that are not read."""
    computation = lowered._lowering
    return {i - len(computation.const_args) for i in computation.compile_args["kept_var_idx"]}


def compile_lowered(lowered: jax.stages.Lowered, *args: Any, **kwargs: Any) -> jax.stages.Compiled:
    """`lowered.compile()`, made safe to call twice.

    A step keeps the token of an ordered callback that JAX has dropped as dead code. From the second call on,
    JAX would then take its fast path, which passes no token.
    """
    compiled, given = lowered.compile(*args, **kwargs), lowered._lowering.compile_args
    if compiled._call is None and given["ordered_effects"] and not given["host_callbacks"]:
        params = compiled._params
        compiled._call = lambda *args, **kwargs: jax.stages.Compiled.call(params, *args, **kwargs)[0]  # type: ignore[assignment]
    return compiled


def input_shardings(compiled: Any) -> list[Any]:
    """Each input's sharding, or None if it is not read. The public property fails on a closed-over ref."""
    executable, first = compiled._executable, len(compiled._params.const_args)
    kept = dict(zip(sorted(executable._kept_var_idx), executable._in_shardings))
    return [kept.get(first + i) for i in range(compiled.in_tree.num_leaves)]


def digest(lowered: jax.stages.Lowered) -> str:
    """A hash of the module and the options that the compiler is given. Source locations are left out."""
    computation: Any = lowered._lowering
    hashed = hashlib.sha256()
    sink = types.SimpleNamespace(write=hashed.update)
    computation.stablehlo().operation.print(file=sink, binary=True, enable_debug_info=False)
    options = sorted(computation._compiler_options_kvs)
    hashed.update(repr((options, constant_argument_bytes(lowered))).encode())
    return hashed.hexdigest()


def mark_host_memory(lowered: jax.stages.Lowered, inputs: Sequence[bool], outputs: Sequence[bool]) -> None:
    """Puts the marked flat inputs and outputs in pinned host memory, in the lowered module itself.

    A compile-only GPU has no memory kinds, so a sharding on one silently loses its own. JAX may then pair a
    donated input with an output in the other memory. Such an input is left for XLA to pair.
    """
    computation = lowered._lowering
    module, first = computation.stablehlo(), len(computation.const_args)
    kept = [i >= first and inputs[i - first] for i in sorted(computation.compile_args["kept_var_idx"])]
    with module.context:
        main: Any = ir.SymbolTable(module.operation)["main"]
        arguments = _marked(main, "arg_attrs", len(main.type.inputs), kept)
        results = _marked(main, "res_attrs", len(main.type.results), outputs)
        for entry in arguments:
            if _ALIAS in entry and entry[_KIND] != results[entry[_ALIAS].value][_KIND]:
                del entry[_ALIAS]
                entry["jax.buffer_donor"] = ir.BoolAttr.get(True)
        for name, entries in (("arg_attrs", arguments), ("res_attrs", results)):
            main.attributes[name] = ir.ArrayAttr.get([ir.DictAttr.get(entry) for entry in entries])


def _marked(main: Any, name: str, count: int, on_host: Sequence[bool]) -> list[dict[str, Any]]:
    """The attributes of each argument or result, with its memory kind. Tokens of effects come first."""
    known = main.attributes[name] if name in main.attributes else [()] * count
    kinds = ["device"] * (count - len(on_host)) + ["pinned_host" if mark else "device" for mark in on_host]
    return [
        {a.name: a.attr for a in entry} | {_KIND: ir.StringAttr.get(kind)}
        for entry, kind in zip(known, kinds)
    ]


@contextlib.contextmanager
def ignoring_unusable_donations() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Some donated buffers were not usable")
        yield


class Adapter(NamedTuple):
    """What makes a function of a flat executable, which may lack some of the function's results.

    Attributes:
      call: Runs it, as `call(flat_executable, *args, **kwargs)`.
      described: `described(outputs, describe)` adds a fact for each result that it lacks, read off its type.
      whole: If it lacks any, gives the lowering that has them all.
    """

    call: Callable[..., Any]
    described: Callable[..., list[Any]]
    whole: Callable[[], jax.stages.Lowered] | None


def with_signature(
    lowered: jax.stages.Lowered, in_tree: Any, out_tree: Any, adapter: Adapter
) -> jax.stages.Lowered:
    """The lowering of a flat function, described by pytrees. It shares the executable."""
    args_info = jax.tree.unflatten(in_tree, jax.tree.leaves(lowered.args_info))
    return _Lowered(lowered, args_info, out_tree, adapter)


def traced_with_signature(
    traced: jax.stages.Traced, in_tree: Any, out_tree: Any, lower: Callable[..., jax.stages.Lowered]
) -> jax.stages.Traced:
    """The trace of a flat function, described by pytrees, and lowered by `lower`."""
    return _Traced(traced, in_tree, out_tree, lower)


class _Traced(jax.stages.Traced):
    def __init__(self, flat: jax.stages.Traced, in_tree: Any, out_tree: Any, lower: Callable) -> None:
        for name in jax.stages.Traced.__slots__:
            setattr(self, name, getattr(flat, name))
        self._in_tree, self.out_tree, self._lojax, self._lower = in_tree, out_tree, None, lower

    def lower(self, **options: Any) -> jax.stages.Lowered:
        return self._lower(**options)


def _of_all_results(name: str, describe: Callable[[jax.ShapeDtypeStruct], Any]) -> Any:
    def read(stage: Any) -> Any:
        return stage.out_tree.unflatten(stage._adapter.described(getattr(stage._flat, name), describe))

    return property(read)


class _Compiled(jax.stages.Compiled):
    _flat: jax.stages.Compiled
    _adapter: Adapter
    out_info = _of_all_results("out_info", lambda spec: spec)
    output_shardings = _of_all_results("output_shardings", lambda spec: spec.sharding)
    output_formats = _of_all_results("output_formats", lambda spec: spec.format)


class _SerializedWhole:
    """An executable that lacks results. JAX loads one with no adapter, so it is given another to save."""

    def __init__(self, executable: Any, compile_whole: Callable[[], jax.stages.Compiled]) -> None:
        self._partial, self._compile_whole = executable, compile_whole

    @functools.cached_property
    def _unloaded_executable(self) -> Any:
        return getattr(self._compile_whole()._executable, "_unloaded_executable", None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._partial, name)


class _Lowered(jax.stages.Lowered):
    def __init__(self, flat: jax.stages.Lowered, args_info: Any, out_tree: Any, adapter: Adapter) -> None:
        super().__init__(flat._lowering, args_info, out_tree)
        self._flat, self._adapter = flat, adapter

    out_info = _of_all_results("out_info", lambda spec: spec)

    def compile(self, *args: Any, **kwargs: Any) -> jax.stages.Compiled:
        flat = compile_lowered(self._flat, *args, **kwargs)
        executable: Any = flat._executable
        if whole := self._adapter.whole:
            executable = _SerializedWhole(executable, lambda: whole().compile(*args, **kwargs))
        compiled = _Compiled(executable, self._lowering.const_args, self.args_info, self.out_tree)
        compiled._flat, compiled._adapter = flat, self._adapter
        is_loaded = hasattr(flat.runtime_executable(), "local_devices")
        compiled._call = functools.partial(self._adapter.call, flat) if is_loaded else _cannot_run  # type: ignore[assignment]
        return compiled


def _cannot_run(*args: Any, **kwargs: Any) -> NoReturn:
    raise TargetError(
        "This was compiled for a device that is not attached, so it can be measured but not run. "
        "Call the step itself for a dry run."
    )
