"""The traffic between devices: what XLA's partitioner is expected to add to each node.

An operand that is sharded along some dimension costs nothing if the result is sharded along it too. If the
node sums over that dimension, the partial sums are reduced. Otherwise the operand is gathered first. On a
ring of `n` devices, each sends `(n - 1) / n` of an array to gather or scatter it, and twice that to do both.
"""

from collections.abc import Iterator
from typing import NamedTuple

from autofit.cost._kernels import ATTENTION_READERS
from autofit.graph import BARRIER, MeshAxis, Node, Var, analogue, kinds
from autofit.graph.axes import Axis, NodeAxes, Slicing, shifted

# Collectives that a step spells out, with how many times each device sends the largest of their arrays.
_PASSES = {
    **dict.fromkeys(("psum", "psum_invariant", "pmax", "pmin"), 2),
    **dict.fromkeys(("all_gather", "reduce_scatter", "all_to_all", "ppermute"), 1),
}


class _Transfer(NamedTuple):
    value: Var  # An operand that is gathered or reshuffled, or the result if that is reduced.
    sent: float
    factor: int = 1  # How many times larger it is as the node sees it.


class Traffic(NamedTuple):
    """The bytes that each of so many devices sends."""

    sent: float
    devices: int


_NO_TRAFFIC = Traffic(0, 1)


def traffic(node: Node) -> Traffic:
    """For a node that has no bodies. A collective that does not say how many take part counts as a pair."""
    if node.op in _PASSES:
        largest = max(v.bytes for v in (*node.inputs, *node.outputs))
        return Traffic(_PASSES[node.op] * largest, node.params.get("axis_size", 2))
    if node.op in ATTENTION_READERS and (devices := ATTENTION_READERS[node.op](node).swapping) > 1:
        swapped = sum(v.bytes for v in (*node.inputs, *node.outputs) if v.sharding)
        return Traffic(swapped * (devices - 1) / devices, devices)
    if shards := [v.shards for v in node.inputs if v.sharding]:
        return Traffic(sum(transfer.sent for transfer in _transfers(node)), max(shards))
    return _NO_TRAFFIC


def gathered(node: Node) -> list[Var]:
    """The operands that `node` cannot use as they are sharded."""
    return list(dict.fromkeys(v for v, *_ in _transfers(node) if v in node.inputs))


def is_reduced(node: Node) -> bool:
    """Whether each device makes only its part of a sum."""
    return any(v in node.outputs for v, *_ in _transfers(node))


def summed_over(node: Node) -> set[object]:
    """The mesh axes along which it does."""
    names, rule = {axis.name for v in node.inputs for axis in v.sharding}, NodeAxes(analogue(node))
    return {name for name in names if any(v in node.outputs for v, *_ in _over_axis(name, node, rule))}


def added_bytes(node: Node) -> dict[Var, int]:
    """The size of each operand as `node` gathers it, and of the partial sum that it scatters."""
    sizes: dict[Var, int] = {}
    for v, _, factor in _transfers(node):
        sizes[v] = sizes.get(v, v.bytes) * factor
    return {v: size for v, size in sizes.items() if size > v.bytes}


def gather_bytes(v: Var, kept: tuple[MeshAxis, ...]) -> float:
    """What each device sends for `v` to be sharded only as `kept` says."""
    return sum(v.bytes * (axis.size - 1) for axis in v.sharding if axis not in kept)


def _transfers(node: Node) -> Iterator[_Transfer]:
    names = dict.fromkeys(axis.name for v in node.inputs for axis in v.sharding)
    if names and node.outputs and node.op != BARRIER:
        rule = NodeAxes(analogue(node))
        for name in names:
            yield from _over_axis(name, node, rule)


def _over_axis(name: object, node: Node, rule: NodeAxes) -> Iterator[_Transfer]:
    result = node.outputs[0]
    wanted = _along(result, name)
    held = {v: axis for v in node.inputs if (axis := _along(v, name))}
    size, is_summed = next(iter(held.values())).size, False
    for v, axis in held.items():
        rows = v.shape[axis.dim] // size if v.shape[axis.dim] % size == 0 else 1
        slicings = rule.follow(v, Axis(axis.dim + len(v.shape), 1, max(rows, 1)))
        if wanted and any(_agrees(slicing.outputs[0], result, wanted) for slicing in slicings):
            continue
        if wanted == axis and result in shifted(node, v, axis.dim):
            continue
        if any(_is_partial_sum(slicing, node, held, wanted) for slicing in slicings):
            is_summed = True
        elif wanted and node.op not in kinds.PRODUCTS and v.elements >= result.elements:
            yield _Transfer(v, v.bytes * (size - 1) / size)  # From one dimension to another, all to all.
        else:
            yield _Transfer(v, v.bytes * (size - 1), size)
    if is_summed:
        yield _Transfer(
            result, result.bytes * (size - 1) * (1 if wanted else 2 / size), size if wanted else 1
        )


def _along(v: Var, name: object) -> MeshAxis | None:
    return next((axis for axis in v.sharding if axis.name == name), None)


def _agrees(place: Axis | None, v: Var, axis: MeshAxis) -> bool:
    return place is not None and place.dim == axis.dim + len(v.shape)


def _is_partial_sum(slicing: Slicing, node: Node, held: dict[Var, MeshAxis], wanted: MeshAxis | None) -> bool:
    """Whether each device can sum its own part: no operand is sharded along the result's dimension."""
    places = [(v, place) for v, place in zip(node.inputs, slicing.inputs) if v in held]
    if wanted is not None:
        places = [(v, place) for v, place in places if place is not None or node.op in kinds.PRODUCTS]
    return slicing.reduce is not None and all(_agrees(place, v, held[v]) for v, place in places)
