"""Updating each layer inside the backward loop, so that the gradient of all layers never exists.

    for layer in reversed(layers):
        cotangent, gradient = backward(layer, cotangent)
        weights[layer], state[layer] = update(gradient, weights[layer], state[layer])

Only what the graph proves to be independent between layers moves in, so clipping by a global norm, or
skipping a step that overflowed, is left as it is. Unrolled layers need no rewrite: XLA orders them so itself.

An embedding or a head has no loop to move into. `_tables.py` gives it one, over tiles of its rows.

Products, factorisations and loops within a layer move too, and so does a norm that is only reported. A trust
ratio over the whole stack does not. The layers must be the stack's first dimension, and the `xs` of a `scan`.
"""

from autofit.rewrite.layerwise._copies import with_copies_by_layer, with_copies_sunk
from autofit.rewrite.layerwise._fuse import (
    Aliases,
    accumulated_in_place,
    donations,
    fused,
    is_over_layers,
    replacements,
    why_not_fused,
)
from autofit.rewrite.layerwise._groups import LAYERS, finishing
from autofit.rewrite.layerwise._join import joined, new_loop
from autofit.rewrite.layerwise._later import Shape, in_new_loops, layered, with_products_by_layer
from autofit.rewrite.layerwise._tables import read_in_tiles, tables, tile_sizes, updated_in_tiles
