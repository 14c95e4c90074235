"""A step traced for one set of arguments, with everything that its `jit` was told."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Format
from jax.extend import core

from autofit import _compat as compat
from autofit.capture._arguments import Call, abstract
from autofit.capture._arrangement import Arrangement
from autofit.capture._options import JitOptions
from autofit.capture._step import Step
from autofit.capture._trace import Results, Trace, trace
from autofit.capture._unchanged import Leaf, computed, unchanged_results
from autofit.graph import Evaluator, Graph, MeshMap, concrete_meshes, fingerprint, is_read, prune


@dataclasses.dataclass(eq=False)
class Captured:
    """The step as a function from flat arrays to flat arrays.

    Attributes:
      specs: The inputs' types, with the sharding that each has inside the step, if any.
      arguments: The argument that each input belongs to. `names` are the inputs' full paths.
      layouts: The layouts that inputs came with, where those are not the default. `in_formats` has them too.
      in_formats, out_formats: The shardings and layouts that the user asked for.
      dropped, absent: For each input, as in `Argument`.
      unchanged: For each result that is an argument handed back, that argument's position. Only `results`
        counts those: they are no outputs of `graph` or `untouched`, nor in `out_formats` or `out_avals`.
      arrangement: How the inputs lie in the caller's positional arguments, where a report needs to know.
      arrivals: The shardings that are `Argument.arrives`, by position.
    """

    name: str
    graph: Graph
    untouched: Callable[..., Sequence[Any]]
    specs: list[jax.ShapeDtypeStruct]
    arguments: list[str]
    names: list[str]
    layouts: dict[int, Any]
    donated: list[bool]
    dropped: list[bool]
    absent: list[bool]
    in_formats: list[Any]
    out_formats: list[Any]
    compiler_options: dict[str, Any]
    keep_unused: bool
    donates_quietly: bool
    out_avals: list[Any]
    results: Results
    unchanged: dict[int, int]
    mesh: Any
    arrangement: Arrangement | None = None
    arrivals: dict[int, Any] = dataclasses.field(default_factory=dict)

    @property
    def shardings(self) -> list[Any]:
        return [spec.sharding for spec in self.specs]

    @functools.cached_property
    def devices(self) -> list[Any]:
        """The devices that the step would run on."""
        for mesh in concrete_meshes(self.graph, [*self.shardings, *self.out_formats]):
            return list(mesh.devices.flat)
        for sharding in (getattr(s, "sharding", s) for s in (*self.shardings, *self.out_formats) if s):
            with contextlib.suppress(ValueError):  # A sharding over an abstract mesh has no devices.
                return sorted(sharding.device_set, key=lambda device: device.id)
        default = jax.config.jax_default_device
        return [
            jax.local_devices(backend=default)[0] if default is None or isinstance(default, str) else default
        ]

    @functools.cached_property
    def fingerprint(self) -> str:
        """The same for a step on any one device, or on any mesh of the same shape."""
        spread = [s if s is not None and s.num_devices > 1 else None for s in self.shardings]
        options = sorted(self.compiler_options.items())
        unusual = *self.layouts.items(), *self.arrivals.items()
        return fingerprint(self.graph, spread, self.out_formats, self.donated, options, *unusual)

    def all_results(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        """`outputs`, with those of `inputs` that the step returns unchanged."""
        results = list(outputs)
        for position, source in self.unchanged.items():
            results.insert(position, inputs[source])
        return results

    def evaluate(self, graph: Graph, meshes: MeshMap | None, *args: Any) -> list[Any]:
        """Runs a rewrite of the step. Its outputs are weakly typed where the step's are."""
        return list(map(compat.typed_as, Evaluator(meshes).graph(graph, args), self.out_avals))


def capture(step: Step, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Call, Captured]:
    """Traces a call."""
    call = step.flatten(args, kwargs)
    return call, from_trace(step, call, trace(step, call))


def from_trace(step: Step, call: Call, traced: Trace) -> Captured:
    closed, layouts = traced.closed, call.layouts()
    specs = [
        spec.update(sharding=Format(None, spec.sharding)) if spec.format.layout else spec
        for spec in map(abstract, call.arrays)
    ]
    specs += traced.extra_specs
    leaves = [*step.leaf_names(call), *[("closure", f"[{i}]") for i in range(len(traced.extra_specs))]]
    options = JitOptions(closed)
    # As under `jax.jit`, an argument keeps its own layout unless the step asks for another.
    layouts = {i: layout for i, layout in layouts.items() if not isinstance(options.in_formats[i], Format)}
    in_formats = [
        Format(layouts[i], given or specs[i].sharding) if i in layouts else given
        for i, given in enumerate(options.in_formats)
    ]
    specs = [
        spec if given is None else spec.update(sharding=getattr(given, "sharding", given))
        for spec, given in zip(specs, options.in_formats)
    ]
    donated = [given or argument in step.donated for given, (argument, _) in zip(options.donated, leaves)]
    inputs = [Leaf(path, given or spec.sharding) for (_, path), given, spec in zip(leaves, in_formats, specs)]
    outputs = list(map(Leaf, traced.results.paths, options.out_formats))
    graph, whole = options.graph, core.jaxpr_as_fun(closed)
    unchanged = {} if step.is_initialiser else unchanged_results(graph, donated, inputs, outputs)
    if unchanged:
        graph = graph.replace(outputs=computed(graph.outputs, unchanged))
    dropped = [not (read or options.keep_unused) for read in is_read(prune(graph))]
    return Captured(
        name=step.name,
        graph=graph,
        untouched=lambda *args: computed(whole(*args), unchanged),
        specs=specs,
        arguments=[argument for argument, _ in leaves],
        names=["".join(leaf) for leaf in leaves],
        layouts=layouts,
        donated=donated,
        dropped=dropped,
        absent=_absent(call.arrays, dropped, set(unchanged.values())),
        in_formats=in_formats,
        out_formats=computed(options.out_formats, unchanged),
        compiler_options=step.compiler_options,
        keep_unused=options.keep_unused,
        donates_quietly=compat.donates_quietly(step.fn),
        out_avals=computed(closed.out_avals, unchanged),
        results=traced.results,
        unchanged=unchanged,
        mesh=compat.context_mesh() if compat.is_eager() else None,
    )


def _absent(arrays: Sequence[Any], dropped: Sequence[bool], returned: Collection[int]) -> list[bool]:
    """A dropped NumPy array is never sent to the device, and an array that is given twice lies there once."""
    counted = {id(x) for x, is_dropped in zip(arrays, dropped) if not is_dropped}
    absent = [False] * len(dropped)
    for i, x in enumerate(arrays):
        is_repeated = compat.is_concrete(x) and id(x) in counted
        absent[i] = dropped[i] and i not in returned and (is_repeated or isinstance(x, np.ndarray))
        counted.add(id(x))
    return absent
