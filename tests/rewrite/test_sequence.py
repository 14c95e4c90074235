"""A sequence that is spread over devices: the same values, and only small things cross between them."""

import functools
import json
import math
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import assert_same, needs, normal
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from packed import BUDGET, SGD, WIDTH, decoder_args, decoder_loss, twenty_steps
from unsharded import training

import autofit
from autofit import Plan, graph
from autofit.rewrite import attention, rewrite
from autofit.rewrite.shard import Layout, new_mesh

pytestmark = pytest.mark.slow

ALONG = Plan(shard="batch", shard_devices=4, shard_sequence=4)
# Sums in another order can round to a neighbouring bfloat16, in each of two layers.
IN_BF16 = 2**-6


def gradient(**options):
    return jax.jit(jax.value_and_grad(functools.partial(decoder_loss, **options)))


def inputs(**sizes):
    return decoder_args(**sizes)[::2]


def collectives(step, args):
    """The kind of each in the compiled program, with the type and the length of every array that it gives."""
    found = re.findall(
        r" = (.*?) (all-gather|all-reduce|all-to-all|reduce-scatter)(?:-start)?\(",
        step.lower(*args).compile().as_text(),
    )
    return [
        (kind, dtype, math.prod(map(int, re.findall(r"\d+", shape))))
        for arrays, kind in found
        for dtype, shape in re.findall(r"(\w+)\[([\d,]*)\]", arrays)
    ]


def assert_only_swaps(step, args):
    """No float is gathered for each token, and no all-to-all moves more than a device's queries."""
    found, tokens = collectives(step, args), args[1][0].size
    assert 0 < max(size for kind, _, size in found if kind == "all-to-all") <= tokens * WIDTH / 4
    assert not [each for each in found if each[0] == "all-gather" and "f" in each[1] and each[2] >= tokens]


@pytest.mark.parametrize("rows", [1, 2])
def test_the_planner_spreads_what_the_batch_leaves_over_and_it_trains_the_same(rows):
    step = training(decoder_loss, SGD)
    fitted = autofit.fit_memory(BUDGET, placement="allow-shard")(step)
    report = fitted.tune(*decoder_args(rows))
    assert (report.plan.shard_devices, report.plan.shard_sequence) == (4, 4 // rows)
    assert report.in_shardings[2][0].spec == P("data" if rows > 1 else None, "sequence")
    assert "sequence" in report.plan.describe() and "gather" not in str(report.notes)
    assert_same(twenty_steps(jax.jit(step), rows), twenty_steps(fitted, rows))


@pytest.mark.parametrize(
    ("plan", "sizes"),
    [
        (ALONG, {}),
        (ALONG.replace(remat="blocks"), {"length": 99}),
        (ALONG.replace(shard_sequence=2, microbatches=2), {"rows": 4}),
        (ALONG.replace(offload_residuals=1, residuals="inputs"), {"rows": 2}),
    ],
    ids=["alone", "remat and an odd length", "microbatches", "offloading"],
)
def test_plain_attention_swaps_the_sequence_for_heads(plan, sizes):
    args, fitted = inputs(**sizes), autofit.apply(gradient(), plan)
    assert_same(gradient()(*args), fitted(*args))
    assert_only_swaps(fitted, args)


@pytest.mark.parametrize(
    ("plan", "sizes"),
    [
        (ALONG.replace(remat="blocks"), {}),
        (ALONG, {"key_heads": 2, "group": 3, "length": 99}),
        (ALONG.replace(shard_sequence=2, microbatches=2), {"rows": 4, "key_heads": 1}),
        (ALONG.replace(bf16=True), {}),
    ],
    ids=["remat", "keys repeated and heads padded", "microbatches", "fused under bf16"],
)
def test_so_does_a_kernel(plan, sizes):
    step, args = gradient(dtype=jnp.float32 if plan.bf16 else jnp.bfloat16), inputs(**sizes)
    fitted = autofit.apply(step, plan := plan.replace(kernels=True))
    assert attention.calls(rewrite(graph.trace(step, *args), plan))
    assert_same(autofit.apply(step, Plan(bf16=plan.bf16, kernels=True))(*args), fitted(*args), IN_BF16)
    assert_only_swaps(fitted, args)


def test_padded_heads_leave_a_bias_and_its_gradient_as_they_were():
    def loss(weights, bias, x):
        query, key, value = (jnp.einsum("btd,dhe->bthe", x, w) for w in weights)
        return jnp.sum(
            jnp.sin(jax.nn.dot_product_attention(query, key, value, bias, is_causal=True)), dtype="f4"
        )

    args = (
        [normal(16, heads, 8, seed=i) / 4 for i, heads in enumerate((6, 2, 2))],
        normal(1, 6, 32, 32),
        normal(1, 32, 16),
    )
    step, args = jax.jit(jax.grad(loss, (0, 1))), jax.tree.map(jnp.bfloat16, args)
    fitted = autofit.apply(step, ALONG.replace(kernels=True))
    assert_same(autofit.apply(step, Plan(kernels=True))(*args), fitted(*args), 2**-7)
    assert any(kind == "all-to-all" for kind, *_ in collectives(fitted, args))


@pytest.mark.parametrize(("devices", "rows"), [(4, 1), (2, 4)], ids=["alone", "microbatches"])
def test_tiles_of_a_devices_own_heads_skip_masked_keys(devices, rows):
    plan = ALONG.replace(shard_sequence=devices, microbatches=max(rows // 2, 1), tiles={"attention": 4})
    args = inputs(rows=rows, length=1024, key_heads=devices, group=1)
    assert any(map(graph.is_fallback, rewrite(graph.trace(gradient(), *args), plan).walk()))
    assert_same(gradient()(*args), autofit.apply(gradient(), plan)(*args))


@pytest.mark.parametrize("shift", [0, 1])
def test_the_loss_tiles_each_devices_own_rows(shift):
    def loss(weights, x, labels):
        logits = (jnp.tanh(x @ weights[0]) @ weights[1])[:, : 2048 - shift]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels[:, shift:]).mean()

    step = jax.jit(jax.value_and_grad(loss))
    args = (normal(8, 16), normal(16, 1024) / 4), normal(1, 2048, 8), jnp.arange(2048)[None] * 7 % 1024
    fitted = autofit.apply(step, ALONG.replace(tiles={"loss": 8}))
    assert_same(step(*args), fitted(*args))
    assert fitted.lower(*args).compile().memory_analysis().temp_size_in_bytes < 4 * 512 * 1024
    assert not [each for each in collectives(fitted, args) if each[0] == "all-gather" and each[2] > 2048]


def backwards(x):
    return jax.lax.scan(lambda h, row: (h / 2 + row, h), x[:, 0], x.swapaxes(0, 1), reverse=True)[1].swapaxes(
        0, 1
    )


@pytest.mark.parametrize(
    ("options", "sizes", "words"),
    [
        ({"mix": backwards}, {}, r"`scan` at \S*test_sequence.py:\d+ mixes the sequence"),
        ({"mix": lambda x: x.cumsum(1) / 16}, {}, r"`cumsum` at \S*test_sequence.py:\d+ mixes the sequence"),
        ({}, {"key_heads": 3, "group": 1}, r"attention at \S*packed.py:\d+, so each gathers all"),
    ],
    ids=["scan", "cumsum", "three heads"],
)
def test_what_must_be_gathered_is_right_and_is_named(options, sizes, words, caplog):
    step, args = gradient(**options), inputs(**sizes)
    fitted = autofit.apply(step, ALONG)
    assert_same(step(*args), fitted(*args))
    assert re.search(words, caplog.text)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_the_free_axis_of_a_steps_own_mesh_takes_the_sequence(kind):
    def loss(weights, x):
        query, key = ((x @ w).reshape(2, 64, 2, 8) for w in weights)
        return jnp.sum(jnp.sin(jax.nn.dot_product_attention(query, key, key, is_causal=True)))

    mesh, step = jax.make_mesh((2, 2), ("rows", "spare"), (kind, kind)), jax.jit(jax.grad(loss))
    weights, x = (normal(16, 16) / 4, normal(16, 16, seed=1) / 4), normal(2, 64, 16)
    want = step(weights, x)
    with jax.set_mesh(mesh):
        args = jax.device_put((weights, x), (P(), P("rows")))
        fitted = autofit.apply(step, Plan(shard="batch", shard_sequence=2))
        assert_same(want, fitted(*args))
        assert fitted.lower(*args).compile().input_shardings[0][1].spec == P("rows", "spare")


@pytest.mark.parametrize(
    ("rows", "length", "devices", "counts"),
    [(1, 96, 8, [8]), (2, 96, 8, [4]), (8, 96, 8, [1]), (8, 2**16, 8, [1, 8]), (4, 2**16, 16, [4, 8, 16])],
)
def test_the_shapes_that_are_weighed(rows, length, devices, counts):
    batch = [jax.ShapeDtypeStruct((rows, length), "i4")] * 2
    program = graph.Program.of(graph.trace(gradient(), inputs()[0], batch))
    assert Layout(program, new_mesh(devices, 1), True, {}, 1).sequence_counts(per_host=8) == counts


def test_an_axis_that_has_the_batch_is_not_free_for_the_sequence():
    mesh, program = new_mesh(4, 1), graph.Program.of(graph.trace(gradient(), *inputs(rows=4, length=4096)))
    placed = [
        graph.Argument(sharding=NamedSharding(mesh, P(None if v.is_float else "data")))
        for v in program.graph.inputs
    ]
    assert Layout(program.with_arguments(placed), mesh, False, {}, 1).sequence_counts(per_host=8) == [1]


def test_a_plan_has_one_axis_unless_it_says_otherwise(caplog):
    stored = {"format_version": 1, "shard": "batch", "shard_devices": 4}
    text = autofit.apply(gradient(), Plan.from_dict(stored)).lower(*inputs()).as_text()
    assert '<["data"=4]>' in text and "has one row" in caplog.text
    plan = Plan(shard="weights", shard_devices=8, shard_sequence=4)
    assert plan.describe() == "batch, sequence and weights sharded over 2 x 4 devices"
    assert Plan.from_dict(json.loads(json.dumps(plan.to_dict()))) == plan
    with pytest.raises(autofit.InputError, match="does not divide shard_devices=8"):
        plan.replace(shard_sequence=3)


@pytest.mark.parametrize("plan", [ALONG.replace(shard="weights"), Plan(shard="batch")], ids=str)
def test_devices_add_their_parts_of_a_16_bit_sum_in_float32(plan):
    """On a GPU, since the CPU's compiler widens every such collective."""
    needs("h100")

    def loss(table, w, bias, tokens):
        return jnp.sum(jnp.tanh(table[tokens] @ w + bias) @ w.T, dtype="f4")

    weights = jax.tree.map(jnp.bfloat16, (normal(64, 16), normal(16, 32), normal(32)))
    fitted = autofit.apply(jax.grad(loss, (0, 1, 2)), plan, target="h100:4")
    found = collectives(fitted, (*weights, jnp.zeros((4, 8), "i4")))
    assert {dtype for kind, dtype, _ in found if "reduce" in kind} == {"f32"}


def test_a_steps_own_call_of_cudnn_is_given_whole_sequences():
    needs("h100")

    def loss(weights, x):
        query, key = ((x @ w).reshape(1, 256, 4, 64) for w in weights)
        mixed = jax.nn.dot_product_attention(query, key, key, is_causal=True, implementation="cudnn")
        return jnp.sum(mixed.reshape(x.shape) @ weights[0], dtype="f4")

    args = jax.tree.map(jnp.bfloat16, ((normal(256, 256), normal(256, 256)), normal(1, 256, 256)))
    found = collectives(autofit.apply(jax.grad(loss), ALONG, target="h100:4"), args)
    assert {kind for kind, *_ in found} == {"all-to-all", "all-reduce"}
