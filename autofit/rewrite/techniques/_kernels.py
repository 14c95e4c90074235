"""Fused attention, as a technique."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from autofit import _compat as compat
from autofit import targets
from autofit._base.log import say
from autofit.graph import Graph, Program
from autofit.rewrite import attention
from autofit.rewrite._plan import Plan
from autofit.rewrite._technique import Estimator, Series, Stage, Technique, register
from autofit.rewrite.attention import KERNELS
from autofit.rewrite.tiles import ATTENTION, counts_for, wide_values

_REFERENCE = "reference"
# A slower kernel is worth offering if it needs under this share of the faster one's workspace.
_LEANER = 0.25
_DENSE = (
    "cuDNN reads padding and segment ids as a dense bias, which grows with the square of the length. "
    f"Mosaic's kernel needs none: {compat.GET_MOSAIC}"
)


@register
class Kernels(Technique):
    """This fuses attention that is in 16 bits already. Under bf16, that technique fuses the rest."""

    name = "fused attention"
    stage = Stage.KERNELS
    settings = ("kernels",)
    idle = "The step has no attention in 16 bits. Attention in float32 is fused only with `bf16=True`"

    def apply(self, program: Program, plan: Plan) -> Program:
        return program.with_graph(attention.fused(program.graph, kernel_of(plan), False).graph)

    def describe(self, plan: Plan) -> str:
        return self.name if plan.kernels is True else f"attention fused in {KERNELS[kernel_of(plan)].title}"

    def options(self, plan: Plan, estimator: Estimator) -> Iterable[Series]:
        def workspace(name: str) -> int:
            nodes = attention.calls(estimator.program(_alone(plan, name)).graph)
            return max(attention.priced(node).workspace for node in nodes)

        names = _usable(plan, estimator)
        names[1:] = (name for name in names[1:] if workspace(name) < _LEANER * workspace(names[0]))
        return [Series([{"kernels": name}]) for name in names]

    def shortcut(self, plan: Plan, estimator: Estimator) -> Mapping[str, Any]:
        """The kernel that comes with JAX. Importing another, or testing one on the device, takes seconds."""
        name = next(_for_target(estimator), "")
        return {"kernels": name} if name and not _why_not(name, plan, estimator, asks_device=False) else {}

    def adapted(self, plan: Plan, estimator: Estimator) -> Plan:
        """Its own kernel if that works on the target, else the best that does, else tiles."""
        if (target := estimator.target) is None or target.platform == "cpu":
            return plan.replace(kernels=_REFERENCE)
        why = "" if plan.kernels is True else _why_not(kernel_of(plan), plan, estimator)
        if plan.kernels is not True and not why:
            return plan
        changed = plan.replace(kernels=next(iter(_usable(plan, estimator)), False))
        if why and not changed.kernels:
            wide = [w for w in wide_values(estimator.program(Plan()).graph) if w.kind == ATTENTION]
            counts = counts_for(wide, max((w.edge for w in wide), default=0))
            changed = changed.replace(tiles=dict(counts) | dict(plan.tiles or ()) or plan.tiles)
        if why := why or ("" if changed.kernels else self.why_idle(estimator.program(Plan()), estimator)):
            _say_once(estimator, why)
            _say_once(estimator, f"The plan is now: {changed.describe()}")
        return changed

    def for_backend(self, graph: Graph, backend: targets.Backend) -> Graph:
        return attention.with_shardings(graph)

    def note(self, plan: Plan, estimator: Estimator) -> str:
        notes, nodes = (
            list(_refusals(kernel_of(plan), plan, estimator)),
            attention.calls(estimator.program(plan).graph),
        )
        is_dense = plan.kernels == "cudnn" and any(attention.priced(node).mask_bytes for node in nodes)
        if is_dense and KERNELS["mosaic"].why_missing():
            notes.append(_DENSE)
        return " ".join(f"{note}." for note in notes)

    def obstacle(self, estimator: Estimator) -> str:
        """What keeps even the most able of the target's kernels from the step's attention."""
        plan, names = Plan(bf16="bf16" in estimator.permissions), list(_for_target(estimator))
        if names and all(why := [_why_not_on_target(name, estimator) for name in names]):
            return why[0]  # No edit to the step would help.
        found = [
            list(filter(None, [*_refusals(n, plan, estimator), _why_not(n, plan, estimator)])) for n in names
        ]
        fewest = min(found, key=len, default=None)
        return ". ".join(fewest or ())


def kernel_of(plan: Plan) -> str:
    return plan.kernels if isinstance(plan.kernels, str) else _REFERENCE


def _alone(plan: Plan, name: str) -> Plan:
    return Plan(bf16=plan.bf16, kernels=name)


def _refusals(name: str, plan: Plan, estimator: Estimator) -> Iterable[str]:
    graph = estimator.program(_alone(plan, name) if plan.bf16 else Plan()).graph
    return attention.fused(graph, name, plan.bf16).refusals


def _for_target(estimator: Estimator) -> Iterator[str]:
    target = estimator.target
    if (
        not target
        or target.platform == "cpu"
        or not attention.has_candidates(estimator.program(Plan()).graph)
    ):
        return
    for name, kernel in KERNELS.items():
        if kernel.platform == target.platform and not kernel.why_missing():
            yield name


def _usable(plan: Plan, estimator: Estimator) -> list[str]:
    """The kernels that fuse something and work on the target, the fastest first."""
    names = [n for n in _for_target(estimator) if attention.calls(estimator.program(_alone(plan, n)).graph)]
    names = [name for name in names if not _why_not(name, plan, estimator)]
    return sorted(names, key=lambda name: estimator.estimate(_alone(plan, name)).seconds)


def _why_not_on_target(name: str, estimator: Estimator) -> str:
    kernel, target = KERNELS[name], estimator.target
    assert target is not None
    if name == _REFERENCE or kernel.platform != target.platform:
        return f"{target.name} cannot run attention in {kernel.title}"
    if why := kernel.why_missing():
        return f"Attention cannot run in {kernel.title}, because {why}"
    if target.capability and target.capability not in kernel.capabilities:
        return f"Attention is not fused, because {kernel.title} has no kernel for {target.name}"
    return ""


def _why_not(name: str, plan: Plan, estimator: Estimator, asks_device: bool = True) -> str:
    """Why the target cannot run what that kernel would fuse."""
    kernel, target = KERNELS[name], estimator.target
    assert target is not None
    if why := _why_not_on_target(name, estimator):
        return why
    for node in attention.calls(estimator.program(_alone(plan, name)).graph):
        if why := kernel.why_not(attention.call_of(node.op, node.inputs, node.params), target.capability):
            return f"Attention is not fused, because {kernel.title} {why}"
        if asks_device and target.attached and (why := attention.why_failed(node, target)):
            why = f"Attention in {kernel.title} failed its test on this {target.name}, and is not used: {why}"
            _say_once(estimator, why)
            return why
    return ""


def _say_once(estimator: Estimator, line: str) -> None:
    if line not in (said := estimator.program(Plan()).graph.facts):
        said[line] = True
        say(f"{line}.")
