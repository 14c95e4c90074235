"""The graph that every rewrite reads and writes.

It is a jaxpr with the calls inlined. A higher-order primitive with a rule in `regions` keeps its bodies as
graphs; any other is one opaque node. Values, nodes and graphs are not changed once built, so they can be
shared between rewrites, and what is found out about a graph can be kept with it.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from autofit import _compat as compat

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
BARRIER = "optimization_barrier"
# `overwrite(new, old)` is `new`. In a scan's body it asks that their stacks be one array.
OVERWRITE = "overwrite"
_UNKNOWN = object()


class MeshAxis(NamedTuple):
    """A mesh axis of `size` devices, and the dimension of a value that is sharded over it.

    `dim` is negative: counted from the end, it still holds when a `scan` stacks the value.
    """

    name: Any
    dim: int
    size: int


Sharding = tuple[MeshAxis, ...]


@functools.cache
def _is_float(dtype: Any) -> bool:
    return dtype is not None and jnp.issubdtype(dtype, jnp.floating)


class Var:
    """A value: its type, which includes its memory space, and how XLA is expected to shard it.

    Attributes:
      shards: Among how many devices it is divided.
      bytes: Its size on each of them.
    """

    __slots__ = ("_sharding", "aval", "bytes", "dtype", "elements", "on_host", "shape", "total_bytes")

    def __init__(self, aval: Any, sharding: Sharding = ()) -> None:
        self.aval, self._sharding = aval, sharding
        self.shape: tuple[int, ...] = getattr(aval, "shape", ())
        self.dtype: Any = getattr(aval, "dtype", None)
        self.on_host = getattr(aval, "memory_space", None) is jax.memory.Space.Host
        self.elements = math.prod(self.shape)
        self.total_bytes = compat.array_bytes(self.shape, self.dtype)
        self.bytes = self.total_bytes // self.shards

    @property
    def is_float(self) -> bool:
        return _is_float(self.dtype)

    @property
    def sharding(self) -> Sharding:
        return self._sharding

    @property
    def shards(self) -> int:
        return math.prod(axis.size for axis in self._sharding) if self._sharding else 1

    @property
    def is_literal(self) -> bool:
        """Whether it is a number that can be read without a device."""
        return False

    @property
    def identity(self) -> Hashable:
        """Equal for two mentions of one value. Each mention of a constant is a `Const` of its own."""
        return self

    def sharded_over(self, dim: int) -> dict[Any, int]:
        """The names and sizes of the mesh axes that dimension `dim` is sharded over."""
        return {axis.name: axis.size for axis in self._sharding if axis.dim + len(self.shape) == dim}

    def like(self, **changes: Any) -> Var:
        """A new value of the same type, or with another `dtype`."""
        return Var(self.aval.update(**changes) if changes else self.aval, self._sharding)

    def on_device(self) -> Var:
        """A new value of the same type, in the device's own memory."""
        return self.like(memory_space=jax.memory.Space.Device)

    def stacked(self, *lengths: int) -> Var:
        """A new value with leading axes, as a `scan` stacks it."""
        sharding = self.aval.sharding
        spec = sharding.spec.update(partitions=(*[None] * len(lengths), *sharding.spec.partitions))
        return self.like(shape=(*lengths, *self.shape), sharding=sharding.update(spec=spec))

    def unstacked(self) -> Var:
        """A new value without the leading axis, as a `scan` reads it."""
        sharding = self.aval.sharding
        spec = sharding.spec.update(partitions=sharding.spec.partitions[1:])
        aval = self.aval.update(shape=self.shape[1:], sharding=sharding.update(spec=spec))
        return Var(aval, tuple(axis for axis in self._sharding if -axis.dim < len(self.shape)))

    def __repr__(self) -> str:
        return self.aval.str_short(short_dtypes=True)


class Const(Var):
    """A literal or closed-over value. It is in scope in every body."""

    __slots__ = ("value",)

    def __init__(self, aval: Any, value: Any, sharding: Sharding = ()) -> None:
        super().__init__(aval, sharding)
        self.value = value

    @property
    def is_literal(self) -> bool:
        return not self.shape and not isinstance(self.value, jax.Array | jax.Ref)

    @property
    def identity(self) -> Hashable:
        return self.aval, np.asarray(self.value).tobytes() if self.is_literal else id(self.value)


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """One operation.

    Attributes:
      op: The primitive's name.
      primitive: What to bind, or None for the operations that `Evaluator` builds itself.
      source: JAX's source info: the traceback and name stack.
      context: JAX's equation context, such as the mesh and XLA metadata in force.
      bodies: The graphs that a higher-order primitive runs, such as a `cond`'s branches.
      effectful: It must run exactly once and in order.
      repeatable: Running it again is invisible. False for effects, and for callbacks of any kind.
    """

    op: str
    inputs: Sequence[Var]
    outputs: Sequence[Var]
    params: Mapping[str, Any]
    primitive: Any = None
    source: Any = None
    context: Any = None
    bodies: tuple[Graph, ...] = ()
    effectful: bool = False
    repeatable: bool = True

    @property
    def body(self) -> Graph:
        """The only body, as of a `scan` or a `shard_map`."""
        (body,) = self.bodies
        return body

    def replace(self, body: Graph | None = None, **changes: Any) -> Node:
        if body is not None:
            changes["bodies"] = (body,)
        return dataclasses.replace(self, **changes)

    @property
    def is_blank(self) -> bool:
        """Whether it makes an array of one number, such as a loop starts from."""
        return self.op == "broadcast_in_dim" and self.inputs[0].is_literal

    def map_bodies(self, rewrite: Callable[[Graph], Graph]) -> Node:
        """This node with each body rewritten, or itself if that changes none."""
        bodies = tuple(map(rewrite, self.bodies))
        return self if bodies == self.bodies else self.replace(bodies=bodies)

    def rewired(self, names: Mapping[Var, Var]) -> Node:
        """This node, reading `names[v]` wherever it read `v`."""
        if names.keys().isdisjoint(self.inputs):
            return self
        return self.replace(inputs=[names.get(v, v) for v in self.inputs])

    def cloned(self, names: dict[Var, Var]) -> Node:
        """A copy with fresh outputs, which are added to `names`."""
        inputs = [names.get(v, v) for v in self.inputs]
        outputs = [v.like() for v in self.outputs]
        names.update(zip(self.outputs, outputs))
        return self.replace(inputs=inputs, outputs=outputs)

    def helper(self, op: str, inputs: Sequence[Var], outputs: Sequence[Var], **params: Any) -> Node:
        """A node that a rewrite adds on behalf of this one, attributed to the same source line."""
        return Node(op, inputs, outputs, params, source=self.source, context=self.context)

    def scan_inputs(self, items: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """Splits whatever parallels a scan's inputs into consts, carry and xs."""
        a, b = self.params["num_consts"], self.params["num_consts"] + self.params["num_carry"]
        return list(items[:a]), list(items[a:b]), list(items[b:])

    def scan_outputs(self, items: Sequence[T]) -> tuple[list[T], list[T]]:
        """Splits whatever parallels a scan's outputs into carry and ys."""
        return list(items[: self.params["num_carry"]]), list(items[self.params["num_carry"] :])


@dataclasses.dataclass(eq=False)
class Graph:
    """Nodes in an order in which they can run."""

    inputs: Sequence[Var]
    nodes: Sequence[Node]
    outputs: Sequence[Var]
    facts: dict[Any, Any] = dataclasses.field(default_factory=dict, init=False, repr=False)

    def replace(self, **changes: Any) -> Graph:
        return dataclasses.replace(self, **changes)

    def with_nodes(self, nodes: Iterable[Node]) -> Graph:
        """This graph with other nodes. If they are the same it is this one, with all that is known of it."""
        nodes = list(nodes)
        return self if nodes == list(self.nodes) else self.replace(nodes=nodes)

    def expanded(self, expand: Callable[[Node], Iterable[Node]]) -> Graph:
        """This graph with `expand(node)` in place of each node, those in bodies included."""
        inside = functools.partial(Graph.expanded, expand=expand)
        return self.with_nodes(new for node in self.nodes for new in expand(node.map_bodies(inside)))

    def rewired(self, names: Mapping[Var, Var]) -> Graph:
        """This graph, reading and giving `names[v]` in place of each `v`. Its bodies stay as they are."""
        nodes = [node.rewired(names) for node in self.nodes]
        return Graph(self.inputs, nodes, [names.get(v, v) for v in self.outputs])

    def renamed(self, names: Mapping[Var, Var]) -> Graph:
        """This graph with `names[v]` in place of each `v`, in its bodies too."""

        def each(values: Sequence[Var]) -> list[Var]:
            return [names.get(v, v) for v in values]

        nodes = [
            node.map_bodies(lambda body: body.renamed(names)).replace(
                inputs=each(node.inputs), outputs=each(node.outputs)
            )
            for node in self.nodes
        ]
        return Graph(each(self.inputs), nodes, each(self.outputs))

    def producers(self) -> dict[Var, Node]:
        return {v: node for node in self.nodes for v in node.outputs}

    def consumers(self) -> defaultdict[Var, list[Node]]:
        consumers = defaultdict(list)
        for node in self.nodes:
            for v in dict.fromkeys(node.inputs):
                consumers[v].append(node)
        return consumers

    def walk(self) -> Iterator[Node]:
        """Every node, those in bodies included."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()

    def constants(self) -> list[Const]:
        used = [*self.outputs, *(v for node in self.walk() for v in node.inputs)]
        used += [v for node in self.walk() for body in node.bodies for v in body.outputs]
        return list({id(v.value): v for v in used if isinstance(v, Const)}.values())


def remembered(fn: F) -> F:
    """Keeps a function's results on the graph that is its first argument, for as long as that lives."""

    @functools.wraps(fn)
    def wrapper(graph: Graph, *args: Any) -> Any:
        if (found := graph.facts.get((fn, args), _UNKNOWN)) is _UNKNOWN:
            found = graph.facts[fn, args] = fn(graph, *args)
        return found

    return cast(F, wrapper)


def is_read(graph: Graph) -> list[bool]:
    """Which of its inputs `graph` reads."""
    read = {v for node in graph.nodes for v in node.inputs}.union(graph.outputs)
    return [v in read for v in graph.inputs]


def pick(items: Iterable[T], mask: Iterable[bool]) -> list[T]:
    return [item for item, keep in zip(items, mask) if keep]
