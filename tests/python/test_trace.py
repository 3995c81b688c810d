"""`trace`, `skip_rows` and `seek`."""

import io
import json
import os
import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import sql_loader
from reading import batches_in
from sharding import TUNING, loader, plain, write_days

SAMPLES = Path(__file__).parents[1] / "formats"
SQL = "SELECT id, tokens, k % 3 * 0.7 AS w FROM 'data' WHERE k > 0 ORDER BY random()"
# With these, the runs are mixed more than once.
MIXED = "run_bytes=2048,block_bytes=256,partition_bytes=8192"
LARGE = f"{MIXED},large_windows=4"
JOBS = {
    "plain": {},
    "mixed": {"tuning": MIXED},
    "ranks": {"rank": 1, "world": 3, "last": "pad"},
    "lanes": {"rank": 1, "world": 2, "global_batch": 128, "batch": None},
    "bucketed": {"bucket_by": "tokens", "tuning": MIXED},
    "budget": {"bucket_by": "tokens", "max_tokens": 500},
    "sampled": {"sample_by": "w", "tuning": MIXED},
    "sampled buckets": {"sample_by": "w", "bucket_by": "tokens"},
    "progressive": {"shuffle": "progressive", "tuning": MIXED},
    "whole": {"pack": 32, "batch": 30, "tuning": MIXED, "last": "pad"},
    "progressive whole": {"pack": 32, "batch": 30, "shuffle": "progressive"},
    "split": {"pack": 8, "pack_mode": "split", "tuning": MIXED},
    "concat": {"pack": 32, "pack_mode": "concat", "batch": 30, "rank": 1, "world": 2},
    "sampled concat": {"pack": 32, "pack_mode": "concat", "batch": 30, "sample_by": "w"},
    "volumes": {"tuning": LARGE},
    "volumes in lanes": {"tuning": LARGE, "global_batch": 128, "batch": None},
    "sampled volumes": {"tuning": LARGE, "sample_by": "w", "bucket_by": "tokens"},
    "volumes under a budget": {"tuning": LARGE, "bucket_by": "tokens", "max_tokens": 500},
    "whole volumes": {"tuning": LARGE, "pack": 32, "batch": 30},
    "split volumes": {"tuning": LARGE, "pack": 8, "pack_mode": "split"},
    "concat volumes": {"tuning": LARGE, "pack": 32, "pack_mode": "concat", "batch": 30},
}


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def opened(sql=SQL, **settings):
    return loader(sql, **{"allow": "late_start", "strict": True} | settings)


def members(batch):
    """The id of each row in a batch, with the sequence or row of the batch that it is in."""
    if "__segments" not in batch:
        return [(id, at) for at, id in enumerate(batch["id"])]
    starts = (np.array(batch["__positions"]) == 0) & (np.array(batch["__segments"]) > 0)
    return [(batch["id"][at][place], at) for at, place in zip(*starts.nonzero(), strict=True)]


def assert_traced(source, step, batch, places):
    """`places` are the ids of the query's rows, in their order."""
    trace, found = source.trace(step).to_pydict(), members(batch)
    assert [places[row] for row in trace["row"]] == [id for id, _ in found]
    assert trace.get("sequence", list(range(len(found)))) == [at for _, at in found]
    assert trace.get("real") == (
        [batch["__real"][at] for _, at in found] if "__real" in batch else None
    )
    return trace


@pytest.mark.parametrize("job", JOBS)
def test_a_trace_is_the_ids_and_skipped_rows_leave_all_others_in_their_places(job):
    write_days(range(3), rows=700)
    settings, places = JOBS[job], [id for id in range(2100) if id % 7]
    before = plain(opened(**settings))
    opened(cache="cache", **settings).prepare()
    steps = [0, len(before) // 2, len(before) - 1]
    for source in [opened(**settings), opened(cache="cache", **settings)]:
        for step in steps:
            trace = assert_traced(source, step, before[step], places)
            sources = zip(trace["file"], trace["file_row"], strict=True)
            expected = [divmod(places[row], 700) for row in trace["row"]]
            assert list(sources) == [(f"data/{day:04}.parquet", row) for day, row in expected]
    assert plain(source) == before

    skipped = {*source.trace(steps[1], epoch=0)["row"].to_pylist(), *range(0, len(places), 9)}
    amended, gone = (
        opened(skip_rows=skipped, cache="cache", **settings),
        {places[it] for it in skipped},
    )
    after = plain(amended)
    assert len(after) == len(before) and not any(after[steps[1]]["__real"])
    for old, new in zip(before, after, strict=True):
        was_real = old.get("__real", [True] * len(old["id"]))
        stay = [(id, at) for id, at in members(old) if id not in gone and was_real[at]]
        assert [(id, at) for id, at in members(new) if new["__real"][at]] == stay
        assert not gone & {id for id, _ in members(new)}
        assert np.size(new["tokens"]) <= settings.get("max_tokens", 10**9)
        if "pack" in settings:
            tokens = [np.array(it["tokens"])[it["tokens__mask"]] for it in (old, new)]
            assert tokens[1].tolist() == [id for id in tokens[0].tolist() if id not in gone]
    amended.set_epoch(0)
    for step in steps:
        assert_traced(amended, step, after[step], places)


@pytest.mark.parametrize(
    ("sql", "settings"),
    [
        ("SELECT id FROM 'data'", {}),
        ("SELECT id FROM 'data' ORDER BY k DESC, id", {}),
        ("SELECT id FROM 'data' ORDER BY k, random()", {"tuning": MIXED}),
        ("SELECT max(id) AS id FROM 'data' GROUP BY id / 2 ORDER BY random()", {"tuning": MIXED}),
        ("SELECT id FROM 'data' ORDER BY random() LIMIT 900 OFFSET 5", {}),
        ("SELECT id, tokens[3:] AS tokens FROM 'data'", {"pack": 32, "batch": 9}),
        ("SELECT id, tokens[3:] AS tokens FROM 'data'", {"pack": 8, "pack_mode": "split"}),
    ],
)
def test_places_are_those_of_the_unshuffled_result(sql, settings):
    write_days(range(2))
    unshuffled = sql.split(" ORDER BY random()")[0].replace(", random()", "")
    places = [
        id
        for batch in loader(unshuffled, tuning=settings.get("tuning", TUNING))
        for id in batch["id"].tolist()
    ]
    source = opened(sql, **settings)
    batches = plain(opened(sql, **settings))
    for step in [0, 3, len(batches) - 1]:
        trace = assert_traced(source, step, batches[step], places)
        assert ("file" in trace) == (not any(word in sql for word in ("BY k", "GROUP")))


@pytest.mark.parametrize("settings", [{}, {"shuffle": "progressive"}])
def test_files_and_their_rows_through_filters_unnest_and_unions(settings):
    rows = pa.table({"n": range(3000), "parts": [[n] * (n % 3) for n in range(3000)]})
    os.mkdir("small")
    pq.write_table(rows, "groups.parquet", row_group_size=400)
    pyarrow.csv.write_csv(rows.select(["n"]), "large.csv")
    for part in range(6):
        lines = (json.dumps({"n": n}) for n in range(20))
        Path(f"small/{part}.jsonl").write_text("\n".join(lines))
    sql = """SELECT n, kind FROM (
               SELECT unnest(parts) AS n, 0 AS kind FROM 'groups.parquet' WHERE n >= 1000
               UNION ALL SELECT n, 1 FROM 'large.csv'
               UNION ALL SELECT n, 2 FROM 'small' WHERE n % 2 = 0
               UNION ALL SELECT value, 3 FROM range(400)
             ) WHERE random() < 0.8 ORDER BY random()"""
    settings = {"tuning": f"{TUNING},partition_bytes=4096", "batch": 1000, **settings}
    source = opened(sql, **settings)
    for step, batch in enumerate(plain(opened(sql, **settings))):
        trace = source.trace(step).to_pydict()
        found = zip(trace["file"], trace["file_row"], batch["kind"], batch["n"], strict=True)
        for file, row, kind, n in found:
            assert (file, row) == (None, None) if kind == 3 else row == n
            assert kind == 3 or file.startswith(["groups.parquet", "large.csv", "small/"][kind])


def test_an_interleave_s_places_count_through_its_views():
    write_days([0], "a"), write_days([1, 2], "b")
    sql = "WITH a AS (FROM 'a'), b AS (FROM 'b') SELECT id FROM interleave(a => 1, b => 3)"
    sql = sql.replace("(FROM", "(SELECT * FROM")
    settings = {"steps_per_epoch": 40, "epoch": 1, "rank": 1, "world": 2}
    before, source = plain(opened(sql, **settings)), opened(sql, **settings)
    trace = assert_traced(source, 7, before[7], range(3000))
    assert trace["view"] == ["ab"[id >= 1000] for id in trace["row"]]
    assert trace["file_row"] == [id % 1000 for id in trace["row"]]
    after = plain(opened(sql, skip_rows=source.trace(7), **settings))
    for old, new in zip(before, after, strict=True):
        assert new["__real"] == [id not in trace["row"] for id in old["id"]]
        assert all((a == b) == real for a, b, real in zip(old["id"], *new.values(), strict=True))


def test_a_running_job_is_traced_amended_and_resumed_by_the_program(reader):
    write_days(range(2))
    job = ["-c", "SELECT id FROM 'data' ORDER BY random()", "--batch=50", "--cache=cache"]

    def run(*flags):
        return plain(batches_in(reader.run(*job, "--out=-", *flags)))

    whole = run("--epochs=2")
    assert run("--from-step=38", "--epochs=2", "--steps=3", "--save-state=state") == whole[38:41]
    Path("spike.csv").write_bytes(reader.run("trace", *job, "--resume=state", "--step=2"))
    assert pyarrow.csv.read_csv("spike.csv")["row"].to_pylist() == whole[42]["id"]
    earlier = reader.run("trace", *job, "--resume=state", "--epoch=0", "--step=2")
    assert pyarrow.csv.read_csv(io.BytesIO(earlier))["row"].to_pylist() == whole[2]["id"]

    rest = run("--epochs=2", "--resume=state", "--skip-rows=spike.csv")
    assert "50 rows skipped" in reader.messages and not any(rest.pop(1)["__real"])
    assert [batch["id"] for batch in rest] == [batch["id"] for batch in [whole[41], *whole[43:]]]


def test_the_ways_to_give_places():
    sql = "SELECT value AS id FROM range(9)"
    Path("lines.txt").write_bytes("2\r\n7\r\n2\r\n".encode("utf-16"))
    Path("list.json").write_text("[2, 7]")
    np.save("array.npy", [7, 2])
    pq.write_table(pa.table({"other": [0, 0], "row": [2, 7]}), "trace.parquet")
    os.mkdir("traces")
    [Path(f"traces/{row}.csv").write_text(f"row,file\n{row},x\n") for row in (2, 7)]
    [Path(f"traces/{row}.txt").write_text(f"{row}\n") for row in (2, 7)]
    values = [[2, 7], (7, 2), {2, 7}, range(2, 8, 5), np.array([2, 7]), pa.chunked_array([[2, 7]])]
    values += ["2, 7", "lines.txt", Path("list.json"), "array.npy", "trace.parquet", "traces/*.csv"]
    for value in [*values, "traces/*.txt", [pa.table({"row": [row]}) for row in (2, 7)]]:
        [batch] = sql_loader.Loader(sql, skip_rows=value, strict=True)
        assert np.flatnonzero(~batch["__real"]).tolist() == [2, 7], value
    [batch] = sql_loader.Loader(f"SET loader.skip_rows = [2, 7]; {sql}")
    assert batch["id"].tolist() == [0, 1, 1, 3, 4, 5, 6, 6, 8]
    Path("empty.txt").touch()
    assert all(next(iter(sql_loader.Loader(sql, skip_rows="empty.txt")))["__real"])

    Path("words.txt").write_text("2\nseven\n")
    Path("headless.txt").write_text("2,0\n7,1\n")
    Path("floats.csv").write_text("Row,x\n2E+00,0\n")
    Path("other.csv").write_text("file_row\n2\n")
    wrong = [([9], "has 9 rows"), ([-1], "whole numbers"), ([1.5], "whole numbers")]
    wrong += [("absent.txt", "absent.txt"), ("words.txt", "seven.*no place"), (range(9), "no row")]
    wrong += [("headless.txt", "no column"), ("floats.csv", "Float64")]
    wrong += [("other.csv", "no column"), (pa.table({"file_row": [2]}), "whole numbers|type")]
    for value, words in wrong:
        with pytest.raises(sql_loader.Error, match=words):
            list(sql_loader.Loader(sql, skip_rows=value))


def test_a_long_stretch_of_an_ordered_result_can_be_skipped():
    batches = list(opened("SELECT value AS id FROM range(9000)", skip_rows=range(10, 9000)))
    assert sum(batch["__real"].sum() for batch in batches) == 10
    assert max(batch["id"].max() for batch in batches) == 9


@pytest.mark.parametrize("job", ["plain", "lanes", "budget", "progressive", "split"])
def test_seek_goes_where_a_state_would(job):
    write_days(range(2))
    whole, source = plain(opened(**JOBS[job])), opened(**JOBS[job])
    for step in random.Random(0).sample(range(len(whole)), 2) + [0, len(whole) - 1]:
        source.set_epoch(0)
        source.seek(step)
        assert len(source) == len(whole) - step
        assert plain(pickle.loads(pickle.dumps(source))) == plain(source) == whole[step:]
    source.set_epoch(0)
    for call in (source.seek, source.trace):
        with pytest.raises(sql_loader.SettingError, match=f"which has {len(whole)} steps"):
            call(len(whole))
        with pytest.raises(sql_loader.SettingError, match="from 0"):
            call(-1)


def test_steps_after_a_resume_on_another_world_are_those_of_that_run():
    write_days(range(2))
    places, first = [id for id in range(2000) if id % 7], opened(rank=0, world=2)
    start = plain(batch for _, batch in zip(range(3), first, strict=False))
    second, again = opened(), opened(rank=0, world=2)
    second.load_state_dict(first.state_dict())
    rest = plain(batch for _, batch in zip(range(4), second, strict=False))
    assert_traced(second, 5, rest[2], places)
    with pytest.raises(sql_loader.SettingError, match="another world"):
        second.trace(2)
    again.load_state_dict(second.state_dict())
    assert_traced(again, 2, start[2], places)
    second.seek(4)
    assert plain(second)[:3] == rest[1:]


def test_what_has_no_places_says_so():
    write_days([0])
    with pytest.raises(sql_loader.SettingError, match="streaming"):
        opened(shuffle="streaming").trace(0)
    with pytest.raises(sql_loader.SettingError, match="refresh"):
        opened(skip_rows=[1], refresh="epoch")
    shutil.copytree(SAMPLES / "revision0", "old")
    with pytest.raises(sql_loader.StateError, match="cache clear"):
        sql_loader.Loader("old/spec.sql", cache="old", allow="earlier_revision").trace(0)


def test_show_prints_the_batch_of_a_step(reader):
    sql = "SELECT value * 1001 AS id FROM range(100)"
    page = reader.run("show", "-c", sql, "--batch=2", "--from-step=30").decode()
    assert "60060" in page and "61061" in page and "1001" not in page
