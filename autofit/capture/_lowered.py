"""A step's flat stages, as `jax.stages` objects that take and return what the step does."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from autofit import _compat as compat
from autofit._base.errors import InputError
from autofit.capture._arguments import Call
from autofit.capture._runner import Runner
from autofit.capture._step import Step, with_objects_cloned
from autofit.capture._trace import Results, trace


def with_signature(
    step: Step, call: Call, results: Results, flat: jax.stages.Lowered, runner: Runner
) -> jax.stages.Lowered:
    """Once compiled it takes arguments like those of `call`, with or without the static ones."""
    count, statics, in_tree = _count(call.tree), call.statics(), call.traced_tree()

    def run(executable: jax.stages.Compiled, /, *args: Any, **kwargs: Any) -> Any:
        def handler(*args: Any, **kwargs: Any) -> Any:
            complete = len(args) + len(kwargs) == count
            given = step.flatten(args, kwargs, has_static=complete)
            if given.traced_tree() != in_tree or (complete and given.statics() != statics):
                raise InputError(
                    f"{step.name} was compiled for arguments with another structure, or other static values. "
                    "Call the step itself, or lower it again for these."
                )
            return results(runner(executable, *given.arrays))

        return step.enter(args, kwargs, handler, runs=True)

    adapter = compat.Adapter(run, runner.described, runner.lower_whole if runner.captured.unchanged else None)
    return compat.with_signature(flat, in_tree, _traced_tree(results), adapter)


def traced_with_signature(
    step: Step,
    call: Call,
    results: Results,
    flat: jax.stages.Traced,
    lower: Callable[[], jax.stages.Lowered],
    runner: Runner,
) -> jax.stages.Traced:
    """`lower` gives the flat lowering for the target. It serves unless other platforms are asked for."""

    def lowered(**options: Any) -> jax.stages.Lowered:
        if any(options.values()):
            return with_signature(step, call, results, flat.lower(**options), runner.whole())
        return with_signature(step, call, results, lower(), runner)

    return compat.traced_with_signature(flat, call.traced_tree(), _traced_tree(results), lowered)


def result_types(
    step: Step, args: Sequence[Any], kwargs: dict[str, Any], as_given: Callable[[Call], Call] | None
) -> Any:
    """What the step returns, with a `ShapeDtypeStruct` for each array.

    If a plan has moved arguments, `as_given` gives them back the types that the step was written for.
    """
    args, kwargs = step.bind(args, kwargs)
    if as_given is None and (compat.is_jit(step.fn) or compat.is_nnx_jit(step.fn)):
        return step.fn.eval_shape(*args, **kwargs)

    def handler(*args: Any, **kwargs: Any) -> Any:
        call = step.flatten(args, kwargs)
        traced = trace(step, as_given(call) if as_given else call)
        avals = traced.closed.out_avals
        return traced.results([jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in avals])

    # Flax gives the step's own results only as it writes the others back, so it gets copies to write to.
    args, kwargs = with_objects_cloned((args, kwargs))
    return step.enter_bound(args, kwargs, handler, runs=compat.holds_nnx((args, kwargs)))


def _traced_tree(results: Results) -> Any:
    marks = [None if i in results.statics else 0 for i in range(results.tree.num_leaves)]
    return jax.tree.structure(results.tree.unflatten(marks))


def _count(arguments: Any) -> int:
    return sum(len(part.children()) for part in arguments.children())
