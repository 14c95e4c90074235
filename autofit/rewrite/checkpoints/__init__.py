"""Dropping the step's own checkpoints, so that remat can be solved afresh. Internal."""

from autofit.rewrite.checkpoints._drop import without_checkpoints
from autofit.rewrite.checkpoints._numbers import has_checkpoints
