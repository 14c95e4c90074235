"""Budgets and advice against XLA's pools, and the program that a job's processes run."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import needs
from layered import ADAMW, arguments, step_of

import autofit
from autofit import Plan, targets
from autofit._base.units import Budget, GiB, MiB
from autofit.planner import Peers

H100 = targets.resolve("h100")
LIMIT, PINS_AT_ONCE = targets.HOST_LIMIT_VARIABLE, "XLA_PJRT_GPU_HOST_MEMORY_PREALLOCATE"


def growing_pool_holds(blocks, limit):
    """XLA's allocator with growth allowed: the best fit among its regions, or else a new one."""
    gaps, region = [], 2 * MiB
    for block in blocks:
        if block > max(gaps, default=0):
            is_enough = block <= region
            while region < block:
                region *= 2
            gaps.append(min(region, limit))
            limit -= gaps[-1]
            region *= 2 if is_enough else 1
        if not (roomy := [gap for gap in gaps if gap >= block]):
            return False
        gaps[gaps.index(min(roomy))] -= block
    return True


def random_blocks(total):
    """Ways to cut `total` into state of a few sizes, and then one block of temporaries."""
    rng = np.random.default_rng(0)
    for _ in range(500):
        state = rng.choice(rng.lognormal(sigma=2, size=3), size=rng.integers(1, 40))
        shares = np.append(state, state.sum() * rng.lognormal())
        yield (total * shares / shares.sum()).astype(int).tolist()


@pytest.mark.parametrize("gibibytes", [40, 100, 473, 700])
def test_a_growing_pool_of_the_advised_limit_holds_what_is_needed(gibibytes):
    needed = gibibytes * GiB
    limit = int(re.search(rf"{LIMIT}=(\d+)", targets.pinning_advice(H100, needed))[1]) * GiB
    assert all(growing_pool_holds(blocks, limit) for blocks in random_blocks(needed))
    assert not all(growing_pool_holds(blocks, needed) for blocks in random_blocks(needed))


@pytest.mark.parametrize("preallocated", ["false", "true"])
def test_following_the_advice_allows_what_is_needed(monkeypatch, preallocated):
    monkeypatch.setenv(PINS_AT_ONCE, preallocated)
    monkeypatch.setenv(LIMIT, targets.pinning_environment(H100, 400 * GiB, 4)[LIMIT])
    assert targets.host_allowance(H100, Budget(), 4) == 400 * GiB
    assert not targets.pinning_advice(H100, 400 * GiB, 4)


def test_what_a_gpu_may_pin(monkeypatch):
    much, attached = Budget(bytes=500 * GiB), dataclasses.replace(H100, attached=True)
    assert targets.host_allowance(H100, Budget()) == targets.host_allowance(attached, much) == 32 * GiB
    assert targets.host_allowance(H100, much) == 500 * GiB
    monkeypatch.setenv(LIMIT, "1TB")
    assert targets.pinned_limit() == 64 * GiB
    monkeypatch.setenv(PINS_AT_ONCE, "true")
    assert targets.host_allowance(H100, Budget()) == 16 * GiB


def test_each_gpu_of_a_process_has_a_pinned_pool():
    target = targets.resolve("h100:16")
    assert [targets.host_allowance(target, Budget(), n) // GiB for n in (1, 8, 16)] == [32, 256, 256]
    assert not targets.pinning_advice(target, 160 * GiB, 8) and targets.pinning_advice(target, 160 * GiB, 1)


@pytest.mark.slow
def test_a_plan_has_the_pools_of_the_gpus_that_it_uses():
    needs("h100:4")
    args = arguments(ADAMW, depth=4, width=128, hidden=512)
    state = sum(x.nbytes for x in jax.tree.leaves(args[:2]))
    for budget, pools in (("1GiB", 1), (state, 4)):
        fit = autofit.fit_memory(budget, target="h100:4", placement="allow-shard")
        assert fit(step_of(ADAMW)).tune(*args).host_budget_bytes == pools * 32 * GiB


@pytest.mark.parametrize("budget", [Budget(), Budget(fraction=0.9), Budget(bytes=50 * GiB)])
@pytest.mark.parametrize("card", ["h100", "a100-40gb", "h200"])
def test_a_pool_that_is_not_preallocated_holds_the_budget(monkeypatch, card, budget):
    whole = targets.usable(targets.resolve(card), budget)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    allowance = targets.usable(targets.resolve(card), budget)
    assert all(growing_pool_holds(blocks, allowance.pool_bytes) for blocks in random_blocks(allowance.bytes))
    assert allowance.last_resort_bytes == whole.last_resort_bytes  # So a step that ran is not refused.
    assert (allowance.bytes < whole.bytes) == ("PREALLOCATE" in "".join(allowance.notes))
    monkeypatch.setenv("XLA_PYTHON_CLIENT_ALLOCATOR", "cuda_async")  # It has no regions.
    assert targets.usable(targets.resolve(card), budget) == whole


def test_the_processes_of_a_gpu_job_run_a_program_that_they_tuned_together(monkeypatch):
    needs("h100")
    monkeypatch.setattr(Peers, "processes", property(lambda _: 2, lambda *_: None), raising=False)
    compiled, compile_it = [], jax.stages.Lowered.compile

    def recorded(lowered, *args, **kwargs):
        compiled.append(lowered._lowering)
        return compile_it(lowered, *args, **kwargs)

    monkeypatch.setattr(jax.stages.Lowered, "compile", recorded)
    step, x = autofit.fit_memory(target="h100")(jax.jit(jnp.sin)), jnp.ones(8)
    assert step.tune(x).plan == Plan()
    shares = [dict(each._compiler_options_kvs).get("xla_gpu_shard_autotuning", True) for each in compiled]
    assert shares == [False, True] and step.lower(x)._lowering is compiled[-1]
