"""Estimated memory over a step: liveness of the buffers that survive fusion."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from autofit.cost._constants import Traits
from autofit.cost._copies import copies
from autofit.cost._fusion import Fusion, fuse
from autofit.graph import BARRIER, Graph, Node, Var, inner_graphs, regions, remembered, stepped_values, visits
from autofit.graph.kinds import ELEMENTWISE, FUSIBLE, LIGHT

_IN_PLACE = ELEMENTWISE | {"dynamic_update_slice", "put_step", "scatter", "scatter-add"}


class Buffer(NamedTuple):
    """A temporary that takes `size` bytes from node `start` to node `end`, both included."""

    value: Var
    start: int
    end: int
    size: int


@dataclasses.dataclass
class Profile:
    """Working memory at each node: the graph's inputs and outputs are left out.

    `inner` is the part of `live` that each node needs inside its own body. `live` also counts the copies
    that XLA adds around products, which are not among the `buffers`.
    """

    live: np.ndarray
    inner: np.ndarray
    buffers: list[Buffer]

    @functools.cached_property
    def peak(self) -> int:
        return int(self.live.max(initial=0))


def stored_bytes(v: Var, traits: Traits) -> int:
    """The device memory that `v` takes. A TPU pads the two dimensions for which that costs least."""
    if v.on_host:
        return 0
    if traits.padded_to is None or len(v.shape) < 2 or not v.elements:
        return v.bytes
    (rows, columns), pairs = traits.padded_to, itertools.permutations(v.shape, 2)
    padding = min(math.ceil(a / rows) * rows / a * math.ceil(b / columns) * columns / b for a, b in pairs)
    return int(v.bytes * padding)


@remembered
def profile(
    graph: Graph, traits: Traits, copied: Collection[Var], in_loop: bool, stepped: tuple[Var, ...] = ()
) -> Profile:
    """`copied` are inputs that are sliced out of a larger array, and so may need a buffer."""
    fusion = fuse(graph, traits)
    last: dict[Var, int] = {}
    first_stored_read: dict[Var, int] = {}
    working = []
    for i, node in enumerate(graph.nodes):
        if node.op == BARRIER or not fusion.buffers.isdisjoint(node.outputs) or not node.outputs:
            reads = fusion.reads(node.inputs)
            last.update(dict.fromkeys(reads, i))
            working.append((i, node, reads))
            if node.op not in LIGHT:
                for v in reads:
                    first_stored_read.setdefault(v, i)
    results, shifted = _results(graph, fusion, in_loop), _read_shifted(graph, fusion)

    spans = {v: [first_stored_read[v], last[v]] for v in copied if v in first_stored_read}
    inner = np.zeros(len(graph.nodes), np.int64)
    for i, node, reads in working:
        reusable = reads if node.op in _IN_PLACE else ()
        if node.op in ELEMENTWISE and node in shifted:
            reusable = tuple(r for r in reads if r not in shifted[node])
        if node.op not in LIGHT:
            inner[i] = max((inside.peak for inside in body_profiles(node, traits)), default=0)
        if node.op == "shard_map" and node.bodies:
            inner[i] = _beside_results(node, results, traits)
        if node.bodies:
            reusable = fusion.reads(regions.rule(node).carried(node))
            # An input that a loop both updates and reads as it was must be copied.
            inner[i] += sum(stored_bytes(v, traits) for v in _also_read(node) if v in graph.inputs)
        dying = [r for r in reusable if last[r] == i and r in spans]
        for v in node.outputs:
            # A loop's results are built apart and copied in, unless they are written in place.
            built_apart = (
                in_loop and node.op not in FUSIBLE and node.op not in _IN_PLACE and not _is_loop(node)
            )
            if v not in fusion.buffers or (v in results and not built_apart):
                continue
            spans[v] = [i, last.get(v, i)]
            if reused := next((r for r in dying if r.bytes == v.bytes), None):
                dying.remove(reused)
                spans[reused][1] = i - 1

    buffers = [
        Buffer(v, start, end, stored_bytes(v, traits)) for v, (start, end) in spans.items() if not v.on_host
    ]
    buffers += [
        Buffer(v, start, end, v.bytes)
        for v, start, end, _, fetched, stored, _ in visits(graph, stepped)
        if fetched or stored or v in fusion.buffers
    ]
    changes = np.zeros(len(graph.nodes) + 1, np.int64)
    for start, end, size in (*((b.start, b.end, b.size) for b in buffers), *copies(graph, traits)):
        changes[start] += size
        changes[end + 1] -= size
    return Profile(np.cumsum(changes[:-1]) + inner, inner, buffers)


def _read_shifted(graph: Graph, fusion: Fusion) -> dict[Node, set[Var]]:
    """The buffers that a node reads through a fused `pad`. XLA writes its result over none of them.

    So a loss on `logits[:, :-1]` holds the logits beside their gradient.
    """
    found: dict[Node, set[Var]] = {}
    behind: dict[Var, set[Var]] = {}
    for node in graph.nodes:
        if node.op == "pad":
            found[node] = set(fusion.reads(node.inputs))
        elif not behind.keys().isdisjoint(node.inputs):
            found[node] = set().union(*(behind.get(v, ()) for v in node.inputs))
        if node in found and node.op != BARRIER:
            behind.update({v: found[node] for v in node.outputs if v not in fusion.buffers})
    return found


def _results(graph: Graph, fusion: Fusion, in_loop: bool) -> set[Var]:
    """What lies in the outputs' own memory: those, and what loops and updates turn into one in place."""
    results = set(fusion.reads(graph.outputs))
    writers = [node for node in graph.nodes if _is_loop(node) or node.op == "dynamic_update_slice"]
    blanks = [node for node in graph.nodes if node.op == "zeros" and not in_loop]
    written = {v for node in (*writers, *blanks) for v in node.outputs}
    for node in reversed(writers):
        carry = (node.inputs[i] for i in (regions.rule(node).carry(node) if node.bodies else [0]))
        results.update(v for v, end in zip(carry, node.outputs) if end in results and v in written)
    return results


def _beside_results(node: Node, uncounted: Collection[Var], traits: Traits) -> int:
    """What a `shard_map` needs beyond its results. XLA inlines it, so each takes no memory until made."""
    (inside,), made_at = (
        body_profiles(node, traits),
        {v: i for i, n in enumerate(node.body.nodes) for v in n.outputs},
    )
    made = np.zeros_like(inside.live)
    for outer, v in zip(node.outputs, node.body.outputs):
        if outer not in uncounted and v in made_at:
            made[made_at[v]] += stored_bytes(v, traits)
    return int((inside.live + np.cumsum(made)).max(initial=0) - made.sum())


def _also_read(node: Node) -> set[Var]:
    carry = regions.rule(node).carry(node)
    return {node.inputs[i] for i in carry}.intersection(node.inputs[: carry.start])


def _is_loop(node: Node) -> bool:
    return bool(node.bodies) and regions.rule(node).is_loop


def body_profiles(node: Node, traits: Traits) -> list[Profile]:
    """One for each graph that `node` runs."""
    if not node.bodies:
        return [profile(graph, traits, (), True) for graph in inner_graphs(node)]
    rule = regions.rule(node)
    return [
        profile(body, traits, tuple(rule.stepped(node)), rule.is_loop, stepped_values(node))
        for body in node.bodies
    ]
