"""XLA's flags as the user set them, and compiler options that leave them standing.

A flag comes from the environment and holds for the whole process. A compiler option of the same name
holds for one program, and replaces the flag's value whole, even where that is a list. libtpu has flags
of its own in `LIBTPU_INIT_ARGS`, but it refuses these there.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

_DISABLED_PASSES = "xla_disable_hlo_passes"
_REMAT_PASS = "rematerialization"

# The grammar of `xla/parse_flags_from_env.cc`. It is not the shell's: quotes count only straight after
# the `=`, and a backslash only within double quotes.
_FLAG = re.compile(
    r"""\s*-+(?P<name>[\w-]+)(?:=(?:"(?P<double>(?:\\.|[^"])*)"?|'(?P<single>[^']*)'?|(?P<bare>\S*)))?""",
    re.DOTALL,
)


def flag_values(name: str) -> list[str]:
    """Returns every value that `XLA_FLAGS` gives a flag, in order. A flag with no value is "true"."""
    text = os.environ.get("XLA_FLAGS", "")
    if os.path.isfile(text):  # The variable may name a file of flags.
        text = Path(text).read_text()
    values, position = [], 0
    while flag := _FLAG.match(text, position):  # Like XLA, stop at the first word that is not a flag.
        position = flag.end()
        if flag["name"] != name:
            continue
        if flag["double"] is not None:
            values.append(re.sub(r"(?s)\\(.)", r"\1", flag["double"]))
        else:
            values.append(next(text for text in (flag["single"], flag["bare"], "true") if text is not None))
    return values


def flag_value(name: str) -> str | None:
    """Returns the value that `XLA_FLAGS` gives a flag, which is the last if it gives several."""
    return next(reversed(flag_values(name)), None)


def is_true(value: object) -> bool:
    """Returns whether XLA reads a flag, an option or an environment variable as on."""
    return str(value).lower() in ("true", "1")


def merged_options(*options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns one set of compiler options, in which later ones win but no disabled pass comes back on.

    If any of them disables passes, the result disables all of those, and the ones that `XLA_FLAGS`
    and JAX's configuration disable, which the option would otherwise replace.
    """
    merged = {name: value for mapping in options for name, value in mapping.items()}
    if _DISABLED_PASSES in merged:
        merged[_DISABLED_PASSES] = ",".join(_disabled_passes(*options))
    return merged


def unless_flagged(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of `options` that the user has not set in `XLA_FLAGS`."""
    return {name: value for name, value in options.items() if flag_value(name) is None}


def relies_on_xla_remat(options: Mapping[str, Any]) -> bool:
    """Returns whether the user's settings need XLA's own rematerialization pass to be left on.

    Args:
      options: The user's compiler options. Where they are silent, `XLA_FLAGS` and JAX's configuration count.
    """

    def setting(name: str) -> Any:
        return options.get(name, jax.config.values.get(f"jax_{name}", flag_value(name)))

    if setting("xla_enable_hlo_passes_only"):  # XLA aborts if passes are also disabled by name.
        return True
    if _REMAT_PASS in _disabled_passes(options):
        return False
    level = setting("memory_fitting_level")
    return (
        # This is the pass that does the offloading.
        is_true(setting("xla_gpu_enable_host_memory_offloading"))
        # This scales the limit that the pass works to.
        or setting("xla_gpu_memory_limit_slop_factor") is not None
        # These ask the compiler to try harder than its default, O2 or 0, to make the program fit.
        or getattr(level, "name", level) == "O3"
        or float(setting("memory_fitting_effort") or 0) > 0
    )


def compile_rounds(platform: str, processes: int) -> list[dict[str, Any]]:
    """Returns the further options of each compile that a candidate goes through. Only the last may run.

    The processes of a GPU job each time a share of the kernels, and wait for the others' results. One that
    runs out of memory never sends its own, so a candidate is first tried with each timing them all. But they
    may then pick other kernels, and so issue their collectives in other orders. In the last round they share
    their picks, which replace each process's own.
    """
    return [{"xla_gpu_shard_autotuning": False}, {}] if platform == "gpu" and processes > 1 else [{}]


def _disabled_passes(*options: Mapping[str, Any]) -> list[str]:
    lists = flag_values(_DISABLED_PASSES)  # Unlike other flags, this one adds up when it is repeated.
    if not jax.config.values["jax_compiler_enable_remat_pass"]:
        lists.append(_REMAT_PASS)
    lists += [mapping.get(_DISABLED_PASSES, "") for mapping in options]
    return list(dict.fromkeys(name for names in lists for name in names.split(",") if name))
