"""A step as a graph: tracing it, following data through it, and running it. Internal.

Values, nodes and graphs never change, so rewrites share them and each analysis is kept with its graph. A rule
in `regions/` says how a loop's or a branch's outer values meet its inner ones. `_flow.py` follows data across
those links to a fixpoint, so an analysis speaks only of plain primitives.
"""

from autofit.graph import axes, kinds, regions
from autofit.graph._choices import choices
from autofit.graph._equinox import LOCKSTEP, analogue, only_raises
from autofit.graph._evaluate import Env, Evaluator, read
from autofit.graph._fingerprint import fingerprint
from autofit.graph._flow import closure, flow, links
from autofit.graph._ir import BARRIER, OVERWRITE, Const, Graph, MeshAxis, Node, Var, is_read, pick, remembered
from autofit.graph._meshes import ManualAxes, MeshMap, OtherDevices
from autofit.graph._order import in_order
from autofit.graph._placement import concrete_meshes, is_on_host, meshes, named_shardings, place, sharding_of
from autofit.graph._program import Argument, Program
from autofit.graph._prune import prune, restrict
from autofit.graph._quantized import dequantized, is_quantized
from autofit.graph._roles import Role, Roles, roles
from autofit.graph._source import (
    Phase,
    holds_gradient,
    is_fallback,
    is_tiled,
    module_path,
    phase,
    source_line,
)
from autofit.graph._state import successors
from autofit.graph._ties import (
    Tie,
    isolate_ties,
    single_copies,
    spanning_ties,
    store_sources,
    tied_values,
    ties,
    with_ties_afresh,
)
from autofit.graph._tracing import from_jaxpr, inner_graphs, trace
from autofit.graph._visits import (
    NEAR,
    Visit,
    kernels_before,
    stepped_values,
    uses_host,
    visits,
    where_it_lies,
)
