"""Arguments are counted as the device holds them, in floors, estimates and compiled figures."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import needs

import autofit
from autofit import _compat as compat
from autofit._base.units import MiB

SQUARE = (512, 512)  # 1 MiB of float32.


def tuned(step, *args, **options):
    return autofit.fit_memory(budget="64MiB")(jax.jit(step, **options)).tune(*args)


@pytest.mark.parametrize("name", ["int2", "uint4", "float4_e2m1fn", "float8_e4m3fn", "bool", "complex64"])
def test_an_array_takes_what_the_compiler_says(name):
    x = jax.ShapeDtypeStruct((3, 5), getattr(jnp, name))
    memory = jax.jit(lambda x: x).lower(x).compile().memory_analysis()
    assert compat.array_bytes(x.shape, x.dtype) == memory.argument_size_in_bytes


@pytest.mark.parametrize("target", ["cpu", "h100"])
def test_four_bit_weights_fit_in_less_than_a_byte_each(target):
    needs(target)
    weights = jax.ShapeDtypeStruct((8, MiB), jnp.int4)
    step = autofit.fit_memory(budget="5MiB", target=target)(jax.jit(lambda w: w[:, :8].astype(jnp.float32)))
    assert 4 * MiB <= step.tune(weights).peak_bytes < 5 * MiB


def test_unread_arguments_alone_can_be_over_the_budget():
    step = autofit.fit_memory(budget="2MiB")(jax.jit(lambda x, unread: x.sum()))
    with pytest.raises(autofit.DoesNotFitError, match="argument unread") as refusal:
        step.tune(jnp.ones(8), jnp.ones((3, *SQUARE)))
    assert refusal.value.least_bytes >= 3 * MiB


@pytest.mark.parametrize(
    ("unread", "options", "mebibytes"),
    [
        (lambda x: [x + 1], {}, 3),
        (lambda x: [jax.ShapeDtypeStruct(SQUARE, x.dtype)] * 2, {}, 4),
        (lambda x: [x + 1], {"donate_argnums": 1}, 3),
        (lambda x: [x + 1], {"donate_argnums": 1, "keep_unused": True}, 2),
        (lambda x: [x], {}, 2),
        (lambda x: [x + 1] * 2, {}, 3),
        (lambda x: [np.asarray(x)], {}, 2),
        (lambda x: [np.asarray(x)], {"keep_unused": True}, 3),
    ],
    ids=["array", "types", "donated", "reused", "also read", "twice", "numpy", "numpy kept"],
)
def test_an_unread_argument_counts_where_it_takes_memory(unread, options, mebibytes):
    x = jnp.ones(SQUARE)
    report = tuned(lambda x, unread: x + 1, x, unread(x), **options)
    assert report.peak_bytes // MiB == report.probes[-1].model_bytes // MiB == mebibytes


def test_an_unread_argument_on_the_host_counts_there():
    x = jnp.ones(SQUARE)
    report = tuned(lambda x, unread: x + 1, x, jax.device_put(x, x.sharding.with_memory_kind("pinned_host")))
    assert (report.peak_bytes // MiB, report.host_bytes) == (2, MiB)
