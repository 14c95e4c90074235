import dataclasses
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from autofit import targets
from autofit._base.errors import InputError, TargetError
from autofit._base.units import GiB, MiB, format_bytes, parse_budget
from autofit.targets import _compilers, _host, _process, _topology
from autofit.targets._memory import parse_rejection
from autofit.targets._specs import SPECS, spec_for_kind

ROOT = Path(__file__).parents[2]
H100 = "NVIDIA H100 80GB HBM3"
H100_BYTES = 84_942_979_072
POLICY = "--xla_gpu_memory_fraction_policy"
ALLOCATOR, UNIFIED = "XLA_PYTHON_CLIENT_ALLOCATOR", "TF_FORCE_UNIFIED_MEMORY"

needs_cuda = pytest.mark.skipif(not targets.cuda_compiler().installed, reason="no CUDA compiler")
needs_tpu = pytest.mark.skipif(not targets.tpu_compiler().installed, reason="no TPU compiler")


@pytest.fixture(autouse=True)
def default_pool(monkeypatch):
    jax.devices()  # XLA reads its flags once, and must not see these tests'.
    for name in (*targets.FRACTION_VARIABLES, ALLOCATOR, UNIFIED):
        monkeypatch.delenv(name, raising=False)


def fake_devices(kind, count=1, limit=None, size=H100_BYTES, **attributes):
    devices = [
        mock.Mock(platform="tpu" if "TPU" in kind else "gpu", device_kind=kind, **attributes)
        for _ in range(count)
    ]
    for device in devices:
        device.device_memory_bytes_limit = size
        device.memory_stats.return_value = limit and {"bytes_limit": limit}
        device.client.devices.return_value = devices
    return devices


def install_only(monkeypatch, **versions):
    monkeypatch.setattr(_compilers, "package_version", lambda name: versions.get(name.replace("-", "_")))
    monkeypatch.delenv("TPU_LIBRARY_PATH", raising=False)


def lower(target, shape, fn=lambda x: jnp.tanh(x) * 2, **jit_options):
    mesh = Mesh(np.array(target.devices(target.count or 1)), ("data",))
    x = jax.ShapeDtypeStruct(shape, jnp.float32, sharding=NamedSharding(mesh, PartitionSpec("data")))
    return jax.jit(fn, **jit_options).lower(x)


def run_python(code):
    env = {
        name: value for name, value in os.environ.items() if name not in ("JAX_NUM_CPU_DEVICES", "XLA_FLAGS")
    }
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("name", "parsed"),
    [
        ("auto", ("auto", None)),
        ("CPU:4", ("cpu", 4)),
        (" H100 : 8 ", ("h100", 8)),
        ("NVIDIA A100_80GB", ("a100-80gb", None)),
        ("GeForce RTX 4090", ("rtx-4090", None)),
        ("v5e:64", ("tpu-v5e", 64)),
        ("TPU v5 lite", ("tpu-v5e", None)),
        ("tpu7x", ("tpu-7x", None)),
        *((name, (name, None)) for name in SPECS),
    ],
)
def test_names(name, parsed):
    assert targets.parse_name(name) == parsed


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("h1000", 'Did you mean "h100"'),
        ("a100", '"a100-40gb" or "a100-80gb"'),
        ("v5e-8", '"tpu-v5e:8"'),
        ("", "autofit targets"),
        ("auto:2", "Drop the count"),
        (None, "must be a name"),
        *((f"h100:{count}", "from 1 to 4096") for count in ("", 0, -1, 1.5, "two", "2:2", 4097, "9" * 5000)),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_names(name, message):
    with pytest.raises(InputError, match=message):
        targets.parse_name(name)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("Tesla T4", "t4"),
        ("NVIDIA L4", "l4"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA A100-PCIE-40GB", "a100-40gb"),
        ("NVIDIA A100-SXM4-80GB", "a100-80gb"),
        ("NVIDIA A100 80GB PCIe", "a100-80gb-pcie"),
        (H100, "h100"),
        ("TPU v5 lite", "tpu-v5e"),
        ("TPU v5", "tpu-v5p"),
        ("NVIDIA A10G", "a10g"),
        ("NVIDIA L40S", "l40s"),
        ("NVIDIA RTX A6000", "rtx-a6000"),
        ("NVIDIA GeForce RTX 3090", "rtx-3090"),
        ("NVIDIA GeForce RTX 5090", "rtx-5090"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA H100 NVL", "h100-nvl"),
        ("NVIDIA GH200 480GB", "gh200"),
        ("NVIDIA GB200", "gb200"),
        ("NVIDIA GH200 144G HBM3e", None),
        ("NVIDIA A10", None),
        ("NVIDIA L40", None),
        ("NVIDIA GeForce RTX 5090 Laptop GPU", None),
        ("Tesla V100-SXM2-32GB", None),
        ("NVIDIA GeForce RTX 3060 Ti", None),
        (f"{H100} MIG 1g.10gb", None),
    ],
)
def test_device_kinds(kind, name):
    assert spec_for_kind(kind) is SPECS.get(name)


def test_auto_is_the_cpu_here():
    target = targets.resolve("auto")
    assert (str(target), target.platform, target.attached) == ("cpu", "cpu", True)
    assert target.devices(2) == jax.devices()[:2]
    with pytest.raises(TargetError, match="JAX_NUM_CPU_DEVICES=1000"):
        target.devices(1000)


def test_the_steps_own_devices_come_first():
    first, second = jax.devices()[:2]
    assert targets.resolve("cpu", [second]).devices(2) == [second, first]


def test_a_named_target_uses_matching_devices():
    cards = fake_devices(H100, count=2)
    assert targets.resolve("auto", cards).name == "h100"
    assert targets.resolve("h100:2", cards[:1]).devices(2) == cards
    for other in ("h100:8", "a100-80gb", "cpu"):
        assert not targets.resolve(other, cards).attached
    assert targets.resolve("cpu", cards).devices(1) == jax.devices()[:1]


def test_a_pcie_card_answers_to_its_familys_name():
    target = targets.resolve("h100", fake_devices("NVIDIA H100 PCIe"))
    assert (target.name, target.attached) == ("h100-pcie", True)
    assert not targets.resolve("h100-pcie", fake_devices(H100)).attached


def test_an_unlisted_card_is_described_from_what_it_reports():
    cards = fake_devices("Quadro P5000", limit=12 * GiB, size=16 * GiB, compute_capability="6.1")
    target = targets.resolve("auto", cards)
    assert (target.name, target.capacity_bytes, target.has_bf16) == ("quadro-p5000", 16 * GiB, False)

    with pytest.raises(TargetError, match="Cannot tell how much memory"):
        targets.resolve("auto", fake_devices("Mystery", size=None))


@pytest.mark.parametrize("limit", [6 * GiB, 8 * GiB, None], ids=["fixed pool", "growing pool", "no limit"])
@pytest.mark.parametrize("kind", ["NVIDIA GeForce RTX 3060", "Quadro P4000", f"{H100} MIG 1g.10gb"])
def test_an_attached_cards_own_size_wins(kind, limit):
    target = targets.resolve("auto", fake_devices(kind, limit=limit, size=8 * GiB))
    allowance = targets.usable(target, parse_budget("100%"))
    assert (target.capacity_bytes, allowance.bytes) == (8 * GiB, 6 * GiB)
    assert allowance.explanation.startswith(f"{kind} has 8.00 GiB")


def test_the_smallest_card_sets_the_size():
    cards = fake_devices(H100) + fake_devices(H100, size=78 * GiB)
    assert targets.resolve("h100", cards).capacity_bytes == 78 * GiB


def test_an_attached_tpu_has_its_allocators_limit():
    target = targets.resolve("auto", fake_devices("TPU v5 lite", limit=15 * GiB, size=16 * GiB))
    assert targets.usable(target, parse_budget("auto")).bytes == 15 * GiB


def test_a_budget_above_the_pool_is_lowered():
    allowance = targets.usable(targets.resolve("h100"), parse_budget("80GiB"))
    assert allowance.bytes == allowance.pool_bytes == int(0.75 * H100_BYTES)
    (note,) = allowance.notes
    assert "from 80.00 GiB to 59.33 GiB" in note and "XLA_CLIENT_MEM_FRACTION" in note
    assert "79.11 GiB" in allowance.explanation and "75%" in allowance.explanation


@pytest.mark.parametrize(
    ("name", "budget", "reserve", "expected"),
    [
        ("h100", "40GiB", 0, 40 * GiB),
        ("h100", "50%", 0, int(0.75 * H100_BYTES) // 2),
        ("h100", "80GiB", GiB, int(0.75 * H100_BYTES) - GiB),
        ("v5e", "16GiB", 0, 16_909_334_528),
        ("cpu", "900TiB", GiB, 900 * 1024 * GiB - GiB),
    ],
)
def test_usable_bytes(name, budget, reserve, expected):
    assert targets.usable(targets.resolve(name), parse_budget(budget), reserve=reserve).bytes == expected


def test_a_reserve_must_leave_something():
    with pytest.raises(InputError, match="leaves nothing"):
        targets.usable(targets.resolve("t4"), parse_budget("auto"), reserve=12 * GiB)


@pytest.mark.parametrize("variable", targets.FRACTION_VARIABLES)
def test_memory_fraction(monkeypatch, variable):
    target, budget = targets.resolve("h100"), parse_budget("80GiB")
    monkeypatch.setenv(variable, ".9")
    allowance = targets.usable(target, budget)
    assert allowance.bytes == int(0.9 * H100_BYTES)
    assert variable in allowance.explanation and variable in allowance.notes[0]
    assert targets.usable(target, budget, mem_fraction=0.5).bytes == H100_BYTES // 2
    monkeypatch.setenv(variable, "most")
    with pytest.raises(InputError, match=variable):
        targets.usable(target, budget)


@pytest.mark.parametrize("fraction", [0, -0.5, 90, float("nan"), True, "0.9"])
def test_bad_memory_fractions(fraction):
    with pytest.raises(InputError, match="memory fraction"):
        targets.usable(targets.resolve("h100"), parse_budget("auto"), mem_fraction=fraction)


@pytest.mark.parametrize(("limit", "expected"), [(40 * GiB, 40 * GiB), (H100_BYTES, int(0.75 * H100_BYTES))])
def test_an_attached_allocator_only_lowers_the_pool(limit, expected):
    target = targets.resolve("auto", fake_devices(H100, limit=limit))
    assert targets.usable(target, parse_budget("auto")).pool_bytes == expected


@pytest.mark.parametrize(
    ("environment", "share"),
    [
        ({"XLA_FLAGS": f"{POLICY}=0.9"}, 0.9),
        ({"XLA_FLAGS": f"{POLICY}=0.9+", "XLA_CLIENT_MEM_FRACTION": "0.5"}, 0.9),
        ({"XLA_FLAGS": f"{POLICY}=0.5-0.9"}, 0.5),
        ({"XLA_FLAGS": f"{POLICY}=0.9", ALLOCATOR: "cuda_async"}, 0.75),
        ({ALLOCATOR: "platform", "XLA_CLIENT_MEM_FRACTION": "0.5"}, 0.95),
        ({UNIFIED: "1"}, 1),
        ({UNIFIED: "true", "XLA_CLIENT_MEM_FRACTION": "4"}, 4),
        ({UNIFIED: "0", "XLA_CLIENT_MEM_FRACTION": "4"}, 1),
    ],
)
def test_other_settings_of_the_pool(monkeypatch, environment, share):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    target = targets.resolve("auto", fake_devices(H100, limit=max(share, 1) * H100_BYTES))
    assert targets.usable(target, parse_budget("1TiB")).bytes == int(share * H100_BYTES)


def test_advice_names_the_setting_that_is_in_force(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", f"{POLICY}=0.5")
    assert f"set {POLICY}=0.95" in targets.usable(targets.resolve("h100"), parse_budget("80GiB")).notes[0]


def test_only_an_auto_budget_on_a_gpu_holds_back_a_margin():
    card = targets.resolve("auto", fake_devices(H100, limit=50 * GiB))
    auto = targets.usable(card, parse_budget("auto"), reserve=GiB)
    assert (auto.bytes, auto.pool_bytes) == (47.5 * GiB, 50 * GiB)
    assert "holds back 3%, which leaves 48.50 GiB" in auto.explanation
    for budget in ("100%", "50GiB", "80GiB"):
        assert targets.usable(card, parse_budget(budget)).bytes == 50 * GiB
    assert targets.usable(targets.resolve("v5e"), parse_budget("auto")).bytes == 16_909_334_528


def test_cpu_devices_share_the_containers_memory(monkeypatch, tmp_path):
    (tmp_path / "job" / "task").mkdir(parents=True)
    (tmp_path / "job" / "memory.max").write_text(f"{64 * MiB}\n")
    (tmp_path / "job" / "task" / "memory.max").write_text("max\n")
    (tmp_path / "own").write_text("0::/job/task\n")
    monkeypatch.setattr(_host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(_host, "_OWN_CGROUPS", tmp_path / "own")
    assert targets.usable(targets.resolve("cpu:4"), parse_budget("auto")).bytes == 12 * MiB


def test_measure_counts_donation_and_constants_once():
    memory, compiled = targets.measure(
        lower(targets.resolve("cpu"), (256, 1024), donate_argnums=0), constant_bytes=3 * MiB
    )
    assert (memory.arguments, memory.outputs, memory.aliased, memory.code) == (MiB, MiB, MiB, 3 * MiB)
    assert memory.total == 4 * MiB + memory.temporaries
    assert compiled is not None
    assert targets.Memory(**json.loads(json.dumps(dataclasses.asdict(memory)))) == memory


@needs_cuda
@pytest.mark.parametrize("name", ["t4", "rtx-3060", "rtx-4090", "rtx-5090", "a100-80gb", "h100:16", "b200"])
def test_gpu_compiler(name):
    target = targets.resolve(name)
    memory, _ = targets.measure(lower(target, (2**26, 1024)))
    assert memory.arguments == 256 * GiB // (target.count or 1)
    assert not memory.rejected and not target.attached
    assert target.devices(1)[0].platform == "gpu"
    assert target.devices(1)[0].device_memory_bytes_limit == target.capacity_bytes
    assert target.devices(1)[0] is targets.resolve(name).devices(1)[0]


@needs_tpu
@pytest.mark.parametrize("name", [name for name in SPECS if name.startswith("tpu")])
def test_tpu_rows_match_the_compiler(name):
    target = targets.resolve(name)
    for count in (1, 3, 64):
        devices = target.devices(count)
        assert len(set(devices)) == count
        assert spec_for_kind(devices[0].device_kind).name == name
        assert devices[0].device_memory_bytes_limit == pytest.approx(target.capacity_bytes, rel=1e-3)


@needs_tpu
def test_tpu_compiler_measures_what_it_refuses():
    shape = (3 * 2**20, 1024)
    assert targets.measure(lower(targets.resolve("v5e"), shape)) == (
        targets.Memory(temporaries=24 * GiB, rejected=True),
        None,
    )
    memory, compiled = targets.measure(lower(targets.resolve("v5e:8"), (1024, 1024)))
    assert memory.arguments == MiB // 2 and compiled is not None


@pytest.mark.parametrize(
    ("name", "count", "shape"),
    [
        ("tpu-v5e", 1, (1, 1)),
        ("tpu-v5e", 2, (2, 2)),
        ("tpu-v5e", 5, (2, 4)),
        ("tpu-v3", 8, (2, 2)),
        ("tpu-v4", 4, (2, 2, 1)),
        ("tpu-v5p", 64, (4, 4, 4)),
        ("tpu-7x", 16, (2, 2, 2)),
    ],
)
def test_smallest_slice(name, count, shape):
    assert _topology.tpu_shape(SPECS[name].chip, count) == shape


def test_itemised_rejection():
    text = """RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm. Used 20.50G of 15.75G hbm.

        Total hbm usage >= 20.75G:
            reserved        258.00M
            program          12.00G
            arguments         8.00G

        Output size 6.50G; shares 6.00G with arguments."""
    assert parse_rejection(text) == targets.Memory(8 * GiB, 13 * GiB // 2, 6 * GiB, 12 * GiB, rejected=True)


@pytest.mark.parametrize(
    ("text", "total"),
    [
        ("Used 1.50T of 31.25G hbm. Exceeded hbm capacity by 1.47T.", 1536 * GiB),
        ("required for HLO temporaries (15.75G) exceeds available HBM (15.75G).", 63 * GiB // 4 + 1),
        ("Allocation (size=34359738368) would exceed memory (size=17179869184) :: #a [space=hbm]", 32 * GiB),
        (
            "Compilation failure: Aborting compilation early because it's unlikely to have enough device "
            "memory. Requires 3.50T, has 90.96G available. If more detailed logging is desired, set",
            3584 * GiB,
        ),
        (
            "TPU TensorCore Hbm usage: 34.50G, SparseCore Hbm usage 174.50G, "
            "exceeding available bytes: 95.74G",
            209 * GiB,
        ),
    ],
)
def test_brief_rejections(text, total):
    assert parse_rejection(f"RESOURCE_EXHAUSTED: {text}") == targets.Memory(temporaries=total, rejected=True)


POOL_IS_FULL = "Out of memory while trying to allocate 7.83GiB with allocator GPU_0_bfc on device 0."
ALL_FAILED = "NOT_FOUND: All configs failed during profiling or were excluded from selection.\nFailures (2):"
SHARED_MEMORY = "RESOURCE_EXHAUSTED: Shared memory size limit exceeded: requested 131072, available: 101376"


@pytest.mark.parametrize(
    "text",
    [
        f"RESOURCE_EXHAUSTED: {POOL_IS_FULL}",
        f"{ALL_FAILED}\nCOMPILATION FAILED: {SHARED_MEMORY}\nEXECUTION FAILED: {POOL_IS_FULL}",
        "INTERNAL: Failed to get configs for: 2 out of 73 instructions. See logs for all failures. Example "
        f"failure: \nAutotuning failed for HLO: %f with error: Failed to profile configs: {POOL_IS_FULL}",
        "RESOURCE_EXHAUSTED: Failed to allocate request for 8.00GiB (8589934592B) on device ordinal 0",
        "INTERNAL: Failed to load in-memory CUBIN: CUDA_ERROR_OUT_OF_MEMORY: out of memory",
        f"{ALL_FAILED}\nEXECUTION FAILED: UNKNOWN: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "RESOURCE_EXHAUSTED: Error loading program: Attempting to reserve 9.00G at the bottom of memory. "
        "That was not possible. There are 2.00G free, 0B reserved, and 2.00G reservable.",
    ],
)
def test_a_compiler_that_runs_out_of_memory_gives_a_miss_with_no_figure(text):
    lowered = mock.Mock(**{"compile.side_effect": jax.errors.JaxRuntimeError(text)})
    assert targets.measure(lowered, constant_bytes=MiB) == (targets.Memory(rejected=True, sized=False), None)


@pytest.mark.parametrize(
    "text",
    [
        "RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem. Used 32.42M of 16.00M vmem.",
        "RESOURCE_EXHAUSTED: Allocation (size=2048) would exceed memory (size=1024) :: [space=vmem]",
        "INTERNAL: something else",
        SHARED_MEMORY,
        f"{ALL_FAILED}\nCOMPILATION FAILED: {SHARED_MEMORY}\nWRONG RESULTS: Output disagrees",
    ],
)
def test_other_compile_errors_propagate(text):
    lowered = mock.Mock(**{"compile.side_effect": jax.errors.JaxRuntimeError(text)})
    with pytest.raises(jax.errors.JaxRuntimeError):
        targets.measure(lowered)


def test_fallbacks_are_for_absent_cards_only():
    triton = RuntimeError("INTERNAL: Couldn't find output tile sizes that satisfy hlo: %dot.24")
    cudnn = RuntimeError("StreamExecutor is null and deviceless cuDNN compilation is not enabled")
    target = targets.resolve("h100")
    assert target.fallback_options(triton) == {"xla_gpu_enable_triton_gemm": False}
    assert list(target.fallback_options(cudnn)) == ["xla_gpu_cudnn_deviceless_compilation_mode"]
    assert target.fallback_options(RuntimeError("something else")) is None
    assert targets.resolve("v5e").fallback_options(triton) is None
    assert targets.resolve("h100", fake_devices(H100)).fallback_options(triton) is None


@pytest.mark.parametrize(
    ("name", "command"),
    [("h100", 'pip install "jax-cuda13-plugin==1.2"'), ("v5e", 'pip install "jax[tpu]==1.2"')],
)
def test_a_missing_compiler_gives_the_install_command(monkeypatch, name, command):
    install_only(monkeypatch, jax="1.2", jaxlib="1.2")
    with pytest.raises(TargetError) as raised:
        targets.resolve(name).devices(1)
    assert command in str(raised.value)
    assert [row.name for row in targets.catalog() if row.installed] == ["cpu"]


def test_v100_needs_cuda_12(monkeypatch):
    install_only(monkeypatch, jax_cuda13_plugin="1.2", nvidia_cuda_nvcc="13.0")
    with pytest.raises(TargetError, match=r"CUDA 13's ptxas.*jax-cuda12-plugin"):
        targets.resolve("v100").devices(1)
    install_only(monkeypatch, jax_cuda12_plugin="1.2", nvidia_cuda_nvcc_cu12="12.9")
    assert _compilers.compiler_for(SPECS["v100"]).installed


@pytest.mark.parametrize("owns_tpu", [False, True])
def test_environment_while_libtpu_loads(monkeypatch, owns_tpu):
    seen = {}

    def get_topology_desc(*args, **kwargs):
        seen.update(os.environ)
        return SimpleNamespace(devices=[])

    monkeypatch.setattr(_topology.topologies, "get_topology_desc", get_topology_desc)
    monkeypatch.setattr(_topology.backend, "backends", lambda: {"tpu" if owns_tpu else "cpu": None})
    monkeypatch.delenv("TPU_SKIP_MDS_QUERY")
    monkeypatch.setenv("TPU_WORKER_ID", "3")
    before = dict(os.environ)
    _topology._tpu_devices.__wrapped__(SPECS["tpu-v5e"].chip, (2, 2))
    assert dict(os.environ) == before
    assert seen["TPU_WORKER_ID"] == "3"
    assert seen == before if owns_tpu else seen["TPU_SKIP_MDS_QUERY"] == "1"


@pytest.mark.parametrize(("pci_class", "skips"), [("0x020000", "1"), ("0xff0000", None)])
def test_auto_skips_the_metadata_query_unless_there_is_a_tpu(monkeypatch, tmp_path, pci_class, skips):
    device = tmp_path / "0000"
    device.mkdir()
    (device / "vendor").write_text("0x1ae0\n")
    (device / "class").write_text(pci_class)
    environment = {}
    monkeypatch.setattr(_host, "_PCI_DEVICES", tmp_path)
    monkeypatch.setattr(_process, "os", SimpleNamespace(environ=environment))
    monkeypatch.setattr(_process, "_backend_started", lambda: False)
    targets.prepare_process("auto")
    assert environment.get("TPU_SKIP_MDS_QUERY") == skips
    assert "JAX_PLATFORMS" not in environment


def test_prepare_process_counts_devices_until_a_backend_starts():
    run_python("""
        import os
        import jax
        before = dict(os.environ), jax.config.values
        from autofit import targets
        targets.catalog(), targets.parse_name("h100")
        assert (dict(os.environ), jax.config.values) == before

        os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=3"
        targets.prepare_process("h100:2")
        assert jax.config.jax_num_cpu_devices == -1
        targets.prepare_process("v5e:8")
        targets.prepare_process("cpu:4")
        assert jax.device_count() == 8
        targets.prepare_process("h100:16")
        assert jax.config.jax_num_cpu_devices == 8
    """)


@needs_cuda
@needs_tpu
def test_compilers_load_late_and_leave_nothing_for_child_processes():
    run_python(f"""
        import subprocess
        from unittest import mock
        import jax
        from autofit import targets

        # The plugin's driver check fails like this on a machine with no card.
        plugin = "jax_plugins.xla_cuda{targets.cuda_compiler().cuda_major}"
        with mock.patch(plugin + ".initialize", side_effect=RuntimeError("no driver")):
            jax.devices()

        before = sorted(subprocess.check_output(["env"]).splitlines())
        x = jax.ShapeDtypeStruct((8,), "float32")
        mesh = jax.sharding.Mesh(targets.resolve("h100").devices(1), ("data",))
        targets.measure(jax.jit(jax.numpy.sin, in_shardings=jax.NamedSharding(mesh, jax.P())).lower(x))
        targets.resolve("v5e").devices(1)
        assert sorted(subprocess.check_output(["env"]).splitlines()) == before
        assert jax.default_backend() == "cpu"
    """)


def test_the_docs_list_every_target():
    lines = (ROOT / "docs" / "targets.md").read_text().splitlines()
    for row in targets.catalog()[1:]:
        (line,) = [line for line in lines if line.startswith(f"| `{row.name}` |")]
        assert f"| {format_bytes(row.capacity_bytes)} | {format_bytes(row.usable_bytes)} |" in line
