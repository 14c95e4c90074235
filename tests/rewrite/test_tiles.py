"""Wide values in tiles: equal values on whole compiled programs, and nothing wide left in memory."""

import json

import jax
import jax.numpy as jnp
import pytest
import wide_models as wide
from helpers import assert_same, compiled_bytes, count, normal, run
from jax.sharding import AxisType

import autofit
from autofit import Plan, cost, graph
from autofit.rewrite import for_backend, rewrite

KINDS = ("attention", "hidden layers", "loss", "other wide values")


def tiles(number, **settings):
    return Plan(tiles=dict.fromkeys(KINDS, number), **settings)


def widest(g):
    """The most elements in any value that the estimate says is stored, loops' bodies included."""
    inner = [widest(body) for node in g.nodes for body in node.bodies]
    return max([0, *inner, *(buffer.value.elements for buffer in cost.REFERENCE.profile(g).buffers)])


def checked(step, args, plan, tolerance=2e-5):
    before = graph.trace(step, *args)
    after = rewrite(before, plan)
    assert_same(run(before, *args), run(after, *args), tolerance)
    return before, after


STEPS = {
    "scanned layers": lambda: wide.attention(512, wide.causal, layers="scanned"),
    "unrolled checkpoints": lambda: wide.attention(wrap=jax.checkpoint, layers="unrolled"),
    "soft cap and dropout": lambda: wide.attention(cap=3.0, dropout=0.2),
    "flax": wide.flax_attention,
    "builtin": lambda: wide.builtin_attention(is_causal=True),
    "position table": lambda: wide.position_table("unrolled"),
    "scanned position table": lambda: wide.position_table("scanned"),
    "logits": wide.logits,
    "logits by index": lambda: wide.logits(by_index=True),
    "gated layer": wide.gated_layer,
    "custom rule": wide.custom_rule,
    "gram": wide.gram,
    "chamfer": wide.chamfer,
    "hausdorff": wide.hausdorff,
    "sinkhorn": wide.sinkhorn,
    "scanned sinkhorn": lambda: wide.sinkhorn("scanned"),
    "sinkhorn with no gradient": lambda: wide.sinkhorn("while"),
    "nearest neighbours": wide.nearest_neighbours,
    "pair stack": wide.pair_stack,
    "sequential state space": lambda: wide.state_space("sequential"),
    "parallel state space": lambda: wide.state_space("parallel"),
    "graph net": wide.graph_net,
    "branch": wide.in_a_branch,
}


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.slow
def test_nothing_wide_is_stored(name):
    before, after = checked(*STEPS[name](), tiles(16))
    assert widest(after) <= widest(before) / 4


def test_on_a_gpu_each_loop_s_blank_waits_for_its_operands():
    def loss_fn(weights, h):
        for w in weights:
            h += jnp.tanh(h @ w) @ w.T
        return jnp.mean(h**2)

    args, plan = (list(normal(3, 32, 128) / 8), normal(8192, 32)), tiles(4, remat="blocks")
    before = graph.trace(jax.grad(loss_fn, (0, 1)), *args)
    after = for_backend(rewrite(before, plan), plan, "gpu")
    makers, loops = after.producers(), list(filter(graph.is_tiled, after.nodes))
    blanks = [
        makers[v] for loop in loops[1:] for v in loop.scan_inputs(loop.inputs)[1] if v.shape == (8192, 32)
    ]
    assert len(blanks) >= 5 and {makers[blank.inputs[0]].op for blank in blanks} == {graph.BARRIER}
    assert {blank.op for blank in blanks} == {"broadcast_in_dim"}
    operands = [
        [makers[v] for v in loop.inputs if v.shape == (8192, 32) and v in makers] for loop in loops[1:]
    ]
    assert max(map(len, operands)) >= 3
    assert all(node in blanks or node.op == graph.BARRIER for each in operands for node in each)
    assert_same(run(before, *args), run(after, *args))


@pytest.mark.parametrize(("branches", "barriers"), [(3, 0), (6, 4)])
def test_many_products_are_added_up_one_at_a_time(branches, barriers):
    def loss_fn(h, narrow, up):
        h = sum(jnp.tanh(h @ w).mean(1, keepdims=True) for w in narrow) * jnp.ones(32)
        return jnp.mean((jnp.tanh(h @ up) @ up.T) ** 2)

    args = normal(8192, 32), list(normal(branches, 32, 8) / 8), normal(32, 128) / 8
    before = graph.trace(jax.grad(loss_fn, (0, 2)), *args)
    after = rewrite(before, tiles(4))
    makers = after.producers()
    assert sum(n.op == graph.BARRIER and makers[n.inputs[0]].op == "add_any" for n in after.nodes) == barriers
    assert any(map(graph.is_tiled, after.nodes))
    assert_same(run(before, *args), run(after, *args))


def test_a_share_of_memory_tiles_what_it_must_unless_the_plan_names_tiles():
    step, args = wide.logits()
    before, after = checked(step, args, Plan(remat="max"))
    assert widest(after) <= widest(before) / 8
    assert widest(rewrite(before, Plan(remat="max", tiles=()))) == widest(before)


def test_each_kind_has_its_own_count():
    def loss_fn(x, up, head):
        hidden = jnp.tanh(x @ up) @ up.T / 20
        return -jax.nn.log_softmax(hidden @ head)[jnp.arange(len(x)), jnp.arange(len(x)) % 7].mean()

    step, args = wide.with_gradient(loss_fn, (1024, 8), (8, 256), (8, 1024))
    _, after = checked(step, args, Plan(tiles={"loss": 16, "hidden layers": 4}))
    # The loss and its gradient share one loop.
    assert [node.params["length"] for node in after.nodes if node.op == "scan"] == [4, 16, 4]
    only_loss = rewrite(graph.trace(step, *args), Plan(tiles={"loss": 16}))
    assert [node.params["length"] for node in only_loss.nodes if node.op == "scan"] == [16]


def test_rows_that_no_count_divides():
    before, after = checked(*wide.logits(tokens=131), tiles(8))
    assert widest(after) <= widest(before) / 4


def test_under_bf16():
    step, args = wide.attention(512, wide.causal, layers="scanned")
    before = rewrite(graph.trace(step, *args), Plan(bf16=True))
    after = rewrite(graph.trace(step, *args), tiles(16, bf16=True))
    assert_same(*(autofit.apply(step, plan)(*args) for plan in (Plan(bf16=True), tiles(16, bf16=True))), 2e-2)
    assert widest(after) <= widest(before) / 4


def test_an_order_that_both_passes_need_is_not_made_twice():
    def loss_fn(x, y):
        return jnp.mean(jnp.sin(jnp.tanh(jnp.sort(wide.distances(x, y), axis=1) / 9) @ y) @ x.T @ x)

    _, after = checked(*wide.with_gradient(loss_fn, (512, 2), (512, 2)), tiles(4), 1e-4)
    assert sum(node.op == "sort" for node in after.walk()) == 1


def product_flops(g):
    inner = (graph.regions.rule(node).trips(node) * product_flops(b) for node in g.nodes for b in node.bodies)
    return sum(inner) + sum(cost.node_flops(node) for node in g.nodes if node.op == "dot_general")


def share_computed(step, args):
    """The products' FLOPs when masked tiles are skipped, over those when they are not."""
    before = graph.trace(step, *args)
    skipping, full = (rewrite(before, tiles(2, skip_masked=skip)) for skip in (True, False))
    assert count(full, "scan")
    if (share := product_flops(skipping) / product_flops(full)) != 1:
        assert_same(run(before, *args), run(skipping, *args))
    return share


SKIPPED = {
    "causal": (lambda: wide.attention(1024, wide.causal, layers="scanned", fill=-jnp.inf), 0.65),
    "window": (lambda: wide.attention(1024, lambda q, k: abs(q - k) < 65, cap=3.0, dropout=0.1), 0.4),
    "builtin": (lambda: wide.builtin_attention(1024, is_causal=True, local_window_size=(65, 0)), 0.4),
    "flax": (lambda: wide.flax_attention(1024), 0.65),
    "one key ahead": (lambda: wide.attention(1024, lambda q, k: k <= q + 1), 0.7),
    "an empty first row": (lambda: wide.attention(1024, lambda q, k: k < q), 0.65),
}


def test_a_band_that_would_fit_in_one_tile_is_still_a_loop():
    """Outside a loop, XLA would merge the forward pass's scores with the backward pass's, and keep them."""
    step, args = wide.attention(1024, wide.causal)
    after = rewrite(graph.trace(step, *args), tiles(2))
    assert count(after, "exp")
    assert not any(node.op == "exp" for node in after.nodes)


@pytest.mark.parametrize("name", SKIPPED)
@pytest.mark.slow
def test_masked_tiles_are_skipped(name):
    build, most = SKIPPED[name]
    assert share_computed(*build()) < most


@pytest.mark.parametrize(
    "options",
    [
        {"mask": wide.causal, "fill": -30.0},
        {"mask": lambda q, k: q.astype(jnp.int8) >= k.astype(jnp.int8)},
        {"mask": lambda q, k: (q >= k) | (k == 1023)},
    ],
    ids=["mild fill", "wrapping positions", "a last key that all see"],
)
def test_nothing_is_skipped_without_proof(options):
    assert share_computed(*wide.attention(1024, **options)) == 1


@pytest.mark.slow
def test_the_planner_takes_tiles_as_large_as_fit_and_says_so():
    step, args = wide.attention(512, layers="unrolled")
    plans = []
    for budget in (2**23, 2**21):
        fitted = autofit.fit_memory(budget=budget)(jax.jit(step))
        assert_same(jax.jit(step)(*args), fitted(*args))
        assert compiled_bytes(fitted, *args) <= budget < compiled_bytes(step, *args)
        plans.append(fitted.tune(*args).plan)
    (few,), (many,) = (dict(plan.tiles).values() for plan in plans)
    assert few < many and plans[1].describe() == f"attention in {many} tiles"


def test_the_setting():
    plan = Plan(tiles={"loss": 16, "attention": 64, "hidden layers": 1})
    assert plan.describe() == "attention in 64 tiles, loss in 16"
    assert Plan.from_dict(json.loads(json.dumps(plan.to_dict()))) == plan == eval(repr(plan))
    for tiles_, words in [
        (8, "maps each kind"),
        ({"atention": 2}, "attention"),
        ({"loss": 0}, "whole number"),
    ]:
        with pytest.raises(autofit.AutofitError, match=words):
            Plan(tiles=tiles_)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh(axis_type):
    mesh = jax.make_mesh((2,), ("data",), (axis_type,), devices=jax.devices()[:2])

    @jax.jit
    @jax.value_and_grad
    def step(x):
        scores = jnp.where(jnp.tri(1024, dtype=bool), jnp.einsum("bqd,bkd->bqk", x, x), -1e30)
        return wide.energy(jnp.einsum("bqk,bkd->bqd", jax.nn.softmax(scores), x))

    with jax.set_mesh(mesh):
        x = jax.device_put(normal(2, 1024, 4), jax.P("data"))
        cut = autofit.apply(step, tiles(8))
        assert_same(step(x), cut(x))
        assert compiled_bytes(cut, x) < compiled_bytes(step, x) / 4
