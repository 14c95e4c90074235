"""Making wide values a tile at a time.

Attention scores, logits and Gram matrices are many times larger than anything that goes into or comes out of
them. None is stored. Each run of work that reads one becomes a loop, which makes it again from narrow values:

    for rows in tiles:                        # in a scan
        scores = q[rows] @ k.T
        out[rows] = softmax(scores) @ v

The backward pass gets a loop of its own, as in FlashAttention. `_find.py` says which values are wide,
`_regions.py` what each loop holds, and `_loop.py` picks its axes. The loop itself is a split, like a batch's.
`_jacobians.py` finds per-example gradients, whose products need tiles on both sides: see `_pairs.py`.

These are held whole, beside what docs/exactness.md lists:

- A value that a primitive with no rule reads, one whose sort order both passes need, one under dropout with
  `rbg` keys, and scores that are not three times the size of a mask that is an argument.
- Logits with a gradient from two shifts, if noise is added after a shift, or if the two meet in a tie, as in
  `optax.kl_divergence` between neighbouring tokens. The gradient of `logits[:, 1:].max()` leaves one buffer
  of their size, if they are read in several ways.
- A teacher's logits that are an argument, with all of their size that follows from them.
- `J @ J.T` itself. So is a `J` that a loop or a collective makes or reads, as in conjugate gradients, one
  that is differentiated again, and one whose leaves are all under three times the step's largest argument.
"""

from autofit.rewrite.tiles._blanks import with_blanks_late
from autofit.rewrite.tiles._find import ATTENTION, HIDDEN, KINDS, OTHER, PER_EXAMPLE
from autofit.rewrite.tiles._sizes import Sizes, counts_for, rooms_for_counts
from autofit.rewrite.tiles._step import tiled, tilings, wide_values
from autofit.rewrite.tiles._sums import with_sums_in_turn
