"""The `autofit` command."""

from autofit.cli._main import main, run

__all__ = ["main", "run"]
