"""Choosing a plan, and the largest batch. The cost model proposes, and the compiler decides. Internal."""

from autofit.planner import _cache as cache
from autofit.planner._batch import MAX_BATCH, BatchSearch
from autofit.planner._costing import Costing
from autofit.planner._explain import explain
from autofit.planner._goal import PRECISIONS, Goal, Precision, check_placement, check_precision
from autofit.planner._peers import Peers
from autofit.planner._prober import Prober, Progress
from autofit.planner._propose import ranked
from autofit.planner._rates import record_time, time_factor
from autofit.planner._refusal import Refusal, least_probe, probes_of
from autofit.planner._results import Breakdown, Explanation, Probe, Row, sizes_in_words
from autofit.planner._search import Search, rivals
from autofit.planner._settings import Settings
from autofit.planner._size import MAX_SIZE, SizeSearch
from autofit.planner._step import TargetedStep
from autofit.planner._tune import estimate_only, tune
from autofit.planner.advice import KEYWORDS, Caller, Size, advised

__all__ = [
    "KEYWORDS",
    "MAX_BATCH",
    "MAX_SIZE",
    "PRECISIONS",
    "BatchSearch",
    "Breakdown",
    "Caller",
    "Costing",
    "Explanation",
    "Goal",
    "Peers",
    "Precision",
    "Probe",
    "Prober",
    "Progress",
    "Refusal",
    "Row",
    "Search",
    "Settings",
    "Size",
    "SizeSearch",
    "TargetedStep",
    "advised",
    "cache",
    "check_placement",
    "check_precision",
    "estimate_only",
    "explain",
    "least_probe",
    "probes_of",
    "ranked",
    "record_time",
    "rivals",
    "sizes_in_words",
    "time_factor",
    "tune",
]
