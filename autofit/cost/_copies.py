"""The arrays that XLA adds around a product or a kernel, which no value of the graph stands for."""

from collections.abc import Iterator
from typing import NamedTuple

from autofit.cost._collectives import added_bytes
from autofit.cost._constants import Traits
from autofit.cost._kernels import ATTENTION_READERS, attention_call
from autofit.graph import Graph, Var, ragged
from autofit.graph.kinds import PRODUCTS


class Copy(NamedTuple):
    """It takes `size` bytes from node `start` to node `end`, both included."""

    start: int
    end: int
    size: int


def copies(graph: Graph, traits: Traits) -> list[Copy]:
    return [*_unsharded(graph), *_workspaces(graph), *(_expanded(graph) if traits.expands_ragged else ())]


def _workspaces(graph: Graph) -> Iterator[Copy]:
    for i, node in enumerate(graph.nodes):
        if node.op in ATTENTION_READERS:
            yield Copy(i, i, attention_call(node).workspace)


def _unsharded(graph: Graph) -> Iterator[Copy]:
    """A weight is gathered beside the product before its own. A gradient is first a whole partial sum.

    Each product is taken to gather for itself, as in a `scan` and under the barriers that a plan's sharding
    adds. Unrolled layers that were sharded by hand may keep their gathered weights, and take more.
    """
    places = [i for i, node in enumerate(graph.nodes) if node.op in PRODUCTS]
    for before, i in zip(places[:1] + places, places):
        for v, size in added_bytes(graph.nodes[i]).items():
            yield Copy(before if v in graph.nodes[i].inputs else i, i, size)


def _expanded(graph: Graph) -> Iterator[Copy]:
    """The rows of a ragged product, masked for each group. XLA makes them once for all who read them."""
    found: dict[tuple[Var, Var], Copy] = {}
    for i, node in enumerate(graph.nodes):
        if node.op in ragged.PRODUCTS:
            left, right, groups = node.inputs[:3]
            count = node.params["groups"] if node.op == ragged.ROUTED_DOT else groups.shape[-1]
            _, right_dim = ragged.row_dims(node.params["ragged_dot_dimension_numbers"])
            for v in [left] if right_dim is None else [left, right]:
                found[v, groups] = found.get((v, groups), Copy(i, i, count * v.bytes))._replace(end=i)
    yield from found.values()
