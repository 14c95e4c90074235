"""Whether a step, as it is written, can take its arguments from where they lie."""

from collections.abc import Collection
from typing import Any

import jax

from autofit._base.errors import InputError
from autofit.capture._arguments import Call, abstract
from autofit.capture._options import JitOptions
from autofit.capture._step import Step
from autofit.capture._trace import trace
from autofit.graph import is_on_host


def takes_as_placed(step: Step, call: Call, suspects: Collection[int]) -> bool:
    """False if `jax.jit` would refuse the call for its devices, its types, or the `suspects`' shardings."""
    specs = list(map(abstract, call.arrays))
    if len({frozenset(spec.sharding.device_set) for spec in specs if has_devices(spec.sharding)}) > 1:
        return False
    asked: list[Any] = []

    def attempt(*arrays: Any) -> None:
        # The type of a `ShapeDtypeStruct` on one device does not say that it is on the host.
        typed = [
            jax.device_put(x, jax.memory.Space.Host) if is_on_host(spec.sharding) else x
            for x, spec in zip(arrays, specs)
        ]
        formats = JitOptions(trace(step, call.with_arrays(typed)).closed).in_formats
        asked.extend(getattr(given, "sharding", given) for given in formats)

    try:
        jax.eval_shape(attempt, *specs)
    except InputError:
        return False
    return all(
        asked[i] is None or asked[i].is_equivalent_to(specs[i].sharding, specs[i].ndim) for i in suspects
    )


def has_devices(sharding: Any) -> bool:
    return sharding is not None and not isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)
