"""Setting the process up for a config and its target, and putting it back afterwards."""

import contextlib
import os
import pathlib
import sys
from collections.abc import Iterator, Sequence

import jax
from jax.extend import backend

from autofit import _compat as compat
from autofit import targets
from autofit._base.errors import InputError
from autofit.config._named_target import named_target
from autofit.config._script import command_line, is_within_command

# What `prepare_process` may change. JAX reads them as its backends start.
_BACKEND_OPTIONS = ("jax_platforms", "jax_num_cpu_devices")


@contextlib.contextmanager
def set_up_for(path: pathlib.Path, target: str | None, arguments: Sequence[str]) -> Iterator[None]:
    """Within this the config at `path` may run, with `arguments` as its command line.

    JAX, if it has not yet started, has a CPU device for each of the target's. The config may change the
    directory, so resolve other paths first. Inside another of these, it does nothing.
    """
    if not isinstance(arguments, list | tuple) or not all(isinstance(item, str) for item in arguments):
        raise InputError(f'config_args is a list of strings, such as ["--lr", "0.1"], not {arguments!r}.')
    if is_within_command():
        yield
        return
    with (
        _restoring_process(),
        _jax_for(target or named_target(path) or "auto", path.resolve().parent),
        jax.set_mesh(compat.context_mesh()),
        command_line(path, arguments),
    ):
        yield


@contextlib.contextmanager
def _restoring_process() -> Iterator[None]:
    variables, search_path = dict(os.environ), list(sys.path)
    try:
        with contextlib.chdir(os.curdir):
            yield
    finally:
        sys.path[:] = search_path
        for name in os.environ.keys() - variables:
            del os.environ[name]
        os.environ.update(variables.items() - os.environ.items())


@contextlib.contextmanager
def _jax_for(target: str, folder: pathlib.Path) -> Iterator[None]:
    """If JAX is started for the target, it is stopped again, to start later as the caller would have it."""
    before, imported = {name: jax.config.values[name] for name in _BACKEND_OPTIONS}, set(sys.modules)
    targets.prepare_process(target)
    changed = {name: value for name, value in before.items() if jax.config.values[name] != value}
    try:
        yield
    finally:
        if changed:
            backend.clear_backends()
            for name, value in changed.items():
                jax.config.update(name, value)
            for name in sys.modules.keys() - imported:  # Their meshes are of devices that are gone.
                if _is_neighbour(name, folder):
                    del sys.modules[name]


def _is_neighbour(module: str, folder: pathlib.Path) -> bool:
    """Whether `module` is the user's, and was found because `folder` was on the path."""
    file = vars(sys.modules[module]).get("__file__") or ""
    root = folder / module.partition(".")[0]
    return pathlib.Path(file).is_relative_to(root) or file == f"{root}.py"
