"""Making the blank that a loop of tiles fills only when that loop is due.

A blank depends on nothing, so XLA may make it at any time, and makes one for all loops of the same shape,
which it then keeps and copies. Here each is a broadcast of a scalar that waits, behind a barrier, for the
loop's large operands. One of those would not do: the last to be made is often a mere constant.

A loop of tiles inside a `shard_map` of its own, as for a sharded batch, is left as it is.
"""

from autofit import _compat as compat
from autofit.graph import BARRIER, Graph, Node, Var, is_tiled, prune, regions
from autofit.rewrite.tiles._find import SMALLEST, size


def with_blanks_late(graph: Graph) -> Graph:
    if not any(node.bodies for node in graph.nodes):
        return graph
    makers = graph.producers()

    def is_large(v: Var) -> bool:
        return v in makers and size(v) >= SMALLEST and not v.on_host and not compat.is_ref(v.aval)

    def late(loop: Node) -> list[Node]:
        if loop.op != "scan" or not is_tiled(loop):
            return [loop]
        large = list(filter(is_large, dict.fromkeys(loop.inputs)))
        blanks = [v for v in large if makers[v].is_blank and v in regions.rule(loop).carried(loop)]
        operands = [v for v in large if not makers[v].is_blank]
        if not blanks or not operands:
            return [loop]
        held = [*operands, *(makers[v].inputs[0] for v in blanks)]
        barrier = loop.helper(BARRIER, held, [v.like() for v in held])
        scalars = barrier.outputs[len(operands) :]
        fills = [makers[v].replace(inputs=[x], outputs=[v.like()]) for v, x in zip(blanks, scalars)]
        names = dict(zip(operands, barrier.outputs)) | {v: fill.outputs[0] for v, fill in zip(blanks, fills)}
        return [barrier, *fills, loop.rewired(names)]

    nodes = (node.map_bodies(with_blanks_late) for node in graph.nodes)
    return prune(graph.with_nodes(new for node in nodes for new in late(node)))
