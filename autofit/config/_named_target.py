"""The target that a config spells out, read without running it.

JAX must be given the target's number of devices before the config's mesh code runs. Only a `target` that
could become the setting counts: the same word is common in calls that have nothing to do with autofit.
"""

import ast
import contextlib
import pathlib
from collections.abc import Iterator

from autofit import targets
from autofit._base.errors import InputError
from autofit._base.user_code import blaming_user
from autofit.config._script import read_source

_AUTOFIT_CALLS = ("fit_memory", "apply", "load_tuned")
_MAPPING_CALLS = ("dict", "ConfigDict", "FrozenConfigDict", "create", "update")


def named_target(path: pathlib.Path) -> str | None:
    with blaming_user(f"Reading {path}"):
        module = ast.parse(read_source(path), str(path))
    for value in _candidates(module):
        if isinstance(value, ast.Constant) and isinstance(value.value, str):
            with contextlib.suppress(InputError):
                targets.parse_name(value.value)
                return value.value
    return None


def _candidates(module: ast.Module) -> Iterator[ast.expr | None]:
    """The values given to `target`, in the order in which settings outrank each other."""
    top = list(_outside_functions(module))
    getters = [node for node in top if isinstance(node, ast.FunctionDef) and node.name == "get_config"]
    for getter in getters:
        yield from _entries(ast.walk(getter))
    yield from (value for name, value in _assignments(top) if getattr(name, "id", None) == "target")
    yield from _keywords(ast.walk(module), _AUTOFIT_CALLS)
    if getters or any(getattr(name, "id", None) == "get_config" for name, _ in _assignments(top)):
        yield from _entries(ast.walk(module))  # It may return a mapping that is built elsewhere.


def _outside_functions(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield from _outside_functions(child)


def _assignments(nodes: list[ast.AST]) -> Iterator[tuple[ast.expr, ast.expr | None]]:
    for node in nodes:
        if isinstance(node, ast.Assign):
            yield from ((name, node.value) for name in node.targets)
        elif isinstance(node, ast.AnnAssign):
            yield node.target, node.value


def _keywords(nodes: Iterator[ast.AST], functions: tuple[str, ...]) -> Iterator[ast.expr]:
    for node in nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in functions:
            yield from (keyword.value for keyword in node.keywords if keyword.arg == "target")


def _entries(walk: Iterator[ast.AST]) -> Iterator[ast.expr | None]:
    """What `config.target = x`, `config["target"] = x`, `{"target": x}` and `dict(target=x)` give it."""
    nodes = list(walk)
    for name, value in _assignments(nodes):
        match name:
            case ast.Attribute(ast.Name(), "target") | ast.Subscript(ast.Name(), ast.Constant("target")):
                yield value
    for node in nodes:
        if isinstance(node, ast.Dict):
            yield from (v for k, v in zip(node.keys, node.values) if getattr(k, "value", None) == "target")
    yield from _keywords(iter(nodes), _MAPPING_CALLS)
