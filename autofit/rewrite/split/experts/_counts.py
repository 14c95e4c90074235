"""Recognising how many rows go to each group, in the ways that this is written."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from autofit.graph import Node, Var
from autofit.rewrite.split.experts._regular import indexed_dims
from autofit.rewrite.split.experts._values import Values, is_integer


def counted(sizes: Var, values: Values) -> Var | None:
    """`ids`, if `sizes[g]` is how many of them equal `g` and none is negative.

    A negative id would be sorted first and not counted, which moves every other row off its group.
    """
    if len(sizes.shape) != 1 or not is_integer(sizes):
        return None
    # Each type from the first sum on must hold the count exactly.
    v, limit, summed_limit = sizes, _exact_up_to(sizes), 0
    while node := values.makers.get(v):
        if node.op == "reduce_sum" and len(node.inputs[0].shape) - 1 not in node.params["axes"]:
            summed_limit = limit
        elif node.op != "convert_element_type":
            break
        v = node.inputs[0]
        limit = min(limit, _exact_up_to(v))
    if node and node.op == "eq":
        ids, limit = _one_hot_ids(node, values), summed_limit
    else:
        ids = _tallied(node, values) if node else None
    return ids if ids and ids.elements <= limit and values.bounds(ids)[0] >= 0 else None


def repeated_sizes(node: Node, values: Values) -> Var | None:
    """`sizes`, if `node` gives `1 + jnp.repeat(arange(len(sizes)), sizes)`, as it does within `jnp.repeat`.

    That marks the row at which each group starts, and adds the marks up.
    """

    def made(v: Var | None, op: str) -> Node | None:
        found = values.makers.get(v) if v else None
        return found if found and found.op == op and not found.params.get("reverse") else None

    marks = made(node.inputs[0], "scatter-add") if made(node.outputs[0], "cumsum") else None
    column = made(_tallied(marks, values), "broadcast_in_dim") if marks else None
    starts = made(values.wrapped(column.inputs[0]), "cumsum") if column else None
    shifted = made(starts.inputs[0], "scatter") if starts and len(starts.inputs[0].shape) == 1 else None
    if not shifted or not all(v.elements == 1 and values.is_filled(v, 0) for v in shifted.inputs[1:]):
        return None
    rolled = None if shifted.params["update_jaxpr"] else made(shifted.inputs[0], "concatenate")
    if not rolled or len(rolled.inputs) != 2 or rolled.inputs[0].shape != (1,):
        return None
    head = made(rolled.inputs[1], "slice")
    if not head or head.params["start_indices"] != (0,) or head.params["strides"] not in (None, (1,)):
        return None
    sizes = head.inputs[0]
    return sizes if sizes.shape == rolled.outputs[0].shape else None


def _exact_up_to(v: Var) -> int:
    if is_integer(v):
        return int(jnp.iinfo(v.dtype).max)
    return 2 ** (jnp.finfo(v.dtype).nmant + 1) if v.is_float else 1


def _tallied(node: Node, values: Values) -> Var | None:
    """The ids of `zeros.at[ids].add(1)`, which is also `bincount` and a `segment_sum` of ones."""
    if node.op != "scatter-add" or len(node.outputs[0].shape) != 1 or indexed_dims(node) != 1:
        return None
    zeros, ids, ones = node.inputs
    drops = node.params["mode"] != lax.GatherScatterMode.CLIP
    return ids if drops and values.is_filled(zeros, 0) and values.is_filled(ones, 1) else None


def _one_hot_ids(node: Node, values: Values) -> Var | None:
    """The ids of `ids[..., None] == arange(groups)`."""
    *rows, groups = node.outputs[0].shape
    for ids, classes in (node.inputs, node.inputs[::-1]):
        if not is_integer(ids) or not ids.shape or not values.is_uniform(ids, len(rows)):
            continue
        found = values.entries(classes)
        if found is None or not (found == np.arange(groups)).all():
            continue
        while ids.shape[-1:] == (groups,) and ids.elements > np.prod(rows):
            spread = values.makers.get(ids)
            if not spread or spread.op != "broadcast_in_dim":
                return None
            (source,), places = spread.inputs, spread.params["broadcast_dimensions"]
            if source.shape[: len(rows)] != tuple(rows) or tuple(places) != tuple(range(len(places))):
                return None
            ids = source
        return ids if ids.shape in ((*rows,), (*rows, 1)) else None
    return None
