"""What users call: `fit_memory`, `apply`, `init`, `search` and tuned configs."""

from autofit.api._apply import apply
from autofit.api._compare import Comparison, Difference, compare, opaque_calls
from autofit.api._fit import fit_memory
from autofit.api._init import init
from autofit.api._keras import fit_keras
from autofit.api._search import search
from autofit.api._tuned import load_tuned
from autofit.api._tunix import fit_tunix
