"""Making wide values a tile at a time.

Attention scores, logits and Gram matrices are many times larger than anything that goes into or comes out of
them. None is stored. Each run of work that reads one becomes a loop, which makes it again from narrow values:

    for rows in tiles:                        # in a scan
        scores = q[rows] @ k.T
        out[rows] = softmax(scores) @ v

The backward pass gets a loop of its own, as in FlashAttention. `_find.py` says which values are wide,
`_regions.py` what each loop holds, and `_loop.py` picks its axes. The loop itself is a split, like a batch's.
`_jacobians.py` finds per-example gradients, whose products need tiles on both sides: see `_pairs.py`.
"""

from autofit.rewrite.tiles._blanks import with_blanks_late
from autofit.rewrite.tiles._find import ATTENTION, HIDDEN, KINDS, OTHER, PER_EXAMPLE
from autofit.rewrite.tiles._sizes import Sizes, counts_for, rooms_for_counts
from autofit.rewrite.tiles._step import tiled, tilings, wide_values
