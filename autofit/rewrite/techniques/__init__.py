"""Each way to save memory, as the planner sees it: its settings, its options and its words."""

from autofit.rewrite.techniques import (
    _bf16,
    _checkpoints,
    _kernels,
    _layerwise,
    _microbatch,
    _offload,
    _remat,
    _shard,
    _slabs,
    _tables,
    _tiles,
    _xla_remat,
)
