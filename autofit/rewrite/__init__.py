"""Plans and techniques. A rewrite depends on the program and the plan alone. Internal."""

from autofit.rewrite import techniques  # Importing them registers them.
from autofit.rewrite._plan import (
    FORMAT_VERSION,
    Plan,
    batch_multiple,
    check_format,
    in_use,
    offloads,
    placement_part,
    precision_part,
    visible_part,
    without_placement,
)
from autofit.rewrite._rewriter import Rewriter, for_backend, rewrite
from autofit.rewrite._technique import (
    TECHNIQUES,
    Change,
    Estimate,
    Estimator,
    Placement,
    Room,
    Technique,
    register,
)

__all__ = [
    "FORMAT_VERSION",
    "TECHNIQUES",
    "Change",
    "Estimate",
    "Estimator",
    "Placement",
    "Plan",
    "Rewriter",
    "Room",
    "Technique",
    "batch_multiple",
    "check_format",
    "for_backend",
    "in_use",
    "offloads",
    "placement_part",
    "precision_part",
    "register",
    "rewrite",
    "visible_part",
    "without_placement",
]
