"""Evaluating a function that makes arrays, without making them.

`jax.eval_shape` would do, but it refuses leaves that are not arrays, and forgets `device_put`.
"""

import sys
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from autofit import _compat as compat
from autofit.capture._arguments import ARRAYS, abstract
from autofit.capture._order import KeyOrder
from autofit.graph import Const, Graph, Var, concrete_meshes, from_jaxpr, named_shardings, place


def abstract_arguments(make: Callable[[], Any]) -> Any:
    """What `make()` returns, with a `ShapeDtypeStruct` for each array."""
    found: dict[str, Any] = {}

    def traced() -> list[Any]:
        result, found["graphdef"] = make(), None
        found["order"] = KeyOrder.of(result)
        if compat.holds_nnx(result):  # Splitting keeps shared objects shared.
            found["graphdef"], result = sys.modules["flax.nnx"].split(result, graph=True)
        leaves, found["tree"] = jax.tree.flatten_with_path(result)
        found["paths"] = [path for path, x in leaves if isinstance(x, jax.core.Tracer)]
        found["leaves"] = [... if isinstance(x, jax.core.Tracer) else x for _, x in leaves]
        return [x for _, x in leaves if isinstance(x, jax.core.Tracer)]

    graph = from_jaxpr(compat.even_without_cudnn(jax.make_jaxpr(traced)))
    specs = (
        jax.ShapeDtypeStruct(v.shape, v.dtype, weak_type=v.aval.weak_type, sharding=sharding)
        for v, sharding in zip(graph.outputs, _shardings(graph, found["paths"]))
    )
    leaves = [
        next(specs) if x is ... else abstract(x) if isinstance(x, ARRAYS) else x for x in found["leaves"]
    ]
    result = found["tree"].unflatten(leaves)
    if found["graphdef"] is not None:
        result = sys.modules["flax.nnx"].merge(found["graphdef"], result)
    return found["order"].restore(result)


def _shardings(graph: Graph, paths: list[Any]) -> list[Any]:
    meshes = concrete_meshes(graph)
    if not meshes:
        return [None] * len(paths)
    graph = place(graph)
    makers = graph.producers()

    def sharding(v: Var) -> Any:
        if node := makers.get(v):
            given = named_shardings(node)[node.outputs.index(v)]
            if given is not None and isinstance(given.mesh, jax.sharding.Mesh):
                return given
            if node.op == "shard_map":
                return NamedSharding(meshes[0], node.params["out_specs"][node.outputs.index(v)])
        return NamedSharding(meshes[0], _spec(v)) if v.sharding else None

    def is_blank(v: Var) -> bool:
        node = makers.get(v)
        return node is not None and node.op == "broadcast_in_dim" and isinstance(node.inputs[0], Const)

    shardings = [sharding(v) for v in graph.outputs]
    # Run eagerly, `zeros_like` takes its argument's sharding. An optimizer's state gets the weights' so,
    # and is matched to them by its shape and the last two keys of its path, or else the last one.
    placed = {(path[-2:], v.shape): s for path, v, s in zip(paths, graph.outputs, shardings) if s}
    placed |= {(path[-1:], shape): s for (path, shape), s in placed.items()}

    def inherited(path: Any, v: Var) -> Any:
        return placed.get((path[-2:], v.shape), placed.get((path[-1:], v.shape))) if is_blank(v) else None

    return [s or inherited(path, v) for path, v, s in zip(paths, graph.outputs, shardings)]


def _spec(v: Var) -> PartitionSpec:
    return PartitionSpec(*(tuple(v.sharded_over(dim)) or None for dim in range(len(v.shape))))
