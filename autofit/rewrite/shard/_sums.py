"""Keeping a sum as wide as it was, once devices share it.

On one device a 16-bit product or reduction adds up in float32, and rounds once. XLA would round each device's
part, and add the parts in 16 bits.
"""

from autofit.cost import summed_over
from autofit.graph import Graph, Node, Var, kinds, ragged
from autofit.rewrite.split import WIDE, is_widened, wide_params

_SUMS = kinds.PRODUCTS | ragged.PRODUCTS | {"reduce_sum", "scatter-add"}


def with_wide_sums(graph: Graph, untouched: Graph) -> Graph:
    """A mesh axis that the step itself sums over, as `untouched` shows, is left as the user has it."""
    theirs = set().union(*map(_narrow_sums, untouched.walk()))
    return graph.expanded(lambda node: [node] if _narrow_sums(node) <= theirs else _widened(node))


def _narrow_sums(node: Node) -> set[object]:
    """The mesh axes over which `node` would add 16-bit parts."""
    return summed_over(node) if node.op in _SUMS and is_widened("sum", node.outputs[0].dtype) else set()


def _widened(node: Node) -> list[Node]:
    def cast(v: Var, result: Var) -> Node:
        return node.helper("convert_element_type", [v], [result], new_dtype=result.dtype)

    terms = {v: v.like(dtype=WIDE) for v in node.inputs if v.is_float and node.op not in kinds.PRODUCTS}
    (result,), total = node.outputs, node.outputs[0].like(dtype=WIDE)
    wide = node.rewired(terms).replace(outputs=[total], params=wide_params(node))
    return [*map(cast, terms, terms.values()), wide, cast(total, result)]
