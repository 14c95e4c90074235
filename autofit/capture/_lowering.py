"""From a captured step to a `Program`, and from a rewritten one to what a compiler takes."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding

from autofit import _compat as compat
from autofit._base.collector import collector_paused
from autofit.capture._captured import Captured
from autofit.capture._devices import Placements, devices_for, retyped
from autofit.graph import Argument, Graph, OtherDevices, Program, concrete_meshes, is_on_host
from autofit.rewrite import Plan, Rewriter, for_backend
from autofit.targets import Target


class Lowering:
    """Rewrites one captured step by any plan, and lowers the result."""

    def __init__(self, captured: Captured) -> None:
        self._captured = captured

    @functools.cached_property
    def rewriter(self) -> Rewriter:
        captured = self._captured
        fields = captured.names, captured.shardings, captured.donated, captured.dropped, captured.absent
        arguments = list(map(Argument, *fields, map(captured.arrivals.get, range(len(captured.specs)))))
        return Rewriter(
            Program.of(captured.graph, arguments, captured.out_formats, captured.compiler_options)
        )

    def graph(self, plan: Plan, platform: str | None = None) -> Graph | None:
        """The graph to run on `platform` or on the arguments' devices, or None for the user's own step."""
        if not self.rewriter.changes_graph(plan):
            return None
        return for_backend(self.rewriter(plan).graph, plan, platform or self._captured.devices[0].platform)

    def options(self, plan: Plan, platform: str) -> dict[str, Any]:
        return self.rewriter.compiler_options(plan, platform)

    def placements(self, plan: Plan, target: Target) -> Placements:
        """The arguments and results that `plan` moves. A mesh that the step has keeps its own devices."""
        captured, program = self._captured, self.rewriter(plan)
        is_wider = program.device_count > len(captured.devices)
        devices = devices_for(captured, program, target) if is_wider else captured.devices
        return Placements(captured, self.rewriter.untouched, program, devices)

    def lower(
        self, plan: Plan, target: Target, more_options: Mapping[str, Any] | None = None
    ) -> jax.stages.Lowered:
        """The step under `plan`, lowered for `target`."""
        return self.stages(plan, target, more_options)[1]

    @collector_paused()
    def stages(
        self,
        plan: Plan,
        target: Target,
        more_options: Mapping[str, Any] | None = None,
        is_whole: bool = False,
    ) -> tuple[jax.stages.Traced, jax.stages.Lowered]:
        """The user's own jaxpr is lowered as it is, unless its graph, its meshes or its types must change.

        Only if it `is_whole` does it give the results that are arguments handed back.
        """
        captured, program, platform = self._captured, self.rewriter(plan), target.platform
        graph, placed = self.graph(plan, platform), self.placements(plan, target)
        specs = [
            spec.update(sharding=placed.arguments[i]) if i in placed.arguments else spec
            for i, spec in enumerate(captured.specs)
        ]
        in_formats = [placed.arguments.get(i, given) for i, given in enumerate(captured.in_formats)]
        out_formats = [placed.results.get(i, given) for i, given in enumerate(captured.out_formats)]
        mesh, moved = captured.mesh, self._moved(program, placed, target)
        must_mark = moved is not None and not moved.has_memory_kinds
        # The type of an input on one device does not say that it is on the host, so the step says it.
        on_host = [v.on_host for v in program.graph.inputs], [False] * len(out_formats)
        if moved is not None:
            if must_mark:
                on_host = _on_host(program)
            specs = [moved.spec(spec) for spec in specs]
            in_formats, out_formats = (list(map(moved.placement, each)) for each in (in_formats, out_formats))
            mesh = mesh and moved.mesh(mesh)
            calls_out = not moved.has_callbacks and not all(node.repeatable for node in captured.graph.nodes)
            has_formats = any((*in_formats, *out_formats))
            names_devices = has_formats or concrete_meshes(program.graph, captured.shardings)
            moved = moved if calls_out or names_devices else None
        run: Callable[..., Sequence[Any]] = captured.untouched
        if graph is not None or moved is not None:
            run = functools.partial(captured.evaluate, graph or captured.graph, moved)
        if graph is not None and (placed.arguments or placed.results):
            run = self._between_types(run, graph, out_formats, moved)

        step, in_host = _named(run, captured.name, *on_host), _on_host(program)
        if is_whole:
            step = _with_all_results(step, captured)
            out_formats = captured.all_results(out_formats, in_formats)
            in_host = in_host[0], captured.all_results(in_host[1], in_host[0])
        formats: Any = {"in_shardings": in_formats, "out_shardings": out_formats}
        jitted = jax.jit(
            step,
            donate_argnums=[i for i, argument in enumerate(program.arguments) if argument.donated],
            keep_unused=captured.keep_unused,
            compiler_options=(self.options(plan, platform) | dict(more_options or {})) or None,
            **{name: given for name, given in formats.items() if any(given)},
        )
        quietly = compat.ignoring_unusable_donations if captured.donates_quietly else contextlib.nullcontext
        with compat.eagerly(), quietly(), jax.set_mesh(mesh) if mesh else contextlib.nullcontext():
            traced = jitted.trace(*specs)
            lowered = traced.lower()
        # Unless every result has a sharding, JAX may give a donated argument to one in the other memory.
        if any(map(any, on_host)) and (must_mark or any(map(is_on_host, placed.arguments.values()))):
            compat.mark_host_memory(lowered, *in_host)
        return traced, lowered

    def _moved(self, program: Program, placed: Placements, target: Target) -> OtherDevices | None:
        """What puts the step's meshes on the target's devices, unless they are there already."""
        captured = self._captured
        if len(placed.devices) > len(captured.devices):  # Only the graph still lacks them.
            return OtherDevices(dict(zip(placed.devices, placed.devices)), target.attached)
        if target.attached:
            return None
        return OtherDevices(dict(zip(captured.devices, devices_for(captured, program, target), strict=True)))

    def _between_types(
        self,
        run: Callable[..., Sequence[Any]],
        graph: Graph,
        results: Sequence[Any],
        moved: OtherDevices | None,
    ) -> Callable[..., list[Any]]:
        """`run`, for a caller whose mesh has explicit axes where the graph's may have automatic ones."""

        def cast(x: Any, aval: Any, asked: Any = None) -> Any:
            if isinstance(asked, NamedSharding):
                return retyped(x, asked)
            return (
                x if aval.sharding.mesh.empty else retyped(x, (moved.aval(aval) if moved else aval).sharding)
            )

        def step(*args: Any) -> list[Any]:
            outputs = run(*(cast(x, v.aval) for x, v in zip(args, graph.inputs)))
            return list(map(cast, outputs, self._captured.out_avals, results))

        return step


def _on_host(program: Program) -> tuple[list[bool], list[bool]]:
    """Which arguments and which results lie in host memory."""
    graph = program.graph
    return (
        [v.on_host or is_on_host(a.sharding) for v, a in zip(graph.inputs, program.arguments)],
        [v.on_host or is_on_host(s) for v, s in zip(graph.outputs, program.results)],
    )


def _with_all_results(step: Callable[..., list[Any]], captured: Captured) -> Callable[..., list[Any]]:
    return functools.wraps(step)(lambda *args: captured.all_results(step(*args), args))


def _named(
    run: Callable[..., Sequence[Any]], name: str, from_host: Sequence[bool], to_host: Sequence[bool]
) -> Callable[..., list[Any]]:
    """`run` under the step's name. The marked values get the host's memory space in their types."""

    def hosted(values: Sequence[Any], marks: Sequence[bool]) -> list[Any]:
        return [jax.device_put(x, jax.memory.Space.Host) if mark else x for x, mark in zip(values, marks)]

    def step(*args: Any) -> list[Any]:
        return hosted(run(*hosted(args, from_host)), to_host)

    step.__name__ = step.__qualname__ = name
    return step
