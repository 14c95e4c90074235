"""Taking a table's gradient out of a loop that adds it up, as one over microbatches or over time does.

    for x in xs:                                    for x in xs:
        ids, g = backward(x)                            kept.append(backward(x))
        total = total.at[ids].add(g)        ->      for ids, g in kept:
                                                        total = total.at[ids].add(g)

The second loop treats the table's rows independently, so it can then run for one tile of them at a time.
"""

from collections.abc import Callable, Collection

from autofit.graph import BARRIER, Const, Graph, Node, Var, flow, kinds, prune, restrict, tied_values
from autofit.graph.axes import Axis
from autofit.rewrite.layerwise._groups import with_feeders
from autofit.rewrite.layerwise._tile_loop import RowCut
from autofit.rewrite.split import is_narrow

# Where the table's rows lie in a value that could be its gradient.
RowsOf = Callable[[Var], Axis | None]


def with_sums_apart(graph: Graph, rows_of: RowsOf) -> Graph:
    """No barrier holds such a value either, as one does before the last, shorter microbatch."""
    makers = flow(graph).maker

    def is_freed(v: Var) -> bool:
        """A barrier also makes XLA round to 16 bits what it has just computed, as Kahan's sum relies on."""
        is_fused = v in makers and makers[v].op in kinds.LIGHT
        return bool(rows_of(v)) and not (is_fused and is_narrow(v.dtype))

    def apart(node: Node) -> list[Node]:
        if node.op == BARRIER and any(map(is_freed, node.inputs)):
            copies = [node.helper("copy", [v], [u]) for v, u in zip(node.inputs, node.outputs) if is_freed(v)]
            rest = restrict(node, [not is_freed(v) for v in node.inputs])
            return [*copies, rest] if rest.inputs else copies
        after = []
        for v in node.scan_outputs(node.outputs)[0] if node.op == "scan" and node.bodies else ():
            if (axis := rows_of(v)) and (pair := _parted(node, v, axis, tied_values(graph))):
                node, second = pair
                after.append(second)
        return [node, *after]

    return prune(graph.expanded(apart))


def _parted(loop: Node, total: Var, axis: Axis, tied: Collection[Var]) -> tuple[Node, Node] | None:
    """`loop` without its carry `total`, and a loop that makes it from less than its own size, if one can."""
    body, i, cut = loop.body, loop.outputs.index(total), RowCut(0)
    consts, carry, xs = loop.scan_inputs(list(zip(loop.inputs, body.inputs)))
    (start, running), end = carry[i], body.outputs[i]
    maker = body.producers().get(end)
    if maker is None or not (slicing := cut.slicing(body, maker, {end: axis})):
        return None
    nodes = with_feeders(body, {maker: slicing}, cut).slicings
    made = {v for node in nodes for v in node.outputs}
    read = dict.fromkeys(v for n in nodes for v in n.inputs if v not in made and not isinstance(v, Const))
    kept = [v for v in read if v not in {running, *(inner for _, inner in (*consts, *xs))}]
    stacked = [(v.stacked(loop.params["length"]), v) for v in kept]
    if sum(stack.bytes for stack, _ in stacked) >= total.bytes or any(v in tied for v in made):
        return None
    first = loop.replace(
        body=body.replace(outputs=[*body.outputs, *kept]), outputs=[*loop.outputs, *(v for v, _ in stacked)]
    )
    first = restrict(first, [v is not total for v in first.outputs])
    if total in first.outputs:  # The loop itself reads it.
        return None
    consts, xs = ([pair for pair in pairs if pair[1] in read] for pairs in (consts, xs))
    operands = [*consts, (start, running), *xs, *stacked]
    names = {inner: inner.like() for _, inner in operands}
    inputs, copies = list(names.values()), [node.cloned(names) for node in nodes]
    return first, loop.replace(
        body=Graph(inputs, copies, [names[end]]),
        inputs=[outer for outer, _ in operands],
        outputs=[total],
        params={**loop.params, "num_consts": len(consts), "num_carry": 1},
        effectful=False,
        repeatable=True,
    )
