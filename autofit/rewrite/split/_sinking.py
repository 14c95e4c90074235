"""Moving work on finished sums out of a loop, so that the rest of the loop can run on slices.

A loop that adds up a masked mean at each step needs that step's sums in full. If nothing that it makes
from them goes back to the rows, it can stack the sums instead, and a second loop can finish the job.
A `shard_map` can do the same, with each device's sums in place of each step's, and so can a `cond`.
"""

import math
from collections.abc import Callable, Collection, Sequence

from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from autofit.graph import Const, Graph, Node, Var, pick, regions, restrict


def _mark_late(nodes: Sequence[Node], waiting: Collection[Node], late: set[Var]) -> None:
    for node in nodes:
        if node in waiting or not late.isdisjoint(node.inputs):
            late.update(node.outputs)


def _sink_cond(call: Node, waiting: Collection[Node]) -> tuple[Node, Node]:
    late: set[Var] = set()
    for branch in call.bodies:
        _mark_late(branch.nodes, waiting, late)
    moved = [not late.isdisjoint(ends) for ends in zip(*(branch.outputs for branch in call.bodies))]
    stays = [not mark for mark in moved]
    firsts, seconds, crossing = [], [], []
    for branch in call.bodies:
        nodes = [node for node in branch.nodes if not late.isdisjoint(node.outputs)]
        early = [node for node in branch.nodes if late.isdisjoint(node.outputs)]
        reads = [*(v for node in nodes for v in node.inputs), *pick(branch.outputs, moved)]
        made = {v for node in early for v in node.outputs}
        crossing.append([v for v in dict.fromkeys(reads) if v in made])
        firsts.append(Graph(branch.inputs, early, pick(branch.outputs, stays)))
        seconds.append(Graph(branch.inputs, nodes, pick(branch.outputs, moved)))
    first, second = regions.handed_over(
        call.replace(outputs=pick(call.outputs, stays), bodies=tuple(firsts)),
        call.replace(outputs=pick(call.outputs, moved), bodies=tuple(seconds)),
        crossing,
        crossing,
    )
    return first, restrict(second, [True] * len(second.outputs))


def _sink_shard_map(call: Node, waiting: Collection[Node]) -> tuple[Node, Node]:
    nodes = call.body.nodes
    late: set[Var] = set()
    _mark_late(nodes, waiting, late)
    moved = [v in late for v in call.body.outputs]
    stays = [not mark for mark in moved]
    second = [node for node in nodes if not late.isdisjoint(node.outputs)]
    reads = dict.fromkeys(v for node in second for v in node.inputs)
    at_hand = late.union(call.body.inputs)
    crossing = [v for v in reads if v not in at_hand and not isinstance(v, Const)]

    # What crosses may differ from device to device, so it gains a leading axis that they divide.
    mesh = call.params["mesh"].abstract_mesh
    axes = tuple(name for name in mesh.axis_names if name in call.params["newly_manual_axes"])
    explicit = tuple(name for name in axes if name in mesh.explicit_axes) or None
    outside = call.outputs[0].aval.sharding.mesh
    leaving, arriving = ([v.stacked(1) for v in crossing] for _ in range(2))
    stacked = [
        v.like(
            shape=(math.prod(mesh.shape[name] for name in axes), *v.shape),
            sharding=NamedSharding(outside, PartitionSpec(explicit, *v.aval.sharding.spec)),
        )
        for v in crossing
    ]
    specs = [PartitionSpec(axes)] * len(crossing)
    read = [v in reads for v in call.body.inputs]

    def reshaped(sources: list[Var], results: list[Var]) -> list[Node]:
        return [
            second[0]
            .helper("reshape", [v], [u], new_sizes=u.shape, dimensions=None, sharding=None)
            .replace(primitive=lax.reshape_p)
            for v, u in zip(sources, results)
        ]

    first = call.replace(
        outputs=pick(call.outputs, stays) + stacked,
        params={**call.params, "out_specs": (*pick(call.params["out_specs"], stays), *specs)},
        body=Graph(
            call.body.inputs,
            [node for node in nodes if late.isdisjoint(node.outputs)] + reshaped(crossing, leaving),
            pick(call.body.outputs, stays) + leaving,
        ),
    )
    return first, call.replace(
        inputs=pick(call.inputs, read) + stacked,
        outputs=pick(call.outputs, moved),
        params={
            **call.params,
            "in_specs": (*pick(call.params["in_specs"], read), *specs),
            "out_specs": tuple(pick(call.params["out_specs"], moved)),
        },
        body=Graph(
            pick(call.body.inputs, read) + arriving,
            reshaped(arriving, crossing) + second,
            pick(call.body.outputs, moved),
        ),
    )


def _sink_scan(scan: Node, waiting: Collection[Node]) -> tuple[Node, Node]:
    nodes = scan.body.nodes
    consts, carry, xs = scan.scan_inputs(scan.body.inputs)
    late: set[Var] = set()
    while True:
        _mark_late(nodes, waiting, late)
        carried = {v for v, end in zip(carry, scan.body.outputs) if end in late}
        if carried <= late:
            break
        late |= carried

    moved = [v in late for v in scan.body.outputs]
    stays = [not mark for mark in moved]
    second = [node for node in nodes if not late.isdisjoint(node.outputs)]
    reads = dict.fromkeys(v for node in second for v in node.inputs)
    at_hand = late.union(consts)
    crossing = [v for v in reads if v not in at_hand and not isinstance(v, Const)]
    outer = dict(zip(scan.body.inputs, scan.inputs))
    already_stacked = set(xs)
    made = [v for v in crossing if v not in already_stacked]
    stacked = [v.stacked(scan.params["length"]) for v in made]

    def part(inputs: Sequence[list[Var]], body: list[Node], ends: list[Var], outputs: list[Var]) -> Node:
        flat = [v for group in inputs for v in group]
        return scan.replace(
            inputs=[outer[v] for v in flat],
            outputs=outputs,
            params={**scan.params, "num_consts": len(inputs[0]), "num_carry": len(inputs[1])},
            body=Graph(flat, body, ends),
        )

    first = part(
        (consts, pick(carry, stays), xs),
        [node for node in nodes if late.isdisjoint(node.outputs)],
        pick(scan.body.outputs, stays) + made,
        pick(scan.outputs, stays) + stacked,
    )
    outer.update(zip(made, stacked))
    inputs = ([v for v in consts if v in reads], pick(carry, moved), crossing)
    return first, part(inputs, second, pick(scan.body.outputs, moved), pick(scan.outputs, moved))


# Each gives two calls that equal one. The second has the `waiting` nodes, and all that follows from them.
SINKS: dict[str, Callable[[Node, Collection[Node]], tuple[Node, Node]]] = {
    "cond": _sink_cond,
    "scan": _sink_scan,
    "shard_map": _sink_shard_map,
}
