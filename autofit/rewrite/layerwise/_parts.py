"""One operation on a part of its arrays: a layer of a stack, or a tile of a table's rows.

The axis rules say what treats rows independently. A loop or a branch does if all that is inside it does, as
Muon's iteration does for each layer. A scatter or a gather along the rows does once its indices are shifted:

    zeros(table).at[ids].add(g)[start : start + n]  ==  zeros(tile).at[ids - start].add(g, mode="drop")
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jax import lax

from autofit.graph import Const, Graph, Node, Var, links, regions, tied_values, ties
from autofit.graph.axes import Axis, Slicing, follow
from autofit.graph.batch import Follower, Labels
from autofit.rewrite.split import Rows, resized

_Mode = lax.GatherScatterMode
# Their results depend on where in the whole array they are made.
_PLACED = ("random_bits", "pallas_call")


def is_tied(graph: Graph, node: Node) -> bool:
    """Whether `node` must stay where it is: elsewhere, XLA might round its result in another way."""
    return node in ties(graph) or not tied_values(graph).isdisjoint(node.outputs)


def is_tied_outside(graph: Graph, call: Node) -> bool:
    """Whether a value that `call` makes is part of a tie that its body alone does not show."""
    inside = set(call.body.walk())
    made = {v for node in inside for v in node.outputs}
    return any(node not in inside and not made.isdisjoint(tie.values) for node, tie in ties(graph).items())


def slicings(graph: Graph, node: Node, known: Mapping[Var, Axis], by_index: bool) -> list[Slicing]:
    """The ways to run `node` on a part, given where the rows lie in some of its values.

    With `by_index` the part knows its place, so a scatter can be one of them.
    """
    seeds = [(v, known[v]) for v in (*node.inputs, *node.outputs) if v in known]
    inside = [inner for body in node.bodies for inner in body.walk()]
    if not node.repeatable or any(is_tied(graph, each) for each in (node, *inside)):
        return []
    if not node.bodies:
        return _plain(node, *seeds[0], by_index)
    if (mapped := _mapped(node)) and seeds[0][1] == Axis(0):
        return [mapped]
    labels = _labels(node, seeds)
    return [_labelled(node, labels)] if _is_independent(node, labels, by_index) else []


def _plain(node: Node, v: Var, axis: Axis, by_index: bool) -> list[Slicing]:
    if node.op in _PLACED or (node.op == "iota" and node.params["dimension"] == axis.dim):
        return []
    is_table = node.op == "scatter-add" and v in (node.inputs[0], *node.outputs)
    if by_index and is_table and is_indexed(node, axis):
        return [Slicing((axis, None, None), (axis,))]
    return follow(node, v, axis)


def is_indexed(node: Node, axis: Axis | None) -> bool:
    """Whether `node` is a gather or a scatter whose indices each pick one of these rows of its operand."""
    if node.op not in ("gather", "scatter-add") or axis is None or node.params["mode"] is _Mode.ONE_HOT:
        return False
    _, dropped, indexed, *_ = node.params["dimension_numbers"]
    return axis.is_plain and axis.dim in indexed and set(indexed) <= set(dropped)


def _mapped(node: Node) -> Slicing | None:
    """A `lax.map` over the rows runs on any of them, whatever its body does. Our own loops stay put."""
    if node.op != "scan" or node.params["num_carry"] or node.params.get("is_added"):
        return None
    consts, _, xs = node.scan_inputs(node.inputs)
    return Slicing((None,) * len(consts) + (Axis(0),) * len(xs), (Axis(0),) * len(node.outputs))


def _labels(call: Node, seeds: Iterable[tuple[Var, Axis]]) -> Labels:
    def with_operand(node: Node) -> list[Node]:
        """A scatter's result has every axis of its operand, which no rule says of those that it indexes."""
        return [node, node.helper("copy", node.inputs[:1], node.outputs)][: 1 + (node.op == "scatter-add")]

    return Follower(Graph(call.inputs, [call], call.outputs).expanded(with_operand)).labels(seeds)


def _labelled(node: Node, labels: Labels) -> Slicing:
    return Slicing(tuple(map(labels.of, node.inputs)), tuple(map(labels.of, node.outputs)))


def _is_independent(node: Node, labels: Labels, by_index: bool) -> bool:
    """Whether `node` runs on a part of every value that has a label, with no sum over the rows."""
    values = (*node.inputs, *node.outputs, *(v for body in node.bodies for v in body.outputs))
    if any(labels.is_ambiguous(v) or (isinstance(v, Const) and labels.of(v)) for v in values):
        return False
    if not node.bodies:
        v, axis = next(((v, axis) for v in values if (axis := labels.of(v))), (None, None))
        return not (v and axis) or _labelled(node, labels) in _plain(node, v, axis, by_index)
    if regions.rule(node).is_manual or any(
        (a in labels.axes) != (b in labels.axes) for a, b, _ in links(node)
    ):
        return False
    inside = (inner for body in node.bodies for inner in body.nodes)
    return all(_is_independent(inner, labels, by_index and node.op == "scan") for inner in inside)


def on_part(
    node: Node, slicing: Slicing, inputs: Sequence[Var], rows: Rows, start: Var | None = None
) -> list[Node]:
    """`node` on `rows.count` rows from `start`, with these `inputs`. The last node has the results."""
    outputs = [_part(v, axis, rows) for v, axis in zip(node.outputs, slicing.outputs)]
    new = node.replace(inputs=inputs, outputs=outputs)
    if start and is_indexed(node, axis := slicing.inputs[0] if node.inputs else None) and axis:
        return _shifted(node, new, axis, start)
    if not node.bodies:
        return [new.replace(params=resized(node, slicing, rows))]
    places = zip((*node.inputs, *node.outputs), (*slicing.inputs, *slicing.outputs))
    if slicing == _mapped(node):
        labels, changes = Labels(rows.total, {}), {"length": rows.count}
    else:
        labels, changes = _labels(node, [(v, axis) for v, axis in places if axis]), {}
    starts = [start] if start and node.op == "scan" and not changes else []
    if starts:
        changes["num_consts"] = node.params["num_consts"] + 1
    bodies = tuple(_body(body, labels, rows, [v.like() for v in starts]) for body in node.bodies)
    return [new.replace(inputs=[*starts, *inputs], bodies=bodies, params={**node.params, **changes})]


def _part(v: Var, axis: Axis | None, rows: Rows) -> Var:
    return v.like(shape=rows.shape(v.shape, axis)) if axis else v.like()


def _body(body: Graph, labels: Labels, rows: Rows, starts: Sequence[Var]) -> Graph:
    names, nodes = {v: _part(v, labels.of(v), rows) for v in body.inputs}, list[Node]()
    for node in body.nodes:
        slicing, inputs = _labelled(node, labels), [names.get(v, v) for v in node.inputs]
        if any((*slicing.inputs, *slicing.outputs)):
            nodes += on_part(node, slicing, inputs, rows, *starts)
            names.update(zip(node.outputs, nodes[-1].outputs))
        else:
            nodes.append(node.cloned(names).map_bodies(lambda inner: _body(inner, labels, rows, ())))
    return Graph(
        [*starts, *map(names.__getitem__, body.inputs)], nodes, [names.get(v, v) for v in body.outputs]
    )


def _shifted(whole: Node, part: Node, axis: Axis, start: Var) -> list[Node]:
    """Indices that the whole would clamp are clamped first. Any outside the tile then adds nothing."""
    indexed, mode = whole.params["dimension_numbers"][2], whole.params["mode"]
    # Whatever was promised, XLA's gather clamps an index that is out of range, and its scatter drops it.
    clamps = mode is _Mode.CLIP or (whole.op == "gather" and mode is not _Mode.FILL_OR_DROP)
    operand, indices, *rest = part.inputs
    shift = whole.helper(
        "shift_indices",
        [indices, start],
        [indices.like(dtype="int64" if indices.dtype.itemsize > start.dtype.itemsize else start.dtype)],
        column=indexed.index(axis.dim),
        sizes=tuple(whole.inputs[0].shape[dim] for dim in indexed) if clamps else None,
    )
    changes: dict[str, Any] = {
        "mode": _Mode.FILL_OR_DROP,
        "indices_are_sorted": False,
        "unique_indices": False,
    }
    if whole.op == "gather":
        changes["fill_value"] = 0
    return [shift, part.replace(inputs=[operand, *shift.outputs, *rest], params={**whole.params, **changes})]
