"""Compiles the hand recipes, and remembers the results on disk: they do not change when autofit does."""

import contextlib
import hashlib
import os
import platform
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
from jax.experimental import serialize_executable

from autofit import _compat as compat
from autofit import targets


def lower_for(target: str, step: Callable[..., Any], args: Any) -> jax.stages.Lowered:
    """Lowers a jitted step for one device of `target`, which need not be attached."""
    sharding = compat.single_device_sharding(targets.resolve(target).devices(1)[0])
    return step.lower(
        *jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    )


def compile_attached(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    """Compiles a hand recipe for the attached device, with its remat intact."""
    return lowered.compile(dict(targets.BACKENDS[jax.default_backend()].keep_barriers) or None)


def compiled_bytes(compiled: jax.stages.Compiled) -> int:
    """The memory that an executable needs, as its compiler reports it."""
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return held + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes


def tree_bytes(tree: Any) -> int:
    return sum(compat.array_bytes(x.shape, x.dtype) for x in jax.tree.leaves(tree))


def usable_cores() -> int:
    """How many cores XLA's CPU backend shares a kernel among."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class HandCache:
    """Bytes and executables, keyed by the lowered text, the target and the JAX version."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def peak_bytes(self, target: str, step: Callable[..., Any], args: Any) -> int:
        """The bytes that `target`'s compiler gives for a step."""
        lowered = lower_for(target, step, args)
        return int(self._fetch(lowered, target, lambda: b"%d" % targets.measure(lowered)[0].total))

    def executable(self, step: Callable[..., Any], args: Any) -> jax.stages.Compiled:
        """A step compiled for the attached device."""
        lowered, device = step.lower(*args), jax.devices()[0]
        where = f"{device.device_kind} of {platform.node()}, {usable_cores()} cores"
        payload = self._fetch(
            lowered, where, lambda: serialize_executable.serialize(compile_attached(lowered))[0]
        )
        return serialize_executable.deserialize_and_load(
            payload, lowered.in_tree, lowered.out_tree, execution_devices=[device]
        )

    def _fetch(self, lowered: jax.stages.Lowered, target: str, compute: Callable[[], bytes]) -> bytes:
        key = hashlib.sha256(f"{jax.__version__}\n{target}\n{lowered.as_text()}".encode()).hexdigest()
        path = self._folder / key
        if not path.exists():
            draft = path.with_suffix(f".{os.getpid()}")
            draft.write_bytes(compute())
            draft.replace(path)
        return path.read_bytes()


@contextlib.contextmanager
def cold_plan_cache() -> Iterator[None]:
    """Gives autofit an empty plan cache for the length of the block."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, AUTOFIT_CACHE_DIR=folder):
        yield
