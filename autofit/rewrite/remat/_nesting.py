"""Checkpoints inside a long loop: keep the carry of only some steps, and run those between again.

Take a forward scan of 11 steps and its backward scan. Untouched, the first stacks 11 steps' residuals. With
two segments of 4 steps, and the 3 steps that are left as a tail, they become:

    for segment in (0..3, 4..7):           # head
        saved.append(carry)
        carry = forward(carry, segment)    # stacks nothing
    carry, residuals = forward(carry, 8..10)
    ...                                    # the loss
    cotangent = backward(cotangent, residuals)
    for segment in (4..7, 0..3):           # head, backward
        _, residuals = forward(saved.pop(), segment)
        cotangent = backward(cotangent, residuals)

That holds 2 carries and at most 4 steps' residuals, for 8 more forward steps. The last loop's body is again
a forward and a backward scan, so it can be nested in the same way.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from autofit.cost import CostModel
from autofit.graph import Const, Graph, Node, Var, is_tiled, prune, regions
from autofit.rewrite.remat._loops import Chooser, move_body, rewrite_pairs

# Given a loop's length: the steps in a segment, and the number of segments that are run again.
Segmenting = Callable[[int], tuple[int, int]]
# The gentlest nestings run one segment again, of these shares of the loop. The next cut it in equal parts,
# where half a part more goes to the tail.
_SINGLE_SEGMENTS, _EQUAL_PARTS = (1 / 4, 1 / 3), (2, 3, 3.5, 4, 4.5, 8)
# One more level of checkpoints pays for about each factor of this many steps, up to a limit on compile time.
_STEPS_PER_LEVEL, _MOST_LEVELS = 8, 3


def segmentings(longest: int) -> Iterator[list[Segmenting]]:
    """Ways to nest a loop, from the gentlest. Each has one segmenting for each level."""
    for share in _SINGLE_SEGMENTS:
        yield [lambda n, share=share: (int(n * share), 1)]  # type: ignore[misc]
    for parts in _EQUAL_PARTS:
        if parts * parts <= longest:
            yield [lambda n, parts=parts: (int(n / parts), int(parts) - 1)]  # type: ignore[misc]
    for levels in range(1, 1 + min(_MOST_LEVELS, round(math.log(max(longest, 1), _STEPS_PER_LEVEL)))):
        yield [_root(level) for level in range(levels + 1, 1, -1)]


def _root(level: int) -> Segmenting:
    def segmenting(length: int) -> tuple[int, int]:
        steps = max(round(length ** (1 - 1 / level)), 1)
        return steps, (length - 1) // steps

    return segmenting


def nest(graph: Graph, levels: Sequence[Segmenting], added: set[Var]) -> Graph:
    """Runs the early steps of each loop in segments, and each segment again before its backward pass.

    The last steps, which take up any remainder, keep their residuals: they are the first to be needed.
    The results of the backward loops over segments are put in `added`.
    """
    if not levels:
        return graph
    consumers = graph.consumers()

    def rewrite(first: Node, second: Node, values: list[Var]) -> tuple[list[Node], list[Node]]:
        if not _can_be_parted(first, second):
            return [first], [second]
        steps, segments = levels[0](first.params["length"])
        if steps < 2 or segments < 1:
            return [first], [second]
        values = [v for v in values if consumers[v] == [second]]
        there, back = _IndexedLoop(first, values, False), _IndexedLoop(second, values, True)
        added.update(back.end)
        return _nest_pair(there, back, steps, segments, lambda body: nest(body, levels[1:], added))

    return rewrite_pairs(graph, rewrite)


def in_two_parts(graph: Graph, cost: CostModel, lean: Chooser, rich: Chooser, share: float) -> Graph:
    """Each loop's last `share` of steps keep what `rich` chooses, and all else what `lean` does."""
    consumers = graph.consumers()

    def rewrite(first: Node, second: Node, values: list[Var]) -> tuple[list[Node], list[Node]]:
        def indexed(choose: Chooser) -> tuple[_IndexedLoop, _IndexedLoop]:
            (there,), (back,) = move_body(first, second, values, cost, choose)
            stacks = [*(v for v in values if consumers[v] == [second]), *there.outputs[len(first.outputs) :]]
            return _IndexedLoop(there, stacks, False), _IndexedLoop(back, stacks, True)

        length = first.params["length"] if _can_be_parted(first, second) and not is_tiled(first) else 0
        if steps := int(share * length):
            (head, head_back), (tail, tail_back) = indexed(lean), indexed(rich)
            if head_back.updated == tail_back.updated:
                numbers = np.arange(length)
                early, late = np.split(numbers, [length - steps])
                if first.params["reverse"]:
                    late, early = np.split(numbers, [steps])
                stacks: list[dict[Var, Var]] = [{}, {}]
                forward = _in_turn((head, tail), (early, late), stacks)
                return forward, _in_turn((tail_back, head_back), (late, early), stacks[::-1])
        return move_body(first, second, values, cost, lean)

    return rewrite_pairs(graph, rewrite)


def _can_be_parted(first: Node, second: Node) -> bool:
    is_reversed = first.op == "scan" and first.params["reverse"] != second.params["reverse"]
    return is_reversed and first.repeatable and not second.effectful


class _IndexedLoop:
    """A scan that can run any of its steps, given their numbers.

    It reads its `xs` and writes its `ys` in place by step number, so that running a part of the loop
    copies no part of the weights. Only the `residuals` are still stacked. `updated` has the place in the
    carry of each of the `xs` that the loop overwrites.
    """

    def __init__(self, scan: Node, residuals: Sequence[Var], may_overwrite: bool) -> None:
        self.scan = scan
        consts, carry, xs = scan.scan_inputs(list(zip(scan.inputs, scan.body.inputs)))
        ends, ys = scan.scan_outputs(list(zip(scan.outputs, scan.body.outputs)))
        self.taken = [outer for outer, _ in xs if outer in residuals]
        self.given = {outer: inner for outer, inner in ys if outer in residuals}
        step = Var(jax.core.ShapedArray((), np.int32))
        written = [
            (outer, outer.like(), inner, outer.like()) for outer, inner in ys if outer not in residuals
        ]
        replaced = {new: old for new, old in regions.overwritten(scan).items() if old not in residuals}
        replaced = replaced if may_overwrite else {}
        current = {replaced[outer]: old for outer, old, *_ in written if outer in replaced}
        stepped = [
            (outer, current.get(outer) or outer.like(), v) for outer, v in xs if outer not in residuals
        ]
        read = [each for each in stepped if each[0] not in current]

        self.consts = [outer for outer, *_ in (*consts, *read)]
        starts = [replaced.get(outer) or outer.like() for outer, *_ in written]
        self.blanks = [scan.helper("zeros", [], [v], aval=v.aval) for v in starts if v not in current]
        self.start = [*(outer for outer, _ in carry), *starts]
        self.updated = {v: i for i, v in enumerate(self.start) if i >= len(carry) and v in current}
        self.end = [outer for outer, *_ in (*ends, *written)]
        self.body = Graph(
            [*(v for _, v, *_ in (*consts, *read, *carry, *written)), step]
            + [inner for outer, inner in xs if outer in residuals],
            [scan.helper("take_step", [whole, step], [inner]) for _, whole, inner in stepped]
            + list(scan.body.nodes)
            + [scan.helper("put_step", [old, inner, step], [new]) for _, old, inner, new in written],
            [*(inner for _, inner in ends), *(new for *_, new in written), *self.given.values()],
        )

    def run(self, consts: Sequence[Var], carry: Sequence[Var], steps: Var, stacks: dict[Var, Var]) -> Node:
        """The scan over `steps`. It takes its residuals from `stacks`, or leaves them there."""
        (length,) = steps.shape
        stacks.update({outer: inner.stacked(length) for outer, inner in self.given.items()})
        inputs = [*consts, *carry, steps, *(stacks[v] for v in self.taken)]
        outputs = [*(v.like() for v in self.end), *(stacks[v] for v in self.given)]
        return _scan(self.scan, _fresh(self.body), inputs, outputs, len(consts), len(carry), length)


def _in_turn(
    loops: Sequence[_IndexedLoop], steps: Sequence[np.ndarray], stacks: Sequence[dict[Var, Var]]
) -> list[Node]:
    """Two forms of one loop, each over its own steps."""
    (one, other), carried = loops, len(loops[0].end)
    start = one.run(one.consts, one.start, _numbers(steps[0]), stacks[0])
    rest = other.run(other.consts, start.outputs[:carried], _numbers(steps[1]), stacks[1])
    return [*one.blanks, start, rest.replace(outputs=[*other.end, *rest.outputs[carried:]])]


def _fresh(body: Graph) -> Graph:
    names = {v: v.like() for v in body.inputs}
    nodes = [node.cloned(names) for node in body.nodes]
    return Graph([names[v] for v in body.inputs], nodes, [names.get(v, v) for v in body.outputs])


def _scan(
    like: Node, body: Graph, inputs: list[Var], outputs: list[Var], consts: int, carry: int, length: int
) -> Node:
    params = {**like.params, "num_consts": consts, "num_carry": carry, "length": length}
    return like.replace(body=body, inputs=inputs, outputs=outputs, params=params)


def _rolled(scan: Node) -> Node:
    return scan.replace(params={**scan.params, "unroll": 1})


def _numbers(array: np.ndarray) -> Const:
    return Const(jax.core.ShapedArray(array.shape, np.int32), array.astype(np.int32))


def _like(values: Sequence[Var]) -> list[Var]:
    return [v.like() for v in values]


def _nest_pair(
    there: _IndexedLoop, back: _IndexedLoop, steps: int, segments: int, deeper: Callable[[Graph], Graph]
) -> tuple[list[Node], list[Node]]:
    """The four loops of the example above: two in place of each scan."""
    numbers, length = np.arange(there.scan.params["length"]), steps * segments
    if there.scan.params["reverse"]:
        rest, segmented = np.split(numbers, [-length])
    else:
        segmented, rest = np.split(numbers, [length])
    early, late, carried = _numbers(segmented.reshape(segments, steps)), _numbers(rest), len(there.start)

    head, stacks = _head(there, early), dict[Var, Var]()
    tail = there.run(there.consts, head.outputs[:carried], late, stacks)
    tail = tail.replace(outputs=[*there.end, *tail.outputs[carried:]])
    tail_back = back.run(back.consts, back.start, late, stacks)
    consts, body = [*there.consts, *back.consts], deeper(_segment_again(there, back, steps))
    inputs = [*consts, *tail_back.outputs, early, *head.outputs[carried:]]
    head_back = _scan(_rolled(back.scan), body, inputs, back.end, len(consts), len(back.start), segments)
    return [*there.blanks, head, tail], [*back.blanks, tail_back, head_back]


def _head(there: _IndexedLoop, early: Var) -> Node:
    """The loop over the rows of `early`, a segment each. It stacks only the state that each starts from."""
    consts, carry, segment = _like(there.consts), _like(there.end), early.unstacked()
    state, segments = carry[: there.scan.params["num_carry"]], early.shape[0]
    inner = there.run(consts, carry, segment, {})
    body = Graph([*consts, *carry, segment], [inner], [*inner.outputs[: len(carry)], *state])
    inputs = [*there.consts, *there.start, early]
    outputs = [*_like(carry), *(v.stacked(segments) for v in state)]
    return _scan(_rolled(there.scan), body, inputs, outputs, len(consts), len(carry), segments)


def _segment_again(there: _IndexedLoop, back: _IndexedLoop, steps: int) -> Graph:
    """The body that runs one segment forward from its saved state, and then backward."""
    consts, back_consts, carry, back_carry = map(_like, (there.consts, back.consts, there.end, back.end))
    fixed, saved = there.scan.params["num_consts"], there.scan.params["num_carry"]
    segment, stacks = Var(jax.core.ShapedArray((steps,), np.int32)), dict[Var, Var]()
    blanks = [node.replace(outputs=[v]) for node, v in zip(there.blanks, carry[saved:])]
    # A segment's steps are overwritten only after it has run again, so it reads them from the carry.
    stepped = zip(there.consts[fixed:], consts[fixed:])
    current = {inner: back_carry[back.updated[v]] for v, inner in stepped if v in back.updated}
    forward = there.run(consts, carry, segment, stacks).rewired(current)
    backward = back.run(back_consts, back_carry, segment, stacks)
    inputs = [*consts, *back_consts, *back_carry, segment, *carry[:saved]]
    return prune(Graph(inputs, [*blanks, forward, backward], backward.outputs))
