"""Pallas calls in interpret mode, and cuDNN's primitives lowered to plain attention."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, normal
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import flash_attention
from test_split import both_results

import autofit
from autofit import Plan, graph
from autofit import _compat as compat
from autofit.graph import axes
from autofit.rewrite import rewrite

B, T, D = 6, 4, 8
X, W = normal(B, T, D), normal(D, D, seed=1) / 3
ROW = pl.BlockSpec((1, T, D), lambda i, *_: (i, 0, 0))
HALF_ROW = pl.BlockSpec((1, T // 2, D), lambda i, j: (i, j, 0))
SCRATCH = [pltpu.VMEM((1, T // 2, D), np.float32)]


def call(kernel, x, *more, grid=(B,), in_specs=(ROW,), out_specs=ROW, out_shape=None, **options):
    out_shape = jax.ShapeDtypeStruct(out_shape or x.shape, x.dtype)
    specs = {"grid": grid, "in_specs": in_specs, "out_specs": out_specs}
    return pl.pallas_call(kernel, out_shape, **specs, interpret=True, **options)(x, *more)


def centre(x, out):
    """Mixes all the entries of its block."""
    out[...] = x[...] - x[...].mean()


def running_sum(is_first, **options):
    def kernel(x, out, total):
        @pl.when(is_first())
        def _():
            total[...] = jnp.zeros_like(total)

        total[...] += x[...]
        out[...] = total[...]

    specs = {"grid": (B, 2), "in_specs": [HALF_ROW], "out_specs": HALF_ROW, "scratch_shapes": SCRATCH}
    return lambda x: call(kernel, x, **specs, **options)


def with_weights(x):
    def kernel(x, w, out):
        out[...] = x[...] @ w[...] / pl.num_programs(0)

    row = pl.BlockSpec((None, T, D), lambda i: (i, 0, 0))
    return call(kernel, x, W, in_specs=[row, pl.BlockSpec()], out_specs=row)


def merged_rows(x):
    """Two blocks for each example, with blocks of another size in the result."""

    def kernel(x, out):
        out[...] = x[...].sum(0, keepdims=True)

    specs = {"in_specs": [pl.BlockSpec((2, D), lambda i: (i, 0))], "grid": (B * 2,)}
    out = pl.BlockSpec((1, D), lambda i: (i, 0))
    return call(kernel, x.reshape(-1, D), **specs, out_specs=out, out_shape=(B * 2, D)).reshape(B, 2, D)


def with_position(axis):
    def kernel(x, out):
        out[...] = x[...] + pl.program_id(axis)

    return kernel


def vmapped(x):
    half = pl.BlockSpec((T // 2, D), lambda j: (j, 0))
    return jax.vmap(lambda x: call(with_position(0), x, grid=(2,), in_specs=[half], out_specs=half))(x)


def prefetched(index_map, order):
    def fn(x):
        specs = {"in_specs": [pl.BlockSpec(HALF_ROW.block_shape, index_map)], "grid": (B, 2)}
        out = pl.BlockSpec(HALF_ROW.block_shape, lambda i, j, _: (i, j, 0))
        spec = pltpu.PrefetchScalarGridSpec(1, **specs, out_specs=out)
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pl.pallas_call(lambda _, *refs: centre(*refs), like, grid_spec=spec, interpret=True)(order, x)

    return fn


def reading(index_map):
    return lambda x: x + call(centre, x, in_specs=[pl.BlockSpec(ROW.block_shape, index_map)])


def in_blocks_of(size):
    spec = pl.BlockSpec((size, T, D), lambda i: (i, 0, 0))
    return lambda x: call(centre, x, grid=(B // size,), in_specs=[spec], out_specs=spec)


def summing(x):
    def kernel(x, _, out):
        out[...] += x[...]

    first = pl.BlockSpec(ROW.block_shape, lambda i: (0, 0, 0))
    both = {"in_specs": [ROW, first], "out_specs": first, "input_output_aliases": {1: 0}}
    return x + call(kernel, x, jnp.zeros((1, T, D)), **both, out_shape=(1, T, D))


def writing_an_operand(x):
    def kernel(x, total, out):
        total[...] += x[...]
        out[...] = total[...]

    return call(kernel, x, jnp.zeros((1, T, D)), in_specs=[ROW, pl.BlockSpec()])


def seeing_the_batch(x):
    def kernel(x, everything, out):
        out[...] = x[...] - everything[...].mean(0)

    return call(kernel, x, x, in_specs=[ROW, pl.BlockSpec()])


def resetting_a_part(x):
    def kernel(x, out, total):
        @pl.when(pl.program_id(1) == 0)
        def _():
            total[0, 0] = jnp.zeros(D)

        total[...] = jnp.nan_to_num(total[...]) + x[...]
        out[...] = total[...]

    return call(kernel, x, grid=(B, 2), in_specs=[HALF_ROW], out_specs=HALF_ROW, scratch_shapes=SCRATCH)


INDEPENDENT = {
    "by row": lambda x: call(centre, x, cost_estimate=pl.CostEstimate(600, 0, 600)),
    "weights": with_weights,
    "merged rows": merged_rows,
    "vmapped": vmapped,
    "in place": lambda x: call(centre, x, input_output_aliases={0: 0}),
    "scratch reset for each row": running_sum(lambda: pl.program_id(1) == 0),
    "declared parallel": running_sum(
        lambda: pl.program_id(1) < 1, compiler_params=pltpu.CompilerParams(("parallel", "arbitrary"))
    ),
    "prefetch on another axis": prefetched(lambda i, j, order: (i, order[j], 0), np.int32([1, 0])),
}
MIXING = {
    "position": lambda x: call(with_position(0), x),
    "neighbour": reading(lambda i: ((i + 1) % B, 0, 0)),
    "first row": reading(lambda i: (0, 0, 0)),
    "blocks of rows": in_blocks_of(3),
    "sum": summing,
    "whole batch": seeing_the_batch,
    "written operand": writing_an_operand,
    "scratch reset once": running_sum(lambda: (pl.program_id(0) == 0) & (pl.program_id(1) == 0)),
    "scratch reset in part": resetting_a_part,
    "prefetched order": prefetched(lambda i, j, order: (order[i], j, 0), np.int32([3, 1, 5, 0, 2, 4])),
}


def around(fn):
    """A step with work to split on both sides of `fn`."""

    def step(w, x):
        h = fn(jnp.tanh(x @ w))
        return jax.grad(lambda w: jnp.square(jnp.tanh(h @ w)).sum())(w)

    return step


def split(step, *args, slices=4):
    old = graph.trace(step, *args)
    new = rewrite(old, Plan(microbatches=slices))
    assert_same(*both_results(old, new, *args))
    return old, new


def sizes(g, op="pallas_call"):
    return [node.outputs[0].elements for node in g.walk() if node.op == op]


@pytest.mark.parametrize("name", INDEPENDENT)
def test_a_kernel_runs_on_slices(name):
    old, new = split(around(INDEPENDENT[name]), W, X)
    assert sizes(new) == [sizes(old)[0] // 3]


@pytest.mark.parametrize("name", MIXING)
@pytest.mark.slow
def test_a_kernel_that_mixes_rows_runs_whole(name):
    old, new = split(around(MIXING[name]), W, X)
    assert sizes(new) == sizes(old)


def test_a_slice_takes_whole_blocks():
    (node,) = graph.trace(in_blocks_of(2), X).nodes
    assert axes.follow(node, node.inputs[0], axes.Axis(0)) == []
    assert axes.follow(node, node.inputs[0], axes.Axis(0, inner=2))[0].outputs == (axes.Axis(0, inner=2),)


def test_a_kernel_that_seeds_the_device_runs_whole():
    def kernel(x, out):
        pltpu.prng_seed(0)
        out[...] = x[...] + pltpu.prng_random_bits(x.shape)

    (node,) = graph.trace(lambda x: call(kernel, x), X).nodes
    assert axes.grid_factors(node) == {}


def test_a_kernel_on_each_device_runs_on_slices():
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("i",))
    specs = {"in_specs": jax.P("i"), "out_specs": jax.P("i"), "check_vma": False}
    sharded = jax.shard_map(lambda x: call(centre, x, grid=(B // 2,)), mesh=mesh, **specs)
    old, new = split(around(sharded), W, X, slices=3)
    assert sizes(new) == [sizes(old)[0] // 3]


def test_a_kernel_under_an_automatic_mesh_keeps_its_values():
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("i",))
    step = jax.jit(around(lambda x: call(centre, x)))
    with jax.set_mesh(mesh):
        x = jax.device_put(X, jax.P("i"))
        assert_same(step(W, x), autofit.apply(step, Plan(microbatches=3))(W, x))


def test_flash_attention_and_its_gradient_run_on_slices(monkeypatch):
    """Two blocks of keys, so that the kernels carry scratch from step to step."""
    monkeypatch.setattr(flash_attention.pl, "pallas_call", functools.partial(pl.pallas_call, interpret=True))

    def loss(w, x):
        q = jnp.tanh(x @ w)[:, None]
        return jnp.square(flash_attention.flash_attention(q, q / 2, q, causal=True)).sum()

    old, new = split(jax.grad(loss), normal(4, 128) / 8, normal(3, 256, 4), slices=3)
    assert len(sizes(old)) == 3 and sizes(new) == [size // 3 for size in sizes(old)]


@pytest.fixture
def without_cudnn():
    with compat.assuming_cudnn():
        yield


def attention_step(bias=None, lengths=None, **options):
    def loss(w, x):
        q = jnp.tanh(x @ w).astype(jnp.bfloat16).reshape(B, T, 1, -1)
        if lengths is not None:
            options.update(q_seqlen=lengths, kv_seqlen=lengths, mask_type=cudnn.MaskType.PADDING)
        out = cudnn.dot_product_attention(q, q / 2, q, bias, **options)
        return jnp.square(out.astype(np.float32)).sum()

    return jax.grad(loss)


BIAS = normal(B, 1, T, T).astype(jnp.bfloat16)
FORWARD, BACKWARD = "dot_product_attention_fwd_wrapper", "dot_product_attention_bwd_wrapper"


@pytest.mark.parametrize("options", [{}, {"bias": BIAS, "lengths": np.int32([4, 1, 3, 2, 4, 2])}])
def test_cudnn_attention_runs_on_slices(without_cudnn, options):
    old, new = split(attention_step(**options), W, X, slices=3)
    assert all(sizes(new, op) == [sizes(old, op)[0] // 3] for op in (FORWARD, BACKWARD))


@pytest.mark.parametrize(
    ("options", "sliced"),
    [
        ({"dropout_rate": 0.1}, []),
        ({"bias": BIAS[:1]}, [FORWARD]),
        ({"q_offsets": np.zeros((B, 3), np.int32), "kv_offsets": np.zeros((B, 3), np.int32)}, []),
    ],
    ids=["dropout", "gradient of a shared bias", "packed"],
)
def test_cudnn_attention_that_depends_on_the_batch_runs_whole(without_cudnn, options, sliced):
    lengths = np.ones((B, 2), np.int32) if "q_offsets" in options else None
    nodes = graph.trace(attention_step(lengths=lengths, **options), W, X).nodes
    calls = [node for node in nodes if node.op in (FORWARD, BACKWARD)]
    assert len(calls) == 2
    assert [node.op for node in calls if axes.follow(node, node.inputs[0], axes.Axis(0))] == sliced


def test_a_block_scaled_product_keeps_each_scale_with_its_rows():
    values, scales = (jax.ShapeDtypeStruct((3, 3, k), jnp.float8_e4m3fn) for k in (32, 2))
    (node,) = graph.trace(jax.nn.scaled_matmul, values, values, scales, scales).nodes
    found = [axes.follow(node, node.outputs[0], axes.Axis(dim))[0].inputs for dim in range(3)]
    dims = [[axis and axis.dim for axis in inputs] for inputs in found]
    assert dims == [[0, 0, 0, 0], [1, None, 1, None], [None, 1, None, 1]]
