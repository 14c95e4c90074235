"""Choosing a plan, and the largest size. The cost model proposes, and the compiler decides. Internal."""

from autofit.planner import _cache as cache
from autofit.planner._confirm import likeliest, rivals, tune
from autofit.planner._costing import Costing
from autofit.planner._explain import explain
from autofit.planner._frontier import BatchSearch
from autofit.planner._largest import MAX_SIZE, Size
from autofit.planner._maximize import Maximizer
from autofit.planner._options import Options
from autofit.planner._peers import Peers
from autofit.planner._prober import Prober, Progress, say_what_compiles
from autofit.planner._rates import record_time, time_factor
from autofit.planner._refusal import Refusal, least_probe
from autofit.planner._results import Breakdown, Explanation, Probe, Row, Weighed, sizes_in_words
from autofit.planner._settings import OBJECTIVES, SETTINGS, Objective, Placement, Precision, Settings
from autofit.planner._spare import spare_speed
from autofit.planner._step import TargetedStep
from autofit.planner.advice import KEYWORDS, Caller, Smaller, advised, faster_by_donation
