"""How long a user waits at each way in: a new process from start to end, with an empty cache and then again.

The large step cannot run here, so a call of it ends where the executable would start.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from bench.long_context import CONFIG
from bench.results import Row
from bench.settings import Settings, run_here

TABLE = "Seconds at each way in"


class Model(NamedTuple):
    """`budget` is one that it fits, and `too_little` one that its arguments fit but it does not."""

    config: Path
    target: str
    budget: str
    too_little: str
    runs: bool


MODELS = {
    "small": Model(CONFIG.with_name("small_transformer.py"), "cpu", "256MiB", "3MiB", runs=True),
    "8B": Model(CONFIG, "h100", "auto", "16GiB", runs=False),
}

_START = """
import sys, jax, autofit, model
target, budget, runs = sys.argv[1], sys.argv[2], sys.argv[3] == "True"
make = lambda: model.example_args(model.batch_size)
args = make() if runs else jax.eval_shape(make)
def call(step, without_a_card=lambda step: step.tune(*args)):
    jax.block_until_ready(step(*args)) if runs else without_a_card(step)
"""
_APPLY = """
from model_tuned import plan
call(autofit.apply(model.train_step, plan, target=target), lambda step: step.lower(*args).compile())
"""
_KERAS = """
import keras, numpy as np, autofit
layers = [keras.layers.Dense(128, activation="gelu") for _ in range(3)]
model = keras.Sequential([keras.Input((16,)), *layers, keras.layers.Dense(1)])
model.compile("adam", "mse")
autofit.fit_keras(model, budget="8MiB")
model.fit(np.ones((4096, 16)), np.ones(4096), batch_size=4096, verbose=0)
"""
_NOTHING_FITS = 3


class Way(NamedTuple):
    """The arguments of Python, and the exit code that it must give."""

    arguments: list[str]
    code: int = 0


def _ways(model: Model) -> dict[str, Way]:
    """The search comes before those that read its tuned config."""

    def program(text: str) -> Way:
        return Way(["-c", _START + text, model.target, model.budget, str(model.runs)])

    def command(name: str, budget: str = model.budget) -> list[str]:
        return ["-m", "autofit", name, "model.py", "--target", model.target, "--budget", budget]

    ways = {
        "imports and arguments alone": program(""),
        "fit_memory": program("call(autofit.fit_memory(budget, target=target)(model.train_step))"),
        "search": Way(command("search")),
        "explain": Way(command("explain")),
        "a refusal": Way(command("search", model.too_little), _NOTHING_FITS),
        "apply": program(_APPLY),
        "a tuned config": program("import model_tuned; call(model_tuned.train_step)"),
    }
    only_run = {
        "jax.jit": program("call(model.train_step)"),
        "check": Way(["-m", "autofit", "check", "model.py"]),
        "fit_keras": Way(["-c", _KERAS]),
    }
    return ways | only_run if model.runs else ways


def _seconds(way: Way, folder: str, cache: str) -> float:
    environment = os.environ | {"AUTOFIT_CACHE_DIR": cache, "KERAS_BACKEND": "jax"}
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *way.arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    if done.returncode != way.code:
        raise RuntimeError(f"{way.arguments} exited with {done.returncode}:\n{done.stderr}")
    return time.perf_counter() - start


def run(settings: Settings) -> Iterator[Row]:
    for size, model in () if settings.hand_only else MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            shutil.copy(model.config, Path(folder, "model.py"))
            for name, way in _ways(model).items():
                with tempfile.TemporaryDirectory() as cache:
                    figures = {state: _seconds(way, folder, cache) for state in ("cold", "warm")}
                yield Row(TABLE, {"step": size, "way": name}, figures, f"elapsed time, {run_here()}")
