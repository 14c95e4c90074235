"""Where a node came from: the user's line, the module, and the side of the gradient."""

import enum
import functools
import os
import pathlib
import sysconfig

from autofit.graph import compat
from autofit.graph._ir import Graph, Node

_LIBRARIES = {"jax", "jaxlib", "flax", "optax", "equinox", "diffrax", "jaxtyping", "chex", "absl", "haiku"}
_PACKAGE = pathlib.Path(__file__).parents[1]


class Phase(enum.Enum):
    """What the name stack says of a node. It is a hint, on which no exact rewrite's values depend."""

    OUTSIDE = 0
    FORWARD = 1
    BACKWARD = 2


def phase(node: Node) -> Phase:
    transforms = compat.transforms(node.source) if node.source else []
    if "transpose" in transforms:
        return Phase.BACKWARD
    return Phase.FORWARD if "jvp" in transforms else Phase.OUTSIDE


def holds_gradient(graph: Graph) -> bool:
    """Whether both a forward and a backward pass lie within `graph`."""
    return {Phase.FORWARD, Phase.BACKWARD} <= set(map(phase, graph.walk()))


@functools.lru_cache(maxsize=4096)
def is_library_file(file: str) -> bool:
    """Whether `file` belongs to JAX, a model library, autofit or Python itself."""
    path = pathlib.Path(file)
    for folder in ("site-packages", "dist-packages"):
        if folder in path.parts[:-1]:
            return path.parts[path.parts.index(folder) + 1] in _LIBRARIES
    in_python = file.startswith("<frozen") or path.is_relative_to(sysconfig.get_path("stdlib"))
    return in_python or path.is_relative_to(_PACKAGE)


def source_line(node: Node) -> str:
    """The innermost line of the user's code that led to `node`, such as "model.py:41"."""
    traceback = node.source.traceback if node.source else None
    for frame in traceback.frames if traceback else ():
        if not is_library_file(frame.file_name):
            return f"{short_path(frame.file_name)}:{frame.line_num}"
    return "an unknown line"


def short_path(file: str) -> str:
    return file.removeprefix(os.getcwd() + os.sep)


def module_path(node: Node) -> str:
    """The named scopes around `node`, such as "ViT/block_3/attention"."""
    return "/".join(compat.scopes(node.source)) if node.source else ""
