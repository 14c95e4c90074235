"""Sharding the batch, the sequence and the state, on JAX's own shardings and XLA's partitioner.

    jax.jit(step, in_shardings=(state, rows), out_shardings=(state, None))   # and inside the step:
    h = with_sharding_constraint(h @ w, rows)

The rungs are data parallelism and the three stages of ZeRO (Rajbhandari et al., 2020). The partitioner keeps
a program's meaning under any sharding, so nothing here needs to be right for the values to be.

`_mesh.py` takes the mesh, `_batch.py` and `_sequence.py` find what to spread, and `_dimensions.py` a
dimension for every other large argument. `_layout.py` pins results, products and gradients, and `_order.py`
adds barriers. A stack is never sharded by its layers, and an embedding by its rows only if nothing else
divides. A batch or a sequence that does not divide arrives whole on each device, and XLA pads its share of
the work.
"""

from autofit.rewrite.shard._explicit import on_auto_axes
from autofit.rewrite.shard._layout import RUNGS, Layout
from autofit.rewrite.shard._mesh import device_count, is_ordered, new_mesh, own_mesh, why_not
from autofit.rewrite.shard._order import in_order
