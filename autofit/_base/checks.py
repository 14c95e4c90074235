"""Checking a setting that the user gave."""

import difflib
import numbers
from collections.abc import Sequence
from typing import Any

from autofit._base.errors import InputError


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def suggestion(given: Any, choices: Sequence[str]) -> str:
    """What to try in place of a name that is not among `choices`."""
    close = difflib.get_close_matches(str(given), choices, 1)
    return (f"Did you mean {close[0]!r}? " if close else "") + f"The choices are {', '.join(choices)}."


def check_choice(name: str, value: Any, choices: Sequence[str]) -> str:
    if value not in choices:
        raise InputError(f"Unknown {name} {value!r}. {suggestion(value, choices)}")
    return value


def check_switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, not {value!r}.")
    return value
