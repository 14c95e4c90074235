"""Telling the user's code from a library's, and showing an exception by the user's own line."""

import contextlib
import functools
import os
import pathlib
import sysconfig
import traceback
from collections.abc import Iterator

from autofit._base.errors import AutofitError, InputError

_LIBRARIES = {"jax", "jaxlib", "flax", "optax", "equinox", "haiku", "keras", "jaxtyping", "chex", "absl"}
_LIBRARIES |= {"diffrax", "lineax", "optimistix", "qwix"}
_PACKAGE = pathlib.Path(__file__).parents[1]


@functools.lru_cache(maxsize=4096)
def is_library_file(file: str) -> bool:
    """Whether `file` belongs to JAX, a model library, autofit or Python itself."""
    path = pathlib.Path(file)
    for folder in ("site-packages", "dist-packages"):
        if folder in path.parts[:-1]:
            return path.parts[path.parts.index(folder) + 1] in _LIBRARIES
    in_python = file.startswith("<frozen") or path.is_relative_to(sysconfig.get_path("stdlib"))
    return in_python or path.is_relative_to(_PACKAGE)


def short_path(file: str) -> str:
    return file.removeprefix(os.getcwd() + os.sep)


def describe_failure(error: BaseException) -> str:
    """The exception's type and first paragraph, then the innermost line of the user's that it passed."""
    if isinstance(error, SyntaxError) and error.filename:
        message, where = error.msg, [(error.filename, error.lineno, (error.text or "").strip())]
    else:
        # JAX goes on to say where it was tracing, which is inside autofit.
        message = str(error).strip().split("\n\n")[0].split("\nThe error occurred while tracing")[0][:1000]
        frames = traceback.extract_tb(error.__traceback__)
        where = [(f.filename, f.lineno, f.line or "") for f in frames if not is_library_file(f.filename)]
    lines = [f"  {short_path(file)}:{number}: {code}" for file, number, code in where[-1:]]
    return "\n".join([f"{type(error).__name__}: {message}", *lines])


@contextlib.contextmanager
def blaming_user(what: str) -> Iterator[None]:
    """Turns a failure of the user's code into an `InputError` that shows their line."""
    try:
        yield
    except AutofitError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{what} failed. {describe_failure(error)}") from error
