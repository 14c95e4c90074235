import dataclasses

import jax
import jax.numpy as jnp
import models
import pytest
from helpers import compiled_bytes

import autofit
from autofit import Plan, cost, graph
from autofit.planner import _costing, _prober
from autofit.rewrite import Rewriter

MIB = 2**20


def tune(model, budget, **options):
    step, args = model
    return autofit.fit_memory(budget=budget, **options)(step).tune(*args)


def distort(monkeypatch, temporaries):
    """Makes the compiler report `temporaries(real temporaries, arguments)`."""
    measure = _prober.measure

    def distorted(lowered, **options):
        memory, compiled = measure(lowered, **options)
        return dataclasses.replace(
            memory, temporaries=int(temporaries(memory.temporaries, lowered))
        ), compiled

    monkeypatch.setattr(_prober, "measure", distorted)


def test_flops_count_every_trip_of_a_loop():
    def loop(w, x):
        return jax.lax.scan(lambda x, _: (x @ w, None), x, length=7)[0]

    assert cost.flops(graph.trace(loop, jnp.ones((8, 8)), jnp.ones((4, 8)))) == 7 * 2 * 4 * 8 * 8


def test_fused_values_take_no_memory():
    x = jnp.ones((64, 64))
    assert cost.REFERENCE.profile(graph.trace(lambda x: (2 * jnp.sin(x) + 1).sum(), x)).peak == 0
    assert cost.REFERENCE.profile(graph.trace(lambda x: (jnp.sin(x @ x) @ x).sum(), x)).peak == 2 * x.nbytes


def test_a_splittable_step_is_split_in_three_compiles_or_fewer():
    report = tune(models.mlp(rows=65536), 128 * MIB)  # Slices much smaller than these are slower than remat.
    assert report.plan.microbatches > 1 and not report.plan.bf16
    assert report.compiles <= 3 and report.peak_bytes <= 128 * MIB
    assert report.flops < 1.05 * report.untouched_flops


@pytest.mark.parametrize(("over", "is_compiled"), [(1.25, True), (2, False)])
def test_the_untouched_step_is_compiled_first_unless_it_is_far_too_large(over, is_compiled):
    step, args = models.mlp(rows=4096)
    costing = _costing.Costing(Rewriter(graph.Program.of(graph.trace(step, *args))), cost.REFERENCE, {})
    fixed, working, _ = costing.estimate(Plan())
    report = tune((step, args), int(fixed + working / over))
    assert (report.probes[0].plan == Plan()) == is_compiled


def test_a_step_that_cannot_be_split_gets_remat():
    def loss_fn(params, x):
        for up, down in params:
            x = x + jnp.tanh(jax.nn.standardize(x, axis=0) @ up) @ down
        return jnp.mean(x**2)

    report = tune((models.descent(loss_fn), models.mlp(rows=4096)[1]), 14 * MIB)
    assert report.plan.microbatches == 1 and report.plan.remat is not None


def test_only_the_compiler_says_what_fits(monkeypatch):
    distort(monkeypatch, lambda size, _: 3 * size)
    report = tune(models.mlp(rows=4096), 8 * MIB)
    first, last = report.probes[0], report.probes[-1]
    assert not first.fits and first.peak_bytes > 2 * first.predicted_bytes
    assert report.peak_bytes <= 8 * MIB and report.compiles <= 3
    assert abs(last.predicted_bytes - last.peak_bytes) < abs(last.model_bytes - last.peak_bytes)


def test_precision():
    model = models.mlp(rows=4096)
    assert tune(model, "1GiB", precision="allow-bf16").plan == Plan()
    assert tune(model, "1GiB", precision="bf16").plan == Plan(bf16=True)


def inverting():
    """The peak is in the update, so the estimates show no gain from bf16."""

    def step(w, x):
        return jnp.linalg.inv(w + jax.grad(lambda w: jnp.tanh(x @ w).sum())(w))

    return step, (jnp.eye(256), jnp.ones((1, 256)))


def test_allowed_bf16_is_compiled_before_a_refusal(monkeypatch):
    step, args = inverting()
    budget = compiled_bytes(jax.jit(step), *args) + MIB
    distort(monkeypatch, lambda size, lowered: size if "bf16" in lowered.as_text() else size + 8 * MIB)
    assert tune((step, args), budget, precision="allow-bf16").plan.bf16


def test_a_refusal_gives_the_least_memory_its_cause_and_remedies():
    step, args = models.scanned(depth=2, rows=1, width=256)
    floor = 2 * sum(x.nbytes for x in jax.tree.leaves(args))
    with pytest.raises(autofit.DoesNotFitError) as caught:
        tune((step, args), floor + 4096)
    error = caught.value
    assert error.budget_bytes < error.least_bytes <= compiled_bytes(step, *args)
    assert "(compiled)" in str(error) and "models.py" in str(error) and "params[0]" in str(error)
    assert "donate=" not in str(error)  # The step returns gradients, so its caller still needs the weights.
    assert tune((step, args), error.least_bytes).peak_bytes <= error.least_bytes


def test_state_over_the_budget_is_refused_without_compiling(monkeypatch):
    monkeypatch.setattr(_prober, "measure", None)
    huge = jax.ShapeDtypeStruct((2**20, 2**20), jnp.float32)
    with pytest.raises(autofit.DoesNotFitError, match=r"4\S* \w+  state\['kernel'\]"):
        autofit.fit_memory(budget="1GiB")(lambda state: state["kernel"].sum()).tune({"kernel": huge})


@pytest.mark.slow
def test_the_largest_batch_is_found_where_memory_is_not_monotonic(config, monkeypatch):
    def jagged(size, lowered):
        return size * (1.3 if jax.tree.leaves(lowered.args_info)[-1].shape[0] % 3 else 1)

    distort(monkeypatch, jagged)
    report = autofit.search(config, batch_size="max")
    assert report.peak_bytes <= report.budget_bytes and report.compiles <= 12
    assert report.batch_size == max(probe.batch_size for probe in report.probes if probe.fits)


def test_the_largest_batch_is_one_that_tiles_divide(config):
    assert autofit.search(config, batch_size="max").batch_size % 8 == 0


@pytest.mark.parametrize("model", [models.mlp(depth=3, rows=16384), models.scanned(depth=4, rows=8192)])
def test_a_budget_that_a_forced_plan_meets_is_met(model):
    step, args = model
    for plan in (Plan(remat="blocks"), Plan(16, "max")):
        budget = int(1.02 * compiled_bytes(autofit.apply(step, plan), *args))
        assert tune(model, budget).peak_bytes <= budget


def test_each_compile_is_announced(caplog):
    caplog.set_level("INFO", "absl")
    report = tune(models.mlp(rows=4096), 8 * MIB)
    said = [message.rpartition(": ")[2] for message in caplog.messages if "compiling" in message]
    assert said == [probe.plan.describe() for probe in report.probes]


def test_the_budget_may_follow_the_step():
    step, args = models.mlp(depth=1)
    for fitted in (autofit.fit_memory(step, budget="1GiB"), autofit.fit_memory(step, "1GiB")):
        assert fitted.tune(*args).budget_bytes == 2**30
    with pytest.raises(autofit.InputError, match="one budget"):
        autofit.fit_memory("1GiB", budget="2GiB")


def test_the_report_says_why_remat_is_faster():
    def loss(weights, x):
        def layer(x, w):
            return jax.nn.softmax(jnp.sin(jax.nn.gelu(jax.nn.standardize(x @ w, axis=0)))), None

        return jax.lax.scan(layer, x, weights)[0].std()

    model = jax.grad(loss), [jax.ShapeDtypeStruct(shape, "float32") for shape in ((8, 16, 16), (2**16, 16))]
    untouched = tune(model, "4GiB")
    report = tune(model, int(0.6 * untouched.peak_bytes))
    assert untouched.plan == Plan() and "Remat saves time" not in repr(untouched)
    assert report.slowdown < 1 and "Remat saves time" in repr(report)


def test_at_a_batch_of_one_the_scores_grow_with_the_batch():
    def step(frozen, w, tokens):
        def loss(w):
            h = frozen[tokens] @ w
            return (jax.nn.softmax(h @ h.mT) @ h @ frozen.T).std()

        return w - jax.grad(loss)(w)

    args = jnp.ones((64, 16)), jnp.ones((16, 16)), jnp.ones((1, 512), int)
    groups = tune((step, args), "1GiB")._explain().before.groups
    assert {group.grows_with_batch for group in groups if "1,512,512" in group.shape} == {True}
