"""Moving values to host memory, which changes nothing but their types. See `graph/_visits.py`."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator

import jax

from autofit.graph import (
    BARRIER,
    OVERWRITE,
    Const,
    Graph,
    Node,
    Phase,
    Var,
    closure,
    holds_gradient,
    is_tiled,
    links,
    phase,
    regions,
    remembered,
)

# A transformer's layer has seven, and its input is one more.
_MATRICES_IN_A_LAYER = 8


def on_host(graph: Graph, values: Collection[Var], boundary: Collection[Var] = ()) -> Graph:
    """`graph` with these values on the host, and with what must lie in the same memory as they do.

    Of its inputs and outputs, only the `boundary` moves. A value that would take another with it stays.
    """
    boundary, stacks = set(boundary), _taken_along(graph, [*values, *boundary])
    copied = graph.expanded(lambda node: [_with_own_steps(node, stacks)])
    hosted = _hosted(copied, values, boundary)
    if not hosted:
        return graph
    return _with_blanks(copied.renamed({v: v.like(memory_space=jax.memory.Space.Host) for v in hosted}))


def _with_blanks(graph: Graph) -> Graph:
    """An array that a loop fills a tile at a time is made where it lives."""
    filled = {v for node in graph.walk() if _has_tiles(node) for v in node.inputs}

    def blank(node: Node) -> list[Node]:
        is_blank = node.op == "zeros" and node.outputs[0] in filled
        return [node.replace(params={"aval": node.outputs[0].aval}) if is_blank else node]

    return graph.expanded(blank) if filled else graph


def _taken_along(graph: Graph, values: Iterable[Var], fixed: Collection[Var] = ()) -> Collection[Var]:
    takes: dict[Var, list[Var]] = {}
    for a, b in _joins(graph, frozenset()):
        takes.setdefault(a, []).extend([] if b in fixed else [b])
    return closure(values, lambda v: takes.get(v, ()))


def _hosted(graph: Graph, values: Collection[Var], boundary: Collection[Var]) -> Collection[Var]:
    taken_by: dict[Var, list[Var]] = {}
    for a, b in _joins(graph, frozenset()):
        taken_by.setdefault(b, []).append(a)
    fixed = {v for v in (*graph.inputs, *graph.outputs) if not v.on_host}.difference(boundary)
    fixed.update(v for v in taken_by if isinstance(v, Const))
    staying = closure(fixed, lambda v: () if v in boundary else taken_by.get(v, ()))
    return _taken_along(graph, [*boundary, *(v for v in values if v not in staying)], fixed)


def _with_own_steps(scan: Node, hosted: Collection[Var]) -> Node:
    """A step that is stacked may be the carry too, and only the stack's is to move. So it gets a copy."""
    if scan.op != "scan" or not scan.bodies:
        return scan
    body, (ends, steps) = scan.body, scan.scan_outputs(scan.body.outputs)
    counts = Counter([*body.inputs, *body.outputs])
    copies = [
        scan.helper("copy", [v], [v.like()])
        if stack in hosted and (counts[v] > 1 or isinstance(v, Const))
        else None
        for stack, v in zip(scan.scan_outputs(scan.outputs)[1], steps)
    ]
    if not any(copies):
        return scan
    steps = [node.outputs[0] if node else v for node, v in zip(copies, steps)]
    return scan.replace(body=Graph(body.inputs, [*body.nodes, *filter(None, copies)], [*ends, *steps]))


def _joins(graph: Graph, layers: frozenset[Var]) -> Iterator[tuple[Var, Var]]:
    """Pairs whose second is on the host if the first is. One step of a stack is fetched where it is cut."""
    for node in graph.nodes:
        if node.op == BARRIER:
            yield from _both_ways((a, b) for a, b, _ in links(node) if a not in layers)
        elif node.op == OVERWRITE:
            yield node.outputs[0], node.inputs[0]
        elif _is_tile(node):
            whole, (result,) = node.inputs[0], node.outputs
            yield whole, result
            yield from [(result, whole), (result, node.inputs[1])] if node.op == "put_step" else ()
            layers |= {result} if node.op == "take_step" else set()
        elif node.op == "scan" and node.bodies:
            yield from _around_scan(node, layers)
        elif node.op == "shard_map" and node.bodies and holds_gradient(node.body):
            yield from zip(node.inputs, node.body.inputs)
            yield from zip(node.outputs, node.body.outputs)
            yield from _joins(node.body, frozenset())


def _around_scan(scan: Node, layers: frozenset[Var]) -> Iterator[tuple[Var, Var]]:
    consts, carry, xs = scan.scan_inputs(list(zip(scan.inputs, scan.body.inputs)))
    ends, ys = scan.scan_outputs(list(zip(scan.outputs, scan.body.outputs)))
    yield from (pair for pair in (*xs, *ys) if pair[0] not in layers)
    yield from ((outer, inner) for outer, inner in consts if outer not in layers and enters(scan, inner))
    yield from _both_ways(pair for pair in regions.overwritten(scan).items() if layers.isdisjoint(pair))
    sums = holds_gradient(scan.body) and not is_a_layer(scan)
    written = {node.inputs[0] for node in scan.body.nodes if _is_tile(node)}
    for (start, first), (end, last) in zip(carry, ends):
        if sums or first in written:
            yield from _both_ways([(start, first), (first, last), (last, end)])
    yield from _joins(scan.body, frozenset(inner for _, inner in (*xs, *ys)))


def enters(scan: Node, const: Var) -> bool:
    """Whether a constant operand is best fetched inside the loop, as by each microbatch."""
    if const in _stacks(scan.body):
        return True
    return not is_a_layer(scan) and (holds_gradient(scan.body) or _runs_many_layers(scan))


def _runs_many_layers(scan: Node) -> bool:
    """With no gradient to tell by, as in an evaluation, a loop around the model shows by its weights."""
    matrices = sum(len(v.shape) > 1 for v in scan.scan_inputs(scan.inputs)[0])
    return matrices > _MATRICES_IN_A_LAYER and not is_tiled(scan)


def is_a_layer(scan: Node) -> bool:
    """A backward loop that recomputes has both passes in it too, but is itself part of a gradient."""
    return phase(scan) is not Phase.OUTSIDE


@remembered
def _stacks(graph: Graph) -> set[Var]:
    """The values that the loops of `graph` read a step at a time."""
    scans = [node for node in graph.nodes if node.op == "scan" and node.bodies]
    found = {v for scan in scans for v in scan.scan_inputs(scan.inputs)[2]}
    found.update(node.inputs[0] for node in graph.nodes if _is_tile(node))
    return found.union(
        outer
        for scan in scans
        for outer, inner in zip(scan.inputs, scan.body.inputs)
        if inner in _stacks(scan.body)
    )


def _is_tile(node: Node) -> bool:
    """Whether it reads or writes some rows of a table."""
    return node.op in ("take_step", "put_step") and "axis" in node.params


def _has_tiles(node: Node) -> bool:
    return is_tiled(node) and any(map(_is_tile, node.bodies[0].nodes))


def _both_ways(pairs: Iterable[tuple[Var, Var]]) -> Iterator[tuple[Var, Var]]:
    return (pair for a, b in pairs for pair in ((a, b), (b, a)))
