"""The device that a step is fitted for, attached or not."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from autofit._base.errors import TargetError
from autofit.targets._host import host_memory_bytes
from autofit.targets._names import parse_name
from autofit.targets._specs import CPU_RATES, SPECS, UNKNOWN_RATES, Gpu, Platform, Rates, spec_for_kind
from autofit.targets._topology import compile_only_devices

# Failures of the GPU compiler that come from having no card to ask, and the options that avoid them.
_GPU_FALLBACKS: tuple[tuple[str, dict[str, Any]], ...] = (
    (
        r"deviceless cuDNN compilation is not enabled",
        {"xla_gpu_cudnn_deviceless_compilation_mode": "CUDNN_DEVICELESS_COMPILATION_ALWAYS"},
    ),
    (r"(?i)triton|\btiling|\btile sizes?\b|gemm_fusion", {"xla_gpu_enable_triton_gemm": False}),
)


@dataclass(frozen=True)
class Target:
    """One kind of device. Make one with `resolve`.

    Attributes:
      name: The canonical name, with no count. An attached device that is not in the table is named
        after its kind, and only "auto" resolves to it.
      count: The number of devices asked for, if any was.
      platform: "cpu", "gpu" or "tpu".
      attached: Whether the step's real devices are the target. If not, a step can only be compiled.
      capacity_bytes: The memory of one device, as it reports it if attached; for the CPU, of the machine.
      flops: Peak FLOP/s of a float32 matrix product at JAX's default precision.
      bf16_flops: The same for bfloat16.
      bandwidth: Bytes per second to and from its memory.
      has_bf16: False for a card that must emulate bfloat16.
      description: The product's name.
      limit_bytes: The limit that an attached accelerator's allocator reports, if it does.
      real_devices: The step's devices, if they are the target.
    """

    name: str
    count: int | None
    platform: Platform
    attached: bool
    capacity_bytes: int
    flops: float
    bf16_flops: float
    bandwidth: float
    has_bf16: bool
    description: str
    limit_bytes: int | None = None
    real_devices: tuple[jax.Device, ...] = field(default=(), repr=False)

    def __str__(self) -> str:
        return self.name if self.count is None else f"{self.name}:{self.count}"

    @property
    def capability(self) -> int | None:
        """A listed card's major CUDA compute capability."""
        chip = SPECS[self.name].chip if self.name in SPECS else None
        return chip.architecture.capability[0] if isinstance(chip, Gpu) else None

    def devices(self, n: int) -> list[jax.Device]:
        """Returns `n` devices to lower against: real ones for the CPU and if attached, else compile-only.

        Raises:
          TargetError: If the compiler is missing, or there are too few real devices.
        """
        if not self.attached and self.platform != "cpu":
            return compile_only_devices(SPECS[self.name], n)
        devices = list(self.real_devices)
        if len(devices) < n:
            peers = _peers(devices[0]) if devices else _cpu_devices()
            devices += [device for device in peers if device not in self.real_devices]
        if len(devices) < n:
            advice = (
                f"Set JAX_NUM_CPU_DEVICES={n} before JAX starts."
                if self.platform == "cpu"
                else f'To compile without them, give a target with a count, such as "h100:{n}".'
            )
            raise TargetError(f"The step needs {n} {self.name} devices, but JAX has {len(devices)}. {advice}")
        return devices[:n]

    def fallback_options(self, error: BaseException) -> dict[str, Any] | None:
        """Returns options to compile again with, if `error` is a known result of having no card.

        They can change the step's memory and speed, so report them, and run with them.
        """
        if self.attached or self.platform != "gpu":
            return None
        return next((dict(options) for text, options in _GPU_FALLBACKS if re.search(text, str(error))), None)


def resolve(name: str, devices: Sequence[jax.Device] | None = None) -> Target:
    """Returns the target that a name stands for.

    Args:
      name: "auto", "cpu" or a device's name, the last two with an optional count, as in "h100:8".
      devices: The real devices that hold the step's arguments; by default, JAX's first device.
        They are the target if the name is "auto", or names their kind and there are enough of it.
    """
    name, count = parse_name(name)
    real = tuple(devices if devices is not None else ()) or (jax.devices()[0],)
    on_cpu = real[0].platform == "cpu"
    if name == "cpu" or (name == "auto" and on_cpu):
        return describe("cpu", count, real if on_cpu else ())
    spec = None if on_cpu else spec_for_kind(real[0].device_kind)
    if spec is None:
        return _unlisted(real) if name == "auto" else describe(name, count)
    is_named = name in ("auto", spec.name, spec.variant_of)
    if is_named and (count is None or count <= len(real) or count <= len(_peers(real[0]))):
        return describe(spec.name, count, real)
    return describe(name, count)


def describe(name: str, count: int | None = None, real: tuple[jax.Device, ...] = ()) -> Target:
    """Returns the target with a canonical name. With no real devices this starts no backend."""
    if name == "cpu":
        return Target(
            name, count, "cpu", bool(real), host_memory_bytes(), *CPU_RATES, True, "CPU", None, real
        )
    spec = SPECS[name]
    return Target(
        name,
        count,
        spec.platform,
        bool(real),
        _reported_capacity(real) or spec.capacity_bytes,
        *spec.rates,
        spec.has_bf16,
        # The table's description has a size in it, and cards of one kind come in several.
        real[0].device_kind if real and spec.platform == "gpu" else spec.description,
        _allocator_limit(real),
        real,
    )


def _unlisted(real: tuple[jax.Device, ...]) -> Target:
    """Describes attached devices that are not in the table."""
    kind, capacity = real[0].device_kind, _reported_capacity(real)
    platform: Platform = "tpu" if real[0].platform == "tpu" else "gpu"
    if not capacity:
        raise TargetError(
            f"Cannot tell how much memory the attached {kind} has: it is not listed, and reports neither "
            "its size nor a limit. Name a similar target from `autofit targets`."
        )
    has_bf16 = not re.fullmatch(r"[1-7]\.\d", str(getattr(real[0], "compute_capability", "")))
    rates: Rates = UNKNOWN_RATES if has_bf16 else UNKNOWN_RATES._replace(bf16_flops=UNKNOWN_RATES.flops)
    name = "-".join(re.findall(r"[a-z0-9.]+", kind.lower()))
    return Target(name, None, platform, True, capacity, *rates, has_bf16, kind, _allocator_limit(real), real)


def _reported_capacity(devices: Sequence[jax.Device]) -> int | None:
    """Returns the memory of the smallest of `devices`, if they say.

    A card, or a MIG slice of one, gives its own total. Its allocator's limit would not do: that is the
    pool on JAX 0.10, but from 0.12 the whole card, to which the pool may grow.
    """
    sizes = (getattr(card, "device_memory_bytes_limit", None) for card in devices if card.platform == "gpu")
    return min(filter(None, sizes), default=None) or _allocator_limit(devices)


def _allocator_limit(devices: Sequence[jax.Device]) -> int | None:
    limits = []
    for device in devices:
        try:
            limits.append((device.memory_stats() or {}).get("bytes_limit"))
        except RuntimeError:  # Another host's device, or an allocator that keeps no statistics.
            continue
    return min(filter(None, limits), default=None)


def _peers(device: jax.Device) -> list[jax.Device]:
    return [other for other in device.client.devices() if other.device_kind == device.device_kind]


def _cpu_devices() -> list[jax.Device]:
    try:
        return list(jax.devices("cpu"))
    except RuntimeError as error:
        raise TargetError(
            f"Cannot compile for the CPU: JAX has no such backend ({error}). Add cpu to JAX_PLATFORMS."
        ) from error
