"""Where a node came from: the user's line, the module, and the side of the gradient."""

import enum
from typing import Any

from autofit import _compat as compat
from autofit._base.scopes import FALLBACK_SCOPE, TILES_SCOPE
from autofit._base.user_code import is_library_file, short_path
from autofit.graph._ir import Graph, Node, remembered


class Phase(enum.IntEnum):
    """What the name stack says of a node. It is a hint, on which no exact rewrite's values depend."""

    OUTSIDE = 0
    FORWARD = 1
    BACKWARD = 2


def phase(node: Node) -> Phase:
    transforms = compat.transforms(node.source) if node.source else []
    if "transpose" in transforms:
        return Phase.BACKWARD
    return Phase.FORWARD if "jvp" in transforms else Phase.OUTSIDE


@remembered
def holds_gradient(graph: Graph) -> bool:
    """Whether both a forward and a backward pass lie within `graph`."""
    return {Phase.FORWARD, Phase.BACKWARD} <= set(map(phase, graph.walk()))


def called_from(caller: Any, source: Any) -> Any:
    """The source of an equation inside a call or a loop, given that of the call.

    JAX ends a traceback where the inner trace began. So one that shows none of the user's code lies wholly
    within a library, such as `jnp.std` or an optimizer, and the line that matters is the caller's.
    """
    codes = source.traceback.raw_frames()[0] if source.traceback else ()
    in_library = all(is_library_file(code.co_filename) for code in codes)
    traceback = caller.traceback if in_library else source.traceback
    return source.replace(name_stack=caller.name_stack + source.name_stack, traceback=traceback)


def source_line(node: Node) -> str:
    """The innermost line of the user's code that led to `node`, such as "model.py:41"."""
    traceback = node.source.traceback if node.source else None
    for frame in traceback.frames if traceback else ():
        if not is_library_file(frame.file_name):
            return f"{short_path(frame.file_name)}:{frame.line_num}"
    return "an unknown line"


def module_path(node: Node) -> str:
    """The named scopes around `node`, such as "ViT/block_3/attention". An einsum's own is left out."""
    return "/".join(name for name in compat.scopes(node.source) if "->" not in name) if node.source else ""


def is_tiled(node: Node) -> bool:
    """Whether `node` is a loop over tiles, which is as lean as the plan asked."""
    return bool(node.bodies) and module_path(node).endswith(TILES_SCOPE)


def is_fallback(node: Node) -> bool:
    """Whether `node` is a loop that makes no trip on usual inputs."""
    return node.op == "while" and FALLBACK_SCOPE in module_path(node)
