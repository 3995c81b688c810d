"""`pack_mode`, columns that are no lists under `pack`, and `bucket_by` a number."""

import random
from collections import Counter
from itertools import groupby, pairwise

import numpy as np
import pyarrow as pa
import pytest
import sql_loader
from sharding import TUNING, loader, plain

# A token is its row's id and its own place there.
PLACES = 1000
SQL = "SELECT * FROM t ORDER BY random()"


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table_of(lengths):
    tokens = [list(range(id * PLACES, id * PLACES + n)) for id, n in enumerate(lengths)]
    return pa.table({"id": range(len(lengths)), "x": pa.array(tokens, pa.list_(pa.int64()))})


def sequences_of(batches):
    """Each real sequence as its pieces, once all its tensors have been checked against those."""
    found = []
    for batch in plain(batches):
        for at, padded in enumerate(batch["x"]):
            tokens = padded[: batch["x__lengths"][at]]
            pieces = [list(own) for _, own in groupby(tokens, lambda token: token // PLACES)]
            padding = [0] * (len(padded) - len(tokens))
            expected = {
                "x": tokens,
                "x__mask": [True] * len(tokens),
                "id": [token // PLACES for token in tokens],
                "__positions": [place for piece in pieces for place in range(len(piece))],
                "__segments": [number for number, own in enumerate(pieces, 1) for _ in own],
            }
            assert all(batch[name][at] == own + padding for name, own in expected.items())
            found += [pieces] * batch.get("__real", [True] * len(batch["x"]))[at]
    return found


def flat(lists):
    return [item for inner in lists for item in inner]


@pytest.mark.parametrize("mode", ["split", "concat"])
@pytest.mark.parametrize("seed", range(10))
def test_every_token_comes_once_in_its_right_place(mode, seed):
    rng = random.Random(seed)
    length, world = rng.choice([1, 7, 16, 64]), rng.choice([1, 1, 3])
    lengths = [
        rng.choice([0, 1, length, rng.randrange(40), rng.randrange(300)]) for _ in range(150)
    ]
    table, sql = table_of(lengths), rng.choice([SQL, SQL, "SELECT * FROM t"])
    settings = {"pack": length, "pack_mode": mode, "batch": 32, "last": "pad", "world": world}
    settings |= {"tables": {"t": table}, "strict": True, "allow": "late_start"}
    settings |= {"shuffle": rng.choice(["global", "progressive"])}
    settings["tuning"] = "run_bytes=8192,block_bytes=512,partition_bytes=2048"
    ranks = [loader(sql, rank=rank, **settings) for rank in range(world)]
    steps = {len(rank) for rank in ranks}
    batches = [list(rank) for rank in ranks]
    assert {len(own) for own in batches} == steps and len(steps) == 1

    sequences, tokens = sequences_of(flat(batches)), flat(table["x"].to_pylist())
    pieces = flat(sequences)
    assert sorted(flat(pieces)) == tokens
    assert all(b == a + 1 for piece in pieces for a, b in pairwise(piece))
    if mode == "split":
        rows = table["x"].to_pylist()
        cut = [row[at : at + length] for row in rows for at in range(0, len(row), length)]
        assert sorted(pieces) == cut
    else:
        assert sum(len(flat(own)) < length for own in sequences) == (len(tokens) % length > 0)
    if mode == "concat" and world == 1:
        ids = [id for id, _ in groupby(flat(pieces), lambda token: token // PLACES)]
        assert flat(pieces) == flat(table["x"][id].as_py() for id in ids)
    if sql != SQL and world == 1:
        assert flat(pieces) == tokens


@pytest.mark.parametrize("mode", ["split", "concat"])
def test_neighbours_change_with_the_epoch_and_nothing_else_changes_the_bytes(mode):
    tables = {"t": table_of([3 + id % 20 for id in range(600)])}
    settings = {"pack": 64, "pack_mode": mode, "batch": 8, "tables": tables}

    def neighbours(batches):
        ids = [[piece[0] // PLACES for piece in own] for own in sequences_of(batches)]
        return {pair for own in ids for pair in pairwise(own)}

    opened = loader(SQL, **settings)
    first, second = plain(opened), plain(opened)
    assert len(neighbours(first) & neighbours(second)) < 20
    assert opened.stats()["padding_share"] < 0.06 and not opened.stats()["truncated_tokens"]
    for more in [{"threads": 1}, {"cache": "cache"}, {"cache": "cache", "threads": 5}]:
        assert plain(loader(SQL, **settings, **more)) == first

    stopped = loader(SQL, **settings)
    start = plain(batch for _, batch in zip(range(3), stopped, strict=False))
    resumed = [loader(SQL, rank=rank, world=2, **settings) for rank in range(2)]
    [each.load_state_dict(stopped.state_dict()) for each in resumed]
    rest = sequences_of(start + flat(map(plain, resumed)))
    assert sorted(rest) == sorted(sequences_of(first))


def test_one_snapshot_serves_both_modes_and_any_length():
    sql = "SELECT range(value % 9) AS x FROM range(99) ORDER BY random()"
    loader(sql, pack=8, pack_mode="split", cache="cache").prepare()
    other = loader(sql, pack=32, pack_mode="concat", cache="cache")
    assert other.prepare() and other.stats()["cache_hit"]


@pytest.mark.parametrize("mode", ["whole", "split", "concat"])
def test_nested_lists_structs_nulls_and_constants(mode):
    sql = """SELECT {a: t, b: k} AS s, array_transform(t, v -> [v, -v]) AS pairs, 7 AS c,
               array_transform(t, v -> nullif(v, 2)) AS holes
             FROM (VALUES ([1, 2, 3], 10), (NULL, 20), ([4, 5], NULL)) v(t, k)"""
    [batch] = plain(sql_loader.Loader(sql, pack=4, pack_mode=mode, nulls="mask"))
    rows = [[1, 2, 3, 4], [5, 0, 0, 0]] if mode == "concat" else [[1, 2, 3, 0], [4, 5, 0, 0]]

    def each(value):
        return [[value(token) for token in row] for row in rows]

    assert batch["s__a"] == rows and batch["pairs"] == each(lambda it: [it, -it])
    assert batch["s__b"] == each(lambda it: 10 * (0 < it < 4))
    assert batch["s__b__valid"] == each(lambda it: 0 < it < 4)
    assert batch["holes__valid"] == each(lambda it: it not in (0, 2))
    assert batch["c"] == each(lambda it: 7 * (it > 0))


def test_labels_and_bounds_stop_at_each_piece():
    sql = "SELECT x, pad(x, value => -100) AS labels FROM (VALUES ([1, 2, 3]), ([4, 5, 6])) t(x)"
    tensors = "labels, __cu_seqlens"
    [batch] = plain(sql_loader.Loader(sql, pack=4, pack_mode="concat", tensors=tensors))
    assert batch["labels"] == [[-100, 2, 3, -100], [-100, 6, -100, -100]]
    assert batch["__cu_seqlens"] == [0, 3, 4, 6, 8]


@pytest.mark.parametrize(
    ("columns", "settings", "words"),
    [
        ("[1] AS x", {"pack": None, "pack_mode": "concat"}, "pack_mode needs pack"),
        ("[1] AS x", {"pack_mode": "cut"}, "whole, split, concat"),
        ("value AS x", {}, "needs a list"),
        ("[value] AS x, 'a' || value AS name", {}, '"name" is not'),
        ("[value] AS x, random() AS r", {}, "computed once"),
        ("[value] AS x, [value, 2] AS y", {"pack_mode": "concat"}, "one length"),
    ],
)
def test_what_cannot_be_packed_is_refused(columns, settings, words):
    with pytest.raises(sql_loader.Error, match=words):
        list(sql_loader.Loader(f"SELECT {columns} FROM range(3)", **{"pack": 4} | settings))


def test_bucketing_by_a_number():
    seconds = np.random.default_rng(0).uniform(0, 30, 4000)
    tables = {"t": pa.table({"id": range(4000), "seconds": seconds, "signed": seconds - 15})}
    for column in ["seconds", "signed"]:
        batches = list(loader(SQL, tables=tables, bucket_by=column, batch=20, tuning=None))
        assert max(np.ptp(batch[column]) for batch in batches) < 1
    batches = list(loader(SQL, tables=tables, bucket_by="seconds", max_tokens=200, tuning=TUNING))
    assert Counter(flat(batch["id"].tolist() for batch in batches)) == Counter(range(4000))
    used = [len(batch["id"]) * batch["seconds"].max() for batch in batches]
    assert max(used) <= 200 and np.mean(used) > 180
    with pytest.raises(sql_loader.DataError, match="from 0 to that"):
        list(loader(SQL, tables=tables, bucket_by="signed", max_tokens=200))
    with pytest.raises(sql_loader.DataError, match="NaN"):
        list(loader("SELECT 'NaN'::DOUBLE + value AS n FROM range(3)", bucket_by="n"))
