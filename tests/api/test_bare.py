"""A step that is not under `jax.jit` gives what calling it gives, or is refused."""

import functools
import logging
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_same, compiled_bytes
from jax import lax
from jax.experimental import pallas as pl
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from steps import SPLIT, TIGHT, batch, compiles_of, deleted, is_split, sgd, weights

import autofit
from autofit import InputError, Plan

W = np.linspace(-1, 1, 4, dtype=np.float32)


@pytest.fixture
def said(caplog):
    caplog.set_level(logging.INFO, "absl")
    return lambda text: sum(text in message for message in caplog.messages)


def compiles_for(function, numbers):
    """How many executables it takes to give what `function` gives on each of `numbers`."""

    def bare(w, number):
        return function(w, number)

    step, w = autofit.apply(bare, Plan()), jnp.asarray(W)
    want = [jax.jit(lambda w, n=n: function(w, n))(w) for n in numbers]
    with compiles_of("bare") as compiles:
        assert_same(want, [step(w, number) for number in numbers])
    return len(compiles)


@pytest.mark.parametrize(
    ("function", "numbers", "compiles"),
    [
        (lambda w, i: w * jnp.minimum(1.0, i * 512 * 2048 / 1e9), [0, 1, 2, 900, 2048, 3000, 2**40], 2),
        (lambda w, e: w * 10 ** -(e // 30), [0, 1, 29, 30, 31, 60, 5], 2),
        (lambda w, c: jnp.clip(w, -c, c) if isinstance(c, float) else w, [0.1, 0.2, 1, 0.3, 2, 0.4], 3),
        (lambda w, c: w * c if isinstance(c, float) and c > 0 else w, [0.0, -1.0, -2.0, 0.5, 0.7, -3.0], 3),
        (lambda w, b: w / (1 - b), [0.9, 0.99, 1 - 1e-9], 2),
        (lambda w, t: w * math.cos(t) + np.array([t, 1, 2, 3]), [1.0, 2.0, 3.5], 2),
        (lambda w, z: 1 / (jnp.abs(w) * z), [1.0, 0.0, -0.0], 2),
        (lambda w, i: (w * i, w * min(i, 3)), [1, 2, 3, 4, 5, 1], 3),
        (lambda w, i: w[:i] ** i, [1, 2, 3, 2], 3),
        (lambda w, r: (w.astype(jnp.bfloat16) * r, jnp.asarray(r)), [0.1, 0.2, 0.3], 2),
        (lambda w, i: jax.random.uniform(jax.random.fold_in(jax.random.key(0), i)), [0, 1, 2], 2),
    ],
    ids=[
        "wider than int32", "negative power", "isinstance", "isinstance and a branch", "float64 difference",
        "math and numpy", "signed zero", "equal only at first", "shapes", "types", "keys",
    ],
)  # fmt: skip
def test_changing_numbers_keep_their_python_meaning(function, numbers, compiles):
    assert compiles_for(function, numbers) == compiles


def scaled(rate):
    scale = jax.custom_jvp(lambda w: w * rate)
    scale.defjvp(lambda primals, tangents: (scale(*primals), *tangents))
    return scale


def sharded(w, r):
    mesh = jax.make_mesh((2,), ("data",), axis_types=(AxisType.Auto,))
    return jax.shard_map(lambda w: w * r, mesh=mesh, in_specs=P("data"), out_specs=P("data"))(w)


INSIDE = {
    "jit": (lambda w, r: jax.jit(lambda w: w * r)(w), 2),
    "scan": (lambda w, r: lax.scan(lambda c, x: (c * r + x, c), 1.0, w, reverse=True), 2),
    "cond": (lambda w, r: lax.cond(w[0] < 0, lambda: w * r, lambda: w + r), 2),
    "while": (lambda w, r: lax.while_loop(lambda v: v[3] < 100 * r, lambda v: v * (1 + r) + w, w), 2),
    "remat": (lambda w, r: jax.grad(jax.checkpoint(lambda w: jnp.sin(w * r).sum()))(w), 2),
    "custom_jvp": (lambda w, r: scaled(r)(w), 2),
    "shard_map": (sharded, 3),
    "callback": (lambda w, r: jax.pure_callback(lambda v: np.asarray(v) * r, jax.typeof(w), w), 3),
}


@pytest.mark.parametrize("name", INSIDE)
def test_a_number_inside_control_flow(name):
    function, compiles = INSIDE[name]
    assert compiles_for(function, [0.25, 0.5, 0.75]) == compiles


def test_callbacks_and_kernels_that_do_not_close_over_a_number_are_no_obstacle():
    seen = []

    def function(w, rate):
        def kernel(x_ref, out_ref):
            out_ref[...] = 2 * x_ref[...]

        jax.debug.callback(lambda x: seen.append(float(x[-1])), w * rate, ordered=True)
        jax.debug.print("{}", w)
        w = jax.pure_callback(lambda x: np.flip(x), jax.typeof(w), w * rate)
        spec = pl.BlockSpec((2,), lambda i: (i,))
        like = jax.ShapeDtypeStruct(w.shape, w.dtype)
        return pl.pallas_call(kernel, like, grid=(2,), in_specs=[spec], out_specs=spec, interpret=True)(w)

    assert compiles_for(function, [1.0, 2.0, 3.0, 4.0]) == 2
    jax.effects_barrier()
    assert seen == [1, 2, 3, 4] * 2


def test_a_number_that_is_compiled_for_again_and_again_is_named(said):
    step = autofit.apply(lambda w, copies: jnp.tile(w, copies), Plan())
    for copies in range(1, 10):
        assert step(W, copies).shape == (4 * copies,)
        assert said("(copies). Each new value is compiled") == (copies >= 8)


class Tempered(eqx.Module):
    weight: jax.Array
    temperature: float


def test_an_equinox_float_field_is_never_trained():
    def train(model, x):
        grads = eqx.filter_grad(lambda m: jnp.mean((m.weight * x / m.temperature) ** 2))(model)
        return eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, grads))

    step, weight = autofit.fit_memory(train), jnp.ones(4)
    for temperature in (2.0, 1.5, 1.0, 0.5):
        want, got = (f(Tempered(weight, temperature), W) for f in (train, step))
        assert (type(got.temperature), got.temperature) == (float, temperature)
        assert_same(want, got)


def test_a_schedule_is_tuned_once_and_said_once(said):
    def train(params, x, count, settings):
        return *sgd(params, x, settings["rate"] / count), count + 1

    step, settings, x = autofit.fit_memory(TIGHT, donate=0)(train), {"rate": 0.5}, batch()
    first = step.tune(weights(), x, 1, settings)
    want, (got, count) = weights(), (weights(), 1)
    with compiles_of("train") as compiles:
        for i in range(1, 11):
            old = got
            want, (got, _, count) = jax.jit(sgd)(want, x, 0.5 / i)[0], step(got, x, count, settings)
            assert all(deleted(old))
    assert_same(want, got)
    assert (type(count), count, len(compiles)) == (int, 11, 1)
    last = step.tune(got, x, count, settings)
    assert last.plan == first.plan != Plan()
    assert last.peak_bytes <= last.budget_bytes
    assert said("change between calls (count)") == said("change between") == 1
    assert (said("(compiled)"), said("is now compiled"), said("different signatures")) == (1, 1, 0)


def test_numbers_that_were_seen_before_are_not_traced_again(capsys):
    def bare(w, rate):
        print(rate)
        return w * rate

    step = autofit.apply(bare, Plan())
    assert [float(step(np.float32(1), rate)) for rate in (1, 2, 3) * 2] == [1, 2, 3] * 2
    assert capsys.readouterr().out.split() == ["1", "1", "2", "3"]


def test_lowering_after_a_number_has_changed():
    step, args = autofit.apply(sgd, SPLIT), (weights(), batch(4, 4))
    step(*args, 0.1), step(*args, 0.2)
    compiled = step.lower(*args, 0.3).compile()
    assert is_split(step, *args, 0.3)
    assert compiled_bytes(step, *args, 0.3) > 0
    assert_same(sgd(*args, 0.3), compiled(*args, 0.3))
    with pytest.raises(InputError, match="other static values"):
        compiled(*args, 0.4)


def test_changing_numbers_beside_nnx_objects():
    def train(total, rate):
        updates, _ = optax.sgd(rate).update(jnp.ones(()), optax.sgd(rate).init(None))
        total[...] += updates

    step, total = autofit.apply(train, Plan()), nnx.Variable(jnp.zeros((), jnp.float32))
    for rate in (1.0, 2.0, 4.0):
        step(total, rate)
    assert total[...] == -7


def test_only_a_bare_step_is_said_to_be_compiled(said):
    autofit.fit_memory(jax.jit(jnp.cumsum))(W)
    autofit.init(lambda size: jnp.ones(size), 3)
    assert said("is now compiled") == 0


@pytest.mark.filterwarnings("ignore:Python iterable type")
@pytest.mark.parametrize("source", [iter([W]), (w for w in [W]), np.random.default_rng(0)], ids=type)
def test_an_iterator_is_refused_unread(source):
    def train(w, data):
        pytest.fail("It was traced.")

    with pytest.raises(InputError, match=r"as data\['x'\].*outside the step"):
        autofit.fit_memory(train)(W, {"x": source})


class Loader:
    def __init__(self):
        self.batches = (W * i for i in range(9))

    def take(self):
        return next(self.batches)

    def train(self, w):
        return w + self.take()

    def leave_alone(self, w):
        return w + W


@pytest.mark.parametrize(
    "run",
    [
        lambda fit: fit(lambda w, loader: w + loader.take())(W, Loader()),
        lambda fit: fit(lambda w, take: w + take())(W, Loader().take),
        lambda fit: fit(Loader().train)(W),
        lambda fit: fit(functools.partial(lambda counts, w: w + next(counts), iter(range(9))))(W),
    ],
    ids=["object", "function", "method", "partial"],
)
def test_an_iterator_that_is_held_by_something_else_is_refused(run):
    with pytest.raises(InputError, match="other values each time"):
        run(autofit.fit_memory)


def test_an_iterator_that_is_left_alone_is_no_obstacle():
    assert_same(2 * W, autofit.fit_memory(Loader().leave_alone)(W))
