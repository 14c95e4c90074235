"""The parameters of a primitive that spell out a size, for one slice of its rows."""

from typing import Any

from autofit import _compat as compat
from autofit.graph import Node
from autofit.graph.axes import Slicing, grid_factors
from autofit.rewrite.split._rows import Rows

# The parameter of each primitive that spells out the shape of its result.
_SHAPES = {"broadcast_in_dim": "shape", "iota": "shape", "empty": "shape", "reshape": "new_sizes"}


def resized(node: Node, slicing: Slicing, rows: Rows) -> dict[str, Any]:
    """The parameters with which `node` runs on `rows`, which lie where `slicing` says."""
    params, axis = dict(node.params), slicing.outputs[0]
    if axis is None:
        return params
    if node.op == "pallas_call":
        return _with_shorter_grid(node, slicing, rows)
    source, full = slicing.inputs[0] if node.inputs else None, node.outputs[0].shape
    shape = rows.shape(full, axis)

    def scaled(size: int) -> int:
        return size * shape[axis.dim] // full[axis.dim]

    def change(name: str, dim: int, value: Any) -> None:
        params[name] = (*params[name][:dim], value, *params[name][dim + 1 :])

    if node.op in _SHAPES:
        params[_SHAPES[node.op]] = shape
    elif node.op == "split" and params["axis"] == axis.dim:
        params["sizes"] = tuple(map(scaled, params["sizes"]))
    elif node.op == "pad":
        change("padding_config", axis.dim, tuple(map(scaled, params["padding_config"][axis.dim])))
    elif node.op == "slice":
        for name in ("start_indices", "limit_indices"):
            change(name, axis.dim, scaled(params[name][axis.dim]))
    elif node.op == "conv_general_dilated" and all(slicing.inputs):
        name = max("batch_group_count", "feature_group_count", key=params.__getitem__)
        params[name] = scaled(params[name])
    elif "slice_sizes" in params and source is not None and params["slice_sizes"][source.dim] > 1:
        change("slice_sizes", source.dim, shape[axis.dim])
    return params


def _with_shorter_grid(node: Node, slicing: Slicing, rows: Rows) -> dict[str, Any]:
    values, axes = (*node.inputs, *node.outputs), (*slicing.inputs, *slicing.outputs)
    shapes = [v.shape if axis is None else rows.shape(v.shape, axis) for v, axis in zip(values, axes)]
    last = axes[-1]
    assert last is not None
    along, factor = next(item for item in grid_factors(node).items() if item[1].outputs[-1] == last.dim)
    return compat.with_pallas_grid(node.params, along, shapes[-1][last.dim] // factor.blocks[-1], shapes)
