"""Checks the MaxText recipe of docs/recipes.md. Run it in an environment that has MaxText and autofit.

    python scripts/trainers/maxtext_check.py values    # train.main on the CPU, fitted and not
    python scripts/trainers/maxtext_check.py llama     # Llama 3.1 8B for h100:8, with no card

The data is synthetic, and everything in MaxText that would reach a cloud service is turned off.
"""

import argparse
import contextlib
import os
import pathlib
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

os.environ.update(DECOUPLE_GCLOUD="TRUE", NO_GCE_CHECK="true", HF_HUB_OFFLINE="1", TPU_SKIP_MDS_QUERY="1")
os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="8")

import jax
import maxtext
import numpy as np
from flax.core.spmd import logical_axis_rules
from maxtext.configs import pyconfig
from maxtext.trainers.pre_train import train, train_compile
from maxtext.utils import maxtext_utils, sharding, train_utils

import autofit
from autofit import capture, planner

RECIPES = pathlib.Path(__file__).parents[2] / "docs" / "recipes.md"
OFF = """enable_checkpointing enable_goodput_recording monitor_goodput monitor_step_time_deviation
    enable_gcp_goodput_metrics enable_tensorboard use_vertex_tensorboard gcs_metrics save_config_to_gcs
    managed_mldiagnostics report_heartbeat_metric_for_gcp_monitoring
    report_performance_metric_for_gcp_monitoring enable_checkpoint_cloud_logger enable_mllog"""
LOCAL = "run_name=check hardware=cpu skip_jax_distributed_system=true dataset_type=synthetic jax_cache_dir="
SMALL = """steps=3 base_emb_dim=128 base_mlp_dim=512 base_num_decoder_layers=4 base_num_query_heads=4
    base_num_kv_heads=2 head_dim=32 vocab_size=512 max_target_length=64 per_device_batch_size=4 dtype=float32
    learning_rate=1e-3 adam_eps=1e-4"""
LLAMA = "model_name=llama3.1-8b attention=dot_product per_device_batch_size=1 max_target_length=4096"
TARGET = "h100:8"
POLICIES = """full save_out_proj save_qkv_proj save_dot_except_mlp save_dot_with_context_except_mlp
    save_dot_except_mlpwi minimal minimal_with_context none qkv_proj_offloaded minimal_offloaded"""
# Of each array's largest entry. It is the tests' bound on float32 rounding.
TOLERANCE = 2e-5
# The most that the plan may take of the time under MaxText's default policy.
GOAL = 0.87
# A policy that is faster than the plan is compiled, unless it is estimated at this many times the budget.
IN_DOUBT = 1.5


def command_line(folder: str, *settings: str) -> list[str]:
    base = pathlib.Path(maxtext.__file__).parent / "configs" / "base.yml"
    off = [f"{name}=false" for name in OFF.split()]
    return [
        "train",
        str(base),
        f"base_output_directory={folder}",
        *off,
        *" ".join([LOCAL, *settings]).split(),
    ]


def trained(run: Callable[[], None]) -> tuple[Any, list[float], list[np.ndarray]]:
    """The report on the step that `run` trained with, if it has one, each step's loss, and the last state."""
    iteration, compile_step, losses, last = train.training_loop_iteration, train.aot_compile_step, [], {}

    def compiled(step: Any, arguments: Any, *args: Any, **kwargs: Any) -> Any:
        last["report"] = step.tune(*arguments) if hasattr(step, "tune") else None
        return compile_step(step, arguments, *args, **kwargs)

    def recorded(on_device: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        metrics = iteration(on_device, *args, **kwargs)
        losses.append(float(metrics["scalar"]["learning/loss"]))
        last.update(on_device)
        return metrics

    unpatched = mock.patch.object(train_utils, "jit_train_step", train_utils.jit_train_step)
    with mock.patch.multiple(train, training_loop_iteration=recorded, aot_compile_step=compiled), unpatched:
        run()
    leaves = (x for x in jax.tree.leaves(last["state"]) if jax.numpy.issubdtype(x.dtype, np.number))
    return last["report"], losses, list(map(np.asarray, leaves))


def recipe(argv: list[str], keywords: str) -> None:
    """Runs the documented program, with these keywords for `fit_memory` in place of its own."""
    code = re.search(r"## MaxText.*?```python\n(.*?)```", RECIPES.read_text(), re.DOTALL)[1]
    assert 'objective="throughput"' in code
    with mock.patch.object(sys, "argv", argv):
        try:
            exec(code.replace('objective="throughput"', keywords), {})
        except SystemExit as stop:  # absl ends the program.
            assert not stop.code


def values(folder: str, settings: Sequence[str]) -> None:
    argv = command_line(folder, SMALL, *settings)
    _, losses, state = trained(lambda: train.main(argv))
    print(f"check: unfitted, losses {losses}")

    def compared(keywords: str) -> autofit.Report:
        report, got_losses, got = trained(lambda: recipe(argv, keywords))
        pairs = zip([np.array(losses), *state], [np.array(got_losses), *got], strict=True)
        worst = max(np.abs(a - b).max() / (np.abs(a).max() or 1) for a, b in pairs)
        print(f"check: {keywords}: {report.headline()}\ncheck: losses {got_losses}, off by {worst:.1e}")
        assert len(got_losses) == 3 and worst <= TOLERANCE
        return report

    fast = compared('objective="throughput"')
    assert fast.plan.drop_checkpoints
    untouched = next(probe for probe in fast.probes if probe.plan == autofit.Plan())
    assert compared(f"budget={int(0.8 * untouched.peak_bytes)}").plan != autofit.Plan()


@contextlib.contextmanager
def abstract_step(argv: list[str]) -> Iterator[tuple[Any, Any]]:
    """MaxText's own jitted step and the types of its arguments, under its mesh."""
    config = pyconfig.initialize(argv)
    jax.config.update("jax_default_prng_impl", config.prng_impl)
    mesh = maxtext_utils.get_mesh_from_config(config)
    args, _, shardings, _, model = train_compile.get_shaped_inputs(mesh, config)
    weights, shardings = sharding.maybe_update_params_sharding_with_opt(config, shardings)
    data = sharding.get_input_data_sharding(config, mesh)
    step = train_utils.jit_train_step(
        config, model, args[0], shardings, data, train.train_step, weights, mesh
    )
    with jax.set_mesh(mesh), logical_axis_rules(config.logical_axis_rules):
        yield step, args


def llama(folder: str, settings: Sequence[str], policies: Sequence[str]) -> None:
    """Each policy is taken as it is, and with its attention fused, as Transformer Engine would."""

    def under(policy: str) -> Any:
        return abstract_step(command_line(folder, LLAMA, *settings, f"remat_policy={policy}"))

    with under("full") as (step, args):
        ours = autofit.fit_memory(step, target=TARGET, objective="throughput").tune(*args)
    print(f"check: {ours.headline()}\ncheck: {ours.seconds:.3f} s, after {ours.compiles} compiles")
    assert ours.slowdown <= GOAL
    for policy in policies:
        with under(policy) as (step, args):
            _, captured = capture.capture(capture.Step(step, None), args, {})
        theirs = planner.TargetedStep.of(captured, planner.Settings(target=TARGET))
        for plan in (autofit.Plan(), autofit.Plan(kernels="cudnn")):
            estimate = theirs.costing.estimate(plan)
            size, how = estimate.fixed + estimate.working, "estimated"
            if estimate.seconds < ours.seconds and size < IN_DOUBT * ours.budget_bytes:
                size, how = planner.Prober(ours.budget_bytes).probe(theirs, plan).peak_bytes, "compiled"
            print(
                f"check: {policy}, {plan.describe()}: {estimate.seconds:.3f} s, {size / 2**30:.1f} GiB {how}"
            )
            assert size > ours.budget_bytes or ours.seconds <= estimate.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("check", choices=["values", "llama"])
    parser.add_argument("settings", nargs="*", help="more of MaxText's settings, as name=value")
    parser.add_argument("--policies", nargs="*", default=POLICIES.split(), help="those to compare with")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if flags.check == "values":
            values(folder, flags.settings)
        else:
            llama(folder, flags.settings, flags.policies)
    print("check: passed")


if __name__ == "__main__":
    main()
