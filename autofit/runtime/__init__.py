"""One call of a fitted step: finding what runs it, moving its arguments, and running it. Internal."""

from autofit.runtime._choice import Choice, PlanSource, Request
from autofit.runtime._race import best_times, race
from autofit.runtime._wrapper import Wrapper
