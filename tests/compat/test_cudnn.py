"""Steps that call cuDNN's attention, on a machine with no card."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, needs, normal
from jax._src.cudnn import fused_attention_stablehlo as cudnn

import autofit
from autofit import Plan, graph, targets
from autofit import _compat as compat
from autofit.cost import REFERENCE

MIB = 1 << 20
Q, KV = normal(2, 16, 4, 8).astype(jnp.bfloat16), normal(2, 16, 2, 8, seed=1).astype(jnp.bfloat16)
BIAS = normal(1, 4, 16, 16, seed=2).astype(jnp.bfloat16)
LENGTHS = np.int32([16, 5])


def attention_step(implementation="cudnn", **options):
    def loss(q, k, v, *bias):
        out = jax.nn.dot_product_attention(q, k, v, *bias, implementation=implementation, **options)
        return jnp.sin(out.astype(jnp.float32)).sum(), out

    return jax.jit(lambda *args: jax.grad(lambda args: loss(*args), has_aux=True)(args))


def shapes(length=2048, key_heads=8, width=128):
    return [jax.ShapeDtypeStruct((2, length, n, width), jnp.bfloat16) for n in (8, key_heads, key_heads)]


@pytest.mark.parametrize(
    ("bias", "options"),
    [
        ((), {"is_causal": True, "local_window_size": (3, 0), "scale": 0.5}),
        ((BIAS,), {"mask": np.tri(16, k=2, dtype=bool)[None, None]}),
        ((), {"is_causal": True, "query_seq_lengths": LENGTHS, "key_value_seq_lengths": LENGTHS}),
    ],
    ids=["window", "bias and mask", "lengths"],
)
def test_a_dry_run_equals_plain_attention(bias, options):
    args = Q, KV, KV / 2, *bias
    got = autofit.apply(attention_step(**options), Plan(), target="h100")(*args)
    want = attention_step("xla", **options)(*(x.astype(jnp.float32) for x in args))
    one_rounding = float(jnp.finfo(jnp.bfloat16).eps)
    assert_same(want, jax.tree.map(lambda x: x.astype(jnp.float32), got), one_rounding)


def test_a_dry_run_refuses_what_plain_attention_would_get_wrong():
    step = autofit.apply(jax.jit(lambda q: cudnn.dot_product_attention(q, q, q, dropout_rate=0.5)), Plan())
    with pytest.raises(autofit.TargetError, match="dropout"):
        step(Q)


def test_a_step_that_does_without_cudnn_traces_as_under_jit():
    def step(q):
        try:
            return jax.nn.dot_product_attention(q, q, q, implementation="cudnn")
        except (RuntimeError, SystemError):
            return -q

    autofit.apply(attention_step(), Plan()).trace(Q, KV, KV)
    np.testing.assert_array_equal(autofit.apply(jax.jit(step), Plan())(Q), -Q)


def test_the_stand_in_is_sized_with_its_workspace_and_said_to_be_estimated():
    needs("h100")
    args = shapes(key_heads=2, width=256)  # JAX allows this width only if it believes in a recent card.
    report = autofit.fit_memory("1GiB", target="h100")(attention_step(is_causal=True)).tune(*args)
    queries = 2 * np.prod(args[0].shape)
    held = 3 * queries + 4 * queries // 4  # Arguments and results.
    workspace = 2 * queries + 2 * queries
    assert held + workspace < report.peak_bytes < held + workspace + 2 * queries
    assert any("workspace is estimated" in note for note in report.notes)
    with compat.assuming_cudnn():
        assert REFERENCE.profile(graph.trace(attention_step(), *args)).peak > workspace


def test_a_stand_in_cannot_be_run():
    needs("h100")
    lowered = autofit.apply(attention_step(), Plan(), target="h100").lower(Q, KV, KV)
    assert lowered.as_text().count(compat.STAND_IN) == 2 and "__cudnn" not in lowered.as_text()
    with pytest.raises(autofit.TargetError, match="measured but not run"):
        lowered.compile()(Q, KV, KV)
    here = autofit.apply(attention_step(), Plan()).lower(Q, KV, KV)
    assert compat.STAND_IN not in here.as_text() and here.compile()(Q, KV, KV)[1].shape == Q.shape


def test_any_other_gpu_gets_the_real_kernel():
    needs("h100")
    step = attention_step()
    autofit.apply(step, Plan(), target="h100").lower(Q, KV, KV)
    text = step.trace(Q, KV, KV).lower(lowering_platforms=("cuda",)).as_text()
    assert "__cudnn$fmha" in text and compat.STAND_IN not in text


def test_a_sharded_batch_shards_the_stand_in():
    needs("h100")

    def peak(sharding, target):
        args = [spec.update(sharding=sharding) for spec in shapes()]
        return autofit.fit_memory("1GiB", target=target)(attention_step()).tune(*args).peak_bytes

    by_rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "rows"), jax.P("rows"))
    assert peak(by_rows, "h100:2") <= peak(None, "h100") / 2 + 2 * MIB


def test_a_sharded_stand_in_can_be_measured_apart():
    needs("h100")
    by_rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "rows"), jax.P("rows"))
    args = [spec.update(sharding=by_rows) for spec in shapes()]
    lowered = autofit.apply(attention_step(), Plan(), target="h100:2").lower(*args)
    assert targets.measure_apart(lowered, targets.resolve("h100:2"))[0] == targets.measure(lowered)[0]


CONFIG = """
import jax, jax.numpy as jnp

def model(w, x):
    q = (x @ w).astype(jnp.bfloat16)
    return jax.nn.dot_product_attention(q, q, q, implementation="cudnn").astype(jnp.float32)

train_step = jax.jit(jax.grad(lambda w, x: jnp.sin(model(w, x)).sum()))

def example_args(batch_size):
    w, x = jnp.eye(8), jax.random.normal(jax.random.key(0), (batch_size, 16, 2, 8))
    return w, model(w, x)  # As Flax's `init` does, this runs the model.
"""


def test_a_config_whose_arguments_call_cudnn_can_be_checked(command, tmp_path):
    (tmp_path / "config.py").write_text(CONFIG)
    code, out, err = command("check", tmp_path / "config.py", "--microbatches", 2, "--batch-size", 2)
    assert code == 0, out + err
