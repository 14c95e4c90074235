"""Deciding whether a plan's results are the untouched step's.

Results within the tolerance pass. Others are a fault unless the untouched step itself shows why, and each
such excuse is counted:

- "sensitive": a few roundings of noise on the same inputs move that output about as far. So it is with an
  input within rounding of a tie, which either side may fall on, and with a sum that nearly cancels.
- "miscompiled": the compiled untouched step is about as far from its own result a primitive at a time. XLA
  also duplicates values, so it can break a comparison with no help from autofit.

A NaN or an infinity where the untouched step has a number is never put down to sensitivity.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from programs._kinked import EDGES, KINKED
from programs._narrow import ROUNDED_TO
from programs._volumes import KINKED_VOLUMES

EXCUSES = ("sensitive", "miscompiled")
# The share of an array's largest entry that any entry may be off by, and what is too small to matter.
_EXACT, _NEGLIGIBLE = 2e-5, 5e-7
# The share of an array's norm that a bf16 plan may be off by, and the same where gradients jump.
_BF16_PLAN, _KINKED_BF16_PLAN = 0.1, 0.5
# The same for an exact plan on a step with narrow layers, in units of their precision.
_NARROW_ROUNDINGS = 4
# Noise is several times what a plan's rounding could be, so that some run crosses any tie that the plan did.
_FLOAT32_NOISE, _NOISY_RUNS = 2.0**-21, 20
_MARGIN = 3


class Observation(NamedTuple):
    """One call's results by name, and the tags of its effects in order."""

    training: dict[str, np.ndarray]
    metric: dict[str, np.ndarray]
    effects: list[str]


def _differences(a, b):
    """Zero where both have the same NaN or infinity, and infinite where only one has."""
    a, b = np.float64(a), np.float64(b)
    with np.errstate(invalid="ignore"):
        differences = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.abs(a - b))
    return np.where(np.isnan(differences), np.inf, differences)


def _finite(a):
    return np.nan_to_num(np.float64(a), posinf=0, neginf=0)


def _entrywise(want, got):
    """Each array's worst entry, in units of the tolerance. Integers that differ are always over it."""

    def allowed(a):
        return _NEGLIGIBLE + _EXACT * np.abs(_finite(a)).max() * jnp.issubdtype(a.dtype, jnp.inexact)

    return {name: _differences(a, got[name]).max() / allowed(a) for name, a in want.items()}


def _normwise(tolerance):
    """Each array's error in units of `tolerance` times its own norm, or a tenth of the largest one's."""

    def norm(a):
        return np.sqrt(np.mean(a**2))

    def errors(want, got):
        norms = {name: norm(_finite(a)) for name, a in want.items()}
        floor = max(max(norms.values()) / 10, 1e-6)
        return {n: norm(_differences(a, got[n])) / max(norms[n], floor) / tolerance for n, a in want.items()}

    return errors


class _Standard(NamedTuple):
    """How to measure errors, so that 1 is the most allowed, and how much noise stands for rounding."""

    errors: Callable
    noise: float


def _standard(program, plan):
    names = program.names()
    precision = max((float(jnp.finfo(ROUNDED_TO[name]).eps) for name in names & set(ROUNDED_TO)), default=0)
    if plan.bf16:
        jumping = {*KINKED, *EDGES, *KINKED_VOLUMES, "wide maximum"}
        kinked = program.loss in ("pooled", "best logit") or names & jumping
        return _Standard(_normwise(_KINKED_BF16_PLAN if kinked else _BF16_PLAN), 2.0**-8)
    if precision:
        return _Standard(_normwise(_NARROW_ROUNDINGS * precision), precision / 2)
    return _Standard(_entrywise, _FLOAT32_NOISE)


def judge(program, plan, got: Observation, untouched: Callable[..., Observation]) -> set[str]:
    """Asserts that `got` keeps the plan's promise, and returns which of `EXCUSES` that took.

    `untouched(noise, noise_seed)` runs the untouched step on the same inputs.
    """
    want, excuses = untouched(), set()
    assert got.effects == want.effects, "The effects differ."
    standards = {"training": _standard(program, plan), "metric": _Standard(_entrywise, _FLOAT32_NOISE)}
    for part, standard in standards.items():
        a, b = getattr(want, part), getattr(got, part)
        types = [{name: (x.shape, x.dtype) for name, x in arrays.items()} for arrays in (a, b)]
        assert types[0] == types[1], "The results' types differ."
        if over := {name: error for name, error in standard.errors(a, b).items() if error > 1}:
            excuses.add(
                _excuse(over, a, standard, lambda *noise, part=part: getattr(untouched(*noise), part))
            )
    return excuses


def _excuse(over, want, standard, untouched):
    for seed in range(_NOISY_RUNS):
        moved = standard.errors(want, untouched(standard.noise, seed))
        over = {name: error for name, error in over.items() if not error <= _MARGIN * moved[name] < np.inf}
        if not over:
            return "sensitive"
    with jax.disable_jit():
        moved = standard.errors(want, untouched())
    over = {name: error for name, error in over.items() if error > _MARGIN * moved[name]}
    if over:
        name = max(over, key=over.get)
        raise AssertionError(f"{name} is off by {over[name]:.3g} times the tolerance.")
    return "miscompiled"
