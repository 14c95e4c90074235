"""Which recipes an expert would try on a workload, for the least memory and for the least time."""

from bench.chunks import Chunks
from bench.models import Decoder, StateSpaceModel, ViT
from bench.recipes import PER_BLOCK, POLICIES, UNTOUCHED, Recipe
from bench.workloads import Workload

# On the large workloads, each chunk's widest value is then at most a quarter of a layer's input.
_LEANEST = {
    ViT: Chunks(queries=16, mlp_rows=32),
    Decoder: Chunks(queries=16, mlp_rows=32, loss_rows=32),
    StateSpaceModel: Chunks(mlp_rows=128),
}
# For speed, a sequence is cut into few chunks.
_FEW = 4


def leanest(workload: Workload) -> Recipe:
    """Per-block remat, with all that works position by position in small chunks. A U-Net has none of that.

    The layers are scanned too. Unrolled, the same chunks fit half the batch or less on a GPU.
    """
    chunks = _LEANEST.get(type(workload.network))
    return Recipe(PER_BLOCK.policy, chunks=chunks, stacked=True) if chunks else PER_BLOCK


def rivals(workload: Workload) -> list[Recipe]:
    """The recipes among which the fastest within a budget is looked for."""
    recipes, chunks = [UNTOUCHED, *map(Recipe, POLICIES)], _few_chunks(workload)
    if chunks != Chunks():
        recipes += [Recipe(chunks=chunks), Recipe(PER_BLOCK.policy, chunks=chunks)]
    if workload.splittable:
        for policy in (None, *POLICIES):
            recipes += [Recipe(policy, slices, in_place=True) for slices in (2, 4, 8, 16)]
        recipes += [Recipe(slices=4), Recipe(slices=16, optax_microbatch=True)]
        if chunks != Chunks():
            recipes += [Recipe(slices=slices, chunks=chunks, in_place=True) for slices in (2, 8)]
    return recipes


def _few_chunks(workload: Workload) -> Chunks:
    network, rows = workload.network, workload.input_shape[0] // _FEW
    if isinstance(network, Decoder):
        return Chunks(queries=rows, loss_rows=rows, skip_masked=True)
    if isinstance(network, ViT):
        return Chunks(queries=(workload.input_shape[0] // network.patch) ** 2 // _FEW)
    return Chunks(mlp_rows=rows) if isinstance(network, StateSpaceModel) else Chunks()
