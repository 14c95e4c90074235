"""The README's examples, and the scripts that the manual points to."""

import json
import os
import pathlib
import re
import shlex
import subprocess
import sys

import pytest

import autofit

ROOT = pathlib.Path(__file__).parents[2]
README = (ROOT / "README.md").read_text()


def script(name, *argv):
    command = [sys.executable, ROOT / "scripts" / name, *map(str, argv)]
    quick = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=quick)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_decorator_example():
    (example,) = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    names = {}
    exec(example, names)
    report = names["train_step"].tune(names["weights"], names["x"])
    assert report.plan != autofit.Plan() and report.peak_bytes <= report.budget_bytes


@pytest.mark.slow
def test_the_first_command_and_a_training_run_with_its_result(command, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    first = re.search(r"autofit (search configs/small_transformer\.py.*)", README)[1]
    code, out, _ = command(*shlex.split(first, comments=True), "-o", tmp_path / "tuned.py")
    assert code == 0 and "* chosen" in out
    losses = re.findall(r"loss\s+([\d.]+)", script("train.py", tmp_path / "tuned.py", "--steps", 6))
    assert float(losses[-1]) < float(losses[0])


def test_every_link_in_the_manual_leads_to_a_file_and_a_heading():
    def exists(page, name, anchor):
        path = page.parent / name if name else page
        titles = re.findall(r"(?m)^#+ (.*)", path.read_text()) if anchor and path.exists() else []
        anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
        return anchor in anchors if anchor else path.exists()

    pages = [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]
    pattern = re.compile(r"\]\(([^):#]*)#?([^):]*)\)")
    links = [(page, *link) for page in pages for link in pattern.findall(page.read_text())]
    assert links and [link for link in links if not exists(*link)] == []


@pytest.mark.slow
def test_the_device_check_runs_on_the_cpu_with_little_installed(tmp_path, monkeypatch):
    for package in ("platformdirs", "hatchling", "equinox", "keras"):
        (tmp_path / f"{package}.py").write_text(f"raise ModuleNotFoundError({package!r})")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    script("verify_on_device.py", "--small", "--output", tmp_path / "results")
    records = {path.stem: json.loads(path.read_text()) for path in (tmp_path / "results").iterdir()}
    assert len(records) == 8
    for name, record in records.items():
        is_left_out = name == "offload" and record["device"]["why_not_offload"]
        assert is_left_out or (record["checks"] and all(record["checks"].values()))
