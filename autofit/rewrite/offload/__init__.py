"""Host memory, for a step's state and for its residuals.

Both techniques only change which values have the host's memory space in their types. The transfers follow
from that, and are written out once every other rewrite is done.
"""

from autofit.rewrite.offload._state import ARGUMENTS, KINDS, movable, offloaded
from autofit.rewrite.offload._transfers import with_transfers
from autofit.rewrite.offload._types import on_host
from autofit.rewrite.offload._waiting import KEPT, largest, residuals
