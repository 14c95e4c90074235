"""Networks at definite sizes, with their synthetic data."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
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

    def shapes(self, batch_size: int) -> tuple[State, Batch]:
        """The step's arguments as `ShapeDtypeStruct`s."""
        return self._state_shapes, self._batch_shapes(batch_size)

    def arrays(self, batch_size: int) -> tuple[State, Batch]:
        """The step's arguments, the same on every call."""
        return jax.device_put(self.numpy_arrays(batch_size))

    def numpy_arrays(self, batch_size: int) -> tuple[State, Batch]:
        """NumPy draws them, so that nothing is compiled and the device holds no more than the result."""
        rng, classes = np.random.default_rng(0), self.network.classes

        def draw(x: jax.ShapeDtypeStruct) -> np.ndarray:
            if x.dtype == bool:
                return np.arange(x.shape[1]) < np.linspace(x.shape[1], 1, len(x))[:, None]
            if x.dtype == np.int32:
                return rng.integers(classes, size=x.shape, dtype=np.int32)
            return rng.standard_normal(x.shape, np.float32)

        def weight(path: jax.tree_util.KeyPath, x: jax.ShapeDtypeStruct) -> np.ndarray:
            return 0.02 * draw(x) + np.float32(path[-1].key == "scale")

        state, batch = self.shapes(batch_size)
        at_rest = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), (state.opt_state, state.step))
        params = jax.tree.map_with_path(weight, state.params)
        return State(params, *at_rest), jax.tree.map(draw, batch)

    @functools.cached_property
    def _state_shapes(self) -> State:
        def init(inputs: jax.Array) -> State:
            params = self.network.init(jax.random.key(0), inputs)
            return State(params, OPTIMIZER.init(params), jnp.zeros((), jnp.int32))

        return jax.eval_shape(init, self._batch_shapes(1)["inputs"])

    def _batch_shapes(self, size: int) -> Batch:
        dtype = jnp.int32 if isinstance(self.network, Decoder) else jnp.float32
        batch = {
            "inputs": jax.ShapeDtypeStruct((size, *self.input_shape), dtype),
            "labels": jax.ShapeDtypeStruct((size, *self.label_shape), jnp.int32),
        }
        if self.padded:
            batch["mask"] = jax.ShapeDtypeStruct((size, *self.label_shape), bool)
        return batch


# Sized for an accelerator.
LARGE = {
    "vit": Workload(ViT(8, 1024), (384, 384, 3), (), 64),
    "decoder": Workload(Decoder(8, 1024), (1024,), (1024,), 32),
    "scanned": Workload(Decoder(8, 1024, scanned=True), (1024,), (1024,), 32),
    "ssm": Workload(StateSpaceModel(6, 512), (1024, 3), (), 256, splittable=False),
    "unet": Workload(UNet(3, 64), (256, 256, 3), (256, 256), 32),
}

# The large scanned decoder at several widths, with heads of the same size.
WIDTHS = {
    width: dataclasses.replace(
        LARGE["scanned"], network=LARGE["scanned"].network.clone(width=width, heads=width // 64)
    )
    for width in (512, 1024, 2048)
}

# Sized so that a step takes a tenth or two of a second on a CPU.
SMALL = {
    "vit": Workload(ViT(4, 64, heads=4, patch=4, classes=10), (48, 48, 3), ()),
    "decoder": Workload(Decoder(4, 64, heads=4, classes=512), (128,), (128,)),
    "scanned": Workload(Decoder(8, 64, heads=2, classes=512, scanned=True), (128,), (128,)),
    "ssm": Workload(StateSpaceModel(4, 128), (64, 3), (), 128, splittable=False),
    "unet": Workload(UNet(2, 16), (32, 32, 3), (32, 32), 32),
}

MASKED_LM = Workload(Decoder(4, 512, heads=8, classes=32000, dropout=0.1), (512,), (512,), 64, padded=True)
