import numpy as np
import pytest

from autofit._base.errors import InputError
from autofit._base.units import Budget, GiB, MiB, format_bytes, parse_budget, parse_reserve


@pytest.mark.parametrize(
    ("n", "text"),
    [
        (0, "0 B"),
        (1023, "1023 B"),
        (1536, "1.5 KiB"),
        (135 * MiB, "135.0 MiB"),
        (GiB - 1, "1.00 GiB"),
        (int(9.38 * GiB), "9.38 GiB"),
        (-2 * GiB, "-2.00 GiB"),
        (2048 * GiB, "2.00 TiB"),
    ],
)
def test_format_bytes(n, text):
    assert format_bytes(n) == text


@pytest.mark.parametrize(
    ("value", "size"),
    [
        ("80GiB", 80 * GiB),
        ("80G", 80 * GiB),
        ("80Gi", 80 * GiB),
        ("80 GB", 80 * 10**9),
        (" 80 gb ", 80 * 10**9),
        ("79.5GiB", 159 * GiB // 2),
        ("4.35GB", 4_350_000_000),
        (".5g", GiB // 2),
        ("512M", 512 * MiB),
        ("1MiB", MiB),
        (MiB, MiB),
        (np.int64(GiB), GiB),
        (16e9, 16 * 10**9),
        ("85899345920", 80 * GiB),
    ],
)
def test_budget_sizes(value, size):
    budget = parse_budget(value)
    assert budget == Budget(bytes=size)
    assert type(budget.bytes) is int


def test_budget_shares():
    assert parse_budget("90%") == Budget(fraction=0.9)
    assert parse_budget("100 %") == Budget(fraction=1.0)
    assert parse_budget(" Auto") == Budget()


@pytest.mark.parametrize("text", ["auto", "90%", "12.5%", "80.00 GiB"])
def test_budget_prints_as_it_parses(text):
    assert str(parse_budget(parse_budget(text))) == text


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (0, "above zero"),
        ("0GiB", "above zero"),
        ("0%", "above zero"),
        (-GiB, "above zero"),
        ("-8G", "above zero"),
        (80, 'no unit.*"80GiB"'),
        ("80", 'no unit.*"80GiB"'),
        (0.9, "no unit"),
        ("512KiB", "1 MiB"),
        ("101%", "100%"),
        ("80 gigs", "unknown unit"),
        ("1e300GiB", "more than any device"),
        *(
            (bad, "not an amount")
            for bad in (float("nan"), float("inf"), "nan", True, None, "", "GiB", [GiB])
        ),
    ],
)
def test_bad_budgets(value, message):
    with pytest.raises(InputError, match=message):
        parse_budget(value)


def test_error_names_the_setting():
    with pytest.raises(InputError, match="The --budget flag '80'"):
        parse_budget("80", what="--budget flag")


@pytest.mark.parametrize(
    ("value", "size"), [(None, 0), (0, 0), ("0", 0), ("0GiB", 0), ("2GiB", 2 * GiB), (GiB, GiB)]
)
def test_reserve(value, size):
    assert parse_reserve(value) == size


@pytest.mark.parametrize("value", [2, "2", -GiB, "10%", "auto", False, float("nan")])
def test_bad_reserves(value):
    with pytest.raises(InputError, match="reserve"):
        parse_reserve(value)
