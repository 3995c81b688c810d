"""Large snapshots, which are mixed through and stored in volumes."""

import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import sql_loader
from scale import measure
from score import score
from sharding import SQL, ids, loader, plain, run, write_days
from synthetic_snapshot import SyntheticStore

LARGE = "run_bytes=4096,block_bytes=512,partition_bytes=8192,large_windows=4"
TOKENS = "SELECT id, tokens, k / 4.0 AS w FROM 'data' ORDER BY random()"


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_days(range(3))


def volumes():
    return sorted(Path("cache/shards").glob("*.snapshot"))


def test_the_shuffle_meets_the_bounds():
    rows, tuning = 600_000, "run_bytes=32768,block_bytes=2048,partition_bytes=65536"
    sql = f"SELECT value AS id FROM range({rows}) ORDER BY random()"
    opened = loader(sql, tuning=f"{tuning},large_windows=128", batch=50, cache="cache")
    found = score((batch["id"] for _ in range(2) for batch in opened), rows)
    assert found.passes and len(found.measures) == 7, found
    assert len(volumes()) > 8


@pytest.mark.parametrize(
    "sql", [SQL, "SELECT id, max(x) AS x FROM 'data' GROUP BY id ORDER BY random()"]
)
def test_every_row_comes_once_whatever_holds_the_snapshot(sql):
    expected = run(sql, tuning=LARGE)[0]
    for settings in [{}, {"threads": 1}]:
        assert run(sql, tuning=LARGE, cache="cache", **settings)[0] == expected
    [head] = Path("cache").glob("*.snapshot")
    assert len(volumes()) > 1 and head.stat().st_size < 500 + 200 * len(volumes())
    ranks = [ids(loader(sql, tuning=LARGE, cache="cache", world=3, rank=it)) for it in range(3)]
    assert sorted(sum(ranks, [])) == list(range(3000))
    assert ids(loader(sql, tuning=LARGE, cache="cache", epoch=1))[:99] != ranks[0][:99]


@pytest.mark.parametrize("mode", ["whole", "split", "concat"])
def test_packing_loses_no_token_between_volumes(mode):
    expected = Counter(token for batch in plain(loader(TOKENS)) for token in tokens_of(batch))
    packed = plain(loader(TOKENS, tuning=LARGE, cache="cache", pack=32, pack_mode=mode))
    assert Counter(token for batch in packed for token in tokens_of(batch)) == expected
    if mode == "concat":
        assert sum(len(batch["id"]) for batch in packed) == -(-expected.total() // 32)


def tokens_of(batch):
    return np.array(batch["tokens"])[np.array(batch["tokens__mask"])].tolist()


def test_draws_add_up_over_the_volumes():
    drawn = Counter(ids(loader(TOKENS, tuning=LARGE, cache="cache", sample_by="w")))
    weights = [id % 7 / 4 for id in range(3000)]
    assert abs(drawn.total() - sum(weights)) <= 0.5
    assert all(abs(drawn[id] - weight) < 1 for id, weight in enumerate(weights))


def test_an_interleave_passes_over_volumes_and_a_small_view():
    sql = """CREATE VIEW a AS SELECT id, x FROM 'data';
        CREATE VIEW b AS SELECT -1 - value AS id, 0.5 AS x FROM range(9);
        SELECT id, x FROM interleave(a => 3, b => 1)"""
    found = Counter(ids(loader(sql, tuning=LARGE, cache="cache", steps_per_epoch=80)))
    assert [found[id] for id in range(3000)] == [2] * 3000 and volumes()


@pytest.mark.parametrize("harm", ["part", "block", "head"])
def test_a_lost_or_damaged_file_stops_the_run_and_only_its_volume_is_built_again(harm):
    expected = run(tuning=LARGE, cache="cache")[0]
    victim, *others = volumes()
    part = victim.with_suffix(f".{1:016x}.part")
    if harm == "block":
        part.write_bytes(b"?" + part.read_bytes()[:-1])
    else:
        os.remove(part if harm == "part" else victim)
    times = [it.stat().st_mtime_ns for it in others]
    with pytest.raises(sql_loader.StateError, match="next run builds it again"):
        run(tuning=LARGE, cache="cache")
    assert run(tuning=LARGE, cache="cache")[:2] == (expected, 0)
    assert [it.stat().st_mtime_ns for it in others] == times


def test_volumes_in_use_outlast_a_bound_and_go_with_their_snapshot(reader):
    expected = run(tuning=LARGE)[0]
    with loader(tuning=LARGE, cache="cache", cache_size=1, allow="cache_size") as opened:
        opened.prepare()
        reader.run("cache", "clear", "cache")
        assert plain(opened) == expected
    reader.run("cache", "clear", "cache")
    assert not os.listdir("cache")


def test_one_rank_of_1024_starts_on_100_tb_with_a_few_large_requests(program):
    with SyntheticStore(program) as store:
        costs = measure(program, store, 100e12, 400)
        assert costs.first_requests <= 10, store.requests[:12]
        assert costs.peak_mib <= 256 and costs.mean_request_mib >= 4
