"""bf16, as a technique."""

from collections.abc import Mapping
from typing import Any

from autofit.graph import Graph, Node, Program, prune
from autofit.rewrite._backends import is_mixed
from autofit.rewrite._broadcasts import sink_broadcasts
from autofit.rewrite._plan import Plan
from autofit.rewrite._technique import Estimator, Stage, Technique, register
from autofit.rewrite.attention import fused
from autofit.rewrite.bf16 import Narrower, Policy
from autofit.rewrite.techniques._kernels import kernel_of
from autofit.targets import Backend


@register
class Bf16(Technique):
    name = "bf16"
    stage = Stage.PRECISION
    settings = ("bf16",)
    needs = frozenset({"bf16"})
    tolerance = 5e-2
    idle = "No float32 product may be narrowed: there is none, or each has a `precision` or a cast of yours"

    def apply(self, program: Program, plan: Plan) -> Program:
        graph = sink_broadcasts(program.graph)
        if (policy := Policy(graph)).products:
            graph = prune(Narrower(policy, graph, {}).result((), graph.nodes[-1]))
        return program.with_graph(fused(graph, kernel_of(plan), True).graph if plan.kernels else graph)

    def compiler_options(self, plan: Plan, backend: Backend, program: Program) -> Mapping[str, Any]:
        return backend.keep_casts if plan.bf16 else {}

    def for_backend(self, graph: Graph, backend: Backend) -> Graph:
        return graph if backend.has_mixed_convolutions else graph.expanded(_with_narrow_result)

    def note(self, plan: Plan, estimator: Estimator) -> str:
        if (target := estimator.target) is None or target.has_bf16:
            return ""
        return f"{target.name} has no bf16 units: bf16 may save memory there, but it costs time."


def _with_narrow_result(node: Node) -> list[Node]:
    """Asked for float32, XLA would cast the operands back up and keep those. The sums are float32 anyway."""
    if node.op != "conv_general_dilated" or not is_mixed(node):
        return [node]
    (result,) = node.outputs
    narrow = result.like(dtype=node.inputs[0].dtype)
    return [
        node.replace(outputs=[narrow], params={**node.params, "preferred_element_type": None}),
        node.helper("convert_element_type", [narrow], [result], new_dtype=result.dtype),
    ]
