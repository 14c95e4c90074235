"""Offloading state and residuals, as two techniques."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from autofit import targets
from autofit._base.errors import InputError, TargetError
from autofit.cost import REFERENCE, pinned_bytes
from autofit.graph import Graph, Program, remembered, source_line
from autofit.rewrite._broadcasts import sink_broadcasts
from autofit.rewrite._in_place import in_place
from autofit.rewrite._plan import Plan, offloads
from autofit.rewrite._technique import Estimator, Series, Stage, Technique, register
from autofit.rewrite.offload import (
    KEPT,
    KINDS,
    largest,
    movable,
    offloaded,
    on_host,
    residuals,
    with_transfers,
)
from autofit.rewrite.remat import by_name, dequantized_late
from autofit.rewrite.shard import is_ordered

# The shares of each kind that the planner tries. Each costs it a round of estimates.
_SHARES = (0.25, 0.5, 0.75, 1.0)
# A rung must move this share of the arguments' bytes.
_LEAST_MOVED = 0.02


class _Offloading(Technique):
    needs = frozenset({"offload"})

    def adapted(self, plan: Plan, estimator: Estimator) -> Plan:
        """On the CPU a transfer is no operation, so there the plan can be tried out on any release."""
        target = estimator.target
        if target and target.platform != "cpu" and (why := targets.why_not_offload(target)):
            raise TargetError(f"This plan has {self.describe(plan)}. {why}, or search again without it.")
        if why := _why_not(estimator.program(Plan()).graph):
            raise InputError(f"This plan has {self.describe(plan)}. {why}.")
        return plan

    def compiler_options(self, plan: Plan, backend: targets.Backend, program: Program) -> Mapping[str, Any]:
        return backend.only_store_on_host if offloads(plan) else {}

    def for_backend(self, graph: Graph, backend: targets.Backend) -> Graph:
        return with_transfers(in_place(graph))

    def obstacle(self, estimator: Estimator) -> str:
        if not self.needs <= estimator.permissions or estimator.target is None:
            return ""
        return targets.why_not_offload(estimator.target) or _why_not(estimator.program(Plan()).graph)


@register
class OffloadState(_Offloading):
    name = "offloading"
    stage = Stage.HOST_STATE
    settings = ("offload",)
    idle = "The step has no such state that can move"

    def apply(self, program: Program, plan: Plan) -> Program:
        return offloaded(program, dict(plan.offload), plan.table_tiles)

    def describe(self, plan: Plan) -> str:
        *others, last = (_part(kind, share) for kind, share in plan.offload)
        return " and ".join(filter(None, [", ".join(others), last])) + " on the host"

    def options(self, plan: Plan, estimator: Estimator) -> Iterable[Series]:
        return [] if self.obstacle(estimator) else [Series(list(_rungs(plan, estimator)))]


@register
class OffloadResiduals(_Offloading):
    """The caller's arrays stay where they are, so the planner adds this as it does remat, where allowed."""

    name = "offloaded residuals"
    stage = Stage.HOST_RESIDUALS
    settings = ("offload_residuals", "residuals")
    idle = "No residual waits long enough for its backward pass to be worth a transfer"

    def apply(self, program: Program, plan: Plan) -> Program:
        graph = _keeping(program.graph, plan.residuals)
        chosen = largest({v: v.bytes for v in residuals(graph)}, plan.offload_residuals)
        return program.with_graph(on_host(graph, chosen))

    def describe(self, plan: Plan) -> str:
        kept = {"all": "residuals", "products": "products", "inputs": "layer inputs"}[plan.residuals]
        return f"{_part(kept, plan.offload_residuals)} on the host"

    def options(self, plan: Plan, estimator: Estimator) -> Iterator[Series]:
        """For each choice of what to recompute, the shares that the host has room for."""
        for kept in () if self.obstacle(estimator) else KEPT:
            if residuals(_keeping(estimator.program(plan).graph, kept)):
                shares = [{"offload_residuals": share, "residuals": kept} for share in _SHARES]
                while shares and not estimator.suits_host(plan.replace(**shares[-1])):
                    shares.pop()
                yield Series(shares)


def _rungs(plan: Plan, estimator: Estimator) -> Iterator[dict[str, Any]]:
    """A kind that weighs little is left where it is, as are gradients that their loop uses up."""
    found, below = movable(estimator.program(plan).traced), pinned_bytes(estimator.program(plan))
    least = _LEAST_MOVED * estimator.estimate(plan).fixed
    for kind in filter(found.__getitem__, KINDS):
        for share in (share for share in _SHARES if share > dict(plan.offload).get(kind, 0)):
            rung = plan.replace(offload=dict(plan.offload) | {kind: share})
            if not estimator.suits_host(rung):
                break
            if (moved := pinned_bytes(estimator.program(rung))) > below + least:
                yield {"offload": rung.offload}
                plan, below = rung, moved


@remembered
def _why_not(graph: Graph) -> str:
    """JAX fails to lower a program that has both a token and a second memory space."""
    if node := next(filter(is_ordered, graph.walk()), None):
        return f"JAX cannot offload beside the ordered callback at {source_line(node)}. Drop ordered=True"
    return ""


def _keeping(graph: Graph, kept: str) -> Graph:
    graph = dequantized_late(graph)
    return graph if (policy := KEPT[kept]) is None else by_name(sink_broadcasts(graph), REFERENCE, policy)


def _part(kind: str, share: float) -> str:
    return kind if share == 1 else f"{share:.0%} of {kind}"
