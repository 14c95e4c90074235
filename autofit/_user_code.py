"""Showing an exception from the user's code by the user's own line."""

import contextlib
import traceback
from collections.abc import Iterator

from autofit._errors import AutofitError, InputError
from autofit.graph import is_library_file, short_path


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
