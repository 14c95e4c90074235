"""Drawing programs and plans. Compiling is nearly all of a check's cost, so programs are short."""

import random

from autofit import Plan
from autofit.rewrite.offload import KINDS as STATE
from autofit.rewrite.tiles import KINDS
from programs._build import LOSSES, OPTIMIZERS, STEPS, TABLES
from programs._kinked import EDGES, KINKED
from programs._narrow import METRICS, NARROW
from programs._nests import NESTS
from programs._program import SHAPES, WEIGHTS, Layer, Program
from programs._smooth import SMOOTH
from programs._volumes import POOLED_VOLUMES, VOLUMES
from programs._wide import ATTENTIONS, WIDE_LAYERS

_REMATS = (0.8, 0.5, 0.25, "max", "max", "max", "blocks", "elementwise")
_REMATS += ("dots_saveable", "dots_with_no_batch_dims_saveable", "everything_saveable")
_TILED_SHARE, _STATEFUL_SHARE, _FUSED_SHARE = 0.2, 0.25, 0.12
_SLAB_SHARE = 0.15
_TABLE_SHARE = 0.4  # Of the stateful programs.
_DROPPED_SHARE = 0.1
_RESIDUALS = ("all", "products", "inputs")
# What may not go inside what: a third derivative is slow to compile, and long loops of much work to run.
# JAX has no second derivative for pooling.
_NOT_TWICE = {"inner gradient", "max pooling"}
_EXCLUDES = {
    "inner gradient": _NOT_TWICE,
    "penalised": _NOT_TWICE,
    "traced fori": {"backward callback", "ref"},
    "scan time": {"scan time", "attention", "wide hidden", "best match", "sort", "convolution"},
}
_EXCLUDES["scan time"].add("cast around a loop")
_EXCLUDES["cast around a loop"] = _EXCLUDES["scan time"]


def _layer(rng, depth, excluded):
    if depth < 2 and rng.random() < (0.3, 0.1)[depth]:
        name = rng.choice([name for name in NESTS if name not in excluded])
        excluded = excluded | _EXCLUDES.get(name, set())
        inside = tuple(_layer(rng, depth + 1, excluded) for _ in range(rng.choice((1, 1, 1, 2))))
        return Layer(name, rng.randrange(16), inside)
    (kind,) = rng.choices((SMOOTH, KINKED, EDGES, NARROW), (8, 9, 3, 1))
    return Layer(rng.choice([name for name in kind if name not in excluded]), rng.randrange(WEIGHTS))


def _program(rng, split):
    """Remat needs more layers before it finds something to drop, and a split costs more to compile."""
    (step,) = rng.choices(list(STEPS), (12, 3, 1, 1, 1, 3))
    count = 1 if step in ("twice", "penalised") else rng.choice((1, 1, 2) if split else (2, 2, 3))
    return Program(
        layers=tuple(_layer(rng, 0, _EXCLUDES.get(step, set())) for _ in range(count)),
        loss=rng.choices(list(LOSSES), (5, 3, 1, 1, 3, 1))[0],
        step=step,
        shape=rng.choice(SHAPES),
        metric=Layer(rng.choice(list(METRICS)), rng.randrange(2)) if rng.random() < 0.3 else None,
        ties=rng.random() < (0.5 if step == "saliency" else 0.1),
        bare=rng.random() < 0.1,
    )


def _plan(rng):
    while True:
        remat = rng.choice(_REMATS) if rng.random() < 0.65 else None
        if (plan := Plan(rng.choice((1, 1, 1, 2, 3, 4)), remat, rng.random() < 0.15)) != Plan():
            return plan


def _ending_in(rng, program, names):
    """One of these layers takes the last one's place, at times inside a loop or branch."""
    layer = Layer(rng.choice(names), rng.randrange(WEIGHTS))
    if rng.random() < 0.4:
        excluded = {"scan time", "cast around a loop", "inner gradient"}
        layer = Layer(
            rng.choice([name for name in NESTS if name not in excluded]), rng.randrange(16), (layer,)
        )
    return program._replace(layers=(*program.layers[:-1], layer))


def _with_kernels(rng, program, plans):
    """Attention or a look-alike. The programs are in float32, so fusing it takes bf16."""
    plans = [plan.replace(kernels=True, bf16=True, microbatches=1) for plan in plans]
    return _ending_in(rng, program, list(ATTENTIONS)), plans


def _with_tiles(rng, program, plans):
    program = _ending_in(rng, program, [*WIDE_LAYERS, "attention", "wide hidden"])
    plans = [
        plan.replace(
            tiles={kind: rng.choice((2, 3, 4, 16)) for kind in KINDS},
            microbatches=plan.microbatches if rng.random() < 0.5 else 1,
        )
        for plan in plans
    ]
    return program, plans


def _with_slabs(rng, program, plans):
    """Convolutions mix the rows, so those cannot be split."""
    names = [name for name in VOLUMES if program.step != "penalised" or name not in POOLED_VOLUMES]
    plans = [
        plan.replace(slabs=rng.choice((2, 3, 7, 16)), slab_memory=rng.choice((0, 0, 0.6, 1)), microbatches=1)
        for plan in plans
    ]
    return _ending_in(rng, program, names), plans


def _with_state(rng, program, plans):
    """The step gets an optimizer, and the plans update in the backward loop or, in a dry run, offload."""

    def settings():
        offload = {kind: rng.choice((0, 0.5, 1, 1)) for kind in STATE} if rng.random() < 0.6 else {}
        residuals = {"offload_residuals": rng.choice((0.5, 1)), "residuals": rng.choice(_RESIDUALS)}
        return {"layerwise": rng.random() < 0.6, "offload": offload} | (
            residuals if rng.random() < 0.4 else {}
        )

    program = program._replace(
        step="descent", optimizer=rng.choice(list(OPTIMIZERS)), stacked=rng.random() < 0.7
    )
    plans = [plan.replace(**settings()) for plan in plans]
    if rng.random() < _TABLE_SHARE:
        program = program._replace(table=rng.choice(list(TABLES)))
        plans = [plan.replace(table_tiles=rng.choice((2, 3, 7, 16))) for plan in plans]
    return program, plans


def _with_checkpoints(rng, program, plans):
    """Checkpoints go around layers and inside loops and branches, and the plans drop them."""

    def checkpointed(layer):
        layer = layer._replace(inside=tuple(map(checkpointed, layer.inside)))
        return Layer("checkpoint", rng.randrange(16), (layer,)) if rng.random() < 0.7 else layer

    program = program._replace(layers=tuple(map(checkpointed, program.layers)))
    return program, [plan.replace(drop_checkpoints=True) for plan in plans]


def draw(seed: int, plans: int = 1) -> tuple[Program, list[Plan]]:
    """A program and plans for it, which depend on `seed` alone."""
    rng = random.Random(seed)
    first = _plan(rng)
    program, drawn = _program(rng, first.microbatches > 1), [first, *(_plan(rng) for _ in range(plans - 1))]
    if rng.random() < _TILED_SHARE:
        program, drawn = _with_tiles(rng, program, drawn)
    elif rng.random() < _FUSED_SHARE:
        program, drawn = _with_kernels(rng, program, drawn)
    elif rng.random() < _SLAB_SHARE:
        program, drawn = _with_slabs(rng, program, drawn)
    if rng.random() < _STATEFUL_SHARE:
        program, drawn = _with_state(rng, program, drawn)
    return _with_checkpoints(rng, program, drawn) if rng.random() < _DROPPED_SHARE else (program, drawn)
