"""What to do to a step, as settings that hold across JAX releases."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from autofit._base.checks import suggestion
from autofit._base.errors import InputError
from autofit.cost import Summary
from autofit.rewrite._checks import checked
from autofit.rewrite._technique import TECHNIQUES, Technique

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """How to rewrite a step. `Plan()` leaves it as it is.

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
      tiles: A count for each kind of wide value, such as `{"attention": 64}`. With None, a share or "max"
        for `remat` tiles what it must. With `()`, nothing is tiled.
      skip_masked: Leave out of tiled attention the keys that its mask hides.
      layerwise: Update each layer inside the backward loop.
      shard: The last thing to shard, of "batch", "optimizer", "gradients" and "weights".
      shard_devices: How many devices a step with no mesh code is sharded over. By default, the target's.
      shard_sequence: How many devices share each sequence. The batch is spread over the rest.
      shard_batch_axes: Like `batch_axes`, for the axis to spread over the devices.
      offload: The share of each kind of state to keep in host memory, such as `{"weights": 0.5}`.
      offload_residuals: The share of the residuals that waits in host memory.
      residuals: What those are: "all", "products" or "inputs". The rest is recomputed.
      xla_remat: Leave XLA's own rematerialization pass on, as plain `jax.jit` does on a GPU.
      kernels: Run all attention that can be in a fused kernel: the target's best, or "cudnn", "mosaic" or
        "splash". On a CPU a plain reference stands for any of them.
      drop_checkpoints: Keep what the step's own `jax.checkpoint` would compute again or send to the host.
        `remat` then starts from there.
      slabs: Cut the widest volume that convolutions read into this many slabs along space, with halos, and
        the others into slabs no larger.
      slab_memory: The share of the step's estimated working memory that slabs stay within. What room there
        is goes to volumes that are stored whole. With 0 they go as low as they can.
      table_tiles: Make and use up the gradient of the largest embedding or head in this many tiles of rows,
        and those of the others in tiles no larger. A table on the host crosses in these tiles.
    """

    microbatches: int = 1
    remat: float | str | None = None
    bf16: bool = False
    batch_axes: tuple[tuple[str, int], ...] = ()
    _: dataclasses.KW_ONLY
    independent_rows: bool = False
    remat_for: Summary | None = None
    tiles: Any = None
    skip_masked: bool = True
    layerwise: bool = False
    shard: str | None = None
    shard_devices: int | None = None
    shard_sequence: int = 1
    shard_batch_axes: tuple[tuple[str, int], ...] = ()
    offload: Any = ()
    offload_residuals: float = 0.0
    residuals: str = "all"
    xla_remat: bool = False
    kernels: bool | str = False
    drop_checkpoints: bool = False
    slabs: int = 1
    slab_memory: float = 0.0
    table_tiles: int = 1

    def __new__(cls, *_: Any, **settings: Any) -> "Plan":
        for name in settings.keys() - _DEFAULTS.keys():  # Plans are edited by hand, in tuned configs.
            raise InputError(f"A plan has no setting {name!r}. {suggestion(name, list(_DEFAULTS))}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not _DEFAULTS[name]:
                object.__setattr__(self, name, checked(name, value))
        if (self.shard_devices or 0) % self.shard_sequence:
            raise InputError(
                f"shard_sequence={self.shard_sequence} does not divide shard_devices={self.shard_devices}, "
                "so they make no mesh. Change either."
            )
        if self.remat is None:
            object.__setattr__(self, "remat_for", None)

    def __repr__(self) -> str:
        return f"Plan({', '.join(f'{name}={value!r}' for name, value in self._changed().items())})"

    def _changed(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value != _DEFAULTS[name]}

    def replace(self, **settings: Any) -> "Plan":
        """This plan with other values for some settings."""
        return dataclasses.replace(self, **settings)

    def describe(self) -> str:
        """The plan in words, such as "4 microbatches + bf16". What a caller can notice comes last."""
        techniques = sorted(in_use(self), key=lambda technique: technique.is_visible)
        return " + ".join(technique.describe(self) for technique in techniques) or "untouched"

    def to_dict(self) -> dict[str, Any]:
        """The stored form, which `json` can write and every later release reads."""
        settings = {name: getattr(self, name) for name in self.__match_args__} | self._changed()
        return {"format_version": FORMAT_VERSION} | {name: _listed(value) for name, value in settings.items()}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Plan":
        if not isinstance(stored, Mapping):
            raise InputError(f"A stored plan is a mapping, as Plan.to_dict gives, not {stored!r}.")
        settings = dict(stored)
        check_format(settings.pop("format_version", FORMAT_VERSION), "plan")
        if unknown := settings.keys() - _DEFAULTS.keys():
            raise InputError(
                f"This plan has settings that this autofit lacks: {sorted(unknown)}. Upgrade autofit."
            )
        return cls(**settings)


_DEFAULTS = {field.name: field.default for field in dataclasses.fields(Plan)}


def in_use(plan: Plan) -> list[Technique]:
    """The techniques that `plan` turns on, in the order in which they are applied."""
    return [t for t in TECHNIQUES if getattr(plan, t.settings[0]) not in (_DEFAULTS[t.settings[0]], ())]


def without(plan: Plan, techniques: Iterable[Technique]) -> Plan:
    return plan.replace(**{name: _DEFAULTS[name] for technique in techniques for name in technique.settings})


def offloads(plan: Plan) -> bool:
    return any("offload" in technique.needs for technique in in_use(plan))


def visible_part(plan: Plan) -> Plan:
    """`plan` with only the techniques whose effect a caller can notice."""
    return without(plan, (t for t in TECHNIQUES if not t.is_visible))


def placement_part(plan: Plan) -> Plan:
    """`plan` with only the techniques that move arguments."""
    return without(plan, (t for t in TECHNIQUES if not t.moves_arguments))


def without_placement(plan: Plan) -> Plan:
    """`plan` with every argument left where it is."""
    return without(plan, (t for t in TECHNIQUES if t.moves_arguments))


def _listed(value: Any) -> Any:
    return list(map(_listed, value)) if isinstance(value, tuple) else value


def check_format(version: Any, what: str) -> None:
    if version != FORMAT_VERSION:
        raise InputError(
            f"This {what} is in format {version!r}, and this autofit reads format {FORMAT_VERSION}. "
            "Upgrade autofit, or search again."
        )
