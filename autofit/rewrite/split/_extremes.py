"""The mask of a maximum over the batch, with no value compared across two passes.

The gradient of `top = h.max(0)` needs `h == top`. `top` is known only after a pass over all the slices, and
a later pass's `h` is another copy, which may differ in its last bit (see `graph/_ties.py`). Stacking `h`
would be exact, but it is often the largest value of the step. So each comparison stays within one copy:

    pass 0, slice s:    tops[s] = h.max(0)
    pass 1, slice s:    own = h == h.max(0)
                        mask = own & (tops[s] == tops.max(0))

Equal rows still share the gradient, within a slice or across them. In a 16-bit type, entries are often
equal in one copy and not in the next, so there `own` is decided once, in pass 0, and stacked.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from autofit.graph import Graph, Node, Tie, ties
from autofit.graph.axes import Slicing
from autofit.graph.batch import Labels
from autofit.rewrite.split._partials import COMBINE, identity, is_narrow
from autofit.rewrite.split._sliceable import SlicedGraph


def _note_extreme(number: Any, h: Any, *, kind: str, axes: tuple[int, ...], slices: int) -> list[Any]:
    """Gives this slice's part of `tops`, and `own`."""
    h = lax.optimization_barrier(h)  # Or XLA may fuse one copy into the reduction, and compare another.
    top = COMBINE[kind][1](h, axes)
    is_this_slice = lax.broadcasted_iota(np.int32, (slices, *[1] * top.ndim), 0) == number
    return [jnp.where(is_this_slice, top, identity(kind, top.dtype)), h == jnp.expand_dims(top, axes)]


def _is_extreme(number: Any, own: Any, tops: Any, *, kind: str, axes: tuple[int, ...]) -> list[Any]:
    has_it = lax.dynamic_index_in_dim(tops, number, keepdims=False) == COMBINE[kind][1](tops, (0,))
    return [own & jnp.expand_dims(has_it, axes)]


# The operations added here. Each takes the slice's number first, so neither can run on the whole batch.
EXTREME_OPS: dict[str, Callable[..., list[Any]]] = {"note_extreme": _note_extreme, "is_extreme": _is_extreme}


def with_slice_extremes(graph: Graph, sliced: SlicedGraph, slices: int) -> SlicedGraph:
    """`sliced`, with each mask of an extreme over the rows made as above."""
    found = {
        decision: reduction
        for decision, tie in ties(graph).items()
        if decision in sliced.slicings
        and (reduction := _masked_reduction(tie))
        and reduction.outputs[0] in sliced.partial
    }
    if not found:
        return sliced
    labels = Labels(sliced.labels.rows, dict(sliced.labels.axes))
    result = dataclasses.replace(
        sliced,
        labels=labels,
        nodes=[],
        slicings=dict(sliced.slicings),
        partial=dict(sliced.partial),
        once=set(sliced.once),
    )
    for node in sliced.nodes:
        if node not in found:
            result.add(node)
            continue
        (h,), (top,), (mask,) = found[node].inputs, found[node].outputs, node.outputs
        kind, rows, tops, own = sliced.partial[top], sliced.labels.of(h), top.stacked(slices), mask.like()
        how = {"kind": kind, "axes": tuple(found[node].params["axes"])}
        note = node.helper("note_extreme", [h], [tops, own], slices=slices, **how)
        result.add(note, Slicing((rows,), (None, rows), kind))
        result.add(node.helper("is_extreme", [own, tops], [mask], **how), Slicing((rows, None), (rows,)))
        result.partial[tops] = kind
        if is_narrow(h.dtype):
            result.once.add(own)
        labels.axes[own] = labels.axes[mask]
        del result.slicings[node]
    return result


def _masked_reduction(tie: Tie) -> Node | None:
    """The reduction, if `tie` is `h == h.max(axes, keepdims=True)` or the same with `min`."""
    if tie.decision.op != "eq" or not tie.between or tie.between[0].op not in ("reduce_max", "reduce_min"):
        return None
    reduction, *rest = tie.between
    (h,), (top,) = reduction.inputs, reduction.outputs
    dims: Sequence[int] = [d for d in range(len(h.shape)) if d not in reduction.params["axes"]]
    with_ones = tuple(size if d in dims else 1 for d, size in enumerate(h.shape))
    for node in rest:
        if node.op == "reshape":
            lines_up = node.params["dimensions"] is None and node.outputs[0].shape == with_ones
        else:
            lines_up = node.op == "broadcast_in_dim" and list(node.params["broadcast_dimensions"]) == dims
        if not lines_up or list(node.inputs) != [top] or len(node.outputs[0].shape) != len(h.shape):
            return None
        dims, top = list(range(len(h.shape))), node.outputs[0]
    is_mask = set(tie.decision.inputs) == {h, top} and tie.decision.outputs[0].shape == h.shape
    return reduction if is_mask else None
