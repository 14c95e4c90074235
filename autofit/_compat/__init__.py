"""Every private JAX or Flax API that autofit touches, and every difference between their releases."""

from autofit._compat._arrays import (
    array_bytes,
    array_type,
    blank,
    is_committed,
    is_concrete,
    own_layout,
    placements,
    ref_contents,
    single_device_sharding,
    specified,
    typed_as,
    without_mesh,
)
from autofit._compat._attention import (
    cudnn,
    mosaic_backward,
    mosaic_forward,
    sharding_type_error,
    splash,
    tokamax_mask,
    why_no_tokamax,
)
from autofit._compat._bridges import NnxBridge, PmapBridge
from autofit._compat._callbacks import callback_module
from autofit._compat._context import (
    abstract_mesh,
    computes_on_host,
    context_mesh,
    eagerly,
    executables_epoch,
    has_named_axes,
    is_eager,
    is_jit_disabled,
    jit_context,
    traces_epoch,
    wants_auto_pgle,
)
from autofit._compat._cudnn import (
    CUDNN_BACKWARD,
    CUDNN_FORWARD,
    assuming_cudnn,
    cudnn_shape,
    cudnn_workspace,
    even_without_cudnn,
)
from autofit._compat._debugging import (
    InvalidValueError,
    checks_key_reuse,
    checks_values,
    consuming_keys,
    raising_as_equinox,
)
from autofit._compat._dispatcher import NOT_RUN, DirectCall, dispatcher, is_dispatched
from autofit._compat._jaxprs import (
    bind,
    has_side_effects,
    in_place_of,
    instructions,
    is_closed_jaxpr,
    is_jaxpr,
    is_ref,
    is_threefry,
    open_jaxpr,
    scan_counts,
    scopes,
    transforms,
    with_constants_as_inputs,
)
from autofit._compat._jobs import compile_job, compiled_stats
from autofit._compat._nnx_paths import attribute_paths
from autofit._compat._pallas import Kernel, Window, pallas_kernel, with_pallas_grid
from autofit._compat._release import CPU_HAS_MIXED_DOTS, CPU_KEEP_BARRIERS, GET_MOSAIC, untested_note
from autofit._compat._stages import (
    Adapter,
    compile_lowered,
    constant_argument_bytes,
    digest,
    ignoring_unusable_donations,
    input_shardings,
    kept_inputs,
    mark_host_memory,
    traced_with_signature,
    with_signature,
)
from autofit._compat._stand_in import STAND_IN, stand_in_for, use_stand_ins
from autofit._compat._variance import call_unchecked, not_checking_variance, unchecked, unchecked_type
from autofit._compat._wrappers import (
    clear_traces,
    compiler_options,
    donates_quietly,
    holds_nnx,
    is_filter_jit,
    is_jit,
    is_nnx_jit,
    is_nnx_jit_partial,
    is_nnx_node,
    is_pmap,
    is_wrapper,
    nestable,
    nnx_cached_partial,
    static_arguments,
)
