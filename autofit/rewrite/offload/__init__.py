"""Host memory, for a step's state and for its residuals.

Both techniques only change which values have the host's memory space in their types. The transfers follow
from that, and are written out once every other rewrite is done.

`_state.py` and `_waiting.py` choose what moves, `_stream.py` arranges that it visits the device in parts,
`_types.py` retypes it, and `_transfers.py` writes the transfers.

An update fetches each of its arrays whole under `pmap` or `vmap`, under a `cond` that also holds a total over
the layers, as `optax.apply_if_finite` around clipping does, and for a stack whose layers are not its first
dimension. A loop over stacks on the host loses its `unroll`.
"""

from autofit.rewrite.offload._state import ARGUMENTS, KINDS, movable, offloaded
from autofit.rewrite.offload._transfers import with_transfers
from autofit.rewrite.offload._types import on_host
from autofit.rewrite.offload._waiting import KEPT, largest, residuals
