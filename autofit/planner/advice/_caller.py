"""The call that was refused, as far as advice must know it."""

import dataclasses
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from autofit.planner._largest import Size
from autofit.planner._settings import SETTINGS

# Every keyword that advice may name. `search` takes them all, and each is a flag of the command.
KEYWORDS = (*(name for name in SETTINGS if name != "batch_axes"), "batch_size", "maximize", "max_slowdown")
_KEYWORD = re.compile(rf"\b({'|'.join(KEYWORDS)})=(\"[^\"]*\"|\([^)]*\)|True|\d+(?:\.\d+)?)")


class Smaller(NamedTuple):
    """A size that the user could lower. For a value, `advice` gives the sentence and the keywords that do."""

    size: Size
    advice: Callable[[int], tuple[str, Mapping[str, Any]]]


@dataclasses.dataclass(frozen=True)
class Caller:
    """What the user passed, and what they could.

    Attributes:
      keywords: Those that the refused function takes, and that would have an effect.
      donated: The names of the arguments that its `donate` has already.
      max_slowdown: The limit on a plan's time, if there is one.
      sizes: What could be made smaller, the batch first.
      uses_flags: Whether the user typed a command.
    """

    keywords: Collection[str]
    donated: Sequence[str] = ()
    max_slowdown: float | None = None
    sizes: Iterable[Smaller] = ()
    uses_flags: bool = False

    def spelled(self, text: str, settings: Mapping[str, Any]) -> str:
        """`text`, with its keywords as this user would type them. A later change's `settings` win."""

        def spell(match: re.Match[str]) -> str:
            name = match[1]
            written = _literal(settings[name]) if name in settings else match[2]
            if not self.uses_flags:
                return f"{name}={written}"
            flag = "--" + name.replace("_", "-")
            return flag if written == "True" else f"{flag} " + re.sub(r"[\"'() ]|,\)", "", written)

        return _KEYWORD.sub(spell, text)


def keywords(**settings: Any) -> str:
    """Such as `target="h100:8" and placement="allow-shard"`."""
    return " and ".join(f"{name}={_literal(value)}" for name, value in settings.items())


def _literal(value: Any) -> str:
    return f'"{value}"' if isinstance(value, str) else repr(value)
