"""The root-finder, on curves whose answers are known."""

import types

import pytest

from autofit.planner._largest import MAX_SIZE, Size, largest

STEP = types.SimpleNamespace(base=None, floor_bytes=lambda plan: 100)
CURVES = {
    "line": lambda n: 100 + 3 * n,
    "square": lambda n: 100 + n * n / 50,
    "steps": lambda n: 100 + 3 * 64 * -(-n // 64),
    "cliff": lambda n: 100 + n + 10**6 * (n > 777),
}


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize("start", [8, 50_000])
@pytest.mark.parametrize("multiple", [1, 12])
def test_it_ends_near_the_largest_in_few_looks(curve, start, multiple):
    looks, size = [], Size("n", start * multiple, lambda n: STEP, multiple)
    found = largest(size, lambda n: looks.append(n) or CURVES[curve](n), 10_000, 0.02, [size.start])
    best = max(n for n in range(0, 5000, multiple) if CURVES[curve](n) <= 10_000)
    assert 0.96 * best <= found <= best and found % multiple == 0
    assert len(looks) <= (6 if curve in ("line", "square") else 18)


def test_two_sizes_with_like_bytes_do_not_send_it_to_the_smallest():
    looks, size = [], Size("n", 256, lambda n: STEP)
    found = largest(size, lambda n: looks.append(n) or min(1.4 * n, 257 + n / 10), 256, 0.02, [256, 212])
    assert found == 182 and min(looks) > 100


def test_the_ends_of_the_range():
    size = Size("n", 8, lambda n: STEP)
    assert largest(size, lambda n: 101, 100.5, 0.02, [8]) == 0
    assert largest(size, lambda n: 101, 200, 0.02, [8]) == MAX_SIZE
