"""From a command line to an exit code. Results go to stdout, and everything else to stderr."""

import argparse
import contextlib
import sys
import traceback
from collections.abc import Sequence

from absl import logging

from autofit._base.errors import AutofitError, DoesNotFitError
from autofit.cli._exit_codes import BAD_INPUT, INTERNAL_FAULT, INTERRUPTED, NOTHING_FITS
from autofit.cli._flags import parse
from autofit.config import set_up_for
from autofit.report import printable


def run(argv: Sequence[str]) -> int:
    flags = parse(argv)
    logging.set_verbosity(logging.WARNING)
    try:
        with contextlib.redirect_stdout(sys.stderr), _set_up(flags):  # A config may print.
            text, code = flags.command(flags)
    except AutofitError as error:
        print(f"autofit: {printable(str(error))}", file=sys.stderr)
        return NOTHING_FITS if isinstance(error, DoesNotFitError) else BAD_INPUT
    except KeyboardInterrupt:
        print("autofit: interrupted. Finished compiles are cached: run again to resume.", file=sys.stderr)
        return INTERRUPTED
    except Exception:
        print(printable(traceback.format_exc()), file=sys.stderr)
        print("autofit: this is a fault in autofit. Finished compiles are cached.", file=sys.stderr)
        return INTERNAL_FAULT
    encoding = sys.stdout.encoding or "utf-8"
    with contextlib.suppress(BrokenPipeError):
        print(printable(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)
    return code


def _set_up(flags: argparse.Namespace) -> contextlib.AbstractContextManager[None]:
    if "config" not in flags:
        return contextlib.nullcontext()
    return set_up_for(flags.config, flags.target, flags.config_args)
