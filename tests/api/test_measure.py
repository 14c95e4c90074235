"""`measure=True`. The clock is made up, so no test depends on how long anything takes."""

import itertools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_same, compiled_bytes, normal

import autofit
from autofit import Plan
from autofit.config import copied
from autofit.runtime import _race, _scratch

MIB = 2**20


def sgd(params, x, key):
    def loss_fn(params):
        h = x
        for w in params:
            h = h + jnp.tanh(h @ w) @ w.T
        return jnp.mean(h**2)

    grads = jax.grad(loss_fn)(params)
    return [w - 0.1 * g for w, g in zip(params, grads)], jax.random.fold_in(key, 1)


def arguments(rows=2048):
    return [jnp.asarray(normal(16, 128, seed=i) / 8) for i in range(3)], normal(rows, 16), jax.random.key(0)


@pytest.fixture
def runs(monkeypatch):
    """Lists the plan of each run. By its clock the first plan takes 1 s, the second 1/2 s, and so on."""
    plans, ticks, seconds = [], itertools.count(), _race._seconds

    def listed(choice, *others):
        plans.append(choice.plan)
        return seconds(choice, *others)

    def clock():
        return next(ticks) % 2 / (1 + list(dict.fromkeys(plans)).index(plans[-1]))

    monkeypatch.setattr(_race, "_seconds", listed)
    monkeypatch.setattr(_race, "perf_counter", clock)
    return plans


def test_the_fastest_plan_is_kept_and_the_arguments_are_not_used_up(runs):
    step, args = jax.jit(sgd, donate_argnums=(0, 2)), arguments()
    fitted = autofit.fit_memory(3 * MIB, measure=True)(step)
    report, timed = fitted.tune(*args), list(dict.fromkeys(runs))
    assert len(timed) > 1 and report.plan == timed[-1]
    assert report.seconds == pytest.approx(1 / len(timed)) and "1,000.00 ms" in str(report)
    assert_same(arguments(), args)
    count = len(runs)
    assert_same(step(*arguments()), fitted(*args))
    assert len(runs) == count and args[0][0].is_deleted()
    assert compiled_bytes(fitted, *arguments()) == report.peak_bytes <= 3 * MIB
    plain = autofit.fit_memory(3 * MIB)(step).tune(*arguments())
    assert (plain.plan, plain.compiles) == (timed[0], 1)


def test_objects_advance_once(runs):
    class Model(nnx.Module):
        def __init__(self):
            self.calls, self.drop = nnx.Variable(jnp.zeros(())), nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    @nnx.jit(donate_argnums=0)
    def step(model, x):
        model.calls[...] += 1
        return model.drop(x)

    model, x = Model(), jnp.ones(64)
    assert_same(step(Model(), x), autofit.fit_memory(measure=True)(step)(model, x))
    assert runs and model.calls[...] == 1


def test_sharded_and_moved_arguments_survive(runs):
    args = arguments()
    fitted = autofit.fit_memory(2 * MIB, placement="allow-shard", measure=True, donate=0)(sgd)
    assert fitted.tune(*args).plan.shard and runs
    assert_same(sgd(*arguments()), fitted(*args))
    assert "are scaled" not in str(autofit.fit_memory()(sgd).tune(*arguments()))  # That is on one device.


def test_types_alone_are_timed_on_zeros_unless_a_loop_might_not_end(runs, caplog):
    def halve(x):
        return jax.lax.while_loop(lambda x: x.sum() < 9, lambda x: 2 * x, x)

    autofit.fit_memory(measure=True)(jax.jit(halve)).tune(jax.ShapeDtypeStruct((4,), jnp.float32))
    assert not runs and "might not end" in caplog.text
    autofit.fit_memory(measure=True)(jax.jit(sgd, donate_argnums=0)).tune(*jax.eval_shape(arguments))
    assert set(runs) == {Plan()}


@pytest.mark.parametrize("effect", ["callback", "pure callback in a loop", "ref", "closed-over ref"])
def test_no_effect_fires_twice(effect, runs, caplog):
    fired, ref = [], jax.new_ref(jnp.zeros(()))

    def note(x):
        fired.append(x)
        return x

    def step(x, given=None):
        if effect == "callback":
            jax.debug.callback(note, x)
        elif effect == "pure callback in a loop":
            x = jax.lax.map(lambda row: jax.pure_callback(note, row, row), x)
        else:
            (ref if given is None else given)[...] += 1
        return x + 1

    args = jnp.ones(1), *[ref] * (effect == "ref")
    jax.block_until_ready(autofit.fit_memory(measure=True)(jax.jit(step))(*args))
    jax.effects_barrier()
    assert len(fired) + ref[...] == 1 and not runs
    assert caplog.text.count("step is not timed") == 1


def test_only_copies_need_room_beside_the_arguments(runs, monkeypatch, caplog):
    x = jnp.ones(MIB)
    monkeypatch.setattr(_scratch, "_free_bytes", lambda *_: 3 * MIB)
    autofit.fit_memory(measure=True)(jax.jit(jnp.negative, donate_argnums=0)).tune(x)
    assert not runs and "needs 4.0 MiB more on the device, and 3.0 MiB is free" in caplog.text
    autofit.fit_memory(measure=True)(jax.jit(lambda x: x[0])).tune(x)
    assert runs


def test_free_memory_is_less_by_what_is_alive():
    target, devices = autofit.targets.resolve("auto"), {jax.devices()[0]}
    x = jnp.ones(MIB)
    before, size = _scratch._free_bytes(target, devices), x.nbytes
    x.delete()
    assert _scratch._free_bytes(target, devices) - before >= size


def test_running_out_of_memory_while_timing_costs_only_the_timing(monkeypatch, caplog):
    def full(x):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate")

    monkeypatch.setattr(_scratch, "fresh_copy", full)
    fitted = autofit.fit_memory(measure=True)(jax.jit(jnp.negative, donate_argnums=0))
    assert fitted(jnp.ones(())) == -1 and "ran out of memory with scratch copies" in caplog.text


def test_what_cannot_be_timed_says_so(runs, caplog):
    with pytest.raises(autofit.InputError, match="no h100 is attached"):
        autofit.fit_memory(target="h100", measure=True)(jnp.sin)(np.ones(2))
    with pytest.raises(autofit.InputError, match="True or False"):
        autofit.fit_memory(measure="yes")
    jax.jit(autofit.fit_memory(measure=True)(lambda x: -x))(np.ones(2))
    assert not runs and "not timed, because it is called inside jax.jit" in caplog.text


@pytest.mark.slow
def test_a_timing_corrects_later_estimates_and_makes_nothing_stale(runs):
    config = types.SimpleNamespace(train_step=sgd, example_args=arguments, budget="128MiB")
    small = autofit.fit_memory()(jax.jit(jnp.sin))
    before, tiny = autofit.search(config, batch_size=2**15), small.tune(1.0).seconds
    estimated = autofit.fit_memory()(sgd).tune(*arguments(2**14)).seconds
    assert autofit.fit_memory(measure=True)(sgd).tune(*arguments(2**14)).seconds == pytest.approx(1)
    after = autofit.search(config, batch_size=2**15)
    assert after.seconds == pytest.approx(before.seconds / estimated) and "are scaled by" in str(after)
    assert (after.plan, after.slowdown, after.compiles) == (before.plan, before.slowdown, 0)
    speeds = [report.frontier[0].examples_per_second for report in (before, after)]
    assert speeds[1] == pytest.approx(speeds[0] * estimated)
    small.clear_cache()
    assert small.tune(1.0).seconds == tiny


@pytest.mark.parametrize("is_global", [False, True])
def test_a_search_times_on_one_copy_of_the_state_and_leaves_the_configs_own(is_global, monkeypatch):
    own, held = jnp.ones((777, 512)) if is_global else None, []

    def example_args(n):
        return own if is_global else jnp.ones((777, 512)), jnp.ones((n, 8))

    def counting_copy(args, copy):
        copies = copied(args, copy)
        held.append(sum(x.shape == (777, 512) for x in jax.live_arrays()))
        return copies

    step = jax.jit(lambda w, x: w * x.mean(), donate_argnums=0)
    monkeypatch.setattr("autofit.api._measure.copied", counting_copy)
    config = types.SimpleNamespace(train_step=step, example_args=example_args)
    assert autofit.search(config, batch_size=8, budget="8MiB", measure=True).frontier[-1].measured
    assert max(held) == 1 + is_global and not (is_global and own.is_deleted())
