"""From a graph back to JAX operations, optionally on other devices than it was traced for."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util

from autofit import _compat as compat
from autofit.graph import kinds, ragged, regions
from autofit.graph._ir import BARRIER, OVERWRITE, Const, Graph, Node, Var
from autofit.graph._meshes import MeshMap
from autofit.graph._tracing import from_jaxpr, is_callback
from autofit.graph.axes import Axis

Env = dict[Var, Any]


def _barrier(*args: Any) -> list[Any]:
    return compat.bind(lax.optimization_barrier_p, args, {})


def _reduction(op: str) -> Callable[..., list[Any]]:
    return lambda x, axes: [getattr(lax, op)(x, axes)]


def _take_step(x: Any, index: Any, axis: Axis | None = None, count: int = 1) -> list[Any]:
    """One entry of a stack, or `count` rows along `axis`."""
    if axis is None:
        return [lax.dynamic_index_in_dim(x, index, 0, False, allow_negative_indices=False)]
    start, size = index * axis.inner, count * axis.inner
    return [lax.dynamic_slice_in_dim(x, start, size, axis.dim, allow_negative_indices=False)]


def _put_step(x: Any, y: Any, index: Any, axis: Axis | None = None) -> list[Any]:
    start, dim = (index * axis.inner, axis.dim) if axis else (index, 0)
    return [lax.dynamic_update_index_in_dim(x, y, start, dim, allow_negative_indices=False)]


def _shift_indices(indices: Any, start: Any, column: int, sizes: Sequence[int] | None) -> list[Any]:
    """A gather's or a scatter's indices, clamped to `sizes` if given, and less `start` in one column."""
    if sizes is not None:
        last = np.array([min(size - 1, jnp.iinfo(indices.dtype).max) for size in sizes], indices.dtype)
        indices = jnp.clip(indices, 0, jnp.broadcast_to(last, indices.shape))
    signed = indices.astype(np.int64 if indices.dtype.itemsize > start.dtype.itemsize else start.dtype)
    shifts = jnp.where(np.arange(indices.shape[-1]) == column, start.astype(signed.dtype), 0)
    return [signed - jnp.broadcast_to(shifts, indices.shape)]


# The operations that rewrites add. Each takes its operands, then its parameters by name.
_HELPERS: dict[str, Callable[..., Sequence[Any]]] = {
    BARRIER: _barrier,
    OVERWRITE: lambda new, old: [new],
    "reshape": lambda x, new_sizes, dimensions: [lax.reshape(x, new_sizes, dimensions)],
    **{op: _reduction(op) for op in kinds.REDUCTIONS if op.startswith("reduce_")},
    "convert_element_type": lambda x, new_dtype: [lax.convert_element_type(x, new_dtype)],
    "sharding_constraint": lambda x, sharding: [lax.with_sharding_constraint(x, sharding)],
    "take_step": _take_step,
    "put_step": _put_step,
    "shift_indices": _shift_indices,
    "copy": lambda x: [x],
    "transfer": lambda x, space: [jax.device_put(x, space)],
    ragged.ROUTED_DOT: ragged.routed_dot,
    "zeros": lambda aval: [compat.blank(aval)],
    "full": lambda x, aval: [jnp.full_like(aval, x)],
}


def read(env: Env, v: Var) -> Any:
    return v.value if isinstance(v, Const) and v not in env else env[v]


class Evaluator:
    """Runs graphs under whatever trace is current. Subclasses change how a node or graph is run."""

    def __init__(self, meshes: MeshMap | None = None) -> None:
        self.meshes = meshes

    def graph(self, graph: Graph, args: Sequence[Any]) -> list[Any]:
        env: Env = dict(zip(graph.inputs, args, strict=True))
        for node in graph.nodes:
            self.step(node, env)
        return [self._read(env, v) for v in graph.outputs]

    def step(self, node: Node, env: Env) -> None:
        with self.context(node):
            args = [self._read(env, v) for v in node.inputs]
            env.update(zip(node.outputs, self.node(node, args), strict=True))

    def node(self, node: Node, args: Sequence[Any]) -> Sequence[Any]:
        if node.bodies:
            return self.call(node, args, *(functools.partial(self.graph, body) for body in node.bodies))
        return self.bind(node, args, node.params)

    def bind(self, node: Node, args: Sequence[Any], params: Mapping[str, Any]) -> Sequence[Any]:
        if self.meshes is not None:
            params = {name: self._moved(node, value) for name, value in params.items()}
            if not self.meshes.has_callbacks and is_callback(node.op):
                results = [jnp.zeros_like(self.meshes.aval(v.aval)) for v in node.outputs]
                return _barrier(*results, *args)[: len(results)] if results else []
        if node.primitive is None:
            return _HELPERS[node.op](*args, **params)
        # An opaque call still has the types that a checked `shard_map` gave it.
        return [compat.unchecked(x) for x in compat.bind(node.primitive, args, params)]

    def call(self, node: Node, args: Sequence[Any], *bodies: regions.Body) -> Sequence[Any]:
        """Runs a higher-order node around `bodies`."""
        return regions.rule(node).run(node, args, bodies, self.meshes)

    @contextlib.contextmanager
    def context(self, node: Node) -> Iterator[None]:
        """Restores the source line, name stack and settings that `node` was traced under."""
        names = source_info_util.current_name_stack() + node.source.name_stack
        with source_info_util.user_context(node.source.traceback, name_stack=names), node.context.manager:
            if self.meshes is None:
                yield
            else:
                with compat.abstract_mesh(self.meshes.mesh(jax.sharding.get_abstract_mesh())):
                    yield

    def _read(self, env: Env, v: Var) -> Any:
        value = read(env, v)
        return value if self.meshes is None or v in env else self.meshes.constant(value)

    def _moved(self, node: Node, value: Any) -> Any:
        assert self.meshes is not None
        if node.op in ("cond", "custom_linear_solve", "jit"):
            value = jax.tree.map(self._moved_jaxpr, value)
        return self.meshes.parameter(value)

    def _moved_jaxpr(self, value: Any) -> Any:
        if not compat.is_closed_jaxpr(value):
            return value
        assert self.meshes is not None
        graph = from_jaxpr(value)
        avals = [self.meshes.aval(v.aval) for v in graph.inputs]
        return jax.make_jaxpr(lambda *args: self.graph(graph, args))(*avals)
