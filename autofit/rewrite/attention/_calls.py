"""The two passes as primitives, so that each is one plain node to every other rewrite.

    output, statistics, centre = fused_attention(query, key, value, *extras)
    gradients = fused_attention_backward(query, key, value, *extras, output, statistics, centre, cotangent)

Attention's result is `uncentred` from the first three. See `_centres.py`.
The kernel's library is called only when one is lowered. It then sees each device's own rows and heads.
"""

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from autofit import cost
from autofit.graph import Graph, Node, axes, named_shardings
from autofit.rewrite.attention import _rows as rows
from autofit.rewrite.attention._across import Swap, padded_heads
from autofit.rewrite.attention._kernel import Call
from autofit.rewrite.attention._libraries import KERNELS, Mosaic

FORWARD, BACKWARD = "fused_attention", "fused_attention_backward"
forward_p, backward_p = core.Primitive(FORWARD), core.Primitive(BACKWARD)
_SAVED = 4  # The operands that the backward pass takes beyond the forward pass's.


def calls(graph: Graph) -> list[Node]:
    return [node for node in graph.walk() if node.op in (FORWARD, BACKWARD)]


def call_of(op: str, operands: Sequence[Any], params: Mapping[str, Any]) -> Call:
    query, key, value, *extras = operands[:-_SAVED] if op == BACKWARD else operands
    return Call(params["formula"], query, key, value, extras, params.get("gives_bias", False))


def uncentred(output: Any, statistics: Any, centre: Any) -> Any:
    return (output.astype(jnp.float32) + centre[:, None].astype(jnp.float32)).astype(output.dtype)


def _head_dims(op: str, call: Call) -> tuple[list[int], list[int]]:
    """Where the heads lie in each operand and result. The batch is always first."""
    operands = [2, 2, 2, *[1] * len(call.extras)]
    return (
        (operands, [2, 1, 1])
        if op == FORWARD
        else ([*operands, 2, 1, 1, 2], [2, 2, 2, 1][: 3 + call.gives_bias])
    )


def _types(op: str, *operands: Any, **params: Any) -> list[Any]:
    call = call_of(op, operands, params)
    query, sharding = call.query, call.query.sharding
    batch, _, heads, _ = sharding.spec

    def by_head(shape: Sequence[int], dtype: Any) -> Any:
        return query.update(
            shape=shape, dtype=dtype, sharding=sharding.update(spec=PartitionSpec(batch, heads))
        )

    if op == FORWARD:
        return [
            query.update(shape=(*query.shape[:3], call.value.shape[3])),
            by_head(call.shape[:3], np.float32),
            by_head((*call.shape[:2], call.value.shape[3]), query.dtype),
        ]
    return [*call[1:4], *(by_head(call.shape, x.dtype) for x in call.extras[: call.gives_bias])]


def _run(op: str, platform: str, *operands: Any, sharding: Any = None, **params: Any) -> Sequence[Any]:
    kernel = KERNELS[params["kernel"]]
    call = call_of(op, operands, params)._replace(is_emulated=platform != kernel.platform)
    if sharding is None:
        saved = operands[-_SAVED:]
        return list(rows.forward(kernel, call) if op == FORWARD else rows.backward(kernel, call, *saved))
    mesh, (batch, heads, sequence) = sharding.mesh.abstract_mesh, sharding.spec
    taken, given = _head_dims(op, call)
    if sequence:
        swap = Swap(call, mesh, batch, heads, sequence)
        swapped = swap.operands(operands, taken, has_cotangent=op == BACKWARD)
        results = _run(op, platform, *swapped, sharding=swap.by_heads, **params)
        return swap.results(results, given, are_gradients=op == BACKWARD)

    def spec(dim: int, shape: Sequence[int] = call.shape) -> PartitionSpec:
        return PartitionSpec(
            batch if shape[0] > 1 else None, *[None] * (dim - 1), heads if shape[dim] > 1 else None
        )

    specs = tuple(spec(dim, x.shape) for dim, x in zip(taken, operands))
    if mesh.are_all_axes_explicit:
        operands = jax.sharding.reshard(operands, tuple(NamedSharding(mesh, each) for each in specs))
    return jax.shard_map(
        functools.partial(_run, op, platform, **params),
        mesh=mesh,
        in_specs=specs,
        out_specs=list(map(spec, given)),
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=False,
    )(*operands)


def _lower(op: str, ctx: Any, *operands: Any, **params: Any) -> Any:
    platform = ctx.module_context.platforms[0].replace("cuda", "gpu")
    # Mosaic is built for the default device, which has to be the target even if that is absent.
    client = ctx.module_context.backend if platform == "gpu" and params["kernel"] == "mosaic" else None
    if client and Mosaic.built_for is None:
        Mosaic.built_for = int(float(client.devices()[0].compute_capability))
    with jax.default_device(client.devices()[0]) if client else contextlib.nullcontext():
        return mlir.lower_fun(functools.partial(_run, op, platform))(ctx, *operands, **params)


def _spread(node: Node) -> list[dict[Any, int]]:
    """The mesh axes that divide its batch, its heads and its sequence. Along any other, it runs whole."""
    query, key = node.inputs[:2]
    found = ((query.sharded_over(dim), key.shape[dim]) for dim in (0, 2))
    even = [sizes if length % math.prod(sizes.values()) == 0 else {} for sizes, length in found]
    return [*even, query.sharded_over(1)]


def with_shardings(graph: Graph) -> Graph:
    """No partitioner can see into a kernel, so each call is told how its batch, heads and sequence lie."""
    named = [s.mesh for node in graph.walk() for s in named_shardings(node) if s is not None]
    typed = [v.aval.sharding.mesh for v in graph.inputs if v.shape]

    def told(node: Node) -> list[Node]:
        if node.op not in (FORWARD, BACKWARD):
            return [node]
        query = node.inputs[0]
        mesh = next((mesh for mesh in (query.aval.sharding.mesh, *named, *typed) if not mesh.empty), None)
        if mesh is None or mesh.are_all_axes_manual or mesh.size == 1:
            return [node]
        spec = [tuple(each) or None for each in _spread(node)]
        return [node.replace(params={**node.params, "sharding": NamedSharding(mesh, PartitionSpec(*spec))})]

    return graph.expanded(told)


@axes.rule(FORWARD, BACKWARD)
def _factors(node: Node) -> list[axes.Factor]:
    """The batch, and the key heads, each with the block of query heads that it serves."""
    call = call_of(node.op, node.inputs, node.params)
    (batch, _, key_heads, _), (taken, given) = call.key.shape, _head_dims(node.op, call)
    sizes = [v.shape[dim] for v, dim in zip((*node.inputs, *node.outputs), (*taken, *given))]
    heads = [dim if size >= key_heads else None for dim, size in zip(taken, sizes)]
    factors = [axes.Factor([0 if v.shape[0] == batch else None for v in node.inputs], [0] * len(given))]
    if key_heads > 1:
        factors.append(axes.Factor(heads, given, blocks=[max(size // key_heads, 1) for size in sizes]))
    return factors


def priced(node: Node) -> cost.AttentionCall:
    call, name, backward = (
        call_of(node.op, node.inputs, node.params),
        node.params["kernel"],
        node.op == BACKWARD,
    )
    (batch, heads, queries, keys), kernel = call.shape, KERNELS[name]
    values, (examples, by_head, devices) = (
        (*node.inputs, *node.outputs),
        (math.prod(s.values()) for s in _spread(node)),
    )
    repeats = max(v.shards for v in values) // (examples * by_head * devices)
    copies = sum(v.total_bytes for v in values) if repeats * devices > 1 else 0
    padded = padded_heads(call, by_head * devices)
    # A dense mask that the heads share is built on each device that has some of them.
    masks = sum(x.size * x.dtype.itemsize for x in kernel.dense(call) if x.ndim < 4 or x.shape[1] == 1)
    workspace = (rows.workspace(kernel, call, backward) + copies) * padded // heads + (devices - 1) * masks
    return cost.AttentionCall(
        "cudnn" if name == "reference" else name,
        repeats * batch * padded,
        queries,
        keys,
        max(call.query.shape[3], call.value.shape[3]),
        *kernel.skips(call, backward),
        backward,
        sum(math.prod(x.shape[2:]) * x.dtype.itemsize for x in kernel.dense(call)),
        repeats * workspace,
        moved_bytes=rows.moved_bytes(kernel, call, backward) / (batch * heads),
        swapping=devices,
    )


def _batched(primitive: Any, operands: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
    """A mapped axis joins the batch."""
    size = next(x.shape[dim] for x, dim in zip(operands, dims) if dim is not None)
    operands = [x[None] if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(operands, dims)]
    batch = operands[0].shape[1]
    joined = (jax.lax.collapse(jnp.broadcast_to(x, (size, batch, *x.shape[2:])), 0, 2) for x in operands)
    results = [x.reshape(size, batch, *x.shape[1:]) for x in primitive.bind(*joined, **params)]
    return results, [0] * len(results)


for _primitive in (forward_p, backward_p):
    _primitive.multiple_results = True
    _primitive.def_impl(functools.partial(_run, _primitive.name, "cpu"))
    _primitive.def_abstract_eval(functools.partial(_types, _primitive.name))
    mlir.register_lowering(_primitive, functools.partial(_lower, _primitive.name))
    batching.primitive_batchers[_primitive] = functools.partial(_batched, _primitive)
    cost.ATTENTION_READERS[_primitive.name] = priced
