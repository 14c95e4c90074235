"""Checks random plans on random train steps against the untouched step, for as long as you like.

    python scripts/random_programs.py --count 2000 --seed 0 --jobs 2 --record programs.jsonl

Every step is compiled whole. Program `n` and its plans depend on `n` alone, so `--seed n --count 1` repeats
it. With `--record`, a run skips the programs that passed before, and tries the faulty ones again. The exit
code is 1 on any fault, or if too many plans were refused, changed nothing, or needed an excuse.

A mismatch is excused only if a few roundings of noise move the untouched step about as far, or if XLA gets
the untouched step itself wrong. What each plan changed is read from its type-checked jaxpr, which may add up
in no 16-bit type that the untouched step does not. A bf16 plan may be off by a tenth of an output's size, or
half where a gradient jumps.
"""

import argparse
import functools
import json
import multiprocessing
import pathlib
import sys
import time
import traceback
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import jax
from absl import logging

sys.path.insert(0, str(pathlib.Path(__file__).parents[1] / "tests"))

import programs

from autofit import Plan

Result = dict[str, Any]
# Neither JAX nor XLA gives back all that a compile takes, so a process checks this many programs and ends.
PROGRAMS_PER_PROCESS = 100
# For a program whose plans are all refused, so that it is still compiled and checked.
FALLBACK = Plan(remat="max")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--count", type=positive, default=2000, help="how many programs")
    parser.add_argument("--seed", type=int, default=0, help="the number of the first program")
    parser.add_argument("--plans", type=positive, default=1, help="how many plans for each program")
    parser.add_argument("--jobs", type=positive, default=1, help="how many programs to check at once")
    parser.add_argument("--record", type=pathlib.Path, help="a file of results, to resume from and add to")
    parser.add_argument("--compile-every", type=int, choices=[1], help="every program is compiled whole")
    return parser.parse_args()


def try_program(seed: int, plan_count: int) -> Result:
    logging.set_verbosity(logging.ERROR)
    program, plans = programs.draw(seed, plan_count)
    counts, start = Counter(programs=1, plans=plan_count), time.process_time()
    try:
        outcomes = programs.check(program, plans)
        if all(outcome.refused for outcome in outcomes):
            plans, counts["plans"] = [FALLBACK], plan_count + 1
            outcomes += programs.check(program, plans)
        counts += programs.tally(outcomes)
    except Exception as error:
        is_verdict = isinstance(error, AssertionError) and error.args
        why = f"{error}\n" if is_verdict else traceback.format_exc(-3)
        print(f"Program {seed}: {why}    check({program}, {plans})", file=sys.stderr, flush=True)
        counts["faults"] = 1
    seconds = time.process_time() - start
    return {"seed": seed, "drawn": plan_count, "jax": jax.__version__, "counts": counts, "seconds": seconds}


def try_programs(seeds: Sequence[int], plan_count: int, jobs: int) -> Iterator[Result]:
    """The results as they come."""
    attempt = functools.partial(try_program, plan_count=plan_count)
    for start in range(0, len(seeds), jobs * PROGRAMS_PER_PROCESS):
        pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
        try:
            waiting = {pool.submit(attempt, s): s for s in seeds[start : start + jobs * PROGRAMS_PER_PROCESS]}
            for future in as_completed(list(waiting)):
                yield future.result()
                del waiting[future]
        except BrokenProcessPool:
            suspects = sorted(waiting.values())[:jobs]
            sys.exit(f"A process died in one of the programs {suspects}. Try each with --seed N --count 1.")
        finally:
            pool.shutdown(cancel_futures=True)


def passed_before(record: pathlib.Path | None, plan_count: int) -> dict[int, Result]:
    lines = record.read_text().splitlines() if record and record.exists() else []
    latest = {r["seed"]: r for r in map(json.loads, lines) if r["jax"] == jax.__version__}
    return {
        seed: result
        for seed, result in latest.items()
        if "faults" not in result["counts"] and result.get("drawn") == plan_count
    }


def summary(results: Collection[Result]) -> tuple[str, bool]:
    """The run in words, and whether it passed."""
    total: Counter[str] = sum((Counter(result["counts"]) for result in results), Counter())
    seconds = sum(result["seconds"] for result in results) / len(results)
    over = programs.over_limits(total, total["plans"])
    lines = [
        f"JAX {jax.__version__}: {total['programs']} programs compiled whole, {total['plans']} plans, "
        f"{total['faults']} faults, {seconds:.2f} s of processor time for each program",
        "Plans that changed the step: " + ", ".join(f"{name} {total[name]}" for name in programs.CHANGES),
        *(
            f"Plans {name}: {total[name]} ({total[name] / total['plans']:.1%}, at most {share:.0%})"
            + ": TOO MANY" * (name in over)
            for name, share in programs.LIMITS.items()
        ),
    ]
    return "\n".join(lines), not over and not total["faults"]


def main() -> int:
    arguments = parse_arguments()
    seeds = range(arguments.seed, arguments.seed + arguments.count)
    known = passed_before(arguments.record, arguments.plans)
    results = [known[seed] for seed in seeds if seed in known]
    for result in try_programs([s for s in seeds if s not in known], arguments.plans, arguments.jobs):
        results.append(result)
        if arguments.record:
            with arguments.record.open("a") as file:
                print(json.dumps(result), file=file)
    text, passed = summary(results)
    print(text)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
