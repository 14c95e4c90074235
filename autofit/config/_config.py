"""Reading a user's `config.py`."""

import bisect
import dataclasses
import functools
import inspect
import math
import os
import pathlib
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from autofit import _compat as compat
from autofit._base.checks import is_integer, suggestion
from autofit._base.errors import InputError
from autofit._base.user_code import blaming_user
from autofit.capture import KeyOrder, abstract_arguments
from autofit.config._script import run_file
from autofit.planner import MAX_SIZE, OBJECTIVES, SETTINGS, Settings
from autofit.runtime import Wrapper

# The share of a card in JAX's pool belongs to a machine, and not to a config.
_SETTINGS = (
    *(name for name in SETTINGS if name != "mem_fraction"),
    "batch_size",
    "batch_multiple",
    "maximize",
)
_EXAMPLE = "    def example_args(batch_size):\n        return state, batch"


def check_batch_size(value: Any, name: str = "The batch size") -> int:
    if not is_integer(value) or not 1 <= value <= MAX_SIZE:
        raise InputError(f"{name} must be a whole number from 1 to {MAX_SIZE:,}, not {value!r}.")
    return int(value)


@dataclasses.dataclass
class Config:
    """A config's step, arguments and settings. `path` is None for one that was given as an object.

    `sizes` are keywords for `example_args`, and for `make_train_step` if it takes them.
    """

    module: Any
    path: pathlib.Path | None
    settings: dict[str, Any]
    sizes: Mapping[str, int] = dataclasses.field(default_factory=dict)

    @classmethod
    def load(cls, source: Any) -> "Config":
        if isinstance(source, Config):
            return source
        path = pathlib.Path(source) if isinstance(source, str | os.PathLike) else None
        module = run_file(path) if path else source
        name = path or "The config"
        if not any(callable(getattr(module, key, None)) for key in ("train_step", "make_train_step")):
            raise InputError(
                f"{name} defines no function train_step, nor make_train_step(batch_size). Add one."
            )
        if not callable(getattr(module, "example_args", None)):
            raise InputError(
                f"{name} defines no function example_args, to give the step's arguments. Add one:\n{_EXAMPLE}"
            )
        settings = {key: getattr(module, key, None) for key in _SETTINGS}
        if hasattr(module, "get_config"):
            with blaming_user("get_config()"):
                given = module.get_config()
            if not isinstance(given, Mapping) and not hasattr(given, "items"):
                raise InputError(
                    f"get_config() must return a mapping of settings, not {type(given).__name__}."
                )
            settings |= {key: value for key, value in given.items() if key in _SETTINGS}
        if not isinstance(settings["maximize"], str):  # The config's own flag, such as an optimizer's.
            del settings["maximize"]
        if str(settings["objective"]) not in OBJECTIVES:  # The config's own loss, or its name.
            del settings["objective"]
        settings = {key: _plain(value) for key, value in settings.items() if value is not None}
        return cls(module, path, _decorated_with(getattr(module, "train_step", None)) | settings)

    @property
    def original(self) -> "Config":
        """The config that a tuned config's step was searched on. Any other is its own."""
        return getattr(getattr(self.module, "train_step", None), "tuned_from", self)

    def to_search(self, maximize: str | None) -> "Config":
        """For a tuned config, its original under the stored settings, so that the step can be made anew."""
        original = self.original
        example_args = inspect.unwrap(self.module.example_args)
        has_own_arguments = getattr(example_args, "func", example_args) is not inspect.unwrap(
            original.module.example_args
        )
        # A tuned config stores one size, so a second must be maximised on top of the first's file.
        if original is self or has_own_arguments or (maximize and original.sizes.keys() - {maximize}):
            return self
        return dataclasses.replace(original, settings=original.settings | self.settings)

    def made_with(self, batch_size: int) -> dict[str, Any]:
        """The settings of a decorator on the step that `make_train_step` gives."""
        return _decorated_with(self._given_step(batch_size))

    def at(self, sizes: Mapping[str, int]) -> "Config":
        return dataclasses.replace(self, sizes=dict(sizes))

    def along(self, name: str, batch_size: int) -> "Config":
        """This config at a fixed batch size, with the size `name` in the batch size's place."""
        module = types.SimpleNamespace(
            make_train_step=lambda size: self.at({name: size}).step(batch_size),
            example_args=lambda size: self.at({name: size}).arguments(batch_size),
        )
        return Config(module, self.path, self.settings)

    def whole_keywords(self) -> dict[str, int]:
        """The keywords of `example_args` that could be maximised, with their values."""
        defaults = {name: p.default for name, p in _keywords(self.module.example_args).items()}
        return {name: int(value) for name, value in defaults.items() if is_integer(value)} | dict(self.sizes)

    def default_size(self, name: str) -> int:
        """The default of the keyword `name` of `example_args`, which must be a whole number."""
        keywords = _keywords(self.module.example_args)
        example = f"`def example_args(batch_size, {name if name.isidentifier() else 'length'}=1024)`"
        if name not in keywords:
            raise InputError(
                f"Cannot maximise {name!r}: example_args has no such keyword. "
                f"{suggestion(name, ['batch_size', *keywords])} To add one, write {example}."
            )
        default = keywords[name].default
        if not is_integer(default) or not 1 <= default <= MAX_SIZE:
            has = "none" if default is inspect.Parameter.empty else repr(default)
            raise InputError(
                f"Cannot maximise {name!r}: the search starts at its default, which must be a whole number "
                f"from 1 to {MAX_SIZE:,}, and it has {has}. Write {example}."
            )
        return int(default)

    def step(self, batch_size: int) -> Callable[..., Any]:
        """The untouched step, even if the config has already decorated it."""
        step = self._given_step(batch_size)
        while isinstance(step, Wrapper):
            step = vars(step)["__wrapped__"]
        return step

    def _given_step(self, batch_size: int) -> Callable[..., Any]:
        make = getattr(self.module, "make_train_step", None)
        sizes = {name: size for name, size in self.sizes.items() if make and _takes(make, name)}
        with blaming_user(_call("make_train_step", batch_size, sizes)):
            return make(batch_size, **sizes) if make else self.module.train_step

    def arguments(self, batch_size: int) -> tuple[Any, ...]:
        with blaming_user(_call("example_args", batch_size, self.sizes)):
            args = compat.even_without_cudnn(lambda: self.module.example_args(batch_size, **self.sizes))
        if not isinstance(args, tuple | list):
            raise InputError(
                f"example_args must return the step's positional arguments as a tuple, not a "
                f"{type(args).__name__}. For a single argument, write `return (x,)`."
            )
        return tuple(args)

    def abstract_arguments(self, batch_size: int) -> tuple[Any, ...]:
        return abstract_arguments(lambda: self.arguments(batch_size))

    def batch_multiple(self, batch_size: int) -> int:
        """What the config says, or else what the batch's sharding or `pmap` needs."""
        given = self.settings.get("batch_multiple")
        multiple = None if given is None else check_batch_size(given, "batch_multiple")
        batch_size = math.lcm(batch_size, multiple or jax.device_count())
        small, large = (jax.tree.leaves(self.abstract_arguments(n * batch_size)) for n in (1, 2))
        rows = [
            a
            for x, y in zip(small, large)
            if isinstance(x, jax.ShapeDtypeStruct)
            for a, b in zip(_shard_shape(x), _shard_shape(y))
            if a != b
        ]
        needs_rows = not self.sizes and not hasattr(self.module, "make_train_step")
        if needs_rows and not rows and len(small) == len(large):
            raise InputError(
                f"example_args ignores its batch size: it gives the same shapes for {batch_size} as for "
                f"{2 * batch_size}. Use `batch_size` in the shapes of the batch."
            )
        return multiple or math.lcm(*(batch_size // math.gcd(batch_size, n) for n in rows))

    def honoured(self, batch_size: int, multiple: int) -> int:
        """`batch_size`, or the most that `example_args` gives if its rows run out, as in `data[:n]`."""

        @functools.cache
        def entries(multiples: int) -> int:
            leaves = jax.tree.leaves(self.abstract_arguments(multiples * multiple))
            return sum(x.size for x in leaves if isinstance(x, jax.ShapeDtypeStruct))

        asked = batch_size // multiple
        if asked == 1 or entries(asked - 1) != entries(asked):
            return batch_size
        full = bisect.bisect_left(range(asked), entries(asked), lo=1, key=entries)
        if full == 1:  # The batch is made inside the step.
            return batch_size
        is_short = full > 2 and entries(full) - entries(full - 1) < entries(full - 1) - entries(full - 2)
        return (full - is_short) * multiple


def _decorated_with(step: Any) -> dict[str, Any]:
    """What `fit_memory`, `apply` or a tuned config was told about `step`, apart from defaults."""
    if not isinstance(step, Wrapper):
        return {}
    given = {name: _plain(value) for name, value in Settings(**step.settings).given().items()}
    return _decorated_with(vars(step)["__wrapped__"]) | given


def _plain(value: Any) -> Any:
    """ml_collections turns each dict that it is given into a `ConfigDict`."""
    return value.to_dict() if hasattr(value, "to_dict") else value


def _keywords(fn: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The parameters after the batch size that can be given by name."""
    later = list(inspect.signature(fn).parameters.values())[1:]
    return {p.name: p for p in later if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def _takes(fn: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(fn).parameters.values()
    return name in _keywords(fn) or any(p.kind is p.VAR_KEYWORD for p in parameters)


def _call(function: str, batch_size: int, sizes: Mapping[str, int]) -> str:
    return f"{function}({batch_size}{''.join(f', {name}={size}' for name, size in sizes.items())})"


def copied(args: Any, copy: Callable[[jax.Array], jax.Array] = jnp.copy) -> Any:
    """Arguments that a step may donate or change, even if the config keeps its model in a global."""
    if any(map(compat.is_nnx_node, jax.tree.leaves(args, is_leaf=compat.is_nnx_node))):
        nnx = sys.modules["flax.nnx"]
        graphdef, state = nnx.split(args)
        new = nnx.merge(graphdef, jax.tree.map(lambda x: copy(x) if isinstance(x, jax.Array) else x, state))
    else:
        new = jax.tree.map(lambda x: copy(x) if isinstance(x, jax.Array) else x, args)
    return KeyOrder.lost(args, new).restore(new)


def _shard_shape(x: jax.ShapeDtypeStruct) -> tuple[int, ...]:
    return x.sharding.shard_shape(x.shape) if x.sharding else x.shape
