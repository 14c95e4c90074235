"""Running a rewritten step inside someone else's `jit`, `grad` or `vmap`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from autofit import _compat as compat
from autofit._base.log import say
from autofit.capture import Captured
from autofit.graph import Graph


def transformable(captured: Captured, graph: Graph | None) -> Callable[..., Sequence[Any]]:
    """`graph` as a flat function. It has lost its custom rules, so derivatives use the untouched step."""
    if graph is None:
        return captured.untouched
    if any(compat.is_ref(v.aval) for node in graph.walk() for v in node.inputs):
        say(f"{captured.name} uses a jax.Ref, so it runs untouched here. Put the decorator outermost.")
        return captured.untouched

    @jax.custom_jvp
    def step(*args: Any) -> list[Any]:
        return compat.call_unchecked(
            functools.partial(captured.evaluate, graph, None), args, captured.out_avals
        )

    def step_jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def untouched(*values: Any) -> list[Any]:
            given = dict(zip(moving, values))
            return list(captured.untouched(*(given.get(i, x) for i, x in enumerate(primals))))

        return jax.jvp(untouched, [primals[i] for i in moving], [tangents[i] for i in moving])

    step.defjvp(step_jvp, symbolic_zeros=True)
    return jax.jit(step)
