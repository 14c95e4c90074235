"""Trains the small transformer with a tuned config, on sequences that count upwards in random strides.

    autofit search configs/small_transformer.py --batch-size 32 -o small_tuned.py
    python scripts/train.py small_tuned.py --checkpoints runs/small

The loop is an ordinary one: the tuned config's `train_step` is called just as the original would be.
To allow sharding, search with `--target cpu:4 --placement allow-shard`, and set JAX_NUM_CPU_DEVICES=4 here.
"""

import argparse
import functools
import runpy
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

import autofit

# The data uses only this many of the model's tokens.
TOKENS = 64


def make_batch(rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    rows, length = shape
    start, stride = rng.integers(TOKENS, size=(rows, 1)), rng.integers(1, 4, size=(rows, 1))
    return ((start + stride * np.arange(length)) % TOKENS).astype(np.int32)


def state_shardings(train_step: Any, state: Any, batch: Any) -> Any:
    try:
        return train_step.tune(state, batch).in_shardings[0]
    except autofit.TargetError:  # A dry run needs no compiler for the target, and moves the state itself.
        return jax.tree.map(lambda _: jnp.zeros(()).sharding, state)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("config", type=Path, help="the file that `autofit search` wrote")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--checkpoints", type=Path, help="a folder to save the state in, and to resume from")
    flags = parser.parse_args()
    if not flags.config.is_file():
        parser.error(f"{flags.config} does not exist. Write it with `autofit search`.")

    tuned = runpy.run_path(str(flags.config))
    if "plan" not in tuned:
        parser.error(f"{flags.config} has no plan. Give the file that `autofit search` writes for it.")

    # After `--maximize length`, `example_args` gives the length that was found.
    train_step, example_args = (
        tuned["train_step"],
        functools.partial(tuned["example_args"], tuned["batch_size"]),
    )
    shapes, example = jax.eval_shape(example_args)
    print(f"Batch size {tuned['batch_size']}, {example.shape[1]} tokens a row, plan: {tuned['plan']}")

    # The state is made or restored where the plan wants it, so no device ever holds all of it.
    shardings = state_shardings(train_step, shapes, example)
    checkpoints = ocp.CheckpointManager(flags.checkpoints.resolve()) if flags.checkpoints else None
    done = (checkpoints.latest_step() if checkpoints is not None else None) or 0
    if done:
        wanted = jax.tree.map(lambda shape, sharding: shape.update(sharding=sharding), shapes, shardings)
        state = checkpoints.restore(done, args=ocp.args.StandardRestore(wanted))
        print(f"Resumed after step {done}")
    else:
        state = autofit.init(lambda: example_args()[0], out_shardings=shardings)

    start = time.monotonic()
    for step in range(done + 1, flags.steps + 1):
        state, loss = train_step(state, make_batch(np.random.default_rng(step), example.shape))
        is_due = step == flags.steps or step % 10 == 0
        if is_due or step == done + 1:
            print(f"step {step:4d}  loss {float(loss):.4f}  {time.monotonic() - start:5.1f} s")
        if is_due and checkpoints is not None:
            checkpoints.save(step, args=ocp.args.StandardSave(state))
    if checkpoints is not None:
        checkpoints.close()


if __name__ == "__main__":
    main()
