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
    assert (plan.to_dict(), repr(plan)) == (entry["stored"], entry["repr"])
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


@pytest.fixture
def tuned(config):
    autofit.search(config, batch_size=8, output=config.parent / "tuned.py")
    return config.parent / "tuned.py"


def test_a_search_refuses_to_start_over_an_edit(config, tuned):
    text, released = tuned.read_text(), (RELEASED / "bf16_tuned.py").read_text()
    assert str(config.parent) not in text
    source = config.read_text()
    config.write_text("raise SystemExit('The search has started.')")
    edits = text + "rate = 1\n", text.replace("batch_size = 8", "batch_size = 9"), text.rpartition("#")[0]
    for edited in (*edits, released):
        tuned.write_text(edited)
        with pytest.raises(autofit.InputError, match=r"edited.*--force"):
            autofit.search(config, batch_size=8, output=tuned)
        assert tuned.read_text() == edited
    config.write_text(source)
    autofit.search(config, batch_size=8, output=tuned, force=True)
    assert tuned.read_text() == text


def test_other_line_endings_are_no_edit(config, tuned):
    text = tuned.read_text()
    tuned.write_bytes(text.rstrip().replace("\n", "\r\n").encode("utf-8-sig"))
    autofit.search(config, batch_size=8, output=tuned)
    assert tuned.read_bytes() == text.encode()


def test_every_mistyped_setting_is_an_input_error(config):
    good = {
        "format_version": 1,
        "config": "config.py",
        "batch_size": 8,
        "plan": Plan(),
        "fingerprint": "f00d",
    }
    optional = "searched_at donate maximized config_args budget target precision reserve batch_axes budgte"
    names = [*good, *optional.split(), "mem_fraction", "independent_rows", "placement", "host_budget"]
    mistakes = [good | {name: value} for name in names for value in (-1.5, [1.5], {"a": "b"})]
    mistakes += [{k: v for k, v in good.items() if k != name} for name in good]
    for settings in mistakes:
        with pytest.raises(autofit.InputError):
            step, example_args = autofit.load_tuned(config.parent / "tuned.py", **settings)
            step(*example_args(8))
    with pytest.raises(autofit.InputError, match=r"tuned\.py.*Did you mean 'budget'"):
        autofit.load_tuned(config.parent / "tuned.py", **good, budgte="4MiB")
