"""Telling a batch from a layer's width.

Both can often be split exactly, and in a wide model the width covers more bytes. But a width is an axis
of the weights, and the forward pass sums over it. These are hints: no value depends on them.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from autofit.graph import Graph, Node, Phase, Var, kinds, ragged, roles
from autofit.graph.batch._labels import Follower, Labels, Seed, is_transparent

# The forward pass may sum over a batch now and then, as a covariance does. It sums over a width all along.
_MOST_SUMMED_SHARE = 1 / 8
# An axis that looks like a width in some way is still a batch if it meets this share of the products.
_EVERYWHERE_SHARE = 3 / 4


class _Traits(NamedTuple):
    passed: int  # Products that the axis runs through, or that sum over it for a gradient.
    summed: int  # Products that sum over it on the way forward.
    trained: bool  # A gradient, or something updated by one, leaves the step with this axis.

    @property
    def is_plain(self) -> bool:
        return not self.trained and self.summed < _MOST_SUMMED_SHARE * max(self.passed, 1)


def likely_batches(graph: Graph, follower: Follower) -> list[tuple[Seed, Labels]]:
    """The axes that may be a batch, those that cover the most bytes first."""
    products = [(node, roles(graph).phases[node]) for node in _products(graph)]
    products = [(node, side) for node, side in products if side is not Phase.OUTSIDE] or products
    trained = set(roles(graph).trained)
    touching = defaultdict(list)
    for node, side in products:
        for v in (*node.inputs, *node.outputs):
            touching[v].append((node, side))
    found = [(axis, _traits(axis[1], touching, trained)) for axis in follower.candidates(graph)]
    most = max((traits.passed for _, traits in found if traits.is_plain), default=0)

    def is_likely(traits: _Traits) -> bool:
        if traits.is_plain:
            return traits.passed > 0 or most == 0
        # Per-example latents are trained, and a covariance loss sums over the batch.
        everywhere = traits.passed + traits.summed >= _EVERYWHERE_SHARE * len(products)
        return (
            everywhere and (traits.passed > most or not products) and not (traits.trained and traits.summed)
        )

    likely = [(axis, traits) for axis, traits in found if is_likely(traits)]
    if not products:
        likely = [(axis, traits) for axis, traits in likely if traits.is_plain] or likely
    return sorted((axis for axis, _ in likely), key=lambda axis: -axis[1].covered_bytes())


def batch_values(graph: Graph) -> set[Var]:
    """The values that carry the batch axis of `graph`, or of a body in it."""
    found = likely_batches(graph, Follower(graph))
    values = set(found[0][1].axes) if found else set()
    bodies = [body for node in graph.nodes for body in node.bodies if values.isdisjoint(body.inputs)]
    return values.union(*map(batch_values, bodies))


def _products(graph: Graph) -> Iterator[Node]:
    """Those that an axis can be followed to."""
    for node in graph.nodes:
        if is_transparent(node):
            for body in node.bodies:
                yield from _products(body)
        elif node.op in kinds.PRODUCTS | ragged.PRODUCTS:
            yield node


def _traits(labels: Labels, touching: Mapping[Var, list[tuple[Node, Phase]]], trained: set[Var]) -> _Traits:
    """`touching` has the products that read or make each value."""
    passed = summed = 0
    for node, side in {product for v in labels.axes for product in touching.get(v, ())}:
        if node.outputs[0] not in labels.axes and side is not Phase.BACKWARD:
            summed += 1
        elif not any(map(labels.is_ambiguous, (*node.inputs, *node.outputs))):
            passed += 1
    return _Traits(passed, summed, not trained.isdisjoint(labels.axes))
