"""Checks random plans on random train steps against the untouched step, for as long as you like.

    python scripts/random_programs.py --count 2000 --seed 0 --record programs.jsonl

Program `n` and its plans depend on `n` alone, so `--seed n --count 1` repeats it. With `--record`, a run
skips the programs that passed before, and tries the faulty ones again. The exit code is 1 on any fault.
"""

import argparse
import json
import pathlib
import random
import sys
import traceback
from collections import Counter
from collections.abc import Collection
from typing import Any

import jax

sys.path.insert(0, str(pathlib.Path(__file__).parents[1] / "tests"))

import programs

Result = dict[str, Any]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--count", type=int, default=2000, help="how many programs")
    parser.add_argument("--seed", type=int, default=0, help="the number of the first program")
    parser.add_argument("--plans", type=int, default=2, help="how many plans for each program")
    parser.add_argument(
        "--compile-every",
        type=int,
        default=20,
        metavar="N",
        help="compile every Nth program whole, and run the others a primitive at a time, which is faster",
    )
    parser.add_argument("--record", type=pathlib.Path, help="a file of results, to resume from and add to")
    return parser.parse_args()


def try_program(seed: int, plan_count: int, compiled: bool) -> Result:
    rng = random.Random(seed)
    program = programs.draw_program(rng)
    plans = [programs.draw_plan(rng) for _ in range(plan_count)]
    counts = Counter(programs=1, plans=plan_count, compiled=int(compiled))
    try:
        for changes in programs.check(program, plans, compiled):
            counts.update(["refusals"] if changes is None else changes)
    except Exception:
        print(f"Program {seed}: {program}\n{plans}\n{traceback.format_exc()}", file=sys.stderr, flush=True)
        counts["faults"] = 1
    return {"seed": seed, "jax": jax.__version__, "counts": counts}


def passed_before(record: pathlib.Path | None) -> dict[int, Result]:
    lines = record.read_text().splitlines() if record and record.exists() else []
    latest = {r["seed"]: r for r in map(json.loads, lines) if r["jax"] == jax.__version__}
    return {seed: result for seed, result in latest.items() if "faults" not in result["counts"]}


def summary(results: Collection[Result]) -> str:
    total: Counter[str] = sum((Counter(result["counts"]) for result in results), Counter())
    changes = ", ".join(f"{name} {total[name]}" for name in programs.CHANGES)
    return (
        f"JAX {jax.__version__}: {total['programs']} programs ({total['compiled']} compiled whole), "
        f"{total['plans']} plans, {total['refusals']} refusals, {total['faults']} faults\n"
        f"Plans that changed the step: {changes}"
    )


def main() -> int:
    arguments = parse_arguments()
    jax.config.update("jax_disable_most_optimizations", True)
    known, results = passed_before(arguments.record), []
    for seed in range(arguments.seed, arguments.seed + arguments.count):
        result = known.get(seed) or try_program(seed, arguments.plans, seed % arguments.compile_every == 0)
        results.append(result)
        if arguments.record and seed not in known:
            with arguments.record.open("a") as file:
                print(json.dumps(result), file=file)
    print(summary(results))
    return int(any("faults" in result["counts"] for result in results))


if __name__ == "__main__":
    sys.exit(main())
