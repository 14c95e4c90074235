"""Finding the values that reach a node twice: through a *pick* of their entries, such as `max`, and past it.

The search looks at a window of values behind the node. One sweep over the whole graph tells where a value
meets its pick from further away than that, and there the window has no limit.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from autofit.graph import kinds
from autofit.graph._flow import closure, flow
from autofit.graph._ir import Const, Graph, Node, Var

# How many values behind a decision are looked at first. `h > jnp.nanmedian(h)` takes about 25.
_WINDOW = 48
# These give some of their operands' entries unchanged.
_PICKS = kinds.ORDERING | kinds.EXTREMES | {"gather", "dynamic_slice", "slice", "rev", "transpose", "reduce"}
_ELEMENTWISE_PICKS = {"max", "min", "clamp"}
_MOVES = kinds.VIEWS | {"broadcast_in_dim", "convert_element_type", "select_n", "pad", "tile", "device_put"}
_MOVES |= {"concatenate", "split", "stack", "unstack", "dynamic_update_slice", "scatter", "all_gather"}
_MOVES |= {"take_step", "put_step", "overwrite", "transfer", "ppermute"}
CHEAP = kinds.ELEMENTWISE | _PICKS | _MOVES
# Past a rounding, the last bit is gone.
_PASSED = CHEAP - kinds.ROUNDING


class Picks:
    """The floats of a graph and its bodies. `same` maps a value that is written twice to its first copy."""

    def __init__(self, graph: Graph, same: Mapping[Var, Var]) -> None:
        self.graph, self.same = graph, same
        self.maker, self.into = flow(graph).maker, flow(graph).into

    def floats(self, values: Iterable[Var]) -> list[Var]:
        return [self.same.get(v, v) for v in values if not isinstance(v, Const) and v.is_float]

    def operands(self, v: Var, passes: Callable[[Node], bool] = lambda node: node.op in _PASSED) -> list[Var]:
        """What `v` is handed on from, or is made from by a node that `passes`."""
        if node := self.maker.get(v):
            return self.floats(node.inputs) if passes(node) else []
        return self.floats(link.source for link in self.into.get(v, ()) if not link.feedback)

    def origin(self, v: Var) -> Var:
        """The value that `v` is a mere view, slice or cast of."""
        while (node := self.maker.get(v)) and len(node.inputs) == 1:
            if node.op not in _MOVES and node.op != "slice":
                break
            (v,) = node.inputs
        return v

    def is_given(self, v: Var) -> bool:
        """Whether `v` is not computed, so that all its copies are equal."""
        origin = self.origin(v)
        while len(links := self.into.get(origin, [])) == 1:
            origin = self.origin(links[0].source)
        return origin not in self.maker and not links

    def window(self, node: Node) -> "Window":
        window = Window(self, node, _WINDOW)
        if window.has_run_out and not all(map(window.sources_behind, first := self.meetings.get(node, ()))):
            return Window(self, node, math.inf, first)
        return window

    @functools.cached_property
    def meetings(self) -> dict[Node, list[Node]]:
        """The nodes that read a value and its pick, each with the picks that meet there for the first time.

        A set of picks is the bits of an integer.
        """
        values = [(v, self.operands(v)) for v in _values(self.graph)]
        picks = [node for node in self.graph.walk() if node.op in _PICKS]
        own = {v: 1 << i for i, pick in enumerate(picks) for v in pick.outputs}
        feeds, through, past = (defaultdict[Var, int](int) for _ in range(3))
        for v, operands in reversed(values):
            for u in operands:
                feeds[u] |= feeds[v] | own.get(v, 0)
        for v, operands in values:
            past[v] |= 0 if self.is_given(v) else feeds[v]
            for u in operands:
                through[v] |= through[u]
                past[v] |= past[u]
            through[v] |= own.get(v, 0)
            past[v] &= ~own.get(v, 0)
        found = {}
        for node in self.graph.walk():
            if node.op in kinds.ELEMENTWISE and len(sides := self.floats(node.inputs)) == 2:
                a, b = sides
                if met := through[a] & past[b] | through[b] & past[a]:
                    first = met & ~(through[a] & past[a] | through[b] & past[b])
                    found[node] = [picks[i] for i in range(first.bit_length()) if first >> i & 1]
        return found


def _values(graph: Graph) -> Iterator[Var]:
    """Those of `graph` and its bodies, each after what it is made from."""
    yield from graph.inputs
    for node in graph.nodes:
        for body in node.bodies:
            yield from _values(body)
        yield from node.outputs


class Window:
    """Up to `size` floats a few cheap operations behind `decision`. It tries all picks, or `only` some.

    Attributes:
      sides: What the decision reads.
      operands: For each value in the window, those that it is made from.
      sources: The nearest values that reach the decision both through a pick and past it.
      is_partial: Whether there may be others, further back.
    """

    def __init__(self, picks: Picks, decision: Node, size: float, only: Sequence[Node] = ()) -> None:
        self.picks, self.maker, self.size = picks, picks.maker, size
        self.sides = picks.floats(decision.inputs)
        # A sum with a one-hot vector picks an entry. Further back it is far more often a masked mean.
        self.direct = self._near(lambda node: node.op in _MOVES)
        near = self._near(lambda node: node.op in _PASSED or self._is_pick(node))
        self.operands = {v: [u for u in found if u in near] for v, found in near.items()}
        self.is_partial = self.has_run_out = len(near) >= size
        self.sources: set[Var] = set()
        makers = dict.fromkeys(filter(None, map(self.maker.get, near)))
        self._find_sources(only or filter(self._is_pick, makers))

    def _near(self, passes: Callable[[Node], bool]) -> dict[Var, Sequence[Var]]:
        found: dict[Var, Sequence[Var]] = {}

        def operands(v: Var) -> Sequence[Var]:
            if len(found) < self.size:
                found[v] = self.picks.operands(v, passes)
            return found.get(v, ())

        closure(self.sides, operands)
        return found

    def _is_pick(self, node: Node) -> bool:
        if node.op in _PICKS or node.op in _ELEMENTWISE_PICKS:
            return True
        if node.op == "dot_general" and not any(self.picks.origin(v).dtype == bool for v in node.inputs):
            return False
        if node.op == "reduce_sum" and (summed := self.maker.get(node.inputs[0])) and summed.op == "exp":
            return False  # A softmax's sum, whose sign the gradient of `logsumexp` may test.
        return node.op in ("reduce_sum", "dot_general", "broadcast_in_dim") and node.outputs[0] in self.direct

    def is_clear_of_the_jump(self) -> bool:
        """Whether the picked entry lands elsewhere, as in `h > 0.9 * h.max()`."""
        makers = [self.maker.get(v) for v in self.direct]
        arithmetic = [
            node for node in makers if node and node.op in kinds.ELEMENTWISE and node.op not in _MOVES
        ]
        arithmetic = [node for node in arithmetic if node.outputs[0] not in self.sources]
        if len(self.sides) == 1 or len(arithmetic) != 1:
            return False
        scaled = [self.maker.get(v) for v in arithmetic[0].inputs]
        if any(node and node.op == "add" for node in scaled):  # The mean of two picks, as in a median.
            return False
        factors = [v.value for v in arithmetic[0].inputs if isinstance(v, Const) and v.is_literal]
        return arithmetic[0].op in ("mul", "div") and any(abs(factor) != 1 for factor in factors)

    def _find_sources(self, picks: Iterable[Node]) -> None:
        """A tie that lies wholly behind a nearer source is not this decision's.

        Otherwise each step of an iteration would take in the ties of all the steps before it.
        """
        before_sources: list[Collection[Var]] = []
        for pick in picks:
            found = self.sources_behind(pick)
            if any(all(v not in before for v in found) for before in before_sources):
                self.is_partial |= bool(found)
                continue
            before_sources += [self._up_to([v]) for v in found if v not in self.sources]
            self.sources.update(found)

    def _up_to(self, ends: Collection[Var]) -> Collection[Var]:
        return closure(self.sides, lambda v: () if v in ends else self.operands.get(v, ()))

    def sources_behind(self, pick: Node) -> list[Var]:
        past = self._up_to(pick.outputs)
        level = [u for v in pick.outputs for u in self.operands.get(v, ())]
        if pick.op not in kinds.EXTREMES:  # A bound of `clip` or a row of a weight ties nothing.
            level = [v for v in level if not self.picks.is_given(v)]
        seen = set(level)
        while level:
            if found := [v for v in level if v in past]:
                return found
            if pick.op in _ELEMENTWISE_PICKS:  # `max(a + c, b + c)` holds no entry of `c`.
                level = [v for v in level if v not in self.maker or self.maker[v].op in _MOVES]
            level = list(dict.fromkeys(u for v in level for u in self.operands[v] if u not in seen))
            seen.update(level)
        return []

    def tied_values(self) -> set[Var]:
        """The sources, and the values in the window that follow from them."""
        readers = defaultdict(list)
        for v, operands in self.operands.items():
            for u in operands:
                readers[u].append(v)
        return set(closure(self.sources, readers.__getitem__))
