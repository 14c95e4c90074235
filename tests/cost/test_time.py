"""The time model, against measured times and on cases that can be worked by hand."""

import pathlib
import sys

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl

from autofit import _compat as compat
from autofit import cost, graph, targets
from autofit.graph import MeshAxis

sys.path.insert(0, str(pathlib.Path(__file__).parents[2] / "scripts"))
from bench import attention, published


def model(target):
    return cost.CostModel.of(targets.resolve(target))


def traced(fn, *shapes, dtype="bfloat16"):
    return graph.trace(fn, *(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes))


def product_rate(target, m, n, k):
    return 2 * m * n * k / model(target).seconds(traced(jnp.matmul, (m, k), (k, n)))


@pytest.mark.parametrize(("side", "measured"), [(256, 6.7e12), (1024, 252.8e12), (4096, 780.2e12)])
def test_square_products_reach_the_rates_that_were_measured_on_hopper(side, measured):
    assert product_rate("h100", side, side, side) == pytest.approx(measured, rel=0.25)


def test_a_long_sum_fills_a_gpu_though_its_result_is_small():
    assert product_rate("h100", 1024, 1024, 2**17) > 0.9 * product_rate("h100", 8192, 8192, 8192)


def test_a_tpu_pads_a_product_to_its_array():
    padded, whole = (product_rate("tpu-v5p", 8192, 8192, k) for k in (1025, 1152))
    assert padded / whole == pytest.approx(1025 / 1152, rel=0.15) and padded < whole


@pytest.mark.parametrize(("target", "reads"), [("h100", 1), ("tpu-v5e", 1), ("cpu", 2)])
def test_sums_of_one_array_share_a_read_on_an_accelerator(target, reads):
    def seconds(fn):
        return model(target).seconds(traced(fn, (2**14, 2**14), dtype="float32"))

    one = seconds(lambda x: x.sum(0))
    assert seconds(lambda x: (x.sum(0), (x * x).sum(0))) / one == pytest.approx(reads, rel=0.06)
    # One that waits for the other, or that lies behind a barrier as a rerun does, reads it again.
    assert seconds(lambda x: (x - x.max(0)).sum(0)) / one == pytest.approx(2, rel=0.06)
    assert seconds(lambda x: (x.sum(0), jax.lax.optimization_barrier(x).max(0))) / one > 1.9


def test_a_tpu_moves_a_neighbours_bytes_during_a_long_product():
    def added(target):
        shapes = (8192, 8192), (8192, 8192)
        alone, joined = (traced(fn, *shapes) for fn in (jnp.matmul, lambda a, b: a @ b + a))
        moved = 2 * 8192 * 8192 * 2 / model(target).rates.bandwidth
        return (model(target).seconds(joined) - model(target).seconds(alone)) / moved

    assert added("tpu-v5e") < 0.1 and added("h100") > 1


@pytest.mark.parametrize(
    ("target", "axis", "is_copied"), [("h100", 0, False), ("h100", 1, True), ("cpu", 0, True)]
)
def test_a_product_reads_a_slice_of_rows_in_place(target, axis, is_copied):
    def sliced(x, w):
        return jax.lax.dynamic_slice_in_dim(x, jnp.int32(w[0, 0]), 2**14, axis) @ w

    whole, shape = (2**14, 2**14), [2**14, 2**14]
    shape[axis] *= 2
    before, after = traced(jnp.matmul, whole, (2**14, 8)), traced(sliced, tuple(shape), (2**14, 8))
    assert (model(target).seconds(after) > 1.5 * model(target).seconds(before)) == is_copied


def test_a_card_without_bf16_is_still_fast_in_f16():
    def seconds(dtype):
        return model("v100").seconds(traced(jnp.matmul, (8192, 8192), (8192, 8192), dtype=dtype))

    assert seconds("bfloat16") > 6 * seconds("float16")


def test_a_collective_is_priced_by_its_link_and_by_its_count():
    def seconds(target, devices, count=1, width=2**26):
        sums = traced(lambda *xs: [x.sum(0) for x in xs], *[(devices, width // count)] * count)
        return model(target).seconds(graph.place(sums, [(MeshAxis("rows", -2, devices),)] * count))

    assert seconds("h100-pcie", 8) > 4 * seconds("h100", 8)
    assert seconds("a100-80gb", 16) > 1.4 * seconds("a100-80gb", 8)
    assert seconds("h100", 8, count=32, width=2**12) > 20 * seconds("h100", 8, width=2**12)


@pytest.mark.parametrize(("target", "is_hidden"), [("h100", True), ("cpu", False)])
def test_a_gather_hides_behind_a_longer_product(target, is_hidden):
    def added(rows):
        product = traced(jnp.matmul, (rows, 8192), (8192, 8192))
        by_rows = (MeshAxis("rows", -2, 8),)
        gathering, whole = (graph.place(product, [by_rows, weight]) for weight in (by_rows, ()))
        return model(target).seconds(gathering) - model(target).seconds(whole)

    assert (0 < added(2**18) < 0.5 * added(64)) == is_hidden


def test_the_products_inside_a_pallas_kernel_count():
    def kernel(x, w, out):
        out[...] = x[...] @ w[...]

    rows, whole = pl.BlockSpec((128, 256), lambda i: (i, 0)), pl.BlockSpec((256, 256), lambda i: (0, 0))
    result = jax.ShapeDtypeStruct((1024, 256), "float32")
    call = pl.pallas_call(kernel, result, grid=(8,), in_specs=[rows, whole], out_specs=rows)
    assert cost.flops(traced(call, (1024, 256), (256, 256), dtype="float32")) == 2 * 1024 * 256 * 256


def test_a_plan_keeps_the_nominal_rates():
    assert model("h100").summary == ("gpu", 495, 989, 3352)


@pytest.mark.parametrize("case", [("Llama 100M", "h100"), ("Llama 3.1 70B", "tpu-v6e")], ids=" on ".join)
def test_a_published_step_that_set_no_constant(case):
    (row,) = (row for row in published.ROWS if (row.name, row.target) == case and row.held_out)
    assert published.estimate(row) == pytest.approx(row.seconds, rel=0.25)


def test_the_products_inside_cudnns_attention_count():
    step = published.Llama(512, 1, 4, 4, 256, 256, 1024, "cudnn", "products and attention", scanned=False)
    counted = [cost.node_flops(node) for node in step.trace(2, 1).graph.walk() if "attention" in node.op]
    causal_product = 1024 * 1024 * 512
    assert counted == [2 * causal_product, 5 * causal_product]


def test_kernels_take_the_times_that_were_measured_and_set_no_constant():
    rows = [
        row for row in attention.measurements() if row.is_held_out and row.implementation != attention.PLAIN
    ]
    errors = sorted(abs(attention.estimate(row) / row.seconds - 1) for row in rows)
    assert errors[len(errors) // 2] < 0.1 and errors[-1] < 0.25


def test_a_cudnn_call_is_priced_by_the_keys_that_it_sees():
    def seconds(*bias, **options):
        def attend(q, *bias):
            return jax.nn.dot_product_attention(q, q, q, *bias, implementation="cudnn", **options)

        with compat.assuming_cudnn():
            return model("h100").seconds(traced(attend, (1, 16384, 16, 128), *bias))

    full, causal = seconds(), seconds(is_causal=True)
    assert (full, causal) == pytest.approx((3.168e-3, 1.704e-3), rel=0.1)  # As measured.
    assert 1 / 16 < seconds(is_causal=True, local_window_size=(1023, 0)) / full < 1 / 10
    assert 1.05 * full < seconds((1, 1, 16384, 16384)) < 1.2 * full


@pytest.mark.parametrize(("row", "axis", "passes"), [(2**14, 1, 2), (2**15, 1, 4), (2**14, 0, 4)])
def test_a_gpu_takes_a_softmax_of_short_rows_in_one_pass(row, axis, passes):
    softmax = traced(lambda x: jax.nn.softmax(x, axis), (2**14, row), dtype="float32")
    one_read = traced(jnp.sum, (2**14, row), dtype="float32")
    assert model("h100").seconds(softmax) / model("h100").seconds(one_read) == pytest.approx(passes, rel=0.06)


@pytest.mark.parametrize(("target", "passes"), [("tpu-v5p", 1), ("h100", 3)])
def test_a_tpu_computes_a_products_operand_inside_it(target, passes):
    def seconds(fn):
        return model(target).seconds(traced(fn, (2**15, 2**15), (2**15, 128), dtype="float32"))

    assert seconds(lambda x, w: jnp.exp(x) @ w) / seconds(jnp.matmul) == pytest.approx(passes, rel=0.1)
