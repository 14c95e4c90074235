"""Rules for arithmetic, reductions, products and indexing."""

from collections.abc import Iterable

from autofit import _compat as compat
from autofit.graph._ir import Node
from autofit.graph.axes._table import Factor, aligned, dropping, elementwise, leading, others, rank, rule
from autofit.graph.kinds import ELEMENTWISE

rule(*ELEMENTWISE, "iota", "empty", "copy", "xla_metadata_value")(elementwise)
rule("sharding_constraint", "reshard", "shard_alike", "layout_constraint")(elementwise)
rule("bitcast_convert_type")(leading)


@rule("broadcast_in_dim")
def _broadcast(node: Node) -> list[Factor]:
    (x,), (y,) = node.inputs, node.outputs
    source = {d: i for i, d in enumerate(node.params["broadcast_dimensions"]) if x.shape[i] == y.shape[d]}
    return [Factor([source.get(d)], [d]) for d in range(len(y.shape))]


@rule("transpose")
def _transpose(node: Node) -> list[Factor]:
    return [Factor([source], [d]) for d, source in enumerate(node.params["permutation"])]


@rule("squeeze", "reduce")
def _without_dimensions(node: Node) -> list[Factor]:
    return dropping(node, node.params["dimensions"])


@rule("argmax", "argmin")
def _without_axes(node: Node) -> list[Factor]:
    return dropping(node, node.params["axes"])


@rule("unstack")
def _unstack(node: Node) -> list[Factor]:
    return dropping(node, [node.params["axis"]])


@rule("stack")
def _stack(node: Node) -> list[Factor]:
    kept = others(rank(node) + 1, [node.params["axis"]])
    return [Factor([i] * len(node.inputs), [d]) for i, d in enumerate(kept)]


@rule("reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "reduce_and", "reduce_or", "reduce_xor")
def _reduction(node: Node) -> list[Factor]:
    kind = node.op.removeprefix("reduce_")
    return _without_axes(node) + [Factor([d], [None], kind) for d in node.params["axes"]]


@rule("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "split", "top_k")
def _along_axis(node: Node) -> list[Factor]:
    return aligned(node, others(rank(node), [node.params.get("axis", -1) % rank(node)]))


@rule("approx_top_k")
def _approximate_top(node: Node) -> list[Factor]:
    """What the approximation misses depends on the rank and the length of a row, which a slice keeps."""
    return aligned(node, others(rank(node), [node.params["reduction_dimension"] % rank(node)]))


@rule("concatenate", "sort")
def _along_dimension(node: Node) -> list[Factor]:
    return aligned(node, others(rank(node), [node.params["dimension"]]))


@rule("rev")
def _reverse(node: Node) -> list[Factor]:
    return aligned(node, others(rank(node), node.params["dimensions"]))


@rule("slice", "dynamic_slice", "tile")
def _same_size(node: Node) -> list[Factor]:
    """A window as large as its dimension is clamped to start at 0."""
    sizes = zip(node.inputs[0].shape, node.outputs[0].shape)
    return aligned(node, [d for d, (a, b) in enumerate(sizes) if a == b])


@rule("dynamic_update_slice")
def _update_slice(node: Node) -> list[Factor]:
    sizes = zip(node.inputs[0].shape, node.inputs[1].shape)
    return aligned(node, [d for d, (a, b) in enumerate(sizes) if a == b])


@rule("pad")
def _pad(node: Node) -> list[Factor]:
    return aligned(node, [d for d, edges in enumerate(node.params["padding_config"]) if not any(edges)])


@rule("reduce_window_sum", "reduce_window_max", "reduce_window_min", "reduce_window")
@rule("select_and_scatter", "select_and_scatter_add", "select_and_gather_add")
def _windows(node: Node) -> list[Factor]:
    names = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")
    steps = [node.params[name] for name in names if name in node.params]
    padding = node.params["padding"]
    return aligned(
        node, [d for d, pad in enumerate(padding) if not any(pad) and {s[d] for s in steps} == {1}]
    )


@rule("dot_general")
def _dot(node: Node) -> list[Factor]:
    (left_sum, right_sum), (left_batch, right_batch) = node.params["dimension_numbers"]
    kept: list[tuple[int | None, int | None]] = [*zip(left_batch, right_batch)]
    kept += [(d, None) for d in others(rank(node), (*left_sum, *left_batch))]
    kept += [(None, d) for d in others(len(node.inputs[1].shape), (*right_sum, *right_batch))]
    summed = [Factor(dims, [None], "sum") for dims in zip(left_sum, right_sum)]
    return [Factor(dims, [d]) for d, dims in enumerate(kept)] + summed


@rule("scaled_dot")
def _scaled_dot(node: Node) -> Iterable[Factor]:
    """The operands are followed by their scales, each of which covers a block of contracted entries."""
    for factor in _dot(node):
        dims = [*factor.inputs] * 2
        if (d := factor.outputs[0]) is not None:
            sizes = {v.shape[i] for v, i in zip(node.inputs, dims) if i is not None}
            if sizes == {node.outputs[0].shape[d]}:
                yield Factor(dims, [d])


@rule("conv_general_dilated")
def _convolution(node: Node) -> Iterable[Factor]:
    left, right, out = node.params["dimension_numbers"]
    one_batch, one_feature = node.params["batch_group_count"] == 1, node.params["feature_group_count"] == 1
    if one_batch:
        yield Factor([left[0], None], [out[0]])
    if one_feature:  # In a kernel's gradient, this is where the batch lies.
        yield Factor([left[1], right[1]], [None], "sum")
    if one_batch and one_feature:
        yield Factor([None, right[0]], [out[1]])
    elif node.source and "vmap" in compat.transforms(node.source):
        # Each example's gradient of a kernel is a group. A plain depthwise layer's are not followed.
        groups = node.params["batch_group_count"] * node.params["feature_group_count"]
        dims = left[1] if one_batch else left[0], right[0], out[1]
        blocks = [v.shape[d] // groups for v, d in zip((*node.inputs, *node.outputs), dims)]
        yield Factor(dims[:2], dims[2:], blocks=blocks)


@rule("gather")
def _gather(node: Node) -> Iterable[Factor]:
    numbers, (operand, _), (out,) = node.params["dimension_numbers"], node.inputs, node.outputs
    paired = dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims))
    for i, d in enumerate(others(len(out.shape), numbers.offset_dims)):
        yield Factor([paired.get(i), i], [d])
    windows = others(rank(node), (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims))
    for i, d in zip(windows, numbers.offset_dims):
        if operand.shape[i] == out.shape[d] and i not in numbers.start_index_map:
            yield Factor([i, None], [d])


@rule("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")
def _scatter(node: Node) -> Iterable[Factor]:
    numbers, (operand, _, updates) = node.params["dimension_numbers"], node.inputs
    paired = dict(zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims))
    for i, d in enumerate(others(len(updates.shape), numbers.update_window_dims)):
        if i in paired:
            yield Factor([paired[i], i, d], [paired[i]])
        elif node.op == "scatter-add":  # The operand must be counted once: see `ADDENDS`.
            yield Factor([None, i, d], [None], "sum")
    windows = others(rank(node), (*numbers.inserted_window_dims, *numbers.operand_batching_dims))
    for i, d in zip(windows, numbers.update_window_dims):
        if operand.shape[i] == updates.shape[d] and i not in numbers.scatter_dims_to_operand_dims:
            yield Factor([i, None, d], [i])
