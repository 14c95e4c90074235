"""Routed experts: tokens that are sorted by expert and put back are independent, and so can be split."""

from autofit.rewrite.split.experts._routing import unsorted
