"""The measurements of the on-device check. Each starts JAX, so each is run in a process of its own.

A job returns rows of figures by name. The verdicts on them are in `verify_on_device.py`.
"""

import contextlib
import functools
import gc
import os
import resource
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import autofit
from autofit import cost, graph, targets
from bench.comparing import gradient, relative_error
from bench.compiling import compile_attached, compiled_bytes, tree_bytes
from bench.recipes import PER_BLOCK, make_step
from bench.results import MIB
from bench.timing import best_seconds
from bench.workloads import OPTIMIZER, State, Workload

Step = Callable[..., Any]
Rows = dict[str, dict[str, Any]]

# The second step is the first whose arguments are a step's results, and by the third the loss has fallen.
_STEPS = 3
_TIMING_ROUNDS = 3
# Float32's own rounding. An accelerator multiplies in fewer bits, so a plan may also differ from the
# untouched step by a few times as much as that differs from itself at full precision.
_LEAST_TOLERANCE, _TIMES_OWN_ERROR = 1e-4, 3
# The share of a plan's memory that is left free, so that it runs out and a somewhat tighter one does not.
_LEFT_FREE = 0.9


class Device(NamedTuple):
    kind: str
    platform: str
    target: str
    count: int
    capacity_bytes: int
    why_not_offload: str


def describe(offloading_target: str) -> Device:
    target = targets.resolve("auto")
    why_not = targets.why_not_offload(targets.resolve(offloading_target))
    if offloading_target != "auto" and not (compiler := targets.cuda_compiler()).installed:
        why_not = compiler.status
    kind = jax.devices()[0].device_kind
    return Device(kind, target.platform, target.name, jax.device_count(), target.capacity_bytes, why_not)


def forced(workload: Workload, plans: Mapping[str, autofit.Plan]) -> Rows:
    """Runs each plan. One that raises does not stop the others."""
    shapes, rows = workload.shapes(workload.batch_size), {}
    oracle = functools.cache(lambda: Oracle(workload))  # Later, so that its peak hides no TPU's first.
    model = cost.CostModel.of(targets.resolve("auto"))
    untouched = autofit.apply(make_step(workload), autofit.Plan()).lower(*shapes).as_text()
    for name, plan in plans.items():
        try:
            step = autofit.apply(make_step(workload), plan)
            lowered, traced = step.lower(*shapes), step.trace(*shapes)
            rows[name] = {
                "is_rewritten": lowered.as_text() != untouched,
                "compiled_bytes": compiled_bytes(lowered.compile()),
                **trained(step, workload),
            }
            if not plan.shard:  # A jaxpr does not say how its arguments are spread.
                rows[name]["estimated_seconds"] = model.seconds(graph.from_jaxpr(traced.jaxpr))
            rows[name] |= oracle().compared(step)
        except Exception as error:
            traceback.print_exc()
            rows[name] = {"failure": f"{type(error).__name__}: {error}"}
    return rows


def compile_only(workload: Workload, plans: Mapping[str, autofit.Plan], target: str) -> Rows:
    """What a machine without the device would have been told."""
    jax.config.update("jax_platforms", "cpu")
    # On a CPU the attached compiler is the same one, and its cached executables save time.
    jax.config.update("jax_enable_compilation_cache", target == "cpu")
    shapes, rows = workload.shapes(workload.batch_size), {}
    for name, plan in plans.items():
        lowered = autofit.apply(make_step(workload), plan, target=target).lower(*shapes)
        rows[name] = {"compile_only_bytes": targets.measure(lowered)[0].total}
    return rows


def offloaded(workload: Workload, share_of_state: float, target: str) -> Rows:
    """Lets the planner offload, under a budget smaller than the state, and makes that state in place."""
    shapes = workload.shapes(workload.batch_size)
    budget = int(share_of_state * tree_bytes(shapes[0]))
    step = autofit.fit_memory(budget, target=target, placement="allow-offload")(make_step(workload))
    report = step.tune(*shapes)

    def initial() -> State:
        params = workload.network.init(jax.random.key(0), jnp.zeros((1, *workload.input_shape), jnp.int32))
        return State(params, OPTIMIZER.init(params), jnp.zeros((), jnp.int32))

    wanted = report.in_shardings[0]
    made = autofit.init(initial, out_shardings=wanted)
    is_placed = jax.tree.map(lambda x, place: x.sharding.is_equivalent_to(place, x.ndim), made, wanted)
    is_equal = jax.tree.map(np.allclose, jax.device_get(made), jax.device_get(jax.jit(initial)()))
    del made
    row = {"state_is_made_in_place": jax.tree.all((is_placed, is_equal)), "host_bytes": report.host_bytes}
    return {"fitted": _reported(report) | row | trained(step, workload) | Oracle(workload).compared(step)}


def tuned(workload: Workload, budget: int | str) -> Rows:
    """Leaves the plan and its executable in the caches, so that `filled` runs no autotuner."""
    step = autofit.fit_memory(budget)(make_step(workload))
    return {"tuned": _reported(step.tune(*workload.shapes(workload.batch_size)))}


def filled(workload: Workload, budget: int | str, share: float) -> Rows:
    """Trains beside an array that brings the plan's memory up to `share` of its budget."""
    step, shapes = autofit.fit_memory(budget)(make_step(workload)), workload.shapes(workload.batch_size)
    report = step.tune(*shapes)
    filler = _ballast(int(share * report.budget_bytes) - report.peak_bytes)
    row = _reported(report) | trained(step, workload, has_room=_is_cpu())
    row["compiled_bytes"] += filler.nbytes
    row["real_bytes"] += filler.nbytes
    return {"filled": row | {"kept_its_plan": step.tune(*shapes).plan == report.plan}}


def retried(workload: Workload) -> Rows:
    """Calls a tuned step when too little is free for its plan. It donates nothing, or it could not retry."""
    if not any(map(os.environ.get, targets.FRACTION_VARIABLES)):  # The default pool may grow.
        os.environ[targets.FRACTION_VARIABLES[0]] = str(targets.DEFAULT_FRACTION)
    step = autofit.fit_memory(jax.jit(make_step(workload).__wrapped__))
    args = workload.arrays(workload.batch_size)
    first = step.tune(*args)
    with _only_free(int(_LEFT_FREE * (first.peak_bytes - tree_bytes(args)))):
        jax.block_until_ready(step(*args))
    return {"first": _reported(first), "retry": _reported(step.tune(*args)) | Oracle(workload).compared(step)}


def against_hand(workload: Workload) -> Rows:
    """Runs per-block remat by hand, and the plan that autofit times fastest within the same memory."""
    shapes, oracle = workload.shapes(workload.batch_size), Oracle(workload)
    by_hand = compile_attached(make_step(workload, PER_BLOCK).lower(*shapes))
    step = autofit.fit_memory(compiled_bytes(by_hand), measure=True)(make_step(workload))
    args = workload.arrays(workload.batch_size)
    report = step.tune(*args)
    is_intact = jax.tree.map(np.array_equal, args, workload.numpy_arrays(workload.batch_size))
    del args
    fitted = _reported(report) | {"arguments_are_intact": jax.tree.all(is_intact), "notes": report.notes}
    return {
        "by hand": {"compiled_bytes": compiled_bytes(by_hand)} | trained(by_hand, workload),
        "fitted": fitted | oracle.compared(step) | trained(step, workload),
    }


class Oracle:
    """The untouched step's gradient, and how far another's may be from it."""

    def __init__(self, workload: Workload) -> None:
        self._args = workload.numpy_arrays(workload.batch_size)
        self._expected = gradient(make_step(workload), *self._args)
        self._tolerance = _LEAST_TOLERANCE
        if not _is_cpu():
            with jax.default_matmul_precision("highest"):
                own_error = self.compared(make_step(workload))["gradient_error"]
            self._tolerance = max(_LEAST_TOLERANCE, _TIMES_OWN_ERROR * own_error)

    def compared(self, step: Step) -> dict[str, float]:
        error = relative_error(gradient(step, *self._args), self._expected)
        return {"gradient_error": error, "tolerance": self._tolerance}


def _reported(report: autofit.Report) -> dict[str, Any]:
    return {
        "plan": report.plan.describe(),
        "compiles": report.compiles,
        "budget_bytes": report.budget_bytes,
        "compiled_bytes": report.peak_bytes,
        "estimated_seconds": report.seconds,
    }


def trained(step: Step, workload: Any, has_room: bool = True) -> dict[str, Any]:
    """The real peak, losses and time of a step that is already compiled. Its state starts as NumPy's.

    An allocator's peak cannot be reset, and an earlier one, such as the autotuner's, would hide the step's.
    So if the device `has_room`, it is first filled up to that peak. If not, the figure is an upper bound.
    """
    (state, batch), device, losses = workload.numpy_arrays(workload.batch_size), jax.devices()[0], []
    gc.collect()
    in_use, peak = memory_of(device)
    ballast = _ballast(peak - in_use if has_room else 0)
    before, _ = memory_of(device)
    for _ in range(_STEPS):
        state, loss = jax.block_until_ready(step(state, batch))
        losses.append(float(loss))
    _, peak = memory_of(device)
    del ballast
    seconds = best_seconds({"step": step}, state, jax.device_put(batch), _TIMING_ROUNDS)["step"]
    return {"real_bytes": peak - before, "real_seconds": seconds, "losses": losses}


def memory_of(device: jax.Device) -> tuple[int, int]:
    """The bytes in use, and the most so far. A TPU counts a program's temporaries apart, as reserved."""
    if device.platform == "cpu":  # Its allocator keeps no statistics.
        return _process_bytes("VmRSS"), _process_bytes("VmHWM")
    stats = device.memory_stats()
    reserved = stats["peak_bytes_reserved"] if device.platform == "tpu" else 0
    return stats["bytes_in_use"], stats["peak_bytes_in_use"] + reserved


def _ballast(size: int) -> jax.Array:
    return jnp.ones((max(size, 0) // MIB, MIB), jnp.uint8).block_until_ready()


@contextlib.contextmanager
def _only_free(size: int) -> Iterator[None]:
    """Fills an accelerator's pool up to its last `size` bytes. A CPU's process gets a limit instead."""
    if _is_cpu():
        limits = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (_process_bytes("VmData") + size, limits[1]))
        yield
        resource.setrlimit(resource.RLIMIT_DATA, limits)
    else:
        stats = jax.devices()[0].memory_stats()
        ballast = _ballast(stats["bytes_limit"] - stats["bytes_in_use"] - size)
        yield
        ballast.delete()


def _is_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _process_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))
