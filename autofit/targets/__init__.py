"""Devices as data: name one, compile for it whether or not it is attached, and read its memory."""

from autofit.targets._allowance import Allowance, usable
from autofit.targets._apart import measure_apart
from autofit.targets._backends import BACKENDS, Backend
from autofit.targets._catalog import CatalogRow, catalog
from autofit.targets._compilers import Compiler, cuda_compiler, tpu_compiler
from autofit.targets._flags import (
    compile_rounds,
    flag_value,
    merged_options,
    relies_on_xla_remat,
    unless_flagged,
)
from autofit.targets._host import (
    Card,
    CardUser,
    has_tpu,
    host_memory_bytes,
    nvidia_card_users,
    nvidia_cards,
    package_version,
)
from autofit.targets._interconnect import Interconnect, interconnect
from autofit.targets._link import (
    DEFAULT_LINK,
    HOST_LIMIT_VARIABLE,
    devices_per_process,
    host_allowance,
    host_link,
    pinned_limit,
    pinning_advice,
    pinning_environment,
    why_not_offload,
)
from autofit.targets._memory import Memory, measure
from autofit.targets._names import MAX_DEVICES, parse_name
from autofit.targets._pool import (
    DEFAULT_FRACTION,
    FRACTION_VARIABLES,
    LARGEST_ADVISED_FRACTION,
    PREALLOCATE_VARIABLE,
    allocator,
    fraction_setting,
    has_unified_memory,
    pool_fraction,
    preallocates,
)
from autofit.targets._process import prepare_process
from autofit.targets._target import Target, resolve
