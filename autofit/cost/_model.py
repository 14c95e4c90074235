"""The one object that answers every question about cost."""

import dataclasses
import operator

from autofit.cost._constants import MEMORY_OVER_LINKS, TRAITS, Traits
from autofit.cost._fusion import Fusion, fuse
from autofit.cost._kernels import AttentionCall, attention_seconds
from autofit.cost._memory import Profile, body_profiles, profile, stored_bytes
from autofit.cost._time import Rates, node_seconds
from autofit.cost._transfers import waiting_seconds
from autofit.graph import Graph, Node, Var, uses_host
from autofit.targets import DEFAULT_LINK, Interconnect, Target, host_link, interconnect

# All that a plan keeps of a device: its platform, the float32 and bf16 TFLOP/s, and the GB/s of its memory.
Summary = tuple[str, float, float, float]
_UNITS = (1e12, 1e12, 1e9)


@dataclasses.dataclass(frozen=True)
class CostModel:
    """Estimated memory and time on one kind of device. Sizes are bytes per device.

    What it finds is kept with each graph, so asking again is free.
    """

    platform: str
    rates: Rates
    host_link: float = DEFAULT_LINK
    interconnect: Interconnect | None = None

    @classmethod
    def of(cls, target: Target) -> "CostModel":
        rates = Rates(target.flops, target.bf16_flops, target.bandwidth)
        return cls(target.platform, rates, host_link(target), interconnect(target))

    @classmethod
    def from_summary(cls, summary: Summary) -> "CostModel":
        """Raises ValueError or TypeError unless `summary` could have come from a model."""
        platform, *figures = summary
        rates = Rates(*(float(x) * unit for x, unit in zip(figures, _UNITS, strict=True)))  # type: ignore[arg-type]
        if platform not in TRAITS or not all(0 < rate < float("inf") for rate in rates):
            raise ValueError(summary)
        return cls(platform, rates)

    @property
    def summary(self) -> Summary:
        flops, bf16_flops, bandwidth = (float(f"{rate / unit:.6g}") for rate, unit in zip(self.rates, _UNITS))
        return self.platform, flops, bf16_flops, bandwidth

    @property
    def traits(self) -> Traits:
        return TRAITS[self.platform]

    @property
    def links(self) -> Interconnect:
        """A plan does not keep the interconnect, so its solver takes one in proportion to the memory."""
        rate = self.rates.bandwidth / MEMORY_OVER_LINKS
        return self.interconnect or Interconnect(rate, 1, rate)

    def size(self, v: Var) -> int:
        """The device memory that `v` takes, with its padding."""
        return stored_bytes(v, self.traits)

    def fusion(self, graph: Graph) -> Fusion:
        return fuse(graph, self.traits)

    def profile(self, graph: Graph) -> Profile:
        """The live buffers at each node. The graph's inputs and outputs are left out."""
        return profile(graph, self.traits, (), False)

    def body_profiles(self, node: Node) -> list[Profile]:
        """The same for each of a node's bodies, with the copies that running it there takes."""
        return body_profiles(node, self.traits)

    def working_bytes(self, graph: Graph) -> int:
        """What the compiler is expected to report as temporaries."""
        return int(self.traits.overhead * self.profile(graph).peak)

    def node_seconds(self, graph: Graph) -> list[float]:
        busy = self._busy_seconds(graph)
        if not uses_host(graph):
            return busy
        return list(map(operator.add, busy, waiting_seconds(graph, (), self.host_link, self._busy_seconds)))

    def _busy_seconds(self, graph: Graph) -> list[float]:
        return node_seconds(graph, self.rates, self.traits, self.links)

    def seconds(self, graph: Graph) -> float:
        return sum(self.node_seconds(graph))

    def attention_seconds(self, call: AttentionCall) -> float:
        """One pass of a fused kernel, without its launch."""
        return attention_seconds(call, self.rates.bf16_flops, self.rates.bandwidth, self.traits.efficiency)


# A middling accelerator, for a plan that names no device, as one written by hand does not.
REFERENCE = CostModel("gpu", Rates(flops=2e14, bf16_flops=4e14, bandwidth=2e12))
