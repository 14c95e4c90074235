"""Make a JAX training step fit in accelerator memory, without editing it."""

import importlib
from typing import TYPE_CHECKING, Any

from autofit._base.errors import AutofitError, CannotSplitError, DoesNotFitError, InputError, TargetError
from autofit._version import __version__

if TYPE_CHECKING:
    from autofit.api import apply, fit_keras, fit_memory, fit_tunix, init, load_tuned, search
    from autofit.report import Report
    from autofit.rewrite import Plan
else:

    def __getattr__(name: str) -> Any:
        """Imports JAX at first use: the command must set up its process before JAX loads."""
        if name not in __all__:
            raise AttributeError(f"module 'autofit' has no attribute {name!r}")
        home = {"Plan": "rewrite", "Report": "report"}.get(name, "api")
        globals()[name] = getattr(importlib.import_module(f"autofit.{home}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "AutofitError",
    "CannotSplitError",
    "DoesNotFitError",
    "InputError",
    "Plan",
    "Report",
    "TargetError",
    "__version__",
    "apply",
    "fit_keras",
    "fit_memory",
    "fit_tunix",
    "init",
    "load_tuned",
    "search",
]
