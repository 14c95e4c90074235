"""JAX's private modules, read at first use. A name that moves then costs only the feature that needs it."""

import pkgutil
from typing import Any

import jax

from autofit._base.errors import AutofitError
from autofit._compat._release import NEWEST_TESTED_JAX

_MISSING = object()


class Private:
    """Stands for the module `jax._src.{module}`. `feature` completes "autofit needs it to ..."."""

    def __init__(self, module: str, feature: str) -> None:
        self._module, self._feature = f"jax._src.{module}", feature

    def get(self, name: str, default: Any = None) -> Any:
        """For a name that there is a safe way to do without."""
        try:
            return getattr(pkgutil.resolve_name(f"{self._module}:"), name, default)
        except ImportError:
            return default

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Tools such as `doctest` probe every global.
            raise AttributeError(name)
        if (found := self.get(name, _MISSING)) is _MISSING:
            tested = ".".join(map(str, NEWEST_TESTED_JAX))
            raise AutofitError(
                f"JAX {jax.__version__} has no `{self._module}.{name}`, which autofit needs to "
                f'{self._feature}. Upgrade autofit, or run `pip install "jax=={tested}.*"`.'
            )
        setattr(self, name, found)
        return found
