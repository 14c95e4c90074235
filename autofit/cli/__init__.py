"""The `autofit` command."""

from autofit.cli._main import main, run
