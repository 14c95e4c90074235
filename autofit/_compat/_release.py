"""What depends on the release as a whole."""

from typing import Any

import jax

NEWEST_TESTED_JAX = (0, 12)
# Whether every dot on the CPU can take bfloat16 and give float32.
CPU_HAS_MIXED_DOTS = jax.__version_info__ >= (0, 12)
# The releases of tokamax that have the kernel need JAX 0.12.
_BEFORE_MOSAIC = "" if jax.__version_info__ >= (0, 12) else "upgrade to JAX 0.12, which it needs, then "
GET_MOSAIC = f"{_BEFORE_MOSAIC}pip install 'jax-autofit[kernels]'"
# Compiler options without which XLA drops barriers early on the CPU, as it does before 0.12. A small
# loop that still has a barrier cannot be compiled as one kernel.
CPU_KEEP_BARRIERS: dict[str, Any] = (
    {"xla_disable_hlo_passes": "cse_barrier_expander,small-while-loop-hoisting"}
    if jax.__version_info__ < (0, 12)
    else {}
)


def untested_note() -> str:
    if jax.__version_info__[:2] <= NEWEST_TESTED_JAX:
        return ""
    return (
        f"JAX {jax.__version__} is newer than any that this autofit was tested on. "
        "Confirm the plan with `autofit check`, or upgrade autofit."
    )
