"""What a graph is estimated to cost on a device. Only a compiled figure is ever called a fit. Internal."""

from autofit.cost._boundary import Boundary
from autofit.cost._collectives import gathered, is_reduced, summed_over
from autofit.cost._constants import MEMORY_OVER_LINKS
from autofit.cost._flops import flops, node_flops
from autofit.cost._fusion import Fusion
from autofit.cost._kernels import ATTENTION_READERS, AttentionCall
from autofit.cost._memory import Buffer, Profile
from autofit.cost._model import REFERENCE, CostModel, Summary
from autofit.cost._transfers import pinned_bytes
