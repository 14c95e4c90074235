"""A refusal's advice, followed to the letter."""

import functools
import pickle
import re
import shlex

import flax.linen as nn
import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import autofit
from autofit import targets
from autofit._base.units import GiB, MiB, parse_budget
from autofit.api import _advice
from autofit.planner import _prober, advice
from autofit.planner.advice._what_if import rounded_up

ADAM, SGD = optax.adam(1e-3), optax.sgd(1e-3)
has_cuda = pytest.mark.skipif(not targets.cuda_compiler().installed, reason="needs the CUDA compiler")


def shape(*dims):
    return jax.ShapeDtypeStruct(dims, jnp.float32)


def mlp(weights, x):
    for w in weights:
        x += jnp.tanh(x @ w)
    return jnp.mean(x**2)


def normalised(weights, x):
    """Statistics over all rows and positions, and a sort, leave no exact way to slice it."""
    for w in weights:
        x = jnp.tanh(x @ w)
        x = (x - jnp.median(x, axis=(0, 1))) / x.std()
    return jnp.mean(x**3)


def with_callback(weights, x):
    h = x @ weights[0] @ jnp.ones((x.shape[-1], 1024))
    scale = jax.pure_callback(np.sin, shape(*h.shape), jax.lax.stop_gradient(h))
    return jnp.mean(jnp.tanh(h) * scale)


def training(loss_fn, width, depth, *batch, tx=ADAM, **jit_options):
    def step(weights, opt_state, x):
        updates, opt_state = tx.update(jax.grad(loss_fn)(weights, x), opt_state)
        return optax.apply_updates(weights, updates), opt_state

    weights = [shape(width, width)] * depth
    return jax.jit(step, **jit_options), (weights, jax.eval_shape(tx.init, weights), shape(*batch, width))


def undonated(tx=ADAM, batch_size=8):
    return training(mlp, 256, 2, batch_size, tx=tx)


def replicated(tx=ADAM, batch_size=8):
    mesh = Mesh(jax.devices(), ("rows",))
    whole, rows = NamedSharding(mesh, P()), NamedSharding(mesh, P("rows"))
    options = {"donate_argnums": (0, 1), "in_shardings": (whole, whole, rows), "out_shardings": whole}
    return training(mlp, 256, 4, batch_size, tx=tx, **options)


def unsplittable(tx=SGD, batch_size=16, length=256):
    return training(normalised, 16, 1, batch_size, length, tx=tx)


def opaque(tx=SGD, batch_size=512):
    return training(with_callback, 8, 1, batch_size, tx=tx)


def accumulating(tx=None, batch_size=8):
    return training(mlp, 256, 2, batch_size, tx=tx or optax.MultiSteps(ADAM, 2), donate_argnums=(0, 1))


def large(tx=ADAM, batch_size=8):
    return training(mlp, 2**15, 1, batch_size, tx=tx)


def refused(make, **settings):
    step, args = make()
    with pytest.raises(autofit.DoesNotFitError) as caught:
        autofit.fit_memory(**settings)(step).tune(*args)
    return caught.value


def follow(make, settings, remedy, monkeypatch):
    """Does what the words say, and checks that the remedy's fields say the same."""
    typed = {k: eval(v) for k, v in re.findall(r"\b([a-z_]+)=(\"[^\"]*\"|\(.*?\)|True)", remedy.advice)}
    assert typed == remedy.settings
    edits = dict(remedy.sizes)
    assert all(f" to {size:,} " in remedy.advice for size in edits.values())
    if "optax.sgd" in remedy.advice:
        edits["tx"] = SGD
    elif "Drop optax.MultiSteps" in remedy.advice:
        edits |= {"tx": ADAM, "batch_size": 16}
    assert typed or edits
    step, args = make(**edits)
    with monkeypatch.context() as patch:
        for name, value in remedy.environment.items():
            assert f"{name}={value}" in remedy.advice
            patch.setenv(name, value)
        report = autofit.fit_memory(**settings | typed)(step).tune(*args)
    assert report.peak_bytes <= report.budget_bytes


@pytest.mark.parametrize(
    ("make", "settings", "offered"),
    [
        (undonated, {"budget": "2.5MiB"}, ["donate=('weights', 'opt_state')", "Raise the", "optax.sgd"]),
        (replicated, {"budget": "2.5MiB"}, ["replicated among the 4 devices", 'placement="allow-shard"']),
        (unsplittable, {"budget": "1MiB"}, ["batch size from 16", "length from 256", "axis 1 of x"]),
        (undonated, {"budget": "1.4MiB"}, ["Both of these. (1) The step holds"]),
        (opaque, {"budget": "2MiB"}, ["independent_rows=True"]),
        (accumulating, {"budget": "2.4MiB"}, ["Drop optax.MultiSteps"]),
        pytest.param(large, {"target": "t4"}, ['target="t4:', "a larger device"], marks=has_cuda),
    ],
)
@pytest.mark.slow
def test_every_remedy_fits_when_it_is_followed(make, settings, offered, monkeypatch):
    settings = {"target": "cpu:1" if make is not replicated else "cpu"} | settings
    error = refused(make, **settings)
    given = "\n".join(words for words, _ in error.remedies)
    assert all(words in given for words in offered), error
    for remedy in error.remedies:
        assert remedy.advice in str(error) and remedy.saves_bytes >= error.least_bytes - error.budget_bytes
        assert ("(compiled)" if remedy.compiled else "(estimated)") in remedy.advice
        follow(make, settings, remedy, monkeypatch)
    held = str(error).split("What holds it:\n")[1].split("\nThe largest")[0].split("\nWhat would")[0]
    units = {"B": 1, "KiB": 2**10, "MiB": MiB, "GiB": GiB}
    sizes = [(float(number), units[unit]) for number, unit, *_ in map(str.split, held.splitlines())]
    rounding = sum(0.05 * unit for _, unit in sizes)
    assert sum(n * unit for n, unit in sizes) == pytest.approx(error.least_bytes, abs=rounding)


@pytest.mark.slow
def test_flags_are_advised_to_the_command_and_work(config, command):
    config.write_text(config.read_text().replace("DEPTH = 6", "DEPTH = 3").replace("(16, 128)", "(16, 4096)"))
    flags = [config, "--target", "cpu:1", "--budget", "1.52MiB", "--batch-size", 2]
    code, _, err = command("search", *flags)
    bullets = re.findall(r"^  - .*", err.split("Too close")[0], re.MULTILINE)
    assert code == 3 and "=" not in "".join(bullets) and "--donate params." in err and "--budget" in err
    for bullet in bullets:
        typed = " ".join(re.findall(r"--[a-z-]+ [\w,.:-]*\w", bullet))
        assert command("search", *flags, *shlex.split(typed))[0] == 0, bullet


@pytest.mark.slow
def test_a_refused_check_gives_commands_that_work(config, command):
    config.write_text(config.read_text().replace("DEPTH = 6", "DEPTH = 3").replace("(16, 128)", "(16, 4096)"))
    config.write_text(config.read_text().replace("batch_size = 2048", "batch_size = 2"))
    code, _, err = command("check", config, "--target", "cpu:1", "--budget", "1.52MiB")
    assert code == 3 and "pass --donate params." in err
    search, check = re.findall(r"^  autofit (.*)", err.replace("FLAGS", "--donate params"), re.MULTILINE)
    assert command(*shlex.split(search))[0] == 0
    code, out, _ = command(*shlex.split(check))
    assert code == 0 and "config_tuned.py" in out


@pytest.mark.parametrize("name", ["search", "explain"])
def test_every_keyword_of_advice_is_a_flag(name, command):
    usage = command(name, "--help")[1]
    assert [word for word in advice.KEYWORDS if f"--{word.replace('_', '-')}" not in usage] == []


def test_a_floor_is_called_one_and_costs_no_compile(monkeypatch):
    monkeypatch.setattr(_prober, "measure", None)
    error = refused(lambda: training(mlp, 2**19, 1, 8), budget="1GiB", target="cpu:1")
    assert "That is a floor" in str(error) and "No setting that was tried" in str(error)
    assert not error.remedies and not re.search("larger device|target=", str(error))


@pytest.mark.slow
def test_a_larger_pool_and_a_missing_compiler_are_spelled_out(monkeypatch):
    def make():
        return training(mlp, 2**12, 30, 8)  # 11 GiB and a gradient, between this card's pool and its memory.

    (raised,) = (remedy for remedy in refused(make, target="t4").remedies if "Raise" in remedy.advice)
    assert raised.environment == {"XLA_CLIENT_MEM_FRACTION": "0.95"}
    # Some releases of XLA build the gradient in the results' buffers, and others beside them.
    assert raised.compiled or parse_budget(raised.settings["budget"]).bytes > 7 * 30 * 64 * MiB
    if targets.cuda_compiler().installed:
        follow(make, {"target": "t4"}, raised, monkeypatch)
    (larger,) = (r for r in refused(large, target="tpu-v5e").remedies if "larger device" in r.advice)
    assert larger.settings["target"].startswith("tpu")
    assert ("pip install" in larger.advice) != targets.tpu_compiler().installed


@pytest.mark.skipif(bool(targets.why_not_offload(targets.resolve("h100"))), reason="this JAX cannot offload")
def test_more_than_a_gpu_pins_is_advised_with_its_variable():
    def make():
        weights = shape(40, 2**14, 2**14)  # Adam's state for these takes 80 GiB.
        step, (*_, x) = training(scanned, 2**14, 1, 8, donate_argnums=(0, 1))
        return step, (weights, jax.eval_shape(ADAM.init, weights), x)

    def scanned(weights, x):
        return jnp.mean(jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights)[0])

    error = refused(make, target="h100", budget="40GiB", placement="allow-offload")
    assert "Host memory is short too: host_budget allows 32.00 GiB" in str(error)
    (remedy,) = (remedy for remedy in error.remedies if "host_budget" in remedy.settings)
    pinned = int(remedy.environment[targets.HOST_LIMIT_VARIABLE])
    assert 64 * GiB < parse_budget(remedy.settings["host_budget"]).bytes <= pinned * GiB
    assert f"{targets.HOST_LIMIT_VARIABLE}={pinned}" in remedy.advice


def test_advice_is_made_once_in_few_compiles_and_pickles(monkeypatch):
    compiles, made = [], []
    measure, advised = _prober.measure, advice.advised
    monkeypatch.setattr(_prober, "measure", lambda *a, **k: compiles.append(bool(made)) or measure(*a, **k))
    monkeypatch.setattr(_advice, "advised", lambda *a: made.append(a) or advised(*a))
    error = refused(opaque, budget="2MiB", target="cpu:1")
    assert len(made) == 1 and sum(compiles) <= 3 and not all(compiles)
    again = pickle.loads(pickle.dumps(error))
    assert type(again) is autofit.DoesNotFitError and str(again) == str(error)
    assert [r.settings for r in again.remedies] == [r.settings for r in error.remedies]


def test_when_time_runs_out_it_says_so(monkeypatch):
    monkeypatch.setattr("autofit.planner.advice._judge._MOST_SECONDS", 0)
    error = refused(undonated, budget="2.5MiB", target="cpu:1")
    assert "They were not tried" in str(error) and [*error.remedies[0].settings] == ["budget"]


def test_init_is_advised_only_what_it_takes_and_then_fits():
    init = functools.partial(autofit.init, nn.Dense(1024).init, jax.random.key(0), jnp.ones(1024))
    with pytest.raises(autofit.DoesNotFitError) as caught:
        init(budget="2MiB")
    (remedy,) = caught.value.remedies
    assert remedy.settings.keys() == {"budget"} and "Nothing was compiled" not in str(caught.value)
    assert init(**remedy.settings)["params"]["kernel"].shape == (1024, 1024)


def test_a_budget_is_rounded_up():
    for size in (1, MiB + 1, 6.4001 * MiB, 999.01 * MiB, GiB + 1, 57.421 * GiB, 1234.5 * GiB):
        assert size <= parse_budget(rounded_up(size)).bytes <= max(1.011 * size, MiB)


@pytest.mark.parametrize("wrap", [lambda f: f, nnx.jit, functools.partial(nnx.jit, graph=False)])
def test_nnx_arrays_are_named_by_attribute(wrap):
    class Model(nnx.Module):
        def __init__(self):
            self.blocks = nnx.List([nnx.Linear(4, 512, rngs=nnx.Rngs(0))])
            self.head = nnx.Linear(512, 1024, rngs=nnx.Rngs(0))
            self.same = self.head.in_features

    with pytest.raises(autofit.DoesNotFitError, match=r"2\.0 MiB  model\.head\.kernel"):
        step = wrap(lambda model, x: model.head(model.blocks[0](x)).sum())
        autofit.fit_memory("1MiB")(step).tune(Model(), jnp.ones((2, 4)))


def test_the_curve_and_the_shares_reach_the_compiled_peak():
    step, args = models.mlp(depth=3, rows=4096)
    report = autofit.fit_memory("4MiB")(step).tune(*args)
    after = report._explain().after
    assert report.probes[-1].model_bytes != report.peak_bytes == max(after.timeline) == after.peak_bytes
    assert sum(share.bytes for share in after.shares) == pytest.approx(report.peak_bytes, abs=8)
    assert f"with the plan: {report.peak_bytes / MiB:.1f} MiB (compiled)" in report.to_html()


@pytest.mark.slow
def test_the_frontier_has_no_twins_and_no_bf16_for_bf16(config):
    rows = autofit.search(config).frontier
    assert any(row.plan.bf16 for row in rows)
    config.write_text(
        config.read_text()
        .replace("(batch_size, 16))", "(batch_size, 16), 'bfloat16')")
        .replace("128))", "128), 'bfloat16')")
    )
    report = autofit.search(config, budget="64MiB")
    rows = [(row.plan.describe(), row.batch_size) for row in report.frontier]
    assert len(set(rows)) == len(rows) > 1 and "bf16" not in str(report)


def test_a_step_whose_optimizer_holds_only_scalars_is_not_told_to_drop_them():
    def make():
        return undonated(optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(1e-3, 0, 10)))

    least = refused(make, budget="1MiB", target="cpu:1").least_bytes
    assert "optimizer with no state" not in str(refused(make, budget=least - 4, target="cpu:1"))


def test_an_advised_budget_holds_on_several_devices():
    def make():
        return training(mlp, 255, 2, 32, donate_argnums=(0, 1))

    error = refused(make, budget="1.52MiB", placement="allow-shard")
    (raised,) = (remedy for remedy in error.remedies if remedy.settings.keys() == {"budget"})
    step, args = make()
    report = autofit.fit_memory(placement="allow-shard", **raised.settings)(step).tune(*args)
    assert raised.compiled and report.peak_bytes <= report.budget_bytes <= 1.04 * raised.peak_bytes


@has_cuda
@pytest.mark.slow
def test_the_fewest_cards_and_the_smallest_that_fit_are_named():
    def make():
        return training(mlp, 2**14, 4, 8, donate_argnums=(0, 1))  # 12 GiB of state.

    offered = [remedy.settings.get("target") for remedy in refused(make, target="rtx-3060").remedies]
    assert "rtx-3060:2" in offered and not any(name and "h100" in name for name in offered)
