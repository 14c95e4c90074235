"""The device memory that a program takes before it computes anything."""

import dataclasses
from collections import Counter
from collections.abc import Sequence

import jax

from autofit import _compat as compat
from autofit.cost._collectives import Traffic, gather_bytes
from autofit.cost._model import CostModel
from autofit.cost._time import link_seconds
from autofit.graph import Argument, Program, Var, is_on_host, sharding_of
from autofit.targets import Memory


class Boundary:
    """A program's arguments, results and constants. What lives in host memory is left out.

    Attributes:
      arguments: Those that take device memory, whether or not the step reads them.
      seconds: The time to gather the results that are made in shards, and must be returned whole.
    """

    def __init__(self, program: Program, cost: CostModel) -> None:
        self._program, self._cost, graph = program, cost, program.graph
        self.arguments = {
            v: argument
            for v, argument in zip(graph.inputs, program.arguments)
            if not argument.absent and not _on_host(v, argument.sharding)
        }
        self._outputs = [_as_returned(v, sharding) for v, sharding in zip(graph.outputs, program.results)]
        self.seconds = sum(
            link_seconds(Traffic(gather_bytes(made, returned.sharding), made.shards), cost.links, cost.traits)
            for made, returned in zip(graph.outputs, self._outputs)
        )
        self.argument_bytes = sum(map(cost.size, self.arguments))
        self.output_bytes = sum(map(cost.size, self.unshared_outputs(program.arguments)))
        self.constant_bytes = sum(v.bytes for v in graph.constants() if v.shape and not v.on_host)
        self.total_bytes = self.argument_bytes + self.output_bytes + self.constant_bytes

    def unshared_outputs(self, arguments: Sequence[Argument]) -> list[Var]:
        """The outputs that need memory of their own: no donated input of the same type is left for them."""
        graph = self._program.graph
        spare = Counter(
            (v.elements, v.dtype)
            for v, argument in zip(graph.inputs, arguments)
            if argument.donated and not argument.dropped and not _on_host(v, argument.sharding)
        )
        unshared = []
        for v, sharding in zip(self._outputs, self._program.results):
            if not _on_host(v, sharding):
                spare[v.elements, v.dtype] -= 1
                if spare[v.elements, v.dtype] < 0:
                    unshared.append(v)
        return unshared

    def with_unread(self, memory: Memory, lowered: jax.stages.Lowered) -> Memory:
        """The compiler's figure for `lowered`, with the arguments that it never saw. They still take room."""
        kept, device, host = compat.kept_inputs(lowered), 0, 0
        for i, (v, argument) in enumerate(zip(self._program.graph.inputs, self._program.arguments)):
            if i in kept or argument.absent or not memory.sized:
                continue
            if _on_host(v, argument.sharding):
                host += v.bytes
            else:
                device += self._cost.size(v)
        return dataclasses.replace(memory, arguments=memory.arguments + device, host=memory.host + host)

    def floor_bytes(self, devices: int) -> int:
        """What the step needs for certain: no padding, and outputs spread over all of its `devices`."""
        outputs = sum(v.total_bytes for v in self.unshared_outputs(self._program.arguments))
        return sum(v.bytes for v in self.arguments) + outputs // devices


def _as_returned(v: Var, sharding: object) -> Var:
    return (
        v
        if sharding is None
        else Var(v.aval, sharding_of(getattr(sharding, "sharding", sharding), len(v.shape)))
    )


def _on_host(v: Var, sharding: object) -> bool:
    return v.on_host or is_on_host(sharding)
