"""What pip installs, run from outside the checkout."""

import os
import pathlib
import shutil
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[2]


def run(*argv, **options):
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_the_installed_command_searches(source, config, tmp_path):
    pip = sys.executable, "-m", "pip"
    offline = "--no-deps", "--no-index", "--no-build-isolation"
    if source == "wheel":
        run(*pip, "wheel", *offline, "-w", tmp_path, ROOT)
        (what,) = tmp_path.glob("jax_autofit-*.whl")
    elif (ROOT / ".git").exists() and shutil.which("git"):
        what = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    site = tmp_path / "site"
    run(*pip, "install", *offline, "--target", site, what)
    assert (site / "autofit" / "py.typed").exists()
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in run(sys.executable, "-c", "import autofit; print(autofit.__file__)", **outside)
    assert "Wrote" in run(site / "bin" / "autofit", "search", config, **outside)
