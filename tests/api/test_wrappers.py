"""Steps behind NNX, Equinox, `pmap`, `partial` and methods."""

import functools
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from helpers import assert_same, normal
from steps import (
    SPLIT,
    TIGHT,
    assert_same_placement,
    batch,
    compiles_of,
    deleted,
    is_split,
    mapped_sgd,
    sgd,
    weights,
)

import autofit
from autofit import Plan
from autofit.capture import abstract_arguments


def fixed(key, shape, dtype):
    return jnp.asarray(normal(*shape) / 4)


class Net(nnx.Module):
    def __init__(self, shared):
        rngs = nnx.Rngs(0)
        self.norm = nnx.BatchNorm(8, rngs=rngs)
        self.up = nnx.Linear(8, 32, kernel_init=fixed, rngs=rngs)
        self.down = nnx.Linear(32, 8, kernel_init=fixed, rngs=rngs)
        self.first, self.second = nnx.Dropout(0.2, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
        self.frozen = nnx.Variable(jnp.ones(8))
        if shared:
            self.second.rngs = self.first.rngs

    def __call__(self, x):
        return self.second(self.down(self.first(jnp.tanh(self.up(self.norm(x * self.frozen[...]))))))


TX = optax.sgd(0.1, momentum=0.9)


def objects(shared=True):
    model = Net(shared)
    return model, nnx.Optimizer(model, TX, wrt=nnx.Param)


def nnx_step(model, optimizer, x, sow=False):
    value, grads = nnx.value_and_grad(lambda model: jnp.mean((model(x) - x) ** 2), **MODES["graph"])(model)
    optimizer.update(model, grads)
    if sow:
        model.sow(nnx.Intermediate, "losses", value)
    return value


JITTED = nnx.jit(nnx_step)


def state(*nodes):
    return jax.tree.leaves(nnx.state(nodes))


MODES = {
    "graph": {"graph": True, "graph_updates": True},
    "graph without updates": {"graph": True, "graph_updates": False},
    "tree": {"graph": False},
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.slow
def test_nnx_jit_changes_the_callers_objects(mode):
    """The model is donated by `nnx.jit`, and the optimizer by `donate=`."""
    step, x = nnx.jit(nnx_step, donate_argnums=0, **MODES[mode]), batch(4, 4)
    rewritten = autofit.apply(step, SPLIT, donate="optimizer")
    want, got = objects(mode != "tree"), objects(mode != "tree")
    values = [step(*want, x) for _ in range(3)]
    old = got[0].up.kernel.get_value(), state(got[1])
    with compiles_of("nnx_step") as compiles:
        compiled = rewritten.lower(*got, x).compile()
        assert_same(values, [rewritten(*got, x), rewritten(*got, x), compiled(*got, x)])
    assert_same(state(*want), state(*got))
    assert all(deleted(old))
    assert len(compiles) == 1
    assert is_split(rewritten, *got, x)


@pytest.mark.filterwarnings("ignore:Using .Module.sow")
@pytest.mark.parametrize(
    "wrap", [lambda f: f, functools.partial(nnx.jit, static_argnames="sow", **MODES["graph"])]
)
def test_sown_values_arrive_whatever_the_default_mode(wrap):
    want, got, x = objects(), objects(), batch(4, 4)
    nnx.jit(nnx_step, static_argnames="sow")(*want, x, sow=True)
    rewritten = autofit.apply(wrap(nnx_step), SPLIT)
    with nnx.set_graph_updates(False):
        rewritten(*got, x, sow=True)
    assert_same(state(*want), state(*got))
    assert len(got[0].losses.get_value()) == 1
    assert got[0].first.rngs is got[0].second.rngs


def test_a_bare_step_that_meets_nnx_objects_only_later():
    def count(counter, x):
        if counter is not None:
            counter[...] += 1
        return x + 1

    step, counter, x = autofit.fit_memory(count), nnx.Variable(jnp.zeros(())), jnp.zeros(())
    assert [step(None, x), step(counter, x), step(None, x)] == [1, 1, 1]
    assert counter[...] == 1


def fit(step):
    return autofit.apply(step, SPLIT)


@pytest.mark.parametrize(
    "bind",
    [
        lambda *nodes: fit(functools.partial(nnx_step, *nodes)),
        lambda *nodes: nnx.cached_partial(fit(nnx.jit(nnx_step)), *nodes),
        lambda *nodes: fit(nnx.cached_partial(nnx.jit(nnx_step), *nodes)),
        lambda *nodes: fit(nnx.jit_partial(nnx_step, *nodes, graph=True, graph_updates=False)),
    ],
    ids=["partial", "cached_partial outside", "cached_partial inside", "jit_partial"],
)
def test_bound_nnx_objects(bind):
    want, got, x = objects(), objects(), batch(4, 4)
    step, bound = functools.partial(JITTED, *want), bind(*got)
    assert_same([step(x), step(x)], [bound(x), bound(x)])
    assert_same(state(*want), state(*got))


@pytest.mark.parametrize("wrap", [nnx.jit, lambda step: step], ids=["nnx.jit", "bare"])
def test_cached_partial_around_a_fitted_step_changes_the_callers_objects(wrap):
    def count(model, x):
        model.bias[...] += x.sum()
        return model(x)

    want, got = (nnx.Linear(2, 2, rngs=nnx.Rngs(0)) for _ in range(2))
    bound, x = nnx.cached_partial(autofit.apply(wrap(count), Plan()), got), jnp.ones((3, 2))
    assert_same([count(want, x), count(want, x)], [bound(x), bound(x)])
    assert_same(nnx.state(want), nnx.state(got))


def test_the_attributes_of_the_step_are_passed_on():
    model, jitted = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.jit(nnx_step)
    assert nnx.cached_partial(fit(jitted), model).jitted_fn is jitted.jitted_fn
    bound = fit(functools.partial(jitted, model))
    assert bound.func is jitted and bound.args == (model,)
    with pytest.raises(AttributeError, match="no attribute 'absent'"):
        bound.absent  # noqa: B018


def test_the_fitted_steps_own_attributes_come_first():
    def step(x):
        return x

    step.lower, step.plan, step.owner = "theirs", "theirs", "someone"
    fitted = autofit.fit_memory(step)
    assert fitted.owner == "someone" and callable(fitted.lower) and not hasattr(fitted, "plan")


def test_tuning_abstract_nnx_objects_serves_the_real_ones():
    fitted, nodes, x = autofit.fit_memory(nnx.jit(nnx_step)), objects(), batch(4, 4)
    with compiles_of("nnx_step") as compiles:
        fitted.tune(*abstract_arguments(objects), x)
        fitted(*nodes, x)
        fitted.tune(*nodes, x)
    assert (len(compiles), nodes[1].step[...]) == (1, 1)


def equinox_step(x, model, repeats):
    def objective(model):
        return sum(jnp.mean(jax.vmap(model)(x) ** 2) for _ in range(repeats))

    return eqx.apply_updates(model, eqx.filter_grad(objective)(model)), "done"


@pytest.mark.parametrize("donate", ["none", "all", "all-except-first"])
def test_filter_jit(donate):
    step = eqx.filter_jit(equinox_step, donate=donate, compiler_options={"xla_embed_ir_in_executable": True})
    rewritten = autofit.apply(step, SPLIT)
    want, got = ((batch(1, 4)[0], eqx.nn.MLP(8, 8, 32, 1, key=jax.random.key(0)), 2) for _ in range(2))
    assert is_split(rewritten, *want)
    with warnings.catch_warnings(action="error"):
        result = autofit.apply(step, SPLIT)(*got)
    assert_same(step(*want), result)
    assert deleted(want) == deleted(got)


def replicated(tree):
    return jax.pmap(lambda _: tree, "data")(jnp.arange(4))


def test_pmap_trains_on_its_own_outputs():
    step = jax.pmap(mapped_sgd, "data", donate_argnums=0)
    fitted, x = autofit.fit_memory(TIGHT)(step), batch(64).reshape(4, 16, 256, 8)
    want, params = step(step(replicated(weights()), x)[0], x), replicated(weights())
    report = fitted.tune(*jax.eval_shape(lambda: (params, x)))
    with compiles_of("mapped_sgd") as compiles:
        got = fitted(fitted(params, x)[0], x)
    assert_same_placement(want, got)
    assert all(deleted(params))
    assert (report.plan != Plan(), compiles) == (True, [])


def test_pmap_options():
    def body(sign, params, x, rate):
        return mapped_sgd(params, x if sign == "+" else -x + 1, rate)

    options = {"in_axes": (None, None, 1, None), "out_axes": (None, 0), "devices": jax.devices()[:1:-1]}
    step = jax.pmap(body, "data", static_broadcasted_argnums=0, **options)
    rewritten, x = autofit.apply(step, SPLIT), batch(8, 4).reshape(4, 2, 4, 8)
    for sign in "+-":
        assert_same_placement(step(sign, weights(), x, 0.3), rewritten(sign, weights(), x, 0.3))
    assert is_split(rewritten, "+", weights(), x, 0.3)


@pytest.mark.parametrize("pmap", [eqx.filter_pmap, nnx.pmap])
def test_other_pmaps(pmap):
    step = pmap(mapped_sgd, axis_name="data")
    args = replicated(weights()), batch(8, 4).reshape(4, 2, 4, 8)
    assert_same_placement(step(*args), fit(step)(*args))
    assert is_split(fit(step), *args)


class Trainer:
    def __init__(self, rate):
        self.rate = rate

    def bare(self, params, x):
        return sgd(params, x, self.rate)

    jitted = jax.jit(bare, static_argnums=0, donate_argnums=1)
    decorated = fit(jitted)
    decorated_bare = fit(bare)
    not_a_method = fit(functools.partial(sgd, rate=0.5))


@pytest.mark.parametrize(
    ("find", "donates"),
    [
        (lambda trainer: trainer.decorated, True),
        (lambda trainer: trainer.decorated_bare, False),
        (lambda trainer: trainer.not_a_method, False),
        (lambda trainer: fit(trainer.jitted), True),
        (lambda trainer: autofit.apply(trainer.bare, SPLIT, donate=0), True),
        (lambda trainer: fit(functools.partial(Trainer.jitted, trainer)), True),
        (lambda trainer: fit(functools.partial(jax.jit(sgd, donate_argnums=0), rate=trainer.rate)), True),
    ],
)
def test_methods_and_partials(find, donates):
    step, params, x = find(Trainer(0.5)), weights(), batch(4, 4)
    assert is_split(step, params, x)
    assert_same(sgd(weights(), x, 0.5), step(params, x))
    assert deleted(params) == [donates] * 2
    assert step.__name__ in ("bare", "sgd")


def test_each_instance_keeps_its_own_attributes():
    for rate in (0.1, 0.5):
        assert_same(sgd(weights(), batch(4, 4), rate), Trainer(rate).decorated(weights(), batch(4, 4)))
