"""Graph to graph. The result depends on the graph and the plan alone. Internal."""

from autofit.rewrite._convolutions import channels_last
from autofit.rewrite._rewriter import Rewriter, rewrite

__all__ = ["Rewriter", "channels_last", "rewrite"]
