"""Spreading the batch, and keeping it spread.

Once weights are sharded over the same devices as the batch, each product has two answers: gather the weight,
or reshuffle the activations to suit it. XLA's propagation often takes the second, and then holds every
activation for the whole batch. So each product's result is pinned to its rows, as is done by hand.
"""

import math
from collections.abc import Mapping
from typing import Any

from autofit.graph import Graph, MeshAxis, Node, Var, kinds, ragged
from autofit.graph.batch import Labels
from autofit.rewrite.split import batch_labels

# Where a weight meets the batch.
MEETINGS = kinds.PRODUCTS | ragged.PRODUCTS | {"gather"}


class Batch:
    """The batch of `graph`, on a mesh with axes of these `sizes`. `seeds` are the user's word on where it is.

    Attributes:
      axes: The mesh axes to spread it over.
      is_spread: Whether the step has already done so.
    """

    def __init__(self, graph: Graph, sizes: Mapping[Any, int], seeds: Mapping[Var, int]) -> None:
        used = {axis.name for v in graph.inputs for axis in v.sharding}
        used |= {axis.name for node in graph.walk() for v in node.outputs for axis in v.sharding}
        free = {name: size for name, size in sizes.items() if name not in used}
        if not free and len(sizes) == 1 and not any(map(_lays_out, graph.walk())):
            free = dict(sizes)  # Only arguments are sharded, as when state is restored onto a plan's mesh.
        candidates = batch_labels(graph, seeds)

        def spread_over(labels: Labels) -> dict[Any, int]:
            found = (v.sharded_over(axis.dim) for v in labels.axes if (axis := labels.of(v)))
            return max(found, key=len, default={})

        devices = math.prod(free.values())
        self._labels = min(
            candidates, key=lambda labels: (not spread_over(labels), labels.rows % devices != 0), default=None
        )
        held = spread_over(self._labels) if self._labels else {}
        self.is_spread = bool(held)
        self.axes = held or (free if self._labels else {})

    def holds(self, v: Var) -> bool:
        return self._labels is not None and v in self._labels.axes

    def rows(self, v: Var) -> tuple[MeshAxis, ...]:
        """The sharding that gives each device its rows of `v`, if they lead one of its dimensions."""
        axis = self._labels.of(v) if self._labels else None
        if axis is None or axis.outer != 1:
            return ()
        return tuple(MeshAxis(name, axis.dim - len(v.shape), size) for name, size in self.axes.items())

    def argument(self, v: Var) -> tuple[MeshAxis, ...]:
        """An argument must divide evenly. One that does not arrives whole, and XLA pads its products."""
        rows = self.rows(v)
        divides = rows and v.shape[rows[0].dim] % math.prod(self.axes.values()) == 0
        is_free = self.axes.keys().isdisjoint(axis.name for axis in v.sharding)
        return (*v.sharding, *rows) if divides and is_free else v.sharding


def _lays_out(node: Node) -> bool:
    return node.op in ("sharding_constraint", "shard_map")
