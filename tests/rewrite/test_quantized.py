"""QLoRA with qwix: under any plan, a dequantized weight is held only while its own layer runs."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from helpers import assert_same, count, needs, normal, run
from quantized import gradients, with_qlora

import autofit
from autofit import Plan, graph, targets
from autofit.rewrite import for_backend, rewrite
from autofit.rewrite.remat import dequantized_late

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:qwix")
TILES = Plan(tiles={"hidden layers": 8})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "qtype", "tile_size", "plan"),
    [
        ("unrolled", "int4", 16, TILES),
        ("unrolled", "int8", None, Plan(remat=0.99)),  # XLA makes the floats, in a product of mixed types.
        ("scanned", "nf4", 16, Plan(2)),
        ("checkpointed", "int8", 16, Plan(2)),
    ],
)
def test_the_compiler_holds_a_few_of_twelve_weights(form, qtype, tile_size, plan):
    needs("h100")
    model = nnx.eval_shape(lambda: with_qlora(form, qtype, tile_size, depth=6, width=256, hidden=4096))
    x = normal(1024 if plan.tiles else 8, 256)
    memory, _ = targets.measure(autofit.apply(gradients, plan, target="h100").lower(model, x))
    assert memory.temporaries < (7 if plan.tiles else 3) * 256 * 4096 * 4


def packed_in_bytes(codes, scales):
    """Two weights to a byte, as a table's indices, with no library."""
    indices = jnp.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1)
    return jnp.linspace(-1, 1, 16)[indices] * scales


@pytest.mark.parametrize(("plan", "copies"), [(Plan(2), 4), (Plan(remat=0.99), 2)], ids=str)
def test_each_pass_of_a_loop_makes_its_own_weights(plan, copies):
    def loss(adapters, codes, scales, x):
        def layer(x, w):
            return jnp.tanh(x @ packed_in_bytes(*w[1:]) + w[0]), None

        return jnp.mean(jax.lax.scan(layer, x, (adapters, codes, scales))[0] ** 2)

    codes = jax.random.bits(jax.random.key(0), (6, 64, 32), jnp.uint8)
    args = normal(6, 64), codes, normal(6, 1, 64) / 8, normal(4, 64)
    traced = graph.trace(jax.grad(loss), *args)
    rewritten = for_backend(rewrite(traced, plan), plan, "cpu")
    assert count(rewritten, "gather") == copies * count(traced, "gather")
    assert not any(v.shape == (6, 64, 64) for node in rewritten.walk() for v in node.outputs)
    assert_same(run(traced, *args), run(rewritten, *args))


def test_a_weight_that_is_compared_with_its_own_maximum_stays_one_value():
    def loss(x, codes, scales):
        w = packed_in_bytes(codes, scales)
        return jnp.sum(jnp.tanh(x @ w) @ jnp.where(w == w.max(), 0, w))

    traced = graph.trace(jax.grad(loss), normal(4, 64), jnp.ones((64, 32), jnp.uint8), normal(1, 64))
    nodes = list(rewrite(traced, Plan(2)).walk())
    (compared,), (searched,) = ([n.inputs[0] for n in nodes if n.op == op] for op in ("eq", "reduce_max"))
    assert compared is searched


def test_microbatches_do_not_remake_a_weight_that_meets_its_own_minimum():
    """A second copy, rounded otherwise, would lie below that minimum."""

    def loss(bias, x, codes, scales, zeros):
        w = codes * scales + zeros
        return jnp.tanh(x @ jnp.sqrt(w - w.min(0)) / 64 + bias).mean()

    codes = jax.random.bits(jax.random.key(0), (64, 64), jnp.uint8)
    args = normal(64), normal(8, 64), codes, normal(1, 64) / 77, normal(1, 64, seed=3)
    step = jax.jit(jax.grad(loss))
    rewritten = rewrite(graph.trace(step, *args), Plan(2))
    assert count(rewritten, "tanh") == 2 and count(rewritten, "sqrt") == 1
    assert_same(step(*args), autofit.apply(step, Plan(2))(*args))


def test_a_weight_stays_one_value_if_its_tie_is_decided_outside_its_loop():
    def places_of_maxima(codes, scales):
        def layer(w):
            return (w := packed_in_bytes(*w)), w.max()

        weights, maxima = jax.lax.map(layer, (codes, scales))
        return weights == maxima[:, None, None]

    traced = graph.trace(places_of_maxima, jnp.ones((3, 64, 32), jnp.uint8), normal(3, 1, 64))
    assert count(dequantized_late(traced), "gather") == count(traced, "gather")


@pytest.mark.slow
def test_a_report_names_the_models_lines():
    model = nnx.eval_shape(lambda: with_qlora("unrolled", "nf4", 16, depth=2, width=32, hidden=256))
    text = autofit.fit_memory(gradients).tune(model, normal(64, 32)).explain()
    assert "quantized.py:" in text and "qwix" not in text
