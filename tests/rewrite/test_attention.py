"""Fused attention: what is found, what is left, and that results stay as near to float32's."""

import functools
import math

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attentions import (
    BF16,
    HEADS,
    LENGTH,
    LOOK_ALIKES,
    WAYS,
    WIDTH,
    added,
    bare,
    both_passes,
    example_ids,
    operands,
    padded,
)
from helpers import assert_same, count, normal, run

import autofit
from autofit import Plan, cost, graph
from autofit.rewrite import attention, rewrite
from autofit.rewrite.attention import BACKWARD, FORWARD, _libraries


def widened(args):
    return jax.tree.map(lambda x: x.astype(np.float32) if x.dtype == BF16 else x, args)


def assert_as_near(step, args, got, exact=None):
    """The first promise: no further from the result in float32 than twice the untouched step is."""
    plain, exact = jax.jit(step)(*args), jax.jit(exact or step)(*widened(args))
    for i, arrays in enumerate(zip(*map(jax.tree.leaves, (got, plain, exact)), strict=True)):
        assert (arrays[0].shape, arrays[0].dtype) == (arrays[1].shape, arrays[1].dtype)
        found, usual, wanted = (np.asarray(x, np.float64) for x in arrays)
        assert np.linalg.norm(found - wanted) <= 2 * np.linalg.norm(usual - wanted), i


def parts(node):
    call = attention.call_of(node.op, node.inputs, node.params)
    mask = call.formula.mask
    kinds = {(True, False): "queries", (False, True): "keys", (True, True): "dense"}
    found = {kinds[tuple(length > 1 for length in call.extras[i].shape[2:])] for i in mask.flags}
    has_window = mask.behind < math.inf or mask.ahead not in (0, math.inf)
    others = {"causal": mask.ahead == 0, "window": has_window, "ids": mask.ids, "bias": call.formula.has_bias}
    return found | {name for name, has in others.items() if has}


def has_scores(g, length=LENGTH):
    return any(node.op == "exp" and node.outputs[0].shape.count(length) > 1 for node in g.walk())


@pytest.mark.parametrize("name", WAYS)
@pytest.mark.slow
def test_attention_is_fused_however_it_is_written(name):
    (attend, expected), args = WAYS[name], operands()
    result = attention.fused(graph.trace(both_passes(attend), *args), "reference", False)
    assert not result.refusals and not has_scores(result.graph)
    forward, backward = attention.calls(result.graph)
    assert (forward.op, backward.op) == (FORWARD, BACKWARD)
    assert expected is None or parts(forward) == set(expected.split())
    assert_as_near(both_passes(attend), args, run(result.graph, *args))


@pytest.mark.parametrize("way", ["jax.nn", "capped", "zeroed"])
def test_offsets_and_peaked_weights_stay_as_near(way):
    ((query, key, value, cotangent), ids), step = operands(128, 32), jax.jit(both_passes(WAYS[way][0]))
    fused = autofit.apply(step, Plan(kernels=True))
    for spread, *offsets in [(4, 0, 0), (1, 1, 1), (1, 4, 4), (1, 4, 0), (3, 1, 4)]:
        moved = [
            x + offset * normal(HEADS, 32, seed=offset + i)
            for i, (x, offset) in enumerate(zip((key, value), offsets))
        ]
        args = [x.astype(BF16) for x in (spread * query, *moved, cotangent)], ids
        assert_as_near(step, args, fused(*args))
    assert not np.array_equal(fused(*args)[1], step(*args)[1])


@pytest.mark.parametrize(("way", "offset"), [("padded", 4), ("packed", 0)])
def test_huge_values_that_are_hidden_reach_no_other_row(way, offset):
    """Only padding is left out of a centre. In another segment, such values rule one out."""
    ((query, key, value, cotangent), ids), step = operands(), both_passes(WAYS[way][0])
    is_real = (ids > 0)[..., None, None]
    key, value = (np.where(is_real, x + offset, 1e4) for x in (key, value))
    args = [x.astype(BF16) for x in (query, key, value, cotangent * is_real)], ids

    def real_rows(step):
        return lambda *args: [x * is_real for x in step(*args)]

    assert_as_near(real_rows(step), args, real_rows(autofit.apply(jax.jit(step), Plan(kernels=True)))(*args))


def test_a_loss_that_only_sums_the_output():
    step, args = jax.grad(lambda arrays, ids: WAYS["causal"][0](*arrays[:3], ids).sum()), operands()
    fused = rewrite(graph.trace(step, *args), Plan(kernels=True))
    assert count(fused, BACKWARD) == 1 and not has_scores(fused)
    assert_as_near(step, args, run(fused, *args))


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_what_only_looks_like_attention_is_left_with_a_reason(name):
    traced = graph.trace(both_passes(LOOK_ALIKES[name]), *operands())
    result = attention.fused(traced, "reference", True)
    assert result.graph is traced
    (why,) = result.refusals
    assert why.startswith("Attention at ") and "attentions.py:" in why


def layered(attend, nest, dtype=BF16):
    """A step of three layers around `attend`. `nest(layer, x, weights)` runs them."""

    def step(weights, x, ids):
        def layer(x, w):
            q, k, v = (jnp.einsum("bld,dhe->blhe", x, each.astype(x.dtype)) for each in w)
            return x + attend(jnp.tanh(q), 2 * k, v, ids).reshape(x.shape)

        return jax.grad(lambda w: jnp.square(nest(layer, x, w).astype(np.float32)).mean())(weights)

    ids = np.tile(example_ids(), (2, 1))
    return step, (normal(3, 3, 64, HEADS, WIDTH) / 8, normal(4, LENGTH, 64, seed=1).astype(dtype), ids)


def unrolled(layer, x, weights):
    return functools.reduce(layer, weights, x)


def scanned(layer, x, weights):
    return jax.lax.scan(lambda x, w: (layer(x, w), None), x, weights)[0]


def checkpointed(nest, policy=None):
    return lambda layer, x, weights: nest(jax.checkpoint(layer, policy=policy), x, weights)


def in_branch(layer, x, weights):
    return scanned(lambda x, w: jax.lax.cond(w.max() > 0, layer, lambda x, w: x, x, w), x, weights)


# Each with how often the forward kernel should run.
NESTS = {
    "unrolled": (unrolled, 3),
    "scanned": (scanned, 3),
    "checkpointed": (checkpointed(unrolled), 6),
    "scanned checkpoints": (checkpointed(scanned), 6),
    "products saved": (checkpointed(unrolled, jax.checkpoint_policies.dots_saveable), 3),
    "scanned, products saved": (checkpointed(scanned, jax.checkpoint_policies.dots_saveable), 3),
    "scan in a scan": (lambda layer, x, w: scanned(functools.partial(scanned, layer), x, w[None]), 6),
    "branch": (in_branch, 6),
}


@pytest.mark.parametrize(
    ("nest", "way"),
    [(nest, "grouped") for nest in NESTS]
    + [
        ("scanned", way)
        for way in ("linen", "nnx", "jax.nn", "added", "own softmax", "normalised last", "learned bias")
    ],
)
@pytest.mark.slow
def test_the_backward_pass_is_found_wherever_it_lies(nest, way):
    step, args = layered(WAYS[way][0], NESTS[nest][0])
    result = attention.fused(graph.trace(step, *args), "reference", False)
    assert not result.refusals and not has_scores(result.graph)
    assert (count(result.graph, FORWARD), count(result.graph, BACKWARD)) == (NESTS[nest][1], 3)
    assert all(parts(node) == set(WAYS[way][1].split()) for node in attention.calls(result.graph))
    assert_as_near(step, args, run(result.graph, *args))


@pytest.mark.parametrize("nest", [unrolled, scanned])
def test_a_stopped_gradient_is_never_given_to_a_kernel(nest):
    step, args = layered(LOOK_ALIKES["stopped sum"], nest)
    result = attention.fused(graph.trace(step, *args), "reference", False)
    assert count(result.graph, BACKWARD) == 0 and "not the forward pass's derivative" in result.refusals[0]
    assert_as_near(step, args, run(result.graph, *args))


@pytest.mark.parametrize(
    ("plan", "nest", "forward"),
    [
        (Plan(microbatches=2), scanned, 6),
        (Plan(remat="blocks"), scanned, 6),
        (Plan(remat="elementwise"), unrolled, 3),
        (Plan(offload_residuals=1.0), scanned, 3),
        (Plan(shard="weights", shard_devices=4), scanned, 3),
    ],
    ids=lambda x: x.describe() if isinstance(x, Plan) else None,
)
@pytest.mark.slow
def test_other_techniques_treat_it_as_any_node(plan, nest, forward):
    step, args = layered(WAYS["packed"][0], nest)
    plan = plan.replace(kernels=True)
    rewritten = rewrite(graph.trace(step, *args), plan)
    assert count(rewritten, FORWARD) == forward and not has_scores(rewritten)
    batch = 4 // plan.microbatches
    assert all(node.inputs[0].shape[0] == batch for node in attention.calls(rewritten))
    assert all(node.inputs[0].shards == (plan.shard_devices or 1) for node in attention.calls(rewritten))
    if plan.offload_residuals:
        assert any(v.on_host and v.shape == (3, 4, HEADS, LENGTH) for n in rewritten.nodes for v in n.outputs)
    assert_as_near(step, args, autofit.apply(jax.jit(step), plan)(*args))


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_each_device_runs_its_own_rows_and_heads(axis_type):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)
    step, args = jax.jit(both_passes(WAYS["packed"][0])), operands()
    specs = jax.P("data", None, "model"), jax.P("data")
    placed = jax.device_put(args, tuple(jax.NamedSharding(mesh, spec) for spec in specs))
    with jax.set_mesh(mesh):
        wrapped = autofit.apply(step, Plan(kernels=True))
        got, lowered = wrapped(*placed), wrapped.lower(*placed)
    assert "manual_computation" in lowered.as_text() and "all-gather" not in lowered.compile().as_text()
    assert_as_near(step, args, got)


def test_a_long_loop_runs_steps_again_to_keep_the_kernels_output():
    """Its memory is less than a carry for each layer, and no layer's kernel runs a third time."""

    def step(scales, x, ids):
        def layer(x, scale):
            return x + WAYS["causal"][0](x * scale, x, x, ids)

        return jax.grad(lambda w: jnp.square(scanned(layer, x, w).astype(np.float32)).mean())(scales)

    x, scales = (jax.ShapeDtypeStruct(shape, BF16) for shape in ((1, 16384, HEADS, 64), (64, 64)))
    traced = graph.trace(step, scales, x, example_ids(16384))
    whole = cost.REFERENCE.profile(rewrite(traced, Plan(kernels=True))).peak
    limit = 56 * 2 * x.size
    after = rewrite(traced, Plan(kernels=True, remat=limit / whole, tiles=()))
    assert cost.REFERENCE.profile(after).peak <= limit and count(after, FORWARD) < 2 * 64


def test_a_fused_step_can_be_mapped():
    step, (arrays, ids) = both_passes(WAYS["padded"][0]), operands()
    args = [np.stack([x, x[::-1]]) for x in arrays], ids
    mapped = jax.vmap(autofit.apply(jax.jit(step), Plan(kernels=True)), (0, None))
    assert_as_near(jax.vmap(step, (0, None)), args, mapped(*args))


@pytest.mark.parametrize("nest", [unrolled, scanned])
def test_float32_is_fused_only_with_bf16(nest):
    step, args = layered(WAYS["linen"][0], nest, np.float32)
    traced = graph.trace(step, *args)
    result = attention.fused(traced, "reference", False)
    assert result.graph is traced and 'precision="allow-bf16"' in result.refusals[0]
    rounded = rewrite(traced, Plan(bf16=True, kernels=True))
    assert (count(rounded, FORWARD), count(rounded, BACKWARD)) == (3, 3) and not has_scores(rounded)
    assert_same([jax.jit(step)(*args)], run(rounded, *args), 5e-2)


def test_weights_that_stay_in_float32_are_not_rounded():
    def attend(q, k, v, ids):
        return WAYS["causal"][0](q, k, v.astype(np.float32), ids).astype(v.dtype)

    traced = graph.trace(both_passes(attend), *operands())
    assert "16 bits" in attention.fused(traced, "reference", False).refusals[0]


def test_scores_that_outweigh_a_weak_fill_leak_as_they_did():
    (query, *others), ids = operands()
    args = [query * BF16(4096), *others], ids
    step = both_passes(added(bare, -1e4))
    fused = rewrite(graph.trace(step, *args), Plan(kernels=True))
    leaky, tight = (jax.jit(f)(*widened(args))[0] for f in (step, both_passes(WAYS["causal"][0])))
    assert attention.calls(fused) and abs(leaky - tight).max() > 1
    assert_as_near(step, args, run(fused, *args))


COMMON = "causal", "grouped", "packed", "window", "jax.nn", "lengths", "zeroed"


@pytest.mark.parametrize(
    ("kernel", "way"),
    [
        (kernel, way)
        for kernel in ("cudnn", "mosaic")
        for way in (*COMMON, "added", "dense", "nnx", "bf16 bias")
    ]
    + [("mosaic", "capped"), ("mosaic", "learned bias")]
    + [("splash", way) for way in ("grouped", "packed", "jax.nn", "capped", "lengths")],
)
@pytest.mark.slow
def test_each_library_is_given_the_right_arguments(kernel, way):
    """They run in the library's own implementation for a CPU."""
    if why := attention.KERNELS[kernel].why_missing():
        pytest.skip(why)
    step, args = both_passes(WAYS[way][0]), operands(128, 24) if kernel == "splash" else operands()
    fused = rewrite(graph.trace(step, *args), Plan(kernels=kernel))
    assert [node.params["kernel"] for node in attention.calls(fused)] == [kernel] * 2
    assert_as_near(step, args, run(fused, *args))


@pytest.mark.parametrize(
    ("kernel", "way", "words"),
    [
        ("cudnn", "capped", "jax-autofit[kernels]"),
        ("cudnn", "given bias", "float32 bias"),
        ("splash", "causal", "multiples of 128"),
        ("splash", "dense", "no mask but"),
    ],
)
def test_a_kernel_says_what_it_lacks(kernel, way, words):
    result = attention.fused(graph.trace(both_passes(WAYS[way][0]), *operands()), kernel, False)
    assert not attention.calls(result.graph) and words in result.refusals[0]
    is_too_old = kernel == "cudnn" and jax.__version_info__ < (0, 12)
    assert ("upgrade to JAX 0.12" in result.refusals[0]) == is_too_old


def test_on_long_sequences_cudnn_takes_the_heads_in_turns(monkeypatch):
    step, args = both_passes(WAYS["grouped"][0]), operands()
    fused = rewrite(graph.trace(step, *args), Plan(kernels="cudnn"))
    monkeypatch.setattr(_libraries, "_LONG", LENGTH)
    jax.clear_caches()
    lowered = jax.jit(lambda *flat: graph.Evaluator().graph(fused, flat)).lower(*jax.tree.leaves(args))
    assert "stablehlo.while" in lowered.as_text()
    assert_as_near(step, args, lowered.compile()(*jax.tree.leaves(args)))


def test_it_is_fused_inside_a_shard_map():
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    attend = jax.shard_map(WAYS["padded"][0], mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
    step, args = jax.jit(both_passes(attend)), operands()
    fused = rewrite(graph.trace(step, *args), Plan(kernels=True))
    assert count(fused, BACKWARD) == 1 and not has_scores(fused)
    assert_as_near(step, args, autofit.apply(step, Plan(kernels=True))(*args))


def haiku_layer(x):
    def attend(x, ids):
        heads = hk.MultiHeadAttention(HEADS, WIDTH, w_init=hk.initializers.VarianceScaling(), with_bias=False)
        return heads(x, x, x, padded(ids))

    model = hk.without_apply_rng(hk.transform(attend))
    return model.apply, model.init(jax.random.key(0), x, example_ids())


def keras_layer(x, **keywords):
    layer = pytest.importorskip("keras").layers.MultiHeadAttention(
        HEADS, WIDTH, use_bias=False, dtype="bfloat16"
    )
    layer.build(x.shape, x.shape)

    def attend(weights, x, ids):
        found, _ = layer.stateless_call(
            weights, [], x, x, value_mask=ids > 0, use_causal_mask=True, **keywords
        )
        return jax.tree.leaves(found)[0]

    return attend, [v.value for v in layer.trainable_variables]


@pytest.mark.parametrize(
    "library", [haiku_layer, keras_layer, functools.partial(keras_layer, return_attention_scores=True)]
)
def test_the_layers_of_other_libraries(library):
    attend, weights = library(x := normal(2, LENGTH, 64).astype(BF16))
    step = jax.grad(lambda *args: jnp.square(attend(*args).astype(np.float32)).sum())
    args = weights, x, example_ids()
    result = attention.fused(graph.trace(step, *args), "reference", False)
    assert not result.refusals and not has_scores(result.graph)
    assert [parts(node) for node in attention.calls(result.graph)] == [{"causal", "keys"}] * 2
    assert_same(widened(jax.tree.leaves(jax.jit(step)(*args))), widened(run(result.graph, *args)), 3e-2)
