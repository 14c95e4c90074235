"""Running attention in a library's fused kernel, with no edit to the model.

`_find.py` finds it, by a test in `_identity.py` of what `_reading.py` reads off. `_masks.py` takes its masks
apart, and `_replace.py` writes the two nodes of `_calls.py` in its place. When those are lowered they call
one of `_libraries.py`, and `_rows.py` mends the rows that a kernel would get wrong.
"""

from autofit.rewrite.attention._calls import BACKWARD, FORWARD, call_of, calls, priced, with_shardings
from autofit.rewrite.attention._device import why_failed
from autofit.rewrite.attention._fuse import fused, has_candidates
from autofit.rewrite.attention._libraries import KERNELS
