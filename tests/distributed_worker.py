"""One of two processes of a `jax.distributed` job, with two devices each. It prints what it saw as JSON."""

import itertools
import json
import os
import sys
from unittest import mock

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from packed import BUDGET, SGD, decoder_args, decoder_loss, twenty_steps
from steps import batch, mapped_sgd, sgd, weights
from unsharded import scanned_args, scanned_loss, training

import autofit
from autofit.planner import Peers
from autofit.runtime import _race


def train(step, params, x):
    return step(step(params, x)[0], x)[0]


def listed(params):
    return {
        name: np.asarray(w.addressable_data(0)).reshape(w.shape[-2:]).tolist() for name, w in params.items()
    }


def error_of(work):
    try:
        work()
    except autofit.AutofitError as error:
        return type(error).__name__


def with_no_mesh_code(index):
    """Every process makes the same state, and loads the same batches."""
    step = jax.jit(training(scanned_loss), donate_argnums=(0, 1))
    fitted = autofit.fit_memory("1.6MiB", placement="allow-shard")(step)
    (*state, x), losses = scanned_args(), []
    for i in range(20):
        *state, loss = fitted(*state, np.roll(x, i, axis=1))
        losses.append(float(loss))
    up = state[0]["up"]
    return {
        "losses": losses,
        "shard": up.addressable_data(0).shape,
        "up": multihost_utils.process_allgather(up, tiled=True)[:, :, :4].tolist(),
        "other batches": error_of(lambda: fitted(*state, x + index)),
    }


def along_the_sequence(rows):
    fitted = autofit.fit_memory(BUDGET, placement="allow-shard")(training(decoder_loss, SGD))
    losses, params = twenty_steps(fitted, rows)
    head = multihost_utils.process_allgather(params["head"], tiled=True)
    return {
        "devices": fitted.tune(*decoder_args(rows)).plan.shard_sequence,
        "losses": losses.tolist(),
        "head": head[:, :4].tolist(),
    }


def measured(index, params, x):
    """Each process's own clock favours another plan. Then only one of them has no room to time any."""
    plans, ticks, seconds = {}, itertools.count(), _race._seconds
    times = [[1, 5, 5], [9, 2, 7]][index]

    def timed(choice, *others):
        own = times[plans.setdefault(repr(choice.plan), len(plans))]
        with mock.patch.object(_race, "perf_counter", lambda: next(ticks) % 2 * own):
            return seconds(choice, *others)

    fit = autofit.fit_memory("3MiB", measure=True)
    with mock.patch.object(_race, "_seconds", timed):
        fitted = fit(jax.jit(sgd, donate_argnums=0))
        report = fitted.tune(params, x)
        with mock.patch("autofit.runtime._scratch._free_bytes", lambda *_: index * 2**30):
            note = fit(jax.jit(sgd)).tune(params, x).notes
    return [plans[repr(report.plan)], report.seconds, "is not timed" in str(note)], listed(
        train(fitted, params, x)
    )


def main(port, index):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, index, initialization_timeout=120, coordinator_bind_address=address
    )
    mesh = jax.make_mesh((4,), ("data",), axis_types=(AxisType.Auto,))
    params, mine = jax.device_get(weights()), np.asarray(batch(64))[32 * index : 32 * (index + 1)]
    x = jax.make_array_from_process_local_data(NamedSharding(mesh, P("data")), mine)
    fit, seen = autofit.fit_memory(["3MiB", "64MiB"][index]), {}

    fitted = fit(jax.jit(sgd))
    seen["plan"], seen["jit"] = repr(fitted.tune(params, x).plan), listed(train(fitted, params, x))
    if index:  # From here on one process has a warm cache, and the other a cold one.
        os.environ["AUTOFIT_CACHE_DIR"] += "-cold"
    seen["plan again"] = repr(fit(jax.jit(sgd)).tune(params, x).plan)
    seen["timing"], seen["measured"] = measured(index, params, x)

    fitted = fit(jax.pmap(mapped_sgd, "data"))
    local = jax.tree.map(lambda w: np.stack([w, w]), params), mine.reshape(2, 16, 256, 8)
    seen["pmap plan"] = repr(fitted.tune(*jax.eval_shape(lambda: local)).plan)
    trained = train(fitted, *local)
    assert trained["up"].shape == (2, 8, 256)
    seen["pmap"] = listed(trained)
    seen["under pmap"] = listed(train(jax.pmap(fit(mapped_sgd), "data"), *local))

    large = jax.ShapeDtypeStruct((2**12, 256, 8), x.dtype, sharding=x.sharding)
    seen["refusal"] = error_of(lambda: fit(jax.jit(sgd)).tune(params, large))
    failing = autofit.fit_memory("4MiB", reserve=["0MiB", "8MiB"][index])(jax.jit(sgd))
    seen["failure"] = error_of(lambda: failing.tune(params, x))

    # One process's message is far longer than the other's, and the second step uses only some devices.
    for name, devices in {"messages": jax.devices(), "messages on three": jax.devices()[:0:-1]}.items():
        seen[name] = Peers(devices).gather({"from": index, "text": "é " * 5000 * index})
    seen["no mesh code"] = with_no_mesh_code(index)
    seen["sequences"] = [along_the_sequence(rows) for rows in (1, 2)]
    print(json.dumps(seen))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
