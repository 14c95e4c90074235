"""A lowered function as bytes, for another process to compile."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.interpreters import mlir

from autofit._compat._private import Private

_pxla = Private("interpreters.pxla", "compile in another process")
_lib = Private("lib", "compile in another process")


class CompileJob(NamedTuple):
    module: bytes
    options: bytes
    devices: int


def compile_job(lowered: jax.stages.Lowered) -> CompileJob:
    """What `lowered.compile()` would hand to XLA."""
    computation: Any = lowered._lowering
    module, given, devices = computation.stablehlo(), computation.compile_args, list(computation._device_list)
    to_inputs, to_outputs = _pxla.get_prop_to_input_output(
        given["in_shardings"], given["out_shardings"], len(given["ordered_effects"])
    )
    options = _pxla.create_compile_options(
        module,
        given["tuple_args"],
        to_inputs,
        to_outputs,
        given["backend"],
        np.array(devices),
        dict(computation._compiler_options_kvs),
    )
    return CompileJob(mlir.module_to_bytecode(module), options.SerializeAsString(), len(devices))


def compiled_stats(job: CompileJob, devices: Sequence[Any]) -> Any:
    """What `memory_analysis` gives for `job`, compiled for `devices` that need not exist."""
    client = _lib.xla_client
    options = client.CompileOptions.ParseFromString(job.options)
    options.device_assignment = client.DeviceAssignment.create(np.array([[d.id for d in devices]]))
    with mlir.make_ir_context():
        module = ir.Module.parse(job.module)
        executable = devices[0].client.compile(
            module, executable_devices=client.DeviceList(tuple(devices)), compile_options=options
        )
    return executable.get_compiled_memory_stats()
