"""Llama 7B sharded by autofit, against the same config sharded by hand. Both are compiled, and not run."""

import importlib.util
import math
import pathlib
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import jax

import autofit
from autofit import targets
from bench.compiling import cold_plan_cache
from bench.isolation import isolated
from bench.results import GIB, Row
from bench.settings import Settings, compiled_for

CONFIG = pathlib.Path(__file__).parents[2] / "configs" / "llama_7b.py"
TABLE = "Llama 7B with no mesh code: against sharding by hand"
_SECONDS_ALLOWED = 1800
_COLLECTIVE = re.compile(
    r" = (.*?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(-start)?\((.*?)\)"
)


def run(settings: Settings) -> Iterator[Row]:
    """The config builds its mesh from JAX's devices, so each target needs a process of its own."""
    for target in settings.shard_targets:
        yield from isolated(time.monotonic() + _SECONDS_ALLOWED, compare, target)


def compare(target: str) -> list[Row]:
    targets.prepare_process(target)
    by_hand, plain = _load(), _load()
    plain.by_rows = lambda x: x
    args = jax.eval_shape(lambda: by_hand.example_args(by_hand.batch_size))
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args)
    hand = _figures(autofit.fit_memory(target=target)(by_hand.train_step), args)
    step = jax.jit(plain.train_step.__wrapped__, donate_argnums=(0, 1))
    ours = _figures(autofit.fit_memory(target=target, placement="allow-shard")(step), args)
    ours["memory against hand"] = ours["peak GiB"] / hand["peak GiB"]
    ours["collectives against hand"] = ours["collectives GiB"] / hand["collectives GiB"]
    return [
        Row(TABLE, {"target": target, "sharded": who}, figures, compiled_for(target))
        for who, figures in (("by hand", hand), ("by autofit", ours))
    ]


def _figures(fitted: Any, args: Any) -> dict[str, Any]:
    with cold_plan_cache():
        report = fitted.tune(*args)
    return {
        "plan": report.plan.describe(),
        "compiles": report.compiles,
        "peak GiB": report.peak_bytes / GIB,
        "collectives GiB": sum(collective_bytes(fitted.lower(*args).compile().as_text()).values()) / GIB,
    }


def collective_bytes(hlo: str) -> dict[str, int]:
    """By kind, the bytes in one step's collectives on one device, with loops multiplied out.

    Each counts the larger of what it takes and what it gives.
    """
    bodies = dict(re.findall(r"^(?:ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", hlo, re.MULTILINE | re.DOTALL))
    found: dict[str, int] = defaultdict(int)

    def visit(name: str, times: int) -> None:
        types = dict(re.findall(r"%([\w.-]+) = (.*?) [\w-]+\(", bodies[name]))
        for line in bodies[name].splitlines():
            if match := _COLLECTIVE.search(line):
                result, kind, is_started, operands = match.groups()
                taken = sum(_bytes(types[operand]) for operand in re.findall(r"%([\w.-]+)", operands))
                # One that is only started gives its operands back too.
                found[kind] += times * max(taken, _bytes(result) - taken * bool(is_started))
            for key, callee in re.findall(r"\b(body|calls|to_apply)=%?([\w.-]+)", line):
                visit(callee, times * (_trips(line, bodies) if key == "body" else 1))

    visit(re.findall(r"^ENTRY %?([\w.-]+)", hlo, re.MULTILINE)[0], 1)
    return dict(found)


def largest_collective(hlo: str) -> tuple[int, str]:
    """The bytes of the largest array that any collective gives one device, and what it is in words."""
    found = (
        (_bytes(array), f"{kind} of {array}")
        for result, kind, *_ in _COLLECTIVE.findall(hlo)
        for array in re.findall(r"\w+\[[\d,]*\]", result)
    )
    return max(found, default=(0, "none"))


def _trips(loop: str, bodies: dict[str, str]) -> int:
    """XLA notes the count on a GPU and on the CPU. Elsewhere it is the bound in the loop's test."""
    if known := re.search(r'known_trip_count"?:\s*\{"?n"?:\s*"?(\d+)', loop):
        return int(known[1])
    (test,) = re.findall(r"condition=%?([\w.-]+)", loop)
    return max(map(int, re.findall(r"constant\((\d+)\)", bodies[test])))


def _bytes(types: str) -> int:
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", types)
    return sum(int(bits or 8) * math.prod(map(int, re.findall(r"\d+", dims))) // 8 for bits, dims in arrays)


def _load() -> Any:
    spec = importlib.util.spec_from_file_location(CONFIG.stem, CONFIG)
    assert spec is not None and spec.loader is not None
    model = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(model)
    return model
