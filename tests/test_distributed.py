"""Two processes on loopback, whose budgets and caches differ."""

import json
import socket

import jax
import numpy as np
import pytest
from helpers import assert_same
from steps import batch, finish, sgd, start_python, weights


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    workers = [
        start_python(
            *("-m", "distributed_worker", str(port), str(index)),
            JAX_DISABLE_MOST_OPTIMIZATIONS="1",
            JAX_NUM_CPU_DEVICES="2",
            AUTOFIT_CACHE_DIR=str(tmp_path_factory.mktemp("cache")),
        )
        for index in range(2)
    ]
    return [json.loads(out.splitlines()[-1]) for out, _ in finish(*workers)]


def test_they_train_to_the_single_process_result(seen):
    step = jax.jit(sgd)
    want = step(step(weights(), batch(64))[0], batch(64))[0]
    for process in seen:
        for way in ("jit", "pmap", "under pmap"):
            assert_same(want, {name: np.array(w, np.float32) for name, w in process[way].items()})


def test_they_share_the_plan_of_the_smaller_budget(seen):
    for name in ("plan", "plan again", "pmap plan"):
        assert seen[0][name] == seen[1][name] != "Plan()"


def test_what_stops_one_stops_both(seen):
    assert [process["refusal"] for process in seen] == ["DoesNotFitError"] * 2
    assert [process["failure"] for process in seen] == ["InputError"] * 2
