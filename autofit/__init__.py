"""Make a JAX training step fit in accelerator memory, without editing it."""

from autofit._apply import apply
from autofit._errors import AutofitError, CannotSplitError, DoesNotFitError, InputError, TargetError
from autofit._fit import fit_memory
from autofit._init import init
from autofit._plan import Plan
from autofit._search import search
from autofit._tuned import load_tuned
from autofit._version import __version__
from autofit.report import Report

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
    "fit_memory",
    "init",
    "load_tuned",
    "search",
]
