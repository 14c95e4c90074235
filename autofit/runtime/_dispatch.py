"""From a call to what runs it, tracing when `jax.jit` would and compiling no more often.

A call is looked up in three ways, each slower than the last:

1. By its signature and its Python numbers, among calls seen before.
2. By tracing it, and comparing that with earlier traces. See `capture/_template.py`.
3. By asking the source of plans.
"""

import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from autofit import _compat as compat
from autofit._base.errors import InputError
from autofit.capture import (
    Call,
    NumpyPart,
    Results,
    Step,
    Template,
    Trace,
    from_trace,
    result_types,
    trace,
    trace_checked,
)
from autofit.rewrite import Plan, placement_part
from autofit.runtime._choice import Choice, PlanSource, Request
from autofit.runtime._debugging import not_debugging
from autofit.runtime._moves import Origins, as_written
from autofit.runtime._signature import Signature, accepts

# Enough for numbers that cycle through a few settings. A step count never returns, and must not pile up.
_REMEMBERED_NUMBERS = 64
# Hoisting settles after a few compiles. This many means that it never will.
_MANY_VARIANTS = 8
_MOST_NAMES = 3  # A rate in each of a hundred layers would otherwise fill the screen.

_COSTS_A_TRACE = (
    "The values computed from them are now traced, so one executable serves them all, but the step's Python "
    "code runs again for each new number. Pass them as arrays, with jnp.asarray, to save that time."
)
_COSTS_A_COMPILE = (
    "Each new value is compiled, because it changes the step's operations, or a shard_map, a kernel or a "
    "callback closes over it. Pass them as arrays, with jnp.asarray, or keep to a few values."
)


@dataclasses.dataclass(eq=False)
class Variant:
    """One compiled form of the step, and the call that it was made for."""

    choice: Choice
    template: Template
    signature: Signature
    numbers: tuple[str, ...]


class Bound(NamedTuple):
    """How to run a call: the variant takes its arrays and then `extra`. `numpy` must pass it first."""

    variant: Variant
    extra: Sequence[Any]
    results: Results
    numpy: NumpyPart | None = None


class _Seen(NamedTuple):
    signature: Signature
    by_numbers: dict[tuple[str, ...], Bound]


class Dispatcher:
    def __init__(self, step: Step, source: PlanSource, say_once: Callable[[str], None]) -> None:
        self._step, self._source, self._say_once = step, source, say_once
        self.lock = threading.RLock()
        self._variants: list[Variant] = []  # The newest first, as in `_seen`.
        self._seen: list[_Seen] = []
        self._recent: list[_Seen] = []
        self._traces_epoch: object = None
        self._executables_epoch: object = None
        self._reads_layouts = False
        self._origins = Origins()
        self._reported: set[str] = set()

    def known(self, call: Call, is_nested: bool) -> Bound | None:
        is_current = self._traces_epoch is compat.traces_epoch()
        seen = self._find(self._signature(call, is_nested)) if is_current else None
        return seen.by_numbers.get(call.numbers) if seen else None

    def to_run(self, call: Call, is_nested: bool) -> Bound:
        if (bound := self.known(call, is_nested)) is None:
            bound = self._bind(call, self._source.choose, lambda variant: True, is_nested=is_nested)
        if bound.numpy and bound.numpy.watched:
            bound.numpy.check(call)
        return bound

    def to_tune(self, call: Call) -> Bound:
        return self._bind(call, self._source.measure, lambda variant: not variant.choice.is_provisional)

    def to_lower(self, call: Call) -> Bound:
        """A `Lowered` takes the step's arguments and no others, so none of its constants is hoisted."""

        def suits(variant: Variant) -> bool:
            return not variant.choice.is_provisional and not variant.template.groups

        return self._bind(call, self._source.measure, suits, may_hoist=False)

    def result_types(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        as_given = (lambda call: self._as_given(call, is_nested=False)[0]) if self._origins else None
        return result_types(self._step, args, kwargs, as_given)

    def clear(self) -> None:
        with self.lock:
            self._variants, self._seen, self._recent = [], [], []

    def notice_layouts(self, call: Call) -> bool:
        """Whether `call` is the first with a layout of its own. From then on, signatures have layouts."""
        is_first = not self._reads_layouts and bool(call.layouts())
        self._reads_layouts |= is_first
        return is_first

    def tighten(self, call: Call, variant: Variant, peak_bytes: int) -> bool:
        """Gives `variant` a plan that takes less memory, if there is one."""
        with self.lock, compat.not_checking_variance(), not_debugging():
            placed = placement_part(variant.choice.plan)
            request = Request(self._step, call, variant.choice.captured, self._say_once, placed=placed)
            choice = self._source.tighten(request, peak_bytes)
            variant.choice = choice or variant.choice
            self._note_moves(variant.choice)
            return choice is not None

    def _note_moves(self, choice: Choice) -> None:
        self._origins.add(placement_part(choice.plan), choice.captured, choice.mover.places)

    def _as_given(self, call: Call, is_nested: bool) -> tuple[Call, Plan]:
        if is_nested or not self._origins:
            return call, Plan()
        return self._origins.as_given(call, list(map("".join, self._step.leaf_names(call))))

    def _signature(self, call: Call, is_nested: bool) -> Signature:
        context = compat.jit_context(), is_nested, self._step.pure
        layouts = call.layouts() if self._reads_layouts else {}
        return Signature(context, call.kinds, call.places, layouts, call.tree, (call.orders, call.numpy))

    def _find(self, signature: Signature) -> _Seen | None:
        for entries in (self._recent, self._seen):
            for seen in entries:
                if seen.signature == signature:
                    self._recent = [seen]
                    return seen
        return None

    def _forget_what_jax_forgot(self) -> None:
        if self._executables_epoch is not (epoch := compat.executables_epoch()):
            self._variants, self._executables_epoch = [], epoch
        # This may have been another function's cache. If so, the next trace finds its variant again.
        if self._traces_epoch is not (epoch := compat.traces_epoch()):
            self._seen, self._recent = [], []
            self._traces_epoch = epoch

    def _bind(
        self,
        call: Call,
        ask: Callable[[Request], Choice],
        suits: Callable[[Variant], bool],
        is_nested: bool = False,
        may_hoist: bool = True,
    ) -> Bound:
        with self.lock:
            self._forget_what_jax_forgot()
            self.notice_layouts(call)
            signature = self._signature(call, is_nested)
            seen = self._find(signature)
            if seen and (bound := seen.by_numbers.get(call.numbers)) and suits(bound.variant):
                return bound

            call, placed = self._as_given(call, is_nested)
            call, placed, arrivals = (call, placed, {}) if is_nested else as_written(self._step, call, placed)

            def ask_as_placed(request: Request) -> Choice:
                captured = dataclasses.replace(request.captured, arrivals=arrivals)
                return ask(dataclasses.replace(request, captured=captured, placed=placed))

            # Comparing traces says nothing of their derivatives, which a nested step must keep.
            usable = (
                [] if is_nested else [v for v in self._variants if v.choice.captured.arrivals == arrivals]
            )
            usable = [v for v in usable if suits(v) and _serves(v, call, signature)]
            alike = (other for other in self._seen if other.signature.python == signature.python)
            known = (other.by_numbers.get(call.numbers) for other in alike)
            bound = next((b for b in known if b and b.variant in usable), None)
            if bound is None:
                traced = self._trace(call, is_new=seen is None)
                numpy = NumpyPart(self._step, call, traced.closed) if self._step.bare and call.numpy else None
                bound = self._from_trace(
                    call,
                    signature,
                    traced,
                    usable,
                    ask_as_placed,
                    is_nested,
                    may_hoist,
                )._replace(numpy=numpy)
                self._report_numbers(call, bound, usable)
                if traced.holds_tracers:  # They are valid only in this call.
                    return bound
                if not is_nested and bound.variant not in self._variants:
                    self._variants.insert(0, bound.variant)
                    self._note_moves(bound.variant.choice)

            if seen is None:
                seen = _Seen(signature, {})
                self._seen = [seen, *self._seen]
            seen.by_numbers[call.numbers] = bound
            if len(seen.by_numbers) > _REMEMBERED_NUMBERS:
                del seen.by_numbers[next(iter(seen.by_numbers))]
            return bound

    def _trace(self, call: Call, is_new: bool) -> Trace:
        try:
            return (trace_checked if self._step.bare and is_new else trace)(self._step, call)
        except InputError as error:
            if isinstance(error.__cause__, jax.errors.KeyReuseError):  # The user asked JAX for this error.
                raise error.__cause__ from None
            raise

    def _from_trace(
        self,
        call: Call,
        signature: Signature,
        traced: Trace,
        usable: Sequence[Variant],
        ask: Callable[[Request], Choice],
        is_nested: bool,
        may_hoist: bool,
    ) -> Bound:
        template, alike = Template(traced.closed), None
        for variant in usable:
            difference = variant.template.compare(traced)
            if (inputs := variant.template.inputs(difference)) is not None:
                return Bound(variant, inputs, traced.results)
            if alike is None and difference.is_only_constants:
                alike = variant, difference
        if alike and may_hoist and alike[0].numbers != call.numbers:
            template, traced = alike[0].template.widened(traced, alike[1]) or (template, traced)

        captured, likely = from_trace(self._step, call, traced), alike[0].choice.plan if alike else None
        with compat.not_checking_variance(), not_debugging():
            choice = ask(Request(self._step, call, captured, self._say_once, is_nested, likely))
        return Bound(Variant(choice, template, signature, call.numbers), traced.extra, traced.results)

    def _report_numbers(self, call: Call, bound: Bound, usable: Sequence[Variant]) -> None:
        """Says once what changing numbers cost: a trace each, or a compile each."""
        before = next((v.numbers for v in usable if v.numbers != call.numbers), None)
        if bound.extra or bound.variant.numbers != call.numbers:
            cost = _COSTS_A_TRACE
        elif len(usable) + 1 >= _MANY_VARIANTS:
            cost = _COSTS_A_COMPILE
        else:
            return
        if before is None or cost in self._reported:
            return
        self._reported.add(cost)
        changed = [i for i, old, new in zip(call.number_positions(), before, call.numbers) if old != new]
        names = ", ".join(self._step.names(call, changed[:_MOST_NAMES]))
        self._say_once(
            f"{self._step.name} is given Python numbers that change between calls ({names}). {cost}"
        )


def _serves(variant: Variant, call: Call, signature: Signature) -> bool:
    return variant.signature == signature or (
        variant.signature.without_arrays() == signature.without_arrays()
        and accepts(variant.choice, call, signature.layouts)
    )
