"""Gradients that are used up inside the backward loop: by the update, or by a running sum."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_same, compiled_bytes
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from layered import ADAMW, CLIPPED, arguments, layer, rewritten, scanned, step_of, trained, unrolled

import autofit
from autofit import Plan, targets
from autofit.graph import Program, regions, trace
from autofit.rewrite import Rewriter

LAYERWISE = Plan(layerwise=True)
LARGE = {"depth": 16, "width": 128, "hidden": 512}
GRADIENT_BYTES = 16 * 2 * 128 * 512 * 4
TARGETS = ["cpu", *["h100"] * targets.cuda_compiler().installed]


def overwritten(graph):
    return sum(len(regions.overwritten(node)) for node in graph.walk() if node.op == "scan")


def temporaries(step, args, plan, target):
    compiled = autofit.apply(step, plan, target=target).lower(*args).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def norms(grads, params):
    flat = jnp.ravel(grads["layers"]["up"])
    finite = jnp.isfinite(grads["layers"]["down"]).all()
    return optax.tree.norm(grads), optax.tree.norm(params), jnp.vdot(flat, flat), finite, abs(flat).max()


def in_bf16(params, x):
    narrow = jax.tree.map(lambda w: w.astype(jnp.bfloat16).astype(jnp.float32), params)
    return scanned(narrow, x)


def twice_over(params, x):
    return scanned(params, jax.lax.scan(layer, x, params["layers"], reverse=True)[0])


def tied_to_the_head(params, x):
    return scanned(params | {"head": params["head"] + params["layers"]["up"][2]}, x)


@pytest.mark.parametrize(
    ("step", "tx", "stacks"),
    [
        pytest.param(step_of(ADAMW), ADAMW, 9, id="adamw"),
        pytest.param(step_of(tx := optax.sgd(0.1, momentum=0.9)), tx, 6, id="momentum"),
        pytest.param(step_of(ADAMW, metrics=norms), ADAMW, 9, id="norms as metrics"),
        pytest.param(step_of(ADAMW, in_bf16), ADAMW, 9, id="cast weights"),
        pytest.param(step_of(ADAMW, twice_over), ADAMW, 9, id="layers used by two loops"),
        pytest.param(step_of(ADAMW, tied_to_the_head), ADAMW, 6, id="one layer tied to the head"),
    ],
)
@pytest.mark.slow
def test_the_update_moves_into_the_backward_loop(step, tx, stacks):
    args = arguments(tx)
    assert overwritten(rewritten(step, args, LAYERWISE)) >= stacks
    assert_same(trained(step, args), trained(autofit.apply(step, LAYERWISE), args))


def orthogonal(x):
    return 1.5 * x - 0.5 * x @ x.mT @ x


def normalised(x):
    return x / jnp.linalg.norm(x, axis=(-2, -1), keepdims=True)


def until_converged(x):
    def goes_on(x):
        return abs(orthogonal(x) - x).max() > 0.02

    return jax.lax.while_loop(goes_on, orthogonal, normalised(x))


def whitened(x):
    return jnp.linalg.solve(x @ x.mT + jnp.eye(x.shape[1]), x)


def preconditioned(change):
    """Momentum, and then `change` on each stack of matrices."""
    each = optax.stateless(lambda tree, _: jax.tree.map(lambda x: change(x) if x.ndim == 3 else x, tree))
    return optax.chain(optax.trace(0.9), each, optax.scale(-0.02))


def muon(**options):
    def matrices(tree):
        return jax.tree.map(lambda w: optax.contrib.MuonDimensionNumbers(1, 2) if w.ndim == 3 else None, tree)

    return optax.contrib.muon(0.02, eps=1e-3, muon_weight_dimension_numbers=matrices, **options)


WITHIN_A_LAYER = {
    "muon": muon(),
    "a branch in its loop": muon(preconditioning="schatten"),
    "mapped": preconditioned(lambda x: jax.lax.map(lambda x: orthogonal(normalised(x)), x)),
    "uneven trips": preconditioned(jax.vmap(until_converged)),
    "solved": preconditioned(whitened),
}


@pytest.mark.parametrize("name", WITHIN_A_LAYER)
def test_an_update_with_a_loop_or_a_product_in_each_layer_moves_in(name):
    step, args = step_of(tx := WITHIN_A_LAYER[name]), arguments(tx, depth=3)
    assert overwritten(rewritten(step, args, LAYERWISE)) >= 6
    assert_same(trained(step, args, 1), trained(autofit.apply(step, LAYERWISE), args, 1))


@pytest.mark.parametrize("plan", [Plan(2, layerwise=True), Plan(offload={"weights": 1})], ids=Plan.describe)
def test_muon_after_clipping_gets_a_loop_of_its_own(plan):
    tx = optax.chain(optax.clip_by_global_norm(0.1), muon())
    step, args = step_of(tx), arguments(tx, depth=3)
    graph = rewritten(step, args, plan)
    assert not any(node.op == "dot_general" and node.outputs[0].shape[0] == 3 for node in graph.walk())
    assert_same(trained(step, args, 1), trained(autofit.apply(step, plan), args, 1))


def across_layers(x, _):
    return jax.lax.fori_loop(0, 2, lambda _, x: x - x.mean(0), x)


@pytest.mark.parametrize(
    ("step", "plan", "why"),
    [
        ((CLIPPED,), LAYERWISE, r"`layerwise=True` changes nothing .*layered\.py:\d+ needs .* global norm"),
        ((optax.stateless_with_tree_map(across_layers),), LAYERWISE, r"`scan` at .* cannot run on one layer"),
        ((ADAMW, unrolled), LAYERWISE, "No backward `scan`"),
        ((ADAMW,), Plan(tiles={"attention": 4}), "No value of such a kind is wide"),
        ((ADAMW,), Plan(table_tiles=4), "No argument is a table"),
        ((ADAMW,), Plan(kernels=True), "no attention"),
        ((ADAMW,), Plan(xla_remat=True), "Only on a GPU"),
        ((ADAMW,), Plan(remat="everything_saveable"), "No residual"),
        ((ADAMW,), Plan(remat="max", bf16=True, layerwise=True), None),
    ],
)
def test_a_setting_that_changes_nothing_says_why(step, plan, why, monkeypatch):
    said = []
    monkeypatch.setattr("autofit.runtime._wrapper.say", said.append)
    args = jax.eval_shape(lambda: arguments(step[0], stacked=unrolled not in step))
    autofit.apply(step_of(*step), plan).lower(*args)
    idle = [line for line in said if "changes nothing" in line]
    assert (len(idle) == 1 and re.search(why, idle[0])) if why else not idle, said


def skipping(grads, state, params):
    updates, new = ADAMW.update(grads, state, params)
    finite = jnp.all(jnp.array([jnp.isfinite(g).all() for g in jax.tree.leaves(grads)]))
    return jax.tree.map(
        lambda a, b: jnp.where(finite, a, b), (updates, new), (optax.tree.zeros_like(updates), state)
    )


@pytest.mark.parametrize(
    "tx",
    [
        CLIPPED,
        optax.lamb(1e-2),
        optax.apply_if_finite(ADAMW, 3),
        optax.GradientTransformation(ADAMW.init, skipping),
    ],
    ids=["global clipping", "trust ratio", "apply_if_finite", "skip by select"],
)
@pytest.mark.slow
def test_an_update_that_needs_every_layer_waits_for_them(tx):
    step, args = step_of(tx), arguments(tx)
    graph = rewritten(step, args, LAYERWISE)
    new_weights = set(graph.outputs[:4])
    assert not any(new_weights.intersection(node.outputs) for node in graph.nodes if node.op == "scan")
    assert_same(trained(step, args), trained(autofit.apply(step, LAYERWISE), args))


@pytest.mark.parametrize("depth", [11, 64])
def test_segments_that_run_again_read_the_weights_before_their_update(depth):
    step, args, plan = step_of(ADAMW), arguments(ADAMW, rows=256, depth=depth), LAYERWISE.replace(remat="max")
    graph = rewritten(step, args, plan)
    assert any(inner.op == "scan" for node in graph.nodes for body in node.bodies for inner in body.nodes)
    assert any(node.op == "overwrite" for node in graph.walk())
    assert_same(trained(step, args, 2), trained(autofit.apply(step, plan), args, 2))


@pytest.mark.parametrize("remat", ["blocks", "max"])
def test_recomputing_inside_the_update_leaves_every_stack_in_place(remat):
    step, args, plan = step_of(ADAMW, in_bf16), arguments(ADAMW), LAYERWISE.replace(remat=remat)
    assert overwritten(rewritten(step, args, plan)) == 9
    assert_same(trained(step, args), trained(autofit.apply(step, plan), args))


def test_a_stack_that_is_cast_is_cast_a_layer_at_a_time():
    def widening(x, w):
        return layer(x, jax.tree.map(lambda w: w.astype(jnp.float32), w))

    def loss(params, x):
        narrow = jax.tree.map(lambda w: w.astype(jnp.bfloat16), params["layers"])
        return jnp.mean((jax.lax.scan(widening, x, narrow)[0] @ params["head"]) ** 2)

    def narrow_stacks(plan):
        values = (v for node in rewritten(step, args, plan).nodes for v in node.outputs)
        return [v for v in values if v.dtype == jnp.bfloat16 and len(v.shape) == 3]

    step, args = step_of(ADAMW, loss), arguments(ADAMW)
    assert narrow_stacks(Plan()) and not narrow_stacks(LAYERWISE)
    assert_same(trained(step, args, 1), trained(autofit.apply(step, LAYERWISE), args, 1))


def test_results_in_another_order_than_the_arguments():
    inner, args = step_of(ADAMW), arguments(ADAMW, **LARGE)
    step = jax.jit(lambda *args: inner(*args)[::-1], donate_argnums=(0, 1))
    assert temporaries(step, args, LAYERWISE, "cpu") < GRADIENT_BYTES / 2
    assert_same(step(*jax.tree.map(jnp.copy, args)), autofit.apply(step, LAYERWISE)(*args))


def test_arguments_that_are_not_donated_are_left_as_they_were():
    step, args = jax.jit(step_of(ADAMW).__wrapped__), arguments(ADAMW)
    before = jax.tree.map(np.array, args)
    graph = Rewriter(Program.of(trace(step, *args)))(LAYERWISE).graph
    assert graph.producers()[graph.outputs[3]].op == "scan" and not overwritten(graph)
    assert_same(step(*args), autofit.apply(step, LAYERWISE)(*args))
    assert_same(before, args, tolerance=0)


def test_callbacks_keep_their_order():
    seen = []

    def report(grads, params):
        jax.debug.callback(lambda x: seen.append("gradients"), optax.tree.norm(grads), ordered=True)
        jax.debug.callback(lambda x: seen.append("head"), params["head"].sum(), ordered=True)

    step, args = step_of(ADAMW, metrics=report), arguments(ADAMW)
    assert overwritten(rewritten(step, args, LAYERWISE)) == 9
    jax.block_until_ready(trained(autofit.apply(step, LAYERWISE), args, 1))
    jax.effects_barrier()
    assert seen == ["gradients", "head"]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("plan", [LAYERWISE, Plan(microbatches=2)])
def test_on_a_mesh(kind, plan):
    mesh, step = jax.make_mesh((2,), ("data",), axis_types=(kind,)), step_of(ADAMW)
    specs = (PartitionSpec(), PartitionSpec(), PartitionSpec("data"))
    args = jax.device_put(arguments(ADAMW), tuple(NamedSharding(mesh, spec) for spec in specs))
    with jax.set_mesh(mesh):
        fitted = autofit.apply(step, plan)
        assert overwritten(rewritten(step, args, plan))
        assert_same(trained(step, args), trained(fitted, args))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.slow
def test_the_whole_gradient_never_exists(target):
    step, args = step_of(ADAMW, metrics=norms), jax.eval_shape(lambda: arguments(ADAMW, **LARGE))
    assert temporaries(step, args, Plan(), target) > GRADIENT_BYTES
    assert temporaries(step, args, LAYERWISE, target) < GRADIENT_BYTES / 2


def test_xla_updates_unrolled_layers_as_their_gradients_appear():
    args = jax.eval_shape(lambda: arguments(ADAMW, **LARGE, stacked=False))
    assert temporaries(step_of(ADAMW, unrolled), args, Plan(), "cpu") < GRADIENT_BYTES / 2


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("plan", [Plan(4), Plan(3), Plan(4, bf16=True)], ids=Plan.describe)
@pytest.mark.slow
def test_a_split_holds_the_gradient_once(target, plan):
    tx = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.1))
    args = jax.eval_shape(lambda: arguments(tx, **LARGE))
    plan = plan.replace(remat="blocks")
    assert GRADIENT_BYTES < temporaries(step_of(tx), args, plan, target) < 1.5 * GRADIENT_BYTES


@pytest.mark.parametrize(
    "plan", [Plan(4), Plan(3), Plan(3, layerwise=True), Plan(4, "max")], ids=Plan.describe
)
@pytest.mark.slow
def test_accumulating_in_place_gives_the_same_training(plan):
    step, args = step_of(CLIPPED), arguments(CLIPPED)
    assert any(node.op == "overwrite" for node in rewritten(step, args, plan).walk())
    assert_same(trained(step, args), trained(autofit.apply(step, plan), args))


def test_the_planner_reaches_for_it_unasked():
    step, args = step_of(ADAMW), arguments(ADAMW, **LARGE)
    budget = compiled_bytes(step, *args) - GRADIENT_BYTES // 2
    fitted = autofit.fit_memory(budget)(step)
    assert fitted.tune(*args).plan.layerwise
    assert compiled_bytes(fitted, *args) <= budget


def test_the_setting_is_checked():
    with pytest.raises(autofit.InputError, match="True or False"):
        Plan(layerwise=1)
    assert Plan.from_dict(LAYERWISE.to_dict()) == LAYERWISE
