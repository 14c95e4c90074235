"""The mesh that a step is sharded over, and why some steps cannot be."""

from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh

from autofit import _compat as compat
from autofit.graph import Node, Program, holds_gradient, meshes, source_line
from autofit.rewrite.shard._batch import AXIS, SEQUENCE_AXIS
from autofit.rewrite.shard._explicit import why_not_automatic
from autofit.targets import Target


def own_mesh(program: Program) -> Mesh | AbstractMesh | None:
    """The mesh of several devices that the step is already on."""
    return next((mesh for mesh in _meshes(program) if mesh.size > 1), None)


def new_mesh(devices: int, for_sequence: int) -> AbstractMesh:
    """It names no device, so a plan can be made for devices that are not here. Lowering fills them in."""
    sizes = {AXIS: devices // for_sequence, SEQUENCE_AXIS: for_sequence}
    sizes = {name: size for name, size in sizes.items() if size > 1} or {AXIS: 1}
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes))


def device_count(target: Target | None) -> int:
    """How many devices a step with no mesh code may use."""
    if target is None:
        return 1
    if target.count or not target.attached:
        return target.count or 1
    first = target.real_devices[0]
    return sum(device.device_kind == first.device_kind for device in first.client.devices())


def why_not(program: Program) -> str:
    """What keeps the partitioner from dividing the step any further, if anything does."""
    graph, found = program.graph, _meshes(program)
    if len({mesh.shape_tuple for mesh in found}) > 1:
        return "it uses several meshes. Put all of its arrays on one"
    if any(compat.is_ref(v.aval) for v in (*graph.inputs, *graph.constants())):
        return "it is given a jax.Ref, which cannot be moved. Pass arrays, and return the new ones"
    if any(node.op == "shard_map" and _holds_update(node, program) for node in graph.nodes):
        return (
            "it updates its weights under pmap or shard_map, where each device holds a whole copy. Use "
            "jax.jit in its place: drop the leading device axis from the arguments, and the pmean, and take "
            "the mean over the whole batch"
        )
    if (mesh := own_mesh(program)) is not None:
        return why_not_automatic(graph) if mesh.explicit_axes else ""
    if found:
        return "its mesh has one device. Build the mesh over all of them, or remove it"
    for node in graph.walk():
        if remedy := _needs_one_device(node):
            return f"`{node.op}` at {source_line(node)} runs on one device only. {remedy}"
    return ""


def is_ordered(node: Node) -> bool:
    """Whether it is a callback that waits for the one before it, by way of a token."""
    return bool(node.params.get("ordered")) or "ordered" in type(node.params.get("effect")).__name__.lower()


def _meshes(program: Program) -> list[Any]:
    return meshes(program.graph, [*(argument.sharding for argument in program.arguments), *program.results])


def _holds_update(node: Node, program: Program) -> bool:
    trained = set(program.roles.trained)
    return bool(trained) and holds_gradient(node.body) and trained.issubset(node.outputs)


def _needs_one_device(node: Node) -> str:
    if node.op == "device_put" and any(
        isinstance(where, jax.Device | jax.sharding.Sharding) for where in node.params["devices"]
    ):
        return "Remove it"
    if node.op == "pallas_call" and not node.params.get("interpret"):
        return "Give the step a mesh, and call the kernel under jax.shard_map"
    if is_ordered(node):
        return "Drop ordered=True"
    return ""
