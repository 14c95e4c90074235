"""The verdicts of `scripts/verify_on_device.py`, with made-up measurements in place of its jobs."""

import importlib
import json
import sys
from pathlib import Path
from unittest import mock

import pytest

from autofit._base.units import GiB

SOUND = {
    "plan": "4 microbatches",
    "budget_bytes": 10 * GiB,
    "compiled_bytes": int(9.9 * GiB),
    "real_bytes": 10 * GiB,
    "host_bytes": GiB,
    "gradient_error": 1e-3,
    "output_ratio": 1.0,
    "gradient_ratio": 1.0,
    "compile_only_bytes": 10 * GiB,
    "tolerance": 2e-3,
    "losses": [2.0, 1.5, 1.0],
    "notes": ["Run on t4: 4 microbatches, 1 ms."],
    **dict.fromkeys(
        ("is_rewritten", "kept_its_plan", "state_is_made_in_place", "arguments_are_intact"), True
    ),
}


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    return importlib.import_module("verify_on_device")


@pytest.fixture
def run(script, monkeypatch, tmp_path):
    """Runs sections with `changes` to every step's figures, and returns the exit code and the failures."""

    def run(sections, changes, dies=None):
        def isolated(deadline, job, *args):
            if job.__name__ == "describe":
                return script.Device("Tesla T4", "gpu", "t4", 1, 16 * GiB, "")
            if job.__name__ == dies:
                raise script.JobError("its process ended with code -6")
            if job.__name__ == "available":
                return {"cudnn": "", "mosaic": "tokamax is not installed"}
            if job.__name__ in ("measured", "without_card"):
                return {"cudnn": SOUND | changes}
            names = args[1] if job.__name__ == "forced" else ("fitted", "filled", "retry")
            return {"first": {"compiled_bytes": 12 * GiB}} | dict.fromkeys(names, SOUND | changes)

        monkeypatch.setattr(script, "isolated", isolated)
        monkeypatch.setattr(
            sys, "argv", ["verify_on_device.py", "--output", str(tmp_path / "new"), *sections]
        )
        with mock.patch.dict("os.environ"):
            code = script.main()
        saved = {path.stem: json.loads(path.read_text())["checks"] for path in (tmp_path / "new").iterdir()}
        return code, {
            name: [c for c, passed in checks.items() if not passed] for name, checks in saved.items()
        }

    return run


@pytest.mark.parametrize(
    ("section", "changes", "failed"),
    [
        ("techniques", {"gradient_error": 0.01}, "tiles: the gradient is the untouched step's"),
        ("techniques", {"is_rewritten": False}, "layerwise: the step is rewritten"),
        ("techniques", {"failure": "ValueError"}, "bf16: runs"),
        ("volumes", {"is_rewritten": False}, "slabs: the step is rewritten"),
        ("kernels", {"gradient_ratio": 2.1}, "cudnn: the gradient is about as near float32's as it was"),
        ("kernels", {"compile_only_bytes": 9 * GiB}, "cudnn: the real peak is as compiled with no card"),
        ("placements", {"real_bytes": 11 * GiB}, "state: the real peak is as compiled"),
        ("offload", {"host_bytes": 0}, "the plan uses the host"),
        ("offload", {"losses": [2.0, float("nan")]}, "fitted: the loss falls"),
        ("margin", {"real_bytes": 10 * GiB + 1}, "the real peak is within the budget"),
        ("margin", {"kept_its_plan": False}, "it needs a plan, and no retry"),
        ("retry", {"compiled_bytes": 12 * GiB}, "it takes a tighter plan"),
        ("measure", {"notes": []}, "plans were timed"),
    ],
)
def test_a_broken_promise_fails_its_section(run, section, changes, failed):
    assert run([section], {}) == (0, {section: []})
    code, failures = run([section], changes)
    assert code == 1 and failed in failures[section]


def test_a_section_that_dies_is_saved_and_stops_no_other(run, script):
    assert run([], {}, dies="offloaded") == (
        1,
        {key: [] for key in script.SECTIONS} | {"offload": ["it finishes"]},
    )


def test_an_unknown_section_is_refused(run, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(["margins"], {})
    assert "Choose from: techniques" in capsys.readouterr().err


@pytest.mark.parametrize(("platform", "peak"), [("gpu", 2 * GiB), ("tpu", 9 * GiB)])
def test_a_tpus_peak_includes_what_its_programs_reserve(script, platform, peak):
    stats = {"bytes_in_use": GiB, "peak_bytes_in_use": 2 * GiB, "peak_bytes_reserved": 7 * GiB}
    assert script.jobs.memory_of(mock.Mock(platform=platform, memory_stats=lambda: stats)) == (GiB, peak)
