"""Applying a plan: each of its techniques in turn, and then what the backend needs."""

from typing import Any

from autofit import targets
from autofit._base.collector import collector_paused
from autofit.graph import Graph, Program, store_sources
from autofit.rewrite._backends import worked_around
from autofit.rewrite._plan import Plan, in_use, without
from autofit.rewrite._technique import TECHNIQUES
from autofit.rewrite.remat import dequantized_late, with_dequantizing_held


class Rewriter:
    """Applies plans to one program, sharing the work that they have in common."""

    def __init__(self, program: Program) -> None:
        self.untouched = program
        self._programs: dict[Plan, Program] = {}

    def __call__(self, plan: Plan) -> Program:
        if not (techniques := in_use(plan)):
            return self.untouched
        if plan not in self._programs:
            last = techniques[-1]
            with collector_paused():
                program = last.apply(self(without(plan, [last])), plan)
                if program.graph is not self.untouched.graph:
                    program = program.with_graph(dequantized_late(program.graph))
                self._programs[plan] = program
        return self._programs[plan]

    def changes_graph(self, plan: Plan) -> bool:
        return self(plan).graph is not self.untouched.graph

    def compiler_options(self, plan: Plan, platform: str) -> dict[str, Any]:
        """The options to compile `plan` with. The user's own win."""
        program, backend = self(plan), targets.BACKENDS[platform]
        ours = [technique.compiler_options(plan, backend, program) for technique in TECHNIQUES]
        barriers = backend.keep_barriers if self.changes_graph(plan) else {}
        return targets.merged_options(*ours, barriers, program.compiler_options)


def rewrite(graph: Graph, plan: Plan) -> Graph:
    """A traced graph on one device, under `plan`."""
    return Rewriter(Program.of(graph))(plan).graph


def for_backend(graph: Graph, plan: Plan, platform: str) -> Graph:
    """The graph that `plan` gave, ready to be compiled for `platform`."""
    backend = targets.BACKENDS[platform]
    for technique in in_use(plan):
        graph = technique.for_backend(graph, backend)
    return worked_around(with_dequantizing_held(store_sources(graph)), backend)
