"""A plan's time, corrected from the kernels that it compiled to, and what the planner makes of that."""

import jax
import jax.numpy as jnp
import models
import pytest

import autofit
from autofit import Plan, targets
from autofit import _compat as compat
from autofit.planner import _prober

MIB = 2**20
TARGETS = ["cpu", *["h100"] * targets.cuda_compiler().installed]


def kernels(target, fn, *shapes):
    sharding = compat.single_device_sharding(targets.resolve(target).devices(1)[0])
    args = (jax.ShapeDtypeStruct(shape, "float32", sharding=sharding) for shape in shapes)
    return targets.read_kernels(jax.jit(fn).lower(*args).compile().as_text())


def plain_bytes(found):
    return sum(size * runs for size, runs in found.plain)


@pytest.mark.parametrize("target", TARGETS)
def test_each_trip_of_a_loop_moves_only_its_own_slice(target):
    def loop(stack):
        return jax.lax.scan(lambda _, x: (None, jnp.sin(x)), None, stack)[1]

    found = kernels(target, loop, (24, 512, 512))
    assert 2 * 24 * MIB <= plain_bytes(found) < 3.1 * 24 * MIB  # The result may be zeroed first.
    assert not found.product_bytes


@pytest.mark.parametrize("target", TARGETS)
def test_products_are_told_from_other_kernels(target):
    found = kernels(target, lambda a, b: (a @ b, a.T), (2048, 2048), (2048, 2048))
    assert found.product_bytes >= 3 * 16 * MIB
    assert 2 * 16 * MIB <= plain_bytes(found) <= 4 * 16 * MIB


def test_text_that_is_no_module_corrects_nothing():
    assert targets.read_kernels("") is None


def test_work_that_the_compiler_drops_takes_no_time():
    def step(x):
        return sum(jnp.sort(x).sum() for _ in range(8))  # XLA sorts once.

    def tuned():
        return autofit.fit_memory(budget="1GiB")(step).tune(jax.ShapeDtypeStruct((2048, 2048), "float32"))

    cold = tuned()
    assert cold.seconds < 0.5 * cold.probes[0].model_seconds
    assert tuned().seconds == cold.seconds


def test_a_plan_that_compiles_to_slow_kernels_gives_way_to_its_neighbour(monkeypatch, tmp_path):
    def slow_in_loops(text):
        found = targets.read_kernels(text)
        return found._replace(plain=[*found.plain, (2**30, 100 * (" while(" in text))])

    def tuned():
        step, args = models.mlp(rows=65536)
        return autofit.fit_memory(budget=192 * MIB)(step).tune(*args)

    assert tuned().plan.microbatches > 1
    monkeypatch.setattr(_prober, "read_kernels", slow_in_loops)
    monkeypatch.setenv("AUTOFIT_CACHE_DIR", str(tmp_path))
    report = tuned()
    assert any(probe.fits and probe.plan.microbatches > 1 for probe in report.probes)
    assert report.plan.microbatches == 1 and report.plan.remat and report.compiles <= 3


def test_the_report_says_why_remat_is_faster():
    def loss(weights, x):
        def layer(x, w):
            return jax.nn.softmax(jnp.sin(jax.nn.gelu(jax.nn.standardize(x @ w, axis=0)))), None

        return jax.lax.scan(layer, x, weights)[0].std()

    def tuned(budget):
        args = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((8, 16, 16), (2**16, 16)))
        return autofit.fit_memory(budget=budget)(jax.grad(loss)).tune(*args)

    untouched = tuned("4GiB")
    report = tuned(int(0.6 * untouched.peak_bytes))
    assert untouched.plan == Plan() and "Remat saves time" not in repr(untouched)
    assert report.slowdown < 1 and "Remat saves time" in repr(report)
