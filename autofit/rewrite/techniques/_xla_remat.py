"""XLA's own rematerialization pass, as the last resort.

On a GPU, plain `jax.jit` runs it once a step nears the size of the card. It ignores FLOPs, so a step can seem
to fit untouched while it pays more than any plan would, and autofit turns it off. But it reaches places that
no rewrite does, and a step that ran before must never be refused. So it is turned back on before a refusal.
"""

from collections.abc import Mapping
from typing import Any

from autofit import targets
from autofit.graph import Program
from autofit.rewrite._plan import Plan
from autofit.rewrite._technique import Estimator, Stage, Technique, register


@register
class XlaRemat(Technique):
    name = "XLA's remat"
    stage = Stage.COMPILER
    settings = ("xla_remat",)
    idle = "Only on a GPU is that pass ever turned off, and your own options may keep it on there"

    def apply(self, program: Program, plan: Plan) -> Program:
        return program

    def compiler_options(self, plan: Plan, backend: targets.Backend, program: Program) -> Mapping[str, Any]:
        stays_on = plan.xla_remat or targets.relies_on_xla_remat(program.compiler_options)
        return {} if stays_on or not backend.remat_pass else {"xla_disable_hlo_passes": backend.remat_pass}

    def note(self, plan: Plan, estimator: Estimator) -> str:
        return (
            "No plan fitted without XLA's own rematerialization pass, so it is on, as under plain jax.jit. "
            "The time that it costs is not in the estimate."
        )
