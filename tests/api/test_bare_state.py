"""What Python does and a compiled step does not: order, changes in place, and NumPy's own arithmetic."""

import collections
import dataclasses
import functools
import logging
import os
import random
import threading
import types

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.core import FrozenDict
from flax.training.train_state import TrainState
from helpers import assert_same
from steps import compiles_of

import autofit
from autofit import InputError, Plan

X = np.linspace(1, 2, 4, dtype=np.float32)
CALLS = 0


def fit(step):
    return autofit.apply(step, Plan())


def chained(layers, x):
    for w in layers.values():
        x = jnp.sin(x) + w
    return x


@dataclasses.dataclass
class Box:
    inside: object


jax.tree_util.register_dataclass(Box)


@pytest.mark.parametrize("kind", [dict, FrozenDict, functools.partial(collections.defaultdict, int)])
def test_a_dict_is_walked_in_its_own_order_on_every_call(kind):
    def step(tree, x):
        return chained(tree[0].inside, x), chained(tree[1]["same"], x)

    fitted = fit(step)
    for names in ("bca", "abc", "cba", "bca"):
        layers = kind({name: jnp.float32(ord(name)) for name in names})
        tree = [Box(layers), {"same": layers}]
        assert_same(step(tree, X), fitted(tree, X))


def test_keywords_and_nnx_objects_keep_their_order():
    def step(model, layers, **others):
        x = chained({name: layer[...] for name, layer in model.items()}, X)
        return {"z": chained(others, chained(layers, x)), "a": x}

    model, fitted = nnx.Dict({name: nnx.Param(jnp.float32(ord(name))) for name in "ba"}), fit(step)
    for layers in ({"y": X, "x": 2 * X}, {"x": 2 * X, "y": X}):
        want, got = step(model, layers, q=X, p=3 * X), fitted(model, layers, q=X, p=3 * X)
        assert_same(want, got)
        assert list(got) == ["z", "a"]


def test_results_keep_their_order():
    step = fit(lambda x: {"z": Box({"b": x, "a": 2 * x}), "y": [FrozenDict(d=x, c=1)]})
    for got in (step(X), step(X), step.eval_shape(X), step.lower(X).compile()(X)):
        assert [list(got), list(got["z"].inside), list(got["y"][0])] == [["z", "y"], ["b", "a"], ["d", "c"]]


def test_an_order_that_does_not_matter_costs_no_compile():
    def halve(params):
        return jax.tree.map(lambda p: p / 2, params)

    step = fit(halve)
    with compiles_of("halve") as compiles:
        assert_same(step(step({"b": 4 * X, "a": 8 * X})), {"b": X, "a": 2 * X})
    assert len(compiles) == 1


class Slotted:
    __slots__ = ("value",)


class Trainer:
    epochs = 0

    def __init__(self):
        self.params, self.inner, self.slotted = jnp.ones(4), types.SimpleNamespace(best=[1.0]), Slotted()
        self.losses, self.window, self.seen = [], collections.deque([1], 2), {1}
        self.counts, self.buffer = collections.Counter(), np.zeros(3)
        self.rng, self.legacy, self.plain = (
            np.random.default_rng(0),
            np.random.RandomState(0),
            random.Random(0),
        )

    def store(self, x):
        self.params = self.params - x

    def state(self):
        held = self.params, self.inner.best, self.losses, self.window, self.seen, self.counts, self.buffer
        draws = self.rng.random(), self.legacy.rand(), self.plain.random()
        return repr((held, draws, hasattr(self.slotted, "value"), list(vars(self)), Trainer.epochs, CALLS))


def count_call(trainer, x):
    global CALLS
    CALLS += 1


CHANGES = {
    "trainer.params": lambda t, x: t.store(x),
    "trainer.inner.best": lambda t, x: t.inner.best.insert(0, x),
    "trainer.losses": lambda t, x: t.losses.append(1.0),
    "trainer.window": lambda t, x: t.window.append(x),
    "trainer.seen": lambda t, x: t.seen.add(2),
    "trainer.counts": lambda t, x: t.counts.update(["steps"]),
    "trainer.buffer": lambda t, x: t.buffer.fill(1),
    "trainer.slotted.value": lambda t, x: setattr(t.slotted, "value", x),
    "trainer.new": lambda t, x: setattr(t, "new", {"x": x}),
    "Trainer.epochs": lambda t, x: setattr(Trainer, "epochs", 1),
    "CALLS": count_call,
    "trainer.rng": lambda t, x: t.rng.random() < 0,
    "trainer.legacy": lambda t, x: t.legacy.rand(),
    "trainer.plain": lambda t, x: t.plain.random(),
}


@pytest.mark.parametrize("how", ["argument", "closure"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_refused_and_undone(name, how):
    trainer, change = Trainer(), CHANGES[name]
    with pytest.raises(InputError, match=f"(changes|draws from) {name}"):
        if how == "argument":
            fit(lambda trainer, x: (change(trainer, x), x)[1])(trainer, X)
        else:
            fit(lambda x: (change(trainer, x), x)[1])(X)
    assert trainer.state() == Trainer().state()


def test_a_step_that_fails_or_is_only_sized_leaves_no_tracer():
    trainer = Trainer()
    with pytest.raises(InputError, match="cannot be traced"):
        fit(lambda x: (trainer.store(x), float(x[0])))(X)
    with pytest.raises(InputError, match=r"changes self\.params"):
        fit(trainer.store).eval_shape(X)
    assert trainer.state() == Trainer().state()


@pytest.mark.parametrize(
    "change",
    [
        lambda tree: tree.update(box=None),
        lambda tree: tree.setdefault("new", 1),
        lambda tree: tree["box"].inside.pop(),
        lambda tree: setattr(tree["box"], "inside", []),
    ],
)
@pytest.mark.parametrize("beside", [None, nnx.Variable(X)])
def test_a_change_to_an_argument_is_refused(change, beside):
    tree = {"box": Box([X])}
    with pytest.raises(InputError, match=r"changes tree\["):
        fit(lambda tree, beside: change(tree))(tree, beside)
    assert tree == {"box": Box([X])}


def test_a_change_that_only_a_later_number_makes_is_refused():
    last = None

    def step(x, i):
        nonlocal last
        last = x if i == 2 else last

    fitted = fit(step)
    fitted(X, 1)
    with pytest.raises(InputError, match="changes last"):
        fitted(X, 2)
    assert last is None


def draw_after_import():
    import numpy

    return numpy.random.rand()


@pytest.mark.parametrize(
    "draw", [lambda: np.random.rand(), lambda: random.random(), np.random.rand, draw_after_import]
)
def test_a_global_generator_is_refused_even_if_the_draw_does_not_show(draw):
    np.random.seed(0), random.seed(0)
    with pytest.raises(InputError, match="draws from"):
        fit(lambda x: -x if draw() < 0 else x)(X)
    assert (np.random.rand(), random.random()) == (np.random.RandomState(0).rand(), random.Random(0).random())


def test_state_that_is_out_of_sight_is_refused():
    rates = (0.1 if i < 5 else 0.01 for i in range(9))
    table = functools.cache(lambda: jnp.arange(4.0))
    for step in (
        lambda x: x * next(rates),
        lambda x: x + np.float32(list(os.urandom(4))),
        lambda x: x + table(),
    ):
        with pytest.raises(InputError, match="other values each time"):
            fit(step)(X)
    assert_same(table() + 0, jnp.arange(4.0))


def test_arrays_in_an_object_that_is_no_pytree_are_refused():
    with pytest.raises(InputError, match="inside a SimpleNamespace"):
        fit(lambda x: types.SimpleNamespace(loss=x))(X)


def test_caches_logs_inner_jits_and_other_threads_are_no_obstacle():
    traces, log = [], logging.getLogger("training")
    double = jax.jit(lambda x: traces.append(1) or 2 * x)

    class Model:
        def __init__(self):
            self.prefetched = []

        @functools.cached_property
        def table(self):
            return np.arange(4.0)

        def step(self, x):
            log.warning("traced")
            print("traced")
            return double(x) + self.table

    model, started, done = Model(), threading.Event(), threading.Event()

    def prefetch():
        while not done.wait(0.0001):
            model.prefetched.append(np.random.rand())
            started.set()

    (thread := threading.Thread(target=prefetch)).start()
    try:
        started.wait()
        assert_same(fit(model.step)(X), 2 * X + np.arange(4, dtype=np.float32))
    finally:
        done.set()
        thread.join()


SECONDS, IDS = 1.7e9 + np.arange(4.0), np.arange(4) + 40_000


@pytest.mark.parametrize(
    ("step", "x"),
    [
        (lambda x: x - x[0], SECONDS),
        (lambda x: x[-1] - x[0], SECONDS),
        (lambda x: x / x.std(), SECONDS),
        (lambda x: x % 60, SECONDS),
        (lambda x: x > x[0], SECONDS),
        (lambda x: x - 1, 1 + 1e-9 * np.arange(4)),
        (lambda x: x * x % 1001, IDS + 10_000),
        (lambda x: x * 2**20 / 1e9, IDS),
        (lambda x: x // 10**6, IDS * 10**9),
        (lambda x: x * 2**20, np.int64(3000)),
    ],
)
def test_arithmetic_that_needs_64_bits_is_refused(step, x):
    fitted = fit(step)
    fitted(np.arange(1, 5).astype(x.dtype) if x.ndim else x.dtype.type(1))
    with pytest.raises(InputError, match="64 bits for x"):
        fitted(x)
    with jax.enable_x64():
        np.testing.assert_allclose(fitted(x), step(x), rtol=1e-6)


def test_an_integer_is_watched_as_it_nears_its_limit():
    step = fit(lambda i: i * 1_400_000 / 1e9)
    assert step(np.int64(1500)) == pytest.approx(2.1)
    with pytest.raises(InputError, match="64 bits for i"):
        step(np.int64(1600))


def test_ordinary_numpy_batches_pass():
    def step(w, images, labels):
        images = images / 127.5 - 1
        images -= images.mean()
        mask = (labels != 0) & (images[:, 0] >= 0.1 - 9)
        grad = jax.grad(lambda w: ((images @ w - labels % 3) ** 2 * mask).sum() / mask.sum())(w)
        w -= 0.1 * grad
        return w, jnp.asarray(labels[1:] - labels[:-1])

    fitted, rng = fit(step), np.random.default_rng(0)
    for scale in (1, 10, 50_000):
        args = X.copy(), rng.uniform(0, 255, (16, 4)), rng.integers(0, 5 * scale, 16)
        assert_same(step(*args), fitted(*args))


def scale_in_place(x):
    x /= 255
    return x


def shift_a_view(x):
    rest = x[1:]
    rest -= x.mean()
    return rest


@pytest.mark.parametrize("step", [scale_in_place, shift_a_view])
def test_a_numpy_array_that_is_changed_in_place_is_refused(step):
    fitted = fit(step)
    assert_same(step(jnp.asarray(X)), fitted(jnp.asarray(X)))
    with pytest.raises(InputError, match=r"NumPy array x in place, with `.=` at .*test_bare_state"):
        fitted(X)


def linen_step():
    model = nn.Sequential([nn.Dense(3), nn.LayerNorm(), nn.Dense(1)])
    state = TrainState.create(
        apply_fn=model.apply, params=model.init(jax.random.key(0), X), tx=optax.adam(0.1)
    )

    def step(state, x):
        loss, grads = jax.value_and_grad(lambda p: (state.apply_fn(p, x) * model.apply(p, x)).mean())(
            state.params
        )
        return state.apply_gradients(grads=grads), loss

    return step, state


def haiku_step():
    model = hk.transform(lambda x: hk.nets.MLP([3, 1])(x).mean())

    def step(params, x):
        loss, grads = jax.value_and_grad(model.apply)(params, jax.random.key(0), x)
        return optax.apply_updates(params, grads), loss

    return step, model.init(jax.random.key(0), X)


def equinox_step():
    def step(model, x):
        loss, grads = eqx.filter_value_and_grad(lambda m: jax.vmap(m)(x).mean())(model)
        return eqx.apply_updates(model, grads), loss

    return step, eqx.nn.MLP(4, 1, 3, 1, key=jax.random.key(0))


def nnx_step():
    model = nnx.Linear(4, 1, rngs=nnx.Rngs(0))

    def step(state, x):
        model, optimizer, average = state
        loss, grads = nnx.value_and_grad(lambda m: m(x).mean())(model)
        optimizer.update(model, grads)
        average.update(values=loss)
        return state, average.compute()

    return step, (model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param), nnx.metrics.Average())


@pytest.mark.parametrize("make", [linen_step, haiku_step, equinox_step, nnx_step])
@pytest.mark.slow
def test_a_librarys_ordinary_step_trains(make):
    x, losses = np.random.default_rng(0).normal(size=(8, 4)), []
    for wrap in (fit, lambda step: step):
        step, state = make()
        step = wrap(step)
        state, first = step(state, x)
        losses.append((first, step(state, x)[1]))
    assert_same(*losses, 1e-3)
    assert losses[0][0] != losses[0][1]


def test_a_callback_may_close_over_what_cannot_be_compared():
    seen = []

    def step(x):
        box = Box(x)
        jax.debug.callback(lambda total: seen.append((type(box), total)), x.sum())
        return 2 * x

    assert_same(fit(step)(X), 2 * X)
    jax.effects_barrier()
    assert seen == [(Box, pytest.approx(X.sum()))]
