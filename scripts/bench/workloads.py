"""Networks at definite sizes, with their synthetic data."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from bench.models import Decoder, Network, StateSpaceModel, UNet, ViT

# After one step from rest, the momentum is the gradient itself.
OPTIMIZER = optax.sgd(0.01, momentum=0.9)


class State(NamedTuple):
    params: Any
    opt_state: Any
    step: jax.Array


Batch = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class Workload:
    """A network, the shapes of one example and its labels, and a usual batch size.

    Attributes:
      splittable: Whether accumulating by hand gives the full batch's gradient.
      padded: Whether rows have different lengths, so that the loss is a masked mean.
    """

    network: Network
    input_shape: tuple[int, ...]
    label_shape: tuple[int, ...]
    batch_size: int = 16
    splittable: bool = True
    padded: bool = False

    def with_depth(self, depth: int) -> "Workload":
        return dataclasses.replace(self, network=self.network.clone(depth=depth))

    def arrays(self, batch_size: int) -> tuple[State, Batch]:
        """The step's arguments, the same on every call."""
        return jax.jit(self._state)(), self._batch(batch_size)

    def shapes(self, batch_size: int) -> tuple[State, Batch]:
        """The step's arguments as `ShapeDtypeStruct`s."""
        return self._state_shapes, jax.eval_shape(lambda: self._batch(batch_size))

    @functools.cached_property
    def _state_shapes(self) -> State:
        return jax.eval_shape(self._state)

    def _state(self) -> State:
        params = self.network.init(jax.random.key(0), self._batch(1)["inputs"])
        return State(params, OPTIMIZER.init(params), jnp.zeros((), jnp.int32))

    def _batch(self, size: int) -> Batch:
        input_key, label_key = jax.random.split(jax.random.key(1))
        shape, classes = (size, *self.input_shape), self.network.classes
        if isinstance(self.network, Decoder):
            inputs = jax.random.randint(input_key, shape, 0, classes)
        else:
            inputs = jax.random.normal(input_key, shape)
        labels = jax.random.randint(label_key, (size, *self.label_shape), 0, classes)
        batch = {"inputs": inputs, "labels": labels}
        if self.padded:
            length = self.label_shape[0]
            batch["mask"] = jnp.arange(length) < jnp.linspace(length, 1, size)[:, None]
        return batch


# Sized for an accelerator. The sections that use these only compile them.
LARGE = {
    "vit": Workload(ViT(8, 1024), (384, 384, 3), (), 64),
    "decoder": Workload(Decoder(8, 1024), (1024,), (1024,), 32),
    "scanned": Workload(Decoder(8, 1024, scanned=True), (1024,), (1024,), 32),
    "ssm": Workload(StateSpaceModel(6, 512), (1024, 3), (), 256, splittable=False),
    "unet": Workload(UNet(3, 64), (256, 256, 3), (256, 256), 32),
}

# Sized so that a step takes a few tenths of a second on a CPU.
SMALL = {
    "vit": Workload(ViT(4, 64, heads=4, patch=4, classes=10), (48, 48, 3), ()),
    "decoder": Workload(Decoder(4, 64, heads=4, classes=512), (128,), (128,)),
    "scanned": Workload(Decoder(8, 64, heads=2, classes=512, scanned=True), (128,), (128,)),
    "ssm": Workload(StateSpaceModel(4, 128), (64, 3), (), 128, splittable=False),
    "unet": Workload(UNet(2, 16), (32, 32, 3), (32, 32), 32),
}

MASKED_LM = Workload(Decoder(4, 512, heads=8, classes=32000, dropout=0.1), (512,), (512,), 64, padded=True)
