"""Saying which operation a split holds whole, and why."""

from autofit._base.units import format_bytes
from autofit.graph import Node, source_line
from autofit.graph.axes import why_whole
from autofit.rewrite.split._extremes import EXTREME_OPS
from autofit.rewrite.split._opaque import VOUCHED, has_rule, is_opaque

_OFFER = "If it treats each example on its own, pass independent_rows=True"


def held_bytes(node: Node) -> int:
    """What must exist in full for `node` to run whole."""
    return sum(v.bytes for v in {*node.inputs, *node.outputs})


def named(node: Node, around: Node | None = None) -> str:
    """The operation, its line, and the bytes that it holds, or that the loop `around` it does."""
    op = node.primitive.call.op if node.op == VOUCHED else node.op
    op = f"reduce_{node.params['kind']}" if op in EXTREME_OPS else op
    holder = "" if around is None or around is node else f" in the `{around.op}` around it"
    size = format_bytes(held_bytes(around or node))
    return f"`{op}` at {source_line(node)} ({size} of operands and results{holder})"


def why_unknown(node: Node) -> str | None:
    """Why nothing is known of how `node` treats rows. None if its rule shows that it mixes them."""
    if node.op == VOUCHED:
        return node.primitive.doubt or None
    if node.effectful:
        return why_whole(node.op) or "it has side effects, which must happen once"
    if node.op == "pallas_call":
        return "its grid and block specs do not prove that it treats the rows independently"
    if has_rule(node) or node.op in EXTREME_OPS:
        return None
    reason = why_whole(node.op) or "autofit has no rule for it"
    return f"{reason}. {_OFFER}" if is_opaque(node) else reason


def held_whole(node: Node, around: Node | None = None) -> str:
    """A sentence, less its full stop."""
    if reason := why_unknown(node):
        return f"{named(node, around)} runs on the whole batch, because {reason}"
    return f"{named(node, around)} needs the whole batch at once"
