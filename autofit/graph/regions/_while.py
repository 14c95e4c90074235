"""`while`: operands are the test's consts, the body's consts and the carry. Results are the carry."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import lax

from autofit.graph._ir import Node, Var, is_read
from autofit.graph._meshes import MeshMap
from autofit.graph._source import is_fallback
from autofit.graph.regions._rule import Body, Link, Prune, Rule, giving, paired, taking, trimmed

T = TypeVar("T")


def _parts(node: Node, items: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
    a, b = node.params["cond_nconsts"], node.params["cond_nconsts"] + node.params["body_nconsts"]
    return list(items[:a]), list(items[a:b]), list(items[b:])


class While(Rule):
    is_loop = True

    def load(self, eqn: Any) -> tuple[dict[str, Any], Sequence[Any]]:
        counts = {name: eqn.params[name] for name in ("cond_nconsts", "body_nconsts")}
        return counts, [eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]]

    def links(self, node: Node) -> Iterator[Link]:
        *consts, init = _parts(node, node.inputs)
        _, body = node.bodies
        for inner, own in zip(node.bodies, consts):
            yield from paired([*own, *init], inner.inputs)
            yield from paired(body.outputs, inner.inputs[len(own) :], feedback=True)
        yield from paired(body.outputs, node.outputs)
        yield from paired(init, node.outputs)  # It may make no trip.

    def restrict(self, node: Node, used: Sequence[bool], prune: Prune) -> Node:
        a, b = node.params["cond_nconsts"], node.params["body_nconsts"]
        test = prune(node.bodies[0])
        tested = is_read(test)
        carried = [x or y for x, y in zip(used, tested[a:])]
        while True:
            body = giving(node.bodies[1], carried, prune)
            read = is_read(body)
            needed = [x or y for x, y in zip(carried, read[b:])]
            if needed == carried:
                break
            carried = needed
        bodies = taking(test, tested[:a] + carried), taking(body, read[:b] + carried)
        counts = {"cond_nconsts": sum(tested[:a]), "body_nconsts": sum(read[:b])}
        return trimmed(node, bodies, tested[:a] + read[:b] + carried, carried, **counts)

    def run(
        self, node: Node, args: Sequence[Any], bodies: Sequence[Body], meshes: MeshMap | None
    ) -> Sequence[Any]:
        (test, body), (test_consts, consts, init) = bodies, _parts(node, args)

        def goes_on(carry: list[Any]) -> Any:
            return test([*test_consts, *carry])[0]

        def trip(carry: list[Any]) -> list[Any]:
            return list(body([*consts, *carry]))

        if not node.bodies[0].outputs[0].shape:
            return lax.while_loop(goes_on, trip, init)

        # Under `vmap` each row has its own test. The loop runs until all are done, and those that are, wait.
        def masked_trip(carry: list[Any]) -> list[Any]:
            going = goes_on(carry)
            return [
                lax.select(lax.broadcast_in_dim(going, jnp.shape(old), range(going.ndim)), new, old)
                for new, old in zip(trip(carry), carry)
            ]

        return lax.while_loop(lambda carry: goes_on(carry).any(), masked_trip, init)

    def trips(self, node: Node) -> int:
        return 0 if is_fallback(node) else 1

    def operands(self, node: Node) -> Sequence[Sequence[int]]:
        test_consts, consts, carry = _parts(node, range(len(node.inputs)))
        return [test_consts + carry, consts + carry]

    def results(self, node: Node) -> Sequence[Sequence[Var]]:
        return [node.bodies[1].outputs]

    def decider(self, node: Node) -> Var:
        return node.bodies[0].outputs[0]

    def carry(self, node: Node) -> range:
        return range(node.params["cond_nconsts"] + node.params["body_nconsts"], len(node.inputs))
