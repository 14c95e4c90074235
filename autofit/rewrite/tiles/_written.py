"""New nodes, written as a JAX function."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from autofit.graph import Node, Var, from_jaxpr, place


def written_as(fn: Callable[..., Any], inputs: Sequence[Var], like: Node) -> list[Node]:
    """The nodes of `fn` on `inputs`, on behalf of `like`. The last gives the result."""
    with like.context.manager:
        jaxpr = jax.make_jaxpr(fn)(*(v.aval for v in inputs))
    graph = place(from_jaxpr(jaxpr), [v.sharding for v in inputs])
    names = dict(zip(graph.inputs, inputs))
    return [node.cloned(names).replace(source=like.source) for node in graph.nodes]
