"""What pip installs, run from outside the checkout."""

import os
import pathlib
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from helpers import needs

ROOT = pathlib.Path(__file__).parents[2]
TUTORIAL = (ROOT / "docs" / "tutorial.md").read_text()


def run(*argv, **options):
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_the_installed_package_runs_the_tutorial(source, tmp_path, tmp_path_factory):
    needs("t4")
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
    quick = {
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "AUTOFIT_CACHE_DIR": str(tmp_path_factory.getbasetemp() / "t"),
    }
    outside = {"cwd": tmp_path, "env": os.environ | quick | {"PYTHONPATH": str(site)}}
    assert str(site) in run(sys.executable, "-c", "import autofit; print(autofit.__file__)", **outside)

    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", TUTORIAL, re.DOTALL):
        with (tmp_path / name).open("a") as file:
            file.write(code)
    programs = {"python": sys.executable, "autofit": site / "bin" / "autofit"}
    commands = map(shlex.split, re.findall(r"```sh\n(.*?)```", TUTORIAL, re.DOTALL))
    fitting, search, training = (run(programs[name], *argv, **outside) for name, *argv in commands)
    assert int(re.match(r"(\d+) MiB", fitting)[1]) > 32 and "of 32.0 MiB (compiled)" in fitting
    fitted, untouched = map(float, re.search(r"loss: (\S+) untouched: (\S+)", fitting).groups())
    assert fitted == pytest.approx(untouched, rel=1e-5)
    assert "microbatches" in search and "Wrote model_tuned.py" in search
    first, second, third = map(float, re.findall(r"loss ([\d.]+)", training))
    assert first > second > third
