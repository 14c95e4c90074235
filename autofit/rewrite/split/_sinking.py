"""Moving work on finished sums out of a loop, so that the rest of the loop can run on slices.

A loop that adds up a masked mean at each step needs that step's sums in full. If nothing that it makes
from them goes back to the rows, it can stack the sums instead, and a second loop can finish the job.
A `shard_map` can do the same, with each device's sums in place of each step's, and so can a `cond`.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from autofit.graph import Const, Graph, Node, Var, pick, regions, restrict


class _Halves(NamedTuple):
    """A body's `early` nodes, its `late` ones, and what those `read` from outside themselves."""

    early: list[Node]
    late: list[Node]
    read: dict[Var, None]


def _mark_late(nodes: Sequence[Node], waiting: Collection[Node], late: set[Var]) -> None:
    for node in nodes:
        if node in waiting or not late.isdisjoint(node.inputs):
            late.update(node.outputs)


def _halves(body: Graph, late: set[Var]) -> _Halves:
    early = [node for node in body.nodes if late.isdisjoint(node.outputs)]
    second = [node for node in body.nodes if not late.isdisjoint(node.outputs)]
    read = (v for node in second for v in node.inputs if v not in late and not isinstance(v, Const))
    return _Halves(early, second, dict.fromkeys(read))


def _sink_cond(call: Node, waiting: Collection[Node]) -> tuple[Node, Node]:
    late: set[Var] = set()
    for branch in call.bodies:
        _mark_late(branch.nodes, waiting, late)
    moved = [not late.isdisjoint(ends) for ends in zip(*(branch.outputs for branch in call.bodies))]
    stays = [not mark for mark in moved]
    firsts, seconds, crossing = [], [], []
    for branch in call.bodies:
        halves, ends = _halves(branch, late), pick(branch.outputs, moved)
        made = {v for node in halves.early for v in node.outputs}
        crossing.append([v for v in halves.read | dict.fromkeys(ends) if v in made])
        firsts.append(Graph(branch.inputs, halves.early, pick(branch.outputs, stays)))
        seconds.append(Graph(branch.inputs, halves.late, ends))
    first, second = regions.handed_over(
        call.replace(outputs=pick(call.outputs, stays), bodies=tuple(firsts)),
        call.replace(outputs=pick(call.outputs, moved), bodies=tuple(seconds)),
        crossing,
        crossing,
    )
    return first, restrict(second, [True] * len(second.outputs))


def _sink_shard_map(call: Node, waiting: Collection[Node]) -> tuple[Node, Node]:
    body, params, late = call.body, call.params, set[Var]()
    _mark_late(body.nodes, waiting, late)
    halves, moved = _halves(body, late), [v in late for v in body.outputs]
    stays, read = [not mark for mark in moved], [v in halves.read for v in body.inputs]
    crossing = [v for v in halves.read if v not in body.inputs]
    stacked, specs = _stacked_by_device(call, crossing)
    leaving, arriving = [v.stacked(1) for v in crossing], [v.stacked(1) for v in crossing]

    def reshaped(v: Var, result: Var) -> Node:
        how = {"new_sizes": result.shape, "dimensions": None, "sharding": None}
        return halves.late[0].helper("reshape", [v], [result], **how).replace(primitive=lax.reshape_p)

    early = [*halves.early, *map(reshaped, crossing, leaving)]
    first = call.replace(
        outputs=pick(call.outputs, stays) + stacked,
        params={**params, "out_specs": (*pick(params["out_specs"], stays), *specs)},
        body=Graph(body.inputs, early, pick(body.outputs, stays) + leaving),
    )
    nodes = [*map(reshaped, arriving, crossing), *halves.late]
    in_specs, out_specs = (*pick(params["in_specs"], read), *specs), tuple(pick(params["out_specs"], moved))
    return first, call.replace(
        inputs=pick(call.inputs, read) + stacked,
        outputs=pick(call.outputs, moved),
        params={**params, "in_specs": in_specs, "out_specs": out_specs},
        body=Graph(pick(body.inputs, read) + arriving, nodes, pick(body.outputs, moved)),
    )


def _stacked_by_device(call: Node, values: Sequence[Var]) -> tuple[list[Var], list[PartitionSpec]]:
    """Values of a `shard_map` may differ from device to device, so outside it they gain an axis of those."""
    mesh, outside = call.params["mesh"].abstract_mesh, call.outputs[0].aval.sharding.mesh
    axes = tuple(name for name in mesh.axis_names if name in call.params["newly_manual_axes"])
    explicit = tuple(name for name in axes if name in mesh.explicit_axes) or None
    devices = math.prod(mesh.shape[name] for name in axes)
    shardings = [NamedSharding(outside, PartitionSpec(explicit, *v.aval.sharding.spec)) for v in values]
    stacked = [v.like(shape=(devices, *v.shape), sharding=s) for v, s in zip(values, shardings)]
    return stacked, [PartitionSpec(axes)] * len(values)


def _sink_scan(scan: Node, waiting: Collection[Node]) -> tuple[Node, Node]:
    body, late = scan.body, set[Var]()
    consts, carry, xs = scan.scan_inputs(body.inputs)
    _mark_late(body.nodes, waiting, late)
    while carried := {v for v, end in zip(carry, body.outputs) if end in late} - late:
        late |= carried
        _mark_late(body.nodes, waiting, late)

    halves, moved = _halves(body, late), [v in late for v in body.outputs]
    stays, outer = [not mark for mark in moved], dict(zip(body.inputs, scan.inputs))
    crossing = [v for v in halves.read if v not in consts]
    stacks = {v: v.stacked(scan.params["length"]) for v in crossing if v not in xs}

    def part(inputs: Sequence[list[Var]], nodes: list[Node], ends: list[Var], outputs: list[Var]) -> Node:
        flat = [v for group in inputs for v in group]
        params = {**scan.params, "num_consts": len(inputs[0]), "num_carry": len(inputs[1])}
        operands = [outer[v] for v in flat]
        return scan.replace(Graph(flat, nodes, ends), inputs=operands, outputs=outputs, params=params)

    ends, outputs = [*pick(body.outputs, stays), *stacks], [*pick(scan.outputs, stays), *stacks.values()]
    first = part((consts, pick(carry, stays), xs), halves.early, ends, outputs)
    outer.update(stacks)
    inputs = ([v for v in consts if v in halves.read], pick(carry, moved), crossing)
    return first, part(inputs, halves.late, pick(body.outputs, moved), pick(scan.outputs, moved))


# Each gives two calls that equal one. The second has the `waiting` nodes, and all that follows from them.
SINKS: dict[str, Callable[[Node, Collection[Node]], tuple[Node, Node]]] = {
    "cond": _sink_cond,
    "scan": _sink_scan,
    "shard_map": _sink_shard_map,
}
