"""Embeddings and heads, whose gradients are made and used up a tile of rows at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_same, compiled_bytes, count, normal
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from layered import ADAMW, CLIPPED, rewritten, step_of, trained

import autofit
from autofit import Plan, cost, targets
from autofit.graph import BARRIER, Program, is_tiled, trace
from autofit.graph.axes import Axis
from autofit.planner import Costing, Options
from autofit.rewrite import TECHNIQUES, Rewriter, Stage, rewrite
from autofit.rewrite.layerwise import read_in_tiles

ROWS, WIDTH = 1009, 8  # A prime, so some rows are left over.
TILED = Plan(table_tiles=4)
ALL = {"optimizer state": 1, "gradients": 1, "weights": 1}
MOMENTUM = optax.sgd(0.1, momentum=0.9)
# The first and last rows, both sides of a tile's edge, and a row that is named three times.
IDS = np.array([0, ROWS - 1, 251, 252, 7, 7, 7, 600, 13, 1000, 504], np.int32)


def looked_up(params, ids):
    return jnp.mean(jnp.tanh(params["table"][ids] @ params["mix"]) ** 2)


def predicting(params, ids):
    hidden = jnp.tanh(jnp.take(params["table"], ids, axis=0) @ params["mix"])
    logits = hidden @ (params["head"] if "head" in params else params["table"].T)
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(float), (ids * 3) % ROWS).mean()


def two_tables(params, ids):
    return jnp.mean(jnp.sin(params["table"][ids] * params["other"][ids // 2]) @ params["mix"])


def recurrent(params, ids):
    def cell(h, word):
        return jnp.tanh(h @ params["mix"] + params["table"][word]), None

    return jax.lax.scan(cell, jnp.ones((1, WIDTH)), ids[:, None])[0].sum()


def arguments(tx, ids=IDS, rows=ROWS, width=WIDTH, **more):
    shapes = {"table": (rows, width), "mix": (width, width)} | more
    params = {name: jnp.asarray(normal(*shape, seed=i)) / 2 for i, (name, shape) in enumerate(shapes.items())}
    return params, tx.init(params), jnp.asarray(ids)


def held_whole(graph):
    """The operations that make an array as large as a table, other than by writing a tile into it."""
    in_place = ("put_step", "zeros", "copy", "reshard")
    makers = (node for node in graph.walk() if not is_tiled(node) and node.op not in in_place)
    return [node.op for node in makers for v in node.outputs if v.elements >= ROWS * WIDTH and v.is_float]


def check(step, args, plan=TILED, steps=2):
    assert held_whole(rewritten(step, args, plan.replace(table_tiles=1)))
    assert not held_whole(rewritten(step, args, plan))
    assert_same(trained(step, args, steps), trained(autofit.apply(step, plan), args, steps))


OPTIMIZERS = {
    "global clipping": CLIPPED,
    "trust ratio": optax.lamb(1e-2, eps=1e-3),
    "factored": optax.adafactor(1e-2, min_dim_size_to_factor=4),
    "under a branch": optax.apply_if_finite(MOMENTUM, 3),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_embedding_is_updated_in_tiles(name):
    check(step_of(tx := OPTIMIZERS[name], looked_up), arguments(tx))


@pytest.mark.parametrize("more", [{}, {"head": (WIDTH, ROWS)}], ids=["tied", "untied"])
def test_a_language_model(more):
    check(step_of(CLIPPED, predicting), arguments(CLIPPED, IDS[:7], **more))


def test_tables_of_two_sizes_share_a_global_norm():
    step, args = step_of(CLIPPED, two_tables), arguments(CLIPPED, other=(600, WIDTH))
    loops = [node for node in rewritten(step, args, TILED).nodes if is_tiled(node)]
    assert {v.shape[0] for node in loops for v in node.outputs if v.shape} == {600, ROWS}
    check(step, args)


@pytest.mark.parametrize(
    ("loss", "plan"),
    [(recurrent, TILED), (predicting, TILED.replace(microbatches=3))],
    ids=["over time", "over microbatches"],
)
@pytest.mark.slow
def test_a_loop_keeps_no_running_sum_of_the_gradient(loss, plan):
    check(step_of(MOMENTUM, loss), arguments(MOMENTUM), plan, steps=1)


@pytest.mark.parametrize(
    ("mode", "dtype"), [(None, np.int32), ("clip", np.uint32), ("fill", np.int16), ("clip", np.uint8)]
)
def test_indices_out_of_range_mean_what_they_did(mode, dtype):
    """On the host the lookup is in tiles too."""

    def loss(params, ids):
        rows = params["table"].at[ids].get(mode=mode, fill_value=0.5 if mode == "fill" else None)
        return jnp.mean(jnp.tanh(rows @ params["mix"]) ** 2)

    ids = np.array([-1, -ROWS - 5, ROWS, ROWS + 300, 2**31 - 1, -(2**31), 3, 3]).astype(dtype)
    check(step_of(MOMENTUM, loss), arguments(MOMENTUM, ids), TILED.replace(offload=ALL), steps=1)


def test_a_mask_that_is_made_from_a_table_is_looked_up_in_tiles():
    def loss(params, ids):
        return jnp.sum(jnp.sin(params["table"][ids]), where=(params["table"] > 0)[ids])

    check(step_of(MOMENTUM, loss), arguments(MOMENTUM), TILED.replace(offload=ALL), steps=1)


@pytest.mark.parametrize("is_tied", [False, True])
def test_logits_are_made_once_if_they_meet_their_maximum_outside_their_loop(is_tied):
    def step(table, hidden):
        logits, maxima = jax.lax.map(lambda h: (x := h @ table.T, x.max(1, keepdims=True)), hidden)
        return logits == maxima if is_tied else (logits, maxima)

    graph = trace(step, normal(ROWS, WIDTH), normal(3, 4, WIDTH))
    tiled = read_in_tiles(graph, {graph.inputs[0]: (Axis(0), 252)}, lambda *_: True)
    assert (count(tiled, "dot_general") == 3) == is_tied


def test_a_barrier_that_forces_a_rounding_stays():
    """Without it a GPU's compiler drops both casts, and the error that Kahan's sum carries is always 0."""

    def step(params, state, ids):
        updates, momentum = MOMENTUM.update(jax.grad(looked_up)(params, ids), state[0])
        exact = params["table"] + updates["table"] + state[1]
        rounded = jax.lax.optimization_barrier(exact.astype(jnp.bfloat16)).astype(float)
        return params | {"table": rounded}, (momentum, exact - rounded)

    params, state, ids = arguments(MOMENTUM)
    graph = rewritten(step, (params, (state, params["table"]), ids), TILED)
    assert any(map(is_tiled, graph.nodes))
    assert [v.dtype for n in graph.walk() if n.op == BARRIER for v in n.inputs] == [jnp.bfloat16]


@pytest.mark.slow
def test_a_table_that_is_cast_is_cast_in_tiles():
    def loss(params, ids):
        return predicting(jax.tree.map(lambda w: w.astype(jnp.bfloat16), params), ids)

    step, args = step_of(MOMENTUM, loss), arguments(MOMENTUM, IDS[:7])
    graph = rewritten(step, args, TILED)
    assert not held_whole(graph)
    sums = [node for node in graph.walk() if node.op == "dot_general" and 252 in node.inputs[0].shape[1:]]
    assert np.dtype(np.float32) in {node.outputs[0].dtype for node in sums}
    want, got = trained(step, args, 1), trained(autofit.apply(step, TILED), args, 1)
    assert_same(want, got, tolerance=float(jnp.finfo(jnp.bfloat16).eps))


@pytest.mark.parametrize("plan", [TILED, TILED.replace(offload=ALL)], ids=["on the device", "on the host"])
def test_arguments_that_are_not_donated_are_left_as_they_were(plan):
    step, args = jax.jit(step_of(ADAMW, looked_up).__wrapped__), arguments(ADAMW)
    before = jax.tree.map(np.array, args)
    assert not held_whole(rewrite(trace(step, *args), plan))
    assert_same(step(*args), autofit.apply(step, plan)(*args))
    assert_same(before, args, tolerance=0)


def test_results_in_another_order_with_only_the_state_on_the_host():
    inner, plan = step_of(MOMENTUM, looked_up), TILED.replace(offload={"optimizer state": 1})
    step = jax.jit(lambda *args: inner(*args)[::-1], donate_argnums=(0, 1))
    assert_same(step(*arguments(MOMENTUM)), autofit.apply(step, plan)(*arguments(MOMENTUM)))


def test_several_steps_in_a_loop():
    def steps(params, state, ids):
        def one(carry, ids):
            return step_of(MOMENTUM, looked_up)(*carry, ids)[:2], None

        return jax.lax.scan(one, (params, state), jnp.stack([ids, ids // 2]))[0]

    step, args = jax.jit(steps, donate_argnums=(0, 1)), arguments(MOMENTUM)
    assert held_whole(rewritten(step, args, TILED)) == ["scan"] * 2
    assert_same(trained(step, args, 1), trained(autofit.apply(step, TILED), args, 1))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh(kind):
    def loss(params, ids):
        spread = {"out_sharding": PartitionSpec("data")} if kind is AxisType.Explicit else {}
        return jnp.mean(jnp.tanh(params["table"].at[ids].get(**spread) @ params["mix"]) ** 2)

    mesh, specs = jax.make_mesh((2,), ("data",), axis_types=(kind,)), [(), (), ("data",)]
    places = tuple(NamedSharding(mesh, PartitionSpec(*spec)) for spec in specs)
    args = jax.device_put(arguments(MOMENTUM, IDS[:8]), places)
    with jax.set_mesh(mesh):
        check(step_of(MOMENTUM, loss), args, steps=1)


def test_inside_a_shard_map():
    def step(params, state, ids):
        grads = jax.lax.pmean(jax.grad(looked_up)(params, ids), "data")
        updates, state = MOMENTUM.update(grads, state)
        return optax.apply_updates(params, updates), state

    whole, mesh = PartitionSpec(), jax.make_mesh((2,), ("data",), axis_types=(AxisType.Auto,))
    specs = {"in_specs": (whole, whole, PartitionSpec("data")), "out_specs": whole}
    step = jax.jit(jax.shard_map(step, mesh=mesh, check_vma=False, **specs), donate_argnums=(0, 1))
    args = jax.device_put(arguments(MOMENTUM, IDS[:8]), NamedSharding(mesh, whole))
    assert held_whole(rewritten(step, args, TILED)) == ["shard_map"] * 2
    assert_same(trained(step, args, 1), trained(autofit.apply(step, TILED), args, 1))


def test_a_shard_map_that_only_hands_a_table_on():
    def step(params, state, ids):
        whole, mesh = PartitionSpec(), jax.make_mesh((2,), ("data",), axis_types=(AxisType.Auto,))
        same = jax.shard_map(lambda x: x, mesh=mesh, in_specs=whole, out_specs=whole)
        return same(params), state, looked_up(params, ids)

    assert not any(map(is_tiled, rewritten(step, arguments(optax.sgd(0.1)), TILED).walk()))


def test_a_search_with_ample_room_spends_nothing_on_tables():
    args = jax.eval_shape(lambda: arguments(ADAMW, np.zeros(64, np.int32)))
    costing = Costing(Rewriter(Program.of(trace(step_of(ADAMW, predicting), *args))), cost.REFERENCE, {})

    def tries(tables):
        options = Options(costing, Plan(), [t for t in TECHNIQUES if t.stage is Stage.TABLES])
        options.fastest(lambda plan: tables * ROWS * WIDTH * 4)
        return any(plan.table_tiles > 1 for plan in options.known)

    assert tries(1) and not tries(5)


@pytest.mark.skipif(
    not targets.cuda_compiler().installed or bool(targets.why_not_offload(targets.resolve("h100"))),
    reason="no CUDA compiler, or a JAX that offloads wrongly",
)
@pytest.mark.slow
def test_a_table_on_the_host_is_never_on_the_device_whole():
    args = jax.eval_shape(lambda: arguments(MOMENTUM, rows=50257, width=256))
    fitted = autofit.apply(step_of(MOMENTUM, predicting), Plan(table_tiles=32, offload=ALL), target="h100")
    assert compiled_bytes(fitted, *args) < 50257 * 256 * 4 / 2


@pytest.mark.slow
def test_the_planner_reaches_for_it_unasked():
    args = jax.eval_shape(lambda: arguments(ADAMW, rows=50257, width=64, head=(64, 50257)))
    budget = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(args)) + 50257 * 64 * 4 * 3 // 4
    fitted = autofit.fit_memory(budget)(step_of(ADAMW, predicting))
    assert fitted.tune(*args).plan.table_tiles > 1
    assert compiled_bytes(fitted, *args) <= budget


def test_the_setting_is_checked_and_stored():
    with pytest.raises(autofit.InputError, match="table_tiles must be a whole number"):
        Plan(table_tiles=0)
    assert Plan.from_dict(TILED.to_dict()) == TILED and "table_tiles" not in Plan().to_dict()
