"""A program is plain data, so its `repr` reproduces it.

Every layer maps activations of shape (rows, width) to the same shape, and none amplifies much, so that
float rounding stays far below the tolerance.
"""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

WEIGHTS = 3
# A hidden layer of this width is large enough to be tiled.
WIDE = 1024
# The rows of a table. No count of tiles divides them.
VOCABULARY = 1021
# Rows and width. XLA's CPU backend hands a reduction of 4,096 elements or more to a library that rounds in
# its own way, and a quarter of each of these has that many. Only then do two copies of a value differ.
SHAPES = ((260, 64), (384, 48), (523, 40))


class Layer(NamedTuple):
    """`choice` picks a weight, or a variant. `inside` are the layers that a loop or branch runs."""

    name: str
    choice: int = 0
    inside: tuple["Layer", ...] = ()

    def __repr__(self):
        return f"Layer{tuple(self if self.inside else self[:2])}"


class Program(NamedTuple):
    """A train step and its data.

    Attributes:
      metric: A statistic of the batch that the step also returns. An odd `choice` puts it in a `scan`.
      ties: Whether each row of the batch occurs twice.
      bare: Whether autofit is given the step without `jax.jit`, so that Python numbers stay what they are.
      optimizer: If given, the step takes the weights with their momentum, and returns both updated.
      stacked: Whether the weights are one array, and the layers run in a `scan` over it.
      table: With an optimizer, one of `TABLES`: how the model uses a table that is trained too.
    """

    layers: tuple[Layer, ...]
    loss: str = "mean"
    step: str = "descent"
    shape: tuple[int, int] = SHAPES[0]
    metric: Layer | None = None
    ties: bool = False
    bare: bool = False
    optimizer: str | None = None
    stacked: bool = False
    table: str | None = None

    def __repr__(self):
        given = (f"{k}={v!r}" for k, v in self._asdict().items() if v != self._field_defaults.get(k))
        return f"Program({', '.join(given)})"

    def names(self) -> set[str]:
        """The names of its layers, at any depth."""
        return _names(self.layers)


def _names(layers):
    return {name for layer in layers for name in (layer.name, *_names(layer.inside))}


@dataclasses.dataclass(frozen=True)
class Scope:
    """What a layer may use besides its input. `gain` is a Python number, and `log` collects the effects."""

    weights: list
    up: jax.Array
    gain: float
    key: jax.Array
    log: list

    def folded(self, number):
        return dataclasses.replace(self, key=jax.random.fold_in(self.key, number))

    def record(self, tag, value):
        jax.debug.callback(lambda seen: self.log.append((tag, np.array(seen))), value, ordered=True)
