"""The graph that every rewrite reads and writes.

It is a jaxpr with the calls inlined. Only `scan` and `shard_map` keep a body that rewrites may enter;
any other higher-order primitive is one opaque node. Graphs and nodes are not changed once built.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
BARRIER = "optimization_barrier"
# For one value: mesh axis name -> (dimension, number of devices along the mesh axis).
Layout = dict[Any, tuple[int, int]]


class Var:
    """A value. `shards` is the number of devices that it is thought to be divided among.

    `layout` says how. Its dimensions count from the end, so that it holds when a `scan` stacks the value.
    """

    __slots__ = ("aval", "elements", "layout", "shape", "shards", "total_bytes")

    def __init__(self, aval: Any, shards: int = 1, layout: Layout | None = None) -> None:
        self.aval = aval
        self.shards, self.layout = shards, layout
        self.shape: tuple[int, ...] = getattr(aval, "shape", ())
        self.elements = math.prod(self.shape)
        self.total_bytes: int = self.elements * getattr(getattr(aval, "dtype", None), "itemsize", 0)

    @property
    def dtype(self) -> Any:
        return getattr(self.aval, "dtype", None)

    @property
    def bytes(self) -> int:
        """Bytes per device."""
        return self.total_bytes // self.shards

    def like(self, **changes: Any) -> Var:
        """A new value of the same type, or with another `dtype`."""
        return Var(self.aval.update(**changes) if changes else self.aval, self.shards, self.layout)

    def stacked(self, *lengths: int) -> Var:
        """A new value with leading axes, as a `scan` stacks it."""
        sharding = self.aval.sharding
        spec = sharding.spec.update(partitions=(*[None] * len(lengths), *sharding.spec.partitions))
        return self.like(shape=(*lengths, *self.shape), sharding=sharding.update(spec=spec))

    def __repr__(self) -> str:
        return self.aval.str_short(short_dtypes=True)


class Const(Var):
    """A literal or closed-over value. It is in scope in every body."""

    __slots__ = ("value",)

    def __init__(self, aval: Any, value: Any) -> None:
        super().__init__(aval)
        self.value = value


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """One operation.

    Attributes:
      op: The primitive's name.
      primitive: What to bind, or None for the operations that `Evaluator` builds itself.
      source: JAX's source info: the traceback and name stack.
      context: JAX's equation context, such as the mesh and XLA metadata in force.
      effectful: It must run exactly once and in order.
      repeatable: Running it again is invisible. False for effects, and for callbacks of any kind.
      narrowed: It is the bf16 rewrite's: a product that it gave bfloat16 operands, or a barrier on a cast.
    """

    op: str
    inputs: Sequence[Var]
    outputs: Sequence[Var]
    params: Mapping[str, Any]
    primitive: Any = None
    source: Any = None
    context: Any = None
    body: Graph | None = None
    effectful: bool = False
    repeatable: bool = True
    narrowed: bool = False

    def replace(self, **changes: Any) -> Node:
        return dataclasses.replace(self, **changes)

    def rewired(self, names: Mapping[Var, Var]) -> Node:
        """This node, reading `names[v]` wherever it read `v`."""
        if not any(v in names for v in self.inputs):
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
            if node.body is not None:
                yield from node.body.walk()

    def constants(self) -> list[Const]:
        used = [*self.outputs, *(v for node in self.walk() for v in node.inputs)]
        used += [v for node in self.walk() if node.body for v in node.body.outputs]
        return list({id(v.value): v for v in used if isinstance(v, Const)}.values())


def remembered(fn: F) -> F:
    """Keeps a function's results on the graph that is its first argument, for as long as that lives."""

    @functools.wraps(fn)
    def wrapper(graph: Graph, *args: Any) -> Any:
        if (fn, args) not in graph.facts:
            graph.facts[fn, args] = fn(graph, *args)
        return graph.facts[fn, args]

    return cast(F, wrapper)


def pick(items: Iterable[T], mask: Iterable[bool]) -> list[T]:
    return [item for item, keep in zip(items, mask) if keep]
