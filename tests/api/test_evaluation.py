"""An evaluation step takes the state from wherever the train step's plan left it."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from helpers import assert_same, needs, normal
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from layered import ADAMW, arguments, scanned, step_of, unrolled, weights

import autofit
from autofit import Plan, targets
from autofit.capture import Step
from autofit.runtime._moves import as_written

ON_HOST = {"optimizer state": 1, "weights": 1}


def after_a_step(plan, args, loss=scanned):
    return autofit.apply(step_of(ADAMW, loss), plan)(*args)[:2]


def evaluated(evaluate, state, x):
    """The report, once the value is right and every array is seen to be taken where it lies."""
    fitted = autofit.fit_memory(evaluate)
    report = fitted.tune(state, x)
    assert_same(scanned(jax.device_get(state[0]), jax.device_get(x)), fitted(state, x))
    for array, place in zip(jax.tree.leaves(state), jax.tree.leaves(report.in_shardings[0]), strict=True):
        assert array.sharding.is_equivalent_to(place, array.ndim)
    return report


def evaluate(state, x):
    return scanned(state[0], x)


@pytest.mark.slow
def test_state_on_the_host_stays_there_and_state_on_the_device_does_too():
    _, _, x = args = arguments(ADAMW)
    fitted, want = autofit.fit_memory(jax.jit(evaluate)), evaluate(args, x)
    assert_same(want, fitted(args[:2], x))
    state = after_a_step(Plan(offload=ON_HOST), args)
    assert state[0]["layers"]["up"].sharding.memory_kind == "pinned_host"
    on_device = jax.device_put(jax.device_get(state), jax.devices()[0])
    assert_same(evaluate(on_device, x), fitted(state, x))
    assert fitted.tune(state, x).plan.describe() == "arguments on the host"
    assert fitted.tune(state, x).in_shardings[0] == jax.tree.map(lambda a: a.sharding, state)
    assert fitted.tune(on_device, x).plan == Plan()
    assert_same(evaluate(on_device, x), autofit.apply(evaluate, Plan())(state, x))


def test_a_step_that_fetches_for_itself_is_left_as_it_is():
    w = jax.device_put(normal(4, 4), jnp.ones(1).sharding.with_memory_kind("pinned_host"))
    fetching = jax.jit(lambda w, x: x @ jax.device_put(w, jax.memory.Space.Device))
    assert autofit.fit_memory(fetching).tune(w, normal(2, 4)).plan == Plan()


def test_an_nnx_model_on_the_host_and_a_prediction_in_the_shape_of_a_weight():
    model, x = nnx.Linear(8, 8, rngs=nnx.Rngs(0)), normal(8, 8)
    want, host = model(x), model.kernel[...].sharding.with_memory_kind("pinned_host")
    nnx.update(model, jax.device_put(nnx.state(model), host))
    got = autofit.fit_memory(nnx.jit(lambda model, x: model(x)))(model, x)
    assert_same(want, got)
    assert got.sharding.memory_kind == "device" and model.kernel.get_value().sharding == host


@pytest.mark.slow
@pytest.mark.parametrize("offload", [{}, ON_HOST], ids=["sharded", "and on the host"])
def test_sharded_state_and_a_batch_on_one_device(offload):
    args = arguments(ADAMW)
    x = jax.device_put(normal(12, 16), jax.devices()[0])
    report = evaluated(evaluate, after_a_step(Plan(shard="weights", offload=offload), args), x)
    assert report.in_shardings[1].spec == P("data")


def test_shapes_on_an_abstract_mesh_are_not_taken_for_another_steps_state():
    x = normal(8, 4)
    autofit.apply(jax.jit(lambda x: x @ x.T), Plan(shard="batch")).lower(x)
    rows = NamedSharding(jax.sharding.AbstractMesh((4,), ("data",)), P("data"))
    spec = jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=rows)
    step = Step(jax.jit(jnp.sum))
    assert as_written(step, step.flatten([spec], {}), Plan())[1:] == (Plan(), {})


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_state_that_is_sharded_further_than_the_step_says(kind):
    mesh = jax.make_mesh((4,), ("rows",), axis_types=(kind,))
    whole, rows = NamedSharding(mesh, P()), NamedSharding(mesh, P("rows"))
    args = jax.device_put(arguments(ADAMW), (whole, whole, rows))
    state = after_a_step(Plan(shard="weights"), args)
    assert not state[0]["head"].is_fully_replicated
    step = jax.jit(evaluate, in_shardings=(whole, rows)) if kind is AxisType.Auto else jax.jit(evaluate)
    evaluated(step, state, args[2])


@pytest.mark.slow
@pytest.mark.skipif(
    bool(targets.why_not_offload(targets.resolve("h100"))), reason="this JAX offloads wrongly"
)
@pytest.mark.parametrize(
    ("loss", "rows"), [(scanned, 8), (unrolled, 4096)], ids=["scanned", "unrolled, split"]
)
def test_weights_that_would_not_fit_are_streamed(loss, rows):
    needs("h100")
    host = jnp.ones(1).sharding.with_memory_kind("pinned_host")
    shapes = jax.eval_shape(lambda: weights(8, 256, 1024, stacked=loss is scanned))
    params = jax.tree.map(lambda a: a.update(sharding=host), shapes)
    size = 8 * 2 * 256 * 1024 * 4
    fitted = autofit.fit_memory(int(0.9 * size), target="h100", host_budget="1MiB")(jax.jit(loss))
    report = fitted.tune(params, jax.ShapeDtypeStruct((rows, 256), jnp.float32))
    assert report.peak_bytes < size <= report.host_bytes
    assert (report.plan.microbatches > 1) == (loss is unrolled)
