"""A step as the rewrites see it: a graph, and how it meets its caller."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from autofit._base.errors import InputError
from autofit.graph._ir import Graph
from autofit.graph._order import reorder
from autofit.graph._placement import place, sharding_of
from autofit.graph._roles import Roles, roles
from autofit.graph._ties import isolate_ties


class Argument(NamedTuple):
    """One input: its path in the call, its JAX sharding with its memory kind if it has one, and donation.

    A technique that knows no devices may give a sharding over an `AbstractMesh`. Lowering fills them in.

    Attributes:
      dropped: The step does not read it, so the executable is not given it, and cannot reuse its memory.
      absent: It is dropped, and takes no memory of its own on the device either.
      arrives: Where another step has left it, if the step as it is written cannot take it from there.
    """

    name: str = ""
    sharding: Any = None
    donated: bool = False
    dropped: bool = False
    absent: bool = False
    arrives: Any = None


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """What a technique takes and gives. Make the first with `Program.of`.

    Attributes:
      arguments: One for each input of the graph.
      results: For each output, the JAX sharding that it must have, or None to leave that to XLA.
      compiler_options: Those that the user gave to `jax.jit`.
      traced: The graph before any technique, for a choice that the others must not sway.
    """

    graph: Graph
    arguments: tuple[Argument, ...]
    results: tuple[Any, ...]
    compiler_options: Mapping[str, Any]
    traced: Graph

    @classmethod
    def of(
        cls,
        graph: Graph,
        arguments: Sequence[Argument] = (),
        results: Sequence[Any] = (),
        compiler_options: Mapping[str, Any] | None = None,
    ) -> "Program":
        """The program of a graph as it was traced, in the form that every technique counts on."""
        program = cls(
            graph := reorder(isolate_ties(graph)),
            tuple(arguments) or (Argument(),) * len(graph.inputs),
            tuple(results) or (None,) * len(graph.outputs),
            compiler_options or {},
            graph,
        )
        return program.with_arguments(program.arguments)

    @property
    def roles(self) -> Roles:
        return roles(self.graph)

    @property
    def device_count(self) -> int:
        """How many devices its arguments span."""
        return max((a.sharding.num_devices for a in self.arguments if a.sharding is not None), default=1)

    def with_graph(self, graph: Graph) -> "Program":
        return dataclasses.replace(self, graph=graph)

    def with_arguments(
        self, arguments: Sequence[Argument], results: Sequence[Any] | None = None
    ) -> "Program":
        """This program with its inputs or results elsewhere, and every value's sharding worked out afresh."""
        shardings = [sharding_of(a.sharding, len(v.shape)) for a, v in zip(arguments, self.graph.inputs)]
        return dataclasses.replace(
            self,
            graph=place(self.graph, shardings),
            arguments=tuple(arguments),
            results=self.results if results is None else tuple(results),
        )

    def find_axes(self, named: Sequence[tuple[str, int]]) -> dict[int, int]:
        """From pairs of an argument's path and an axis, which must all be as long, to axes by position."""
        inputs, found = self.graph.inputs, {}
        positions = {argument.name: i for i, argument in enumerate(self.arguments)}
        for path, axis in named:
            if path not in positions or not 0 <= axis < len(inputs[positions[path]].shape):
                raise InputError(f"The plan splits axis {axis} of {path!r}, which the step's arguments lack.")
            found[positions[path]] = axis
        if len(sizes := {inputs[i].shape[axis] for i, axis in found.items()}) > 1:
            raise InputError(
                f"batch_axes names axes of different lengths ({', '.join(map(str, sorted(sizes)))}), so they "
                "cannot all be the batch. Give None for the arguments that have no batch axis."
            )
        return found
