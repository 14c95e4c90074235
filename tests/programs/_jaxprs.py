"""Reading what a plan did from the jaxpr that autofit hands to the compiler."""

import contextlib
import math
from unittest import mock

import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from autofit.rewrite.attention import BACKWARD, FORWARD
from programs._program import VOCABULARY, WEIGHTS

CHANGES = ("split", "bf16", "remat", "tiles", "in place", "offload", "fused", "table")
_PRODUCTS = {"dot_general", "conv_general_dilated"}
_SUMS = {"reduce_sum", "cumsum", "scatter-add", "psum", "psum_invariant"}
_MOVING = {"reshape", "squeeze", "transpose", "broadcast_in_dim", "copy", "empty", "empty2", "concatenate"}
_MOVING |= {
    "slice",
    "dynamic_slice",
    "dynamic_update_slice",
    "convert_element_type",
    "optimization_barrier",
    "device_put",
}


@contextlib.contextmanager
def lowered_jaxprs():
    """Collects the jaxpr of each `jax.jit` that is lowered ahead of time."""
    jaxprs, lower = [], jax.stages.Traced.lower

    def recording(traced, *args, **kwargs):
        jaxprs.append(traced.jaxpr.jaxpr)
        return lower(traced, *args, **kwargs)

    with mock.patch.object(jax.stages.Traced, "lower", recording):
        yield jaxprs


def _equations(jaxpr, runs=1):
    """Every equation at any depth, with how often it runs."""
    for eqn in jaxpr.eqns:
        yield eqn, runs
        for inner in jaxprs_in_params(eqn.params):
            yield from _equations(inner, runs * eqn.params.get("length", 1))


def _arithmetic(jaxpr):
    for eqn, runs in _equations(jaxpr):
        if eqn.primitive.name not in _MOVING and not any(True for _ in jaxprs_in_params(eqn.params)):
            yield eqn, runs


def _work(jaxpr):
    """How many elements are computed, dead code aside."""
    live, _ = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return sum(runs * math.prod(_shape(v)) for eqn, runs in _arithmetic(live) for v in eqn.outvars)


def _shape(v):
    return getattr(v.aval, "shape", ())


def _is_bf16(v):
    return getattr(v.aval, "dtype", None) == jnp.bfloat16


def _bf16_values(jaxpr):
    return sum(_is_bf16(v) for eqn, _ in _equations(jaxpr) for v in eqn.outvars)


def _has_tiles(jaxpr):
    """A band of attention may be a tile by itself, with no loop."""
    return any("autofit_tiles" in str(eqn.source_info.name_stack) for eqn, _ in _equations(jaxpr))


def _is_on_host(v):
    return getattr(v.aval, "memory_space", None) is jax.memory.Space.Host


def _written(jaxpr):
    return (_shape(e.invars[0]) for e, _ in _equations(jaxpr) if e.primitive.name == "dynamic_update_slice")


def _updates_a_stack(jaxpr):
    """Whether one of the layers' matrices is written into their stack."""
    return any(shape == (WEIGHTS, shape[-1], shape[-1]) for shape in _written(jaxpr))


def _computes_on(jaxpr, rows):
    return any(rows in _shape(v) for eqn, _ in _arithmetic(jaxpr) for v in eqn.outvars)


def changes(untouched, without_remat, rewritten, slice_rows) -> set[str]:
    """Which of `CHANGES` set `rewritten` apart. Remat is judged against the same plan without it."""
    done = (
        _computes_on(without_remat, slice_rows) and not _computes_on(untouched, slice_rows),
        without_remat is not untouched and _bf16_values(without_remat) > _bf16_values(untouched),
        rewritten is not without_remat and _work(rewritten) > _work(without_remat),
        _has_tiles(rewritten),
        _updates_a_stack(without_remat) and not _updates_a_stack(untouched),
        any(map(_is_on_host, (v for eqn, _ in _equations(rewritten) for v in (*eqn.invars, *eqn.outvars)))),
        any(eqn.primitive.name == FORWARD for eqn, _ in _equations(rewritten)),
        any(shape[0] == VOCABULARY for shape in _written(rewritten)),
    )
    return {name for name, happened in zip(CHANGES, done, strict=True) if happened}


def _narrow_sums(jaxpr):
    """The narrow types that it adds up in: along an axis, over devices, by scattering or in a carry."""
    found = set()
    for eqn, _ in _equations(jaxpr):
        sums = eqn.outvars if eqn.primitive.name in _SUMS else []
        if eqn.primitive.name in ("scan", "while"):
            sums = [v for body in jaxprs_in_params(eqn.params) for v in _running_sums(body)]
        found.update(v.aval.dtype for v in sums if jnp.issubdtype(v.aval.dtype, jnp.floating))
    return {dtype for dtype in found if dtype.itemsize < 4}


def _running_sums(body):
    """The results of a loop's body that are one of its inputs with terms added."""
    sums = set(map(id, body.invars))
    for eqn in body.eqns:
        if eqn.primitive.name in ("add", "add_any") and not sums.isdisjoint(map(id, eqn.invars)):
            sums.update(map(id, eqn.outvars))
    sums.difference_update(map(id, body.invars))
    return [v for v in body.outvars if id(v) in sums]


def assert_no_sum_is_narrower(untouched, rewritten):
    """A narrow sum of few terms is within the tolerance, so values alone would not show it."""
    added = _narrow_sums(rewritten) - _narrow_sums(untouched)
    assert not added, f"The plan adds up in {added.pop()}, and the untouched step does not."


def assert_only_storage_is_narrow(jaxpr, has_slabs):
    """For a bf16 plan on a float32 step. A slab's rows are padded and masked as they are stored."""
    exempt = (FORWARD, BACKWARD, *(("pad", "select_n") if has_slabs else ()))
    for eqn in (eqn for eqn, _ in _arithmetic(jaxpr) if eqn.primitive.name not in exempt):
        assert not any(map(_is_bf16, eqn.outvars)), f"{eqn.primitive} computes in bf16."
        if eqn.primitive.name in _PRODUCTS and eqn.params["precision"] is not None:
            assert not any(map(_is_bf16, eqn.invars)), "A product with its own precision has bf16 operands."
