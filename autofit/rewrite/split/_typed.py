"""Keeping the shardings that explicit mesh axes write into types. Without such axes, these do nothing."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from autofit import _compat as compat
from autofit.graph import MeshMap, Node, Var


def sharding_of(v: Var, meshes: MeshMap | None) -> NamedSharding:
    return meshes.sharding(v.aval.sharding) if meshes else v.aval.sharding


def is_reduced_type(v: Var) -> bool:
    """Whether `v` is typed as a sum over devices that is yet to be made, or as that sum's counterpart."""
    return hasattr(v.aval, "sharding") and bool(
        v.aval.sharding.spec.reduced or v.aval.sharding.spec.unreduced
    )


def is_explicitly_sharded(node: Node) -> bool:
    """Whether the type of an operand or a result names a mesh axis."""
    avals = (v.aval for v in (*node.inputs, *node.outputs))
    return any(any(aval.sharding.spec) for aval in avals if hasattr(aval, "sharding"))


def has_reduced_type(node: Node) -> bool:
    return any(map(is_reduced_type, (*node.inputs, *node.outputs)))


def under(sharding: NamedSharding) -> contextlib.AbstractContextManager[None]:
    """JAX checks types against the mesh in context, which `auto_axes` changes from one value to the next."""
    return contextlib.nullcontext() if sharding.mesh.empty else compat.abstract_mesh(sharding.mesh)


def placed(x: Any, sharding: NamedSharding) -> Any:
    now = jax.typeof(x).sharding
    if sharding.mesh.empty or now == sharding or not (sharding.mesh.explicit_axes or now.mesh.explicit_axes):
        return x
    with under(sharding):
        return jax.sharding.reshard(x, sharding)


def here(scalar: Any) -> Any:
    """`scalar`, typed for the mesh in context."""
    mesh = jax.sharding.get_abstract_mesh()
    return placed(scalar, NamedSharding(mesh, PartitionSpec())) if isinstance(scalar, jax.Array) else scalar


def regrouped(x: Any, dims: slice, sizes: Sequence[int], entries: Sequence[Any]) -> Any:
    """`x` with `dims` reshaped to `sizes`, which are sharded over `entries`."""
    sharding = jax.typeof(x).sharding
    shape, spec = list(x.shape), list(sharding.spec)
    shape[dims], spec[dims] = sizes, entries
    typed = any(spec) or any(sharding.spec)
    with under(sharding):
        return lax.reshape(
            x, shape, out_sharding=sharding.update(spec=PartitionSpec(*spec)) if typed else None
        )


def device_count(sharding: NamedSharding, names: Any) -> int:
    return math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(names))


def entry(x: Any, dim: int) -> Any:
    """The explicit mesh axes that `x` is sharded over along `dim`."""
    return jax.typeof(x).sharding.spec[dim]
