"""`fit_memory` as a user meets it: what it compiles, what it says, and what it does when memory runs out."""

import copy
import functools
import inspect
import json
import logging
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, compiled_bytes
from steps import TIGHT, batch, compiles_of, finish, sgd, start_python, weights

import autofit
from autofit import DoesNotFitError, Plan
from autofit import _compat as compat

MIB = 2**20


@pytest.fixture
def said(caplog):
    caplog.set_level(logging.INFO, "absl")
    return lambda text: sum(text in message for message in caplog.messages)


def test_a_step_that_fits_is_left_alone():
    step, args = jax.jit(sgd, donate_argnums=0), (weights(), batch())
    report = autofit.fit_memory(step).tune(*args)
    assert (report.plan, report.compiles) == (Plan(), 1)
    assert report.peak_bytes == compiled_bytes(step, *args)


@pytest.mark.parametrize("abstract", [False, True])
def test_the_executable_that_was_measured_is_the_one_that_runs(abstract, said):
    step = jax.jit(sgd, donate_argnums=0)
    fitted, args = autofit.fit_memory(TIGHT)(step), (weights(), batch())
    want = step(step(weights(), batch())[0], batch())
    with compiles_of("sgd") as compiles:
        report = fitted.tune(*(jax.eval_shape(lambda: args) if abstract else args))
        assert compiled_bytes(fitted, *args) == report.peak_bytes <= 3 * MIB
        params, _ = fitted(*args)
        assert_same(want, fitted(jax.device_put(params, jax.devices()[0]), jax.device_get(args[1])))
    assert len(compiles) == report.compiles
    assert report.plan != Plan()
    assert said(report.headline()) == 1


def test_a_warm_cache_compiles_once():
    cold, warm = (autofit.fit_memory(TIGHT)(sgd).tune(weights(), batch()) for _ in range(2))
    assert (warm.plan, warm.compiles) == (cold.plan, 1)


def test_reserve_comes_off_the_budget():
    report = autofit.fit_memory("64MiB", reserve="61MiB")(sgd).tune(weights(), batch())
    assert report.peak_bytes <= report.budget_bytes == 3 * MIB


def test_a_refusal_leaves_the_arguments_and_the_step_usable():
    fitted, params = autofit.fit_memory("1MiB")(jax.jit(sgd, donate_argnums=0)), weights()
    with pytest.raises(DoesNotFitError):
        fitted(params, jnp.zeros((256, 256, 8)))
    assert_same(sgd(weights(), batch(2, 2)), fitted(params, batch(2, 2)))


def test_it_passes_for_the_step():
    fitted = autofit.fit_memory(jax.jit(sgd))
    assert (fitted.__name__, fitted.__doc__) == ("sgd", sgd.__doc__)
    assert inspect.signature(fitted) == inspect.signature(sgd)
    assert copy.deepcopy({"step": fitted})["step"] is fitted
    assert autofit.fit_memory(lambda self: self + 1)(self=jnp.ones(())) == 2


def test_with_jit_disabled_the_step_runs_as_python():
    with jax.disable_jit():
        assert autofit.fit_memory(jax.jit(lambda x: float(x.sum())))(jnp.ones(2)) == 2


@pytest.mark.slow
def test_a_shorter_bucket_takes_one_compile_and_a_plan_for_its_own_size():
    fitted = autofit.fit_memory(jax.jit(sgd), TIGHT)
    longest, *shorter = (fitted.tune(weights(), batch(16, length)) for length in (512, 112, 104, 240, 16))
    assert [report.compiles for report in shorter] == [1, 1, 1, 1]
    assert shorter[0].slowdown < longest.slowdown and shorter[-1].plan == Plan()


def test_a_short_batch_that_the_last_plan_cannot_split_gets_another():
    fitted = autofit.fit_memory(jax.jit(sgd), TIGHT)
    assert fitted.tune(weights(), batch()).plan.microbatches > 1
    assert fitted.tune(weights(), batch(1, 1)).plan == Plan()


@pytest.mark.slow
def test_it_says_which_argument_to_donate_for_a_faster_plan(said):
    def train(params, x):
        def loss(params):
            return jnp.mean(functools.reduce(lambda h, w: jax.nn.gelu(h @ w), params, x) ** 2)

        return jax.tree.map(jnp.subtract, params, jax.grad(loss)(params))

    args = [jax.ShapeDtypeStruct((512, 512), jnp.float32)] * 6, jax.ShapeDtypeStruct((512, 512), jnp.float32)
    kept = autofit.fit_memory(jax.jit(train), "17MiB").tune(*args)
    assert any("pass donate=('params',)" in note for note in kept.notes)
    donated = autofit.fit_memory(jax.jit(train), "17MiB", donate="params").tune(*args)
    roomy = autofit.fit_memory(jax.jit(train), "1GiB").tune(*args)
    assert donated.seconds < 0.95 * kept.seconds
    assert roomy.plan == Plan() and said("pass donate=") == 1


def test_each_shape_is_tuned_once_and_many_get_a_warning(said):
    def total(x):
        return x.sum()

    fitted = autofit.fit_memory(total)
    with compiles_of("total") as compiles:
        for size in [*range(1, 8)] * 2:
            assert fitted(jax.device_get(batch(size, 1)) * 0 + 1) == 8 * size
    assert (len(compiles), said("different signatures")) == (7, 0)
    for size in (8, 9):
        fitted(batch(size, 1))
    assert said("different signatures") == 1


def test_threads_on_their_own_devices_tune_once(said):
    fitted, args = autofit.fit_memory(TIGHT)(jax.jit(sgd)), (weights(), batch())

    def train(device):
        params, x = jax.device_put(args, device)
        return fitted(fitted(params, x)[0], x), fitted.tune(params, x)

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(train, jax.devices()[:3]))
    want = sgd(sgd(*args)[0], args[1])
    for device, (got, _) in zip(jax.devices(), results):
        assert_same(want, got)
        assert got[1].devices() == {device}
    assert sorted(report.compiles for _, report in results)[:2] == [1, 1]
    assert said("(compiled)") == 1


class Poisoned:
    """A result as a GPU gives it when an allocation fails: the error comes only on waiting for it."""

    def __init__(self, message):
        self.message = message

    def block_until_ready(self):
        raise jax.errors.JaxRuntimeError(self.message)


@pytest.fixture
def fail_calls(monkeypatch):
    """Makes the next calls of any executable fail: on their results, or else before they run."""
    failures, dispatcher = [], compat.dispatcher

    def failing(call):
        def run(*args):
            if not failures:
                return call(*args)
            on_results, message = failures.pop()
            if on_results:
                return jax.tree.map(lambda _: Poisoned(message), call(*args))
            raise jax.errors.JaxRuntimeError(message)

        return run

    def arrange(count, on_results=True, message="RESOURCE_EXHAUSTED: Out of memory allocating 1 bytes."):
        failures.extend([(on_results, message)] * count)

    monkeypatch.setattr(jax.stages.Compiled, "__call__", failing(jax.stages.Compiled.__call__))
    monkeypatch.setattr(compat, "dispatcher", lambda *args: failing(dispatcher(*args)))
    return arrange


@pytest.mark.parametrize(("earlier_calls", "on_results"), [(0, True), (1, True), (3, False)])
def test_running_out_of_memory_retries_with_a_tighter_plan(earlier_calls, on_results, fail_calls, said):
    fitted, args = autofit.fit_memory("64MiB")(jax.jit(sgd)), (weights(), batch())
    before = fitted.tune(*args)
    for _ in range(earlier_calls):
        fitted(*args)
    fail_calls(1, on_results)
    assert_same(sgd(*args), fitted(*args))
    assert fitted.tune(*args).peak_bytes < 0.85 * before.peak_bytes
    assert said("Retrying with a tighter plan") == 1


@pytest.mark.parametrize(
    "wrap",
    [
        autofit.fit_memory,
        lambda step: autofit.apply(step, autofit.Plan(remat="max")),
        lambda step: autofit.fit_memory(step).lower(jnp.ones(2)).compile(),
    ],
    ids=["fit_memory", "apply", "ahead of time"],
)
def test_a_step_whose_ordered_callback_is_dead_code_can_be_called_again(wrap):
    def step(x):
        jax.lax.fori_loop(0, 0, lambda i, _: jax.debug.print("{}", x, ordered=True), None)
        return x + 1

    wrapped = wrap(jax.jit(step))
    assert [float(wrapped(jnp.ones(2) * i)[0]) for i in range(3)] == [1, 2, 3]


def test_later_calls_are_not_waited_for(fail_calls):
    fitted, x = autofit.fit_memory(jax.jit(jnp.sum)), jnp.ones(2)
    fitted(x), fitted(x)
    fail_calls(1)
    assert isinstance(fitted(x), Poisoned)


@pytest.mark.parametrize(
    ("enabled", "platform", "lines"), [(True, "cpu", 1), (False, "cpu", 0), (True, "gpu", 0)]
)
def test_losing_auto_pgle_is_said_once(enabled, platform, lines, said, monkeypatch):
    monkeypatch.setattr("autofit.runtime._wrapper._PGLE_PLATFORMS", (platform,))
    fitted, args = autofit.fit_memory(jax.jit(jnp.sum)), (np.ones(2), np.ones(3))
    jax.config.update("jax_enable_pgle", enabled)
    try:
        assert [float(fitted(x)) for x in args] == [2, 3]
    finally:
        jax.config.update("jax_enable_pgle", False)
    assert said("jax_enable_pgle has no effect") == lines


def test_a_given_plan_has_nothing_to_tune():
    applied = autofit.apply(sgd, Plan(microbatches=2))
    assert applied.plan == Plan(microbatches=2)
    with pytest.raises(autofit.InputError, match="nothing to tune"):
        applied.tune(weights(), batch(4, 4))


def printing(params, x):
    jax.debug.callback(lambda: None)
    return sgd(params, x)


@pytest.mark.parametrize(
    ("step", "length"),
    [(jax.jit(sgd, donate_argnums=0), 256), (printing, 256), (lambda params, x: x + 1, 1)],
    ids=["donated", "effect", "nothing tighter"],
)
def test_running_out_of_memory_names_what_else_is_held(step, length, fail_calls, said):
    hoard = jnp.zeros((1234, 4321))
    fail_calls(1)
    with pytest.raises(DoesNotFitError, match=r"(?s)ran out of memory.*float32\[1234, 4321\].*reserve="):
        autofit.fit_memory("64MiB")(step)(weights(), batch(length=length))
    assert said("Retrying") == 0
    del hoard


def test_running_out_of_memory_blames_neither_its_results_nor_the_host(monkeypatch):
    step, state = autofit.fit_memory(jax.jit(jnp.negative, donate_argnums=0)), jnp.ones((4321, 1021))
    on_host = jax.device_put(jnp.ones((4321, 1023)), state.sharding.with_memory_kind("pinned_host"))
    hoard, failure = jnp.ones((4321, 1019)), Poisoned("RESOURCE_EXHAUSTED")
    monkeypatch.setattr(
        jax, "block_until_ready", lambda _: state.is_deleted() and failure.block_until_ready()
    )
    with pytest.raises(DoesNotFitError, match="4321, 1019") as caught:
        step(state)
    assert "4321, 102" not in str(caught.value)
    del on_host, hoard


def test_running_out_of_pinned_memory_is_not_blamed_on_the_device(fail_calls, said):
    fail_calls(1, message="RESOURCE_EXHAUSTED: Out of host memory while trying to allocate 1.00GiB")
    with pytest.raises(DoesNotFitError, match=r"(?s)pinned host memory.*HOST_MEMORY_LIMIT_GB.*host_budget"):
        autofit.fit_memory("64MiB")(jax.jit(sgd))(weights(), batch())
    assert said("Retrying") == 0


def test_other_failures_at_run_time_pass_through(fail_calls):
    fail_calls(1, message="INTERNAL: something else")
    with pytest.raises(jax.errors.JaxRuntimeError, match="something else"):
        autofit.fit_memory(jnp.sum)(jnp.ones(2))


FRESH_PROCESS = """
import json, logging, os
import jax
from jax._src import xla_bridge

def settings():
    return dict(os.environ), dict(jax.config.values), list(logging.root.handlers), logging.root.level

def resident():
    with open("/proc/self/status") as status:
        return next(1024 * int(line.split()[1]) for line in status if line.startswith("VmHWM"))

before = settings()
import autofit, steps
fitted = autofit.fit_memory("48MiB")(jax.jit(steps.sgd))
assert not xla_bridge.backends_are_initialized()
assert settings() == before

hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("/cache_hits")))
args = steps.weights(), steps.batch(64, 2048)
report = fitted.tune(*args)
start = resident()
for _ in range(2):
    jax.block_until_ready(fitted(*args))
after_fitted = resident()
jax.block_until_ready(jax.jit(steps.sgd)(*args))
grown = {"fitted": after_fitted - start, "untouched": resident() - start}
assert settings()[2:] == before[2:]

jax.clear_caches()
hits.clear()
logging.getLogger("absl").setLevel(logging.ERROR)
again = autofit.fit_memory("48MiB")(jax.jit(steps.sgd)).tune(*args)
assert (again.peak_bytes, sum(hits)) == (report.peak_bytes, 1), (again.peak_bytes, hits)
print(json.dumps(grown))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_in_a_fresh_process(tmp_path):
    """Importing changes nothing, little is said, resident memory falls, and JAX's own cache is used."""
    settings = {
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    ((out, error),) = finish(start_python("-c", FRESH_PROCESS, **settings))
    grown = json.loads(out)
    assert grown["fitted"] < 100 * MIB
    assert grown["untouched"] > 200 * MIB
    *compiles, line = (line for line in error.splitlines() if "autofit" in line)
    assert compiles and all(each.startswith("autofit: compiling sgd for cpu: ") for each in compiles)
    assert line.startswith("autofit: sgd on cpu: ")
