"""Sharding, as a technique."""

import math
from collections.abc import Iterator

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
    settings = ("shard", "shard_devices", "shard_sequence", "shard_batch_axes")
    needs = frozenset({"shard"})
    idle = "There is one device, or the step is sharded so already"

    def apply(self, program: Program, plan: Plan) -> Program:
        if why := why_not(program):
            raise InputError(f"The plan shards the step, but {why}.")
        return _layout(program, plan).program(str(plan.shard))

    def describe(self, plan: Plan) -> str:
        words, devices, along = [_WORDS[str(plan.shard)]], plan.shard_devices or 1, plan.shard_sequence
        over = f" over {devices} devices" if devices > 1 else ""
        if along > 1:
            words = ["batch"] * (devices > along) + ["sequence"] + words * (plan.shard != "batch")
            over = (
                f" over {devices // along} x {along} devices" if devices > along else f" over {along} devices"
            )
            over = over if plan.shard_devices else f", with {along} devices to a sequence"
        *others, last = words
        return " and ".join(filter(None, [", ".join(others), last])) + f" sharded{over}"

    def options(self, plan: Plan, estimator: Estimator) -> Iterator[Series]:
        """The rungs, for each shape of the mesh. A plan that is sharded already keeps its shape."""
        program, spread = estimator.program(Plan()), self.adapted(plan, estimator)
        if why_not(program) or spread.shard_devices == 1:
            return
        above = RUNGS[RUNGS.index(plan.shard) + 1 :] if plan.shard else RUNGS
        counts = [spread.shard_sequence]
        if not plan.shard:
            counts = _layout(program, spread).sequence_counts(estimator.cost.links.reach)
        for shaped in (spread.replace(shard_sequence=count) for count in counts):
            mesh = {name: getattr(shaped, name) for name in self.settings[1:]}
            yield Series(
                [{"shard": rung, **mesh} for rung in _layout(program, shaped).rungs() if rung in above]
            )

    def adapted(self, plan: Plan, estimator: Estimator) -> Plan:
        """A step with no mesh takes the target's devices: all, or the most that divide the plan's number."""
        target, asked = estimator.target, plan.shard_devices
        plan = plan.replace(shard_batch_axes=estimator.given.get("batch_axes") or plan.shard_batch_axes)
        if own_mesh(estimator.program(Plan())) is not None:
            return plan.replace(shard_devices=None)
        if asked and not (target and (target.count or target.attached)):
            return plan
        count = device_count(target)
        devices = max(n for n in range(1, count + 1) if (asked or count) % n == 0)
        return plan.replace(shard_devices=devices, shard_sequence=math.gcd(plan.shard_sequence, devices))

    def for_backend(self, graph: Graph, backend: Backend) -> Graph:
        return prune(in_order(graph))

    def note(self, plan: Plan, estimator: Estimator) -> str:
        return _layout(estimator.program(Plan(kernels=plan.kernels)), plan).note()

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
    key = (Layout, program.arguments, program.results, *(getattr(plan, name) for name in Shard.settings[1:]))
    if key not in (facts := program.graph.facts):
        mesh, axes = own_mesh(program), program.find_axes(plan.shard_batch_axes)
        if mesh is not None and mesh.explicit_axes:
            program = on_auto_axes(program)
            mesh = own_mesh(program)
        used = mesh or new_mesh(plan.shard_devices or plan.shard_sequence, plan.shard_sequence)
        facts[key] = Layout(program, used, mesh is None, axes, plan.shard_sequence)
    return facts[key]
