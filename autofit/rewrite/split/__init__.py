"""Exact gradient accumulation: the batch is split inside the step's graph.

    for rows in slices:                  # in a scan
        totals += reductions(batch[rows])
    return rest_of_the_step(totals)      # clipping, the optimizer, callbacks: once

The constants, such as the divisor of a mean, are still the full batch's, and so the result is too.
"""

from autofit.rewrite.split._choose import batch_labels
from autofit.rewrite.split._opaque import is_opaque, with_independent_rows
from autofit.rewrite.split._partials import COMBINE, WIDE, identity, is_narrow, is_widened, wide_params
from autofit.rewrite.split._resize import resized
from autofit.rewrite.split._rows import Rows
from autofit.rewrite.split._splitter import Splitter
