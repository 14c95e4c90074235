"""The memory estimate counts what XLA stores beyond the graph's own values."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from autofit import cost, graph
from autofit.graph import MeshAxis, place


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def live_at_products(traced):
    live = cost.REFERENCE.profile(traced).live.tolist()
    return [size for size, node in zip(live, traced.nodes) if "dot" in node.op]


def test_a_sharded_weight_is_whole_at_its_product_and_at_the_one_before():
    traced = graph.trace(lambda x, a, b, c: x @ a @ b @ c, floats(8, 64), *[floats(64, 64)] * 3)
    rows = (MeshAxis("data", -2, 4),)
    whole, sharded = (live_at_products(place(traced, [rows, *[weights] * 3])) for weights in ((), rows))
    assert np.subtract(sharded, whole).tolist() == [n * 64 * 64 * 4 for n in (2, 2, 1)]


def test_a_sharded_gradient_is_first_a_whole_partial_sum():
    mesh = jax.make_mesh((4,), ("data",), axis_types=(AxisType.Auto,))

    def gradient(x, dy):
        return lax.with_sharding_constraint(x.T @ dy, NamedSharding(mesh, PartitionSpec("data")))

    traced = place(graph.trace(gradient, floats(8, 64), floats(8, 32)), [(MeshAxis("data", -2, 4),)] * 2)
    assert live_at_products(traced) == [64 * 32 * 4]


def test_a_ragged_product_keeps_its_rows_once_for_each_group_until_their_last_reader():
    def products(x, w, sizes, y):
        return lax.ragged_dot(x, w, sizes), y @ y, lax.ragged_dot(x, w, sizes), y @ y

    sizes = jax.ShapeDtypeStruct((5,), jnp.int32)
    traced = graph.trace(products, floats(64, 8), floats(5, 8, 2), sizes, floats(2, 2))
    assert live_at_products(traced) == [5 * 64 * 8 * 4] * 3 + [0]


def test_equal_slices_are_one_buffer():
    def products(start):
        return graph.trace(
            lambda x, w: (x[:16] @ w, w @ w, x[start : start + 16] @ w), floats(64, 8), floats(8, 8)
        )

    size = 16 * 8 * 4
    assert live_at_products(products(0)) == [size, size, size]
    assert live_at_products(products(1)) == [size, 0, size]


def test_the_results_of_a_shard_map_take_no_memory_until_they_are_made():
    def peak(around):
        def body(x):
            return jnp.outer(jnp.tanh(x @ x.T) @ x[:, 0], x[0]) @ x.T

        return cost.REFERENCE.profile(graph.trace(lambda x: around(body)(x) @ x, floats(256, 8))).peak

    mesh, whole = jax.make_mesh((1,), ("d",), axis_types=(AxisType.Auto,)), PartitionSpec()
    assert peak(jax.shard_map(mesh=mesh, in_specs=whole, out_specs=whole)) == peak(lambda body: body)


def test_a_result_is_not_written_over_a_buffer_that_it_reads_shifted():
    def peak(between):
        return cost.REFERENCE.profile(
            graph.trace(lambda x, w: jnp.sin(between(x @ w)) @ w.T, floats(64, 8), floats(8, 256))
        ).peak

    size = 64 * 256 * 4
    assert (peak(jnp.negative), peak(lambda h: jnp.pad(h[1:], ((0, 1), (0, 0))))) == (size, 2 * size)
