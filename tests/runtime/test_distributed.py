"""Two processes on loopback, whose budgets and caches differ, and their exchange on TPU slices."""

import json
import socket

import jax
import numpy as np
import pytest
from helpers import assert_same
from packed import SGD, decoder_loss, twenty_steps
from steps import batch, finish, sgd, start_python, weights
from unsharded import scanned_args, scanned_loss, training

from autofit import targets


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


@pytest.mark.slow
def test_they_train_to_the_single_process_result(seen):
    step = jax.jit(sgd)
    want = step(step(weights(), batch(64))[0], batch(64))[0]
    for process in seen:
        for way in ("jit", "pmap", "under pmap", "measured"):
            assert_same(want, {name: np.array(w, np.float32) for name, w in process[way].items()})


def test_a_step_with_no_mesh_code_trains_across_them(seen):
    step, (*state, x), losses = jax.jit(training(scanned_loss)), scanned_args(), []
    for i in range(20):
        *state, loss = step(*state, np.roll(x, i, axis=1))
        losses.append(loss)
    for process in (process["no mesh code"] for process in seen):
        assert process["shard"] == [8, 64 // 4, 256]
        assert_same(np.array(losses), np.float32(process["losses"]))
        assert_same(state[0]["up"][:, :, :4], np.float32(process["up"]))
        assert process["other batches"] == "InputError"


@pytest.mark.parametrize("rows", [1, 2])
def test_packed_sequences_train_across_them(seen, rows):
    losses, params = twenty_steps(jax.jit(training(decoder_loss, SGD)), rows)
    for process in (process["sequences"][rows - 1] for process in seen):
        assert process["devices"] == 4 // rows
        assert_same(
            (losses, params["head"][:, :4]), (np.float32(process["losses"]), np.float32(process["head"]))
        )


def test_they_share_the_plan_of_the_smaller_budget(seen):
    for name in ("plan", "plan again", "pmap plan"):
        assert seen[0][name] == seen[1][name] != "Plan()"


def test_they_time_plans_by_the_slower_of_them(seen):
    assert seen[0]["timing"] == seen[1]["timing"] == [1, pytest.approx(5), True]


def test_what_stops_one_stops_both(seen):
    assert [process["refusal"] for process in seen] == ["DoesNotFitError"] * 2
    assert [process["failure"] for process in seen] == ["InputError"] * 2


@pytest.mark.parametrize("name", ["messages", "messages on three"])
def test_a_long_message_arrives_whole(seen, name):
    assert seen[0][name] == seen[1][name] == [{"from": 0, "text": ""}, {"from": 1, "text": "é " * 5000}]


@pytest.mark.skipif(not targets.tpu_compiler().installed, reason="no TPU compiler")
def test_the_exchange_compiles_for_slices_of_several_hosts():
    """In a process of its own, because libtpu aborts on some sets of devices."""
    code = """if True:
        import jax
        from autofit import targets
        from autofit.planner import Peers

        for name, count in [("v5e", 16), ("v6e", 16), ("v5e", 64), ("v5p", 8), ("7x", 16)]:
            devices = targets.resolve(name).devices(count)
            one_each = list({device.process_index: device for device in devices}.values())
            two_hosts = [device for device in devices if device.process_index < 2]
            # libtpu compiles nothing at all for only some hosts of a v5e:64.
            for used in [devices[::-1], one_each] + [two_hosts] * (count < 64):
                peers = Peers(used)
                spread, overlay = peers._all_reduce()
                shape = len(peers.devices), peers.processes, 256
                compiled = overlay.lower(jax.ShapeDtypeStruct(shape, "uint32", sharding=spread)).compile()
                assert compiled.output_shardings.is_fully_replicated
                print(peers.processes, end=" ")
    """
    ((out, _),) = finish(start_python("-c", code))
    assert list(map(int, out.split())) == [4, 4, 2, 4, 4, 2, 16, 16, 2, 2, 2, 2, 2, 2]
