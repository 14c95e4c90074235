"""What the compiles so far say of any plan's bytes. Every margin on an estimate comes from here.

Arguments and results are known, so the doubt lies in the working memory:

    compiled = estimate + (exp(error) - 1) * (working + a little of the rest)

The error has three parts: one that all plans of a step share, one that like plans share, and a plan's own.
That makes it a Gaussian process over plans. Its scale is uncertain too, so a surprise widens every interval
(Shah, Wilson and Ghahramani, 2014). The constants are rounded from a fit to 250 compiles of the models in
`scripts/bench/workloads.py`, for a CPU and an H100. `--sections estimates` checks them on other models.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
from scipy import special

from autofit.planner._options import Option
from autofit.rewrite import Plan, in_use

# The spread of each part of the error.
_SHARED, _ALIKE, _OWN = 0.06, 0.14, 0.02
# What two plans share falls by 1/e for each unit of distance. A technique that only one has, any other
# difference in their settings, and a factor of e in working memory or in microbatches are this far.
_PER_TRAIT, _PER_SETTING, _PER_SIZE, _PER_SPLIT = 0.2, 0.02, 0.5, 0.8
# Values that are made again leave gaps between XLA's buffers, so the error with remat has this mean.
_REMAT_ERROR = 0.08
# Where XLA's partitioner has a say, the spreads are wider by this factor.
_SHARDED = 1.3
# XLA's schedule can turn on a small change, so this share of plans go their own way whatever like ones did.
ERRATIC = 0.1
# How many compiles the spreads above are worth. The fewer, the heavier the tails.
_PRIOR_COMPILES = 5
# Scratch, code and copies of weights do not shrink with the working memory, but go with the arguments.
_DOUBTFUL_SHARE = 0.05
# However small the temporaries compile to, no plan is believed to take under this share of its estimate.
_LEAST_RATIO = 0.05


class Calibration:
    """`compiled` pairs estimates with the bytes that they compiled to."""

    def __init__(self, compiled: Sequence[tuple[Option, float]] = ()) -> None:
        self._seen = [option for option, _ in compiled]
        ratios = [1 + (size - option.bytes) / _doubtful(option) for option, size in compiled]
        self._errors = np.log(np.maximum(ratios, _LEAST_RATIO)) - [_expected(option) for option in self._seen]
        between = np.reshape([_covariance(a, b) for a in self._seen for b in self._seen], [len(compiled)] * 2)
        self._inverse = np.linalg.inv(between + _OWN**2 * np.eye(len(compiled)))
        self._freedom = _PRIOR_COMPILES + len(compiled)
        self._surprise = (_PRIOR_COMPILES + self._errors @ self._inverse @ self._errors) / self._freedom

    def bytes(self, option: Option, chance: float = 0.5) -> float:
        """What `option` compiles to at most, with that `chance`."""
        return option.bytes + (self._ratio(option, chance) - 1) * _doubtful(option)

    def chance(self, option: Option, budget: float) -> float:
        """That `option` compiles to at most `budget`."""
        if (ratio := 1 + (budget - option.bytes) / _doubtful(option)) <= 0:
            return 0.0
        mean, spread = self._error(option)
        learnt = special.stdtr(self._freedom, (math.log(ratio) - mean) / spread)
        blind = special.stdtr(
            _PRIOR_COMPILES, (math.log(ratio) - _expected(option)) / math.sqrt(_covariance(option, option))
        )
        return float(max(learnt, ERRATIC * blind))

    def room(self, option: Option, budget: float, chance: float) -> float:
        """The working memory with which a plan like `option` would fit, with that `chance`."""
        slack = _doubtful(option._replace(working=0))
        for _ in range(2):  # The error depends a little on the answer.
            room = (budget - option.fixed + slack) / self._ratio(option, chance) - slack
            option = option._replace(working=max(room, 0))
        return room

    def _ratio(self, option: Option, chance: float) -> float:
        mean, spread = self._error(option)
        return math.exp(mean + spread * special.stdtrit(self._freedom, chance))

    def _error(self, option: Option) -> tuple[float, float]:
        """Its mean and its spread."""
        shared = np.array([_covariance(option, seen) for seen in self._seen])
        weights = self._inverse @ shared
        variance = _covariance(option, option) + _OWN**2 - weights @ shared
        return _expected(option) + float(weights @ self._errors), math.sqrt(self._surprise * variance)


def _expected(option: Option) -> float:
    return _REMAT_ERROR if option.plan.remat else 0.0


def _doubtful(option: Option) -> float:
    return max(option.working + _DOUBTFUL_SHARE * option.fixed, 1)


def _covariance(a: Option, b: Option) -> float:
    in_size = abs(math.log(_doubtful(a) / _doubtful(b)))
    in_kind = _PER_TRAIT * len(_traits(a.plan) ^ _traits(b.plan)) + _PER_SETTING * (a.plan != b.plan)
    in_kind += _PER_SPLIT * abs(math.log(a.plan.microbatches / b.plan.microbatches))
    scale = math.prod(_SHARDED if option.devices > 1 else 1 for option in (a, b))
    return scale * (_SHARED**2 + _ALIKE**2 * math.exp(-in_kind)) * math.exp(-_PER_SIZE * in_size)


@functools.lru_cache
def _traits(plan: Plan) -> set[str]:
    """Its techniques. A setting with a name, such as a policy or a rung, counts as one more."""
    switches = (getattr(plan, technique.settings[0]) for technique in in_use(plan))
    return {*(technique.name for technique in in_use(plan)), *(s for s in switches if isinstance(s, str))}
