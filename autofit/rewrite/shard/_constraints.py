"""Writing shardings into a graph, as `with_sharding_constraint` would."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from jax.sharding import NamedSharding, PartitionSpec

from autofit.graph import Graph, MeshAxis, Node, Var, regions


def named(mesh: Any, sharding: Sequence[MeshAxis], rank: int, rest: Any = None) -> NamedSharding:
    """`sharding` as JAX spells it, with `rest` for the dimensions that it leaves out."""
    names = [tuple(axis.name for axis in sharding if axis.dim + rank == dim) for dim in range(rank)]
    entries = [entry[0] if len(entry) == 1 else entry or rest for entry in names]
    while entries and entries[-1] is None:
        entries.pop()
    return NamedSharding(mesh, PartitionSpec(*entries))


def constraint(
    like: Node, mesh: Any, v: Var, result: Var, sharding: Sequence[MeshAxis], decided: Collection[Any] = ()
) -> Node:
    """A mesh axis that `sharding` does not name is left to XLA, unless one such is `decided`."""
    left = {name for name, size in mesh.shape.items() if size > 1} - {axis.name for axis in sharding}
    rest = PartitionSpec.UNCONSTRAINED if left and left.isdisjoint(decided) else None
    return like.helper(
        "sharding_constraint", [v], [result], sharding=named(mesh, sharding, len(v.shape), rest)
    )


def constrained(graph: Graph, mesh: Any, pins: Mapping[Var, Sequence[MeshAxis]]) -> Graph:
    """`graph` with a constraint on each of `pins`."""

    def expand(node: Node) -> Iterator[Node]:
        if node.bodies and not regions.rule(node).is_manual:
            node = node.map_bodies(lambda body: constrained(body, mesh, pins))
        free = {v: v.like() for v in node.outputs if pins.get(v)}
        yield node.replace(outputs=[free.get(v, v) for v in node.outputs]) if free else node
        yield from (constraint(node, mesh, source, v, pins[v]) for v, source in free.items())

    return graph.with_nodes(new for node in graph.nodes for new in expand(node))
