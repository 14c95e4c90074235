"""Runs a function in a process of its own.

An allocator's peak cannot be reset, and a process keeps its accelerator until it ends. So each measurement
gets a new process, and the parent never starts a backend.
"""

import multiprocessing
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

Result = TypeVar("Result")


class JobError(Exception):
    """The function raised, or its process died or ran out of time."""


def isolated(deadline: float, fn: Callable[..., Result], *args: Any) -> Result:
    """Returns `fn(*args)` once its process has ended. The deadline is on the `time.monotonic` clock."""
    # Jobs are forked from a server that has only imported these. That starts no backend.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["jax", "flax.linen", "optax", "autofit"])
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(sender, fn, args))
    process.start()
    sender.close()
    try:
        if not receiver.poll(max(deadline - time.monotonic(), 0)):
            raise JobError("ran out of time")
        try:
            failure, result = receiver.recv()
        except EOFError:
            process.join(timeout=5)
            raise JobError(f"its process ended with code {process.exitcode}") from None
        process.join(timeout=10)
    finally:
        process.kill()
        process.join()
        receiver.close()
    if failure:
        raise JobError(failure)
    return result


def _serve(sender: Connection, fn: Callable[..., Any], args: tuple[Any, ...]) -> None:
    try:
        sender.send((None, fn(*args)))
    except Exception as error:
        traceback.print_exc()
        sender.send((f"{type(error).__name__}: {error}", None))
