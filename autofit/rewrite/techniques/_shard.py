"""Sharding, as a technique."""

from collections.abc import Iterable

from autofit._base.errors import InputError
from autofit._base.units import format_bytes
from autofit.graph import Graph, Program, prune
from autofit.rewrite._plan import Plan
from autofit.rewrite._technique import Estimator, Series, Stage, Technique, register
from autofit.rewrite.shard import (
    RUNGS,
    Layout,
    device_count,
    in_order,
    new_mesh,
    on_auto_axes,
    own_mesh,
    why_not,
)
from autofit.targets import Backend

_WORDS = dict(zip(RUNGS, ("batch", "optimizer state", "gradients", "weights")))


@register
class Shard(Technique):
    name = "sharding"
    stage = Stage.SHARDING
    settings = ("shard", "shard_devices", "shard_batch_axes")
    needs = frozenset({"shard"})

    def apply(self, program: Program, plan: Plan) -> Program:
        if why := why_not(program):
            raise InputError(f"The plan shards the step, but {why}.")
        return _layout(program, plan).program(str(plan.shard))

    def describe(self, plan: Plan) -> str:
        over = f" over {plan.shard_devices} devices" if (plan.shard_devices or 1) > 1 else ""
        return f"{_WORDS[str(plan.shard)]} sharded{over}"

    def options(self, plan: Plan, estimator: Estimator) -> Iterable[Series]:
        program, spread = estimator.program(Plan()), self.adapted(plan, estimator)
        if why_not(program) or spread.shard_devices == 1:
            return []
        above = RUNGS[RUNGS.index(plan.shard) + 1 :] if plan.shard else RUNGS
        mesh = {"shard_devices": spread.shard_devices, "shard_batch_axes": spread.shard_batch_axes}
        return [
            Series([{"shard": rung, **mesh} for rung in _layout(program, spread).rungs() if rung in above])
        ]

    def adapted(self, plan: Plan, estimator: Estimator) -> Plan:
        """A step with no mesh takes the target's devices: all, or the most that divide the plan's number."""
        target, asked = estimator.target, plan.shard_devices
        plan = plan.replace(shard_batch_axes=estimator.given.get("batch_axes") or plan.shard_batch_axes)
        if own_mesh(estimator.program(Plan())) is not None:
            return plan.replace(shard_devices=None)
        if asked and not (target and (target.count or target.attached)):
            return plan
        count = device_count(target)
        return plan.replace(shard_devices=max(n for n in range(1, count + 1) if (asked or count) % n == 0))

    def for_backend(self, graph: Graph, backend: Backend) -> Graph:
        return prune(in_order(graph))

    def obstacle(self, estimator: Estimator) -> str:
        program, plan = estimator.program(Plan()), self.adapted(Plan(), estimator)
        if plan.shard_devices == 1:
            return ""
        if why := why_not(program):
            return f"The step cannot be sharded, because {why}"
        layout, mesh = _layout(program, plan), own_mesh(program)
        if mesh and not self.needs <= estimator.permissions and (held := layout.replicated_bytes()):
            return f"{format_bytes(held)} of state is replicated among the {mesh.size} devices"
        return layout.why_undivided()


def _layout(program: Program, plan: Plan) -> Layout:
    """Every rung shares it, so it is kept with the graph."""
    key = (Layout, program.arguments, program.results, plan.shard_devices, plan.shard_batch_axes)
    if key not in (facts := program.graph.facts):
        mesh, axes = own_mesh(program), program.find_axes(plan.shard_batch_axes)
        if mesh is not None and mesh.explicit_axes:
            program = on_auto_axes(program)
            mesh = own_mesh(program)
        facts[key] = Layout(program, mesh or new_mesh(plan.shard_devices or 1), mesh is None, axes)
    return facts[key]
