"""Along which axes each primitive treats rows independently.

A rule lists a primitive's *factors*. A factor names one dimension of some operands and results, such
that running the primitive on a slice of those operands (and the whole of the others) gives that slice
of the results. A factor with `reduce` has no result dimension: the slices' results combine to the whole.
A dimension in no factor mixes rows, and so does every dimension of a primitive that has no rule.
`why_whole` says why one has none.
"""

from autofit.graph.axes import _arrays, _collectives, _cudnn, _linalg, _random  # They fill `RULES`.
from autofit.graph.axes._follow import REGROUPING, SHIFTS, Axis, NodeAxes, Slicing, follow, shifted
from autofit.graph.axes._pallas import grid_factors
from autofit.graph.axes._reasons import REASONS, held_whole, why_whole
from autofit.graph.axes._stencils import STENCILS, Reach, Stencil, stencil
from autofit.graph.axes._table import ADDENDS, RULES, Factor, Rule, rule
