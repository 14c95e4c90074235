"""Global value numbering: two values get one number if they are proved to be equal.

A pure node's results are numbered by its operation and its operands' numbers. Inside a `scan`, equal means
equal at the same index, and inside a `shard_map` on the same device. So a residual that one loop stacks and
another reads has one number in both. The carries of two loops are proved equal by induction.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import jax

from autofit import _compat as compat
from autofit.graph import BARRIER, Const, Graph, Node, Var, remembered

# JAX names this scope around all that a checkpoint computes again. It only says where to look.
_RERUN_SCOPE = "rematted_computation"


def is_rerun(node: Node) -> bool:
    return bool(node.source) and _RERUN_SCOPE in compat.scopes(node.source)


@remembered
def has_checkpoints(graph: Graph) -> bool:
    return any(map(is_rerun, graph.walk()))


def layout(node: Node, depth: int, spec: Any = None) -> Hashable:
    """How a `scan` or `shard_map` lays the parts of a value together. By default, as for its residuals."""
    if node.op == "scan":
        return depth, node.params["length"]
    return depth, node.params["mesh"], manual_axes(node), residual_spec(node) if spec is None else spec


def manual_axes(node: Node) -> tuple[Any, ...]:
    return tuple(name for name in node.params["mesh"].axis_names if name in node.params["newly_manual_axes"])


def residual_spec(node: Node) -> jax.P:
    return jax.P(manual_axes(node))


class _Carry(NamedTuple):
    """Its numbers before the loop, and at the start and the end of a step."""

    initial: int
    start: int
    end: int


class _Loop(NamedTuple):
    operands: set[int]
    carries: list[_Carry]


class Numbers:
    """Of every value in a graph and its bodies. The results of the nodes in `apart` equal nothing.

    Attributes:
      parts: For the number of a stack or of a sharded whole, that of its part, and their layout.
      repeats: The plain nodes that compute what an earlier one did.
    """

    def __init__(self, graph: Graph, apart: Collection[Node]) -> None:
        self.repeats: set[Node] = set()
        self._apart, self._first = apart, dict[int, Node]()
        self.parts: dict[int, tuple[int, Hashable]] = {}
        self._of: dict[Var, int] = {}
        self._fresh = itertools.count()
        self._by_key: defaultdict[Hashable, int] = defaultdict(self._fresh.__next__)
        self._loops: defaultdict[Hashable, list[_Loop]] = defaultdict(list)
        self._graph(graph, self._unknown(graph.inputs), 0)

    def __getitem__(self, v: Var) -> int:
        return self._by_key[v.identity] if isinstance(v, Const) else self._of[v]

    def whole(self, part: int, laid: Hashable) -> int:
        whole = self._by_key["whole", part, laid]
        self.parts.setdefault(whole, (part, laid))
        return whole

    def _converted(self, number: int, there: tuple[str, Hashable], back: tuple[str, Hashable]) -> int:
        """The number of a value after a change that another undoes. Each is a name and its detail."""
        result = self._by_key[there[0], number, there[1]]
        self._by_key.setdefault((back[0], result, back[1]), number)
        return result

    def _part(self, whole: int, laid: Hashable) -> int:
        if whole in self.parts and self.parts[whole][1] == laid:
            return self.parts[whole][0]
        return self._converted(whole, ("part", laid), ("whole", laid))

    def _unknown(self, values: Sequence[Var]) -> list[int]:
        return [next(self._fresh) for _ in values]

    def _graph(self, graph: Graph, inputs: Sequence[int], depth: int) -> list[int]:
        self._of.update(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            results = self._node(node, [self[v] for v in node.inputs], depth)
            self._of.update(zip(node.outputs, results, strict=True))
        return [self[v] for v in graph.outputs]

    def _node(self, node: Node, operands: list[int], depth: int) -> list[int]:
        if node.op == "scan":
            return self._scan(node, operands, depth)
        if node.op == "shard_map":
            return self._shard_map(node, operands, depth)
        for body in node.bodies:
            self._graph(body, self._unknown(body.inputs), depth + 1)
        if node.bodies or not node.repeatable or node in self._apart:
            return self._unknown(node.outputs)
        if node.op == BARRIER:
            return [self._by_key[BARRIER, number] for number in operands]
        if node.op == "device_put" and all(isinstance(to, jax.memory.Space) for to in node.params["devices"]):
            return [
                self._converted(number, ("in", new.aval.memory_space), ("in", old.aval.memory_space))
                for number, old, new in zip(operands, node.inputs, node.outputs)
            ]
        operation = node.op, node.primitive, node.context, frozenset(node.params.items())
        call = self._by_key[operation, tuple(operands)]
        if self._first.setdefault(call, node) is not node:
            self.repeats.add(node)
        return [self._by_key[call, i] for i in range(len(node.outputs))]

    def _shard_map(self, node: Node, operands: list[int], depth: int) -> list[int]:
        def whole(part: int, spec: Any) -> int:
            """Unless JAX checked it, devices may differ along an axis that `spec` leaves out."""
            if node.params["check_vma"] or spec == residual_spec(node):
                return self.whole(part, layout(node, depth, spec))
            return self._by_key["unchecked", part, layout(node, depth, spec)]

        shards = [self._part(n, layout(node, depth, s)) for n, s in zip(operands, node.params["in_specs"])]
        return list(map(whole, self._graph(node.body, shards, depth + 1), node.params["out_specs"]))

    def _scan(self, node: Node, operands: list[int], depth: int) -> list[int]:
        """Its carries are taken for those of the likeliest earlier loop, if a step then keeps them so."""
        laid, (consts, initial, xs) = layout(node, depth), node.scan_inputs(operands)
        steps, earlier = [self._part(x, laid) for x in xs], self._loops[laid, node.params["reverse"]]
        twin = max(earlier, key=lambda loop: len(loop.operands.intersection(operands)), default=None)
        for assumed in (_matched(initial, twin.carries if twin else []), {}):
            starts = [assumed[i].start if i in assumed else next(self._fresh) for i in range(len(initial))]
            ends, ys = node.scan_outputs(self._graph(node.body, [*consts, *starts, *steps], depth + 1))
            if all(ends[i] == carry.end for i, carry in assumed.items()):
                break
        earlier.append(_Loop(set(operands), list(map(_Carry, initial, starts, ends))))
        return [*(self._by_key["final", start] for start in starts), *(self.whole(y, laid) for y in ys)]


def _matched(initial: Sequence[int], carries: Sequence[_Carry]) -> dict[int, _Carry]:
    """For each position, the first of `carries` that starts from the same value and is not yet taken."""
    left, found = list(carries), {}
    for i, number in enumerate(initial):
        if carry := next((carry for carry in left if carry.initial == number), None):
            left.remove(carry)
            found[i] = carry
    return found
