"""Devices that can be compiled for but not run on.

Both of XLA's accelerator compilers work from a description of the hardware. libtpu knows its own
chips by name; the CUDA plugin is handed a card's limits as a text proto. Neither opens a device.
"""

import contextlib
import functools
import importlib
import math
import os
import threading
from collections.abc import Iterator
from typing import Any

import jax
from jax.experimental import topologies
from jax.extend import backend

from autofit import _compat as compat
from autofit._base.errors import TargetError
from autofit.targets._compilers import compiler_for
from autofit.targets._specs import Gpu, Spec, Tpu

# As on NVIDIA's HGX boards, which most clusters are built of.
_CARDS_PER_HOST = 8

# What libtpu would otherwise ask a cloud metadata server for. The slice named here does not limit
# which topologies can be described.
_LIBTPU_DEFAULTS = {
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}
# libtpu sets these from C as it loads, so `os.environ` misses them but child processes inherit them.
_SET_BY_LIBTPU = ("CLOUD_TPU_ACCELERATOR_TYPE", "CLOUD_TPU_TASK_ID", "TPU_PREMAPPED_BUFFER_SIZE")

_lock = threading.Lock()


def compile_only_devices(spec: Spec, n: int) -> list[jax.Device]:
    """Returns `n` devices from the smallest topology that holds them, the same ones on every call."""
    compiler = compiler_for(spec)
    if not compiler.installed:
        raise TargetError(f"Cannot compile for {spec.name}: {compiler.status}. Run: {compiler.install}")
    try:
        with _lock:
            if isinstance(spec.chip, Tpu):
                devices = _tpu_devices(spec.chip, tpu_shape(spec.chip, n))
            else:
                config = gpu_config(spec, spec.chip, compiler.cuda_major)
                devices = _gpu_devices(config, gpu_shape(n), compiler.cuda_major)
                compat.use_stand_ins(devices[0].client)
    except (RuntimeError, ImportError, OSError) as error:
        raise TargetError(
            f"Cannot compile for {spec.name}:{n}: {compiler.status} could not describe it ({error}). "
            f"The compiler may be too old for this device, or not match JAX. Try: {compiler.install}"
        ) from error
    return list(devices[:n])


def tpu_shape(chip: Tpu, n: int) -> tuple[int, ...]:
    """Returns the chips along each side of the smallest slice with `n` devices."""
    shape = [1] * chip.dimensions
    if n > chip.devices_per_chip:
        shape[:2] = 2, 2  # Past one chip, slices are made of whole hosts.
    while math.prod(shape) * chip.devices_per_chip < n:
        shape[len(shape) - 1 - shape[::-1].index(min(shape))] *= 2
    return tuple(shape)


def gpu_shape(n: int) -> tuple[int, ...]:
    """Returns partitions, hosts in each and cards in each host."""
    return 1, math.ceil(n / _CARDS_PER_HOST), min(n, _CARDS_PER_HOST)


def gpu_config(spec: Spec, chip: Gpu, cuda_major: int) -> str:
    """Returns a card's `GpuTargetConfigProto`, with only the fields that every supported XLA parses."""
    architecture = chip.architecture
    major, minor = architecture.capability
    extension = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    return f"""
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} minor: {minor} {extension} }}
          device_memory_size: {spec.capacity_bytes}
          memory_bandwidth: {int(spec.rates.bandwidth)}
          l2_cache_size: {chip.l2_bytes}
          clock_rate_ghz: {chip.clock_ghz}
          core_count: {chip.cores}
          fpus_per_core: {architecture.fpus}
          threads_per_core_limit: {architecture.threads}
          threads_per_block_limit: 1024
          threads_per_warp: 32
          shared_memory_per_core: {architecture.shared_bytes}
          shared_memory_per_block_optin: {architecture.shared_bytes_per_block}
          shared_memory_per_block: 49152
          registers_per_core_limit: 65536
          registers_per_block_limit: 65536
          block_dim_limit_x: 2147483647
          block_dim_limit_y: 65535
          block_dim_limit_z: 65535
        }}
        platform_name: "CUDA"
        dnn_version_info {{ major: 9 minor: 10 }}
        runtime_version {{ major: {cuda_major} minor: {9 if cuda_major == 12 else 0} }}
        device_description_str: "{spec.description}"
    """


@functools.cache
def _tpu_devices(chip: Tpu, shape: tuple[int, ...]) -> tuple[jax.Device, ...]:
    options: dict[str, Any] = {}
    if math.prod(shape) == 1:
        options["chips_per_host_bounds"] = (1, 1, 1)
    if chip.megacore:
        options["chip_config_name"] = "megacore"
    with _libtpu_environment():
        return tuple(
            topologies.get_topology_desc(f"{chip.topology}:{_join(shape)}", "tpu", **options).devices
        )


@functools.cache
def _gpu_devices(config: str, shape: tuple[int, ...], cuda_major: int) -> tuple[jax.Device, ...]:
    describe = functools.partial(
        topologies.get_topology_desc, platform="cuda", target_config=config, topology=_join(shape)
    )
    try:
        return tuple(describe().devices)
    except NotImplementedError:
        # Unless JAX_PLATFORMS rules CUDA out, the plugin looks for a driver as JAX starts and, finding
        # none, never registers. Compiling needs no driver, so call its entry point again.
        with _environment({"JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}):
            importlib.import_module(f"jax_plugins.xla_cuda{cuda_major}").initialize()
        return tuple(describe().devices)


def _libtpu_environment() -> contextlib.AbstractContextManager[None]:
    if "tpu" in backend.backends():  # libtpu is loaded already, and describes real chips.
        return contextlib.nullcontext()
    settings = {name: os.environ.get(name, default) for name, default in _LIBTPU_DEFAULTS.items()}
    return _environment(settings | {"TPU_SKIP_MDS_QUERY": "1"}, also_restore=_SET_BY_LIBTPU)


@contextlib.contextmanager
def _environment(settings: dict[str, str], also_restore: tuple[str, ...] = ()) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in (*settings, *also_restore)}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
                os.unsetenv(name)
            else:
                os.environ[name] = value


def _join(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))
