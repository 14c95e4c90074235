"""Each gets one message, exit code 2 and no traceback. Ordinary variations just work."""

import codecs
import json

import pytest


def assert_refused(result, *words):
    code, out, err = result
    assert (code, out) == (2, "")
    assert "Traceback" not in err and "/autofit/" not in err
    assert all(word in err for word in words), err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--budget", "0"], ["budget"]),
        (["--budget", "-1GiB"], ["budget", "-1GiB"]),
        (["--budget", "80"], ["80GiB"]),
        (["--target", "h1000"], ["h100"]),
        (["--precision", "bf-16"], ["Did you mean 'bf16'"]),
        (["--batch-size", "0"], ["from 1 to"]),
        (["--batch-size", "big"], ["'big'", "max"]),
        (["--batch-size", "99999999999"], ["16,777,216"]),
        (["--max-slowdown", "0.5"], ["1 or more"]),
        (["--objective", "speed"], ["throughput"]),
        (["--mem-fraction", "75"], ["75"]),
        (["--reserve", "1GiB"], ["leaves nothing"]),
        (["--donate", "weights"], ["params, x"]),
        (["--target", "h100", "--measure"], ["no h100 is attached"]),
        (["-o", "/no/such/folder/tuned.py"], ["folder is missing"]),
    ],
)
def test_bad_flags(config, command, flags, words):
    assert_refused(command("search", config, *flags), *words)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("DEPTH = 6", "DEPTH = = 6", ["SyntaxError", "config.py:7", "DEPTH = = 6"]),
        ("DEPTH = 6", "DEPTH = 6 // 0", ["ZeroDivisionError", "config.py:7", "6 // 0"]),
        ("DEPTH = 6", "raise SystemExit(0)", ["SystemExit", "config.py:7"]),
        ("import jax\n", "import jaxx\n", ["No module named 'jaxx'", "config.py:2"]),
        ("def train_step", "def step", ["no function train_step"]),
        ("def example_args", "def example", ["no function example_args"]),
        ("(batch_size, 16)", "(32, 16)", ["ignores its batch size"]),
        ("(batch_size, 16)", "(batch, 16)", ["NameError", "config.py:24"]),
        ("return params, jax.random.normal(key, (batch_size, 16))", "return params", ["as a tuple"]),
        ("h = x\n", "h = x if x.sum() > 0 else -x\n", ["cannot be traced", "config.py:12", "x.sum() > 0"]),
        ('budget = "4MiB"', "budget = 80", ["80GiB"]),
        ("batch_size = 2048", "batch_size = 2048\nbatch_multiple = 100", ["multiple of 100", "Try 2000"]),
        ("batch_size = 2048", "get_config = lambda: 3", ["must return a mapping"]),
    ],
)
def test_bad_configs(config, command, old, new, words):
    config.write_text(config.read_text().replace(old, new))
    assert_refused(command("search", config), *words)


def test_a_missing_or_binary_config(config, command):
    assert_refused(command("search", config.parent / "absent.py"), "absent.py", "No such file")
    assert_refused(command("explain", config.parent), "directory")
    config.write_bytes(b"\x00\xff\xfe")
    assert_refused(command("check", config), "config.py")


def test_a_graph_past_the_limit(config, command, monkeypatch):
    monkeypatch.setattr("autofit.graph._tracing.MAX_NODES", 50)
    assert_refused(command("search", config), "more than 50 operations", "scan")


@pytest.mark.parametrize("flag", ["-o", "--html"])
@pytest.mark.slow
def test_a_users_file_is_only_overwritten_by_force(config, command, flag):
    mine = config.parent / "mine.txt"
    mine.write_text("precious")
    search = ("search", config, "--batch-size", 8)
    assert_refused(command(*search, flag, mine), "--force")
    assert_refused(command(*search, flag, config, "--force"), "config")
    assert mine.read_text() == "precious"
    assert command(*search, flag, mine, "--force")[0] == 0
    assert command(*search, flag, mine)[0] == 0
    assert "Written by autofit" in mine.read_text()


@pytest.mark.slow
def test_a_failed_write_leaves_the_old_file(config, command, monkeypatch):
    command("search", config, "--batch-size", 8)
    before = {path: path.read_bytes() for path in config.parent.iterdir()}

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.replace", full)
    assert_refused(command("search", config, "--batch-size", 16), "No space left")
    assert {path: path.read_bytes() for path in config.parent.iterdir()} == before


def test_an_internal_fault_exits_1(config, command, monkeypatch):
    monkeypatch.setattr("autofit.api._job.summarise", None)
    code, _, err = command("search", config, "--batch-size", 8)
    assert code == 1 and "a fault in autofit" in err


def test_a_windows_config_in_an_odd_folder_that_imports_its_neighbour_and_prints(config, command):
    folder = config.parent / "mes modèles"
    folder.mkdir()
    (folder / "neighbouring_sizes.py").write_text("DEPTH = 2\n")
    text = config.read_text().replace("DEPTH = 6", "from neighbouring_sizes import DEPTH\nprint('café')")
    (folder / "my config.py").write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    code, out, err = command(
        "search", folder / "my config.py", "--budget", "1 gb", "--target", "CPU", "--json"
    )
    assert code == 0 and json.loads(out)["budget_bytes"] == 10**9 and "café" in err
    assert (folder / "my config_tuned.py").exists()
