"""The user's XLA flags, and the compiler options that autofit adds to them."""

import json

import jax
import jax.numpy as jnp
import models
import pytest
from helpers import compiled_bytes
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from steps import finish, start_python

import autofit
from autofit import Plan, graph, targets
from autofit.rewrite import Rewriter

PASSES = "xla_disable_hlo_passes"
OFFLOADING = "xla_gpu_enable_host_memory_offloading"

needs_cuda = pytest.mark.skipif(not targets.cuda_compiler().installed, reason="no CUDA compiler")


@pytest.fixture(autouse=True)
def no_flags(monkeypatch):
    jax.devices()  # XLA reads its flags once, and must not see these tests'.
    monkeypatch.delenv("XLA_FLAGS", raising=False)


@pytest.fixture
def configure():
    before = {}

    def update(name, value):
        before.setdefault(name, jax.config.values[name])
        jax.config.update(name, value)

    yield update
    for name, value in before.items():
        jax.config.update(name, value)


def test_later_options_win_but_disabled_passes_add_up():
    first, second = {"a": 1, "b": 1, PASSES: "cse,dce"}, {"b": 2, PASSES: "dce,algsimp"}
    assert targets.merged_options(first, second, {PASSES: ""}) == {"a": 1, "b": 2, PASSES: "cse,dce,algsimp"}
    assert first[PASSES] == "cse,dce"


def test_the_flag_is_left_alone_unless_an_option_would_replace_it(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", f"--{PASSES}=cse")
    assert targets.merged_options({"a": 1}, {}) == {"a": 1}
    assert targets.merged_options({PASSES: "dce"}) == {PASSES: "cse,dce"}


def test_a_tiled_step_gets_the_cpus_lean_scheduler_unless_the_user_chose_one(monkeypatch):
    name, users = "xla_cpu_scheduler_type", "CPU_SCHEDULER_TYPE_CONCURRENCY_OPTIMIZED"
    step, args = models.mlp(rows=4096)
    plan = Plan(remat=0.4, tiles={"hidden layers": 4})
    chosen = jax.jit(step, compiler_options={name: users})
    lean, wide = (compiled_bytes(autofit.apply(each, plan), *args) for each in (step, chosen))
    assert lean < 0.6 * wide

    rewriter = Rewriter(graph.Program.of(graph.trace(step, *args)))
    assert name in rewriter.compiler_options(plan, "cpu")
    assert name not in rewriter.compiler_options(plan, "gpu")
    assert name not in rewriter.compiler_options(plan.replace(tiles=()), "cpu")
    monkeypatch.setenv("XLA_FLAGS", f"--{name}={users}")
    assert name not in rewriter.compiler_options(plan, "cpu")


def test_jaxs_own_switch_for_the_remat_pass_is_kept(configure):
    configure("jax_compiler_enable_remat_pass", False)
    assert targets.merged_options({PASSES: "dce"}) == {PASSES: "rematerialization,dce"}


@pytest.mark.parametrize("in_file", [False, True])
def test_flags_are_read_as_xla_reads_them(tmp_path, in_file):
    flags = (
        f""" --{PASSES}=a,b --xla_dump_hlo_module_re="x\\" --{PASSES}=quoted"\n--{PASSES}='c\\d'"""
        f"""\t--xla_cpu_enable_fast_min_max --{PASSES}="e\\f" --{PASSES}=g'h word --{PASSES}=late"""
    )
    (tmp_path / "flags").write_text(flags)
    code = f"""if True:
        import json
        from jax.extend.backend import get_compile_options
        from autofit import targets
        options = get_compile_options(1, 1)
        xla = options.executable_build_options.debug_options.{PASSES}
        print(json.dumps([xla, targets.merged_options({{"{PASSES}": ""}})["{PASSES}"]]))
    """
    ((out, _),) = finish(start_python("-c", code, XLA_FLAGS=str(tmp_path / "flags") if in_file else flags))
    assert json.loads(out) == ["a,b,c\\d,ef,g'h"] * 2


@pytest.mark.parametrize(
    ("flags", "options", "relies"),
    [
        ("", {}, False),
        ("--xla_gpu_enable_latency_hiding_scheduler=true", {PASSES: "cse"}, False),
        (f"--{OFFLOADING}", {}, True),
        (f"--{OFFLOADING}=true --{OFFLOADING}=false", {}, False),
        (f"--{OFFLOADING}=true", {OFFLOADING: False}, False),
        (f"--{OFFLOADING}=true --{PASSES}=rematerialization", {}, False),
        ("", {OFFLOADING: True}, True),
        ("--xla_gpu_memory_limit_slop_factor=70", {}, True),
        ("", {"xla_gpu_memory_limit_slop_factor": 70}, True),
        ("--xla_enable_hlo_passes_only=cse", {}, True),
        ("", {"memory_fitting_level": "O3"}, True),
        ("", {"memory_fitting_level": "O1"}, False),
        ("", {"memory_fitting_effort": 0.5}, True),
        ("", {"memory_fitting_effort": -1.0}, False),
    ],
)
def test_settings_that_rely_on_xlas_remat(monkeypatch, flags, options, relies):
    monkeypatch.setenv("XLA_FLAGS", flags)
    assert targets.relies_on_xla_remat(options) is relies


def test_jaxs_configuration_can_rely_on_xlas_remat(configure):
    configure("jax_memory_fitting_level", "O3")
    assert targets.relies_on_xla_remat({})
    assert not targets.relies_on_xla_remat({"memory_fitting_level": "O2"})
    configure("jax_compiler_enable_remat_pass", False)
    assert not targets.relies_on_xla_remat({})


def test_only_a_gpu_job_of_several_processes_compiles_twice():
    assert targets.compile_rounds("gpu", 1) == targets.compile_rounds("tpu", 2) == [{}]


@needs_cuda
def test_the_gpu_compiler_takes_the_options_of_a_first_round():
    mesh = Mesh(targets.resolve("t4").devices(1), ("data",))
    x = jax.ShapeDtypeStruct((8,), jnp.float32, sharding=NamedSharding(mesh, PartitionSpec()))
    memory, _ = targets.measure(
        jax.jit(jnp.sin, compiler_options=targets.compile_rounds("gpu", 2)[0]).lower(x)
    )
    assert memory.arguments == 32
