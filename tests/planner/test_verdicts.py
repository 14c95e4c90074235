"""No false fit, and no false refusal: the cache, host memory, the compiler's failures and XLA's own remat."""

import dataclasses
import json
import types

import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
from helpers import compiled_bytes, needs
from jax import lax

import autofit
from autofit import Plan, targets
from autofit._base.units import parse_budget
from autofit.planner import _cache, _prober

MIB, GIB = 2**20, 2**30


def shape(*sizes, **options):
    return jax.ShapeDtypeStruct(sizes, jnp.float32, **options)


def sgd(w, x, unused=None):
    return w - jax.grad(lambda w: jnp.mean(jnp.tanh(x @ w) ** 2))(w)


def test_the_cache_tells_apart_whatever_the_compiler_can():
    def peak(**options):
        config = types.SimpleNamespace(
            train_step=jax.jit(sgd, **options),
            example_args=lambda n: (shape(16, 256), shape(n, 16), shape(n, 512)),
        )
        report = autofit.search(config, budget="32MiB", batch_size=1024)
        return report.peak_bytes, report.compiles

    first, _ = peak()
    assert peak() == (first, 0)
    assert peak(keep_unused=True) == (first, 1)
    assert peak(compiler_options={"xla_disable_hlo_passes": "fusion"})[1] == 1


def test_a_stale_entry_in_a_cache_that_cannot_be_written_is_checked_once(monkeypatch):
    step, args = models.mlp(rows=4096)
    stale = {"memory": dataclasses.asdict(_prober.Memory(temporaries=1)), "extra_options": {}}
    asked = []

    def load(key):
        asked.append(key)
        assert len(asked) < 50, "The tuner does not stop."
        return stale if key[0] == "probe" else None

    monkeypatch.setattr(_cache, "load", load)
    monkeypatch.setattr(_cache, "store", lambda key, value: None)
    fitted = autofit.fit_memory(12 * MIB)(step)
    assert compiled_bytes(fitted, *args) <= 12 * MIB < compiled_bytes(step, *args)


@pytest.mark.parametrize(("multiple", "largest"), [(1, 3000), (16, 2992)])
def test_the_largest_batch_is_no_more_than_the_data(multiple, largest):
    data = np.zeros((3000, 16), np.float32)
    config = types.SimpleNamespace(
        train_step=sgd, example_args=lambda n: (jnp.ones((16, 256)), data[:n]), batch_multiple=multiple
    )
    report = autofit.search(config, budget="64MiB")
    assert report.batch_size == max(row.batch_size for row in report.frontier) == largest
    assert f"stops growing at batch size {largest:,}" in repr(report)


@pytest.mark.parametrize("target", ["tpu-v5e", "h100"])
@pytest.mark.parametrize("on_a_mesh", [False, True])
def test_what_lives_in_host_memory_takes_none_of_the_budget(target, on_a_mesh):
    needs(target)
    mesh = jax.make_mesh((1,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
    device = jax.NamedSharding(mesh, jax.P()) if on_a_mesh else jnp.ones(()).sharding
    host = device.with_memory_kind("pinned_host")

    def layer(x, w):
        w = jax.device_put(w, jax.memory.Space.Device)
        return jnp.tanh(x @ w), jax.device_put(2 * w, jax.memory.Space.Host)

    step = jax.jit(lambda ws, x: lax.scan(layer, x, ws), out_shardings=(device, host))
    args = shape(32, 1024, 1024, sharding=host), shape(8, 1024, sharding=device)
    fitted = autofit.fit_memory("48MiB", target=target)(step)
    assert fitted.tune(*args).peak_bytes < 24 * MIB
    memory = fitted.lower(*args).compile().memory_analysis()
    assert memory.host_argument_size_in_bytes == memory.host_output_size_in_bytes == 128 * MIB


def test_donated_state_in_host_memory_is_not_counted():
    needs("h100")
    host = jnp.ones(()).sharding.with_memory_kind("pinned_host")

    def step(moments, w):
        def update(_, pair):
            moment = jax.device_put(pair[0], jax.memory.Space.Device) + pair[1]
            return None, (jax.device_put(moment, jax.memory.Space.Host), pair[1] - moment)

        return lax.scan(update, None, (moments, w))[1][::-1]

    step = jax.jit(step, donate_argnums=(0, 1), out_shardings=(None, host))
    args = shape(32, 1024, 1024, sharding=host), shape(32, 1024, 1024)
    report = autofit.fit_memory("300MiB", target="h100")(step).tune(*args)
    memory = report.probes[-1].memory
    assert memory.arguments == memory.aliased == 128 * MIB


def fail_to_compile(monkeypatch, times):
    real, failures = jax.stages.Lowered.compile, iter(range(times))

    def compile_or_fail(self, *args, **kwargs):
        if next(failures, None) is None:
            return real(self, *args, **kwargs)
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 30GiB.")

    monkeypatch.setattr(jax.stages.Lowered, "compile", compile_or_fail)


def test_a_compiler_that_runs_out_of_memory_is_a_miss_that_is_not_remembered(monkeypatch):
    args = shape(16, 256), shape(4096, 16)
    fail_to_compile(monkeypatch, 1)
    report = autofit.fit_memory("64MiB")(jax.jit(sgd)).tune(*args)
    assert report.plan != Plan() and [probe.fits for probe in report.probes[:2]] == [False, True]
    assert "too large to compile" in repr(report)
    json.dumps(report.to_dict())
    assert autofit.fit_memory("64MiB")(jax.jit(sgd)).tune(*args).plan == Plan()


def test_a_compiler_that_always_runs_out_of_memory_gives_a_refusal(monkeypatch):
    fail_to_compile(monkeypatch, 99)
    with pytest.raises(autofit.DoesNotFitError, match="compiler itself ran out of device memory"):
        autofit.fit_memory("64MiB")(jax.jit(sgd)).tune(shape(16, 256), shape(4096, 16))


def test_the_untouched_step_is_compiled_before_a_refusal(monkeypatch):
    """Whatever the estimates say, and however badly the rewrites compile."""
    step, args = models.mlp(rows=4096)
    measure = _prober.measure

    def favouring_the_untouched(lowered, **options):
        memory, compiled = measure(lowered, **options)
        is_rewritten = "stablehlo.while" in lowered.as_text() or "optimization_barrier" in lowered.as_text()
        return dataclasses.replace(memory, temporaries=GIB * is_rewritten), compiled

    monkeypatch.setattr(_prober, "measure", favouring_the_untouched)
    report = autofit.fit_memory(4 * MIB)(step).tune(*args)
    assert report.plan == Plan() != report.probes[0].plan


def test_the_margin_of_an_auto_budget_never_refuses_a_step(caplog):
    needs("t4")
    pool = targets.usable(targets.resolve("t4"), parse_budget("100%")).bytes
    step = autofit.fit_memory(target="t4")(jax.jit(lambda x: x + 1, donate_argnums=0))
    small, large = (step.tune(shape(int(share * pool) // 4096, 1024)) for share in (0.96, 0.99))
    assert small.budget_bytes < large.peak_bytes <= large.budget_bytes == pool
    assert sum("leaves no margin" in message for message in caplog.messages) == 1
    with pytest.raises(autofit.DoesNotFitError):
        step.tune(shape(int(1.01 * pool) // 4096, 1024))


def out_of_reach(w, x):
    """Its large values are cheap to make again, but lie inside a call that no rewrite enters."""

    @jax.grad
    def body(ws, h):
        for up, down in ws:
            h += jax.nn.gelu(h @ up) @ down
        return jnp.mean(h**2)

    return lax.platform_dependent(w, x, cpu=body, default=body)


def test_xlas_own_remat_is_tried_before_a_refusal():
    needs("t4")
    step, args = jax.jit(out_of_reach), ([(shape(64, 4096), shape(4096, 64))] * 6, shape(65536, 64))
    off, on = (
        compiled_bytes(autofit.apply(step, Plan(xla_remat=x), target="t4"), *args) for x in (False, True)
    )
    assert on < off - GIB
    config = types.SimpleNamespace(
        train_step=step, example_args=lambda n: args, make_train_step=lambda n: step
    )
    report = autofit.search(config, budget=on + MIB, target="t4", mem_fraction=1.0, batch_size=1)
    assert report.plan == Plan(xla_remat=True) == Plan.from_dict(report.plan.to_dict())
    assert "XLA's own rematerialization pass" in repr(report)


@pytest.mark.parametrize(
    ("flags", "disabled"),
    [
        ("", {"rematerialization"}),
        ("--xla_disable_hlo_passes=priority-fusion", {"rematerialization", "priority-fusion"}),
        ("--xla_gpu_enable_host_memory_offloading=true", set()),
    ],
)
def test_the_users_flags_stand(flags, disabled, monkeypatch):
    needs("t4")
    jax.devices()  # XLA has read its flags by now, so these reach only autofit.
    monkeypatch.setenv("XLA_FLAGS", flags)
    (probe,) = autofit.fit_memory(target="t4")(jnp.sin).tune(shape(8)).probes
    assert set(filter(None, probe.options.get("xla_disable_hlo_passes", "").split(","))) == disabled
