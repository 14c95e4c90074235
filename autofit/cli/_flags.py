"""The commands and their flags."""

import argparse
import itertools
import pathlib
import re
from collections.abc import Sequence
from typing import NoReturn

from absl.flags import argparse_flags

from autofit._version import __version__
from autofit.cli import _commands


def _number_or_text(text: str) -> int | float | str:
    """Whatever is not a number is passed on, to be accepted or refused with its own message."""
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return text


def _names(text: str) -> tuple[int | float | str, ...]:
    return tuple(_number_or_text(name.strip()) for name in text.split(","))


class _Parser(argparse_flags.ArgumentParser):
    def __init__(self, **options: object) -> None:
        super().__init__(inherited_absl_flags=None, **options)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # So that "-1GiB" is a value, and not a flag.

    def error(self, message: str) -> NoReturn:
        hint = ". A config's own arguments go after --" if message.startswith("unrecognized") else ""
        super().error(message + hint)


def _add_config(command: argparse.ArgumentParser, meaning: str) -> None:
    command.add_argument("config", type=pathlib.Path, help=meaning).required = False  # It may follow `--`.
    command.epilog = "Arguments after -- go to the config."


def _add_independent_rows(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--independent-rows",
        action=argparse.BooleanOptionalAction,
        help="your word that callbacks and foreign calls treat examples independently",
    )


def _add_planning_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    _add_config(command, "a Python file with train_step and example_args(batch_size)")
    add("--budget", help='memory per device: "80GiB", "80 GB", "90%%" or "auto"')
    add("--target", help='"auto", "cpu", or a name from `autofit targets`, with a count if need be: "h100:8"')
    add(
        "--batch-size",
        "--batch_size",
        type=_number_or_text,
        metavar="N|max",
        help="default: the config's, else max",
    )
    add("--precision", metavar="P", help='"exact" (the default), "allow-bf16" or "bf16"')
    add(
        "--placement", metavar="P", help='"keep" (the default), "allow-shard", "allow-offload" or "allow-any"'
    )
    add("--host-budget", metavar="SIZE", help="pinned host memory per process, spelt like --budget")
    add("--reserve", metavar="SIZE", help="memory to leave free for everything but this step")
    add("--donate", type=_names, metavar="ARGS", help='further arguments to donate, as in "params,opt_state"')
    _add_independent_rows(command)
    add(
        "--kernels", action=argparse.BooleanOptionalAction, help="whether attention may run in a fused kernel"
    )
    add("--objective", help='"fit" (the default), or "throughput" for the fastest plan even if the step fits')
    add("--mem-fraction", type=float, metavar="F", help="the share of a GPU that JAX's pool will have (0.75)")
    add("--maximize", metavar="NAME", help='an integer keyword of example_args to maximise, such as "length"')
    add(
        "--max-slowdown",
        type=float,
        metavar="X",
        help="the most time to pay for a larger size (1.5 for the batch, else no limit)",
    )
    add("--html", type=pathlib.Path, metavar="FILE", help="also write the report as one page")
    add(
        "--force", action="store_true", help="overwrite files that autofit did not write, or that were edited"
    )


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """What follows `--` is the config's, unless the config's own path is still to come."""
    root, own = _parser(), list(itertools.takewhile("--".__ne__, argv))
    flags = root.parse_args(own)
    flags.config_args = rest = list(argv[len(own) + 1 :])
    if "config" not in flags:
        if rest:
            root.error(f"{own[0]} runs no config, so it takes nothing after --")
    elif flags.config is None:
        if not rest:
            root.error(f"{own[0]} needs a config: a Python file with train_step and example_args")
        flags.config = pathlib.Path(rest.pop(0))
    return flags


def _parser() -> argparse.ArgumentParser:
    root = _Parser(prog="autofit", description="Make a JAX training step fit in accelerator memory.")
    root.add_argument("--version", action="version", version=f"autofit {__version__}")
    commands = root.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str) -> argparse.ArgumentParser:
        function = getattr(_commands, name)
        found = commands.add_parser(name, help=function.__doc__, description=function.__doc__)
        found.set_defaults(command=function)
        return found

    search = command("search")
    _add_planning_flags(search)
    search.add_argument("--measure", action="store_true", help="time the best few on the attached device")
    search.add_argument("-o", "--output", type=pathlib.Path, metavar="FILE", help="default: CONFIG_tuned.py")
    search.add_argument("--json", action="store_true", help="print one JSON object")

    _add_planning_flags(command("explain"))

    check = command("check")
    _add_config(check, "a config, or a tuned config")
    add = check.add_argument
    add(
        "--batch-size",
        "--batch_size",
        type=_number_or_text,
        metavar="N",
        help="default: the smallest that will do, and then the config's or as near as is cheap",
    )
    add("--microbatches", type=int, metavar="N", help="check this plan, and not the tuned one")
    add("--remat", type=_number_or_text, metavar="SETTING", help="likewise")
    add("--bf16", action="store_true", help="likewise")
    add("--budget", help="search within this first, and check that plan and not the tuned one")
    add("--target", help="likewise")
    add("--precision", metavar="P", help="likewise")
    add("--placement", metavar="P", help="likewise")
    add("--host-budget", metavar="SIZE", help="likewise")
    _add_independent_rows(check)

    command("targets").add_argument(
        "--mem-fraction", type=float, metavar="F", help="the share of a GPU in JAX's pool"
    )
    command("doctor")
    return root
