"""Every constant of the cost model, with its source. docs/time.md holds them against measured times."""

from typing import NamedTuple


class AttentionDevice(NamedTuple):
    """The forward pass of fused attention on a device where it was measured.

    Attributes:
      peak: Its nominal FLOP/s in bf16. Another device is taken to be like the nearest in that.
      share: The share of the peak that the products reach over a long sequence.
      narrowest: A narrower head is no faster than one this wide, since the softmax then sets the pace.
      start_keys: Reading a query and writing its result take as long as this many more keys.
      edge_keys: How many keys that a causal mask or a window hides are computed anyway, for each query.
    """

    peak: float
    share: float
    narrowest: int
    start_keys: int
    edge_keys: int


class AttentionKernel(NamedTuple):
    """A kernel's times, over that of the device's forward pass. `wide_backward` is for heads over 128."""

    forward: float
    backward: float
    wide_backward: float


class Efficiency(NamedTuple):
    """How much of its nominal rates a backend attains. The defaults attain all of them.

    Attributes:
      bf16: The share of the peak FLOP/s that a product in 16 bits tends to, as it fills the device.
      float32: The same in float32.
      f16_alone: Where bf16 is no faster than float32, how many times faster f16 is.
      ceiling: The share that no product passes.
      attention: The share for a hand-written kernel that is known only by the products inside it.
      measured_attention: The devices of this backend on which fused attention was measured.
      bandwidth: The share of the memory's bandwidth that a kernel reaches.
      half_full: A product with this many independent sums leaves half of the device idle.
      array_side: The side of the systolic array, to which each of a product's dimensions is padded.
      writes_last: A product's result is written after its arithmetic, and not beside it.
      joins_kernels: Neighbouring kernels read a buffer once between them.
      joins_products: So do a product and its neighbours, whose bytes also move during its arithmetic.
      longest_row: One kernel can reduce a row of this many entries, and then go over it again.
      link: The share of a link's rate that a collective reaches.
      hop_seconds: What each device of a ring adds to a collective, however little is sent.
      overlap: The share of a collective that may hide behind the kernels of the same loop trip.
    """

    bf16: float = 1.0
    float32: float = 1.0
    f16_alone: float = 1.0
    ceiling: float = 1.0
    attention: float = 1.0
    measured_attention: tuple[AttentionDevice, ...] = ()
    bandwidth: float = 1.0
    half_full: float = 0.0
    array_side: int = 1
    writes_last: bool = False
    joins_kernels: bool = False
    joins_products: bool = False
    longest_row: int = 0
    link: float = 1.0
    hop_seconds: float = 0.0
    overlap: float = 0.0


class Traits(NamedTuple):
    """How one of XLA's backends stores values and runs kernels.

    Attributes:
      overhead: The compiler's temporaries over the live values: copies for layout, and gaps between buffers.
      launch_seconds: The time to start one kernel, or one trip of a loop.
      ramp_seconds: A kernel runs at half speed for this much of its work, which is too little to share out.
      padded_to: The tile that two dimensions of every array are padded to, if any.
      stores_costly: A `tanh` or the like with several readers is stored, and not repeated in each.
      expands_ragged: A ragged product runs as a dense one, on a masked copy of its rows for each group.
    """

    overhead: float
    launch_seconds: float
    ramp_seconds: float = 0.0
    padded_to: tuple[int, int] | None = None
    stores_costly: bool = False
    expands_ragged: bool = False
    efficiency: Efficiency = Efficiency()


# These are least-squares fits to the rows of `scripts/bench/attention_times.csv` that are not held out.
_A100 = AttentionDevice(312e12, 0.55, 73, 160, 175)
_H100 = AttentionDevice(989e12, 0.73, 88, 160, 175)
_V5P = AttentionDevice(459e12, 1.0, 133, 1060, 890)
_V6E = AttentionDevice(920e12, 0.57, 204, 1060, 890)
_7X = AttentionDevice(1155e12, 0.57, 225, 1060, 890)
WIDEST_PLAIN_HEAD = 128
# cuDNN's backward pass was not measured. It is assumed to be 3.53 times its forward pass, as Mosaic's is.
ATTENTION_KERNELS = {
    "cudnn": AttentionKernel(1.0, 3.53, 3.53),
    "mosaic": AttentionKernel(1.07, 3.79, 10.7),
    "splash": AttentionKernel(1.0, 2.22, 2.22),
}

# `bf16`, `float32`, `half_full` and `writes_last` are fitted to XLA's table of measured products on a GPU.
# `ceiling` is that table's best, which a TPU is taken to reach too. `attention` and a GPU's `bandwidth` are
# round figures, checked on the published steps that are not held out. The three for collectives are assumed.
_GPU = Efficiency(
    bf16=0.91,
    float32=0.76,
    f16_alone=8,  # The nominal ratio of both the V100 and the T4.
    ceiling=0.8,
    attention=0.5,
    measured_attention=(_A100, _H100),
    bandwidth=0.75,
    half_full=1e6,
    writes_last=True,
    joins_kernels=True,
    longest_row=16_384,  # Past this, XLA compiles a softmax to three kernels.
    link=0.8,
    hop_seconds=1e-6,
    overlap=0.75,
)
_TPU = Efficiency(
    ceiling=0.8,
    attention=0.25,
    measured_attention=(_V5P, _V6E, _7X),
    bandwidth=0.87,  # Fitted to the measured times of plain attention that are not held out.
    array_side=128,
    joins_kernels=True,
    joins_products=True,
    link=0.8,
    hop_seconds=1e-6,
    overlap=0.75,
)

# Each overhead is about the median over compiled steps, none of them in `scripts/bench/unseen_models.py`. The
# GPU's is 3% above it, since a plan that is underestimated costs a compile. The CPU's ramp is fitted to the
# run times of sliced steps on two cores. A GPU's launch is the time of the smallest product in XLA's table,
# and the others are orders of magnitude.
TRAITS = {
    "gpu": Traits(overhead=1.05, launch_seconds=5e-6, expands_ragged=True, efficiency=_GPU),
    "tpu": Traits(overhead=1.0, launch_seconds=2e-6, padded_to=(8, 128), efficiency=_TPU),
    "cpu": Traits(overhead=1.2, launch_seconds=4e-6, ramp_seconds=1e-4, stores_costly=True),
}

# A longer sum is split into parts of this many terms, which run side by side. XLA's table is fitted as well
# with it as without, but has no sum as long as those in a weight's gradient.
SPLIT_DEPTH = 2048

# How much faster elementwise arithmetic is than memory, and memory than links that are not known. Both are
# nominal ratios of an A100, to the nearest power of two.
ARITHMETIC_OVER_MEMORY = 32
MEMORY_OVER_LINKS = 8

# A chain of elementwise operations that reads more buffers than this is stored. XLA limits a fusion's
# operands too, and without a limit a residual stream would keep every layer's output alive.
MOST_FUSED_OPERANDS = 8
