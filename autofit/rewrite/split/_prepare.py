"""Writing a graph so that the rules can see which of its rows are independent."""

from autofit.graph import Graph
from autofit.rewrite.split._indexing import pair_rows
from autofit.rewrite.split.experts import unsorted


def prepared(graph: Graph) -> Graph:
    """`graph`, with the same inputs and the same results."""
    return pair_rows(unsorted(graph))
