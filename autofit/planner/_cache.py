"""Compiled figures, plans, answers and timings, kept on disk. Any trouble with the cache is only a miss."""

import contextlib
import functools
import hashlib
import json
import os
import pathlib
from importlib import metadata
from typing import Any

import jax

from autofit._base.files import write_atomically
from autofit._version import __version__

_COMPILERS = (
    *("jaxlib", "libtpu", "jax-cuda13-pjrt", "jax-cuda12-pjrt"),
    # These decide the size of a GPU program's code, and of its kernels' workspaces.
    *("nvidia-cuda-nvcc", "nvidia-cuda-nvcc-cu12", "nvidia-cudnn-cu13", "nvidia-cudnn-cu12"),
)
# An entry takes a few kilobytes. Past this many, the older half is deleted.
_MOST_ENTRIES = 4096
# What reaches a compiler by other ways than the module and its options.
_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")
_COMPILER_SETTINGS = (
    "jax_compiler_enable_remat_pass",
    "jax_disable_most_optimizations",
    "jax_exec_time_optimization_effort",
    "jax_memory_fitting_effort",
    "jax_memory_fitting_level",
    "jax_optimization_level",
    "jax_use_shardy_partitioner",
    "jax_xla_profile_version",
)


@functools.cache
def _versions() -> list[str]:
    """Includes a hash of autofit's source, which can change while its version number does not."""
    found = [__version__, jax.__version__]
    for package in _COMPILERS:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found.append(f"{package} {metadata.version(package)}")
    sources = sorted(pathlib.Path(__file__).parents[1].rglob("*.py"))
    return [*found, hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()]


def _flags(variable: str) -> str | bytes:
    """The variable may name a file of flags."""
    text = os.environ.get(variable, "")
    return pathlib.Path(text).read_bytes() if os.path.isfile(text) else text


def _folder() -> pathlib.Path:
    if named := os.environ.get("AUTOFIT_CACHE_DIR"):
        return pathlib.Path(named)
    import platformdirs  # A bare checkout can do without it, by naming the folder.

    return platformdirs.user_cache_path("autofit")


def _path(key: Any) -> pathlib.Path:
    settings = [*map(_flags, _VARIABLES), *map(jax.config.values.get, _COMPILER_SETTINGS)]
    return _folder() / f"{hashlib.sha256(repr((key, _versions(), settings)).encode()).hexdigest()[:32]}.json"


def _checksum(path: pathlib.Path, value: Any) -> str:
    return hashlib.sha256(json.dumps([path.name, value], sort_keys=True).encode()).hexdigest()[:16]


def load(key: Any) -> Any:
    """What was stored under `key`, or None."""
    try:
        entry = json.loads((path := _path(key)).read_bytes())
        return entry["value"] if entry["checksum"] == _checksum(path, entry["value"]) else None
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None


def store(key: Any, value: Any) -> None:
    """One file per entry, replaced whole, so that writers need no lock."""
    with contextlib.suppress(OSError, TypeError):  # A compiler option need not be fit for JSON.
        path = _path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps({"checksum": _checksum(path, value), "value": value}))
        entries = list(
            path.parent.glob("[0-9a-f]" * 32 + ".json")
        )  # The folder may hold the user's files too.
        if len(entries) > _MOST_ENTRIES:
            for old in sorted(entries, key=os.path.getmtime)[: -_MOST_ENTRIES // 2]:
                old.unlink()
