"""Compiling in a process of its own, for a program on which XLA may abort and not raise.

The other process has no device. It is handed the module and the very options that JAX would compile it with,
so for an absent target its figure is the one that this process would have got.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import jax

from autofit import _compat as compat
from autofit.targets._memory import Memory, measure, memory_of, parse_rejection
from autofit.targets._specs import SPECS
from autofit.targets._target import Target
from autofit.targets._topology import compile_only_devices

_CHILD = "import sys, autofit.targets._apart as apart; apart.serve(sys.argv[1])"
# XLA names the check that failed in its last few lines, above the stack.
_QUOTED_LINES = 40


class CompilerCrashError(RuntimeError):
    """The compiler's process ended with no answer."""


def measure_apart(
    lowered: jax.stages.Lowered, target: Target, *, constant_bytes: int = 0
) -> tuple[Memory, jax.stages.Compiled | None]:
    """As `measure`. An attached device compiles the step again, once the compiler is seen to survive it."""
    if target.name not in SPECS:
        return measure(lowered, constant_bytes=constant_bytes)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "job")
        path.write_bytes(pickle.dumps((target.name, compat.compile_job(lowered), constant_bytes)))
        settings = {
            "JAX_PLATFORMS": "cpu",
            "TPU_SKIP_MDS_QUERY": "1",
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        command = [sys.executable, "-c", _CHILD, str(path)]
        done = subprocess.run(
            command, env=os.environ | settings, capture_output=True, text=True, errors="replace", check=False
        )
        answer = pickle.loads(path.read_bytes())
    if done.returncode < 0 or (done.returncode and not target.attached):
        lines = [line for line in done.stderr.splitlines()[-_QUOTED_LINES:] if " @ " not in line]
        said = next((line for line in lines if line.startswith("F0")), lines[-1] if lines else "")
        raise CompilerCrashError(f"its process ended with code {done.returncode}. {said}")
    # A rule of `custom_partitioning`, such as cuDNN's, is a Python function that only this process has.
    if target.attached or (isinstance(answer, str) and "custom_partitioner" in answer):
        return measure(lowered, constant_bytes=constant_bytes)
    if isinstance(answer, str):
        raise jax.errors.JaxRuntimeError(answer)
    return answer, None


def serve(path: str) -> None:
    """In the other process: replaces the job in a file with its memory, or with the compiler's error."""
    name, job, constant_bytes = pickle.loads(Path(path).read_bytes())
    try:
        stats = compat.compiled_stats(job, compile_only_devices(SPECS[name], job.devices))
        answer: Memory | str = memory_of(stats, constant_bytes)
    except jax.errors.JaxRuntimeError as error:
        answer = parse_rejection(str(error)) or str(error)
    Path(path).write_bytes(pickle.dumps(answer))
