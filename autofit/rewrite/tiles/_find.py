"""Which values are wide: connected sets of them, far larger than all that they touch.

Sizes are compared only among neighbours, so scores and logits cannot hide each other. The search starts from
all large values, and peels off the smallest until a connected set stands well above its edges. A decoder
falls apart as its residual stream goes, into each layer's scores, each hidden layer, and the logits.

Nothing here affects results.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from autofit.cost import flops
from autofit.graph import BARRIER, Graph, Node, Var, axes, closure, kinds, remembered, spanning_ties

ATTENTION, HIDDEN, LOSS, OTHER = "attention", "hidden layers", "loss", "other wide values"
PER_EXAMPLE = "per-example gradients"
KINDS = ATTENTION, HIDDEN, LOSS, OTHER, PER_EXAMPLE
# Below this many elements, a loop would cost more than it saves.
SMALLEST = 2**18
# A set may take in values this many times smaller than that, such as the upper levels of a parallel scan.
_TAIL = 16
# How many times larger than its edges a set's largest value must be.
WIDER = 3
# Values within this factor of each other are peeled off together.
_SAME_SIZE = 1.25
# A tile is made through at most this many products in a row: three layers, and their gradients. More is a
# whole network, which is for microbatches and remat.
_DEEPEST = 6
# A scan that does more FLOPs than this for each element that it makes runs layers, and not a recurrence.
_RECURRENCE_INTENSITY = 4


class Wide(NamedTuple):
    """A set of wide values, in order. Its largest has `width` elements per device, and its edges `edge`."""

    values: tuple[Var, ...]
    kind: str
    width: int
    edge: int
    convolves: bool
    is_logits: bool = False


def size(v: Var) -> int:
    return v.elements // v.shards


def can_be_tiled(node: Node) -> bool:
    if any(v.on_host for v in (*node.inputs, *node.outputs)):
        return False
    if node.op == "scan":
        made = sum(size(v) for inner in node.body.nodes for v in inner.outputs)
        is_recurrence = flops(node.body) <= _RECURRENCE_INTENSITY * made
        return is_recurrence and all(map(can_be_tiled, node.body.nodes))
    return node.repeatable and (node.op in axes.RULES or node.op in kinds.LIGHT or node.op == BARRIER)


@remembered
def find_wide(
    graph: Graph, smallest: int = SMALLEST, failed: frozenset[tuple[Var, ...]] = frozenset()
) -> list[Wide]:
    """The wide sets of `graph` itself. In place of one that has `failed`, those inside it."""
    made = [v for node in graph.nodes for v in node.outputs if size(v) * _TAIL >= smallest]
    if max(map(size, made), default=0) < smallest:
        return []
    near = _Neighbours(graph)
    stored = near.stored(smallest // _TAIL)
    found, pending = [], [[v for v in made if v not in stored]]
    while pending:
        for values in near.connected(pending.pop()):
            least, width = min(map(size, values)), max(map(size, values))
            if width < smallest:
                continue
            edge, weightless = near.edges(values) if near.depth(values) <= _DEEPEST else (width, width)
            if edge * WIDER > width >= WIDER * weightless and near.is_logits(values):
                edge = weightless
            if least > edge and width >= WIDER * edge and tuple(values) not in failed:
                convolves = any(step.node.op == "conv_general_dilated" for step in near.touching(values))
                kind = near.kind(values)
                found.append(Wide(tuple(values), kind, width, edge, convolves, near.is_logits(values)))
            else:
                pending.append([v for v in values if size(v) > _SAME_SIZE * least])
    return found


def connected(graph: Graph, values: Sequence[Var]) -> Iterable[list[Var]]:
    return _Neighbours(graph).connected(values)


class _Step(NamedTuple):
    """A node, or one operand of a barrier and its result."""

    node: Node
    inputs: Sequence[Var]
    outputs: Sequence[Var]


class _Neighbours:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.steps = graph, list(_steps(graph))
        self.maker = {v: step for step in self.steps for v in step.outputs}
        self.at: dict[Var, list[int]] = {}
        for i, step in enumerate(self.steps):
            for v in (*step.inputs, *step.outputs):
                self.at.setdefault(v, []).append(i)

    def touching(self, values: Iterable[Var]) -> list[_Step]:
        return [self.steps[i] for i in sorted({i for v in values for i in self.at[v]})]

    def stored(self, smallest: int) -> set[Var]:
        """What exists in full whatever is tiled, and all of its size that follows, such as an update."""
        whole = [step for step in self.steps if not can_be_tiled(step.node)]
        fixed = [v for step in whole for v in (*step.inputs, *step.outputs)]
        fixed += [*self.graph.inputs, *self.graph.outputs, *spanning_ties(self.graph)]
        passed = set[tuple[int, int]]()

        def alike(v: Var) -> Iterator[Var]:
            if v not in self.at or size(v) < smallest:
                return
            for i in self.at[v]:
                if (step := self.steps[i]).node.op not in kinds.PRODUCTS and (i, v.elements) not in passed:
                    passed.add((i, v.elements))
                    yield from (u for u in (*step.inputs, *step.outputs) if u.elements == v.elements)

        return set(closure(fixed, alike))

    def connected(self, values: Sequence[Var]) -> Iterable[list[Var]]:
        """The sets among `values` that nodes join, each in order."""
        first: dict[Var, Var] = {}
        among, passed = set(values), set[int]()

        def joined(v: Var) -> Iterator[Var]:
            for i in self.at[v]:
                if i not in passed:
                    passed.add(i)
                    yield from among.intersection((*self.steps[i].inputs, *self.steps[i].outputs))

        sets: dict[Var, list[Var]] = {}
        for v in values:
            if v not in first:
                first.update(dict.fromkeys(closure([v], joined), v))
            sets.setdefault(first[v], []).append(v)
        return sets.values()

    def edges(self, values: Sequence[Var]) -> tuple[int, int]:
        """The most that one node takes into the set or out of it, and the same without the weights.

        Logits are worth tiling even where the head is as large as they are. The larger of the two values
        beside a product is taken for such a weight, or for its gradient.
        """
        among, widest, weightless = set(values), 1, 1
        for node, *sides in self.touching(values):
            taken, given = ([size(v) for v in side if v not in among] for side in sides)
            total = max if node.bodies or node.op in kinds.PRODUCTS else sum
            edge = max(total([0, *taken]), total([0, *given]))
            widest = max(widest, edge)
            weightless = max(weightless, min(taken + given, default=0) if node.op in kinds.PRODUCTS else edge)
        return widest, weightless

    def depth(self, values: Sequence[Var]) -> int:
        depths: dict[Var, int] = {}
        for v in values:
            node, inputs, _ = self.maker[v]
            depths[v] = (node.op in kinds.PRODUCTS) + max((depths.get(u, 0) for u in inputs), default=0)
        return max(depths.values())

    def is_logits(self, values: Collection[Var]) -> bool:
        """With labels or, as against a teacher, without: a softmax over far more classes than features."""
        if (kind := self.kind(values)) != OTHER:
            return kind == LOSS
        nodes = [step.node for step in self.touching(values)]
        head = next((node for node in nodes if node.op == "dot_general"), None)
        top = next((node for node in nodes if node.op == "reduce_max"), None)
        if head is None or top is None:
            return False
        (summed, _), (batch, _) = head.params["dimension_numbers"]
        features = math.prod(head.inputs[0].shape[dim] for dim in summed)
        return not batch and top.inputs[0].elements >= WIDER * features * top.outputs[0].elements

    def kind(self, values: Collection[Var]) -> str:
        """A name for plans, which is the same in a forward pass and in its backward pass."""
        makers, ops = [self.maker[v].node for v in values], {step.node.op for step in self.touching(values)}
        product = next((node for node in makers if node.op in kinds.PRODUCTS), None)
        if product is None or any(v in values for v in product.inputs):  # It starts from pairs or edges.
            return OTHER
        is_dot = product.op == "dot_general"
        shape = product.outputs[0].shape
        has_heads = is_dot and bool(product.params["dimension_numbers"][1][0])
        is_square = len(shape) > 1 and shape[-2] == shape[-1]
        is_pairwise = has_heads or (is_dot and is_square)
        if not {"reduce_max", "exp"} <= ops:
            return OTHER if is_pairwise else HIDDEN
        has_labels = not has_heads and not ops.isdisjoint(("gather", "scatter-add", "eq"))
        return LOSS if has_labels else ATTENTION if is_pairwise else OTHER


def _steps(graph: Graph) -> Iterator[_Step]:
    for node in graph.nodes:
        if node.op == BARRIER:
            yield from (_Step(node, [v], [u]) for v, u in zip(node.inputs, node.outputs))
        else:
            yield _Step(node, node.inputs, node.outputs)
