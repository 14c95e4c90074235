import json
import os
import pathlib
import runpy
import shutil
import subprocess
import sys

import pytest
from helpers import assert_same, compiled_bytes

import autofit
from autofit import Plan, targets
from autofit.planner import _prober

CONFIGS = pathlib.Path(__file__).parents[2] / "configs"


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def in_a_process(*argv):
    env = {name: value for name, value in os.environ.items() if name != "JAX_NUM_CPU_DEVICES"}
    env["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    command = [sys.executable, "-m", "autofit", *map(str, argv)]
    return subprocess.run(command, capture_output=True, text=True, env=env, timeout=600)


def test_the_tuned_config_trains_like_the_untouched_step(config, command, tmp_path_factory):
    code, out, err = command("search", config, "--json")
    result = json.loads(out)
    assert code == 0 and "fits" in err
    assert result["batch_size"] == 2048 and result["peak_bytes"] <= result["budget_bytes"] == 4 * 2**20

    moved = shutil.move(config.parent, tmp_path_factory.mktemp("elsewhere") / "project")
    tuned, plain = (runpy.run_path(f"{moved}/{name}.py") for name in ("config_tuned", "config"))
    args = tuned["example_args"](tuned["batch_size"])
    assert tuned["plan"] == Plan.from_dict(result["plan"]) != Plan()
    assert_same(plain["train_step"](*args), tuned["train_step"](*args))
    assert compiled_bytes(tuned["train_step"], *args) == result["peak_bytes"]


def test_a_tuned_config_of_format_1_opens(config):
    (config.parent / "old.py").write_text(
        "import autofit\n"
        "format_version, batch_size, plan, fingerprint = 1, 2048, autofit.Plan(microbatches=8), 'f00d'\n"
        "train_step, example_args = autofit.load_tuned(__file__, format_version=format_version,\n"
        "    batch_size=batch_size, plan=plan, fingerprint=fingerprint, config='config.py',\n"
        "    searched_at='/gone/config.py', budget='4MiB', target='cpu', precision='exact', reserve=0,\n"
        "    mem_fraction=0.9, donate=('params',), batch_axes={'x': 0})\n"
    )
    tuned = runpy.run_path(str(config.parent / "old.py"))
    assert tuned["train_step"].tune(*tuned["example_args"](2048)).plan == Plan(microbatches=8)


@pytest.mark.slow
def test_a_tuned_step_retunes_when_its_model_has_grown(config, caplog):
    before = autofit.search(config, output=config.parent / "tuned.py")
    edit(config, "DEPTH = 6", "DEPTH = 16")
    tuned = runpy.run_path(str(config.parent / "tuned.py"))
    args = tuned["example_args"](2048)
    tuned["train_step"](*args)
    after = tuned["train_step"].tune(*args)
    assert "no longer fits" in caplog.text and "the model" in caplog.text
    assert after.plan != before.plan and after.peak_bytes <= before.budget_bytes


@pytest.mark.slow
def test_the_largest_batch(config):
    report = autofit.search(config, batch_size="max")
    rows = {row.label: row for row in report.frontier}
    assert report.plan.microbatches == 1 and report.compiles <= 4 and report.slowdown <= 1.5
    assert [label for label, row in rows.items() if row.compiled] == ["remat"]
    assert report.batch_size == rows["remat"].batch_size > 1.5 * rows["untouched"].batch_size
    plain = runpy.run_path(str(config))
    larger = plain["example_args"](int(1.03 * report.batch_size) + 1)
    assert compiled_bytes(autofit.apply(plain["train_step"], report.plan), *larger) > report.budget_bytes
    assert autofit.search(config, batch_size="max").compiles == 0
    assert autofit.search(config, batch_size="max", max_slowdown=1).batch_size < report.batch_size


@pytest.mark.slow
def test_the_frontier_at_a_small_batch_is_near_the_largest_that_is_found(config):
    rows = {row.label: row for row in autofit.search(config, batch_size=8).frontier}
    assert rows["remat"].batch_size == pytest.approx(
        autofit.search(config, batch_size="max").batch_size, rel=0.1
    )
    assert rows["bf16 + remat"].batch_size > rows["bf16"].batch_size


@pytest.mark.slow
def test_throughput_is_measured_on_request(config):
    report = autofit.search(config, batch_size="max", objective="throughput", measure=True)
    measured = [row for row in report.frontier if row.measured]
    best = max(measured, key=lambda row: row.examples_per_second)
    assert len(measured) == 3 and (report.plan, report.batch_size) == (best.plan, best.batch_size)


def test_get_config_and_make_train_step(config):
    edit(
        config,
        'budget = "4MiB"\nbatch_size = 2048',
        'def get_config():\n    return {"budget": "3MiB", "batch_multiple": 100}',
    )
    edit(
        config,
        "def train_step",
        "make_train_step = lambda n: lambda params, x: step(params, x.reshape(n, 16))\ndef step",
    )
    report = autofit.search(config)
    assert report.budget_bytes == 3 * 2**20 and report.batch_size % 100 == 0


def test_a_config_builds_its_mesh_over_the_targets_devices(config):
    mesh = 'target = "cpu:8"\nrows = jax.NamedSharding(jax.make_mesh((8,), ("data",)), jax.P("data"))\nDEPTH'
    edit(config, "DEPTH = 6", f"{mesh} = 2\njax.set_mesh(rows.mesh)")
    edit(
        config, "jax.random.normal(key, (batch_size, 16))", "jax.device_put(jnp.ones((batch_size, 16)), rows)"
    )
    result = json.loads(in_a_process("search", config, "--batch-size", "max", "--json").stdout)
    assert result["batch_size"] % 8 == 0
    assert result["batch_size"] * 128 * 4 > result["budget_bytes"] >= result["peak_bytes"]


@pytest.mark.parametrize("target", ["h100", "tpu-v5e"])
@pytest.mark.slow
def test_a_config_on_an_absent_accelerator(target, config, tmp_path):
    if not next(row for row in targets.catalog() if row.name == target).installed:
        required = os.environ.get("AUTOFIT_TEST_REQUIRES", "").split()
        assert target not in required, f"this run must have the compiler for {target}"
        pytest.skip(f"no compiler for {target} on this platform")
    output = tmp_path / "tuned.py"
    done = in_a_process("search", config, "--target", target, "-o", output, "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["target"] == target and result["peak_bytes"] <= result["budget_bytes"]
    assert runpy.run_path(str(output))["plan"] == Plan.from_dict(result["plan"]) != Plan()


@pytest.mark.slow
def test_a_giant_kernel_is_named_and_never_allocated(tmp_path):
    script = (
        "import sys, autofit.cli; code = autofit.cli.run(sys.argv[1:]); "
        "print(*(line for line in open('/proc/self/status') if 'VmHWM' in line)); sys.exit(code)"
    )
    if not os.path.exists("/proc/self/status"):
        pytest.skip("reads the peak resident memory from /proc")
    argv = [sys.executable, "-c", script, "search", CONFIGS / "giant_dense.py", "-o", tmp_path / "tuned.py"]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=300)
    assert done.returncode == 3 and "9.38 GiB" in done.stderr and "[50176,50176]" in done.stderr
    assert int(done.stdout.split()[1]) * 1024 < 2 * 2**30
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("fault", "code", "message"), [(KeyboardInterrupt, 130, "resume"), (RuntimeError, 2, "compiler failed")]
)
@pytest.mark.slow
def test_a_stopped_search_resumes_from_its_probes(config, command, monkeypatch, fault, code, message):
    measure, calls = _prober.measure, []

    def failing(lowered, **options):
        calls.append(None)
        if len(calls) == 2:
            raise fault("INTERNAL")
        return measure(lowered, **options)

    monkeypatch.setattr(_prober, "measure", failing)
    # The budget is near enough for the untouched step to be compiled first, so there is a second compile.
    stopped = command("search", config, "--budget", "7MiB")
    assert stopped[0] == code and message in stopped[2] and "Traceback" not in stopped[2]
    assert not (config.parent / "config_tuned.py").exists()
    probes = json.loads(command("search", config, "--budget", "7MiB", "--json")[1])["probes"]
    assert [probe["compile_seconds"] > 0 for probe in probes[:2]] == [False, True]
