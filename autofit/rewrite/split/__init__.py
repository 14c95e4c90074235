"""Exact gradient accumulation: the batch is split inside the step's graph.

    for rows in slices:                  # in a scan
        totals += reductions(batch[rows])
    return rest_of_the_step(totals)      # clipping, the optimizer, callbacks: once

The constants, such as the divisor of a mean, are still the full batch's, and so the result is too.

`_prepare.py` rewrites what only seems to mix rows. `_sliceable.py` decides what may run on a slice,
`_passes.py` groups those nodes into passes, and `_slices.py` runs them. Slices have `ceil(rows / n)` rows, so
9 rows in 4 microbatches run as 3 slices of 3.

These run whole, beside what docs/exactness.md lists:

- diffrax's implicit solvers, and the forward solve of its `BacksolveAdjoint`.
- A Pallas call that holds several examples in a block, or is traced under `jax.set_mesh` on several devices
  outside a `shard_map`.
- cuDNN attention with `score_mod`, fp8 or paged sequences. So does its backward pass, if it gives the
  gradient of a bias that the batch shares, as JAX 0.10.2 does for a shared mask too.
- A batched or explicitly sharded `ragged_dot`, and experts inside a `shard_map` that spreads the rows over
  only some of its axes.

If several rows fail an `eqx.error_if`, the message may be another row's.
"""

from autofit.rewrite.split._choose import batch_labels
from autofit.rewrite.split._opaque import is_opaque, with_independent_rows
from autofit.rewrite.split._partials import COMBINE, WIDE, identity, is_narrow, is_widened, wide_params
from autofit.rewrite.split._resize import resized
from autofit.rewrite.split._rows import Rows
from autofit.rewrite.split._splitter import Splitter
