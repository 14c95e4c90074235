"""Sharding, as a technique."""

from collections.abc import Iterable
from typing import Any

from autofit._base.checks import is_integer, suggestion
from autofit._base.errors import InputError
from autofit._base.units import format_bytes
from autofit.graph import Graph, Program, prune
from autofit.rewrite._plan import Plan
from autofit.rewrite._technique import Estimator, Technique, register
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
from autofit.targets import MAX_DEVICES, Backend

_WORDS = dict(zip(RUNGS, ("batch", "optimizer state", "gradients", "weights")))


@register
class Shard(Technique):
    name = "sharding"
    order = 5
    defaults = {"shard": None, "shard_devices": None, "shard_batch_axes": ()}
    changes = "placement"
    allowed_by = ("allow-shard", "allow-any")
    permission = 'Let autofit shard it, with placement="allow-shard".'

    def apply(self, program: Program, plan: Plan) -> Program:
        if why := why_not(program):
            raise InputError(f"The plan shards the step, but {why}.")
        return _layout(program, plan).program(plan.shard)

    def checked(self, settings: dict[str, Any]) -> dict[str, Any]:
        rung, count, given = settings.values()
        if rung is not None and rung not in RUNGS:
            raise InputError(f"shard names the last thing to shard, not {rung!r}. {suggestion(rung, RUNGS)}")
        if count is not None and not (is_integer(count) and 1 <= count <= MAX_DEVICES):
            raise InputError(
                f"shard_devices must be a whole number from 1 to {MAX_DEVICES:,}, not {count!r}."
            )
        try:
            axes = tuple((str(path), int(axis)) for path, axis in given)
        except (TypeError, ValueError):
            raise InputError(f"A plan's shard_batch_axes are (path, axis) pairs, not {given!r}.") from None
        return {"shard": rung, "shard_devices": count and int(count), "shard_batch_axes": axes}

    def describe(self, plan: Plan) -> str:
        over = f" over {plan.shard_devices} devices" if (plan.shard_devices or 1) > 1 else ""
        return f"{_WORDS[plan.shard]} sharded{over}"

    def ladder(self, plan: Plan, estimator: Estimator) -> Iterable[Plan]:
        program, settings = estimator.program(Plan()), self.adapted(plan, estimator)
        if why_not(program) or settings.shard_devices == 1:
            return []
        above = RUNGS[RUNGS.index(plan.shard) + 1 :] if self.is_on(plan) else RUNGS
        return [settings.replace(shard=rung) for rung in _layout(program, settings).rungs() if rung in above]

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

    def batch_multiple(self, plan: Plan) -> int:
        return plan.shard_devices or 1

    def for_backend(self, graph: Graph, backend: Backend) -> Graph:
        return prune(in_order(graph))

    def offer(self, estimator: Estimator) -> str:
        program, plan = estimator.program(Plan()), self.adapted(Plan(), estimator)
        if (mesh := own_mesh(program)) is None:
            return f"The step uses one of {plan.shard_devices} devices. {self.permission}"
        held = format_bytes(_layout(program, plan).replicated_bytes())
        return f"{held} of state is replicated among the {mesh.size} devices. {self.permission}"

    def obstacle(self, estimator: Estimator) -> str:
        program, plan = estimator.program(Plan()), self.adapted(Plan(), estimator)
        if plan.shard_devices == 1:
            return ""
        if why := why_not(program):
            return f"The step cannot be sharded, because {why}"
        return _layout(program, plan).why_undivided()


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
