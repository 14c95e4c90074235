"""The verdicts of `scripts/verify_on_device.py`, with made-up measurements in place of its jobs."""

import importlib
import json
import sys
from pathlib import Path
from unittest import mock

import pytest

from autofit import Plan
from autofit._base.units import GiB

SMALL_BUDGET, LARGE_BUDGET = 4 * GiB, 11 * GiB
SMALL_PLAN, LARGE_PLAN = Plan(microbatches=2), Plan(microbatches=16)


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    return importlib.import_module("verify_on_device")


@pytest.mark.parametrize(
    ("small_peak", "large_peak", "offloaded", "failed"),
    [
        (SMALL_BUDGET, LARGE_BUDGET, (0.1, GiB), ["offloaded gradients are equal"]),
        (SMALL_BUDGET, LARGE_BUDGET, (0, 2 * GiB), ["the offloaded step's real peak is as compiled"]),
        (SMALL_BUDGET, LARGE_BUDGET, (0, GiB), []),
        (SMALL_BUDGET + 1, LARGE_BUDGET, (0, GiB), ["real peaks keep to their budgets"]),
        (None, LARGE_BUDGET, (0, GiB), ["real peaks keep to their budgets"]),
        (SMALL_BUDGET, LARGE_BUDGET + 1, (0, GiB), ["its real peak keeps to its budget"]),
        (SMALL_BUDGET, None, (0, GiB), ["its real peak keeps to its budget"]),
    ],
)
def test_a_real_peak_over_the_budget_fails(
    script, monkeypatch, tmp_path, small_peak, large_peak, offloaded, failed
):
    candidates = [
        script.Candidate("untouched", "untouched", None, 8 * GiB, 1.0, 0.0),
        script.Candidate("by hand", "by hand", None, SMALL_BUDGET, 1.0, 0.0),
        script.Candidate("fitted", SMALL_PLAN, "by hand", 3 * GiB, 1.0, 0.0),
    ]
    peaks = {"untouched": 9 * GiB, "by hand": 5 * GiB, SMALL_PLAN: small_peak, LARGE_PLAN: large_peak}
    results = {
        "describe": script.Device("Tesla T4", "gpu", "t4", 16 * GiB, 12 * GiB),
        "compare": candidates,
        "compile_only_bytes": {},
        "overflow_fitted": {"plan": LARGE_PLAN, "budget_bytes": LARGE_BUDGET, "losses": [2.0, 1.0]},
        "overflow_untouched": "RESOURCE_EXHAUSTED",
        "compare_offloaded": {
            "gradient_error": offloaded[0],
            "attached_bytes": GiB,
            "seconds": 2,
            "untouched_seconds": 1,
        },
        "offloaded_peak_bytes": offloaded[1],
    }

    def isolated(deadline, job, *args):
        return peaks[args[1]] if job.__name__ == "real_peak_bytes" else results[job.__name__]

    monkeypatch.setattr(script, "isolated", isolated)
    monkeypatch.setattr(sys, "argv", ["verify_on_device.py", "--output", str(tmp_path / "result.json")])
    with mock.patch.dict("os.environ"):
        assert script.main() == len(failed)
    checks = json.loads((tmp_path / "result.json").read_text())["checks"]
    assert [title for title, passed in checks.items() if not passed] == failed


@pytest.mark.parametrize(("platform", "peak"), [("gpu", 2 * GiB), ("tpu", 9 * GiB)])
def test_a_tpus_peak_includes_what_its_programs_reserve(script, platform, peak):
    device = mock.Mock(platform=platform)
    device.memory_stats.return_value = {"peak_bytes_in_use": 2 * GiB, "peak_bytes_reserved": 7 * GiB}
    assert script.device_jobs.allocator_peak_bytes(device) == peak
