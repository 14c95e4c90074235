"""Rematerialization: dropping values after the forward pass, and making them again when needed.

`_blocks.py` cuts the forward pass into blocks, `_cut.py` gives each its options for what to keep, `_chain.py`
picks among those, and `_reruns.py` writes the reruns. `_loops.py` and `_nesting.py` do the same across a
differentiated loop, and `_limit.py` takes the cheapest combination that meets the limit.

A loop, a branch or a `shard_map` that is repeated whole repeats its choices too, as under `jax.checkpoint`.
All of its residuals then come from the second run.
"""

from autofit.rewrite.remat._dequantize import dequantized_late, with_dequantizing_held
from autofit.rewrite.remat._limit import best_within
from autofit.rewrite.remat._loops import recompute_bodies, stacked_bytes
from autofit.rewrite.remat._policies import NAMES, by_name
