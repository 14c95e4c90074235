"""Steps with published times, in plain JAX. They are never run: their mesh is of absent devices."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from autofit import _compat as compat
from autofit import graph

_AXIS = "devices"
_PROJECTIONS = ("query", "key", "value", "out")
_SPLASH_BLOCK = 2048


def _offloading(*names: str, saved: tuple[str, ...] = ()) -> Callable[..., Any]:
    return jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=saved,
        names_which_can_be_offloaded=names,
        offload_src="device",
        offload_dst="pinned_host",
    )


_POLICIES = {
    "products": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    "products and attention": lambda primitive, *args, **params: (
        primitive.name.startswith("dot_product_attention")
        or jax.checkpoint_policies.dots_with_no_batch_dims_saveable(primitive, *args, **params)
    ),
    "projections on the host": _offloading("input", *_PROJECTIONS),
    "queries, keys and values on the host": _offloading("input", *_PROJECTIONS[:3]),
    "queries, keys, values and attention": _offloading(saved=(*_PROJECTIONS[:3], "attention")),
    "keys and values, and outputs on the host": _offloading("input", "down", saved=("key", "value")),
    "nothing": jax.checkpoint_policies.nothing_saveable,
}


class Traced(NamedTuple):
    graph: graph.Graph
    lower: Callable[[Sequence[jax.Device]], jax.stages.Lowered]


@dataclasses.dataclass(frozen=True)
class Llama:
    """A decoder that computes in bf16 from float32 weights, with Adam, and all of its state sharded.

    Attributes:
      attention: "plain", or the kernel: "cudnn" or "splash".
      saved: What each layer keeps for the backward pass.
    """

    width: int
    depth: int
    heads: int
    key_heads: int
    hidden: int
    vocabulary: int
    length: int
    attention: str = "plain"
    saved: str = "products"
    scanned: bool = True
    head_width: int = 128

    def trace(self, devices: int, batch_size: int) -> Traced:
        mesh = AbstractMesh((devices,), (_AXIS,), (AxisType.Auto,))
        tokens = jax.ShapeDtypeStruct((devices * batch_size, self.length + 1), jnp.int32)
        optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4))

        def layout(x: jax.ShapeDtypeStruct) -> PartitionSpec:
            return PartitionSpec(*[None] * x.shape.index(self.width), _AXIS) if x.ndim else PartitionSpec()

        with compat.assuming_cudnn():
            loss = functools.partial(self._loss, mesh)
            return _trace(loss, optimizer, self._weights(), tokens, mesh, layout)

    def _weights(self) -> Any:
        queries, keys = self.heads * self.head_width, self.key_heads * self.head_width
        layer = {
            **dict.fromkeys(("attention_norm", "mlp_norm"), (self.width,)),
            **dict.fromkeys(("key", "value"), (self.width, keys)),
            **dict.fromkeys(("gate", "up"), (self.width, self.hidden)),
            "query": (self.width, queries),
            "out": (queries, self.width),
            "down": (self.hidden, self.width),
        }
        stack = (self.depth,) * self.scanned
        layers = {name: _weight(*stack, *shape) for name, shape in layer.items()}
        return {
            "embedding": _weight(self.vocabulary, self.width),
            "layers": layers if self.scanned else [layers] * self.depth,
            "norm": _weight(self.width),
            "head": _weight(self.width, self.vocabulary),
        }

    def _loss(self, mesh: AbstractMesh, weights: Any, tokens: jax.Array) -> jax.Array:
        x = _by_rows(mesh, weights["embedding"].astype(jnp.bfloat16)[tokens[:, :-1]])
        layer = functools.partial(self._layer, mesh)
        layer = jax.checkpoint(layer, policy=_POLICIES[self.saved], prevent_cse=not self.scanned)
        if self.scanned:
            x, _ = lax.scan(lambda x, w: (layer(x, w), None), x, weights["layers"])
        else:
            x = functools.reduce(layer, weights["layers"], x)
        logits = _dense(mesh, _rms_norm(x, weights["norm"]), weights["head"]).astype(jnp.float32)
        labels = jax.nn.one_hot(tokens[:, 1:], self.vocabulary)
        return optax.softmax_cross_entropy(logits, labels).mean()

    def _layer(self, mesh: AbstractMesh, x: jax.Array, weights: Any) -> jax.Array:
        def dense(x: jax.Array, name: str) -> jax.Array:
            return checkpoint_name(_dense(mesh, x, weights[name]), name)

        x = checkpoint_name(x, "input")
        h = _rms_norm(x, weights["attention_norm"])
        q, k, v = (dense(h, name).reshape(*x.shape[:2], -1, self.head_width) for name in _PROJECTIONS[:3])
        x += dense(self._attend(mesh, _rotate(q), _rotate(k), v).reshape(*x.shape[:2], -1), "out")
        h = _rms_norm(x, weights["mlp_norm"])
        return x + dense(jax.nn.silu(dense(h, "gate")) * dense(h, "up"), "down")

    def _attend(self, mesh: AbstractMesh, *qkv: jax.Array) -> jax.Array:
        if self.attention == "plain":
            return _by_rows(mesh, _plain_attention(*qkv))
        if self.attention == "cudnn":
            return _by_rows(mesh, jax.nn.dot_product_attention(*qkv, is_causal=True, implementation="cudnn"))
        mask = splash.MultiHeadMask([splash.CausalMask((self.length, self.length))] * self.heads)
        blocks = splash.BlockSizes(*[_SPLASH_BLOCK] * 6, use_fused_bwd_kernel=True)
        make = functools.partial(splash.make_splash_mha_single_device, residual_checkpoint_name="attention")
        attend = jax.vmap(make(mask, block_sizes=blocks))
        rows = PartitionSpec(_AXIS)
        attend = jax.shard_map(attend, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
        return attend(*(x.swapaxes(1, 2) for x in qkv)).swapaxes(1, 2)


@dataclasses.dataclass(frozen=True)
class ResNet:
    """For ImageNet at 224 pixels, with batch normalization and momentum. Every device has all the weights."""

    stages: tuple[int, int, int, int]
    bottleneck: bool
    dtype: Any

    def trace(self, devices: int, batch_size: int) -> Traced:
        rows = devices * batch_size
        batch = jax.ShapeDtypeStruct((rows, 224, 224, 3), self.dtype), jax.ShapeDtypeStruct((rows,), "int32")
        shapes: list[jax.ShapeDtypeStruct] = []

        def record(*shape: int) -> jax.Array:
            shapes.append(_weight(*shape))
            return jnp.zeros(shape)

        def loss(weights: list[jax.Array], batch: Any) -> jax.Array:
            remaining = iter(weights)
            return self._loss(lambda *_: next(remaining), batch)

        jax.eval_shape(functools.partial(self._loss, record), batch)
        mesh = AbstractMesh((devices,), (_AXIS,), (AxisType.Auto,))
        return _trace(loss, optax.sgd(0.1, momentum=0.9), shapes, batch, mesh, lambda _: PartitionSpec())

    def _loss(self, weight: Callable[..., jax.Array], batch: Any) -> jax.Array:
        def conv(x: jax.Array, width: int, size: int, stride: int = 1) -> jax.Array:
            kernel = weight(size, size, x.shape[-1], width).astype(x.dtype)
            layouts = ("NHWC", "HWIO", "NHWC")
            x = lax.conv_general_dilated(x, kernel, (stride, stride), "SAME", dimension_numbers=layouts)
            normal = jax.nn.standardize(x.astype(jnp.float32), axis=(0, 1, 2))
            return (normal * weight(width) + weight(width)).astype(x.dtype)

        x, labels = batch
        x = jax.nn.relu(conv(x, 64, 7, 2))
        x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
        for stage, blocks in enumerate(self.stages):
            for block in range(blocks):
                width, stride = 64 << stage, 2 if stage and not block else 1
                if self.bottleneck:
                    y = jax.nn.relu(conv(jax.nn.relu(conv(x, width, 1)), width, 3, stride))
                    y = conv(y, 4 * width, 1)
                else:
                    y = conv(jax.nn.relu(conv(x, width, 3, stride)), width, 3)
                x = jax.nn.relu(y + (x if x.shape == y.shape else conv(x, y.shape[-1], 1, stride)))
        logits = x.mean((1, 2)) @ weight(x.shape[-1], 1000).astype(x.dtype)
        return optax.softmax_cross_entropy(logits.astype(jnp.float32), jax.nn.one_hot(labels, 1000)).mean()


def _trace(
    loss: Callable[[Any, Any], jax.Array],
    optimizer: optax.GradientTransformation,
    weights: Any,
    batch: Any,
    mesh: AbstractMesh,
    layout: Callable[[Any], PartitionSpec],
) -> Traced:
    """One step, with the batch sharded by rows, and the state and the gradients as `layout` says."""

    def placed(tree: Any) -> Any:
        return jax.tree.map(lambda x: lax.with_sharding_constraint(x, NamedSharding(mesh, layout(x))), tree)

    def step(weights: Any, state: Any, batch: Any) -> Any:
        value, gradients = jax.value_and_grad(loss)(weights, batch)
        updates, state = optimizer.update(placed(gradients), state, weights)
        return optax.apply_updates(weights, updates), state, value

    state = jax.eval_shape(optimizer.init, weights)
    specs = [(x, layout(x)) for x in jax.tree.leaves((weights, state))]
    specs += [(x, PartitionSpec(_AXIS)) for x in jax.tree.leaves(batch)]
    shardings = [graph.sharding_of(NamedSharding(mesh, spec), x.ndim) for x, spec in specs]

    def lower(devices: Sequence[jax.Device]) -> jax.stages.Lowered:
        real = Mesh(np.array(devices), mesh.axis_names)
        leaves = [x.update(sharding=NamedSharding(real, spec)) for x, spec in specs]
        args = jax.tree.unflatten(jax.tree.structure((weights, state, batch)), leaves)
        return jax.jit(step, donate_argnums=(0, 1)).lower(*args)

    return Traced(graph.place(graph.trace(step, weights, state, batch), shardings), lower)


def _weight(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _by_rows(mesh: AbstractMesh, x: jax.Array) -> jax.Array:
    return lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec(_AXIS)))


def _dense(mesh: AbstractMesh, x: jax.Array, kernel: jax.Array) -> jax.Array:
    return _by_rows(mesh, x @ kernel.astype(x.dtype))


def _rms_norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    normal = wide * lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + 1e-5)
    return normal.astype(x.dtype) * scale.astype(x.dtype)


def _plain_attention(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    """In bf16 throughout, and normalized after the second product, as MaxText's is."""
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key)
    scores = jnp.where(jnp.tri(query.shape[1], dtype=bool), scores, jnp.finfo(scores.dtype).min)
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, value) / weights.sum(-1).swapaxes(1, 2)[..., None]


def _rotate(x: jax.Array) -> jax.Array:
    _, length, _, width = x.shape
    angles = jnp.arange(length)[:, None, None] * 10000 ** (-jnp.arange(0, width, 2) / width)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
