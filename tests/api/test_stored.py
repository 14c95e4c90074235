"""What earlier releases wrote still opens, whole. The files in `released/` are format 1, as it wrote them."""

import dataclasses
import json
import pathlib
import runpy

import pytest
from helpers import assert_same

import autofit
from autofit import Plan

RELEASED = pathlib.Path(__file__).parents[1] / "released"


@pytest.mark.parametrize("entry", json.loads((RELEASED / "plans.json").read_text()), ids=lambda e: e["repr"])
def test_a_stored_plan(entry):
    plan = Plan.from_dict(entry["stored"])
    assert (plan.to_dict(), repr(plan), plan.describe()) == (
        entry["stored"],
        entry["repr"],
        entry["described"],
    )
    assert plan == dataclasses.replace(plan) == Plan(**dataclasses.asdict(plan))


@pytest.mark.parametrize("name", ["donating", "largest", "bf16"])
def test_a_tuned_config_keeps_its_plan_and_settings(name):
    tuned, plain = (runpy.run_path(str(RELEASED / file)) for file in (f"{name}_tuned.py", "config.py"))
    args = tuned["example_args"](tuned["batch_size"])
    report = tuned["train_step"].tune(*args)
    assert report.plan == tuned["plan"] != Plan()
    assert report.peak_bytes <= report.budget_bytes == {"donating": 3, "largest": 4, "bf16": 2}[name] * 2**20
    assert_same(plain["train_step"](*args), tuned["train_step"](*args), 0.02 if name == "bf16" else 2e-5)
    assert args[0]["layer_0"].is_deleted() == (name == "donating")


def test_a_plan_keeps_the_device_that_its_remat_was_solved_for(config):
    plan = autofit.search(config, batch_size="max").plan
    assert plan.remat_for[0] == "cpu"
    assert plan == Plan.from_dict(json.loads(json.dumps(plan.to_dict()))) == eval(repr(plan))
    with pytest.raises(autofit.InputError, match="remat_for is a platform"):
        plan.replace(remat_for=("cpu", 0))
