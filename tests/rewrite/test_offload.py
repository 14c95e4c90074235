"""State and residuals in host memory.

On the CPU a transfer lowers to nothing, so values are checked there, and bytes on the H100's compiler.
"""

import json
import re
from unittest import mock

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import assert_same
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from layered import ADAMW, CLIPPED, arguments, layer, rewritten, scanned, step_of, trained, unrolled

import autofit
from autofit import Plan, targets
from autofit._base.units import format_bytes
from autofit.cost import REFERENCE
from autofit.graph import Program, trace
from autofit.planner._costing import Costing
from autofit.rewrite import Rewriter, for_backend
from autofit.rewrite.techniques._tiles import Tiles

ALL = {"optimizer state": 1, "gradients": 1, "weights": 1}
LARGE = {"depth": 16, "width": 128, "hidden": 512}
WEIGHT_BYTES = 16 * 2 * 128 * 512 * 4
H100 = targets.resolve("h100")
on_h100 = pytest.mark.skipif(
    not targets.cuda_compiler().installed or bool(targets.why_not_offload(H100)),
    reason="no CUDA compiler, or a JAX that offloads wrongly",
)


def mixed(loss):
    return lambda params, x: loss(
        jax.tree.map(lambda w: w.astype(jnp.float16).astype(jnp.float32), params), x
    )


def checkpointed(params, x):
    return jnp.mean((jax.lax.scan(jax.checkpoint(layer), x, params["layers"])[0] @ params["head"]) ** 2)


def in_groups(params, x):
    groups = jax.tree.map(lambda w: w.reshape(2, -1, *w.shape[1:]), params["layers"])
    x, _ = jax.lax.scan(lambda x, group: (jax.lax.scan(layer, x, group)[0], None), x, groups)
    return jnp.mean((x @ params["head"]) ** 2)


def transfers(step, args, plan):
    """How many fetches and stores the finished graph has, loops not multiplied out."""
    nodes = [n for n in for_backend(rewritten(step, args, plan), plan, "gpu").walk() if n.op == "transfer"]
    stores = sum(node.outputs[0].on_host for node in nodes)
    return len(nodes) - stores, stores


STEPS = {
    "adamw": (ADAMW, scanned, {}, Plan(offload=ALL)),
    "only the optimizer": (CLIPPED, scanned, {}, Plan(offload={"optimizer state": 0.5})),
    "clipped": (CLIPPED, scanned, {}, Plan(offload=ALL)),
    "lamb": (optax.lamb(1e-2), scanned, {}, Plan(offload=ALL)),
    "adafactor": (optax.adafactor(1e-2, min_dim_size_to_factor=8), scanned, {}, Plan(offload=ALL)),
    "guarded by a cond": (optax.apply_if_finite(ADAMW, 2), scanned, {}, Plan(offload=ALL)),
    "cast weights": (CLIPPED, mixed(scanned), {}, Plan(2, offload=ALL)),
    "its own checkpoints": (CLIPPED, checkpointed, {}, Plan(offload=ALL, offload_residuals=1)),
    "nested loops": (CLIPPED, in_groups, {}, Plan(offload=ALL, offload_residuals=1)),
    "a remainder": (CLIPPED, scanned, {}, Plan(3, "blocks", offload=ALL, offload_residuals=1)),
    "segments": (CLIPPED, scanned, {"rows": 256, "depth": 11}, Plan(remat="max", offload=ALL)),
    "layer inputs": (ADAMW, scanned, {}, Plan(offload_residuals=1, residuals="inputs")),
    "unrolled": (CLIPPED, mixed(unrolled), {"stacked": False}, Plan(offload=ALL)),
    "unrolled, split": (CLIPPED, unrolled, {"stacked": False}, Plan(3, offload=ALL)),
    "unrolled products": (
        ADAMW,
        unrolled,
        {"stacked": False, "depth": 10},
        Plan(remat=0.5, offload_residuals=1, residuals="products"),
    ),
}


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.slow
def test_the_same_training(name):
    tx, loss, sizes, plan = STEPS[name]
    step, args = step_of(tx, loss), arguments(tx, **sizes)
    assert min(transfers(step, args, plan)) > 0
    assert_same(trained(step, args), trained(autofit.apply(step, plan), args), tolerance=1e-4)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("settings", [{}, {"microbatches": 2}, {"shard": "weights"}], ids=str)
@pytest.mark.slow
def test_on_a_mesh(kind, settings):
    mesh, step = jax.make_mesh((2,), ("data",), axis_types=(kind,)), step_of(CLIPPED)
    specs = (PartitionSpec(), PartitionSpec(), PartitionSpec("data"))
    args = jax.device_put(arguments(CLIPPED), tuple(NamedSharding(mesh, spec) for spec in specs))
    with jax.set_mesh(mesh):
        results = trained(autofit.apply(step, Plan(offload=ALL, offload_residuals=1, **settings)), args)
        assert_same(trained(step, args), results, tolerance=1e-4)
    assert results[0]["layers"]["up"].sharding.memory_kind == "pinned_host"


def test_the_step_takes_its_own_results_back_where_they_lie():
    fitted, args = autofit.apply(step_of(ADAMW), Plan(offload={"optimizer state": 1})), arguments(ADAMW)
    params, state, *_ = fitted(*args)
    assert params["head"].sharding.memory_kind == "device"
    assert state[0].mu["head"].sharding.memory_kind == "pinned_host"
    with (
        mock.patch.object(jax, "device_put", side_effect=AssertionError),
        mock.patch.object(jax.stages.Lowered, "compile", side_effect=AssertionError),
    ):
        assert fitted(params, state, args[2])[1][0].count == 2


def test_frozen_weights_move_and_the_batch_does_not():
    def step(head, frozen, x):
        return head - jax.grad(lambda head: scanned({"layers": frozen, "head": head}, x))(head)

    params, _, x = arguments(ADAMW, rows=4096)
    args, plan = (params["head"], params["layers"], x), Plan(offload={"weights": 1})
    assert [v.on_host for v in rewritten(jax.jit(step), args, plan).inputs] == [True] * 4 + [False]
    assert_same(step(*args), autofit.apply(step, plan)(*args))


def test_a_sum_on_the_host_is_zeroed_by_a_loop():
    """XLA would put memory that is not initialised in place of a broadcast, which no run on a CPU shows."""
    plan = Plan(2, offload=ALL)
    graph = for_backend(rewritten(step_of(CLIPPED), arguments(CLIPPED), plan), plan, "gpu")
    makers, slices = graph.producers(), next(n for n in graph.nodes if n.params.get("length") == 2)
    sums = [v for v in slices.scan_inputs(slices.inputs)[1] if v.on_host and v.shape[0] == 6]
    assert len(sums) == 3 and all(makers[v].op == "scan" for v in sums)


def compiled(name, **sizes):
    tx, loss, given, plan = STEPS[name]
    args = jax.eval_shape(lambda: arguments(tx, **given | LARGE | sizes))
    return targets.measure(autofit.apply(step_of(tx, loss), plan, target="h100").lower(*args))[0]


@on_h100
@pytest.mark.parametrize(("name", "copies"), [("adamw", 3), ("cast weights", 4), ("unrolled", 4)])
@pytest.mark.slow
def test_the_device_holds_a_few_layers_of_it(name, copies):
    memory = compiled(name)
    assert memory.total < 0.7 * WEIGHT_BYTES
    assert (copies - 0.25) * WEIGHT_BYTES < memory.host < (copies + 0.25) * WEIGHT_BYTES


@on_h100
def test_the_layers_inputs_are_on_the_host():
    assert compiled("layer inputs", rows=1024).host == 16 * 1024 * 128 * 4


def tuned(budget, **settings):
    settings = {"target": "h100", "placement": "allow-offload"} | settings
    args = jax.eval_shape(lambda: arguments(CLIPPED, **LARGE))
    return autofit.fit_memory(budget, **settings)(step_of(CLIPPED)).tune(*args)


@on_h100
@pytest.mark.slow
def test_the_planner_moves_only_what_it_must_and_reports_it():
    report = tuned(int(3.5 * WEIGHT_BYTES))
    assert [kind for kind, _ in report.plan.offload] == ["optimizer state"]
    assert WEIGHT_BYTES <= report.host_bytes <= 2.1 * WEIGHT_BYTES and report.seconds > 0
    assert report.in_shardings[1][1][0].mu["layers"]["down"].memory_kind == "pinned_host"
    for text in (repr(report), report.explain(), report.to_html()):
        assert f"{format_bytes(report.host_bytes)} of 32.00 GiB" in text


@on_h100
@pytest.mark.slow
def test_a_faster_plan_on_the_device_is_preferred():
    args = jax.eval_shape(lambda: arguments(CLIPPED, rows=16384, **LARGE))
    report = autofit.fit_memory("400MiB", target="h100", placement="allow-offload")(step_of(CLIPPED)).tune(
        *args
    )
    assert report.plan != Plan() and report.host_bytes == 0


@on_h100
@pytest.mark.slow
def test_a_refusal_offers_the_host_and_says_when_that_is_short():
    with pytest.raises(
        autofit.DoesNotFitError, match=r'placement="allow-offload"\. With .* on the host it reaches'
    ):
        tuned(WEIGHT_BYTES, placement="keep")
    with pytest.raises(autofit.DoesNotFitError, match=r"host_budget allows 1\.0 MiB") as refusal:
        tuned(WEIGHT_BYTES, host_budget="1MiB")
    (advised,) = re.findall(r'host_budget="([\w.]+)"', str(refusal.value))
    assert tuned(WEIGHT_BYTES, host_budget=advised).host_bytes > 2 * WEIGHT_BYTES


@on_h100
@pytest.mark.slow
def test_the_compiler_has_the_last_word_on_the_host(monkeypatch):
    monkeypatch.setattr("autofit.planner._costing.pinned_bytes", lambda program: 0)
    monkeypatch.setattr(
        "autofit.planner._prober.measure_apart", lambda *a, **k: (targets.Memory(host=2**21), None)
    )
    with pytest.raises(autofit.DoesNotFitError):
        tuned(WEIGHT_BYTES, host_budget="1MiB")
    assert tuned(WEIGHT_BYTES, host_budget="2MiB").host_bytes == 2**21


@on_h100
@pytest.mark.slow
def test_a_compiler_that_aborts_costs_that_plan_alone(monkeypatch, tmp_path):
    seen = f"import os, pathlib; seen = pathlib.Path({str(tmp_path / 'seen')!r}); "
    once = seen + "seen.exists() or (seen.touch(), os._exit(134)); "
    monkeypatch.setattr("autofit.targets._apart._CHILD", once + targets._apart._CHILD)
    report = tuned(WEIGHT_BYTES)
    assert "ended with code 134" in report.probes[0].memory.failure and report.plan != report.probes[0].plan
    assert any("passed over" in note for note in report.notes)


@pytest.mark.slow
def test_on_a_cpu_target_it_says_why_not():
    assert any("host memory is the device's own" in note for note in tuned("1GiB", target="cpu").notes)
    with pytest.raises(autofit.DoesNotFitError, match="host memory is the device's own"):
        tuned(WEIGHT_BYTES, target="cpu")


@pytest.mark.slow
def test_a_release_that_reads_back_wrongly_never_offloads_on_a_gpu(monkeypatch):
    monkeypatch.setattr("autofit.targets._link._FIRST_SOUND_ON_GPU", (99, 0, 0))
    with pytest.raises(autofit.DoesNotFitError, match=r"Upgrade to JAX 99\.0\.0"):
        tuned(WEIGHT_BYTES)
    with pytest.raises(autofit.TargetError, match="wrong order"):
        autofit.apply(step_of(ADAMW), Plan(offload_residuals=1), target="h100").lower(*arguments(ADAMW))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"offload": "weights"}, "maps each kind to a number"),
        ({"offload": {"weight": 1}}, "weights"),
        ({"offload": {"weights": 2}}, "from 0 to 1"),
        ({"offload_residuals": "all"}, "from 0 to 1"),
        ({"residuals": "input"}, "inputs"),
    ],
)
def test_bad_settings(settings, words):
    with pytest.raises(autofit.InputError, match=words):
        Plan(**settings)


def test_a_plan_is_stored_and_described():
    plan = Plan(offload=ALL | {"weights": 0.5}, offload_residuals=1, residuals="inputs")
    assert Plan.from_dict(json.loads(json.dumps(plan.to_dict()))) == plan
    assert (
        plan.describe()
        == "layer inputs on the host + optimizer state, gradients and 50% of weights on the host"
    )


def test_tiles_are_offered_around_weights_that_are_on_the_host():
    args = jax.eval_shape(lambda: arguments(ADAMW, rows=8192, **LARGE))
    costing = Costing(Rewriter(Program.of(trace(step_of(ADAMW), *args))), REFERENCE, {})
    offered = next(Tiles().options(Plan(offload={"weights": 1}), costing)).settings
    assert any("hidden layers" in dict(cut["tiles"]) for cut in offered)
