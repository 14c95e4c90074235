"""`autofit.init` with `out_shardings`: state that is larger than the budget, made where it is to live."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_same, needs
from jax.experimental import io_callback
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import autofit
from autofit._base.units import GiB
from autofit.api._in_place import State
from autofit.planner import Settings

DEVICE = jnp.zeros(()).sharding
HOST = DEVICE.with_memory_kind("pinned_host")


def train_state(key, shape=(256, 256)):
    params = {name: jax.random.normal(k, shape) for name, k in zip("abc", jax.random.split(key, 3))}
    return params, optax.adam(1e-3).init(params)


def places(tree):
    return jax.tree.map(lambda x: x.sharding, tree)


@pytest.mark.slow
def test_state_for_the_host_may_be_larger_than_the_budget():
    key = jax.random.key(0)
    with pytest.raises(autofit.DoesNotFitError):
        autofit.init(train_state, key, budget="2MiB")
    params, moments = autofit.init(train_state, key, budget="2MiB", out_shardings=(DEVICE, HOST))
    assert_same(train_state(key), (params, moments), tolerance=0)
    assert set(jax.tree.leaves(places(params))) == {DEVICE}
    assert set(jax.tree.leaves(places(moments))) == {HOST}


def test_one_array_for_the_host_may_be_larger_than_the_budget():
    def make():
        return jnp.arange(13 * 2**16, dtype=jnp.float32).reshape(13, -1)

    made = autofit.init(make, budget="2MiB", out_shardings=HOST)
    assert made.sharding == HOST
    assert_same(make(), made, tolerance=0)


def test_sharded_state_and_leaves_of_other_kinds():
    mesh = jax.make_mesh((4,), ("data",), axis_types=(AxisType.Auto,))
    rows = NamedSharding(mesh, PartitionSpec("data"))
    wanted = {
        "w": rows,
        "same": rows.with_memory_kind("pinned_host"),
        "key": None,
        "name": None,
        "table": rows,
    }

    def make(width):
        w = jnp.arange(width * width, dtype=jnp.float32).reshape(width, width)
        return {"w": w, "same": w, "key": jax.random.key(1), "name": "tiny", "table": np.ones(4, np.int32)}

    state = autofit.init(make, 512, budget="1MiB", out_shardings=wanted)
    assert_same(make(512), state, tolerance=0)
    assert all(state[name].sharding == wanted[name] for name in ("w", "same", "table"))


def test_every_part_comes_from_one_trace_and_a_callback_runs_once():
    rng, shape = np.random.default_rng(0), (256, 512)
    copies = autofit.init(lambda: [jnp.full(shape, rng.normal())] * 4, budget="1.5MiB", out_shardings=HOST)
    assert len({np.asarray(x)[0, 0] for x in copies}) == 1

    def drawn():
        number = io_callback(lambda: np.float32(rng.normal()), jax.ShapeDtypeStruct((), jnp.float32))
        return [jnp.full(shape, number)] * 4

    with pytest.raises(autofit.DoesNotFitError):
        autofit.init(drawn, budget="1.5MiB", out_shardings=HOST)


def test_an_nnx_model_is_made_where_its_step_takes_it():
    def build():
        layer = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
        return nnx.Sequential(layer, layer)

    step, x = autofit.fit_memory(nnx.jit(lambda model, x: model(x))), jnp.ones(4)
    wanted, _ = step.tune(nnx.eval_shape(build), x).in_shardings
    model = autofit.init(build, out_shardings=wanted)
    assert model.layers[0] is model.layers[1]
    assert_same(build()(x), step(model, x))
    assert autofit.init(build, out_shardings=HOST).layers[0].kernel.get_value().sharding == HOST
    with pytest.raises(autofit.InputError, match="inside the initialiser"):
        autofit.init(lambda rngs: nnx.Linear(4, 4, rngs=rngs), nnx.Rngs(0), out_shardings=HOST)


@pytest.mark.parametrize("wanted", [(HOST, HOST, HOST), "pinned_host"])
def test_shardings_that_do_not_match_are_refused(wanted):
    with pytest.raises(autofit.InputError, match="out_shardings does not match"):
        autofit.init(train_state, jax.random.key(0), out_shardings=wanted)


@pytest.mark.parametrize(("wanted", "count", "width"), [(HOST, 1, 3), (DEVICE, 3, 1)])
def test_what_cannot_fit_is_refused_by_name(wanted, count, width):
    with pytest.raises(autofit.DoesNotFitError, match="large"):
        autofit.init(
            lambda: {"large": [jnp.ones((1, width * 2**18))] * count}, budget="2MiB", out_shardings=wanted
        )


def test_each_part_of_state_that_is_many_cards_large_compiles_within_one():
    needs("h100")

    def make(_):
        shapes = [(layers, 2**14, 2**14) for layers in (32, 100, 32)]  # A GiB for each layer.
        return [0.02 * jax.random.normal(jax.random.key(i), shape) for i, shape in enumerate(shapes)]

    parts = State(make, {}, [HOST, HOST, DEVICE]).parts(Settings(target="h100"))
    assert [part.make.tune({}, 0).peak_bytes // GiB for part in parts] == [32, 14, 32]
