import dataclasses
import json
import pickle

import pytest

from autofit import InputError, Plan
from autofit.rewrite import TECHNIQUES, Stage


def test_a_plan_survives_json_and_its_repr():
    plan = Plan(4, 0.25, True, (("batch['x']", 1),))
    assert Plan.from_dict(json.loads(json.dumps(plan.to_dict()))) == plan
    assert eval(repr(plan)) == plan
    assert plan.describe() == "4 microbatches + activations recomputed down to 25% + bf16"


def test_format_1_opens():
    stored = {
        "format_version": 1,
        "microbatches": 2,
        "remat": "blocks",
        "bf16": False,
        "batch_axes": [["x", 0]],
    }
    assert Plan.from_dict(stored) == Plan(2, "blocks", False, (("x", 0),))


@pytest.mark.parametrize("stored", [{"format_version": 2}, {"format_version": 1, "quantize": True}])
def test_a_plan_from_a_later_release_is_not_half_read(stored):
    with pytest.raises(InputError, match="Upgrade autofit"):
        Plan.from_dict(stored)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"microbatches": 0}, "from 1 up"),
        ({"microbatches": 2.5}, "whole number"),
        ({"remat": "dot_saveable"}, "Did you mean 'dots_saveable'"),
        ({"remat": 1.5}, "at most 1"),
        ({"remat": True}, "such as 'blocks'"),
        ({"microbatchs": 2}, "Did you mean 'microbatches'"),
        ({"bf16": "yes"}, "True or False"),
        ({"batch_axes": (0,)}, "pairs"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(InputError, match=message):
        Plan(**settings)


def test_a_plan_is_a_plain_dataclass():
    plan = Plan(2, 0.5, tiles={"loss": 4}, shard="batch", offload={"weights": 0.5}, skip_masked=False)
    assert Plan(**dataclasses.asdict(plan)) == pickle.loads(pickle.dumps(plan)) == plan
    assert dataclasses.replace(plan, microbatches=1).tiles == (("loss", 4),)


def test_each_setting_has_one_technique_and_each_technique_one_stage():
    owned = [name for technique in TECHNIQUES for name in technique.settings]
    assert sorted(owned) == sorted(field.name for field in dataclasses.fields(Plan))
    assert [technique.stage for technique in TECHNIQUES] == list(Stage)
