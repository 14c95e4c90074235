"""Running plans and the untouched step, each compiled whole as a user's would be."""

import functools
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import check_jaxpr

import autofit
from autofit.rewrite import offloads
from programs import _jaxprs
from programs._build import NUMBERS, arrays, build
from programs._narrow import ROUNDED_TO
from programs._oracle import Observation, judge
from programs._program import Program

# Two copies of a value often agree by chance, and another input costs no compile.
_INPUTS = 3


class Outcome(NamedTuple):
    """Which of `CHANGES` a plan made, and which of `EXCUSES` its results needed."""

    changes: frozenset[str] = frozenset()
    excuses: frozenset[str] = frozenset()
    refused: bool = False


def _named(root, tree):
    return {root + jax.tree_util.keystr(path): np.asarray(x) for path, x in jax.tree.leaves_with_path(tree)}


def _observe(step, log, program, *inputs):
    log.clear()
    results, metric = jax.block_until_ready(step(*arrays(program, *inputs), *NUMBERS))
    jax.effects_barrier()
    training = _named("results", results) | _named("effects", [value for _, value in log])
    return Observation(training, _named("metric", metric), [tag for tag, _ in log])


def _apply(step, plan, args):
    """The step under `plan`, and the jaxpr that it runs."""
    applied = autofit.apply(step, plan)
    with _jaxprs.lowered_jaxprs() as jaxprs:
        applied.lower(*args)
    check_jaxpr(jaxprs[-1])
    return applied, jaxprs[-1]


def check(program: Program, plans: list[autofit.Plan]) -> list[Outcome]:
    """Asserts that each plan keeps its promise."""
    assert not jax.config.read("jax_disable_most_optimizations"), "That setting hides faults in rounding."
    log, outcomes = [], []
    bare = build(program, log)
    # Static numbers are what a bare step sees when it is called.
    static, donated = ("gain", "zero", "count") if program.bare else (), (0,) if program.optimizer else ()
    untouched = jax.jit(bare, static_argnames=static, donate_argnums=donated)
    step, args = bare if program.bare else untouched, (*arrays(program, 0), *NUMBERS)
    original = untouched.trace(*args).jaxpr.jaxpr
    for plan in plans:
        try:
            applied, rewritten = _apply(step, plan, args)
        except autofit.CannotSplitError:
            assert plan.microbatches > 1, "Only a split may be refused."
            outcomes.append(Outcome(refused=True))
            continue
        except autofit.InputError as error:
            is_ordered = any("Ordered" in type(effect).__name__ for effect in original.effects)
            if not (is_ordered and offloads(plan) and "ordered callback" in str(error)):
                raise
            outcomes.append(Outcome(refused=True))
            continue
        _jaxprs.assert_no_sum_is_narrower(original, rewritten)
        excuses = set()
        for seed in range(_INPUTS):
            got = _observe(applied, log, program, seed)
            excuses |= judge(program, plan, got, functools.partial(_observe, untouched, log, program, seed))
        if plan.bf16 and program.names().isdisjoint(ROUNDED_TO) and not _has_bf16_metric(program):
            _jaxprs.assert_only_storage_is_narrow(rewritten, plan.slabs > 1)
        rest = plan.replace(remat=None)
        if rest == autofit.Plan():
            without_remat = original
        else:
            without_remat = rewritten if rest == plan else _apply(step, rest, args)[1]
        slice_rows = -(-program.shape[0] // plan.microbatches)
        changes = _jaxprs.changes(original, without_remat, rewritten, slice_rows)
        outcomes.append(Outcome(frozenset(changes), frozenset(excuses)))
    return outcomes


def _has_bf16_metric(program):
    return program.metric is not None and "bf16" in program.metric.name
