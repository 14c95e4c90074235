"""`autofit check`: which plan to compare with the untouched step, at which sizes, and the verdict."""

import argparse
import math
import pathlib
import shlex
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from autofit import api
from autofit._base.errors import CannotSplitError, DoesNotFitError
from autofit.api import Comparison, Difference, compare, opaque_calls
from autofit.cli._exit_codes import BROKEN_PROMISE, INCONCLUSIVE
from autofit.cli._progress import announce, progress
from autofit.config import Config, check_arguments_taken, check_batch_size
from autofit.report import table
from autofit.rewrite import Plan, in_use

# The fewest rows for each slice. One row cannot show that rows are mixed.
_LEAST_ROWS = 2
# A config is traced at this batch size, to see what its batch size must be a multiple of.
_ANY_BATCH_SIZE = 8
# From two rows in each slice to 1,024.
_GROWTH_WITH_NO_BATCH_SIZE = 512
# Attention's cost grows with the square of a length, and so may that of any size but the batch's.
_POWER_OF_OTHER_SIZES = 2


class _Trial(NamedTuple):
    """A plan, where it comes from, and the sizes that it is for."""

    plan: Plan
    origin: str
    batch_size: Any
    maximized: Mapping[str, int]


class _Sizes(NamedTuple):
    """`config` is to be run from `least` towards `largest` of the size `name`, which `words` lead up to."""

    config: Config
    least: int
    largest: int
    name: str = "batch"
    words: str = "batch size"
    power: int = 1


def run(flags: argparse.Namespace, sibling: pathlib.Path) -> tuple[str, int]:
    """The findings, and the exit code. `sibling` is where a tuned config would lie."""
    is_stored = not _gives_plan(flags) and not any(_search_settings(flags).values())
    # The tuned config goes first, as it has the arguments that the config is to run with.
    beside = [Config.load(sibling)] if is_stored and sibling.is_file() else []
    config = Config.load(flags.config)
    trial = _trial(flags, config, [config, *beside] if is_stored else [])
    plan, config = trial.plan, config.original
    independent = flags.independent_rows
    if independent is None:
        independent = plan.independent_rows or config.settings.get("independent_rows", False)
    plan = plan.replace(independent_rows=independent)
    sizes = _sizes(flags, config, trial)
    announce(f"Running {plan.describe()} and the untouched step, from {sizes.words} {sizes.least:,}")
    found = compare(sizes.config, plan, sizes.least, sizes.largest, sizes.power)
    check_arguments_taken()
    rows = [
        (
            d.name,
            f"{d.batch_size:,}",
            *(f"{number:.2e}" for number in (d.error, d.allowed, d.scale)),
            "DIFFERS" if not d.holds else "ok" if d.is_telling else "weak",
        )
        for d in found.differences
    ]
    where = f"{sizes.words} {' and at '.join(f'{size:,}' for size in found.sizes)}"
    title = f"{plan.describe()} ({trial.origin}) against the untouched step, run at {where}"
    text = table(title, ("output", f">{sizes.name}", ">difference", ">allowed", ">largest entry", ""), rows)
    on_rows, split = _test_independent_rows(sizes, plan, found) if independent else ("", found)
    if not (found.holds and split.holds):
        verdict, code = _verdict(found.differences, plan), BROKEN_PROMISE
    elif not in_use(plan) and not independent:
        verdict, code = "The plan is the untouched step, so it has no rewrite that could be wrong.", 0
    elif found.doubt and split.doubt:
        verdict, code = f"Inconclusive: this check could not have failed. {found.doubt}", INCONCLUSIVE
    else:
        verdict, code = _verdict(found.differences, plan), 0
    return f"{text}\n\n{verdict}\n{on_rows}".rstrip(), code


def _gives_plan(flags: argparse.Namespace) -> bool:
    return flags.microbatches is not None or flags.remat is not None or flags.bf16


def _search_settings(flags: argparse.Namespace) -> dict[str, Any]:
    return {
        name: getattr(flags, name) for name in ("budget", "target", "precision", "placement", "host_budget")
    }


def _trial(flags: argparse.Namespace, config: Config, maybe_tuned: Sequence[Config]) -> _Trial:
    if _gives_plan(flags):
        plan = Plan(1 if flags.microbatches is None else flags.microbatches, flags.remat, flags.bf16)
        return _Trial(plan, "as given", config.settings.get("batch_size"), config.original.sizes)
    for tuned in maybe_tuned:
        if isinstance(stored := getattr(tuned.module, "plan", None), Plan):
            batch_size = tuned.settings.get("batch_size")
            return _Trial(stored, f"from {tuned.path}", batch_size, tuned.original.sizes)
    settings = _search_settings(flags)
    try:
        with progress() as (show, _):
            report = api.search(
                config, **settings, independent_rows=flags.independent_rows, _progress=show, _frontier=False
            )
    except DoesNotFitError as error:
        message = f"{error}\n{_how_to_follow(flags)}"
        raise DoesNotFitError(message, error.least_bytes, error.budget_bytes, error.remedies) from None
    return _Trial(report.plan, "from a search", report.batch_size, report.maximized)


def _how_to_follow(flags: argparse.Namespace) -> str:
    """Remedies name the flags of `search`. This command lacks some, and its `--batch-size` is another."""
    search = ["autofit", "search", str(flags.config)]
    for name, value in _search_settings(flags).items():
        search += [f"--{name.replace('_', '-')}", value] if value else []
    if flags.independent_rows is not None:
        search.append("--independent-rows" if flags.independent_rows else "--no-independent-rows")
    search += ["FLAGS", "--", *flags.config_args] if flags.config_args else ["FLAGS"]
    return (
        "These flags are for `autofit search`. Run it with those of one remedy, and check what it writes:\n"
        f"  {shlex.join(search)}\n  {shlex.join(['autofit', 'check', str(flags.config)])}"
    )


def _sizes(flags: argparse.Namespace, config: Config, trial: _Trial) -> _Sizes:
    usual, slices = trial.batch_size, trial.plan.microbatches
    given = None if flags.batch_size is None else check_batch_size(flags.batch_size)
    if trial.maximized:
        ((name, found),), batch = trial.maximized.items(), given or usual
        # A batch with too few rows for the plan's slices is split along the other size.
        for_slices = _LEAST_ROWS * slices if slices > batch else 0
        least = min(max(config.default_size(name), for_slices), found)
        words = f"batch size {batch:,}, at {name}"
        return _Sizes(config.along(name, batch), least, found, name, words, _POWER_OF_OTHER_SIZES)
    if given:
        return _Sizes(config, given, given)
    multiple = math.lcm(
        config.batch_multiple(_ANY_BATCH_SIZE),
        (trial.plan.shard_devices or 0) // trial.plan.shard_sequence or 1,
    )
    least = _LEAST_ROWS * max(slices, 2) * multiple
    largest = usual if isinstance(usual, int) else _GROWTH_WITH_NO_BATCH_SIZE * least
    return _Sizes(config, check_batch_size(min(least, largest)), largest)


def _test_independent_rows(sizes: _Sizes, plan: Plan, found: Comparison) -> tuple[str, Comparison]:
    """What a split alone shows of `independent_rows`. Even a plan with none may be retuned into one."""
    calls = ", ".join(opaque_calls(sizes.config, sizes.least))
    if not calls:
        return "independent_rows has no effect: the step has no call that it speaks for.", found
    if plan.microbatches == 1 or not found.holds:
        split = Plan(max(plan.microbatches, 2), batch_axes=plan.batch_axes, independent_rows=True)
        try:
            found = compare(sizes.config, split, sizes.least, sizes.largest, sizes.power)
        except CannotSplitError as error:
            return f"independent_rows was not tested. {error}", found
    if found.holds and found.doubt:
        return f"independent_rows was not tested. {found.doubt}", found
    if found.holds:
        words = f"With independent_rows, a split gives the whole batch's results. It speaks for {calls}."
        return words, found
    return (
        "independent_rows does not hold: with it, a split changes the results. Look for what mixes the "
        f"examples in {calls}, or drop independent_rows."
    ), found


def _verdict(differences: list[Difference], plan: Plan) -> str:
    promise = (
        "close to the untouched step's, as bf16 allows"
        if plan.bf16
        else "the untouched step's, up to rounding"
    )
    if broken := sum(not d.holds for d in differences):
        return f"{broken} of {len(differences)} outputs are not {promise}."
    verdict = f"All {len(differences)} outputs are {promise}."
    if weak := sum(not d.is_telling for d in differences):
        verdict += (
            f"\nThat says little of the {weak} marked weak: they are all NaN, or within what is allowed "
            "of zero or of an input."
        )
    return verdict
