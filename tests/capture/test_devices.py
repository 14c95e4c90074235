"""Steps on several devices, and steps tuned for devices that are not there."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_same, compiled_bytes, needs
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from steps import SPLIT, TIGHT, assert_same_placement, batch, compiles_of, is_split, mapped_sgd, sgd, weights
from steps import loss as sgd_loss

import autofit
from autofit import Plan


def placements(axis_type=AxisType.Auto):
    mesh = jax.make_mesh((4,), ("data",), axis_types=(axis_type,))
    return mesh, NamedSharding(mesh, P("data")), NamedSharding(mesh, P())


def guarded_sgd(params, x):
    new, value = sgd(params, x)
    return lax.cond(jnp.isfinite(value), lambda: jax.tree.map(jnp.tanh, new), lambda: params), value


def jit_shardings(x):
    _, rows, _ = placements()
    return jax.jit(sgd, in_shardings=rows, out_shardings=(rows, None)), (weights(), x), None


def placed_arguments(x):
    _, rows, _ = placements()
    step = jax.jit(lambda params, x: guarded_sgd(params, lax.with_sharding_constraint(x, rows)))
    return step, (weights(), jax.device_put(x, rows)), None


def mesh_in_context(x):
    mesh, _, _ = placements()
    return jax.jit(sgd, in_shardings=(P(), P("data")), out_shardings=P()), (weights(), x), mesh


def explicit_mesh(x):
    mesh, rows, everywhere = placements(AxisType.Explicit)
    return jax.jit(guarded_sgd), jax.device_put((weights(), x), (everywhere, rows)), mesh


def shard_mapped(x):
    mesh, _, _ = placements()
    step = jax.shard_map(mapped_sgd, mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    return jax.jit(step), (weights(), x), None


def pmapped(x):
    step = jax.pmap(mapped_sgd, "data", in_axes=(None, 0), out_axes=None)
    return step, (weights(), x.reshape(4, -1, *x.shape[1:])), None


def nnx_shardings(x):
    _, rows, everywhere = placements()
    return nnx.jit(sgd, in_shardings=(everywhere, rows), out_shardings=(rows, None)), (weights(), x), None


def sharded_constant(x):
    _, rows, _ = placements()
    offset = jax.device_put(x / 2, rows)
    return jax.jit(lambda params, x: sgd(params, x + offset)), (weights(), jax.device_put(x, rows)), None


def explicit_constants(x):
    _, rows, everywhere = placements(AxisType.Explicit)
    offset, key = jax.device_put((x / 2, jax.random.key(1)), (rows, everywhere))
    step = jax.jit(lambda params, x: sgd(params, x + offset * jax.random.key_data(key)[1]))
    return step, jax.device_put((weights(), x), (everywhere, rows)), None


WAYS = [
    jit_shardings,
    placed_arguments,
    mesh_in_context,
    explicit_mesh,
    shard_mapped,
    pmapped,
    sharded_constant,
]


def within(mesh):
    return jax.set_mesh(mesh) if mesh else contextlib.nullcontext()


@pytest.mark.parametrize("way", WAYS)
def test_the_budget_is_per_device_and_shardings_are_kept(way):
    step, (params, x), mesh = way(batch(64))
    fitted = autofit.fit_memory(TIGHT)(step)
    with within(mesh):
        want = step(step(params, x)[0], x)
        report = fitted.tune(params, x)
        with compiles_of(fitted.__name__) as compiles:
            got = fitted(fitted(params, x)[0], x)
    assert_same_placement(want, got)
    assert (report.plan != Plan(), compiles) == (True, [])


@pytest.mark.parametrize("way", [*WAYS, nnx_shardings, explicit_constants])
@pytest.mark.slow
def test_lowering_for_absent_devices_and_a_dry_run(way, caplog):
    needs("h100:4")
    step, args, mesh = way(batch(8, 4))
    rewritten = autofit.apply(step, SPLIT, target="h100:4")
    with within(mesh):
        assert is_split(rewritten, *args)
        assert "num_partitions = 4" in autofit.apply(step, Plan(), target="h100:4").lower(*args).as_text()
        assert_same_placement(step(*args), rewritten(*args))
        if way in (explicit_mesh, pmapped):  # The compiler takes seconds.
            shardings = jax.tree.leaves(rewritten.lower(*args).compile().output_shardings)
            assert {d.platform for sharding in shardings for d in sharding.device_set} == {"gpu"}
    assert sum("dry run" in message for message in caplog.messages) == 1


@pytest.mark.parametrize("way", WAYS)
def test_wide_values_are_made_in_pieces_on_each_device(way):
    step, args, mesh = way(batch(32))
    with within(mesh):
        lean = autofit.apply(step, Plan(remat="max"))
        assert is_split(lean, *args)
        assert compiled_bytes(lean, *args) < compiled_bytes(step, *args) / 2
        assert_same(step(*args), lean(*args))


def test_pieces_inside_slices_on_a_mesh_of_two_axes():
    mesh = jax.make_mesh((2, 2), ("data", "length"), axis_types=(AxisType.Auto,) * 2)

    def loss(params, x):
        hidden = lax.with_sharding_constraint(x @ params["up"], P("data", "length"))
        return jnp.mean((jnp.tanh(hidden) @ params["down"]) ** 2)

    with jax.set_mesh(mesh):
        step, args = jax.jit(jax.grad(loss)), (weights(), jax.device_put(batch(8, 2048), P("data")))
        lean = autofit.apply(step, Plan(2, "max"))
        assert lean.lower(*args).as_text().count("stablehlo.while") > 1
        assert_same(step(*args), lean(*args))


def test_a_step_on_two_meshes():
    _, rows, _ = placements()
    other = NamedSharding(jax.make_mesh((2, 2), ("a", "b"), axis_types=(AxisType.Auto,) * 2), P(None, "a"))

    def loss(params, x):
        return jnp.mean(jnp.tanh(lax.with_sharding_constraint(x @ params["up"], other)))

    step, args = jax.jit(jax.grad(loss)), (weights(), jax.device_put(batch(8, 4), rows))
    assert is_split(autofit.apply(step, SPLIT), *args)
    assert_same(step(*args), autofit.apply(step, SPLIT)(*args))


def test_a_reduced_sharding_is_kept():
    mesh, rows, everywhere = placements(AxisType.Explicit)

    @jax.jit
    def step(params, x):
        return jax.grad(lambda p: sgd_loss(jax.sharding.reshard(p, P(reduced={"data"})), x))(params)

    with jax.set_mesh(mesh):
        args = jax.device_put((weights(), batch(8, 4)), (everywhere, rows))
        assert_same_placement(step(*args), autofit.apply(step, Plan(remat="max"))(*args))
        assert_same_placement(step(*args), autofit.apply(step, SPLIT)(*args))


def test_tuning_for_a_tpu_slice():
    needs("tpu-v5e:4")
    _, rows, _ = placements()
    step, x = jax.jit(lambda x: x.sum(0), in_shardings=rows), batch(4, 4)
    fitted = autofit.fit_memory(target="tpu-v5e:4")(step)
    assert fitted.tune(x).target == "tpu-v5e:4"
    assert_same(step(x), fitted(x))


@pytest.mark.parametrize("target", ["h100", "h100:4", "tpu-v5e"])
def test_callbacks_on_absent_devices(target):
    needs(target)
    events, x = [], jax.device_put(jnp.ones(64), placements()[1] if ":" in target else jax.devices()[1])

    @autofit.fit_memory(target=target)
    @jax.jit
    def step(x):
        lax.cond(x[0] > 0, lambda: jax.debug.callback(events.append, x[0]), lambda: jax.debug.print("never"))
        return x + jax.pure_callback(np.negative, jax.ShapeDtypeStruct(x.shape, x.dtype), 3 * x)

    result = step(x)
    jax.effects_barrier()
    assert (result.devices(), result[0], events) == (x.devices(), -2, [1])


def test_state_in_host_memory_stays_there():
    needs("tpu-v5e:4")
    _, rows, _ = placements()
    host = rows.with_memory_kind("pinned_host")

    @functools.partial(jax.jit, out_shardings=host)
    def step(x):
        return 2 * jax.device_put(x, rows)

    x = jax.device_put(jnp.ones(8), host)
    assert (
        autofit.apply(step, Plan(), target="tpu-v5e:4").lower(x).out_info.sharding.memory_kind
        == "pinned_host"
    )


def test_the_default_device_is_followed():
    fitted = autofit.fit_memory(lambda x: x + 1)
    for device in jax.devices()[:2]:
        with jax.default_device(device):
            x = jnp.ones(2)
            assert fitted(x).devices() == {device}
    assert fitted(x).devices() == jax.jit(lambda x: x + 1)(x).devices()
    assert fitted(jax.device_put(x, device)).devices() == {device}


def test_a_mesh_larger_than_the_target():
    step, args, _ = jit_shardings(batch(8, 4))
    with pytest.raises(autofit.InputError, match="cpu:4"):
        autofit.fit_memory(target="cpu:2")(step)(*args)
