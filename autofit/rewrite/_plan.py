"""What to do to a step, as settings that hold across JAX releases."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from autofit._base.checks import suggestion
from autofit._base.errors import InputError
from autofit.rewrite._technique import TECHNIQUES, Change, Technique

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class Plan:
    """How to rewrite a step. `Plan()` leaves it as it is.

    Each setting belongs to a technique. The first four may be given by position, and the others by name.

    Attributes:
      microbatches: Run the batch in this many slices, with the full batch's result.
      remat: What to recompute. A number in (0, 1] is the share of the step's estimated working memory to
        stay within, at the least cost in time. "elementwise" repeats only cheap operations, "blocks"
        keeps only each block's input, and "max" goes as low as it can, with cuts inside blocks. The name
        of one of `jax.checkpoint_policies` applies that policy within each block.
      bf16: Run products in bfloat16, and store residuals in it. This changes results.
      batch_axes: Pairs of an argument's path and its axis to split, such as `(("batch['x']", 1),)`.
        By default autofit picks the axis.
      independent_rows: Slice callbacks, foreign calls and unknown primitives too, on the user's word that
        they treat examples independently.
      remat_for: The device that `remat` is solved for: its platform, its float32 and bf16 TFLOP/s, and its
        GB/s. The planner sets this. By default it is a middling GPU.
      shard: The last thing to shard, of "batch", "optimizer", "gradients" and "weights".
      shard_devices: How many devices a step with no mesh code is sharded over. By default, the target's.
      shard_batch_axes: Like `batch_axes`, for the axis to spread over the devices.
      xla_remat: Leave XLA's own rematerialization pass on, as plain `jax.jit` does on a GPU.
    """

    microbatches: int = 1
    remat: float | str | None = None
    bf16: bool = False
    batch_axes: tuple[tuple[str, int], ...] = ()
    # The other settings that differ from their defaults. `dataclasses.replace` hands these on.
    _others: dataclasses.InitVar[tuple[tuple[str, Any], ...]] = ()

    def __init__(
        self,
        microbatches: int = 1,
        remat: float | str | None = None,
        bf16: bool = False,
        batch_axes: tuple[tuple[str, int], ...] = (),
        *,
        _others: tuple[tuple[str, Any], ...] = (),
        **others: Any,
    ) -> None:
        given = dict(zip(_POSITIONAL, (microbatches, remat, bf16, batch_axes))) | dict(_others) | others
        defaults, settings = _defaults(), dict[str, Any]()
        for name in given.keys() - defaults.keys():
            raise InputError(f"A plan has no setting {name!r}. {suggestion(name, list(defaults))}")
        for technique in TECHNIQUES:
            settings |= technique.checked(
                {name: given.get(name, off) for name, off in technique.defaults.items()}
            )
        for name in _POSITIONAL:
            object.__setattr__(self, name, settings.pop(name))
        changed = sorted(
            (name, _frozen(value)) for name, value in settings.items() if value != defaults[name]
        )
        object.__setattr__(self, "_others", tuple(changed))

    def __getattr__(self, name: str) -> Any:
        if name not in (defaults := _defaults()):
            raise AttributeError(f"A plan has no setting {name!r}")
        return dict(self._others).get(name, defaults[name])

    def __eq__(self, other: object) -> bool:
        return self._settings() == other._settings() if type(other) is type(self) else NotImplemented

    def __hash__(self) -> int:
        return hash(tuple(self._settings().values()))

    def __repr__(self) -> str:
        changed = [(name, value) for name, value in self._settings().items() if value != _defaults()[name]]
        return f"Plan({', '.join(f'{name}={value!r}' for name, value in changed)})"

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _POSITIONAL} | dict(self._others)

    def replace(self, **settings: Any) -> "Plan":
        """This plan with other values for some settings."""
        return dataclasses.replace(self, **settings)

    def describe(self) -> str:
        """The plan in words, such as "4 microbatches + bf16". What a caller can notice comes last."""
        techniques = sorted(in_use(self), key=lambda technique: technique.changes != "nothing")
        return " + ".join(technique.describe(self) for technique in techniques) or "untouched"

    def to_dict(self) -> dict[str, Any]:
        """The stored form, which `json` can write and every later release reads."""
        return {"format_version": FORMAT_VERSION} | {k: _listed(v) for k, v in self._settings().items()}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Plan":
        if not isinstance(stored, Mapping):
            raise InputError(f"A stored plan is a mapping, as Plan.to_dict gives, not {stored!r}.")
        settings = dict(stored)
        check_format(settings.pop("format_version", FORMAT_VERSION), "plan")
        if unknown := settings.keys() - {*_defaults(), "_others"}:
            raise InputError(
                f"This plan has settings that this autofit lacks: {sorted(unknown)}. Upgrade autofit."
            )
        return cls(**settings)


_POSITIONAL = tuple(field.name for field in dataclasses.fields(Plan))
Plan.__module__ = "autofit"  # Where a pickle looks for it, wherever this file is.


def in_use(plan: Plan) -> list[Technique]:
    """The techniques that `plan` turns on, in the order in which they are applied."""
    return [technique for technique in TECHNIQUES if technique.is_on(plan)]


def offloads(plan: Plan) -> bool:
    return any(technique.uses_host for technique in in_use(plan))


def visible_part(plan: Plan) -> Plan:
    """`plan` with only the techniques whose effect a caller can notice."""
    return _without(plan, "nothing")


def placement_part(plan: Plan) -> Plan:
    """`plan` with only the techniques that move arguments."""
    return _without(plan, "nothing", "precision")


def precision_part(plan: Plan) -> Plan:
    """`plan` with only the techniques that round values."""
    return _without(plan, "nothing", "placement")


def without_placement(plan: Plan) -> Plan:
    """`plan` with every argument left where it is."""
    return _without(plan, "placement")


def batch_multiple(plan: Plan) -> int:
    """What a batch size should be a multiple of, for `plan` to divide it evenly among devices."""
    return math.lcm(*(technique.batch_multiple(plan) for technique in in_use(plan)))


def _without(plan: Plan, *changes: Change) -> Plan:
    dropped = (technique.defaults for technique in TECHNIQUES if technique.changes in changes)
    return plan.replace(**{name: off for defaults in dropped for name, off in defaults.items()})


def _defaults() -> dict[str, Any]:
    return {name: off for technique in TECHNIQUES for name, off in technique.defaults.items()}


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def _listed(value: Any) -> Any:
    return list(map(_listed, value)) if isinstance(value, tuple) else value


def check_format(version: Any, what: str) -> None:
    if version != FORMAT_VERSION:
        raise InputError(
            f"This {what} is in format {version!r}, and this autofit reads format {FORMAT_VERSION}. "
            "Upgrade autofit, or search again."
        )
