"""`fit_keras`: `fit_memory` for the steps that Keras's `fit`, `evaluate` and `predict` run.

Keras puts each step under a `jax.jit` of its own, inside which no fit can be confirmed, and puts that
in a function that reads an iterator, which cannot be traced. So the step is jitted and fitted here, and
Keras is asked to build its loop around that as it would around a step that is not to be compiled.
"""

import contextlib
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from autofit._base.errors import AutofitError, DoesNotFitError, InputError
from autofit._base.log import say
from autofit.api._fit import fit_memory
from autofit.report import Report
from autofit.runtime import Wrapper

# The groups of variables in each step's state, in Keras's order.
_GROUPS = {
    "train": ("trainable", "non_trainable", "optimizer", "metrics"),
    "test": ("trainable", "non_trainable", "metrics"),
    "predict": ("trainable", "non_trainable"),
}
# These speak of the training's own batch and arithmetic.
_ONLY_FOR_TRAINING = ("precision", "donate", "batch_axes", "independent_rows")


def fit_keras(model: Any, budget: int | str = "auto", **settings: Any) -> "FittedModel":
    """Makes `model.fit`, `evaluate`, `predict` and their `_on_batch` forms fit, for a Keras 3 model on JAX.

    Call it before or after `model.compile`. A second call replaces the settings of the first.

    Args:
      model: A `keras.Model`, which is changed in place. What it saves is not.
      budget: As for `fit_memory`.
      **settings: Any other setting of `fit_memory`. Only training takes `precision`, `donate`, `batch_axes`
        and `independent_rows`.

    Returns:
      An object with the steps' `reports`, and with `tune`, which gives one before anything runs.
    """
    keras = sys.modules.get("keras")
    if keras is None or not isinstance(model, keras.Model):
        raise InputError(
            f"fit_keras takes a keras.Model, not a {type(model).__name__}. For a step, use fit_memory."
        )
    if (backend := keras.config.backend()) != "jax":
        raise InputError(
            f"Keras is running on {backend}, and autofit rewrites only JAX programs. "
            "Set KERAS_BACKEND=jax before Keras is imported."
        )
    if keras.config.is_nnx_enabled():
        raise InputError(
            "In its NNX mode, Keras does not let a model's step be replaced. Unset KERAS_NNX_ENABLED, or "
            "write the step with nnx.jit and put fit_memory on that."
        )
    beside = {name: value for name, value in settings.items() if name not in _ONLY_FOR_TRAINING}
    for kind in _GROUPS:
        decorate = fit_memory(budget, **(settings if kind == "train" else beside))
        if not isinstance(maker := getattr(model, f"make_{kind}_function"), _Maker):
            setattr(model, f"make_{kind}_function", maker := _Maker(model, kind))
        maker.decorate, maker.step = decorate, None
        setattr(model, f"{kind}_function", None)
    return FittedModel(model)


class FittedModel:
    """What `fit_keras` returns."""

    def __init__(self, model: Any) -> None:
        self._model = model

    @property
    def reports(self) -> dict[str, Report]:
        """Of "train_step", "test_step" and "predict_step", once each is tuned, at its largest batch."""
        steps = {f"{kind}_step": getattr(self._model, f"make_{kind}_function").step for kind in _GROUPS}
        return {name: step.report for name, step in steps.items() if step and step.report}

    def tune(self, x: Any, y: Any = None, sample_weight: Any = None) -> Report:
        """Chooses the plan for training on one such batch. It builds the model, and trains nothing.

        Raises:
          DoesNotFitError: If no plan fits the budget.
        """
        model, keras = self._model, sys.modules["keras"]
        if not model.compiled:
            raise InputError(f"{model.name} has no loss or optimizer to tune for. Call model.compile first.")
        spread = keras.distribution.distribution()
        data = jax.tree.map(
            lambda a: jax.device_put(a, spread and spread.get_data_layout(a.shape).backend_layout),
            keras.utils.pack_x_y_sample_weight(x, y, sample_weight),
        )
        model._symbolic_build(data_batch=data)
        model.make_train_function()
        if (step := model.make_train_function.step) is None:
            raise InputError(f"{model.name} is not compiled by JAX. Set run_eagerly=False, jit_compile=True.")
        return step.tuned([[v.value for v in group] for group in step.variables()], data).report


class _Maker:
    """Stands in for one of a model's `make_*_function`s, which Keras calls again after each `compile`."""

    decorate: Callable[[Any], Wrapper]
    step: "_Step | None"

    def __init__(self, model: Any, kind: str) -> None:
        self._model, self._kind, self._make = model, kind, getattr(model, f"make_{kind}_function")

    def __call__(self, force: bool = False) -> None:
        model, name, step_name = self._model, f"{self._kind}_function", f"{self._kind}_step"
        if getattr(model, name) is not None and not force:
            return
        if model.run_eagerly or not model.jit_compile:
            say(f"{model.name} has run_eagerly=True or jit_compile=False, so its {step_name} is not fitted.")
            self.step = None
            self._make(force)
            return
        self.step = step = _Step(model, self._kind, self.decorate)
        model.jit_compile = False
        try:
            with _replaced(model, step_name, step):
                self._make(force)
        finally:
            model.jit_compile = True
        loop = getattr(model, name)

        def function(state: Any, iterator: Any) -> Any:
            with _replaced(model, step_name, step):  # Keras looks `predict_step` up at each call.
                return loop(state, iterator)

        setattr(model, name, function)


@contextlib.contextmanager
def _replaced(model: Any, name: str, step: Any) -> Iterator[None]:
    """Only Keras's loop sees the fitted step, since one of the model's own steps may call another."""
    attributes = vars(model)
    own, attributes[name] = attributes.get(name), step
    try:
        yield
    finally:
        del attributes[name]
        attributes.update({name: own} if own else {})


class _State(NamedTuple):
    """Keras's state, with each variable under its path, which reports and refusals then name it by."""

    trainable: OrderedDict[str, Any]
    non_trainable: OrderedDict[str, Any]
    optimizer: OrderedDict[str, Any] | None = None
    metrics: OrderedDict[str, Any] | None = None

    @classmethod
    def of(cls, paths: dict[str, list[str]], state: Sequence[Sequence[Any]]) -> "_State":
        return cls(**{group: OrderedDict(zip(paths[group], values)) for group, values in zip(paths, state)})

    def as_lists(self) -> tuple[list[Any], ...]:
        return tuple(list(group.values()) for group in self if group is not None)


class _Tuned(NamedTuple):
    wrapper: Wrapper
    paths: dict[str, list[str]]
    report: Report


class _Step:
    """One of a model's steps, fitted. `report` is that of the largest batch so far."""

    def __init__(self, model: Any, kind: str, decorate: Callable[[Any], Wrapper]) -> None:
        self._model, self._kind, untouched = model, kind, getattr(model, f"{kind}_step")
        self._tuned: dict[Any, _Tuned] = {}
        self.report: Report | None = None

        def step(state: _State, data: Any) -> Any:  # A new function, or JAX would keep the last loss.
            lists = state.as_lists()
            outputs, new = untouched(lists, data)
            return outputs, (lists[0], new) if kind == "predict" else new

        step.__name__, results = f"{kind}_step", None
        if sys.modules["keras"].distribution.distribution() is not None:
            results = None, tuple([v.value.sharding for v in group] for group in self.variables())
        jitted = jax.jit(step, donate_argnums=0, out_shardings=results)
        self._wrapper = decorate(jitted)
        self._on_whole_device = fit_memory(placement=self._wrapper.settings.get("placement", "keep"))(jitted)

    def __call__(self, state: Any, data: Any) -> Any:
        try:
            wrapper, paths, _ = self.tuned(state, data)
            outputs, new = wrapper(_State.of(paths, state), data)
        except AutofitError:
            self._restore(state)
            raise
        if self._kind != "predict":
            return outputs, new
        state[0][:] = new[0]  # Keras goes on with the list that it gave, and its arrays were donated.
        return outputs, new[1]

    def variables(self) -> list[list[Any]]:
        """The model's variables, grouped as in the step's state."""
        model = self._model
        return [
            getattr(model.optimizer, "variables", [])
            if group == "optimizer"
            else getattr(model, f"{group}_variables")
            for group in _GROUPS[self._kind]
        ]

    def tuned(self, state: Any, data: Any) -> _Tuned:
        shapes = tuple(getattr(x, "shape", ()) for x in jax.tree.leaves(data))
        key = shapes, *(tuple(getattr(x, "sharding", None) for x in group) for group in state)
        if (tuned := self._tuned.get(key)) is None:
            paths = dict(zip(_GROUPS[self._kind], map(_paths, self.variables())))
            wrapper, report = self._tune(_State.of(paths, state), data)
            tuned = self._tuned[key] = _Tuned(wrapper, paths, report)
            if self.report is None or report.untouched_flops >= self.report.untouched_flops:
                self.report = report
        return tuned

    def _tune(self, state: _State, data: Any) -> tuple[Wrapper, Report]:
        """A budget is chosen for training. It must not stop a prediction that the device has room for."""
        try:
            return self._wrapper, self._wrapper.tune(state, data)
        except DoesNotFitError as refusal:
            if self._kind == "train":
                raise
            report = self._on_whole_device.tune(state, data)
            say(f"{refusal}\nIt runs over that budget, in what the device has.")
            return self._on_whole_device, report

    def _restore(self, state: Any) -> None:
        """Keras takes the values out of the variables, and gives them back only after a step has run."""
        for variables, values in zip(self.variables(), state):
            for variable, value in zip(variables, values):
                if not value.is_deleted():
                    variable.assign(value)


def _paths(variables: Sequence[Any]) -> list[str]:
    """Layers of one name, in two parts of a model, give their variables one path. The later are numbered."""
    paths: dict[str, None] = {}
    for i, variable in enumerate(variables):
        paths[f"{variable.path}#{i}" if variable.path in paths else variable.path] = None
    return list(paths)
