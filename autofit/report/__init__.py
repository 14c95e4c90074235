"""Results as text, JSON, HTML and a tuned config. Internal but for `Report`."""

from autofit.report._report import Report

__all__ = ["Report"]
