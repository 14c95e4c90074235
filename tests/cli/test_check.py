"""`autofit check` passes sound plans, and fails rewrites that are made faulty on purpose."""

import jax
import jax.numpy as jnp
import pytest

import autofit
from autofit import Plan
from autofit.api import _compare

POOLING = """
import jax
import jax.numpy as jnp
import numpy as np

batch_size = 1024


def features(p, x):
    return (x @ p["w"]) * p["scale"] + 0.3 * p["scale"]


@jax.jit
def train_step(p, x):
    return jax.grad(lambda p: features(p, x).max(0).sum())(p)


def example_args(batch_size):
    normal = lambda *shape: np.float32(np.random.default_rng(0).normal(size=shape))
    return {"w": normal(16, 64) / 4, "scale": 1 + normal(64) / 10}, normal(batch_size, 16)
"""
ADAM = """
import optax

optimizer, gradient, weights = optax.adam(1e-2), train_step, example_args


def train_step(p, state, x):
    updates, state = optimizer.update(gradient(p, x), state)
    return optax.apply_updates(p, updates), state


def example_args(batch_size):
    p, x = weights(batch_size)
    return p, optimizer.init(p), x
"""
ON_A_TIE = """
import jax.numpy as jnp


def train_step(x):
    return 2.0 + (x[0] >= {threshold})


def example_args(batch_size):
    return (1.5 + jnp.arange(batch_size) / 7,)
"""


@pytest.fixture
def check(tmp_path, command, monkeypatch):
    """Checks a config's text. `faulty(step, *args)` takes the place of the rewritten step."""
    monkeypatch.setattr(_compare, "_CHEAP_SECONDS", 1000)  # So that a busy machine picks the same sizes.

    def run(text, *flags, faulty=None):
        def apply(step, plan, **_):
            untouched = autofit.apply(step, Plan())
            return untouched if plan == Plan() else lambda *args: faulty(untouched, *args)

        if faulty:
            monkeypatch.setattr(_compare, "on_trial", apply)
        (tmp_path / "config.py").write_text(text)
        return command("check", tmp_path / "config.py", "--microbatches", 4, *flags)[:2]

    return run


def missing_the_maximum(value):
    """As when a maximum is compared with another copy of its operand, which differs only if it is large."""

    def faulty(step, p, x):
        grads = step(p, x)
        return grads if len(x) < 256 else {**grads, "w": grads["w"].at[:, 0].set(value)}

    return faulty


@pytest.mark.parametrize("flags", [(), ("--bf16",), ("--microbatches", 3, "--remat", "blocks")])
def test_check_passes_a_sound_plan(config, command, flags):
    code, out, _ = command("check", config, *flags)
    assert code == 0 and "output[0]['layer_5']" in out and "All 7 outputs" in out


def test_check_fails_a_plan_that_changes_results(config, command, monkeypatch):
    command("search", config)

    def skewed(step, plan, **_):
        applied = autofit.apply(step, plan)
        return applied if plan == Plan() else lambda *args: jax.tree.map(lambda x: 1.01 * x, applied(*args))

    monkeypatch.setattr(_compare, "on_trial", skewed)
    code, out, _ = command("check", config.parent / "config_tuned.py")
    assert code == 1 and "7 of 7 outputs are not" in out


@pytest.mark.parametrize("value", [0.0, jnp.nan, jnp.inf])
@pytest.mark.parametrize("setting", ["batch_size = 1024", ""])
def test_a_fault_that_needs_many_rows_is_found(check, value, setting):
    code, out = check(POOLING.replace("batch_size = 1024", setting), faulty=missing_the_maximum(value))
    assert code == 1 and "1 of 2 outputs are not" in out
    assert f"batch size 8 and at {1024 if setting else 4096:,}" in out


def test_a_given_batch_size_is_the_only_one(check):
    code, out = check(POOLING, "--batch-size", 16, faulty=missing_the_maximum(0.0))
    assert code == 0 and "batch size 16" in out and "and at" not in out


def test_a_slow_step_is_run_at_one_size(check, monkeypatch):
    monkeypatch.setattr(_compare, "_CHEAP_SECONDS", 1e-9)
    code, out = check(POOLING, faulty=lambda step, *args: step(*args))
    assert code == 0 and "batch size 8" in out and "and at" not in out


def test_the_larger_size_stays_cheap(check, monkeypatch):
    monkeypatch.setattr(_compare, "_CHEAP_BYTES", 2**16)
    sizes = set()
    code, _ = check(POOLING, faulty=lambda step, p, x: sizes.add(len(x)) or step(p, x))
    assert code == 0 and min(sizes) == 8 < max(sizes) <= 64


def test_noise_does_not_excuse_a_nan_in_a_narrow_type(check):
    narrow = POOLING.replace("np.float32(", "jnp.bfloat16(")
    code, out = check(narrow, faulty=missing_the_maximum(jnp.nan))
    assert code == 1 and "inf" in out


def test_a_sound_plan_passes_with_adam_and_relu(check):
    relu = POOLING.replace("features(p, x).max(0).sum()", "jax.nn.relu(features(p, x)).mean()")
    code, out = check(relu + ADAM)
    assert code == 0 and "All 7 outputs" in out and "and at 1,024" in out


@pytest.mark.parametrize("threshold, expected", [("1.5 - 3e-7", 0), ("1.499", 1)])
def test_only_a_near_tie_may_fall_on_its_other_side(check, threshold, expected):
    code, _ = check(ON_A_TIE.format(threshold=threshold), faulty=lambda step, x: step(0 * x))
    assert code == expected


@pytest.mark.parametrize("result", ["x * jnp.nan", "jnp.sin(1e8 * x)"])
def test_an_output_that_could_not_fail_is_marked(check, result):
    text = ON_A_TIE.replace("2.0 + (x[0] >= {threshold})", f"2 * x, 3 * x, {result}")
    code, out = check(text, faulty=lambda step, x: step(x))
    assert code == 0 and "the 1 marked weak" in out


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        ("None", "no array"),
        ("x * jnp.nan, jnp.int32(1)", "weak"),
        ("x * jnp.inf, 2 * x[:2]", "weak"),
        ("jnp.sin(1e8 * x)", "weak"),
        ("0 * x", "weak"),
        ("x - 1e-7 * x, x.sum()", "weak"),
    ],
)
def test_a_check_whose_outputs_could_not_fail_is_inconclusive(check, result, reason):
    text = ON_A_TIE.replace("2.0 + (x[0] >= {threshold})", result)
    code, out = check(text, "--batch-size", 8, faulty=lambda step, x: step(x))
    assert code == 4 and reason in out.partition("Inconclusive")[2]


@pytest.mark.parametrize("fill", ["zeros", "ones"])
def test_a_batch_of_like_rows_is_inconclusive(check, fill):
    text = POOLING.replace(".max(0)", "")
    code, out = check(
        text.replace("normal(batch_size, 16)", f"jnp.{fill}((batch_size, 16))"), "--batch-size", 8
    )
    assert code == 4 and "Every example in the batch is the same" in out


@pytest.mark.parametrize("flags", [("--remat", "blocks"), ("--bf16",)])
def test_a_plan_that_changes_nothing_is_inconclusive(tmp_path, command, flags):
    (config := tmp_path / "config.py").write_text(
        "batch_size = 8" + ON_A_TIE.replace("(x[0] >= {threshold})", "x")
    )
    code, out, _ = command("check", config, *flags)
    assert code == 4 and "leaves the step as it is" in out
    code, out, _ = command("check", config, "--budget", "1GiB")
    assert code == 0 and "no rewrite that could be wrong" in out


def test_noise_leaves_labels_alone(check):
    text = ON_A_TIE.replace("2.0 + (x[0] >= {threshold})", "jnp.floor(x)")
    code, _ = check(text.replace("1.5 +", "0.0 +").replace(" / 7", ""), faulty=lambda step, x: step(x) + 1)
    assert code == 1
