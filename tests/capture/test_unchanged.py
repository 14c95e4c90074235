"""What a step returns unchanged is handed back, and is still what `jax.jit` would give in type and place."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_same, normal
from jax.experimental import serialize_executable
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from steps import SPLIT, assert_same_placement

import autofit
from autofit import Plan

FROZEN_BYTES = 256 * 256 * 4
MESH = Mesh(np.array(jax.devices()), ["data"])
ROWS, COLUMNS = (NamedSharding(MESH, PartitionSpec(*spec)) for spec in (["data"], [None, "data"]))


def state():
    return {"frozen": jnp.asarray(normal(256, 256) / 16), "head": jnp.asarray(normal(256, 2, seed=1))}


def rows():
    return jnp.asarray(normal(8, 256, seed=2))


def train(state, x):
    loss, grad = jax.value_and_grad(lambda head: jnp.mean((jnp.tanh(x @ state["frozen"]) @ head) ** 2))(
        state["head"]
    )
    return state | {"head": state["head"] - 0.1 * grad}, loss


def untouched(step):
    return autofit.apply(step, Plan())


@pytest.mark.parametrize("wrap", [jax.jit, eqx.filter_jit, lambda step: step], ids=["jit", "equinox", "bare"])
def test_frozen_weights_are_held_once(wrap):
    step, given, x = autofit.fit_memory(wrap(train)), state(), rows()
    assert FROZEN_BYTES < step.tune(given, x).peak_bytes < 1.5 * FROZEN_BYTES
    new, _ = result = step(given, x)
    assert new["frozen"] is given["frozen"]
    assert_same_placement(jax.jit(train)(given, x), result)


def test_a_variable_that_is_not_written_keeps_its_array():
    def step(model, x):
        model.bias[...] += model(x).mean(0)

    want, got = (nnx.Linear(256, 256, rngs=nnx.Rngs(0)) for _ in range(2))
    fitted, kernel = autofit.fit_memory(nnx.jit(step)), got.kernel.get_value()
    assert fitted.tune(got, rows()).peak_bytes < 1.5 * FROZEN_BYTES
    fitted(got, rows())
    step(want, rows())
    assert got.kernel.get_value() is kernel
    assert_same(nnx.state(want), nnx.state(got))


def test_a_donated_argument_is_still_used_up():
    given = state()
    new, _ = autofit.apply(jax.jit(train), SPLIT, donate="state")(given, rows())
    assert given["frozen"].is_deleted()
    assert_same(state()["frozen"], new["frozen"])


@pytest.mark.parametrize(
    "step", [lambda w: (2 * w, w), lambda w: (w, 2 * w), lambda w: (w, w), lambda w: (jnp.copy(w),)]
)
def test_a_snapshot_outlives_its_argument(step):
    w = rows()
    results = untouched(jax.jit(step))(w)
    w.delete()
    assert_same(step(rows()), results)


@pytest.mark.parametrize("place", [None, ROWS])
def test_state_from_init_outlives_the_weights_that_it_was_made_from(place):
    w = jax.device_put(rows(), place)
    made = autofit.init(lambda w: {"weights": w}, w, out_shardings=place)
    w.delete()
    assert_same({"weights": rows()}, made)


def test_a_donated_buffer_that_is_left_over_is_used():
    old, new = rows(), rows()
    result = untouched(jax.jit(lambda old, new: (new, old.sum()), donate_argnums=0))(old, new)[0]
    assert old.is_deleted() and result is not new


def keeping_in_a_dict(kept, x):
    change = x if kept["last"] is None else x - kept["last"]
    return change, {"calls": kept["calls"] + 1, "last": x}


@pytest.mark.parametrize(
    ("step", "start"),
    [
        (keeping_in_a_dict, lambda: {"calls": jnp.zeros(()), "last": rows()}),
        (keeping_in_a_dict, lambda: {"calls": jnp.zeros(()), "last": None}),
        (lambda last, x: (x, x - last), rows),
    ],
    ids=["dict", "at first empty", "array"],
)
def test_a_batch_that_is_kept_in_donated_state_is_not_used_up(step, start):
    fitted, kept, x = untouched(jax.jit(step, donate_argnums=0)), start(), 2 * rows()
    for _ in range(2):
        kept = fitted(kept, x)[step is keeping_in_a_dict]
    assert_same(2 * rows(), x)


def test_a_batch_that_is_kept_in_a_donated_model_is_not_used_up():
    def step(model, teacher, x):
        change, model.bias[...] = x - model.bias[...], x
        return teacher(change)

    model, teacher = (nnx.Linear(4, 4, rngs=nnx.Rngs(0)) for _ in range(2))
    fitted, x, kernel = untouched(nnx.jit(step, donate_argnums=0)), jnp.ones(4), teacher.kernel.get_value()
    for _ in range(2):
        fitted(model, teacher, x)
    assert not x.is_deleted() and teacher.kernel.get_value() is kernel


def test_a_teacher_like_its_donated_student_is_held_once():
    def step(student, teacher):
        return jax.tree.map(lambda s, t: s - 0.1 * (s - t), student, teacher), teacher

    teacher = state()
    assert untouched(jax.jit(step, donate_argnums=0))(state(), teacher)[1]["frozen"] is teacher["frozen"]


def test_one_array_given_twice_comes_back_as_two_that_can_be_donated():
    w = rows()
    results = untouched(jax.jit(lambda a, b: (a, b)))(w, w)
    assert_same((2 * rows(), rows()), jax.jit(lambda a, b: (a + b, b), donate_argnums=(0, 1))(*results))


def test_a_numpy_array_comes_back_on_the_device_and_apart_from_the_callers():
    given = jax.tree.map(np.array, state())
    step = untouched(jax.jit(train))
    step(state(), rows())
    new, _ = step(given, rows())
    given["frozen"][:] = 0
    assert isinstance(new["frozen"], jax.Array)
    assert_same(state()["frozen"], new["frozen"])


@pytest.mark.parametrize(
    ("frozen_at", "rows_at", "asked", "is_shared"),
    [
        (ROWS, ROWS, None, True),
        (ROWS, ROWS, ROWS, True),
        (ROWS, ROWS, COLUMNS, False),
        (None, ROWS, None, False),
        (None, jax.devices()[1], None, False),
    ],
)
def test_it_comes_back_where_jit_would_put_it(frozen_at, rows_at, asked, is_shared):
    jitted = jax.jit(train, out_shardings=({"frozen": asked, "head": None}, None))
    given, x, step = state(), jax.device_put(rows(), rows_at), untouched(jitted)
    given["frozen"] = jax.device_put(given["frozen"], frozen_at)
    new, _ = result = step(given, x)
    assert_same_placement(jitted(given, x), result)
    assert (new["frozen"] is given["frozen"]) == is_shared and new["frozen"].committed
    assert step(new, x)[0]["frozen"] is new["frozen"]


def test_one_that_is_not_read_keeps_to_the_sharding_asked_for():
    step = untouched(jax.jit(lambda unread, x: (unread, 2 * x), out_shardings=ROWS))
    for place in (ROWS, COLUMNS):
        assert step(jax.device_put(rows(), place), jax.device_put(rows(), ROWS))[0].sharding == ROWS


def test_under_a_mesh_it_comes_back_on_the_mesh():
    given, x = state(), rows()
    with jax.set_mesh(MESH):
        assert_same_placement(jax.jit(train)(given, x), untouched(jax.jit(train))(given, x))


@pytest.mark.parametrize("plan", [Plan(shard="weights"), Plan(offload={"weights": 1})], ids=Plan.describe)
def test_what_a_plan_moves_comes_back_moved_and_stays(plan):
    step, given = autofit.apply(jax.jit(train), plan), state()
    new, _ = result = step(given, rows())
    assert_same(train(state(), rows()), jax.device_get(result))
    assert new["frozen"].sharding != given["frozen"].sharding and not given["frozen"].is_deleted()
    assert step(new, rows())[0]["frozen"] is new["frozen"]


def test_the_stages_have_every_result():
    step, given, x = autofit.apply(jax.jit(train), SPLIT), state(), rows()
    want, lowered = train(given, x), step.lower(given, x)
    compiled, shapes = lowered.compile(), functools.partial(jax.tree.map, lambda x: x.shape)
    assert compiled.memory_analysis().output_size_in_bytes < FROZEN_BYTES
    assert shapes(want) == shapes(lowered.out_info) == shapes(compiled.out_info)
    assert compiled.output_shardings[0]["frozen"] == compiled.output_formats[0]["frozen"].sharding
    assert_same(want, compiled(given, x))
    assert_same(want, jax.export.export(step)(given, x).call(given, x))
    assert_same(want, step.trace(given, x).lower(lowering_platforms=("cpu",)).compile()(given, x))


def test_a_serialized_executable_has_every_result():
    given, x = state(), rows()
    saved = serialize_executable.serialize(autofit.apply(jax.jit(train), SPLIT).lower(given, x).compile())
    loaded = serialize_executable.deserialize_and_load(*saved, execution_devices=jax.devices()[:1])
    assert_same(train(given, x), loaded(given, x))


def test_under_another_transformation():
    def total(step, given):
        new, loss = step(given, rows())
        return loss + new["frozen"].sum()

    gradient = jax.jit(jax.grad(total, argnums=1), static_argnums=0)
    assert_same(gradient(train, state()), gradient(autofit.apply(train, SPLIT), state()))
