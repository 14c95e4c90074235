"""The kernels of a compiled step, read from the text of its HLO: how often each runs, and the bytes it moves.

Collectives and transfers are left out. As on a graph, a loop of unknown length counts one trip, a
fallback none, and a conditional all of its branches.
"""

import functools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from autofit._base.scopes import FALLBACK_SCOPE

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%([\w.-]+) = (.*?) ([\w-]+)\((.*?)\)(.*)", re.MULTILINE)
_NAME = re.compile(r"%([\w.-]+)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CALLEES = re.compile(r"\b(?:body|calls|to_apply|\w+_computations?)=(\{.*?\}|%[\w.-]+)")
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_NO_KERNEL = re.compile(
    r"parameter|constant|(get-)?tuple(-element)?|bitcast|opt-barrier|after-all|add-dependency|\w+-id"
    r"|(ragged-)?all-.*|collective-.*|reduce-scatter|send|recv|.*-(start|update|done)"
)
_TARGET = re.compile(r'custom_call_target="(.*?)"')
_MULTIPLIES = re.compile(r"cublas|cudnn|onednn|triton|mosaic|^((ragged-|scaled-)?dot|convolution)$")
# How the CPU's compiler marks a call to a small loop, which it does not run a kernel at a time.
_AS_ONE_KERNEL = "xla_cpu_small_call"
_SLICES = ("slice", "dynamic-slice", "gather")
# These write into their first operand. Which other one holds what they write:
_UPDATES = {"dynamic-update-slice": 1, "scatter": -1}


class Kernels(NamedTuple):
    """What one step runs on each device.

    Attributes:
      plain: Of the kernels with no product in them, pairs of the bytes that one moves and how many such run.
      product_bytes: What all of the others move.
    """

    plain: Sequence[tuple[int, int]]
    product_bytes: int


class _Instruction(NamedTuple):
    name: str
    op: str
    bytes: int
    operands: list[str]
    attributes: str

    def callees(self) -> list[str]:
        return _NAME.findall(" ".join(_CALLEES.findall(self.attributes)))


def read_kernels(hlo: str) -> Kernels | None:
    """None if the text is not that of an HLO module."""
    found = _COMPUTATION.findall(hlo)
    entry = next((name for is_entry, name, _ in found if is_entry), None)
    if entry is None:
        return None
    texts = {name: text for _, name, text in found}
    products = Counter[int]()

    @functools.cache
    def computation(name: str) -> dict[str, _Instruction]:
        return {
            name: _Instruction(name, op, _bytes(result), _NAME.findall(operands), attributes)
            for name, result, op, operands, attributes in _INSTRUCTION.findall(texts[name])
        }

    def multiplies(one: _Instruction) -> bool:
        if one.op == "fusion":
            return any(map(multiplies, computation(one.callees()[0]).values()))
        return bool(_MULTIPLIES.search(_target(one) or one.op))

    def visit(name: str, runs: int, plain: Counter[int]) -> Counter[int]:
        for one in (body := computation(name)).values():
            if FALLBACK_SCOPE in one.attributes and one.op in ("while", "call"):
                continue
            if _AS_ONE_KERNEL in one.attributes and one.op == "call":
                plain[_total(visit(one.callees()[0], 1, Counter()))] += runs
            elif one.op in ("while", "call", "conditional"):
                trips = int(known[1]) if (known := _TRIPS.search(one.attributes)) else 1
                for callee in one.callees():
                    visit(callee, runs * trips, plain)
            elif not _NO_KERNEL.fullmatch(one.op) and _target(one) != "AllocateBuffer":
                inside = computation(one.callees()[0]) if one.op == "fusion" else _alone(one, body)
                (products if multiplies(one) else plain)[_bytes_moved(inside)] += runs
        return plain

    return Kernels(sorted(visit(entry, 1, Counter()).items()), _total(products))


def _total(kernels: Counter[int]) -> int:
    return sum(size * runs for size, runs in kernels.items())


def _target(one: _Instruction) -> str:
    return found[1] if one.op == "custom-call" and (found := _TARGET.search(one.attributes)) else ""


def _alone(one: _Instruction, body: dict[str, _Instruction]) -> dict[str, _Instruction]:
    """As a fusion with nothing else in it."""
    return {name: body[name]._replace(op="parameter", operands=[]) for name in one.operands} | {one.name: one}


def _bytes_moved(kernel: dict[str, _Instruction]) -> int:
    """A slice reads only its share of what lies behind it, and an update writes only its own part."""
    *_, root = kernel.values()
    results = root.operands if root.op == "tuple" else [root.name]
    shares, moved = defaultdict(float, dict.fromkeys(results, 1.0)), 0.0
    for result in map(kernel.__getitem__, results):
        while result.op == "bitcast":
            result = kernel[result.operands[0]]
        moved += kernel[result.operands[_UPDATES[result.op]]].bytes if result.op in _UPDATES else result.bytes
    for one in reversed(kernel.values()):
        share = min(shares[one.name], 1)
        moved += share * one.bytes * (one.op == "parameter")
        for position, name in enumerate(one.operands if one.op != "tuple" else ()):
            if position == 0 and one.op in _SLICES:
                shares[name] += share * one.bytes / (kernel[name].bytes or 1)
            elif position or one.op not in _UPDATES:
                shares[name] += share
    return round(moved)


@functools.lru_cache(maxsize=4096)
def _bytes(types: str) -> int:
    arrays = _ARRAY.findall(types)
    return sum(int(bits or 8) * math.prod(map(int, re.findall(r"\d+", dims))) // 8 for bits, dims in arrays)
