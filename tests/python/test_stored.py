"""What earlier releases stored, and what a state or fitted features must match."""

import json
import shutil
import warnings
from pathlib import Path

import pyarrow as pa
import pytest
import sql_loader
from reading import batches_in

SAMPLES = Path(__file__).parents[1] / "formats"
TINY = ("--tuning", "run_bytes=8192,block_bytes=256,part_bytes=4096,partition_bytes=4096")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def column(loader, name):
    return [value for batch in loader for value in batch[name].tolist()]


def ids(*flags, reader):
    return column(batches_in(reader.run("spec.sql", "--out", "-", *flags)), "id")


def test_a_cache_of_revision_0_opens_with_a_warning_until_it_is_cleared(reader):
    """That revision gave a null key for a row that a LEFT JOIN … USING did not match."""
    shutil.copytree(SAMPLES / "revision0", ".", dirs_exist_ok=True)
    assert ids("--cache", ".", reader=reader) == [-1, 1, -1, -1, 0, -1]
    assert "[earlier_revision]" in reader.messages and "cache clear" in reader.messages
    assert ids("--cache", ".", "--resume", "state.json", reader=reader) == [-1, -1, 0, -1]

    reader.run("cache", "clear", ".")
    for _ in range(2):
        assert sorted(ids("--cache", ".", reader=reader)) == [0, 1, 2, 3, 4, 5]
        assert "warning" not in reader.messages


def test_a_state_of_version_1_starts_its_epoch_again_if_a_join_now_gives_other_rows(reader):
    shutil.copytree(SAMPLES / "revision0", ".", dirs_exist_ok=True)
    assert sorted(ids("--resume", "state.json", reader=reader)) == [0, 1, 2, 3, 4, 5]
    assert "[earlier_revision]" in reader.messages and "start of epoch 0" in reader.messages


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_state_over_several_files_resumes_in_the_order_of_its_version(reader, version):
    """A file has landed since the sample of version 2 was saved."""
    shutil.copytree(SAMPLES / version / "files", ".", dirs_exist_ok=True)
    rest = json.loads(Path("rest.json").read_text())
    for cache in [[], ["--cache", "cache"], ["--cache", "cache"]]:
        assert ids("--resume", "state.json", *TINY, *cache, reader=reader) == rest


def test_a_snapshot_of_version_2_still_opens(reader):
    shutil.copytree(SAMPLES / "v2", ".", dirs_exist_ok=True)
    flags = ["--resume", "state.json", "--cache", "cache", "--stats", "stats", *TINY]
    assert ids(*flags, reader=reader) == json.loads(Path("rest.json").read_text())
    assert json.loads(Path("stats").read_text())["cache_hit"]


@pytest.mark.parametrize("name", ["nulls", "groups", "joins"])
def test_a_state_of_version_2_finds_the_same_rows_when_they_are_built_again(reader, name):
    """A state holds the snapshot's checksums. They cover the order of rows, the rounding of sums,
    and the bytes under nulls."""
    shutil.copytree(SAMPLES / "v2/rebuilt", ".", dirs_exist_ok=True)
    tuning = "run_bytes=65536,block_bytes=256,part_bytes=65536,partition_bytes=131072"
    reader.run(f"{name}.sql", "--resume", f"{name}.json", "--nulls=mask", "--tuning", tuning)
    assert "warning" not in reader.messages


def test_shards_of_version_2_still_serve_copies_of_their_files(reader):
    shutil.copytree(SAMPLES / "v2/files", ".", dirs_exist_ok=True)
    assert " 200 " in reader.run("cache", "list", "kept").decode()
    flags = ["--resume", "state.json", "--cache", "kept", "--stats", "stats", *TINY]
    assert ids(*flags, reader=reader) == json.loads(Path("rest.json").read_text())
    stats = json.loads(Path("stats").read_text())
    assert stats["shards_built"] == 0 < stats["shards_reused"]


@pytest.mark.parametrize("job", ["packed", "interleaved"])
def test_the_numbers_sums_and_lanes_of_version_2_still_open(reader, job):
    shutil.copytree(SAMPLES / "v2" / job, ".", dirs_exist_ok=True)
    flags = ["--resume", "state.json", "--cache", "cache", *TINY]
    assert ids(*flags, "--stats", "stats", reader=reader) == json.loads(
        Path("rest.json").read_text()
    )
    assert json.loads(Path("stats").read_text())["cache_hit"]
    assert reader.run("trace", "spec.sql", "--step=3", *flags) == Path("trace.csv").read_bytes()


def test_a_run_resumes_after_files_land_in_a_partition_that_it_does_not_read(reader):
    sql = "SELECT n FROM 'events' WHERE day < 3 ORDER BY random()"
    reader.write("events/day=2/a.csv", "n\n1\n2\n3\n")
    loader = sql_loader.Loader(sql, batch=1)
    first, state = column([next(iter(loader))], "n"), loader.state_dict()

    reader.write("events/day=3/a.csv", "n\n4\n")
    loader = sql_loader.Loader(sql, batch=1)
    loader.load_state_dict(state)
    assert sorted(first + column(loader, "n")) == [1, 2, 3]

    reader.write("events/day=1/a.csv", "n\n5\n")
    loader = sql_loader.Loader(sql, batch=1)
    with pytest.warns(sql_loader.LoaderWarning, match="newer_files"):
        loader.load_state_dict(state)
    assert sorted(first + column(loader, "n")) == [1, 2, 3]


def test_a_run_resumes_from_the_features_that_it_saved_and_from_no_others():
    sql = "SELECT categorify(n) AS c FROM t ORDER BY random()"
    tables = {"t": pa.table({"n": [5, 6, 7]})}
    loader = sql_loader.Loader(sql, batch=1, tables=tables, save_fitted="own")
    first, state = column([next(iter(loader))], "c"), loader.state_dict()
    list(sql_loader.Loader(sql, tables={"t": pa.table({"n": [7]})}, save_fitted="other"))

    loader = sql_loader.Loader(sql, batch=1, tables=tables, fitted="own")
    loader.load_state_dict(state)
    assert sorted(first + column(loader, "c")) == [3, 4, 5]
    with pytest.raises(sql_loader.Error, match="fitted"):
        sql_loader.Loader(sql, batch=1, tables=tables, fitted="other").load_state_dict(state)


def fit_and_apply(sql, learned, applied):
    list(sql_loader.Loader(sql, tables={"t": learned}, save_fitted="fitted"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return column(sql_loader.Loader(sql, tables={"t": applied}, fitted="fitted"), "x")


def test_fitted_columns_in_another_order_are_refused():
    sql, table = "SELECT stack(standardize(COLUMNS('.'))) x FROM t", {"a": [0, 2], "b": [9, 1]}
    table = pa.table(table)
    assert fit_and_apply(sql, table, table) == [[-1, 1], [1, -1]]
    with pytest.raises(sql_loader.Error, match="order"):
        fit_and_apply(sql, table, table.select(["b", "a"]))


def test_fitted_times_in_another_unit_are_refused():
    sql, seconds = "SELECT categorify(t) AS x FROM t", pa.array([60, 120], pa.timestamp("s"))
    assert fit_and_apply(sql, *[pa.table({"t": seconds})] * 2) == [3, 4]
    with pytest.raises(sql_loader.Error, match="unit"):
        fit_and_apply(sql, pa.table({"t": seconds}), pa.table({"t": seconds.cast("timestamp[ms]")}))


def test_each_fitted_function_over_the_same_columns_learns_apart():
    sql = """SELECT stack(quantile_bucket(COLUMNS('a|b'), 2)) AS q,
                    stack(label_encode(COLUMNS('a|b'))) AS x
             FROM (VALUES (1, 700), (2, 800)) t(a, b)"""
    loader = sql_loader.Loader(sql)
    assert column(loader, "q") == column(loader, "x") == [[0, 0], [1, 1]]


def test_a_vocabulary_counts_no_drawn_negative():
    sql = """CREATE VIEW pool AS SELECT value + 1000 AS id FROM range(50);
             SELECT categorify(value, name => 'id') AS a,
                    categorify(negatives('pool', 4), name => 'id') AS b FROM range(5)"""
    assert sql_loader.Loader(sql).vocabulary_sizes() == {"id": 3 + 5}
