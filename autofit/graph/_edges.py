"""Which values reach the edge of a function's domain, where a last bit decides between a number and NaN.

`h - h.min()` is never negative, so a step may take its root or its logarithm, after any amount of work that
keeps the sign. This follows such operands back, with no limit, to all that could push them over the edge.
"""

import enum
from collections.abc import Iterator

from autofit.graph import kinds
from autofit.graph._flow import closure, flow
from autofit.graph._ir import Const, Graph, Node, Var


class Risk(enum.Enum):
    """How a value could go over an edge."""

    BOUND = enum.auto()  # By passing any bound, as `p` does 1 in `log(1 - p)`.
    SIGN = enum.auto()  # By falling below zero, which a square or an exponential cannot do.
    # The same behind a dense product or a clamp at zero. No other bound lasts through those.
    DISTANT_SIGN = enum.auto()


_FIRST, _SECOND, _ALL = slice(1), slice(1, 2), slice(None)
# The operands that have an edge, be it a pole or the end of the domain.
_EDGES: dict[str, tuple[slice, Risk]] = {
    **dict.fromkeys(("sqrt", "rsqrt", "cbrt", "pow", "integer_pow"), (_FIRST, Risk.SIGN)),
    **dict.fromkeys(("log", "log2", "log1p", "log2p1", "lgamma", "digamma"), (_FIRST, Risk.SIGN)),
    **dict.fromkeys(("igamma", "igammac", "igamma_grad_a", "zeta", "atan2"), (_ALL, Risk.SIGN)),
    **dict.fromkeys(("div", "polygamma"), (_SECOND, Risk.SIGN)),
    **dict.fromkeys(("asin", "acos", "asinpi", "acospi", "acosh", "atanh"), (_FIRST, Risk.BOUND)),
    **dict.fromkeys(("erf_inv", "regularized_incomplete_beta"), (_ALL, Risk.BOUND)),
}
_NEVER_NEGATIVE = {"exp", "exp2", "logistic", "erfc", "cosh", "square"}
_REVERSING = {"neg", "sub", "one_minus_square"}


def at_edges(graph: Graph) -> set[Node]:
    """The arithmetic in `graph` and its bodies whose result may lie on an edge by construction."""
    flat = flow(graph)

    def behind(fact: tuple[Var, Risk]) -> Iterator[tuple[Var, Risk]]:
        v, risk = fact
        if (node := flat.maker.get(v)) is None:
            yield from ((link.source, risk) for link in flat.into.get(v, ()))
        elif passed := _passed_on(node, risk):
            yield from ((u, passed) for u in node.inputs if u.is_float)

    found = set()
    for v, risk in closure((edge for node in graph.walk() for edge in _edges(node)), behind):
        # A difference lands on 0. A ratio lands on 1, which is an edge only nearby.
        meeting = ("add", "sub") if risk is Risk.DISTANT_SIGN else ("add", "sub", "mul", "div")
        if (node := flat.maker.get(v)) and node.op in meeting:
            found.add(node)
    return found


def _edges(node: Node) -> list[tuple[Var, Risk]]:
    if node.op not in _EDGES or _whole_power(node) is not None:
        return []
    operands, risk = _EDGES[node.op]
    return [(v, risk) for v in node.inputs[operands] if v.is_float]


def _passed_on(node: Node, risk: Risk) -> Risk | None:
    """The risk to the operands of `node`, given that to its result. None if they cannot harm it."""
    if node.op in kinds.ROUNDING or (risk is not Risk.BOUND and _is_never_negative(node)):
        return None
    if risk is Risk.DISTANT_SIGN:
        return None if node.op == "abs" else risk
    literals = [v.value for v in node.inputs if isinstance(v, Const) and v.is_literal and v.is_float]
    is_clamp = risk is Risk.SIGN and node.op == "max" and any(x >= 0 for x in literals)
    if is_clamp or node.op in kinds.PRODUCTS:
        return Risk.DISTANT_SIGN
    is_reversed = node.op in _REVERSING or (node.op in ("mul", "div") and any(x < 0 for x in literals))
    return Risk.BOUND if is_reversed else risk


def _is_never_negative(node: Node) -> bool:
    is_square = node.op == "mul" and node.inputs[0] is node.inputs[1]
    return is_square or node.op in _NEVER_NEGATIVE or ((_whole_power(node) or 1) % 2 == 0)


def _whole_power(node: Node) -> float | None:
    """The exponent, if `node` is a power that is a polynomial."""
    if node.op == "integer_pow":
        exponent = node.params["y"]
    elif node.op == "pow" and isinstance(y := node.inputs[1], Const) and y.is_literal and y.is_float:
        exponent = float(y.value)
    else:
        return None
    return exponent if exponent >= 0 and exponent % 1 == 0 else None
