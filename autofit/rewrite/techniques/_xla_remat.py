"""XLA's own rematerialization pass, as the last resort.

On a GPU, plain `jax.jit` runs it once a step nears the size of the card. It ignores FLOPs, so a step can seem
to fit untouched while it pays more than any plan would, and autofit turns it off. But it reaches places that
no rewrite does, and a step that ran before must never be refused. So it is turned back on before a refusal.
"""

from collections.abc import Mapping
from typing import Any

from autofit import targets
from autofit._base.errors import InputError
from autofit.graph import Program
from autofit.rewrite._plan import Plan
from autofit.rewrite._technique import Technique, register


@register
class XlaRemat(Technique):
    name = "XLA's remat"
    order = 100
    defaults = {"xla_remat": False}
    choices = ({"xla_remat": True},)
    last_resort = True

    def apply(self, program: Program, plan: Plan) -> Program:
        return program

    def checked(self, settings: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(settings["xla_remat"], bool):
            raise InputError(f"xla_remat must be True or False, not {settings['xla_remat']!r}.")
        return settings

    def compiler_options(self, plan: Plan, backend: targets.Backend, program: Program) -> Mapping[str, Any]:
        stays_on = self.is_on(plan) or targets.relies_on_xla_remat(program.compiler_options)
        return {} if stays_on or not backend.remat_pass else {"xla_disable_hlo_passes": backend.remat_pass}

    def note(self, target: targets.Target) -> str:
        return (
            "No plan fitted without XLA's own rematerialization pass, so it is on, as under plain jax.jit. "
            "The time that it costs is not in the estimate."
        )
