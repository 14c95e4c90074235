"""Plans and techniques. A rewrite depends on the program and the plan alone. Internal."""

from autofit.rewrite import techniques  # Importing them registers them.
from autofit.rewrite._plan import (
    FORMAT_VERSION,
    Plan,
    check_format,
    in_use,
    offloads,
    placement_part,
    visible_part,
    without,
    without_placement,
)
from autofit.rewrite._rewriter import Rewriter, for_backend, rewrite
from autofit.rewrite._technique import (
    TECHNIQUES,
    Estimate,
    Estimator,
    Series,
    Stage,
    Technique,
    register,
)
