"""What the command shows while it works."""

import re
import subprocess
import sys

import pytest

import autofit
from autofit import targets


def test_every_public_name_is_there():
    assert all(hasattr(autofit, name) for name in dir(autofit)) and "fit_memory" in dir(autofit)
    assert not hasattr(autofit, "fit")


def test_ctrl_c_while_jax_is_imported():
    script = """if True:
        import signal, sys
        def interrupt(event, args):
            if event == "import" and args[0] == "jaxlib":
                signal.raise_signal(signal.SIGINT)
        sys.addaudithook(interrupt)
        from autofit.cli import main
        main()
    """
    done = subprocess.run([sys.executable, "-c", script, "targets"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (130, "", "autofit: interrupted.\n")


@pytest.mark.skipif(not targets.cuda_compiler().installed, reason="no CUDA compiler")
def test_a_redirected_search_shows_each_compile_and_none_of_xlas_log(tmp_path, monkeypatch):
    # The arguments fit the budget, but are over the share of the card that XLA expects to have.
    (tmp_path / "c.py").write_text(
        "import jax.numpy as jnp\n"
        "train_step = lambda x: x + 1\n"
        "example_args = lambda n: (jnp.ones((n, 2**28)),)\n"
    )
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL", raising=False)  # This process's JAX has set it.
    argv = ["search", tmp_path / "c.py", "--target=h100", "--batch-size=35", "--mem-fraction=0.95"]
    done = subprocess.run([sys.executable, "-m", "autofit", *argv], capture_output=True, text=True)
    compiles, answer = r"(Compiling (.*)\.\.\.\n\2: .*\n)+", r".* on h100: untouched, .*\n"
    lines = rf"Tracing the step\.\.\.\n{compiles}{answer}Estimating the frontier\.\.\.\n"
    assert re.fullmatch(lines, done.stderr), done.stderr
