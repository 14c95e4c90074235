"""Updating tables a tile of rows at a time, as a technique."""

from collections.abc import Iterable

from autofit.graph import Program
from autofit.rewrite._plan import Plan, placement_part
from autofit.rewrite._technique import Estimator, Series, Stage, Technique, register
from autofit.rewrite.layerwise import tables, tile_sizes, updated_in_tiles

# Every tile reads all the indices and cotangents, so more tiles take longer.
_COUNTS = (4, 8, 16, 32, 64)
# An update holds about this many tiles at once: the gradient's, and those of the new weights and state.
_TILES_HELD = 4
# A table is worth the planner's time only if it is this share of the arguments and results on the device,
# and the second share of the working memory, which later techniques may yet shrink.
_SHARE_OF_FIXED, _SHARE_OF_WORKING = 0.05, 0.02
# In a room of this many tables, one more is little help. Before a refusal it is still tried.
_MOST_ROOM = 4


@register
class Tables(Technique):
    name = "tiled tables"
    stage = Stage.TABLES
    settings = ("table_tiles",)

    def apply(self, program: Program, plan: Plan) -> Program:
        return program.with_graph(updated_in_tiles(program, plan.table_tiles))

    def describe(self, plan: Plan) -> str:
        return f"tables in {plan.table_tiles} tiles"

    def options(self, plan: Plan, estimator: Estimator) -> Iterable[Series]:
        program, (fixed, working, _) = estimator.program(placement_part(plan)), estimator.estimate(plan)
        least = max(_SHARE_OF_FIXED * fixed, _SHARE_OF_WORKING * working)
        if all(v.bytes < least for v in program.graph.inputs):
            return []
        if (size := max((v.bytes for v in tile_sizes(program, _COUNTS[0])), default=0)) < least:
            return []
        aims = [max(working - size, 0) + _TILES_HELD * size / count for count in _COUNTS]
        return [Series([{"table_tiles": count} for count in _COUNTS], aims, most_room=_MOST_ROOM * size)]

    def why_idle(self, program: Program, estimator: Estimator) -> str:
        if not tables(program.traced):
            return (
                "No argument is a table: an array whose rows are looked up, or a far longer than wide weight"
            )
        if not tile_sizes(program, _COUNTS[0]):
            return "The rows of its tables are sharded"
        return "No table has an update that treats its rows independently, outside `pmap`, `vmap` and `cond`"
