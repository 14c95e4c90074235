"""The walk through a step's options, against estimating all of a grid. Nothing is compiled."""

import functools
import itertools

import jax
import models
import pytest

from autofit import Plan, cost, graph
from autofit.planner import Costing, Options
from autofit.rewrite import TECHNIQUES, Rewriter, Stage

EXACT = [t for t in TECHNIQUES if not t.needs and t.stage is not Stage.COMPILER]
WHOLE_BATCH = [t for t in EXACT if t.stage is not Stage.MICROBATCHES]
MODELS = {
    "mlp": lambda: models.mlp(depth=4, rows=16384),
    "scanned": lambda: models.scanned(depth=16, rows=16384),
    "transformer": lambda: models.transformer(rows=32, length=256, depth=2, width=128),
}


def costing_of(step, args):
    return Costing(Rewriter(graph.Program.of(graph.trace(step, *args))), cost.REFERENCE, {})


@functools.cache
def with_grid(name):
    costing = costing_of(*MODELS[name]())
    settings = itertools.product((1, 2, 8, 32), (None, "blocks", 0.5, 0.3, "max"))
    return costing, [Options(costing, Plan(*each, tiles=()), []).base for each in settings]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_the_fastest_is_as_fast_as_the_grid_and_never_slower_with_more_room(name):
    (costing, grid), times = with_grid(name), []
    for room in sorted(1.02 * option.working for option in grid)[::2]:
        found = Options(costing, Plan(), EXACT).fastest(lambda plan, room=room: room)
        assert found.working <= room
        assert found.seconds <= 1.03 * min(option.seconds for option in grid if option.working <= room)
        assert found.seconds <= 1.03 * min(times, default=found.seconds)
        times.append(found.seconds)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("slowdown", [None, 1.5, 1.1])
def test_the_leanest_is_as_lean_as_the_grid_within_its_time(name, slowdown):
    costing, grid = with_grid(name)
    lean = Options(costing, Plan(), WHOLE_BATCH).leanest(slowdown)
    rivals = [o for o in grid if o.plan.microbatches == 1 and costing.is_within(o.plan, slowdown)]
    assert costing.is_within(lean.plan, slowdown) and lean.plan.microbatches == 1
    assert lean.bytes <= 1.04 * min(option.bytes for option in rivals)


def test_a_split_that_fits_is_not_given_remat():
    costing = costing_of(*models.mlp(depth=4, rows=2**20))
    room = costing.estimate(Plan(2)).working
    assert Options(costing, Plan(), EXACT).fastest(lambda plan: room).plan == Plan(2)


def test_a_plan_that_missed_is_passed_over():
    costing, _ = with_grid("mlp")
    options, room = Options(costing, Plan(), EXACT), costing.estimate(Plan(2)).working
    options.missed = [options.fastest(lambda plan: room)]
    other = options.fastest(lambda plan: room)
    assert other.working <= room and not other.is_like(options.missed[0])


def causal_attention(shape):
    def loss(*qkv):
        return jax.nn.dot_product_attention(*map(jax.numpy.sin, qkv), is_causal=True).std()

    return costing_of(jax.grad(loss, (0, 1, 2)), [jax.ShapeDtypeStruct(shape, "float32")] * 3)


def test_the_leanest_plan_is_no_larger_than_with_no_keys_skipped():
    costing = causal_attention((1, 1024, 1, 64))  # With one head of one example, bands hold whole copies.
    lean = Options(costing, Plan(), WHOLE_BATCH).leanest()
    others = (costing.estimate(lean.plan.replace(skip_masked=skip)) for skip in (False, True))
    assert lean.plan.tiles and lean.working <= 1.02 * min(other.working for other in others)
    assert not lean.plan.skip_masked


def test_a_room_that_only_a_much_slower_plan_meets_is_met():
    costing = causal_attention((64, 1024, 4, 64))
    room = costing.estimate(Plan(tiles={"attention": 64})).working
    assert Options(costing, Plan(), WHOLE_BATCH).fastest(lambda plan: room).working <= room
