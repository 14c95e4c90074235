"""Make a JAX training step fit in accelerator memory."""

from autofit._apply import apply
from autofit._errors import AutofitError, CannotSplitError, DoesNotFitError, InputError, TargetError
from autofit._fit import fit_memory
from autofit._plan import Plan
from autofit._version import __version__
from autofit.report import Report
