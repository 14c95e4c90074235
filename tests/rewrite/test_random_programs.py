"""Generated steps under generated plans, against the untouched step. Also, that this can fail."""

import itertools

import jax
import jax.numpy as jnp
import programs
import pytest
from programs import Layer, Outcome, Program
from programs._jaxprs import assert_no_sum_is_narrower

import autofit
from autofit import Plan

SPLIT = Plan(microbatches=3)


@pytest.fixture
def sabotage(monkeypatch):
    """Makes `autofit.apply` pass each float result through a function."""
    apply = autofit.apply

    def install(change):
        def faulty_apply(step, plan):
            def faulty(*args):
                return jax.tree.map(lambda x: change(x) if x.dtype == jnp.float32 else x, applied(*args))

            applied = apply(step, plan)
            faulty.lower = applied.lower
            return faulty

        monkeypatch.setattr(autofit, "apply", faulty_apply)

    return install


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.slow
def test_a_random_plan_keeps_its_promise(seed):
    programs.check(*programs.draw(seed))


@pytest.mark.slow
def test_every_combination_of_rewrites_happens_and_keeps_its_promise():
    layers = (Layer("dense"), Layer("skip", 0, (Layer("custom_vjp", 1),)), Layer("softmax", 2)) * 3
    plans = [Plan(*settings) for settings in itertools.product((1, 3), (None, "max"), (False, True))][1:]
    for plan, outcome in zip(plans, programs.check(Program(layers, "masked", "scheduled"), plans)):
        asked = {"split": plan.microbatches > 1, "remat": plan.remat is not None, "bf16": plan.bf16}
        assert {name: name in outcome.changes for name in asked} == asked
        assert not outcome.excuses


def test_tiles_happen_and_keep_their_promise():
    (outcome,) = programs.check(Program((Layer("wide maximum"),)), [Plan(tiles={"hidden layers": 3})])
    assert outcome == Outcome(changes={"tiles"})


@pytest.mark.parametrize("name", ["fusable packed", "unfusable dropout"])
def test_attention_is_fused_and_its_look_alike_is_not(name):
    (outcome,) = programs.check(Program((Layer(name),)), [Plan(bf16=True, kernels=True)])
    assert ("fused" in outcome.changes) == name.startswith("fusable") and not outcome.excuses


def test_a_loops_float32_sum_does_not_follow_a_cast_into_bfloat16():
    (outcome,) = programs.check(Program((Layer("bf16 recurrence"),)), [Plan(tiles={"hidden layers": 3})])
    assert "tiles" in outcome.changes and not outcome.excuses


def test_a_narrower_sum_is_a_fault_however_short():
    def total(dtype):
        def add_up(xs):
            return jax.lax.scan(lambda total, x: (total + x.astype(dtype), None), dtype(0), xs)[0]

        return jax.make_jaxpr(add_up)(jnp.ones(2)).jaxpr

    with pytest.raises(AssertionError, match="adds up in bfloat16"):
        assert_no_sum_is_narrower(total(jnp.float32), total(jnp.bfloat16))


def test_a_maximum_over_the_batch_keeps_its_gradient():
    (outcome,) = programs.check(Program((Layer("abs"),), "pooled"), [SPLIT])
    assert outcome == Outcome(changes={"split"})


@pytest.mark.parametrize(
    "layer, change",
    [
        ("relu", lambda x: x * 1.0002),
        ("bf16 batch max", lambda x: x.ravel().at[0].set(jnp.nan).reshape(x.shape)),
    ],
)
@pytest.mark.slow
def test_jumps_in_a_program_do_not_excuse_a_wrong_result(sabotage, layer, change):
    sabotage(change)
    with pytest.raises(AssertionError, match="times the tolerance"):
        programs.check(Program((Layer(layer),)), [Plan()])


def test_a_plan_that_is_ignored_counts_as_no_change(monkeypatch):
    apply = autofit.apply
    monkeypatch.setattr(autofit, "apply", lambda step, plan: apply(step, Plan()))
    assert programs.check(Program((Layer("dense"),)), [Plan(3, "max", True)]) == [Outcome()]


@pytest.mark.parametrize(
    "name, outcome",
    [
        ("refused", Outcome(refused=True)),
        ("unchanged", Outcome()),
        *((name, Outcome({"split"}, {name})) for name in programs.EXCUSES),
    ],
)
def test_a_run_fails_if_too_few_plans_were_put_to_the_test(name, outcome):
    most = int(200 * programs.LIMITS[name])
    for count, expected in ((most, []), (most + 1, [name])):
        outcomes = [outcome] * count + [Outcome({"split"})] * (200 - count)
        assert programs.over_limits(programs.tally(outcomes), 200) == expected


def test_state_is_updated_in_place_and_offloaded():
    program = Program((Layer("dense"),), optimizer="measured", stacked=True)
    plans = [Plan(layerwise=True), Plan(offload={"weights": 1}, offload_residuals=1)]
    assert programs.check(program, plans) == [Outcome({"in place"}), Outcome({"in place", "offload"})]


@pytest.mark.slow
def test_a_table_is_updated_in_tiles_beside_layers_under_muon():
    program = Program((Layer("dense"),), optimizer="orthogonal", stacked=True, table="tied")
    (outcome,) = programs.check(program, [Plan(layerwise=True, table_tiles=3)])
    assert outcome.changes >= {"table", "in place"} and not outcome.excuses
