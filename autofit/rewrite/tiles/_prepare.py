"""Writing a step so that each wide value is made and used up within one graph or body."""

from autofit.graph import Graph, remembered
from autofit.rewrite._broadcasts import sink_broadcasts
from autofit.rewrite.split._indexing import pair_rows
from autofit.rewrite.tiles._cotangents import with_narrow_carries
from autofit.rewrite.tiles._invariants import with_invariants_inside
from autofit.rewrite.tiles._positions import with_iotas


@remembered
def prepared(graph: Graph) -> Graph:
    return with_invariants_inside(with_narrow_carries(pair_rows(with_iotas(sink_broadcasts(graph)))))
