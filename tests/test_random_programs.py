"""Generated steps under generated plans, against the untouched step."""

import itertools

import programs
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from programs import Layer, Program

from autofit import Plan


@seed(0)
@settings(max_examples=12, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.randoms(use_true_random=True))
def test_a_random_plan_keeps_its_promise(rng):
    programs.check(programs.draw_program(rng), [programs.draw_plan(rng)], compiled=False)


def test_every_combination_of_rewrites_happens_and_keeps_its_promise():
    layers = (
        Layer("dense"),
        Layer("dropout"),
        Layer("skip", 0, (Layer("custom_vjp", 1),)),
        Layer("softmax", 2),
    )
    plans = [Plan(*settings) for settings in itertools.product((1, 3), (None, "max"), (False, True))]
    outcomes = programs.check(Program(layers * 2, "masked", "scheduled", 11), plans)
    for plan, changes in zip(plans, outcomes):
        asked = {"split": plan.microbatches > 1, "remat": plan.remat is not None, "bf16": plan.bf16}
        assert {name: name in changes for name in asked} == asked
