"""Running a config's file as a script: with a command line of its own, and once for each command."""

import contextlib
import contextvars
import dataclasses
import pathlib
import shlex
import sys
import types
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from absl import flags

from autofit._base.errors import InputError
from autofit._base.user_code import blaming_user, is_library_file

_PREFIX = "_autofit_config_"
_HOW_TO_PASS = "A config's own arguments go after `--`, as in `autofit search config.py -- --lr 0.1`."


class CommandLine(list[str]):
    """A config's `sys.argv`. It notices being read, as a tuned config must then keep it.

    Attributes:
      unknown: The arguments that no absl flag took.
    """

    def __init__(self, path: pathlib.Path, arguments: Sequence[str]) -> None:
        super().__init__([str(path), *arguments])
        self.is_read, self.unknown = False, list(arguments)

    @property
    def arguments(self) -> list[str]:
        return super().__getitem__(slice(1, None))

    def __getitem__(self, index: Any) -> Any:
        self.is_read |= index != 0
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[str]:
        # JAX looks through it for XLA's flags at each compile.
        self.is_read |= not sys._getframe(1).f_globals.get("__name__", "").startswith("jax.")
        return super().__iter__()

    def __contains__(self, item: object) -> bool:
        self.is_read = True
        return super().__contains__(item)


@dataclasses.dataclass
class _Command:
    line: CommandLine
    started_in: pathlib.Path = dataclasses.field(default_factory=pathlib.Path.cwd)
    modules: dict[pathlib.Path, types.ModuleType] = dataclasses.field(default_factory=dict)


_command: contextvars.ContextVar[_Command | None] = contextvars.ContextVar("command", default=None)


@contextlib.contextmanager
def command_line(path: pathlib.Path, arguments: Sequence[str]) -> Iterator[None]:
    """Within this, `sys.argv` is the config's and no file runs twice. An outer one's arguments win."""
    if outer := _command.get():
        if not outer.line.arguments:
            outer.line.extend(arguments)
        outer.line.is_read |= outer.line.arguments == list(arguments)
        yield
        return
    line = CommandLine(path, arguments)
    before, sys.argv, token = sys.argv, line, _command.set(_Command(line))
    try:
        yield
    finally:
        sys.argv = before
        _command.reset(token)


def is_within_command() -> bool:
    return _command.get() is not None


def arguments_to_keep() -> list[str] | None:
    """What the config was given, or None if it has no command line and so may have anyone's."""
    command = _command.get()
    if command and (command.line.is_read or command.line.arguments):
        return command.line.arguments
    return None


def check_arguments_taken() -> None:
    """Call this once all of the config's functions have run. A mistyped flag must not tune another model."""
    command = _command.get()
    if command and command.line.unknown and not command.line.is_read:
        raise InputError(
            f"Nothing in {command.line[0]} takes the arguments `{shlex.join(command.line.unknown)}`. Check "
            "their spelling. autofit's own flags go before `--`."
        )


def read_source(path: pathlib.Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(
            f"Cannot read the config {path}: {error.strerror}. Give a Python file that defines train_step "
            "and example_args."
        ) from None


def run_file(path: pathlib.Path) -> types.ModuleType:
    command = _command.get()
    file = (command.started_in / path if command else path).resolve()  # Another config may have moved.
    if command and file in command.modules:
        return command.modules[file]
    source = read_source(file)
    module = types.ModuleType(f"{_PREFIX}{uuid.uuid4().hex}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    if str(file.parent) not in sys.path:
        sys.path.insert(0, str(file.parent))  # As for a script, its neighbours can be imported, now or later.
    _allow_flags_again(file)
    before = _flags_given()
    try:
        with blaming_user(f"Running {path}"):
            exec(compile(source, module.__file__, "exec"), vars(module))
    except InputError as error:
        if isinstance(error.__cause__, SystemExit) and command and command.line.is_read:
            raise InputError(f"{error}\n{_HOW_TO_PASS}") from error.__cause__
        raise
    if _flags_given() == before:  # Otherwise the config has parsed them itself.
        _parse_flags(command.line if command else None)
    if command:
        command.modules[file] = module
    return module


def _users_flags() -> Iterator[tuple[str, pathlib.Path, flags.Flag]]:
    """The absl flags that no library defined, each with its module's name and file."""
    for name, defined in flags.FLAGS.flags_by_module_dict().items():
        file = getattr(sys.modules.get(name), "__file__", None) or name  # A script is known by its path.
        if not is_library_file(file):
            yield from ((name, pathlib.Path(file).resolve(), flag) for flag in defined)


def _flags_given() -> int:
    return sum(flag.present for _, _, flag in _users_flags())


def _allow_flags_again(file: pathlib.Path) -> None:
    """Lets a file that has run before define its flags anew. What the program parsed for itself stays."""
    own = {flag.name: module for module, defined_in, flag in _users_flags() if defined_in == file}
    for name in list(flags.FLAGS):
        flag = flags.FLAGS[name]
        # ml_collections adds a flag for each field that is overridden, such as "model.width".
        module = own.get(flag.name) or own.get(flag.name.partition(".")[0])
        if module and module.startswith(_PREFIX):
            delattr(flags.FLAGS, name)
        elif module:
            flag.allow_override = True


def _parse_flags(line: CommandLine | None) -> None:
    """Does for a config what `absl.app.run` would, so that its functions can read its flags."""
    if not any(_users_flags()):
        return
    if line is None or not line.arguments:
        flags.FLAGS.mark_as_parsed()
        return
    try:
        line.unknown = flags.FLAGS([line[0], *line.arguments], known_only=True)[1:]
    except (flags.Error, KeyError, AttributeError) as error:  # ml_collections raises the last two.
        raise InputError(f"The arguments of {line[0]} are wrong: {error}") from error
