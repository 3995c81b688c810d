import datetime
import json
import os
import pickle
import random
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sql_loader
from sql_loader import Loader

SHUFFLED = "SELECT value AS id FROM range(100) ORDER BY random()"
PROGRAM = os.environ.get("LOADER", Path(__file__).parents[2] / "target/release/loader")


def ids(batches):
    return [id for batch in batches for id in batch["id"].tolist()]


def first(spec, **arguments):
    return next(iter(Loader(spec, **arguments)))


def test_every_type_arrives_bit_for_bit_writable_and_in_one_buffer():
    rng = np.random.default_rng(0)
    dtypes = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    columns = {
        dtype: np.frombuffer(rng.bytes(56), dtype)[:7]
        for dtype in [*dtypes, "float16", "float32", "float64"]
    }
    columns["bool"] = rng.random(7) < 0.5
    batch = first("SELECT * FROM t", tables={"t": pa.table(columns)})
    assert list(batch) == list(columns)
    assert len({id(array.base) for array in batch.values()}) == 1
    for name, array in batch.items():
        assert (array.dtype, array.tobytes()) == (columns[name].dtype, columns[name].tobytes())
        assert array.ctypes.data % 64 == 0 and array.flags.c_contiguous
        array[:] = 1
    assert all((array == 1).all() for array in batch.values())


def test_lists_are_padded_or_ragged_and_may_be_empty():
    table = pa.table({"x": [[1, 2], [], [3]], "e": pa.array([[]] * 3, pa.list_(pa.int8()))})
    batch = first("SELECT x, ragged(x) AS r, e FROM t", tables={"t": table})
    assert batch["x"].tolist() == [[1, 2], [0, 0], [3, 0]]
    assert batch["x__mask"].tolist() == [[True, True], [False, False], [True, False]]
    assert (batch["r__values"].tolist(), batch["r__offsets"].tolist()) == ([1, 2, 3], [0, 2, 2, 3])
    assert batch["e"].shape == (3, 0)


@pytest.mark.parametrize("seed", range(20))
def test_text_in_any_lists_comes_back_as_it_went_in(seed):
    rng = random.Random(seed)
    sizes = [rng.choice([None, None, 2, 3]) for _ in range(rng.randrange(4))]
    is_text = rng.random() < 0.7
    kind = pa.string() if is_text else pa.binary()
    for size in reversed(sizes):
        kind = pa.list_(kind, size or -1)

    def value(depth):
        if depth < len(sizes):
            return [value(depth + 1) for _ in range(sizes[depth] or rng.randrange(3))]
        return rng.choice(["", "a", "naïve\0", "日本"]) if is_text else rng.randbytes(2)

    rows = [value(0) for _ in range(9)]
    loader = Loader(
        "SELECT x, 1 AS y FROM t", tables={"t": pa.table({"x": pa.array(rows, kind)})}, batch=4
    )
    batches = list(loader)
    assert list(batches[0]) == ["x", "y"]
    assert [row for batch in batches for row in batch["x"]] == rows


def test_a_finished_pass_moves_on_and_a_broken_one_does_not():
    loader = Loader(SHUFFLED, batch=8, epochs=3)
    passes = [ids(loader), ids(loader)]
    assert passes[0] != passes[1] and sorted(passes[0]) == sorted(passes[1]) == list(range(100))
    assert (loader.epoch, loader.epochs(), len(loader)) == (2, range(2, 3), 13)
    loader.set_epoch(1)
    assert loader.state_dict()["epoch"] == 1
    assert ids(islice(loader, 2)) == passes[1][:16]
    assert ids(loader) == passes[1]


def test_a_state_resumes_at_every_step():
    whole = Loader(SHUFFLED, batch=32)
    expected = ids(whole) + ids(whole)
    for steps in range(5):
        loader, resumed = Loader(SHUFFLED, batch=32), Loader(SHUFFLED, batch=32, epochs=2)
        seen = ids(islice(loader, steps))
        resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        for epoch in resumed.epochs():
            resumed.set_epoch(epoch)
            seen += ids(resumed)
        assert seen == expected


def test_a_state_belongs_to_the_loop_that_goes_on():
    loader, resumed = Loader(SHUFFLED, batch=8), Loader(SHUFFLED, batch=8)
    loop = iter(loader)
    ids(islice(loop, 3))
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert ids(islice(loop, 2)) == ids(islice(resumed, 2))
    # Nothing tells which of these two loops the caller means, so the older must not go on.
    newer = iter(loader)
    next(newer)
    assert loader.state_dict()["taken"][0]["steps"] == 1
    with pytest.raises(sql_loader.StateError, match="a newer loop"):
        next(loop)
    assert len(ids(newer)) == 92


def test_a_loop_ends_when_the_rank_changes_under_it(monkeypatch):
    loader = Loader(SHUFFLED, batch=8)
    loop = iter(loader)
    next(loop)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert len(loader) == 7
    with pytest.raises(sql_loader.ClosedError, match="for a new rank"):
        next(loop)


def test_threads_share_an_iterator_to_its_end():
    loader = Loader("SELECT value AS id FROM range(300) ORDER BY random()", batch=1)
    with ThreadPoolExecutor(8) as threads:
        for epoch in range(20):
            assert loader.epoch == epoch
            parts = threads.map(ids, [iter(loader)] * 8)
            assert sorted(id for part in parts for id in part) == list(range(300))


def test_the_program_and_the_package_share_batches_states_and_messages():
    def program(*arguments):
        return subprocess.run([PROGRAM, *arguments], capture_output=True, text=True)

    Path("a spec.sql").write_text("SET loader.batch = 30;\n" + SHUFFLED)
    program("a spec.sql", "--steps", "1", "--save-state", "s", "--out", "o", "--format", "npz")
    loader = Loader("a spec.sql")
    loader.load_state_dict(json.loads(Path("s").read_text()))
    assert ids([np.load("o/batch-000000.npz")]) + ids(loader) == ids(Loader(Path("a spec.sql")))

    Path("wrong.sql").write_text("SELECT valeu FROM range(3)")
    with pytest.raises(sql_loader.SpecError) as raised:
        Loader("wrong.sql")
    assert f"error: {raised.value}\n" == program("wrong.sql").stderr


def test_a_pickle_gives_what_the_original_would(monkeypatch):
    Path("spec.sql").write_text("SELECT id FROM t ORDER BY random()")
    stream = pa.table({"id": range(50)}).to_reader()
    loader = Loader("spec.sql", tables={"t": stream}, batch=8)
    ids(loader)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    monkeypatch.chdir("/")
    copy = pickle.loads(pickle.dumps(loader))
    rest = ids(loader)
    assert len(rest) == 42 and ids(copy) == rest and ids(copy) == ids(loader)


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_frames_are_tables(make):
    words = ["a word that is longer than twelve bytes", "b", "c"]
    frame = make({"id": [1, 2, 3], "word": words, "xs": [[1.5], [], [2.5, 3.5]]})
    spec = "SELECT word, xs FROM frame JOIN other USING (id) ORDER BY id"
    batch = first(spec, tables={"frame": frame, "other": make({"id": [3, 1]})})
    assert (batch["word"], batch["xs"].tolist()) == (words[::2], [[1.5, 0], [2.5, 3.5]])


def test_categories_are_text():
    frames = [
        pd.DataFrame({"c": pd.Categorical(["y", "x", "y"])}),
        pl.DataFrame({"c": pl.Series(["y", "x", "y"], dtype=pl.Categorical)}),
    ]
    for frame in frames:
        assert first("SELECT c FROM t", tables={"t": frame}) == {"c": ["y", "x", "y"]}


def test_parameters_are_values():
    params = {"n": np.int64(3), "xs": np.array([0.5, 1.5]), "day": datetime.date(1970, 1, 11)}
    spec = "SELECT $n AS n, $xs AS xs, CAST($day AS DATE) AS day, $text AS text"
    batch = first(spec, params=params | {"text": "'; --"}, cache=None)
    assert (batch["n"][0], batch["xs"].tolist(), batch["day"][0]) == (3, [[0.5, 1.5]], 10)
    assert batch["text"] == ["'; --"]


def failing_stream():
    yield pa.record_batch({"id": [1]})
    raise OSError("the source went away")


ENDLESS = []
ENDLESS.append(ENDLESS)


@pytest.mark.parametrize(
    ("spec", "arguments", "kind", "words"),
    [
        ("missing.sql", {}, "SpecError", "missing.sql"),
        ("SELECT 1 AS -- x.sql", {}, "SpecError", "syntax error"),
        (None, {}, "SettingError", "a path or SQL text"),
        (SHUFFLED, {"bacth": 3}, "SettingError", 'did you mean "batch"'),
        (SHUFFLED, {"batch": True}, "SettingError", "whole number"),
        (SHUFFLED, {"framework": "caffe"}, "SettingError", "one of numpy, torch"),
        (SHUFFLED, {"params": [1]}, "SettingError", "must be a dict"),
        (SHUFFLED, {"params": {"x": object()}}, "SettingError", "of type object"),
        (SHUFFLED, {"params": {"x": np.datetime64(1, "ns")}}, "SettingError", "datetime64"),
        (SHUFFLED, {"params": {"x": ENDLESS}}, "SettingError", "nested more than"),
        (SHUFFLED, {"tables": {"t": [1]}}, "SettingError", "__arrow_c_stream__"),
        (SHUFFLED, {"tables": {"t": pd.DataFrame({"x": [1, "a"]})}}, "DataError", "table 't'"),
        (SHUFFLED, {"tables": {"t": pa.chunked_array([[1]])}}, "DataError", "table 't'"),
        (SHUFFLED, {"cache": "/dev/null/cache"}, "StorageError", "as a cache"),
        ("SELECT nullif(value, 1) AS x FROM range(3)", {}, "DataError", "null"),
        ("SELECT pad([1], 100000000) AS x", {"memory": "128MiB"}, "MemoryLimitError", "would do"),
    ],
)
def test_errors_are_typed_and_say_why(spec, arguments, kind, words):
    with pytest.raises(getattr(sql_loader, kind), match=words) as raised:
        list(Loader(spec, **arguments))
    assert type(pickle.loads(pickle.dumps(raised.value))) is raised.type


def test_a_stream_that_fails_is_an_error():
    stream = pa.RecordBatchReader.from_batches(pa.schema({"id": pa.int64()}), failing_stream())
    with pytest.raises(sql_loader.DataError, match="went away"):
        Loader("SELECT * FROM t", tables={"t": stream})


def test_a_damaged_file_is_an_exception_and_prints_nothing(capfd):
    table = pa.table({"id": [0x1122, 0x3344]})
    with pa.ipc.new_stream("t.arrow", table.schema) as writer:
        writer.write_table(table)
    # The values' offset and length, which Arrow's decoder takes on trust.
    sound, extent = Path("t.arrow").read_bytes(), struct.pack("<qqq", 0, 0, 16)
    assert sound.count(extent) == 1
    Path("t.arrow").write_bytes(sound.replace(extent, struct.pack("<qqq", 0, 64, 16)))
    with pytest.raises(sql_loader.DataError, match=r"t\.arrow is damaged"):
        list(Loader("SELECT * FROM 't.arrow'"))
    assert capfd.readouterr().err == ""


def test_wrong_states_are_refused():
    for state in (Loader(SHUFFLED, seed=1).state_dict(), {}, {"version": object()}, 5):
        with pytest.raises(sql_loader.StateError):
            Loader(SHUFFLED).load_state_dict(state)


def test_batches_outlive_a_closed_loader():
    with Loader(SHUFFLED, batch=60) as loader:
        batches = iter(loader)
        kept = next(batches)["id"]
        values = kept.tolist()
    assert loader.close()["held_batches"] == 1 and kept.tolist() == values
    assert loader.state_dict()["taken"][0]["steps"] == loader.stats()["batches"] == 1
    for use in (lambda: next(batches), lambda: next(batches), lambda: iter(loader)):
        with pytest.raises(sql_loader.ClosedError):
            use()


def test_the_streaming_shuffle_has_no_length():
    loader = Loader(SHUFFLED, shuffle="streaming")
    with pytest.raises(TypeError, match="steps_per_epoch"):
        len(loader)
    assert loader and sorted(ids(list(loader))) == list(range(100))


def test_ranks_come_from_the_environment_unless_given(monkeypatch):
    made_before = Loader(SHUFFLED, batch=10)
    explicit = ids(Loader(SHUFFLED, batch=10, rank=1, world=2))
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(sql_loader.SettingError, match="only one of RANK"):
        Loader(SHUFFLED)
    monkeypatch.setenv("RANK", "1")
    assert len(explicit) == 50 and ids(Loader(SHUFFLED, batch=10)) == ids(made_before) == explicit
    assert len(ids(Loader(SHUFFLED, world=1))) == 100
    with pytest.raises(sql_loader.SettingError, match="pass rank too"):
        Loader(SHUFFLED, world=4)


def test_ranks_share_the_cores_unless_threads_is_set(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4096")
    assert "up to 1 threads" in Loader(SHUFFLED).describe()
    assert "up to 3 threads" in Loader("SET loader.threads = 3;" + SHUFFLED).describe()
    assert "up to 2 threads" in Loader(SHUFFLED, threads=2).describe()


def test_stats_name_the_stage_that_holds_the_trainer_up(monkeypatch):
    loader = Loader("SELECT md5(value || '') < '01' AS x FROM range(100000) ORDER BY random()")
    # A trainer whose steps take no time, and then one whose steps take an hour each.
    monkeypatch.setattr("time.perf_counter", lambda: 0)
    next(iter(loader))
    stats = loader.stats()
    assert stats["waited_share"] == 1
    assert stats["waiting_on"] in stats["stage_seconds"] | stats["worker_seconds"]
    hours = iter(range(0, 1 << 40, 3600))
    monkeypatch.setattr("time.perf_counter", lambda: next(hours))
    next(iter(loader))
    assert loader.stats()["waiting_on"] is None


def test_every_setting_is_in_the_help():
    assert "max_tokens: With `bucket_by`" in Loader.__doc__
