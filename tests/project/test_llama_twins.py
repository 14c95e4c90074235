"""The benchmark's expert computes what the Llama 3 config does."""

import pathlib

import jax
import numpy as np
import pytest
from helpers import assert_same, count

from autofit import _compat as compat
from autofit import graph


@pytest.mark.slow
def test_the_twin_gives_equal_values(monkeypatch):
    monkeypatch.syspath_prepend(pathlib.Path(__file__).parents[2] / "scripts")
    from bench.chunks import Chunks
    from bench.long_context import by_hand, load_model

    model, rng = load_model(), np.random.default_rng(0)

    def drawn(x):
        if x.dtype == np.int32:
            return rng.integers(model.VOCAB, size=x.shape, dtype=np.int32)
        return rng.uniform(0, 0.3, x.shape).astype(np.float32)

    vars(model).update(DEPTH=2, WIDTH=16, HIDDEN=32, VOCAB=40, QUERY_HEADS=4, KEY_HEADS=2, HEAD_WIDTH=8)
    args = jax.tree.map(drawn, jax.eval_shape(lambda: model.example_args(1, length=32)))
    tiled = by_hand(model, Chunks(mlp_rows=16, loss_rows=8), implementation="xla")
    assert_same(model.train_step(*args), tiled(*args))
    assert count(graph.trace(tiled, *args), "scan") > count(graph.trace(model.train_step, *args), "scan")
    fused = graph.trace(by_hand(model, Chunks()), *jax.eval_shape(lambda: model.example_args(1, length=32)))
    assert count(fused, compat.CUDNN_FORWARD) == 2 * count(fused, compat.CUDNN_BACKWARD) == 2 * model.DEPTH
