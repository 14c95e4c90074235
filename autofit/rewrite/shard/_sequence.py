"""Finding a step's sequence, and telling it from its batch.

Both run through most products of the forward pass, and few of those sum over either. The sequence is the one
that attention runs along. With no attention it is the later of the two, or the only one in a batch of one.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from autofit.cost import ATTENTION_READERS
from autofit.graph import Graph, Node, Phase, Program, Role, kinds, remembered, roles
from autofit.graph.axes import SHIFTS, Axis, shifted
from autofit.graph.batch import Follower, Labels, Seed

# Linear attention sums over the sequence, in fewer than this share of a layer's products.
_MOST_SUMMED_SHARE = 1 / 3


class Tokens(NamedTuple):
    """Where the batch and the sequence lie. A batch of one row lies nowhere.

    Attributes:
      attends: Whether attention runs along the sequence.
    """

    batch: Labels | None
    sequence: Labels
    attends: bool


class _Found(NamedTuple):
    attentions: int
    dim: int
    seed: Seed
    labels: Labels


def tokens(program: Program, named: Mapping[int, int]) -> Tokens | None:
    """None if the step has no sequence. `named` is the user's word on the batch, by input position.

    They are told apart on the step as it was traced, so that fusing its attention moves no argument.
    """
    traced, graph, given = program.traced, program.graph, tuple(named.items())
    batch, sequence = _batch_and_sequence(traced, given)
    if sequence is None:
        return None

    def followed(found: _Found, which: int) -> Labels | None:
        pairs = zip(traced.inputs, graph.inputs)
        seeds = [(v, axis) for old, v in pairs if (axis := found.labels.of(old))]
        if not seeds and (
            own := _batch_and_sequence(graph, given)[which]
        ):  # Made in the step, as patches are.
            seeds = [own.seed]
        return _through_shifts(graph, seeds) if seeds else None

    along = followed(sequence, 1)
    return Tokens(followed(batch, 0) if batch else None, along, sequence.attentions > 0) if along else None


@remembered
def _follower(graph: Graph) -> Follower:
    return Follower(graph)


@remembered
def _batch_and_sequence(
    graph: Graph, named: Sequence[tuple[int, int]]
) -> tuple[_Found | None, _Found | None]:
    found = sorted(_token_axes(graph), key=lambda axis: axis[:2])
    if named:
        seed = graph.inputs[named[0][0]], Axis(named[0][1])
        others = [axis for axis in found if axis.labels.of(seed[0]) != seed[1]]
        labels = _follower(graph).labels((graph.inputs[i], Axis(dim)) for i, dim in named)
        return _Found(0, 0, seed, labels), others[-1] if others else None
    if len(found) > 1:
        return found[0], found[-1]
    data = (v for v in graph.inputs if roles(graph).of(v) is Role.DATA)
    has_one_row = any(len(v.shape) > 1 and v.shape[0] == 1 for v in data)
    return None, found[0] if found and (has_one_row or found[0].attentions) else None


def _token_axes(graph: Graph) -> Iterator[_Found]:
    phases = roles(graph).phases
    work = [node for node in graph.walk() if node.op in kinds.PRODUCTS or node.op in ATTENTION_READERS]
    work = [node for node in work if phases.get(node) is Phase.FORWARD] or work
    results, seen = [node.outputs[0] for node in work], list[Labels]()
    for v in results[:: max(len(results) // 3, 1)]:  # An axis that most have is in one of these.
        for dim in (dim for dim, size in enumerate(v.shape) if size > 1):
            if not any(axis.dim == dim for labels in seen for axis in labels.axes.get(v, ())):
                seen.append(labels := _through_shifts(graph, [seed := (v, Axis(dim))]))
                if (attentions := _attentions(work, labels)) is not None:
                    yield _Found(attentions, dim, seed, labels)


def _attentions(work: Sequence[Node], labels: Labels) -> int | None:
    """How much of `work` mixes the axis as attention does. None unless its entries are tokens."""
    attentions = passed = summed = 0
    for node in work:
        carriers, is_kept = [v for v in node.inputs if v in labels.axes], node.outputs[0] in labels.axes
        if node.op in ATTENTION_READERS:
            attentions += any(axis.dim > 0 for axis in labels.axes.get(node.inputs[0], ()))
        elif any(map(labels.is_ambiguous, carriers)):
            attentions += 1
        else:
            passed += is_kept and len(carriers) == 1
            summed += bool(carriers) and not is_kept
    return attentions if 3 * passed >= len(work) > 1 and summed < _MOST_SUMMED_SHARE * passed else None


def _through_shifts(graph: Graph, seeds: Iterable[Seed]) -> Labels:
    """An axis, followed on where its length changes a little, as in `logits[:, :-1]`."""
    seeds, shifts = list(seeds), [node for node in graph.walk() if node.op in SHIFTS]
    while True:
        labels = _follower(graph).labels(seeds)
        more = [seed for node in shifts for seed in _shifted(node, labels)]
        if not more:
            return labels
        seeds += more


def _shifted(node: Node, labels: Labels) -> Iterator[Seed]:
    for v in (*node.inputs, *node.outputs):
        if (axis := labels.of(v)) and axis.is_plain:
            yield from ((u, axis) for u in shifted(node, v, axis.dim) if u not in labels.axes)
