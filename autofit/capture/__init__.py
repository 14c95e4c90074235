"""From a user's step and its arguments to a graph, and back. Internal."""

from autofit.capture._abstract import abstract_arguments
from autofit.capture._arguments import Call, abstract
from autofit.capture._captured import Captured, capture
from autofit.capture._lowered import with_signature
from autofit.capture._step import Step

__all__ = ["Call", "Captured", "Step", "abstract", "abstract_arguments", "capture", "with_signature"]
