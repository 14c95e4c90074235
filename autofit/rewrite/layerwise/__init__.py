"""Updating each layer inside the backward loop, so that the gradient of all layers never exists.

    for layer in reversed(layers):
        cotangent, gradient = backward(layer, cotangent)
        weights[layer], state[layer] = update(gradient, weights[layer], state[layer])

Only what the graph proves to be independent between layers moves in, so clipping by a global norm, or
skipping a step that overflowed, is left as it is. Unrolled layers need no rewrite: XLA orders them so itself.
"""

from autofit.rewrite.layerwise._copies import with_copies_by_layer, with_copies_sunk
from autofit.rewrite.layerwise._fuse import (
    Aliases,
    accumulated_in_place,
    donations,
    fused,
    is_over_layers,
    replacements,
)
from autofit.rewrite.layerwise._groups import Group, finishing, is_tied
from autofit.rewrite.layerwise._join import in_order, joined
