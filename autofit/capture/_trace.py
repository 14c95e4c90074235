"""One call of a step, as a jaxpr over flat arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from autofit import _compat as compat
from autofit._base.errors import AutofitError, InputError
from autofit._base.user_code import describe_failure
from autofit.capture._arguments import ARRAYS, Call, abstract
from autofit.capture._order import KeyOrder
from autofit.capture._step import Step


class Results(NamedTuple):
    """Makes what the step returns from its flat outputs. `statics` are the other leaves, by position.

    `paths` say where in the result each output lies.
    """

    tree: Any
    statics: dict[int, Any]
    order: KeyOrder
    paths: list[str]

    def __call__(self, arrays: Sequence[Any]) -> Any:
        if self.statics:
            arrays = list(arrays)
            for position, value in self.statics.items():
                arrays.insert(position, value)
        return self.order.restore(self.tree.unflatten(arrays))


class Trace(NamedTuple):
    """`closed` takes the call's arrays, and then `extra`: outer tracers, or constants that were hoisted."""

    closed: Any
    results: Results
    extra: Sequence[Any] = ()

    @property
    def extra_specs(self) -> list[jax.ShapeDtypeStruct]:
        avals = self.closed.in_avals[len(self.closed.in_avals) - len(self.extra) :]
        return [
            jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type, is_ref=compat.is_ref(a))
            for a in avals
        ]

    @property
    def holds_tracers(self) -> bool:
        return any(isinstance(x, jax.core.Tracer) for x in self.extra)


def trace(step: Step, call: Call) -> Trace:
    returned: list[Results] = []

    def flat(*arrays: Any) -> list[Any]:
        args, kwargs = call.rebuilt(arrays)
        result = step.pure(*args, **kwargs)
        # Behind Flax's bridge, the order stays part of the result until Flax has rebuilt that.
        result, order = result if step.pure is step.bare else (result, KeyOrder())
        leaves, tree = jax.tree.flatten(result)
        statics = {i: x for i, x in enumerate(leaves) if not isinstance(x, ARRAYS)}
        paths = [jax.tree_util.keystr(path) for path in compat.attribute_paths(result)]
        returned.append(Results(tree, statics, order, [p for i, p in enumerate(paths) if i not in statics]))
        return [x for x in leaves if isinstance(x, ARRAYS)]

    try:
        arrays = [x if isinstance(x, jax.core.Tracer) else abstract(x) for x in call.arrays]
        closed = compat.even_without_cudnn(lambda: jax.make_jaxpr(flat)(*arrays))
    except AutofitError:
        raise
    except Exception as error:
        raise InputError(
            f"The step cannot be traced. {describe_failure(error)}\n"
            "autofit needs a step that jax.jit accepts: check that jax.eval_shape runs it on these arguments."
        ) from error
    closed, tracers = _lift_tracers(closed)
    return Trace(closed, returned[-1], tracers)


def _lift_tracers(closed: Any) -> tuple[Any, list[Any]]:
    """Makes inputs of the outer tracers that the step closes over."""
    tracers = [c for c in closed.consts if isinstance(c, jax.core.Tracer)]
    if not tracers:
        return closed, []

    def lifted(args: Sequence[Any], given: Sequence[Any]) -> Any:
        rest = iter(given)
        consts = [next(rest) if isinstance(c, jax.core.Tracer) else c for c in closed.consts]
        return jax.core.eval_jaxpr(closed.jaxpr, consts, *args)

    return jax.make_jaxpr(lifted)(closed.in_avals, tracers), tracers
