import gc
import os

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", KERAS_BACKEND="jax")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")

import jax
import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The quick tier is the first case of each test that is not slow."""
    cases = (item for item in reversed(items) if not item.get_closest_marker("slow"))
    for item in {(item.path, item.originalname): item for item in cases}.values():
        item.add_marker("quick")


@pytest.fixture(autouse=True, scope="module")
def short_collections():
    """JAX's caches grow to gigabytes, and each full collection of cycles would take seconds to walk them."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def cache_dir(tmp_path_factory, monkeypatch):
    path = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("AUTOFIT_CACHE_DIR", str(path))
    return path


@pytest.fixture(autouse=True)
def quick_compiles(request):
    """Skips LLVM's optimisations, which change no buffer, in the modules that compare no values.

    They contract multiplies and adds. Without them two copies of a value round alike, which hides faults.
    """
    is_of_rewrites = not {"graph", "rewrite"}.isdisjoint(
        request.path.relative_to(request.config.rootpath).parts
    )
    compares_values = is_of_rewrites or hasattr(request.module, "assert_same")
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", not compares_values)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


CONFIG = """
import jax
import jax.numpy as jnp

budget = "4MiB"
batch_size = 2048
DEPTH = 6


def train_step(params, x):
    def loss_fn(params):
        h = x
        for w in params.values():
            h = h + jnp.tanh(h @ w) @ w.T
        return jnp.mean(h**2)

    loss, grads = jax.value_and_grad(loss_fn)(params)
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), loss


def example_args(batch_size):
    key = jax.random.key(0)
    params = {f"layer_{i}": jax.random.normal(key, (16, 128)) / 32 for i in range(DEPTH)}
    return params, jax.random.normal(key, (batch_size, 16))
"""


@pytest.fixture
def config(tmp_path):
    """The path of a small config, whose untouched step is about twice its budget."""
    path = tmp_path / "config.py"
    path.write_text(CONFIG)
    return path


@pytest.fixture
def command(capsys):
    """Runs the command in this process, and returns its exit code, stdout and stderr."""
    from autofit import cli

    def run(*argv):
        try:
            code = cli.run(list(map(str, argv)))
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return run
