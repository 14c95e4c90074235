"""Fused attention as the planner and the user meet it: settings, reports, and the test on a device."""

import dataclasses

import jax
import numpy as np
import pytest
from attentions import BF16, LOOK_ALIKES, WAYS, both_passes, operands
from helpers import needs

import autofit
from autofit import Plan, graph, targets
from autofit.cost import CostModel
from autofit.cost._kernels import attention_call
from autofit.planner._costing import Costing
from autofit.rewrite import Rewriter, attention, in_use, rewrite
from autofit.rewrite.attention import KERNELS, _device


def shapes(length=2048, width=64, dtype=BF16):
    return [jax.ShapeDtypeStruct((1, length, 4, width), dtype)] * 4, jax.ShapeDtypeStruct(
        (1, length), np.int32
    )


def costing(attend, target, args=None):
    traced = graph.trace(both_passes(attend), *(args or shapes()))
    return Costing(Rewriter(graph.Program.of(traced)), CostModel.of(target), {}, target)


def attached(name):
    """The CPU, posing as that device. Each kernel then runs in its library's implementation for a CPU."""
    return dataclasses.replace(targets.resolve(name), attached=True, real_devices=tuple(jax.devices()[:1]))


(TECHNIQUE,) = in_use(Plan(kernels=True))


@pytest.fixture(autouse=True)
def only_cudnn(monkeypatch):
    monkeypatch.setattr(KERNELS["mosaic"], "why_missing", lambda: "tokamax is not installed")
    _device._tested.cache_clear()


def test_the_planner_fuses_unless_it_is_forbidden():
    needs("h100")
    step = jax.jit(both_passes(WAYS["causal"][0]))
    report = autofit.fit_memory("64MiB", target="h100")(step).tune(*shapes())
    assert report.plan == Plan(kernels="cudnn") and report.peak_bytes <= 64 * 2**20
    assert any("stand-in" in note for note in report.notes)
    plain = autofit.fit_memory("64MiB", target="h100", kernels=False)(step).tune(*shapes())
    assert not plain.plan.kernels and report.seconds < plain.seconds


def test_the_report_says_what_would_allow_it():
    needs("h100")
    step = jax.jit(both_passes(WAYS["plain"][0]))
    report = autofit.fit_memory("96MiB", target="h100")(step).tune(*shapes(dtype=np.float32))
    (line,) = (note for note in report.notes if "not fused" in note)
    assert "attentions.py:" in line and 'precision="allow-bf16"' in line


@pytest.mark.parametrize(
    ("attend", "target", "width", "words"),
    [
        (LOOK_ALIKES["dropout"], "h100", 64, "dropout"),
        (WAYS["capped"][0], "h100", 64, "jax-autofit[kernels]"),
        (WAYS["causal"][0], "a100-80gb", 256, "up to 128 on this card"),
        (WAYS["causal"][0], "v100", 64, "no kernel for v100"),
    ],
)
def test_what_the_target_cannot_fuse_is_not_offered(attend, target, width, words):
    estimator = costing(attend, targets.resolve(target), shapes(width=width))
    assert not list(TECHNIQUE.options(Plan(), estimator)) and words in TECHNIQUE.obstacle(estimator)


@pytest.mark.parametrize(
    ("target", "kernel"), [("h100", "cudnn"), ("tpu-v5p", "splash"), ("cpu", "reference")]
)
@pytest.mark.parametrize("stored", [True, "mosaic"])
def test_a_plan_takes_a_kernel_that_the_target_has(stored, target, kernel):
    estimator = costing(WAYS["packed"][0], targets.resolve(target))
    assert TECHNIQUE.adapted(Plan(kernels=stored), estimator) == Plan(kernels=kernel)


@pytest.mark.parametrize(
    ("kernel", "way"),
    [
        ("reference", "learned bias"),
        ("cudnn", "linen"),
        ("cudnn", "jax.nn"),
        ("mosaic", "packed"),
        ("splash", "grouped"),
    ],
)
@pytest.mark.slow
def test_a_sound_kernel_passes_on_the_device(kernel, way):
    if kernel == "mosaic":
        pytest.importorskip("tokamax")
    fused = rewrite(graph.trace(both_passes(WAYS[way][0]), *shapes(width=32)), Plan(kernels=kernel))
    assert attention.why_failed(attention.calls(fused)[-1], attached("h100")) == ""


def ignores_its_mask(real):
    return lambda call, *saved: real(
        call._replace(extras=[np.ones(x.shape, bool) for x in call.extras]), *saved
    )


def is_slightly_off(real):
    return lambda call, *saved: [1.02 * x for x in real(call, *saved)]


def does_not_compile(real):
    def fail(call, *saved):
        raise RuntimeError("No execution plan supports the graph")

    return fail


@pytest.mark.parametrize(
    ("side", "fault", "words"),
    [
        ("forward", ignores_its_mask, "its output is"),
        ("backward", is_slightly_off, "gradient is"),
        ("backward", does_not_compile, "No execution plan"),
    ],
)
@pytest.mark.slow
def test_a_stored_kernel_that_fails_on_the_device_gives_way_to_tiles(
    side, fault, words, monkeypatch, capsys, caplog
):
    monkeypatch.setattr(KERNELS["cudnn"], side, fault(getattr(KERNELS["cudnn"], side)))
    jax.clear_caches()
    estimator = costing(WAYS["padded"][0], attached("h100"), shapes(width=16))
    plan = TECHNIQUE.adapted(Plan.from_dict(Plan(kernels="cudnn", remat="blocks").to_dict()), estimator)
    assert not plan.kernels and plan.remat == "blocks" and dict(plan.tiles)["attention"] > 1
    assert not list(TECHNIQUE.options(Plan(), estimator))
    said = capsys.readouterr().err + caplog.text
    assert said.count("failed its test") == 1 and words in said and "tiles" in said


def test_a_dry_run_uses_the_reference():
    needs("h100")
    step, args = jax.jit(both_passes(WAYS["padded"][0])), operands()
    got = autofit.apply(step, Plan(kernels="cudnn"), target="h100")(*args)
    want = autofit.apply(step, Plan(kernels="reference"))(*args)
    assert all(map(np.array_equal, got, want)) and not all(map(np.array_equal, got, step(*args)))


def test_bad_settings_are_named():
    with pytest.raises(autofit.InputError, match="cudnn"):
        Plan(kernels="cudn")
    with pytest.raises(autofit.InputError, match="kernels"):
        autofit.fit_memory(kernels="cudnn")


@pytest.mark.slow
def test_mosaic_compiles_with_no_card(monkeypatch):
    needs("h100")
    pytest.importorskip("tokamax")
    step = jax.jit(both_passes(WAYS["packed"][0]))
    monkeypatch.setattr(KERNELS["mosaic"], "why_missing", lambda: "")
    lowered = autofit.apply(step, Plan(kernels="mosaic"), target="h100").lower(*shapes(8192))
    assert "mosaic_gpu" in lowered.as_text()
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 8192**2  # No mask is dense.
    newer = costing(WAYS["causal"][0], targets.resolve("b200"))  # It would now fail to assemble.
    assert TECHNIQUE.adapted(Plan(kernels="mosaic"), newer) == Plan(kernels="cudnn")


def test_a_sharded_batch_or_sequence_divides_a_kernels_time_and_a_sharded_width_does_not():
    fused = rewrite(graph.trace(both_passes(WAYS["causal"][0]), *operands()), Plan(kernels="cudnn"))

    def heads_on_a_device(dim):
        placed = graph.place(fused, [(graph.MeshAxis("x", dim - 4, 2),)] * 4)
        return attention_call(attention.calls(placed)[0]).heads

    assert list(map(heads_on_a_device, (0, 1, 3))) == [4, 4, 8]
