"""`placement="allow-shard"` as a user meets it: choosing, moving arguments, reports and refusals."""

import json
import pathlib
import re
import runpy
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_same, normal
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from unsharded import ADAM, CLIPPED, scanned_args, scanned_loss, train, training

import autofit
from autofit import Plan

step = training(scanned_loss)
clipped = jax.jit(training(scanned_loss, CLIPPED), donate_argnums=(0, 1))


def fit(fn, budget="2MiB", **options):
    return autofit.fit_memory(budget, placement="allow-shard", **options)(fn)


def shards(x):
    return x.size // x.addressable_data(0).size


@pytest.fixture
def compiles(monkeypatch):
    seen, compile_ = [], jax.stages.Lowered.compile
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda self: seen.append(self) or compile_(self))
    return seen


@pytest.mark.parametrize(("budget", "rung"), [("8MiB", None), ("3.3MiB", "optimizer"), ("1.6MiB", "weights")])
def test_it_shards_only_as_far_as_the_budget_needs(budget, rung):
    report = fit(clipped, budget).tune(*scanned_args(tx=CLIPPED))
    assert report.plan.shard == rung and report.peak_bytes <= report.budget_bytes and report.compiles <= 2
    assert Plan.from_dict(json.loads(json.dumps(report.to_dict()))["plan"]) == report.plan


def test_a_step_takes_its_results_back_with_no_copy_or_compile(compiles, monkeypatch):
    fitted, (params, state, x) = fit(step, "1.6MiB", donate=(0, 1)), scanned_args()
    given = params["up"]
    params, state, _ = fitted(params, state, x)
    assert given.is_deleted() and shards(params["up"]) == 4
    x = jax.device_put(x, fitted.tune(params, state, x).in_shardings[2])
    compiles.clear()
    with monkeypatch.context() as patch:
        patch.setattr(jax, "device_put", None)
        got = train(fitted, (params, state, x), steps=2)
    assert not compiles
    want = train(jax.jit(step), scanned_args())
    assert_same(want, got)

    # A short last batch gets a plan of its own, and leaves the state where it is.
    place = got[0]["up"].sharding
    got = fitted(*got[:2], normal(3, 64))
    assert_same(jax.jit(step)(*want[:2], normal(3, 64)), got)
    assert got[0]["up"].sharding == place


def test_state_is_made_in_place(compiles):
    fitted = fit(clipped, "1.6MiB")
    *state, rows = fitted.tune(*jax.eval_shape(lambda: scanned_args(tx=CLIPPED))).in_shardings
    assert rows.spec == P("data")
    make = jax.jit(lambda: scanned_args(tx=CLIPPED)[:2], out_shardings=tuple(state))
    params, opt_state = autofit.init(make, budget="2MiB")
    assert shards(params["up"]) == 4
    compiles.clear()
    got = fitted(params, opt_state, normal(16, 64))
    assert not compiles and params["up"].is_deleted()
    assert_same(clipped(*scanned_args(tx=CLIPPED)), got)


def test_moving_the_same_array_on_every_call_is_pointed_out(capsys, caplog):
    fitted = autofit.apply(jax.jit(lambda frozen, x: jnp.tanh(x @ frozen)), Plan(shard="weights"))
    frozen = jnp.ones((2048, 2048))
    for _ in range(3):
        fitted(frozen, normal(4, 2048))
    assert (capsys.readouterr().err or caplog.text).count("the same frozen again") == 1


def test_nnx():
    def train_step(model, optimizer, x):
        loss, grads = nnx.value_and_grad(lambda model: jnp.mean(model(x) ** 2))(model)
        optimizer.update(model, grads)
        return loss

    def objects():
        rngs = nnx.Rngs(0)
        layers = [nnx.Linear(256, 256, rngs=rngs) for _ in range(4)]
        model = nnx.Sequential(*layers, nnx.BatchNorm(256, rngs=rngs), nnx.Dropout(0.1, rngs=rngs))
        return model, nnx.Optimizer(model, ADAM, wrt=nnx.Param), normal(16, 256)

    plain, want, got = nnx.jit(train_step, donate_argnums=(0, 1)), objects(), objects()
    fitted = fit(plain, "2.4MiB")
    wanted = fitted.tune(*got).in_shardings
    assert jax.tree.structure(wanted) == jax.tree.structure(got)
    for _ in range(2):
        assert_same(plain(*want), fitted(*got))
    assert_same(nnx.state(want[0].layers[0]).kernel[...], nnx.state(got[0].layers[0]).kernel[...])
    assert [x.sharding for x in jax.tree.leaves(got[:2])] == jax.tree.leaves(wanted[:2])
    assert max(map(shards, jax.tree.leaves(got[1]))) == 4


def test_equinox():
    @eqx.filter_jit
    def train_step(model, state, x):
        loss, grads = eqx.filter_value_and_grad(lambda model: jnp.mean(jax.vmap(model)(x) ** 2))(model)
        updates, state = ADAM.update(grads, state)
        return eqx.apply_updates(model, updates), state, loss

    model = eqx.nn.MLP(256, 256, 256, 3, jnp.tanh, key=jax.random.key(0))
    args = model, ADAM.init(eqx.filter(model, eqx.is_array)), normal(16, 256)
    fitted = fit(train_step, "3.2MiB")
    got = train(fitted, args)
    assert_same(*(eqx.filter(x, eqx.is_array) for x in (train(train_step, args), got)))
    assert shards(got[0].layers[0].weight) == 4
    assert fitted.tune(*args).in_shardings[0].layers[0].weight == got[0].layers[0].weight.sharding


@pytest.mark.slow
def test_replicated_state_is_refused_with_an_offer_that_holds():
    mesh = Mesh(jax.devices(), ("rows",))
    whole, rows = NamedSharding(mesh, P()), NamedSharding(mesh, P("rows"))
    parallel = jax.jit(step, donate_argnums=(0, 1), in_shardings=(whole, whole, rows), out_shardings=whole)
    offer = r'3\.0 MiB of state is replicated among the 4 devices.*placement="allow-shard".*reaches about \d'
    with pytest.raises(autofit.DoesNotFitError, match=offer):
        autofit.fit_memory("2MiB")(parallel).tune(*scanned_args())
    got = train(fit(parallel), scanned_args())
    assert_same(train(parallel, scanned_args()), got)
    assert got[0]["up"].sharding == NamedSharding(mesh, P(None, "rows"))


@pytest.mark.slow
def test_refusals_name_what_stands_in_the_way():
    with pytest.raises(autofit.DoesNotFitError, match=r"do not divide .*\['\w+'\] f32\[8,\d+,\d+\].*Pad"):
        fit(step, "1.5MiB").tune(*scanned_args(width=63, hidden=255))

    def mapped(params, state, x):
        grads = jax.lax.pmean(jax.grad(scanned_loss)(params, x), "devices")
        updates, state = ADAM.update(grads, state)
        return jax.tree.map(jnp.add, params, updates), state

    args = jax.tree.map(lambda x: np.stack([x] * 4), scanned_args())
    with pytest.raises(autofit.DoesNotFitError, match=r"under pmap.*Use jax\.jit in its place"):
        fit(jax.pmap(mapped, "devices")).tune(*args)


def test_inside_jit_nothing_moves():
    got = jax.jit(autofit.apply(step, Plan(2, shard="weights")))(*scanned_args())
    assert_same(jax.jit(step)(*scanned_args()), got)
    assert len(got[0]["up"].devices()) == 1


CONFIG = """
import jax
from unsharded import scanned_args as example_args, scanned_loss, training

budget, target, placement = "1.6MiB", "cpu:4", "allow-shard"
train_step = jax.jit(training(scanned_loss), donate_argnums=(0, 1))
"""


@pytest.mark.slow
def test_the_largest_batch_its_tuned_config_and_its_check(tmp_path, command, compiles):
    (tmp_path / "config.py").write_text(CONFIG)
    report = autofit.search(tmp_path / "config.py", output=tmp_path / "config_tuned.py")
    assert report.plan.shard == "weights" and report.batch_size % 4 == 0
    assert report.in_shardings[0]["up"].spec == P(None, "data")

    tuned = runpy.run_path(str(tmp_path / "config_tuned.py"))
    compiles.clear()
    got = train(tuned["train_step"], scanned_args(report.batch_size))
    assert len(compiles) == 1 and got[0]["up"].sharding == report.in_shardings[0]["up"]
    code, out, _ = command("check", tmp_path / "config.py", "--batch-size", 8)
    assert code == 0 and "weights sharded over 4 devices" in out


LANGUAGE_CONFIG = """
import jax
import jax.numpy as jnp
from unsharded import ADAM, language_loss, stack, training

budget, target, placement, batch_size = "3MiB", "cpu:4", "allow-shard", 4
step = training(lambda params, tokens: language_loss(params, tokens, jax.random.key(0)))

def example_args(batch_size):
    params = {"embedding": jnp.eye(64), "layers": [stack(hidden=1024, seed=i) for i in range(2)]}
    return (params, ADAM.init(params)), jnp.zeros((batch_size, 4), jnp.int32)

@jax.jit(donate_argnums=0)
def train_step(state, tokens):
    *state, loss = step(*state, tokens)
    return tuple(state), loss
"""


@pytest.mark.slow
def test_the_training_script_resumes_sharded_state(tmp_path, monkeypatch, capsys):
    (tmp_path / "config.py").write_text(LANGUAGE_CONFIG)
    assert autofit.search(tmp_path / "config.py", output=tmp_path / "tuned.py").plan.shard

    def run(*argv):
        monkeypatch.setattr(sys, "argv", ["train.py", *map(str, (tmp_path / "tuned.py", *argv))])
        runpy.run_path(str(pathlib.Path(__file__).parents[2] / "scripts" / "train.py"), run_name="__main__")
        return re.findall(r"step +(\d+) +loss ([\d.]+)", capsys.readouterr().out)

    run("--steps", 2, "--checkpoints", tmp_path / "saved")
    resumed = run("--steps", 4, "--checkpoints", tmp_path / "saved")
    assert resumed[0][0] == "3" and resumed[-1] == run("--steps", 4)[-1]
