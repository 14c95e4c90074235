"""Which volumes are stored whole, and which loop gives each of them and each sum over rows.

A sum that feeds the rows again, as in a norm, must be finished first. So must a stored volume. Each norm thus
ends a loop in both passes, and the next loop starts again from what is stored. To begin with that is one
volume for each convolution, so that none runs twice. Then the one that is cheapest to make again, for what it
frees at the peak, is dropped, and so on. That gives ever leaner schedules.

Nothing here affects results.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from autofit.cost import REFERENCE, node_flops
from autofit.graph import Node, Var, closure, kinds
from autofit.graph.axes import STENCILS, Reach
from autofit.rewrite.tiles._find import ATTENTION, find_wide
from autofit.rewrite.tiles.slabs._space import Space
from autofit.rewrite.tiles.slabs._sweep import Sweep

# What a byte of a result costs to make, in FLOPs. Most light work is fused, and moves none.
_FLOPS_PER_BYTE = 4
# No schedule may take over this many times the work of the first.
_MOST_WORK = 6
# Memory over time is judged by this norm: nearly its peak, but a drop that lowers one of two peaks counts.
_NORM = 8
# A drop that frees nothing yet may lead to one that does. It is taken to free this share of its bytes.
_PROMISE = 1 / 16
# A reduction of more entries than this is a statistic of the channels, and no step to a coarser level.
_LARGEST_POOL = 8
# A part with under this share of a volume is taken for its border.
_BORDER = 1 / 8
# A schedule is worth having if its peak is under this share of the last one's.
_LEANER = 0.97


class Schedule(NamedTuple):
    """Loops in order, with their work in FLOPs and their memory in bytes, both roughly.

    Attributes:
      kept: The volumes that are stored by choice.
      at_peak: Those of them that are held at the peak.
      pressure: The norm of the memory over time.
    """

    kept: frozenset[Var]
    sweeps: list[Sweep]
    work: float
    peak: float
    pressure: float
    at_peak: list[Var]


@dataclasses.dataclass
class _Loop:
    """`uses` has a bit for each node that it runs, and for each stored value that it reads.

    A loop for the rows at one border, which periodic padding takes, has one slab. It is not open to others.
    """

    ends: list[Node]
    is_open: bool
    uses: int = 0


class _Priced(NamedTuple):
    sweep: Sweep
    work: float
    bytes: float
    reads: list[Var]


class Scheduler:
    def __init__(self, space: Space) -> None:
        self.space, graph = space, space.graph
        self._place = {node: i for i, node in enumerate(graph.nodes)}
        self._nodes = list(space.stencils)
        self._bit = {node: 1 << i for i, node in enumerate(self._nodes)}
        self._heavy = sum(bit for node, bit in self._bit.items() if node.op not in kinds.LIGHT)
        made = {v: i for i, node in enumerate(graph.nodes) for v in node.outputs}
        volumes = [v for v in (*graph.inputs, *made) if v in space.volumes or v in space.makers]
        self._read_bit = {v: 1 << i for i, v in enumerate(volumes, len(self._nodes))}
        self._work = {
            n: node_flops(n) + _FLOPS_PER_BYTE * sum(v.bytes for v in n.outputs) for n in graph.nodes
        }
        self._whole_work = sum(work for node, work in self._work.items() if node not in self._bit)
        extents = {node: way.length / space.pitch[node] for node, way in space.stencils.items()}
        longest = max(extents.values())
        self._borders = {node for node, extent in extents.items() if extent < _BORDER * longest}
        self._order = self._between_slabs()
        # The first and last place of each volume that is not a result, were it stored and read by no loop.
        self._spans = {
            v: (made[v], max((self._place[n] for n in space.readers[v] if n not in self._bit), default=0))
            for v in set(volumes).intersection(made).difference(graph.outputs)
        }
        # Attention's scores would hide every other peak, and tiles see to them afterwards.
        scores = {v for wide in find_wide(graph) if wide.kind == ATTENTION for v in wide.values}
        self._given = [v for v in volumes if v in self._spans and v not in space.makers and v not in scores]
        self._small = np.zeros(len(graph.nodes) + 1)
        for v, start, end, size in REFERENCE.profile(graph).buffers:
            if v not in self._read_bit and v not in scores:
                self._small[start] += size
                self._small[end + 1] -= size
        self._priced: dict[tuple[int, tuple[Node, ...]], _Priced] = {}
        self._checkpoints = self._find_checkpoints()
        self.front = list(self._ever_leaner())

    def within(self, limit: float) -> Schedule:
        """The least work within `limit`, or else the leanest, without the drops that it does not need."""
        limit = max(limit, self.front[-1].peak)
        best = min((each for each in self.front if each.peak <= limit), key=lambda each: each.work)
        for v in sorted(self._checkpoints - best.kept, key=lambda v: (v.bytes, self._read_bit[v])):
            other = self._schedule(best.kept | {v})
            if other.peak <= limit and other.work < best.work:
                best = other
        return best

    def _between_slabs(self) -> list[Node]:
        """The nodes that decide which loop may follow which."""
        makers, readers = self.space.graph.producers(), self.space.readers
        before = closure(self._nodes, lambda node: (makers[v] for v in node.inputs if v in makers))
        after = closure(self._nodes, lambda node: (n for v in node.outputs for n in readers[v]))
        return [n for n in self.space.graph.nodes if n.effectful or (n in before and n in after)]

    def _find_checkpoints(self) -> frozenset[Var]:
        """The result of each convolution or shrinking step, or what light work goes on to make of it."""
        space, depth, starts = self.space, dict[Var, int](), set[Var]()
        for node in self._order:
            way = space.stencils.get(node)
            is_start = node.op not in kinds.LIGHT
            if way and not is_start and node.inputs:
                out, widest = node.outputs[0].elements, max(v.elements for v in node.inputs)
                shifts = node.op in STENCILS and any(reach != Reach() for reach in way.reaches)
                is_pool = node.op in kinds.REDUCTIONS and out * _LARGEST_POOL >= widest
                is_start = out < widest and (shifts or is_pool)
            level = is_start + max((depth.get(v, 0) for v in node.inputs), default=0)
            depth.update(dict.fromkeys(node.outputs, level))
            starts.update(node.outputs if way and is_start else ())
        found = []
        for v in filter(starts.__contains__, space.makers):
            readers = space.readers[v]
            if v in space.stored:
                continue
            is_light = all(n in space.stencils and n.op in kinds.FUSIBLE | kinds.VIEWS for n in readers)
            later = [u for node in readers for u in node.outputs]
            if (
                is_light
                and sum(u.bytes for u in later) <= v.bytes
                and all(depth[u] == depth[v] for u in later)
            ):
                starts.update(u for u in later if u.bytes >= _BORDER * max(w.bytes for w in later))
            elif v not in space.inside_ties:
                found.append(v)
        return frozenset(found)

    def _ever_leaner(self) -> Iterator[Schedule]:
        """A drop seldom gets cheaper, so only the cheapest of those tried before are tried again."""
        first = leanest = current = self._schedule(self._checkpoints)
        yield first
        prices: dict[Var, float] = {}
        while current.at_peak and current.work <= _MOST_WORK * first.work:
            best, best_price = current, math.inf
            for v in sorted(current.at_peak, key=lambda v: prices.get(v, -math.inf)):
                if prices.get(v, -math.inf) >= best_price:
                    break
                other = self._schedule(current.kept - {v})
                freed = max(current.pressure - other.pressure, _PROMISE * v.bytes)
                prices[v] = (other.work - current.work) / freed
                if prices[v] < best_price:
                    best, best_price = other, prices[v]
            current = best
            if current.peak < _LEANER * leanest.peak and current.work <= _MOST_WORK * first.work:
                yield (leanest := current)
        # With no sum between them, all layers may share one loop, though every way there is dear.
        last = self._schedule(frozenset())
        if last.peak < leanest.peak and last.work <= _MOST_WORK * first.work:
            yield last

    def _loops(self, stored: frozenset[Var]) -> list[_Loop]:
        """Each result joins the loop that does the most of its work, among those that come late enough."""
        loops: list[_Loop] = []
        waits: dict[Var, int] = {}  # How many loops must be over first.
        uses, closed = dict(self._read_bit), 0
        for node in self._order:
            after, used = 0, self._bit.get(node, 0)
            for v in node.inputs:
                after, used = max(after, waits.get(v, 0)), used | uses.get(v, 0)
            if node not in self._bit:
                closed = len(loops) if node.effectful else closed
            elif node.outputs[0] not in stored:
                uses[node.outputs[0]] = used
            else:
                late = (i for i in range(max(after, closed), len(loops)) if loops[i].is_open)
                shared = {i: loops[i].uses & used for i in late}
                ranked = [((bits & self._heavy).bit_count(), i) for i, bits in shared.items() if bits]
                _, chosen = max(ranked, default=(0, len(loops)))
                if chosen == len(loops):
                    loops.append(_Loop([], is_open=node not in self._borders))
                loops[chosen].ends.append(node)
                loops[chosen].uses |= used
                after = chosen + 1
            for v in node.outputs:
                waits[v] = after
        return loops

    def _price(self, loop: _Loop) -> _Priced:
        if (key := (loop.uses, tuple(loop.ends))) not in self._priced:
            nodes = [node for node, bit in self._bit.items() if loop.uses & bit]
            sweep = Sweep(self.space, nodes, loop.ends)
            work = len(sweep.slabs) * sum(self._work[node] * sweep.share(node) for node in nodes)
            reads = [v for node in nodes for v in node.inputs if v not in sweep.inner]
            self._priced[key] = _Priced(sweep, work, _working_bytes(sweep, self._checkpoints), reads)
        return self._priced[key]

    def _schedule(self, kept: frozenset[Var]) -> Schedule:
        loops = [self._price(loop) for loop in self._loops(kept | self.space.stored)]
        places = [*(self._place[loop.sweep.ends[0]] for loop in loops), len(self._place)]
        changes, spans = self._small.copy(), {v: list(self._spans[v]) for v in self._given}
        for loop, start, stop in zip(loops, places, places[1:]):
            changes[start] += loop.bytes
            changes[stop] -= loop.bytes
            for v in filter(spans.__contains__, loop.reads):
                spans[v][1] = max(spans[v][1], stop - 1)
            for v in (node.outputs[0] for node in loop.sweep.ends if node.outputs[0] in self._spans):
                spans[v] = [start, max(self._spans[v][1], stop - 1)]
        for v, (start, end) in spans.items():
            changes[start] += v.bytes
            changes[max(start, end) + 1] -= v.bytes
        live = np.cumsum(changes)
        top = live.argmax()
        at_peak = [v for v, (start, end) in spans.items() if v in kept and start <= top <= end]
        pressure = float(np.mean(live**_NORM) ** (1 / _NORM))
        work = self._whole_work + sum(loop.work for loop in loops)
        return Schedule(kept, [loop.sweep for loop in loops], work, float(live[top]), pressure, at_peak)


def _working_bytes(sweep: Sweep, checkpoints: frozenset[Var]) -> float:
    """The peak in one slab, where all is fused but `checkpoints`, and what heavy nodes read and make."""
    roots: dict[Var, set[Node]] = {}
    last: dict[Node, int] = {}
    changes = np.zeros(len(sweep.nodes) + 1)
    for i, node in enumerate(sweep.nodes):
        (out,), read = node.outputs, set().union(*(roots.get(v, ()) for v in node.inputs))
        last.update(dict.fromkeys(read, i))
        roots[out] = read
        if (is_heavy := node.op not in kinds.LIGHT) or out in checkpoints:
            roots[out], last[node] = {node}, i
            operands = (
                is_heavy * sum(v.bytes for v in node.inputs if v in sweep.space.volumes) * sweep.share(node)
            )
            changes[i] += operands + out.bytes * sweep.share(node)
            changes[i + 1] -= operands
    for node, i in last.items():
        changes[i + 1] -= node.outputs[0].bytes * sweep.share(node)
    return float(np.cumsum(changes).max())
