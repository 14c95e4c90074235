"""Automatic mixed precision.

Products take bfloat16 and accumulate in float32. Everything else still computes in float32, but two kinds
of activation are stored in bfloat16: a product's result, and whatever waits for the backward pass.
Weight gradients, statistics and the optimizer are never rounded.

Outer products stay in float32, and so does what a custom rule or a checkpoint feeds to `exp`, `log` or `==`
on the way back. Products in `ragged_dot` are left alone, as are those in a `while_loop` whose test depends on
one of them, or that lies in a backward pass. On a GPU a convolution's result, a kernel's gradient included,
is rounded to bfloat16 once, after its float32 sum.
"""

from autofit.rewrite.bf16._narrower import Narrower
from autofit.rewrite.bf16._policy import Policy
