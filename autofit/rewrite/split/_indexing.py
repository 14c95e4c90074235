"""Recognising `x[jnp.arange(n), i]`, which picks from each row but traces as if it mixed them."""

from autofit.graph import Graph, Node, Var, prune
from autofit.rewrite.split._known import arange_dim, known_value


def pair_rows(graph: Graph) -> Graph:
    """Turns each index that is an iota over a whole dimension into a batching dimension."""
    makers, nodes = graph.producers(), []
    for node in graph.nodes:
        if node.bodies:
            node = node.map_bodies(pair_rows)
        elif node.op == "gather" or node.op.startswith("scatter"):
            *added, node = _paired(node, makers)
            nodes += added
        nodes.append(node)
    return prune(graph.with_nodes(nodes))


def _counting_dim(v: Var, makers: dict[Var, Node]) -> int | None:
    """The dimension along which `v` counts 0, 1, 2 and so on, if it does nothing else."""
    if v.dtype.kind not in "iu" or v.dtype.itemsize < 4:
        return None
    node = makers.get(v)
    if node is None:
        return arange_dim(v)
    if node.op == "iota":
        return node.params["dimension"]
    if node.op == "select_n" and _never_holds(node.inputs[0], makers):
        return _counting_dim(node.inputs[1], makers)
    if node.op in ("convert_element_type", "device_put") and len(node.inputs) == 1:
        return _counting_dim(node.inputs[0], makers)
    if node.op == "broadcast_in_dim" and (dim := _counting_dim(node.inputs[0], makers)) is not None:
        moved = node.params["broadcast_dimensions"][dim]
        return moved if v.shape[moved] == node.inputs[0].shape[dim] else None
    return None


def _never_holds(test: Var, makers: dict[Var, Node]) -> bool:
    """JAX wraps negative indices around, and a range has none."""
    node = makers.get(test)
    if node is None or node.op != "lt":
        return (value := known_value(test)) is not None and not value.any()
    index, zero = node.inputs
    return (
        (value := known_value(zero)) is not None
        and not value.any()
        and _counting_dim(index, makers) is not None
    )


def _paired(node: Node, makers: dict[Var, Node]) -> list[Node]:
    operand, indices, *rest = node.inputs
    joined, last = makers.get(indices), len(indices.shape) - 1
    if joined is None or joined.op != "concatenate" or joined.params["dimension"] != last:
        return [node]
    if len(joined.inputs) != indices.shape[last] or indices.dtype.itemsize < 4:
        return [node]
    # Both kinds of dimension numbers have these five fields, in this order.
    numbers = node.params["dimension_numbers"]
    window, dropped, indexed, operand_batch, index_batch = numbers
    pairs: dict[int, int] = {}
    for column, dim in zip(joined.inputs, indexed):
        along = _counting_dim(column, makers)
        unclaimed = along is not None and along not in (*pairs.values(), *index_batch, last)
        if along is not None and unclaimed and dim in dropped and indices.shape[along] == operand.shape[dim]:
            pairs[dim] = along
    columns = [column for column, dim in zip(joined.inputs, indexed) if dim not in pairs]
    if not pairs or not columns:
        return [node]
    batch = sorted([*zip(operand_batch, index_batch), *pairs.items()])
    numbers = type(numbers)(
        window,
        tuple(dim for dim in dropped if dim not in pairs),
        tuple(dim for dim in indexed if dim not in pairs),
        *map(tuple, zip(*batch)),
    )
    fewer = indices.like(shape=(*indices.shape[:-1], len(columns)))
    params = {
        **node.params,
        "dimension_numbers": numbers,
        "indices_are_sorted": False,
        "unique_indices": False,
    }
    return [
        joined.replace(inputs=columns, outputs=[fewer]),
        node.replace(inputs=[operand, fewer, *rest], params=params),
    ]
