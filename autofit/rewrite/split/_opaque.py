"""Slicing calls that autofit cannot see into, on the user's word that they treat examples independently.

The word does not say where the examples lie in a call's operands and results, and sizes alone prove nothing.
So the batch axis is followed up to each call, and carried past it only if that leaves no doubt:

    y = call(x, w)      x: [rows, 8], reached by the batch axis     sliced
                        w: [8, 3], with no axis that long           passed whole to every slice
                        y: [rows, 3], with one axis that long       sliced

A result of shape [8, 3] or [rows, rows], or a `w` of shape [rows, 3], would each keep the call whole.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from autofit import _compat as compat
from autofit._base.checks import is_integer
from autofit._base.errors import CannotSplitError
from autofit.graph import (
    BARRIER,
    Graph,
    Node,
    Phase,
    Role,
    Var,
    analogue,
    kinds,
    phase,
    regions,
    roles,
    source_line,
)
from autofit.graph.axes import REGROUPING, RULES, Axis, Factor, NodeAxes, rule, why_whole
from autofit.graph.batch import Follower, Labels, Seed, likely_batches

VOUCHED = "call_on_independent_rows"
# JAX's own opaque calls. Their `result_avals` spell out the shapes of their results.
_CALLS_OUT = ("pure_callback", "ffi_call")
_UNREACHED = "the batch axis was not followed to any of its operands. Name that axis in batch_axes"

_Dims = tuple[int | None, ...]


def has_rule(node: Node) -> bool:
    op = analogue(node).op
    return op in RULES or op in regions.RULES or op in (BARRIER, *REGROUPING)


def is_opaque(node: Node) -> bool:
    """Whether `independent_rows` speaks for `node`: a pure call out of JAX, or an unknown primitive."""
    if node.effectful or node.primitive is None:
        return False
    if node.op in _CALLS_OUT:
        return True
    holds_code = any(map(compat.is_jaxpr, jax.tree.leaves(dict(node.params))))
    return not (has_rule(node) or holds_code or why_whole(node.op) or not node.repeatable)


@dataclasses.dataclass(frozen=True, eq=False)
class Vouched:
    """Stands in for the primitive of `call`, and binds it on as many rows as its operands have.

    Attributes:
      inputs: The dimension of the rows in each operand, or None for one that all rows share.
      outputs: Likewise for the results, which all have rows.
      doubt: Why the call stays whole after all. It then has no dimensions.
    """

    call: Node
    inputs: _Dims = ()
    outputs: _Dims = ()
    doubt: str = ""
    name = VOUCHED
    multiple_results = True

    def node(self) -> Node:
        repeatable = self.call.repeatable or not self.doubt
        return self.call.replace(op=VOUCHED, primitive=self, repeatable=repeatable)

    def get_bind_params(self, params: dict[str, Any]) -> dict[str, Any]:
        return params

    def bind(self, *args: Any, **params: Any) -> Sequence[Any]:
        call = self.call
        if self.doubt:
            return compat.bind(call.primitive, args, params)
        rows = next(x.shape[dim] for x, dim in zip(args, self.inputs) if dim is not None)
        shapes = [_resized(v, dim, rows) for v, dim in zip(call.outputs, self.outputs)]
        if call.op in _CALLS_OUT:
            params["result_avals"] = tuple(a.update(shape=s) for a, s in zip(params["result_avals"], shapes))
        try:
            results = compat.bind(call.primitive, args, params)
            if [x.shape for x in results] != shapes:
                raise ValueError(f"its results have the shapes {[x.shape for x in results]}")
        except Exception as error:  # A primitive of the user's may refuse a shape in any way.
            raise CannotSplitError(
                f"The step cannot be split: `{call.op}` at {source_line(call)} does not take a slice of "
                f"{rows} rows ({error}). Ask for another number of microbatches, or drop independent_rows."
            ) from error
        return results


@rule(VOUCHED)
def _vouched(node: Node) -> list[Factor]:
    return [] if node.primitive.doubt else [Factor(node.primitive.inputs, node.primitive.outputs)]


def with_independent_rows(graph: Graph, batch_axes: dict[int, int]) -> tuple[Graph, dict[int, int]]:
    """`graph` with a rule for each opaque call, and the axes to split it along, by input position.

    The examples lie along `batch_axes`, or else along the leading axis of the step's data.
    """
    calls = [node for node in graph.walk() if is_opaque(node)]
    if not calls:
        return graph, batch_axes
    tries = [_Reach(graph, calls, axes) for axes in ([batch_axes] if batch_axes else _leading(graph, calls))]
    tries = [reach for reach in tries if batch_axes or _is_leading(graph, reach.labels)]
    best = max(tries, key=lambda reach: reach.labels.covered_bytes(), default=None)
    found = {call: Vouched(call, doubt=_UNREACHED) for call in calls} | (best.found if best else {})
    graph = _replaced(graph, found)
    if best is None or all(vouched.doubt for vouched in found.values()):
        return graph, batch_axes
    # Left to itself, a split also takes in a second tower's batch. But it might prefer an axis that the word
    # does not cover, such as a width, or the tokens in a dimension that merges them with the examples.
    likely = [labels for _, labels in likely_batches(graph, Follower(graph))[:1]]
    is_obvious = any(
        all(labels.of(graph.inputs[i]) == Axis(d) for i, d in best.axes.items()) for labels in likely
    )
    return graph, batch_axes if is_obvious and not best.is_merged else best.axes


def _leading(graph: Graph, calls: Sequence[Node]) -> list[dict[int, int]]:
    """The distinct leading axes of the inputs that may be a batch, and that reach one of `calls`."""
    follower, operands = Follower(graph), {v for call in calls for v in call.inputs}
    found, seen = [], set[Var]()
    for i, v in enumerate(graph.inputs):
        if v.elements and v.shape and v.shape[0] > 1 and v not in seen and roles(graph).of(v) is Role.DATA:
            labels = follower.labels([(v, Axis(0))])
            if _is_leading(graph, labels):
                seen.update(labels.axes)
                if not operands.isdisjoint(labels.axes):
                    found.append({i: 0})
    return found


def _is_leading(graph: Graph, labels: Labels) -> bool:
    """A width or a length also lies along a weight, or along some input's later axis."""
    reached = [v for v in graph.inputs if v in labels.axes]
    return all(roles(graph).of(v) is Role.DATA and labels.of(v) == Axis(0) for v in reached)


class _Doubt(Exception):
    """Why a call's rows cannot be told."""


class _Reach:
    """Follows the batch from `axes`, and through each of `calls` that it can be carried past."""

    def __init__(self, graph: Graph, calls: Sequence[Node], axes: dict[int, int]) -> None:
        self.axes, self._follower = axes, Follower(graph)
        self._makers = {v: node for node in graph.walk() for v in node.outputs}
        self.found: dict[Node, Vouched] = {}
        self.is_merged = False
        seeds: list[Seed] = [(graph.inputs[i], Axis(dim)) for i, dim in axes.items()]
        while True:
            self.labels = self._follower.labels(seeds)
            waiting = [call for call in calls if not self._pass(call)]
            if len(waiting) == len(calls):
                break
            calls = waiting

    def _pass(self, call: Node) -> bool:
        """Lets the batch be followed through `call`, if what is known so far allows it."""
        try:
            self.found[call] = self._vouched(call)
        except _Doubt as doubt:
            self.found[call] = Vouched(call, doubt=str(doubt))
            return False
        indexed = NodeAxes(self.found[call].node())
        for v in dict.fromkeys(indexed.values):
            self._follower.nodes[v].append(indexed)
        return True

    def _vouched(self, call: Node) -> Vouched:
        labels = self.labels
        if any(map(labels.is_ambiguous, (*call.inputs, *call.outputs))):
            raise _Doubt("it takes or gives pairs of examples")
        reached = {v: axis.dim for v in call.inputs if (axis := labels.of(v))}
        sizes = {v.shape[dim] for v, dim in reached.items()}
        if len(sizes) != 1:
            raise _Doubt("its operands have unequal numbers of rows" if sizes else _UNREACHED)
        (size,) = sizes
        is_telling = all(v.shape.count(size) == 1 for v in reached)
        inputs = tuple(
            reached[v] if v in reached else self._operand(v, size, is_telling) for v in call.inputs
        )
        outputs = tuple(self._result(v, size, is_telling) for v in call.outputs)
        vouched = Vouched(call, inputs, outputs)
        _check_resizable(vouched, size)
        self.is_merged |= size != labels.rows
        return vouched

    def _operand(self, v: Var, size: int, size_is_telling: bool) -> int | None:
        """The rows of an operand that the batch has not reached. It has none, or they are all alike."""
        dims = [dim for dim, length in enumerate(v.shape) if length in (size, self.labels.rows)]
        if not dims:
            return None
        if size_is_telling and len(dims) == 1 and v.shape[dims[0]] == size and self._is_broadcast(v, dims[0]):
            return dims[0]
        raise _Doubt(
            f"its operand {v} may hold the examples, or be shared by them. If it holds them, name it and "
            "the rest of the batch in batch_axes"
        )

    def _is_broadcast(self, v: Var, dim: int) -> bool:
        """As the cotangent of a mean is, and what `vmap` gives each example a copy of.

        The user's own `ones(8)` may as well be the taps of a filter.
        """
        makers = [self._makers.get(u) for u in self._follower.labels([(v, Axis(dim))]).axes]
        return all(n and (n.op in kinds.ELEMENTWISE or _is_spread_by_jax(n, dim)) for n in makers)

    def _result(self, v: Var, size: int, size_is_telling: bool) -> int:
        if (axis := self.labels.of(v)) and v.shape[axis.dim] == size:
            return axis.dim
        if size not in v.shape:
            raise _Doubt(f"its result {v} has no axis for the examples")
        if v.shape.count(size) > 1 or not size_is_telling:
            raise _Doubt(
                f"another of its axes is as long as the batch, so its result {v} may hold the examples along "
                "either. Try another batch size"
            )
        return v.shape.index(size)


def _is_spread_by_jax(node: Node, dim: int) -> bool:
    if node.op != "broadcast_in_dim":
        return False
    return phase(node) is Phase.BACKWARD or (dim == 0 and "vmap" in compat.transforms(node.source))


def _check_resizable(vouched: Vouched, size: int) -> None:
    """Compiled code that is told the whole batch's size would read beyond a slice."""
    call, dims = vouched.call, (*vouched.inputs, *vouched.outputs)
    values = [(v, dim) for v, dim in zip((*call.inputs, *call.outputs), dims) if dim is not None]
    counts = {
        math.prod(v.shape[start:end])
        for v, dim in values
        for start in range(dim + 1)
        for end in range(dim + 1, len(v.shape) + 1)
    }
    names = ("attributes", "legacy_backend_config") if call.op in _CALLS_OUT else call.params
    for value in jax.tree.leaves([call.params.get(name) for name in names]):
        if call.op == "ffi_call" and value is call.params["legacy_backend_config"] and value:
            raise _Doubt("its packed parameters may spell out the size of the batch")
        if isinstance(value, bytes) or (is_integer(value) and value in counts):
            raise _Doubt(f"its parameter {value!r:.40} may spell out the size of the batch")

    shapes = [_resized(v, dim, 2 * size) for v, dim in zip(call.inputs, vouched.inputs)]
    if call.op not in _CALLS_OUT:
        try:
            with call.context.manager:
                avals = [v.aval.update(shape=shape) for v, shape in zip(call.inputs, shapes)]
                jax.make_jaxpr(lambda *args: vouched.bind(*args, **call.params))(*avals)
        except CannotSplitError:
            raise _Doubt("the shapes of its results do not follow the number of rows") from None


def _resized(v: Var, dim: int | None, rows: int) -> tuple[int, ...]:
    return tuple(rows if d == dim else length for d, length in enumerate(v.shape))


def _replaced(graph: Graph, found: Mapping[Node, Vouched]) -> Graph:
    def replaced(node: Node) -> Node:
        if node in found:
            return found[node].node()
        new = node.map_bodies(lambda body: _replaced(body, found))
        if new is not node and not node.effectful:
            new = new.replace(repeatable=all(n.repeatable for body in new.bodies for n in body.nodes))
        return new

    return graph.with_nodes(map(replaced, graph.nodes))
