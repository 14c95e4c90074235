"""One loop over slabs: how thick they are, and which rows each node makes, halos included.

Every slab runs the same code, so rows are counted from the slab's start. The nodes that give the loop's
results take their own rows, which no other slab has. Each other node makes the run that its readers reach,
which is bounds inference as in Halide (Ragan-Kelley and others, 2013).
"""

import math
from collections.abc import Iterator, Sequence

from autofit.graph import Node, Var
from autofit.rewrite.tiles._axes import dividing
from autofit.rewrite.tiles._find import size
from autofit.rewrite.tiles.slabs._space import Space


class Sweep:
    """A loop that runs `nodes`, and stores or sums up what the `ends` among them make.

    Attributes:
      slabs: Their numbers. Some rows of the first and the last may lie beyond the volume.
      step: In slab `i`, a node makes `rows[node]`, moved on by `i * step[node]`.
    """

    def __init__(self, space: Space, nodes: Sequence[Node], ends: Sequence[Node]) -> None:
        self.space, self.nodes, self.ends = space, nodes, ends
        stencils, pitch = space.stencils, space.pitch
        self.inner = {node.outputs[0]: node for node in nodes if node not in ends}
        grain = math.gcd(*(space.grain[node] for node in nodes))
        longest = max(ends, key=lambda node: stencils[node].length / pitch[node])
        grains = math.ceil(stencils[longest].length / (pitch[longest] // grain))
        widest = max(size(v) for node in nodes for v in self._cut(node))
        thickness = math.ceil(grains / dividing(grains, max(math.ceil(widest / space.tile), 2)))
        self.step = {node: pitch[node] // grain * thickness for node in nodes}
        self.rows: dict[Node, range] = {}
        for node in ends:
            shift = space.shift[node] - space.shift[longest] * pitch[node] / pitch[longest]
            start = math.trunc(shift / stencils[node].block) * stencils[node].block
            self.rows[node] = range(start, start + self.step[node])
        self.slabs = range(
            min(-self.rows[node].start // self.step[node] for node in ends),
            max(math.ceil((stencils[n].length - self.rows[n].start) / self.step[n]) for n in ends),
        )
        for node in reversed(nodes):
            self._add_halos(node)

    def _cut(self, node: Node) -> Iterator[Var]:
        slicing = self.space.stencils[node].slicing
        return (v for v, axis in zip((*node.inputs, *node.outputs), slicing.inputs + slicing.outputs) if axis)

    def _add_halos(self, node: Node) -> None:
        """No run is shorter than its step, or it might fall between two rows of a dilated operand."""
        way, rows = self.space.stencils[node], self.rows[node]
        self.rows[node] = rows = way.in_blocks(
            range(rows.start, max(rows.stop, rows.start + self.step[node]))
        )
        for v, reach in zip(node.inputs, way.reaches):
            if maker := self.inner.get(v):
                read = reach.reads(rows)
                known = self.rows.get(maker, read)
                self.rows[maker] = range(min(read.start, known.start), max(read.stop, known.stop))

    def share(self, node: Node) -> float:
        """How much of its whole work `node` does in one slab."""
        return len(self.rows[node]) / self.space.stencils[node].length
