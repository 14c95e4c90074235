"""Which of a step's state goes to the host: the optimizer's, then gradients, then weights."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Mapping

from autofit.graph import Const, Graph, Program, Role, Var, is_on_host, is_read, remembered, roles, successors
from autofit.graph.batch import batch_values
from autofit.rewrite import layerwise
from autofit.rewrite.layerwise import Shape
from autofit.rewrite.offload._stream import by_array, streamed
from autofit.rewrite.offload._sums import with_sums_filled
from autofit.rewrite.offload._types import enters, on_host
from autofit.rewrite.offload._waiting import can_move, largest, waiting

# The first are those that arrive on the host, which only stay there.
KINDS = ARGUMENTS, OPTIMIZER, GRADIENTS, WEIGHTS = "arguments", "optimizer state", "gradients", "weights"


@remembered
def movable(graph: Graph) -> dict[str, dict[int, int]]:
    """For each kind, the positions of the inputs that stand for it, and their bytes."""
    role, batch, returned = roles(graph).of, batch_values(graph), successors(graph)
    found: dict[str, dict[int, int]] = {kind: {} for kind in KINDS}
    for i, (v, read) in enumerate(zip(graph.inputs, is_read(graph))):
        if not read or not can_move(v):
            continue
        if role(v) is Role.OPTIMIZER_STATE and i in returned:
            found[OPTIMIZER][i] = v.bytes
        elif role(v) is Role.WEIGHT:
            found[GRADIENTS][i] = found[WEIGHTS][i] = v.bytes
        elif role(v) is Role.DATA and v not in batch:
            found[WEIGHTS][i] = v.bytes
    return found


def offloaded(program: Program, shares: Mapping[str, float], table_tiles: int) -> Program:
    """The arguments are chosen on the step as it was traced, so that no other technique changes them."""
    graph, found = program.graph, movable(program.traced)
    inputs = {i for kind in (OPTIMIZER, WEIGHTS) for i in largest(found[kind], shares.get(kind, 0))}
    staying = set(largest(_arrived(program), shares.get(ARGUMENTS, 0), crumbs=0))
    returned = inputs | {i for i in staying if _comes_back(program.traced, i)}
    outputs = {o: i for i, o in successors(program.traced).items() if i in returned}
    inputs |= staying
    graph = _with_own_results(graph, outputs)
    gradients = set(largest(_by_form(graph, found[GRADIENTS]), shares.get(GRADIENTS, 0)))
    shapes = [v.shape for i, v in enumerate(graph.inputs) if i in inputs or _form(v) in gradients]
    stacks = list(filter(layerwise.layered(program.traced).__contains__, dict.fromkeys(shapes)))

    def boundary(graph: Graph) -> list[Var]:
        return [*(graph.inputs[i] for i in inputs), *(graph.outputs[o] for o in outputs)]

    aliases = layerwise.donations(program.with_graph(on_host(graph, (), boundary(graph))))
    graph = layerwise.with_copies_sunk(graph, {graph.inputs[i] for i in inputs}, enters)
    if table_tiles > 1:
        sizes, hosted = layerwise.tile_sizes(program, table_tiles), boundary(graph)
        graph = layerwise.read_in_tiles(graph, {v: sizes[v] for v in sizes if v in hosted}, enters)
    graph = streamed(graph, aliases, stacks)
    looped = {v for node in graph.nodes if node.bodies for v in node.outputs}.difference(graph.outputs)
    sums = {v for v in looped if _form(v) in gradients and can_move(v)}
    graph = by_array(layerwise.with_copies_sunk(graph, sums, enters) if sums else graph)
    graph = on_host(graph, sums, boundary(graph))
    graph = on_host(graph, [v for v, _ in waiting(graph) if _form(v) in gradients])
    # A result on the host needs a sharding to say so with.
    places = {graph.inputs[i]: program.arguments[i].sharding for i in inputs}
    places |= {graph.outputs[o]: program.arguments[i].sharding for o, i in outputs.items()}
    results = [s or places.get(v) for v, s in zip(graph.outputs, program.results)]
    return dataclasses.replace(program, graph=with_sums_filled(graph), results=tuple(results))


def _arrived(program: Program) -> dict[int, int]:
    pairs = enumerate(zip(program.traced.inputs, program.arguments))
    return {i: v.bytes for i, (v, argument) in pairs if is_on_host(argument.arrives) and can_move(v)}


def _comes_back(graph: Graph, i: int) -> bool:
    """A prediction may have the type of a weight, and is not its new value for that."""
    return roles(graph).of(graph.inputs[i]) is not Role.DATA or graph.inputs[i] in graph.outputs


def _with_own_results(graph: Graph, moved: Collection[int]) -> Graph:
    """A constant has no place to change, so a result that is one, and that moves, becomes a copy of it."""
    constants = {o: v for o in moved if isinstance(v := graph.outputs[o], Const)}
    copies = {o: graph.nodes[-1].helper("copy", [v], [v.like()]) for o, v in constants.items()}
    outputs = [copies[o].outputs[0] if o in copies else v for o, v in enumerate(graph.outputs)]
    return Graph(graph.inputs, [*graph.nodes, *copies.values()], outputs) if copies else graph


def _form(v: Var) -> Shape:
    """A gradient goes through many values on its way to the update. Its sizes, in any order, mark it."""
    return tuple(sorted(v.shape))


def _by_form(graph: Graph, sizes: Mapping[int, int]) -> Mapping[Shape, int]:
    totals = Counter[Shape]()
    for i, size in sizes.items():
        totals[_form(graph.inputs[i])] += size
    return totals
