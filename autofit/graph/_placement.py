"""Where values live: a guess at how XLA's partitioner will shard each, for costing a step per device."""

from collections.abc import Sequence
from typing import Any

from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from autofit import _compat as compat
from autofit.graph import kinds, regions
from autofit.graph._equinox import analogue
from autofit.graph._flow import links
from autofit.graph._ir import BARRIER, Const, Graph, MeshAxis, Node, Sharding, Var
from autofit.graph._meshes import axis_names
from autofit.graph.axes import Axis, NodeAxes, shifted

# XLA's propagation runs to a fixpoint. The second sweep here reaches what only a backward step revealed.
_SWEEPS = 2


def sharding_of(sharding: Any, rank: int) -> Sharding:
    """A JAX sharding of an array with `rank` dimensions, as a graph holds it."""
    if not isinstance(sharding, NamedSharding):
        return ()
    sizes = sharding.mesh.shape
    return tuple(
        MeshAxis(name, dim - rank, sizes[name])
        for dim, entry in enumerate(sharding.spec.partitions)
        for name in axis_names(entry)
        if sizes[name] > 1
    )


def is_on_host(sharding: Any) -> bool:
    """Whether a JAX sharding, or a layout with one, is in pinned host memory."""
    return getattr(getattr(sharding, "sharding", sharding), "memory_kind", None) == "pinned_host"


def named_shardings(node: Node) -> list[NamedSharding | None]:
    """The sharding that `node` itself gives to each of its results."""
    found: Sequence[Any] = [None] * len(node.outputs)
    if node.op == "sharding_constraint":
        found = [node.params["sharding"]]
    elif node.op == "device_put":
        found = node.params["devices"]
    elif node.op == "jit":
        found = node.params["out_shardings"]
    return [s if isinstance(s, NamedSharding) else None for s in found]


def meshes(graph: Graph, shardings: Sequence[Any] = ()) -> list[Mesh | AbstractMesh]:
    """The step's meshes of real devices, or failing those the abstract one that a plan gave `shardings`."""
    abstract = (s.mesh for s in shardings if isinstance(s, NamedSharding) and not s.mesh.empty)
    return [*concrete_meshes(graph, shardings)] or list(dict.fromkeys(abstract))


def concrete_meshes(graph: Graph, shardings: Sequence[Any] = ()) -> list[Mesh]:
    """The meshes of real devices that `shardings`, the graph, its constants or the context mention."""
    named = [*shardings, *(s for node in graph.walk() for s in named_shardings(node))]
    named += [v.value.sharding for v in graph.constants() if compat.is_concrete(v.value)]
    found = [s.mesh for s in named if isinstance(s, NamedSharding)]
    found += [node.params["mesh"] for node in graph.walk() if node.op == "shard_map"]
    return list(
        dict.fromkeys(m for m in (*found, compat.context_mesh()) if isinstance(m, Mesh) and not m.empty)
    )


def place(graph: Graph, inputs: Sequence[Sharding] = ()) -> Graph:
    """A copy of `graph` whose values have the shardings that follow from those of its `inputs`."""
    spread = _Spread()
    for v, sharding in zip(graph.inputs, inputs):
        spread.pin(v, sharding)
    # Either operand of a product could shard its result, and a constraint on that result decides which.
    products = {node.outputs[0] for node in graph.walk() if node.op in kinds.PRODUCTS}
    for node in graph.walk():
        for v, given in zip(node.outputs, named_shardings(node)):
            typed = getattr(v.aval, "sharding", None)
            if given is not None:
                spread.pin(v, sharding_of(given, len(v.shape)), PartitionSpec.UNCONSTRAINED in given.spec)
            elif typed is None or typed.mesh.empty:
                continue
            elif typed.mesh.are_all_axes_explicit:
                spread.pin(v, sharding_of(typed, len(v.shape)))
            else:
                spread.offer(v, *sharding_of(typed, len(v.shape)))
        if node.op == "sharding_constraint" and node.inputs[0] in products:
            spread.offer(node.inputs[0], *spread.found.get(node.outputs[0], {}).values())
        if node.op == "shard_map":
            values = (*node.inputs, *node.outputs)
            for v, spec in zip(values, (*node.params["in_specs"], *node.params["out_specs"])):
                if not spread.found.get(v):
                    spread.offer(v, *sharding_of(NamedSharding(node.params["mesh"], spec), len(v.shape)))
    if any(spread.found.values()):
        for _ in range(_SWEEPS):
            spread.sweep(graph)
    changed = {v: s for v, axes in spread.found.items() if (s := tuple(axes.values())) != v.sharding}
    names = {
        v: Const(v.aval, v.value, s) if isinstance(v, Const) else Var(v.aval, s) for v, s in changed.items()
    }
    return graph.renamed(names) if names else graph


class _Spread:
    """The first dimension that a mesh axis is offered for keeps it, so the order of the sweeps matters."""

    def __init__(self) -> None:
        self.found: dict[Var, dict[Any, MeshAxis]] = {}
        self.pinned: set[Var] = set()
        self.padded: set[int] = set()  # Sizes that are sharded although they do not divide.

    def pin(self, v: Var, sharding: Sharding, is_open: bool = False) -> None:
        """If it `is_open`, `v` may still be offered other axes."""
        self.found[v] = {axis.name: axis for axis in sharding}
        self.padded.update(v.shape[axis.dim] for axis in sharding if v.shape[axis.dim] % axis.size)
        if not is_open:
            self.pinned.add(v)

    def offer(self, v: Var, *axes: MeshAxis) -> None:
        for axis in axes:
            if v in self.pinned or -axis.dim > len(v.shape):
                continue
            if v.shape[axis.dim] % axis.size == 0 or v.shape[axis.dim] in self.padded:
                self.found.setdefault(v, {}).setdefault(axis.name, axis)

    def sweep(self, graph: Graph) -> None:
        for node in graph.nodes:
            self.visit(node, sorted(node.inputs, key=lambda v: -v.elements), forward=True)
        for node in reversed(graph.nodes):
            self.visit(node, node.outputs, forward=False)

    def visit(self, node: Node, sources: Sequence[Var], forward: bool) -> None:
        if node.op == BARRIER:
            self.hand_on(node)
        elif not node.bodies:
            self.follow(node, sources, forward)
        elif not regions.rule(node).is_manual or _manual_axes(node) < set(node.params["mesh"].axis_names):
            self.hand_on(node)
            for body in node.bodies:
                self.sweep(body)
            self.hand_on(node)

    def follow(self, node: Node, sources: Sequence[Var], forward: bool) -> None:
        """Offers each sharded axis of `sources` to the results of `node`, or its operands, that share it."""
        sharded = [(v, axis) for v in sources for axis in self.found.get(v, {}).values()]
        if not sharded:
            return
        rule, followed = NodeAxes(analogue(node)), {}
        for v, (name, dim, size) in sharded:
            for u in shifted(node, v, dim):
                self.padded.add(u.shape[dim])
                self.offer(u, MeshAxis(name, dim, size))
            # Each device's shard is followed as one row. An uneven dimension is followed entry by entry.
            shard = max(v.shape[dim] // size, 1) if v.shape[dim] % size == 0 else 1
            for slicing in rule.follow(v, Axis(dim + len(v.shape), inner=shard)):
                if (id(slicing), name) in followed:  # Or a node with many operands would take their square.
                    continue
                followed[id(slicing), name] = slicing
                reached = zip(node.outputs, slicing.outputs) if forward else zip(node.inputs, slicing.inputs)
                for u, axis in reached:
                    if axis is not None:
                        self.offer(u, MeshAxis(name, axis.dim - len(u.shape), size))

    def hand_on(self, node: Node) -> None:
        manual = _manual_axes(node)
        for a, b, _ in links(node):
            for source, v in ((a, b), (b, a)):
                self.offer(
                    v, *(axis for axis in self.found.get(source, {}).values() if axis.name not in manual)
                )


def _manual_axes(node: Node) -> set[Any]:
    """Those that a `shard_map` takes. Inside it, XLA still shards over the others."""
    return set(node.params.get("newly_manual_axes", ()))
