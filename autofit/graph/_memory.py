"""Estimated memory over a step: liveness of the buffers that survive fusion."""

import dataclasses
import itertools
import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from autofit.graph._fusion import fuse
from autofit.graph._ir import BARRIER, Graph, Node, Var, remembered
from autofit.graph._tracing import inner_graphs
from autofit.graph.kinds import ELEMENTWISE, FUSIBLE, LIGHT, VIEWS

_IN_PLACE = ELEMENTWISE | {"dynamic_update_slice", "put_step", "scatter", "scatter-add", "scan", "while"}


class Buffer(NamedTuple):
    """A temporary that takes `size` bytes from node `start` to node `end`, both included."""

    value: Var
    start: int
    end: int
    size: int


@dataclasses.dataclass
class Profile:
    """Working memory at each node: the graph's inputs and outputs are left out.

    `inner` is the part of `live` that each node needs inside its own body.
    """

    live: np.ndarray
    inner: np.ndarray
    buffers: list[Buffer]

    @property
    def peak(self) -> int:
        return int(self.live.max(initial=0))


def stored_bytes(v: Var, platform: str) -> int:
    """A TPU pads two dimensions to tiles of 8 x 128, and picks those for which that costs least."""
    if platform != "tpu" or len(v.shape) < 2 or not v.elements:
        return v.bytes
    pairs = itertools.permutations(v.shape, 2)
    return int(v.bytes * min(math.ceil(a / 8) * 8 / a * math.ceil(b / 128) * 128 / b for a, b in pairs))


@remembered
def profile(
    graph: Graph, platform: str = "gpu", copied: Collection[Var] = (), in_loop: bool = False
) -> Profile:
    """`copied` are inputs that are sliced out of a larger array, and so may need a buffer."""
    fusion = fuse(graph, platform)
    last: dict[Var, int] = {}
    first_stored_read: dict[Var, int] = {}
    working = []
    for i, node in enumerate(graph.nodes):
        if node.op == BARRIER or any(v in fusion.buffers for v in node.outputs) or not node.outputs:
            reads = fusion.reads(node.inputs)
            last.update(dict.fromkeys(reads, i))
            working.append((i, node, reads))
            if node.op not in LIGHT:
                for v in reads:
                    first_stored_read.setdefault(v, i)
    results = set(fusion.reads(graph.outputs))

    spans = {v: [first_stored_read[v], last[v]] for v in copied if v in first_stored_read}
    inner = np.zeros(len(graph.nodes), np.int64)
    for i, node, reads in working:
        inner[i] = _inner_bytes(node, platform)
        dying = [r for r in reads if last[r] == i and r in spans] if node.op in _IN_PLACE else []
        if node.op == "scan":
            carried = fusion.reads(node.scan_inputs(node.inputs)[1])
            dying = [r for r in dying if r in carried]
        for v in node.outputs:
            # A loop's results are built apart and copied in, unless they are written in place.
            built_apart = in_loop and node.op not in FUSIBLE and node.op not in _IN_PLACE
            if v not in fusion.buffers or (v in results and not built_apart):
                continue
            spans[v] = [i, last.get(v, i)]
            if reused := next((r for r in dying if r.bytes == v.bytes), None):
                dying.remove(reused)
                spans[reused][1] = i - 1

    buffers = [Buffer(v, start, end, stored_bytes(v, platform)) for v, (start, end) in spans.items()]
    changes = np.zeros(len(graph.nodes) + 1, np.int64)
    for buffer in buffers:
        changes[buffer.start] += buffer.size
        changes[buffer.end + 1] -= buffer.size
    return Profile(np.cumsum(changes[:-1]) + inner, inner, buffers)


def body_profile(node: Node, platform: str = "gpu") -> Profile:
    assert node.body is not None
    if node.op != "scan":
        return profile(node.body, platform)
    return profile(node.body, platform, tuple(node.scan_inputs(node.body.inputs)[2]), True)


def _inner_bytes(node: Node, platform: str) -> int:
    if node.op in LIGHT or node.op in VIEWS:
        return 0
    if node.body is not None:
        return body_profile(node, platform).peak
    return max((profile(graph, platform, (), True).peak for graph in inner_graphs(node)), default=0)
