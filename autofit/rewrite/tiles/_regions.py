"""What each loop holds.

A *reader* is a node that turns wide values into a narrow one: a reduction, a product, a gather. Readers that
follow each other with only light work between them share a loop, and so share their tiles. A *region* is
such a run of readers, with all that makes their wide operands from narrow values.

    scores = q @ k.T                              wide
    top = scores.max(1)                           reader  |
    weights = exp(scores - top)                   wide    |  one region
    out = weights @ v                             reader  |
    ...                                           products, which end the run
    dv = weights.T @ dout                         reader: a second region, which makes the weights again
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from autofit.graph import BARRIER, Graph, Node, Var, kinds, prune, restrict, single_copies, ties
from autofit.rewrite.tiles._find import Wide
from autofit.rewrite.tiles._positions import from_positions, masks

# How many light operations may lie between a wide value and a statistic of it that is made again.
_STATISTIC_DEPTH = 12
# How many operations on positions are copied for one use. Past that, their results are read as inputs.
_MOST_COPIED = 64


class Region(NamedTuple):
    """`graph` has an input for each use of a value, so that one array can feed both sides of a matrix.

    Attributes:
      operands, results: The outer values that its inputs and outputs stand for.
      members: The outer nodes that it repeats.
      readers: For each reader, the values in `graph` that it makes.
    """

    graph: Graph
    operands: list[Var]
    results: list[Var]
    members: set[Node]
    readers: list[list[Var]]


def _is_light(node: Node) -> bool:
    return node.op in kinds.LIGHT or (node.op == BARRIER and len(node.inputs) == 1)


def statistics(graph: Graph, wide: Collection[Var]) -> list[Node]:
    """The light nodes that follow closely from `wide` values, such as a softmax's maxima and sums."""
    depths, found = dict.fromkeys(wide, 0), []
    for node in graph.nodes:
        depth = min((depths.get(v, _STATISTIC_DEPTH) for v in node.inputs), default=_STATISTIC_DEPTH)
        if depth < _STATISTIC_DEPTH and _is_light(node) and node.outputs[0] not in wide:
            found.append(node)
            depths.update(dict.fromkeys(node.outputs, depth + 1))
    return found


def without_barriers(graph: Graph, wide: Collection[Var]) -> Graph:
    """`graph`, where no barrier holds a `wide` value or a mask. Copies in different loops never merge."""
    names: dict[Var, Var] = {}
    nodes = []
    for node in graph.nodes:
        node = node.rewired(names)
        if node.op == BARRIER:
            names.update((u, v) for v, u in zip(node.inputs, node.outputs) if u in wide or v in masks(graph))
            node = restrict(node, [u not in names for u in node.outputs])
        if node.op != BARRIER or node.outputs:
            nodes.append(node)
    return graph.with_nodes(nodes)


class Regions:
    """The regions of a graph in which `sets` are never stored."""

    def __init__(self, graph: Graph, sets: Iterable[Wide]) -> None:
        self.graph, self.makers, self.positional = graph, graph.producers(), from_positions(graph)
        self.order = {node: i for i, node in enumerate(graph.nodes)}
        self.wide = {v: found for found in sets for v in found.values}
        self.decided = set(single_copies(graph))
        self.ties: set[Node] = set()
        for tie in ties(graph).values():
            # Both sides of a tie are made in each loop that decides it.
            if found := next((self.wide[v] for v in tie.values if v in self.wide), None):
                self.wide.update(dict.fromkeys(tie.values - tie.sources - self.wide.keys(), found))
                self.ties.add(tie.decision)
            else:
                self.decided.update(tie.values)

    def runs(self) -> Iterator[tuple[Wide, list[Node]]]:
        """The readers, in runs that nothing but light work joins."""
        run: list[Node] = []
        current: Wide | None = None
        behind_heavy: dict[Var, bool] = {}  # What follows from the run.
        for node in self.graph.nodes:
            found = next((self.wide[v] for v in (*node.outputs, *node.inputs) if v in self.wide), None)
            is_reader = found is not None and not all(v in self.wide for v in node.outputs)
            waits = [behind_heavy[v] for v in node.inputs if v in behind_heavy]
            if current and (node.effectful or (is_reader and (any(waits) or found is not current))):
                yield current, run
                run, current, behind_heavy = [], None, {}
            if is_reader:
                run, current = [*run, node], found
                behind_heavy.update(dict.fromkeys(node.outputs, False))
            elif waits and current:
                is_heavy = any(waits) or not (found is current or _is_light(node))
                behind_heavy.update(dict.fromkeys(node.outputs, is_heavy))
        if current:
            yield current, run

    def own(self, readers: Sequence[Node]) -> list[Node]:
        """`readers`, and the narrow work between them. A region makes these in place of the graph."""
        span = self.graph.nodes[self.order[readers[0]] : self.order[readers[-1]] + 1]
        chosen, following = set(readers), set[Var]()
        for node in span:
            if node in chosen or not following.isdisjoint(node.inputs):
                following.update(node.outputs)
        needed: set[Var] = set()
        found = []
        for node in reversed(span):
            if node in chosen or (not needed.isdisjoint(node.outputs) and node.outputs[0] in following):
                needed.update(node.inputs)
                if not all(v in self.wide for v in node.outputs):
                    found.append(node)
        return found[::-1]

    def region(self, readers: Sequence[Node], wanted: Collection[Var] | None, afresh: bool) -> Region:
        """The region that gives those of its narrow values that are `wanted`, or all of them.

        With `afresh` it makes the statistics of its wide values too, and does not read an earlier loop's.
        """
        own = self.own(readers)
        members, stack = set(own), [v for node in own for v in node.inputs]
        while stack:
            v = stack.pop()
            if v in self.wide and self.makers[v] not in members:
                members.add(self.makers[v])
                stack += self.makers[v].inputs
        if afresh:
            members.update(self._statistics(members))
        results = [v for node in own for v in node.outputs if v not in self.wide]
        results = [v for v in results if wanted is None or v in wanted]
        nodes = sorted(members, key=self.order.__getitem__)
        copy = _Copy(self.positional, prune(Graph([], nodes, results)).nodes)
        members = {node for node in members if any(v in copy.names for v in node.outputs)}
        outputs = [copy.names[v] for v in results]
        made = [[copy.names[v] for v in node.outputs if v in copy.names] for node in readers]
        return Region(Graph(copy.inputs, copy.nodes, outputs), copy.operands, results, members, made)

    def _statistics(self, members: set[Node]) -> list[Node]:
        made = {v for node in members for v in node.outputs}
        found: list[Node] = []
        follows: dict[Var, bool] = {}

        def visit(v: Var, depth: int) -> bool:
            """Whether light work makes `v` from the region's wide values, and from no others."""
            if v in made or v in self.wide:
                return v in made and v in self.wide
            if v not in follows:
                node = self.makers.get(v)
                can_repeat = node and _is_light(node) and node.op not in kinds.JUMPING
                follows[v] = False
                if node and can_repeat and depth and v not in self.decided:
                    is_closed = all(u in made for u in node.inputs if u in self.wide)
                    # A list, so that every operand is visited.
                    follows[v] = is_closed and any([visit(u, depth - 1) for u in node.inputs])
                    if follows[v]:
                        found.append(node)
            return follows[v]

        for node in sorted(members, key=self.order.__getitem__):
            for v in node.inputs:
                visit(v, _STATISTIC_DEPTH)
        return found


class _Copy:
    """`nodes` with values of their own. Each use of an outer value is an input, or is made again."""

    def __init__(self, positional: Mapping[Var, Node], nodes: Iterable[Node]) -> None:
        self.positional = positional
        self.names: dict[Var, Var] = {}
        self.nodes: list[Node] = []
        self.inputs: list[Var] = []
        self.operands: list[Var] = []
        for node in nodes:
            self.left = _MOST_COPIED
            self.names.update(zip(node.outputs, self._add(node)))

    def _add(self, node: Node) -> list[Var]:
        inputs = [self._use(v) for v in node.inputs]
        self.nodes.append(node.replace(inputs=inputs, outputs=[v.like() for v in node.outputs]))
        return list(self.nodes[-1].outputs)

    def _use(self, v: Var) -> Var:
        if v in self.names or v.is_literal:
            return self.names.get(v, v)
        if self.left and (node := self.positional.get(v)):
            self.left -= 1
            return self._add(node)[node.outputs.index(v)]
        self.operands.append(v)
        self.inputs.append(v.like())
        return self.inputs[-1]
