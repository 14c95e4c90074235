"""Private names are read at first use, so these tests stand in for the import that would have failed."""

import importlib
import inspect
import pkgutil
import re
import subprocess
import sys

import pytest

import autofit
from autofit import _compat
from autofit._compat._private import Private

WITH_NAMES_MOVED = """
import sys
import jax, jax.numpy as jnp, jax._src.api_util

sys.modules["jax._src.pmap"] = None
del jax._src.api_util.InternalFloatingPointError
import autofit

step = jax.jit(jax.grad(lambda w, x: jnp.tanh(x @ w).sum()))
w, x = jnp.ones((4, 4)) / 8, jnp.ones((8, 4))
assert jnp.allclose(autofit.apply(step, autofit.Plan(microbatches=2))(w, x), step(w, x))

with_options = jax.jit(jnp.sin, compiler_options={"xla_embed_ir_in_executable": False})
sys.modules["jax._src.pjit"] = None  # JAX itself still has it.
try:
    autofit.apply(with_options, autofit.Plan())(x)
except autofit.AutofitError as error:
    print(error)
"""


def test_a_name_that_moves_costs_only_its_feature():
    done = subprocess.run([sys.executable, "-c", WITH_NAMES_MOVED], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "`jax._src.pjit._cpp_pjit`" in done.stdout and "compiler options" in done.stdout


def test_a_module_that_is_gone_gives_the_fallback_or_says_what_to_do():
    gone = Private("no_such_module", "fly")
    assert gone.get("wings", 2) == 2
    with pytest.raises(autofit.AutofitError, match=r"no_such_module\.wings`.* needs to fly.*pip install"):
        gone.wings()


def test_the_installed_jax_has_every_private_name():
    read, missing = 0, []
    for found in pkgutil.iter_modules(_compat.__path__):
        module = importlib.import_module(f"{_compat.__name__}.{found.name}")
        for alias, private in vars(module).items():
            if isinstance(private, Private):
                source = inspect.getsource(module)
                names = set(re.findall(rf"(?<![\w.]){alias}\.(\w+)", source))
                names -= {"get", *re.findall(r'\.get\("(\w+)"\) or', source)}  # These have two homes.
                read += len(names)
                missing += [(found.name, name) for name in names if private.get(name) is None]
    assert read and not missing
    assert issubclass(_compat.InvalidValueError, Exception)
