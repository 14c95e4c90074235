"""Offloading state and residuals, as two techniques."""

import itertools
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from autofit import targets
from autofit._base.checks import suggestion
from autofit._base.errors import InputError, TargetError
from autofit.cost import REFERENCE, pinned_bytes
from autofit.graph import Graph, Program, remembered, source_line
from autofit.rewrite._broadcasts import sink_broadcasts
from autofit.rewrite._in_place import in_place
from autofit.rewrite._plan import Plan
from autofit.rewrite._technique import Estimator, Room, Technique, register
from autofit.rewrite.offload import KINDS, largest, movable, offloaded, on_host, residuals, with_transfers
from autofit.rewrite.remat import by_name
from autofit.rewrite.shard import is_ordered

# The shares of each kind that the planner tries. Each costs it a round of estimates.
_SHARES = (0.25, 0.5, 0.75, 1.0)
# A rung must move this share of the arguments' bytes.
_LEAST_MOVED = 0.02
# What a layer keeps for its backward pass, from the most to the least, and the remat policy that leaves it.
_KEPT = {"all": None, "products": "elementwise", "inputs": "blocks"}


class _Offloading(Technique):
    uses_host = True
    allowed_by = ("allow-offload", "allow-any")
    permission = 'Let autofit use host memory with placement="allow-offload".'

    def adapted(self, plan: Plan, estimator: Estimator) -> Plan:
        """On the CPU a transfer is no operation, so there the plan can be tried out on any release."""
        target = estimator.target
        if target and target.platform != "cpu" and (why := targets.why_not_offload(target)):
            raise TargetError(f"This plan has {self.describe(plan)}. {why}, or search again without it.")
        if why := _why_not(estimator.program(Plan()).graph):
            raise InputError(f"This plan has {self.describe(plan)}. {why}.")
        return plan

    def compiler_options(self, plan: Plan, backend: targets.Backend, program: Program) -> Mapping[str, Any]:
        return backend.only_store_on_host if self.is_on(plan) else {}

    def for_backend(self, graph: Graph, backend: targets.Backend) -> Graph:
        return with_transfers(in_place(graph))

    def _is_possible(self, estimator: Estimator) -> bool:
        is_allowed = estimator.placement in self.allowed_by
        return is_allowed and estimator.target is not None and not self._obstacle(estimator)

    def _obstacle(self, estimator: Estimator) -> str:
        if estimator.placement not in self.allowed_by or estimator.target is None:
            return ""
        return targets.why_not_offload(estimator.target) or _why_not(estimator.program(Plan()).graph)


@register
class OffloadState(_Offloading):
    name = "offloading"
    order = 28
    defaults = {"offload": ()}
    changes = "placement"

    def apply(self, program: Program, plan: Plan) -> Program:
        return offloaded(program, dict(plan.offload))

    def checked(self, settings: dict[str, Any]) -> dict[str, Any]:
        given = settings["offload"]
        try:
            shares = dict(given.items() if isinstance(given, Mapping) else given)
        except (TypeError, ValueError):
            raise InputError(
                f"offload maps a kind of state to a share, such as {{{KINDS[0]!r}: 1.0}}. Got {given!r}."
            ) from None
        for kind in shares.keys() - set(KINDS):
            raise InputError(f"Unknown kind of state to offload: {kind!r}. {suggestion(kind, KINDS)}")
        return {"offload": tuple((kind, share) for kind in KINDS if (share := _share(shares.get(kind, 0))))}

    def describe(self, plan: Plan) -> str:
        *others, last = (_part(kind, share) for kind, share in plan.offload)
        return " and ".join(filter(None, [", ".join(others), last])) + " on the host"

    def ladder(self, plan: Plan, estimator: Estimator) -> Iterator[Plan]:
        """A kind that weighs little is left where it is, as are gradients that their loop uses up."""
        if not self._is_possible(estimator):
            return
        found, below = movable(estimator.program(plan).traced), pinned_bytes(estimator.program(plan))
        least = _LEAST_MOVED * estimator.estimate(plan).fixed
        for kind in filter(found.__getitem__, KINDS):
            for share in (share for share in _SHARES if share > dict(plan.offload).get(kind, 0)):
                rung = plan.replace(offload=dict(plan.offload) | {kind: share})
                if not estimator.suits_host(rung):
                    break
                if (moved := pinned_bytes(estimator.program(rung))) > below + least:
                    yield rung
                    plan, below = rung, moved

    def obstacle(self, estimator: Estimator) -> str:
        return self._obstacle(estimator)


@register
class OffloadResiduals(_Offloading):
    """The caller's arrays stay where they are, so the planner adds this as it does remat, where allowed."""

    name = "offloaded residuals"
    part_of = "remat"
    order = 29
    defaults = {"offload_residuals": 0.0, "residuals": "all"}

    def apply(self, program: Program, plan: Plan) -> Program:
        graph = _keeping(program.graph, plan.residuals)
        chosen = largest({v: v.bytes for v in residuals(graph)}, plan.offload_residuals)
        return program.with_graph(on_host(graph, chosen))

    def checked(self, settings: dict[str, Any]) -> dict[str, Any]:
        if (kept := settings["residuals"]) not in tuple(_KEPT):
            raise InputError(f"Unknown residuals {kept!r}. {suggestion(kept, tuple(_KEPT))}")
        return {"offload_residuals": _share(settings["offload_residuals"]), "residuals": kept}

    def describe(self, plan: Plan) -> str:
        kept = {"all": "residuals", "products": "products", "inputs": "layer inputs"}[plan.residuals]
        return f"{_part(kept, plan.offload_residuals)} on the host"

    def candidates(self, plan: Plan, estimator: Estimator, room: Room) -> Iterable[Plan]:
        """For each choice of what to recompute, the least that must move for the rest to fit."""
        for kept in _KEPT if self._is_possible(estimator) else ():
            if not residuals(_keeping(estimator.program(plan).graph, kept)):
                continue
            shares = (plan.replace(offload_residuals=share, residuals=kept) for share in _SHARES[::-1])
            allowed = filter(estimator.suits_host, shares)
            if most := next(allowed, None):
                fitting = itertools.takewhile(
                    lambda p: estimator.estimate(p).working <= room(p), itertools.chain([most], allowed)
                )
                yield [most, *fitting][-1]


@remembered
def _why_not(graph: Graph) -> str:
    """JAX fails to lower a program that has both a token and a second memory space."""
    if node := next(filter(is_ordered, graph.walk()), None):
        return f"JAX cannot offload beside the ordered callback at {source_line(node)}. Drop ordered=True"
    return ""


def _keeping(graph: Graph, kept: str) -> Graph:
    return graph if (policy := _KEPT[kept]) is None else by_name(sink_broadcasts(graph), REFERENCE, policy)


def _share(value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise InputError(f"The share to offload is a number from 0 to 1, not {value!r}.")
    return float(value)


def _part(kind: str, share: float) -> str:
    return kind if share == 1 else f"{share:.0%} of {kind}"
