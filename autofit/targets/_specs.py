"""What is known about each device. A new target is one more row in `SPECS`.

Every figure is per JAX device. A TPU v3 or 7x chip is two devices; the two cores of a v4 or v5p
chip act as one. Rates are peak figures for dense matrix products, of which `cost/` takes a share.

A card's memory is the total that CUDA reports, a little under the figure in `nvidia-smi`, and varies by a
percent or so between drivers. It comes from XLA's own device descriptions for the V100, RTX A6000, A100 SXM,
H100 SXM and PCIe, B200 and GB200, and from public logs for the others. The GH200 and GB200 count none of the
Grace CPU's. A TPU's is the limit that libtpu reports. CUDA's `deviceQuery` prints all that a new card needs.
"""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from autofit._base.units import KiB, MiB

Platform = Literal["cpu", "gpu", "tpu"]


class Rates(NamedTuple):
    """FLOP/s for float32 inputs at JAX's default precision, FLOP/s for bfloat16, and bytes/s.

    That precision is TF32 from Ampere on, and bfloat16 on a TPU.
    """

    flops: float
    bf16_flops: float
    bandwidth: float


class Architecture(NamedTuple):
    """A CUDA compute capability, with the limits of one of its multiprocessors."""

    capability: tuple[int, int]
    fpus: int
    threads: int
    shared_bytes: int
    shared_bytes_per_block: int


class Gpu(NamedTuple):
    """What XLA must be told to compile for a card that it cannot query."""

    architecture: Architecture
    cores: int
    clock_ghz: float
    l2_bytes: int


class Tpu(NamedTuple):
    """How libtpu names a generation's slices, and how their chips are laid out."""

    topology: str
    dimensions: int
    devices_per_chip: int = 1
    megacore: bool = False


@dataclass(frozen=True)
class Spec:
    """One kind of accelerator.

    Attributes:
      name: The canonical target name.
      description: The product's name.
      kind: A pattern found in the `device_kind` of such a device, and of no other.
      capacity_bytes: What CUDA reports as a card's total, or the TPU compiler's limit.
      rates: Its peak speeds.
      chip: What its compiler needs to know.
      aliases: Other names. Case, punctuation and a maker's prefix never matter.
      variant_of: A target whose name also stands for this device when it is attached.
    """

    name: str
    description: str
    kind: str
    capacity_bytes: int
    rates: Rates
    chip: Gpu | Tpu
    aliases: tuple[str, ...] = ()
    variant_of: str | None = None

    @property
    def platform(self) -> Platform:
        return "gpu" if isinstance(self.chip, Gpu) else "tpu"

    @property
    def has_bf16(self) -> bool:
        return isinstance(self.chip, Tpu) or self.chip.architecture.capability >= (8, 0)


# Round figures for a few cores, and for a modest card. Only their ratios rank plans.
CPU_RATES = Rates(100e9, 100e9, 10e9)
UNKNOWN_RATES = Rates(10e12, 20e12, 300e9)

_VOLTA = Architecture((7, 0), 64, 2048, 96 * KiB, 96 * KiB)
_TURING = Architecture((7, 5), 64, 1024, 64 * KiB, 64 * KiB)
_AMPERE = Architecture((8, 0), 64, 2048, 164 * KiB, 163 * KiB)
_AMPERE_RTX = Architecture((8, 6), 128, 1536, 100 * KiB, 99 * KiB)
_ADA = Architecture((8, 9), 128, 1536, 100 * KiB, 99 * KiB)
_HOPPER = Architecture((9, 0), 128, 2048, 228 * KiB, 227 * KiB)
_BLACKWELL = Architecture((10, 0), 128, 2048, 228 * KiB, 227 * KiB)
_BLACKWELL_RTX = Architecture((12, 0), 128, 1536, 100 * KiB, 99 * KiB)

# fmt: off
SPECS = {spec.name: spec for spec in (
    Spec("t4", "NVIDIA T4", r"\bT4$", 15_637_086_208,
         Rates(8.1e12, 8.1e12, 320e9), Gpu(_TURING, 40, 1.59, 4 * MiB)),
    Spec("l4", "NVIDIA L4", r"\bL4$", 23_580_639_232,
         Rates(60e12, 121e12, 300e9), Gpu(_ADA, 58, 2.04, 48 * MiB)),
    Spec("a10g", "NVIDIA A10G", r"\bA10G$", 22_587 * MiB,
         Rates(35e12, 70e12, 600e9), Gpu(_AMPERE_RTX, 80, 1.71, 6 * MiB)),
    Spec("l40s", "NVIDIA L40S", r"\bL40S$", 47_576_711_168,
         Rates(183e12, 362e12, 864e9), Gpu(_ADA, 142, 2.52, 96 * MiB)),
    Spec("v100", "NVIDIA V100 16 GB", r"\bV100.*16GB$", 16_935_682_048,
         Rates(15.7e12, 15.7e12, 898e9), Gpu(_VOLTA, 80, 1.53, 6 * MiB), ("v100-16gb",)),
    Spec("rtx-3060", "NVIDIA GeForce RTX 3060 12 GB", r"RTX 3060$", 12_485_525_504,
         Rates(12.7e12, 25.5e12, 360e9), Gpu(_AMPERE_RTX, 28, 1.777, 2304 * KiB), ("3060",)),
    Spec("rtx-3090", "NVIDIA GeForce RTX 3090", r"RTX 3090$", 25_414_860_800,
         Rates(35.6e12, 71.2e12, 936e9), Gpu(_AMPERE_RTX, 82, 1.695, 6 * MiB), ("3090",)),
    Spec("rtx-4090", "NVIDIA GeForce RTX 4090", r"RTX 4090$", 25_250_627_584,
         Rates(82.6e12, 165e12, 1008e9), Gpu(_ADA, 128, 2.52, 72 * MiB), ("4090",)),
    Spec("rtx-5090", "NVIDIA GeForce RTX 5090", r"RTX 5090$", 33_660_534_784,
         Rates(105e12, 210e12, 1792e9), Gpu(_BLACKWELL_RTX, 170, 2.407, 96 * MiB), ("5090",)),
    Spec("rtx-a6000", "NVIDIA RTX A6000", r"RTX A6000$", 51_041_271_808,
         Rates(77.4e12, 155e12, 768e9), Gpu(_AMPERE_RTX, 84, 1.8, 6 * MiB), ("a6000",)),
    Spec("a100-40gb", "NVIDIA A100 40 GB", r"\bA100.*40GB$", 42_298_834_944,
         Rates(156e12, 312e12, 1555e9), Gpu(_AMPERE, 108, 1.41, 40 * MiB),
         ("a100-40", "a100-40g", "a100-40gb-pcie", "a100-pcie-40gb")),
    Spec("a100-80gb", "NVIDIA A100 80 GB", r"\bA100.*80GB$", 85_100_068_864,
         Rates(156e12, 312e12, 2039e9), Gpu(_AMPERE, 108, 1.41, 40 * MiB), ("a100-80", "a100-80g")),
    Spec("a100-80gb-pcie", "NVIDIA A100 80 GB PCIe", r"\bA100 80GB PCIe$", 84_974_239_744,
         Rates(156e12, 312e12, 1935e9), Gpu(_AMPERE, 108, 1.41, 40 * MiB), ("a100-pcie-80gb",), "a100-80gb"),
    Spec("h100", "NVIDIA H100 80 GB", r"\bH100( 80GB HBM3)?$", 84_942_979_072,
         Rates(495e12, 989e12, 3352e9), Gpu(_HOPPER, 132, 1.98, 50 * MiB), ("h100-80gb", "h100-sxm")),
    Spec("h100-pcie", "NVIDIA H100 PCIe", r"\bH100 PCIe$", 84_942_979_072,
         Rates(378e12, 756e12, 2039e9), Gpu(_HOPPER, 114, 1.755, 50 * MiB), variant_of="h100"),
    Spec("h100-nvl", "NVIDIA H100 NVL", r"\bH100 NVL$", 99_456_909_312,
         Rates(418e12, 835e12, 3938e9), Gpu(_HOPPER, 132, 1.785, 60 * MiB)),
    Spec("gh200", "NVIDIA GH200 96 GB", r"\bGH200 (96|120|480)GB", 101_468_602_368,
         Rates(495e12, 989e12, 4023e9), Gpu(_HOPPER, 132, 1.98, 60 * MiB), ("gh200-96gb",)),
    Spec("h200", "NVIDIA H200", r"\bH200( NVL| 141GB HBM3e)?$", 150_109_880_320,
         Rates(495e12, 989e12, 4800e9), Gpu(_HOPPER, 132, 1.98, 50 * MiB)),
    Spec("b200", "NVIDIA B200", r"\bB200$", 191_502_876_672,
         Rates(1113e12, 2225e12, 7672e9), Gpu(_BLACKWELL, 148, 1.965, 132_644_864)),
    Spec("gb200", "NVIDIA GB200 (one GPU)", r"\bGB200$", 197_897_617_408,
         Rates(1250e12, 2500e12, 7928e9), Gpu(_BLACKWELL, 152, 2.062, 135_528_448)),
    Spec("tpu-v3", "TPU v3 (one core)", r"^TPU v3$", 16_624_107_520,
         Rates(70e12, 70e12, 412e9), Tpu("v3", 2, devices_per_chip=2)),
    Spec("tpu-v4", "TPU v4", r"^TPU v4$", 33_014_413_312,
         Rates(275e12, 275e12, 1230e9), Tpu("v4", 3, megacore=True)),
    Spec("tpu-v5e", "TPU v5e", r"^TPU v5( lite|e)$", 16_909_334_528,
         Rates(197e12, 197e12, 820e9), Tpu("v5e", 2), ("v5-lite", "v5litepod")),
    Spec("tpu-v5p", "TPU v5p", r"^TPU v5p?$", 102_786_660_352,
         Rates(459e12, 459e12, 2460e9), Tpu("v5p", 3, megacore=True)),
    Spec("tpu-v6e", "TPU v6e", r"^TPU v6( lite|e)$", 33_546_041_344,
         Rates(920e12, 920e12, 1640e9), Tpu("v6e", 2), ("v6-lite", "trillium")),
    Spec("tpu-7x", "TPU 7x (half a chip)", r"^TPU ?7x$", 101_724_450_816,
         Rates(1155e12, 1155e12, 3700e9), Tpu("tpu7x", 3, devices_per_chip=2), ("v7x", "ironwood")),
)}
# fmt: on


def spec_for_kind(device_kind: str) -> Spec | None:
    """Returns the row that describes a real device, if there is one."""
    if "MIG" in device_kind:  # A slice of a card has only part of its memory.
        return None
    return next((spec for spec in SPECS.values() if re.search(spec.kind, device_kind)), None)
