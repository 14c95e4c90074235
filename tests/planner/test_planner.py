import concurrent.futures
import dataclasses
import math
import pathlib

import jax
import jax.numpy as jnp
import models
import pytest
import wide_models
from helpers import compiled_bytes, needs

import autofit
from autofit import Plan, cost, graph
from autofit.planner import Goal, _cache, _costing, _prober, _propose
from autofit.rewrite import Rewriter
from autofit.rewrite.techniques._tiles import Tiles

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


@pytest.mark.parametrize(("over", "is_compiled"), [(1.5, True), (2, False)])
def test_the_untouched_step_is_compiled_first_unless_it_is_far_too_large(over, is_compiled):
    step, args = models.mlp(rows=4096)
    costing = _costing.Costing(Rewriter(graph.Program.of(graph.trace(step, *args))), cost.REFERENCE, {})
    fixed, working, _ = costing.estimate(Plan())
    report = tune((step, args), int(fixed + working / over))
    assert (report.probes[0].plan == Plan()) == is_compiled


def test_remat_is_tried_on_a_coarse_split_where_it_saves_much():
    step, args = models.scanned(depth=64, rows=16384)
    costing = _costing.Costing(Rewriter(graph.Program.of(graph.trace(step, *args))), cost.REFERENCE, {})
    least = costing.estimate(Plan(remat="max", tiles=())).working
    plan = _propose.ranked(costing, Goal((Plan(),), whole_batch=False), lambda _: 0.6 * least)[0]
    assert plan.microbatches == 2 and plan.remat


def test_the_next_fastest_split_is_tried_when_remat_leaves_one_too_large():
    step, args = models.transformer(rows=32, length=128, depth=4, width=64)
    costing = _costing.Costing(Rewriter(graph.Program.of(graph.trace(step, *args))), cost.REFERENCE, {})
    room = 0.12 * costing.estimate(Plan()).working
    plan = _propose.ranked(costing, Goal((Plan(),), whole_batch=False), lambda _: room)[0]
    assert plan.microbatches == 2 and plan.remat and costing.estimate(plan).working <= room


def test_a_coarse_split_is_tried_with_remat_where_remat_alone_only_just_fits():
    step, args = models.transformer(rows=64, length=512, depth=4, width=256)
    costing = _costing.Costing(Rewriter(graph.Program.of(graph.trace(step, *args))), cost.REFERENCE, {})
    room = 0.24 * costing.estimate(Plan()).working
    plans = _propose.ranked(costing, Goal((Plan(),), whole_batch=False), lambda _: room)
    fitting = [plan for plan in plans if costing.estimate(plan).working <= room]
    assert any(plan.microbatches == 1 and not plan.tiles for plan in fitting)
    assert fitting[0].microbatches == 2 and fitting[0].remat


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
    assert first.model_bytes < 8 * MIB < first.peak_bytes
    assert report.peak_bytes <= 8 * MIB
    assert last.predicted_bytes == pytest.approx(last.peak_bytes, rel=0.15)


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


def test_xlas_own_remat_is_tried_before_bf16_as_a_last_resort(monkeypatch):
    needs("t4")
    measure, tried = _prober.Prober._measure, []

    def noting(self, step, plan, lowered):
        tried.append(plan)
        return measure(self, step, plan, lowered)

    monkeypatch.setattr(_prober.Prober, "_measure", noting)
    distort(monkeypatch, lambda size, _: size if tried[-1].bf16 or tried[-1].xla_remat else 512 * MIB)
    assert tune(inverting(), 64 * MIB, target="t4", precision="allow-bf16").plan == Plan(xla_remat=True)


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
    huge = jax.ShapeDtypeStruct((2**16, 2**16), jnp.float32)
    with pytest.raises(autofit.DoesNotFitError, match=r"16.00 GiB  state\['kernel'\]"):
        autofit.fit_memory(budget="1GiB")(lambda state: state["kernel"].sum()).tune({"kernel": huge})


def test_the_largest_batch_is_found_where_memory_is_not_monotonic(config, monkeypatch):
    def jagged(size, lowered):
        return size * (1.3 if jax.tree.leaves(lowered.args_info)[-1].shape[0] % 3 else 1)

    distort(monkeypatch, jagged)
    report = autofit.search(config, batch_size="max")
    assert report.peak_bytes <= report.budget_bytes and report.compiles <= 12
    assert report.batch_size == max(probe.batch_size for probe in report.probes if probe.fits)


def test_the_largest_batch_is_one_that_tiles_divide(config):
    assert autofit.search(config, batch_size="max").batch_size % 8 == 0


def test_the_cache_is_keyed_by_the_budget_and_the_graph():
    model = models.mlp(rows=4096)
    cold, warm = tune(model, 8 * MIB), tune(model, 8 * MIB)
    assert (warm.plan, warm.compiles, len(warm.probes)) == (cold.plan, 1, 1)
    assert tune(model, 3 * MIB).plan != cold.plan
    assert tune(models.mlp(rows=512), 8 * MIB).plan == Plan()


@pytest.mark.parametrize("damage", [b"", b"\xff\x00{", b"[]", b'{"checksum": "0", "value": {"a": 2}}'])
def test_a_damaged_entry_is_a_miss(cache_dir, damage):
    _cache.store("key", {"a": 1})
    assert _cache.load("key") == {"a": 1}
    (entry,) = cache_dir.iterdir()
    entry.write_bytes(damage)
    assert _cache.load("key") is None


def test_a_cache_that_cannot_be_written_is_a_miss(monkeypatch):
    monkeypatch.setenv("AUTOFIT_CACHE_DIR", str(pathlib.Path(__file__) / "cache"))
    assert tune(models.mlp(depth=1), "1GiB").compiles == 1


def test_concurrent_writers_leave_a_whole_entry(cache_dir):
    def write_and_read(n):
        _cache.store("key", [n] * 1000)
        return len(set(_cache.load("key")))

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert set(pool.map(write_and_read, range(200))) == {1}
    assert len(list(cache_dir.iterdir())) == 1


def test_the_leanest_plan_skips_no_tiles_where_bands_would_hold_more():
    def loss(*qkv):
        return jax.nn.dot_product_attention(*map(jnp.sin, qkv), is_causal=True).std()

    args = [jax.ShapeDtypeStruct((64, 1024, 4, 64), "float32")] * 3
    step = graph.Program.of(graph.trace(jax.grad(loss, (0, 1, 2)), *args))
    costing = _costing.Costing(Rewriter(step), cost.REFERENCE, {})
    lean = _propose.leanest(costing, Plan(), slowdown=10)
    assert lean.tiles and not lean.skip_masked
    assert costing.estimate(lean).working < costing.estimate(lean.replace(skip_masked=True)).working


def test_two_small_sizes_of_tile_are_offered_when_the_smallest_leaves_remat_no_time():
    step, args = wide_models.flax_attention()
    costing = _costing.Costing(Rewriter(graph.Program.of(graph.trace(step, *args))), cost.REFERENCE, {})

    def counts(seconds):
        return {
            dict(p.tiles)["attention"] for p in Tiles().leanest(Plan(), costing, seconds, False) if p.tiles
        }

    finest = max(counts(math.inf))
    seconds = costing.estimate(Plan(tiles={"attention": finest})).seconds
    assert counts(1.1 * seconds) >= {finest // 2, finest // 4} and finest not in counts(1.1 * seconds)


def test_the_runner_up_wins_where_the_leanest_plan_compiles_badly(config, monkeypatch):
    first, second = Plan(remat="max", tiles=()), Plan(remat="blocks")
    probe = _prober.Prober.probe

    def disappointing(self, step, plan, **options):
        with monkeypatch.context() as patch:
            distort(patch, lambda size, _: size * (10 if plan == first else 1))
            return probe(self, step, plan, **options)

    monkeypatch.setattr(_prober.Prober, "probe", disappointing)
    monkeypatch.setattr("autofit.planner._batch.leanest", lambda *_: first)
    monkeypatch.setattr("autofit.planner._batch.lean_plans", lambda *_: [first, second])
    report = autofit.search(config, batch_size="max", max_slowdown=10)
    assert report.probes[0].plan == first and report.plan == second
