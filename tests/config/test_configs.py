"""Configs as people write them: with flags, directories and decorators of their own."""

import json
import os
import pathlib
import runpy
import subprocess
import sys
import textwrap

import pytest
from absl.testing import flagsaver

import autofit
from autofit.config._named_target import named_target

STEP = """
import jax
import jax.numpy as jnp
import autofit
batch_size = 8
def train_step(w, x):
    return w - jax.grad(lambda w: jnp.mean(jnp.tanh(x @ w) ** 2))(w)
def example_args(batch_size, length=4):
    return jnp.ones((length, width())), jnp.ones((batch_size, length))
def width():
    return 16
"""
OWN_FLAGS = {
    "argparse": """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--width", type=int, default=16)
        options = parser.parse_args()
        width = lambda: options.width
    """,
    "argparse when called": """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--width", type=int, default=16)
        width = lambda: parser.parse_args().width
    """,
    "absl": """
        from absl import flags
        WIDTH = flags.DEFINE_integer("width", 16, "")
        width = lambda: WIDTH.value
    """,
    "ml_collections": """
        from ml_collections import ConfigDict, config_flags
        OPTIONS = config_flags.DEFINE_config_dict("model", ConfigDict({"width": 16}))
        width = lambda: OPTIONS.value.width
    """,
}


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes `c.py` in the current directory: a tiny step, and then some more code."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    with flagsaver.flagsaver():
        yield lambda code: pathlib.Path("c.py").write_text(STEP + textwrap.dedent(code))


def weights_shape(tuned="c_tuned.py"):
    return runpy.run_path(tuned)["example_args"](1)[0].shape


def python(code):
    env = {name: value for name, value in os.environ.items() if name != "JAX_NUM_CPU_DEVICES"}
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("style", OWN_FLAGS)
def test_arguments_reach_the_config_and_are_stored(write, command, style, caplog):
    write(OWN_FLAGS[style])
    flag = "--model.width=24" if style == "ml_collections" else "--width=24"
    assert command("search", "c.py", "--", flag)[0] == 0
    sys.argv.append("--steps=3")
    assert weights_shape() == (4, 24) and f"searched with ({flag})" in caplog.text
    assert command("search", "c.py")[0] == 0
    assert weights_shape() == (4, 16) and sys.argv == ["train.py", "--steps=3"]


@pytest.mark.parametrize(
    ("style", "argument", "message"),
    [
        ("none", "--width=24", "Nothing in c.py takes the arguments `--width=24`"),
        ("absl", "--widht=24", "Nothing in c.py takes the arguments `--widht=24`"),
        ("absl", "--width=wide", "--width=wide"),
        ("argparse", "--widht=24", "unrecognized arguments: --widht"),
        ("ml_collections", "--model.widht=24", "widht"),
    ],
)
def test_a_mistyped_argument_is_refused(write, command, style, argument, message):
    write(OWN_FLAGS.get(style, ""))
    code, _, err = command("search", "c.py", "--", argument)
    assert code == 2 and message in err and not os.path.exists("c_tuned.py")


def test_the_place_of_the_double_dash(write, command):
    write("")
    assert "go after --" in command("search", "c.py", "--width=24")[2]
    assert "needs a config" in command("search")[2]
    assert "takes nothing" in command("targets", "--", "x")[2]
    assert command("search", "--budget", "1GiB", "--", "c.py")[0] == 0
    assert "config_args" not in pathlib.Path("c_tuned.py").read_text()
    with pytest.raises(autofit.InputError, match="list of strings"):
        autofit.search("c.py", config_args="--width=24")


def test_a_config_that_changes_directory_runs_once_for_each_command(write, command, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "width").write_text("24")
    write("""
        import os, sys
        os.chdir("data")
        print("running with", sys.argv[1:])
        width = lambda: int(open("width").read())
    """)
    for argv in (["search", "c.py", "--html", "page.html", "--", "x"], ["check", "c.py", "--batch-size", 4]):
        code, _, err = command(*argv)
        assert code == 0
        assert err.count("running with") == 1 and "running with ['x']" in err
    assert sorted(os.listdir()) == ["c.py", "c_tuned.py", "data", "page.html"]


def test_a_program_that_imports_the_config_too_keeps_its_flags(write, command):
    write(OWN_FLAGS["absl"])
    command("search", "c.py")
    python("""
        import logging, c
        from absl import flags
        flags.FLAGS(["train.py", "--width=32"])
        import c_tuned
        assert c_tuned.example_args(1)[0].shape == (4, 32)
        c_tuned.train_step(*c_tuned.example_args(8))
        assert not logging.root.handlers
    """)


def test_a_config_dict(write):
    write("""
        import ml_collections
        def get_config():
            config = ml_collections.ConfigDict({"rows": 4, "batch_axes": {"x": 0}, "budget": "2MiB"})
            config.batch_size = config.get_ref("rows") * 3
            config.reserve = ml_collections.config_dict.placeholder(str)
            return config.lock()
    """)
    report = autofit.search("c.py", output="c_tuned.py")
    assert (report.batch_size, report.budget_bytes) == (12, 2 * 2**20)
    assert runpy.run_path("c_tuned.py")["train_step"].settings["batch_axes"] == {"x": 0}


@pytest.mark.parametrize(
    ("code", "target"),
    [
        ('load(target="cpu")', None),
        ('load(target="cpu")\nif big:\n    target: str = "h100:8"', "h100:8"),
        ('def load():\n    target = "cpu"\nclass Job:\n    target = "cpu"', None),
        ('job.target = "cpu"\nsink = {"target": "cpu"}', None),
        ('@autofit.fit_memory(target="h100:8")\ndef train_step(): load(target="cpu")', "h100:8"),
        ('step = fit_memory(target="t4")(step)\ntarget = "l4"', "l4"),
        ('target = "t4"\ndef get_config():\n    c.log.target = "cpu"\n    c.target = "l4"', "l4"),
        ('def get_config():\n    load(target="cpu")\n    return dict(target="l4")', "l4"),
        ('SETTINGS = {"target": "l4"}\nget_config = lambda: SETTINGS', "l4"),
    ],
)
def test_only_a_setting_names_the_target(tmp_path, code, target):
    (tmp_path / "c.py").write_text(code)
    assert named_target(tmp_path / "c.py") == target


SETTINGS = {
    "budget": "8MiB",
    "target": "cpu",
    "precision": "allow-bf16",
    "reserve": "1MiB",
    "donate": ("w",),
    "batch_axes": {"x": 0},
    "independent_rows": True,
    "placement": "allow-shard",
    "host_budget": "1GiB",
}


@pytest.mark.parametrize("use", ["train_step = {}", "make_train_step = lambda batch_size: {}"])
def test_search_takes_a_decorators_settings_and_then_the_tuned_configs(write, use):
    write(use.format(f"autofit.fit_memory(**{SETTINGS})(train_step)"))
    assert autofit.search("c.py", output="first.py").budget_bytes == 7 * 2**20
    assert runpy.run_path("first.py")["train_step"].settings == SETTINGS

    write("budget = '64MiB'")
    assert autofit.search("first.py", reserve="2MiB", output="second.py").budget_bytes == 6 * 2**20
    os.remove("first.py")
    assert runpy.run_path("second.py")["train_step"].settings == SETTINGS | {"reserve": "2MiB"}
    with pytest.raises(autofit.InputError, match="the config itself"):
        autofit.search("second.py", output="c.py", force=True)


def test_a_configs_name_outranks_its_decorator(write):
    write("train_step = autofit.fit_memory('8MiB')(train_step)\nbudget = '4MiB'")
    assert autofit.search("c.py").budget_bytes == 4 * 2**20


def test_a_tuned_config_keeps_its_size_and_gets_a_new_step_for_a_new_batch(write, command):
    write("make_train_step = lambda n: lambda w, x: train_step(w, x.reshape(n, x.shape[1]))")
    length = autofit.search("c.py", budget="1MiB", maximize="length", output="c_tuned.py").maximized["length"]
    result = json.loads(command("search", "c_tuned.py", "--batch-size", 2, "-o", "again.py", "--json")[1])
    assert (result["batch_size"], result["budget_bytes"]) == (2, 2**20)
    assert weights_shape("again.py") == (length, 16)


def test_search_leaves_the_process_as_it_was(write):
    pathlib.Path("project").mkdir()
    pathlib.Path("project/meshes.py").write_text("import jax\nmesh = jax.make_mesh((8,), ('data',))")
    write("""
        import os, meshes
        os.environ["FROM_THE_CONFIG"] = "1"
        os.chdir("project")
        jax.set_mesh(meshes.mesh)
    """)
    os.rename("c.py", "project/c.py")
    python("""
        import os, sys, jax, autofit
        def state():
            options = dict(jax.config.values), jax.sharding.get_abstract_mesh()
            return dict(os.environ), os.getcwd(), list(sys.argv), list(sys.path), options
        autofit.Plan
        before = state()
        for _ in range(2):
            report = autofit.search("project/c.py", target="cpu:8")
            assert state() == before
        assert "argument" in report.explain() and jax.device_count() == 1
    """)
