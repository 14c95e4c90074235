"""Rematerialization: dropping values after the forward pass, and making them again when needed."""

from autofit.rewrite.remat._dequantize import dequantized_late, with_dequantizing_held
from autofit.rewrite.remat._limit import best_within
from autofit.rewrite.remat._loops import recompute_bodies, stacked_bytes
from autofit.rewrite.remat._policies import NAMES, by_name
