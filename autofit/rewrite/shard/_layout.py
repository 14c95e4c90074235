"""Where each argument and result lives on each rung, and the program that keeps them there."""

import functools
import itertools
import operator
from typing import Any

from jax.sharding import NamedSharding

from autofit._base.units import format_bytes
from autofit.cost import ATTENTION_READERS
from autofit.graph import (
    Graph,
    MeshAxis,
    Node,
    Phase,
    Program,
    Role,
    Var,
    is_on_host,
    place,
    sharding_of,
    successors,
)
from autofit.graph.axes import Axis
from autofit.rewrite.shard._batch import MEETINGS, Batch, along, spread_over
from autofit.rewrite.shard._constraints import constrained, named
from autofit.rewrite.shard._dimensions import Dimensions, worth_sharding
from autofit.rewrite.shard._gathers import gathers
from autofit.rewrite.shard._heads import Heads
from autofit.rewrite.shard._sequence import tokens
from autofit.rewrite.shard._sums import with_wide_sums

# From the least traffic to the most. Each shards what those before it do.
RUNGS = ("batch", "optimizer", "gradients", "weights")
# Arguments that cannot be divided are named once they add this share to what a device holds.
_NAMED_SHARE = 0.1
# An axis that the devices do not divide is padded. From this many rows on each, that wastes little.
_MANY_ROWS = 4
# Where the batch would fill the devices, a sequence is spread only if it leaves each this many tokens.
_MANY_TOKENS = 1024
Shardings = dict[Var, tuple[MeshAxis, ...]]


class Layout:
    """One program on one mesh of automatic axes. `batch_axes` maps input positions to dimensions."""

    def __init__(
        self, program: Program, mesh: Any, is_new_mesh: bool, batch_axes: dict[int, int], for_sequence: int
    ) -> None:
        self._program, self._mesh, self._is_new_mesh = program, mesh, is_new_mesh
        self._batch_axes, self._for_sequence = batch_axes, for_sequence
        graph, sizes = (
            program.graph,
            {name: size for name, size in mesh.shape.items() if size > 1 or is_new_mesh},
        )
        self._batch = Batch(program, sizes, batch_axes, for_sequence)
        self._heads = Heads(graph, self._batch) if self._batch.sequence else None
        dimensions = Dimensions(graph, sizes)
        self._optimizer: Shardings = {}
        self._weights: Shardings = {}  # With whatever else the model reads, such as frozen weights.
        self._undivided: list[Var] = []
        for v in worth_sharding((v for v in graph.inputs if not self._batch.holds(v)), mesh.size):
            is_optimizer = program.roles.of(v) is Role.OPTIMIZER_STATE
            sharding = dimensions.sharded(v, is_read_by_model=not is_optimizer)
            if sharding != v.sharding:
                (self._optimizer if is_optimizer else self._weights)[v] = sharding
            if len(sharding) < len(sizes):
                self._undivided.append(v)

    def rungs(self) -> list[str]:
        """Those that shard something more than the one before."""
        spreads = self._batch.sequence or (self._batch.axes and not self._batch.is_spread)
        adds = (spreads, self._optimizer, self._gradients, self._weights)
        return [rung for rung, added in zip(RUNGS, adds) if added]

    def sequence_counts(self, per_host: int) -> list[int]:
        """How many devices the sequence could take: as few as the batch leaves over, a host's, or all."""
        if (found := tokens(self._program, self._batch_axes)) is None:
            return [1]
        held = spread_over(found.batch)
        free = [size for name, size in self._batch.free.items() if name not in held]
        counts = list(itertools.accumulate(reversed(free), operator.mul, initial=1))
        devices, length = counts[-1], found.sequence.rows
        if self._is_new_mesh:
            counts = [count for count in range(1, devices + 1) if devices % count == 0]
        rows = found.batch.rows if found.batch and not held else 1
        counts = [n for n in counts if _fills(length, n) and _fills(rows, devices // n)] or [1]
        if not found.attends:  # Then the step may scan along its sequence, and gain nothing.
            return list(dict.fromkeys([counts[0], 1]))
        wider = (max((n for n in counts if n <= most), default=1) for most in (per_host, devices))
        return sorted({counts[0], *(n for n in wider if n > counts[0] and length >= _MANY_TOKENS * n)})

    def note(self) -> str:
        """Where the sequence may be gathered, or why something else is spread than the plan says."""
        if self._heads:
            return gathers(self._program.graph, self._batch, self._heads)
        if self._for_sequence > 1:
            return "The step has no sequence, or its mesh no free axis for one, so none is spread."
        found = self._batch.axes and not self._batch.is_spread and tokens(self._program, self._batch_axes)
        if found and not found.batch and self._mesh.size > 1:
            return "The batch has one row, so another axis is spread in its place. Set shard_sequence."
        return ""

    def replicated_bytes(self) -> int:
        """What each device holds of the arguments that could be sharded further."""
        return sum(v.bytes for v in (*self._optimizer, *self._weights))

    def why_undivided(self) -> str:
        """Names the arguments that have no dimension for some axis of the mesh, if they matter."""
        inputs, held = self._program.graph.inputs, sum(v.bytes for v in self._undivided)
        if held <= _NAMED_SHARE * sum(v.total_bytes for v in inputs) / self._mesh.size:
            return ""
        v, more = max(self._undivided, key=lambda v: v.bytes), len(self._undivided) - 1
        name = f"{self._program.arguments[list(inputs).index(v)].name} {v!r}"
        if more:
            name += f" and {more} more"
        return (
            f"The devices do not divide any usable dimension of {name}, "
            f"so {format_bytes(held)} stays on each. Pad a dimension to a multiple of their number"
        )

    def program(self, rung: str) -> Program:
        program, graph = self._program, self._program.graph
        pins = self._rows | (self._gradients if _reaches(rung, "gradients") else {})
        shardings = self._inputs(rung)
        arguments = [
            argument._replace(sharding=self._moved(argument.sharding, v, shardings[v]))
            for v, argument in zip(graph.inputs, program.arguments)
        ]
        results = [
            s and self._moved(s, v, ()) if self._is_new_mesh else s
            for v, s in zip(graph.outputs, program.results)
        ]
        for i, j in successors(graph).items():
            if self._follows(i, j):
                v = graph.inputs[i]
                results[j] = arguments[i].sharding or named(self._mesh, v.sharding, len(v.shape))
        placed = program.with_graph(self._pinned(pins)).with_arguments(arguments, results)
        return placed.with_graph(with_wide_sums(placed.graph, graph))

    def _pinned(self, pins: Shardings) -> Graph:
        graph = self._program.graph
        return constrained(self._heads.swapped(graph, self._mesh) if self._heads else graph, self._mesh, pins)

    def _inputs(self, rung: str) -> Shardings:
        found = {v: self._batch.argument(v) for v in self._program.graph.inputs}
        found |= self._optimizer if _reaches(rung, "optimizer") else {}
        found |= self._weights if _reaches(rung, "weights") else {}
        pairs = zip(self._program.graph.inputs, self._program.arguments)
        return found | {v: sharding_of(a.arrives, len(v.shape)) for v, a in pairs if a.arrives is not None}

    def _moved(self, own: Any, v: Var, sharding: tuple[MeshAxis, ...]) -> Any:
        if isinstance(own, NamedSharding) and sharding == v.sharding and not self._is_new_mesh:
            return own
        moved = named(self._mesh, sharding, len(v.shape))
        return moved.with_memory_kind("pinned_host") if is_on_host(own) else moved

    def _follows(self, i: int, j: int) -> bool:
        """Whether result `j` goes where argument `i` does. Not so if the user has put the two apart."""
        program = self._program
        v, argument, result = program.graph.inputs[i], program.arguments[i], program.results[j]
        if is_on_host(argument.sharding) != (is_on_host(result) or program.graph.outputs[j].on_host):
            return False
        if result is None or self._is_new_mesh:
            return True
        own = argument.sharding or named(self._mesh, (), 0)
        is_state = argument.donated or program.roles.of(v) is not Role.DATA
        return is_state and isinstance(result, NamedSharding) and result.is_equivalent_to(own, len(v.shape))

    @functools.cached_property
    def _gradients(self) -> Shardings:
        """The sums over the batch that the backward pass makes, each sharded as its weight would be."""
        graph, batch, shardings = self._program.graph, self._batch, self._inputs("weights")
        sums = {
            node.outputs[0]
            for node, side in self._program.roles.phases.items()
            if side is Phase.BACKWARD
            and (node.op in MEETINGS or node.op == "scatter-add")
            and any(map(batch.holds, node.inputs))
            and not batch.holds(node.outputs[0])
        }
        pinned = self._pinned(self._rows)
        placed = place(pinned, [shardings[v] for v in graph.inputs])
        pairs = (pair for a, b in zip(pinned.walk(), placed.walk()) for pair in zip(a.outputs, b.outputs))
        return {v: twin.sharding for v, twin in pairs if v in sums and twin.shards > v.shards}

    @functools.cached_property
    def _rows(self) -> Shardings:
        batch, rows = self._batch, Shardings()
        for node in self._program.graph.walk():
            if node.op in MEETINGS:
                rows.update({v: batch.rows(v) for v in node.outputs})
            elif node.op in ATTENTION_READERS and batch.positions(node.inputs[0]):
                rows.update(_kernel_results(node, batch))
        return rows


def _fills(rows: int, devices: int) -> bool:
    return rows % devices == 0 or rows >= _MANY_ROWS * devices


def _kernel_results(call: Node, batch: Batch) -> Shardings:
    """The sequence lies as it does in the queries, or last in the statistics. A bias's gradient is left."""
    query, found = call.inputs[0], Shardings()
    dim = batch.positions(query)[0].dim % len(query.shape)
    for v in call.outputs[:3]:
        if len(v.shape) > 3 or v.shape[2] == query.shape[dim]:
            axis = Axis(dim if len(v.shape) > 3 else 2)
            found[v] = (*batch.examples(v), *along(v, axis, batch.sequence_axes))
    return found


def _reaches(rung: str, other: str) -> bool:
    return RUNGS.index(rung) >= RUNGS.index(other)
