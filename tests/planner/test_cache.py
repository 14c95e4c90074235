"""Any trouble with the cache is only a miss."""

import concurrent.futures
import os
import pathlib

import models
import pytest
from test_planner import MIB, tune

from autofit import Plan
from autofit.planner import _cache


def test_the_cache_is_keyed_by_the_budget_and_the_graph():
    model = models.mlp(rows=4096)
    cold, warm = tune(model, 8 * MIB), tune(model, 8 * MIB)
    assert (warm.plan, warm.compiles, len(warm.probes)) == (cold.plan, 1, 1)
    assert tune(model, 3 * MIB).plan != cold.plan
    assert tune(models.mlp(rows=512), 8 * MIB).plan == Plan()


@pytest.mark.parametrize(
    "damage",
    [b"", b"\xff\x00{", b"[]", b"[" * 200_000, b'{"checksum": "0", "value": {"a": 2}}'],
    ids=range(5),
)
def test_a_damaged_entry_is_a_miss(cache_dir, damage):
    _cache.store("key", {"a": 1})
    assert _cache.load("key") == {"a": 1}
    (entry,) = cache_dir.iterdir()
    entry.write_bytes(damage)
    assert _cache.load("key") is None


def test_a_cache_that_cannot_be_written_is_a_miss(monkeypatch):
    monkeypatch.setenv("AUTOFIT_CACHE_DIR", str(pathlib.Path(__file__) / "cache"))
    assert tune(models.mlp(depth=1), "1GiB").compiles == 1


def test_concurrent_writers_leave_a_whole_entry(cache_dir):
    def write_and_read(n):
        _cache.store("key", [n] * 1000)
        return len(set(_cache.load("key")))

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert set(pool.map(write_and_read, range(200))) == {1}
    assert len(list(cache_dir.iterdir())) == 1


def test_an_entry_under_another_name_is_a_miss(cache_dir):
    for key in "ab":
        _cache.store(key, key)
    first, second = cache_dir.iterdir()
    first.write_bytes(second.read_bytes())
    assert [_cache.load(key) for key in "ab"] in (["a", None], [None, "b"])


def test_the_oldest_entries_make_room_and_other_files_stay(cache_dir, monkeypatch):
    monkeypatch.setattr(_cache, "_MOST_ENTRIES", 8)
    (cache_dir / "mine.json").write_text("{}")
    for n in range(9):
        _cache.store(n, n)
        os.utime(_cache._path(n), (n, n))
    assert [_cache.load(n) for n in range(9)] == [None] * 5 + [5, 6, 7, 8]
    assert (cache_dir / "mine.json").exists()
