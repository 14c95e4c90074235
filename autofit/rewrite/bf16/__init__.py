"""Automatic mixed precision.

Products take bfloat16 and accumulate in float32. Everything else still computes in float32, but two kinds
of activation are stored in bfloat16: a product's result, and whatever waits for the backward pass.
Weight gradients, statistics and the optimizer are never rounded.
"""

from autofit.rewrite.bf16._narrower import Narrower
from autofit.rewrite.bf16._policy import Policy
