"""Splitting through opaque calls on the user's word, and saying what a split holds whole."""

import json
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, compiled_bytes, normal
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.interpreters import mlir

import autofit
from autofit import CannotSplitError, Plan, graph
from autofit.rewrite import rewrite

ROWS, SLICES = 12, 3
W, X = normal(5, 7) / 2, normal(ROWS, 5, seed=1)
SPLIT = Plan(SLICES, independent_rows=True)


def on_host(fn, like, *args):
    return jax.pure_callback(lambda *args: fn(*map(np.asarray, args)), like, *args)


@jax.custom_vjp
def sine(h):
    return on_host(np.sin, h, h)


sine.defvjp(lambda h: (sine(h), h), lambda h, g: (on_host(lambda h, g: np.cos(h) * g, h, h, g),))

doubled_p = Primitive("doubled")
doubled_p.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(doubled_p, mlir.lower_fun(lambda x, **_: 2 * x, multiple_results=False))


def gradient(model):
    return jax.value_and_grad(lambda w, *data: model(w, *data).mean())


def around(call):
    """A step that can be split on both sides of `call`."""
    return gradient(
        lambda w, x, *more: jnp.tanh(jnp.tanh(x @ w) * call(jnp.sin(x), *more).sum(-1)[..., None])
    )


def shapes_seen(step, args, plan=SPLIT):
    """The shape of each opaque call's first operand, in the rewritten step."""
    nodes = rewrite(graph.trace(step, *args), plan).walk()
    return {n.inputs[0].shape for n in nodes if n.op.endswith(("callback", "ffi_call", "doubled"))}


def scanned(w, x):
    return jax.lax.scan(lambda h, _: (sine(h @ w.T @ w), None), x @ w, length=2)[0]


SLICED = {
    "both passes": (gradient(lambda w, x: sine(sine(x @ w)) ** 2), (W, X), (4, 7)),
    "the cotangent of a mean": (gradient(lambda w, x: sine(x @ w)), (W, X), (4, 7)),
    "rows last": (gradient(lambda w, x: sine((x @ w).T)), (W, X), (7, 4)),
    "merged with tokens": (
        gradient(lambda w, x: sine((x @ w).reshape(-1, 7))),
        (W, normal(ROWS, 30, 5)),
        (120, 7),
    ),
    "in a loop": (gradient(scanned), (W, X), (4, 7)),
    "a shared operand": (around(lambda x, m: on_host(np.dot, x, x, m)), (W, X, normal(5, 5)), (4, 5)),
    "a primitive": (around(doubled_p.bind), (W, X), (4, 5)),
}


@pytest.mark.parametrize("name", SLICED)
def test_a_call_runs_on_slices(name):
    step, args, shape = SLICED[name]
    assert shapes_seen(step, args) == {shape}
    assert_same(jax.jit(step)(*args), autofit.apply(step, Plan(SLICES), independent_rows=True)(*args))


def test_with_a_remainder_on_a_mesh():
    step, rows = (
        SLICED["both passes"][0],
        jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x")),
    )
    x = jax.device_put(normal(7 * jax.device_count(), 5), rows)
    assert_same(jax.jit(step)(W, x), autofit.apply(step, SPLIT)(W, x))


def foreign(**attributes):
    return around(lambda x: jax.ffi.ffi_call("kernel", x)(x, **attributes))


def test_a_foreign_call_is_sliced_unless_it_is_told_the_batch_size():
    assert shapes_seen(foreign(eps=0.1, width=5), (W, X)) == {(4, 5)}
    assert shapes_seen(foreign(entries=np.int64(X.size)), (W, X)) == {X.shape}


WHOLE = {
    "no rows in a result": (lambda x: x * on_host(lambda x: x.sum(0), x[0], x), (W, X)),
    "a table as long as the batch": (lambda x, t: on_host(lambda x, t: x * t[-1], x, x, t), (W, X, X)),
    "a square result": (
        lambda x: x * on_host(np.transpose, x, x).max(),
        (normal(ROWS, 7), normal(ROWS, ROWS)),
    ),
    "an effect": (lambda x: io_callback(lambda x: x, x, x), (W, X)),
    "a size in a parameter": (lambda x: doubled_p.bind(x, rows=ROWS), (W, X)),
}


@pytest.mark.parametrize("name", WHOLE)
def test_what_is_in_doubt_stays_whole(name):
    call, args = WHOLE[name]
    step = around(call)
    assert shapes_seen(step, args) == {args[1].shape}
    assert_same(jax.jit(step)(*args), autofit.apply(step, SPLIT)(*args))


def test_batch_axes_settle_a_doubt():
    seen = []
    step = around(lambda x, y: on_host(lambda x, y: seen.append(y.shape) or x - y, x, x, y))
    got = jax.block_until_ready(autofit.apply(step, SPLIT, batch_axes=(None, 0, 0))(W, X, 2 * X))
    assert set(seen) == {(4, 5)}
    assert_same(jax.jit(step)(W, X, 2 * X), got)


def test_the_word_does_not_cover_the_tokens_of_one_example():
    step = gradient(lambda w, x: (x @ w) * on_host(lambda x: x.cumsum(1), x, x)[..., :1])
    assert shapes_seen(step, (W, X[None])) == {X[None].shape}


def test_a_refusal_offers_the_word_and_does_not_blame_the_examples():
    def model(w, x):
        x = x @ w
        for _ in range(6):
            sums = jax.lax.stop_gradient(x.sum(1, keepdims=True))
            x = jnp.tanh(x + on_host(np.sin, sums, sums)) @ w.T @ w
        return x

    step = gradient(model)
    with pytest.raises(CannotSplitError) as caught:
        autofit.apply(lambda x: on_host(np.sin, x, x), Plan(SLICES))(X)
    assert "test_independent_rows.py:" in str(caught.value)
    assert "480 B" in str(caught.value) and "independent_rows=True" in str(caught.value)

    with pytest.raises(
        CannotSplitError, match=r"`pure_callback` at .* independent_rows=True.* times"
    ) as caught:
        rewrite(graph.trace(step, W, X), Plan(SLICES))
    assert "links the examples" not in str(caught.value)


def test_a_split_that_saves_little_says_why_once(caplog):
    step, args = gradient(lambda w, x: sine(x @ w) ** 2), (normal(5, 256), normal(1200, 5))
    whole, sliced = autofit.apply(step, Plan(8)), autofit.apply(step, Plan(8), independent_rows=True)
    whole(*args), whole(*args), sliced(*args)
    (warning,) = (r.getMessage() for r in caplog.records if "is estimated to" in r.getMessage())
    assert "`pure_callback` at" in warning and "3.5 MiB" in warning and "independent_rows=True" in warning
    assert compiled_bytes(sliced, *args) < compiled_bytes(whole, *args) / 4


def test_the_word_is_true_or_false():
    for make in (Plan, autofit.fit_memory):
        with pytest.raises(autofit.InputError, match="True or False"):
            make(independent_rows="yes")


CONFIG = """
import jax
import jax.numpy as jnp
import numpy as np

budget, batch_size = "2MiB", 2000


def on_host(h):
    h = np.asarray(h)
    return h - h.mean(AXIS, keepdims=True)


@jax.jit
def train_step(w, x):
    h = jnp.tanh(x @ w)
    return x.T @ jnp.sin(jax.pure_callback(on_host, h, h))


def example_args(batch_size):
    normal = lambda *shape: np.float32(np.random.default_rng(0).normal(size=shape))
    return normal(5, 256), normal(batch_size, 5)
"""


@pytest.mark.parametrize(("axis", "code"), [(1, 0), (0, 1)])
def test_check_tests_the_word(tmp_path, command, axis, code):
    (config := tmp_path / "config.py").write_text(CONFIG.replace("AXIS", str(axis)))
    refused, _, err = command("search", config)
    assert refused == 3 and "`pure_callback` at" in err and "pass --independent-rows" in err
    assert "links the examples" not in err

    result = json.loads(command("search", config, "--independent-rows", "--json")[1])
    tuned = runpy.run_path(result["output"])
    assert tuned["plan"] == Plan.from_dict(result["plan"]) and tuned["plan"].independent_rows
    for flags in ([], ["--microbatches", 1, "--independent-rows"]):
        found, out, _ = command("check", config, *flags)
        assert found == code and ("independent_rows does not hold" in out) == bool(code)
        assert "config.py:17" in out
