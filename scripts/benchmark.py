"""Measures autofit against what an expert would write by hand.

    python scripts/benchmark.py                                    # everything
    python scripts/benchmark.py --sections largest --models vit    # a part
    python scripts/benchmark.py --sections                         # print the saved tables

Memory comes from the H100, A100 and TPU compilers, which need no device. What needs a compiler that is
not installed is skipped. Times come from the attached device, which should be idle.
Rows are merged into the output file as they finish, so a run may be stopped or done in parts. The tables go
to stdout as Markdown, and progress to stderr.
"""

import argparse
import sys
import time
import traceback
from pathlib import Path

import jax
import platformdirs
from bench import (
    accumulation,
    attention,
    bf16,
    estimates,
    goals,
    large_models,
    largest_batch,
    long_context,
    many_cards,
    natural_gradient,
    overhead,
    published,
    rounding,
    scaling,
    search,
    sharding,
    step_time,
    vit_l16,
    volumes,
    waiting,
    ways_in,
)
from bench.compiling import HandCache
from bench.results import Results, markdown
from bench.settings import Settings, why_not
from bench.timing import pool_host_memory
from bench.workloads import LARGE

SECTIONS = {
    "largest": largest_batch.run,
    "policies": largest_batch.run_policies,
    "speed": step_time.run,
    "vit-l16": vit_l16.run,
    "repeated": vit_l16.run_repeated,
    "long-context": long_context.run,
    "sharding": sharding.run,
    "sequence": many_cards.run,
    "large-models": large_models.run,
    "offloading": large_models.run_offloading,
    "natural-gradient": natural_gradient.run,
    "volumes": volumes.run,
    "scaling": scaling.run,
    "overhead": overhead.run,
    "accumulation": accumulation.run,
    "bf16": bf16.run,
    "bf16-largest": bf16.run_largest,
    "published": published.run,
    "attention": attention.run,
    "rounding": rounding.run,
    "estimates": estimates.run,
    "search": search.run,
    "waiting": waiting.run,
    "ways-in": ways_in.run,
}
# These compile for no absent device, or only for those that a flag names. The rest need the GPU compiler.
_WITHOUT_CUDA = {
    "speed",
    "scaling",
    "overhead",
    "published",
    "attention",
    "rounding",
    "long-context",
    "sharding",
    "sequence",
    "large-models",
    "offloading",
}


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--sections", nargs="*", choices=SECTIONS, default=list(SECTIONS))
    add("--models", nargs="*", choices=LARGE, default=list(LARGE), help="for largest, speed and bf16")
    add(
        "--tpu-models",
        nargs="*",
        choices=LARGE,
        help="to compile for tpu-v5e (default: scanned, if among --models)",
    )
    add("--shard-targets", nargs="*", default=["h100:8"], metavar="TARGET", help="for sharding and sequence")
    add(
        "--long-targets",
        nargs="*",
        default=["h100"],
        metavar="TARGET",
        help="for long-context, large-models and offloading",
    )
    add("--long-rows", nargs="*", choices=long_context.CASES, default=list(long_context.CASES))
    add("--sequence-rows", nargs="*", choices=many_cards.CASES, default=list(many_cards.CASES))
    add("--rounds", type=int, default=12, help="timed rounds in each of two passes")
    add("--hand-only", action="store_true", help="measure only the hand recipes, which fills their cache")
    add(
        "--cache",
        type=Path,
        default=platformdirs.user_cache_path("autofit-benchmark"),
        help="for the hand recipes",
    )
    add("--output", type=Path, default=Path("benchmark.json"))
    flags = parser.parse_args()
    if flags.rounds < 1:
        parser.error("--rounds must be at least 1")
    if flags.tpu_models is None:
        flags.tpu_models = [model for model in flags.models if model == "scanned"]
    return flags


def can_compile(what: str, target: str) -> bool:
    """Says so if `what` must be skipped."""
    if reason := why_not(target):
        print(f"Skipped {what} for {target}: {reason}", file=sys.stderr)
    return reason is None


def main() -> int:
    flags = parse_flags()
    pool_host_memory()
    if "search" in flags.sections:
        jax.config.update("jax_num_cpu_devices", search.DEVICES)

    def with_compilers(targets: list[str], *sections: str) -> list[str]:
        asked = ", ".join(section for section in sections if section in flags.sections)
        return [target for target in targets if asked and can_compile(asked, target)]

    settings = Settings(
        flags.models,
        flags.tpu_models if flags.tpu_models and with_compilers(["tpu-v5e"], "largest") else [],
        flags.rounds,
        flags.hand_only,
        HandCache(flags.cache),
        with_compilers(flags.long_targets, "long-context", "large-models", "offloading"),
        with_compilers(flags.shard_targets, "sharding", "sequence"),
        flags.long_rows,
        flags.sequence_rows,
    )
    results, start, failed = Results(flags.output), time.monotonic(), []
    for section in flags.sections:
        if section not in _WITHOUT_CUDA and not can_compile(section, "h100"):
            continue
        try:
            for row in SECTIONS[section](settings):
                results.add(row)
                print(
                    f"{time.monotonic() - start:5.0f} s  {row.table}: {row.case} {row.figures}",
                    file=sys.stderr,
                )
        except Exception:  # The other sections take many minutes and are still worth having.
            traceback.print_exc()
            failed.append(section)

    tables = results.tables()
    for title, rows in {"Goals": goals.summary(tables), **tables}.items():
        if rows:
            print(markdown(title, rows))
    if failed:
        print(f"These sections did not finish: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
