"""From a user's step and its arguments to a graph, and back. Internal."""

from autofit.capture._abstract import abstract_arguments
from autofit.capture._arguments import Call, abstract
from autofit.capture._arrangement import Arrangement
from autofit.capture._as_placed import has_devices, takes_as_placed
from autofit.capture._bare import trace_checked
from autofit.capture._captured import Captured, capture, from_trace
from autofit.capture._devices import Placements
from autofit.capture._lowered import result_types, traced_with_signature, with_signature
from autofit.capture._lowering import Lowering
from autofit.capture._numpy import NumpyPart
from autofit.capture._order import KeyOrder
from autofit.capture._runner import Runner
from autofit.capture._step import Step
from autofit.capture._template import Template
from autofit.capture._trace import Results, Trace, trace
