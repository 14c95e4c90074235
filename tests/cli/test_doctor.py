import os
import subprocess
from types import SimpleNamespace
from unittest import mock

import jax
import pytest

from autofit import targets
from autofit._base.units import GiB, MiB
from autofit.cli import _doctor
from autofit.cli._doctor import Finding, findings, render
from autofit.targets import _compilers, _host

H100 = "NVIDIA H100 80GB HBM3"
POLICY = "--xla_gpu_memory_fraction_policy"


@pytest.fixture
def machine(monkeypatch):
    """A healthy machine with one idle H100, for a test to spoil."""
    card = mock.Mock(
        platform="gpu",
        device_kind=H100,
        device_memory_bytes_limit=84_942_979_072,
        **{"memory_stats.return_value": {"bytes_limit": 59 * GiB}},
    )
    state = SimpleNamespace(
        environment={},
        packages={"jax": "1.2", "jaxlib": "1.2", "jax-cuda13-plugin": "1.2", "nvidia-cuda-nvcc": "13.0"},
        local_devices=mock.Mock(return_value=[card]),
        cards=f"GPU-a, {H100}, 81559, 4\n",
        users="",
    )

    def nvidia_smi(command, **options):
        return SimpleNamespace(stdout=state.cards if "--query-gpu" in command[1] else state.users)

    jax.devices()  # The backend starts before the environment is replaced.
    monkeypatch.setattr(os, "environ", state.environment)
    monkeypatch.setattr(jax, "local_devices", state.local_devices)
    monkeypatch.setattr(targets, "has_tpu", lambda: False)
    monkeypatch.setattr(targets, "host_memory_bytes", lambda: 1024 * GiB)
    monkeypatch.setattr(targets, "package_version", state.packages.get)
    monkeypatch.setattr(_compilers, "package_version", state.packages.get)
    monkeypatch.setattr(_host.shutil, "which", lambda name: name if name == "nvidia-smi" else None)
    monkeypatch.setattr(_host.subprocess, "run", nvidia_smi)
    return state


def found(text):
    """Returns the one finding that mentions `text`."""
    results = findings()
    assert all(finding.fix for finding in results if finding.level != "ok")
    (finding,) = [finding for finding in results if text in finding.message]
    return finding


def test_the_cap_on_pinned_memory(machine):
    assert targets.HOST_LIMIT_VARIABLE in found("pins at most 64.00 GiB").fix
    machine.environment[targets.HOST_LIMIT_VARIABLE] = "1TB"
    assert found("is ignored").level == "problem"
    machine.environment[targets.HOST_LIMIT_VARIABLE] = "800"
    assert not any("pins" in finding.message for finding in findings())


def test_this_machine():
    assert "x cpu" in render(findings())


def test_a_healthy_machine(machine):
    assert render(findings()).endswith("No problems found.")
    assert found(f"1 x {H100}").level == "ok"
    assert found("jax-cuda13-plugin 1.2").level == "ok"
    assert found("libtpu is not installed").fix == 'pip install "jax[tpu]==1.2"'
    assert "peak_bytes_in_use" in found("nearly full card").fix
    pool = found("75% of it (JAX's default)")
    assert "59.00 GiB" in pool.message and "XLA_CLIENT_MEM_FRACTION" in pool.fix


def test_the_pool_names_its_setting(machine):
    machine.environment["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.5"
    assert found("50% of it (XLA_PYTHON_CLIENT_MEM_FRACTION)").level == "ok"


def test_another_jax_process(machine):
    machine.cards = f"GPU-a, {H100}, 81559, 61500\nGPU-b, {H100}, 81559, 4\n"
    machine.users = "GPU-a, 99999999, python, 61440\n"
    finding = found("python (pid 99999999, 60.00 GiB)")
    assert (finding.level, finding.topic) == ("problem", "GPU 0")
    assert "another JAX process" in finding.message
    assert found("Nothing else").topic == "GPU 1"


@pytest.mark.parametrize(("used", "level"), [(8000, "note"), (40000, "problem")])
def test_users_outside_the_container(machine, used, level):
    machine.cards = f"GPU-a, {H100}, 81559, {used}\n"
    assert found("not visible from here").level == level


def test_this_process_is_not_another_user(machine):
    machine.cards = f"GPU-a, {H100}, 81559, 61500\n"
    machine.users = f"GPU-a, {os.getpid()}, python, 61440\n"
    assert found("Nothing else").level == "ok"


def test_a_driver_that_withholds_sizes_or_hangs(machine, monkeypatch):
    machine.cards = f"GPU-a, {H100}, [N/A], [N/A]\nnoise\nGPU-b, {H100}, 10, 0\n"
    assert [card.total_bytes for card in targets.nvidia_cards()] == [0, 10 * MiB]
    assert found("Nothing else").topic == "GPU 1"
    monkeypatch.setattr(_host.subprocess, "run", mock.Mock(side_effect=subprocess.TimeoutExpired("x", 10)))
    assert targets.nvidia_cards() == []


def test_tensorflow(machine):
    machine.packages["tensorflow"] = "2.20"
    finding = found("tensorflow 2.20")
    assert finding.level == "problem" and "set_visible_devices" in finding.fix
    machine.environment["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
    assert found("tensorflow 2.20").level == "note"
    machine.cards = ""
    assert "tensorflow" not in render(findings())


@pytest.mark.parametrize(
    ("package", "version", "text", "fix"),
    [
        ("autofit", "2025.5", "unrelated project", "pip uninstall autofit"),
        ("jax-cuda13-plugin", "1.1", "must match", "jax-cuda13-plugin==1.2"),
        ("jax-cuda12-plugin", "1.2", "both installed", "pip uninstall"),
    ],
)
def test_clashing_packages(machine, package, version, text, fix):
    machine.packages[package] = version
    finding = found(text)
    assert finding.level == "problem" and fix in finding.fix


@pytest.mark.parametrize(
    ("environment", "text", "level"),
    [
        ({"XLA_CLIENT_MEM_FRACTION": ".9", "XLA_PYTHON_CLIENT_MEM_FRACTION": ".8"}, "both set", "problem"),
        ({"XLA_CLIENT_MEM_FRACTION": "90"}, "more than the whole card", "problem"),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "FALSE"}, "as true", "problem"),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}, "in pieces", "note"),
        ({"XLA_PYTHON_CLIENT_ALLOCATOR": "platform", "XLA_CLIENT_MEM_FRACTION": ".5"}, "no pool", "note"),
        ({"XLA_FLAGS": f"{POLICY}=0.9+", "XLA_CLIENT_MEM_FRACTION": ".5"}, "overrides", "note"),
        ({"XLA_CLIENT_MEM_FRACTION": "4", "TF_FORCE_UNIFIED_MEMORY": "0"}, "more than the whole", "problem"),
        ({"XLA_CLIENT_MEM_FRACTION": "4", "TF_FORCE_UNIFIED_MEMORY": "1"}, "paged slowly", "note"),
        ({"JAX_PLATFORMS": "cpu", "JAX_PLATFORM_NAME": "gpu"}, "leaves out", "problem"),
        (
            {"JAX_NUM_CPU_DEVICES": "4", "XLA_FLAGS": "--xla_force_host_platform_device_count=8"},
            "overrides",
            "note",
        ),
    ],
)
def test_conflicting_settings(machine, environment, text, level):
    machine.environment.update(environment)
    assert found(text).level == level


@pytest.mark.parametrize("environment", [{"XLA_CLIENT_MEM_FRACTION": "90%"}, {"XLA_FLAGS": f"{POLICY}=90%"}])
def test_an_unreadable_fraction_is_one_problem(machine, environment):
    machine.environment.update(environment)
    assert render(findings()).endswith("1 problem found.")


def test_agreeing_platform_settings(machine):
    machine.environment.update(JAX_PLATFORMS="cuda,cpu", JAX_PLATFORM_NAME="gpu")
    assert not list(_doctor._jax_settings())


@pytest.mark.parametrize(
    ("environment", "fix"),
    [
        ({}, "jax[cuda13]"),
        ({"JAX_PLATFORMS": "cpu"}, "unset JAX_PLATFORMS"),
        ({"CUDA_VISIBLE_DEVICES": ""}, "unset CUDA_VISIBLE_DEVICES"),
    ],
)
def test_a_card_that_jax_does_not_use(machine, environment, fix):
    machine.local_devices.return_value = jax.devices("cpu")
    machine.environment.update(environment)
    assert fix in found("JAX runs on the CPU").fix


def test_a_backend_that_cannot_start(machine):
    machine.local_devices.side_effect = RuntimeError("Unable to initialize backend 'cuda'")
    assert found("Unable to initialize").level == "problem"
    assert found("libtpu is not installed").level == "note"


def test_render():
    text = render([Finding("ok", "devices", "1 x cpu."), Finding("problem", "GPU 0", "It is full.", "Wait.")])
    assert text.splitlines() == [
        "ok       devices: 1 x cpu.",
        "problem  GPU 0: It is full.",
        "         Fix: Wait.",
        "",
        "1 problem found.",
    ]
