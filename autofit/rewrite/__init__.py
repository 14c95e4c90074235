"""Graph to graph. The result depends on the graph and the plan alone. Internal."""

from autofit.rewrite._backends import for_backend
from autofit.rewrite._rewriter import Rewriter, rewrite

__all__ = ["Rewriter", "for_backend", "rewrite"]
