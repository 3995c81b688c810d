"""Fitted functions and lookups: against NumPy, saved and loaded, cached, and larger than memory."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import reference
from common import PRINT_PEAK
from reading import batches_in
from reference import QUERIES, joined

TINY = (
    "--tuning=run_bytes=8192,block_bytes=256,part_bytes=4096,partition_bytes=4096,resident_bytes=0"
)
SAMPLE = QUERIES.parent / "tests/formats/v1/fitted"
SPEC = """SELECT categorify(word, min_count => 2) AS word, label_encode(n) AS label,
    standardize(x) AS z, quantile_bucket(x, 7) AS bucket FROM 'rows.parquet'"""


@pytest.fixture
def rows(tmp_path):
    rng = np.random.default_rng(0)
    columns = {
        "word": [f"wörd {n}" if n % 9 else None for n in (3000 ** rng.random(5000)).astype(int)],
        "n": rng.integers(-40, 40, 5000) * 2**55,
        "x": rng.lognormal(3, 1, 5000).round(1) - 20,
    }
    pq.write_table(pa.table(columns), tmp_path / "rows.parquet", row_group_size=500)
    return columns


@pytest.fixture
def stats(batches, tmp_path):
    def run(sql, *flags):
        batches("-c", sql, "--stats", "stats", *flags)
        return json.loads((tmp_path / "stats").read_text())

    return run


def test_fitting_equals_numpy_in_memory_on_disk_and_reloaded(batches, rows):
    ids, x = reference.vocabulary(rows["word"], min_count=2), rows["x"]
    boundaries = np.quantile(x, np.arange(1, 7) / 7, method="inverted_cdf")
    for flags in [["--save-fitted=f"], [TINY], ["--fitted=f"], ["--fitted=f", TINY]]:
        found = joined(batches("-c", SPEC, *flags))
        assert found["word"].tolist() == [ids.get(word, 2) for word in rows["word"]]
        assert (found["label"] == np.unique(rows["n"], return_inverse=True)[1]).all()
        assert (found["bucket"] == np.searchsorted(boundaries, x)).all()
        np.testing.assert_allclose(found["z"], (x - x.mean()) / x.std(), atol=1e-12)


@pytest.mark.parametrize("tuning", ["optimizes=1", "part_bytes=2000,partition_bytes=20000"])
def test_every_kind_of_key_is_counted_exactly(batches, tmp_path, tuning):
    random = np.random.default_rng(0)
    ranks = (300_000 ** random.random(150_000)).astype(np.int64)
    columns = {
        "ranked": ranks.tolist(),
        "falling": (-ranks).tolist(),
        "hashed": (ranks * 0x1E37_79B9_7F4A_7C15).tolist(),
        "each_twice": (np.arange(len(ranks)) % 75_000 * 2**30).tolist(),
        "hex": [f"{rank:x}" * (rank % 4) for rank in ranks],
        # One key alone is larger than a small part.
        "long": ["long " * 500 if rank == 1000 else f"category {rank % 9}" for rank in ranks],
    }
    pq.write_table(pa.table(columns), tmp_path / "t.parquet", row_group_size=75_000)
    sql = "SELECT categorify(COLUMNS('.*'), min_count => 2) FROM 't.parquet'"
    found = joined(batches("-c", sql, "--tuning", tuning, "--batch=50000"))
    for name, values in columns.items():
        ids = reference.vocabulary(values, min_count=2)
        assert found[name].tolist() == [ids.get(value, 2) for value in values], name


@pytest.mark.parametrize(
    "rows_of",
    [
        "SELECT id, target_encode(id % 7, id % 3) AS x FROM range(900) t(id)",
        "SELECT id, v.x FROM range(900) t(id) ASOF JOIN range(0, 900, 7) v(x) ON id >= v.x",
    ],
)
def test_encodings_and_as_of_joins_are_the_same_across_ranks_and_resumes(batches, rows_of):
    flags = ["-c", f"{rows_of} ORDER BY random()", "--batch=50", TINY]

    def pairs(*more):
        return [row for it in batches(*flags, *more) for row in zip(it["id"], it["x"], strict=True)]

    whole = pairs()
    assert pairs("--steps=7", "--save-state=s") + pairs("--resume=s") == whole
    ranks = [pairs("--world=3", f"--rank={rank}") for rank in range(3)]
    assert sorted(row for rank in ranks for row in rank) == sorted(whole)


def test_the_streaming_shuffle_needs_saved_state(batches, reader, rows):
    sql = f"{SPEC} ORDER BY random()"
    assert "--fitted DIR" in reader.error(sql, "--shuffle=streaming")
    fitted = joined(batches("-c", sql, "--save-fitted=f"))
    streamed = joined(batches("-c", sql, "--fitted=f", "--shuffle=streaming"))
    assert sorted(streamed["word"]) == sorted(fitted["word"])


def test_all_states_learn_in_one_pass(reader):
    assert reader.run("describe", QUERIES / "clicks.sql").decode().count("in one pass") == 1


def test_a_server_can_apply_the_saved_state_without_us(batches, rows, tmp_path):
    found = joined(batches("-c", SPEC, "--save-fitted=f"))
    states = json.loads((tmp_path / "f/fitted.json").read_text())["states"]
    for name, column, others in [("word", "word", {None: 1}), ("label", "n", {})]:
        table = pq.read_table(tmp_path / "f" / states[name]["file"]).to_pydict()
        ids = dict(zip(table["value"], table["id"], strict=True)) | others
        assert found[name].tolist() == [ids.get(value, 2) for value in rows[column]]
        assert states[name]["size"] == found[name].max() + 1
        assert table["count"] == np.bincount(found[name])[table["id"]].tolist()
    assert (found["z"] == (rows["x"] - states["z"]["mean"]) / states["z"]["deviation"]).all()
    assert (found["bucket"] == np.searchsorted(states["bucket"]["boundaries"], rows["x"])).all()


def test_version_1_of_the_saved_state_still_loads(batches):
    # It was fitted on (Oslo, dog, 10), (Lima, cat, 30), (Oslo, dog, 10), (Bern, eel, 30).
    sql = """SELECT categorify(city) AS city, label_encode(pet) AS pet, standardize(age) AS age,
        quantile_bucket(age, 2) AS half
        FROM (VALUES ('Lima', 'eel', 45), ('Rome', 'cat', 10)) t(city, pet, age)"""
    [found] = batches("-c", sql, "--fitted", SAMPLE)
    expected = {"city": [5, 2], "pet": [2, 0], "age": [2.5, -1.0], "half": [1, 0]}
    assert {name: tensor.tolist() for name, tensor in found.items()} == expected


@pytest.mark.parametrize(
    ("item", "words"),
    [
        ("categorify('a') AS cities", 'no state "cities"'),
        ("label_encode('a') AS city", "fitted by categorify, and is now used by label_encode"),
        ("categorify('a', min_count => 2) AS city", 'min_count of "city" was 1, and is now 2'),
        ("quantile_bucket(1, 3) AS half", 'n of "half" was 2, and is now 3'),
        ("categorify(1) AS city", "fitted on string values, and is now given int64"),
        ("label_encode('fox') AS pet", "'fox' is not among the labels"),
    ],
)
def test_state_that_does_not_match_names_the_difference(reader, item, words):
    assert words in reader.error(f"SELECT {item}", "--fitted", SAMPLE)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("fitted.json", lambda old: old.replace(b'"version": 1', b'"version": 3'), "version 3"),
        ("fitted.json", lambda old: old[:-9], "damaged"),
        ("city.parquet", lambda old: old[:-9], "damaged"),
        ("city.parquet", lambda old: old.replace(b"Lima", b"Lyon"), "is not the file"),
    ],
)
def test_damaged_state_is_refused(reader, tmp_path, name, change, words):
    file = shutil.copytree(SAMPLE, tmp_path / "f") / name
    file.write_bytes(change(file.read_bytes()))
    assert words in reader.error("SELECT categorify('a') AS city", "--fitted=f")


def test_an_empty_vocabulary_is_saved_under_any_name(batches, tmp_path):
    batches("-c", "SELECT categorify(NULL, name => '../Up') AS x", "--save-fitted=f")
    [found] = batches("-c", "SELECT categorify(5, name => '../Up') AS x", "--fitted=f")
    assert found["x"].tolist() == [2]
    assert [file.name for file in tmp_path.iterdir()] == ["f"]


def test_the_cache_key_has_what_is_stored_and_no_late_column(stats, reader, rows, tmp_path):
    def is_hit(item="categorify(word) AS word", factor=1, late="lookup(n, 'v')", flags=()):
        view = f"CREATE VIEW v AS SELECT DISTINCT n, abs(n) / {factor} AS m FROM 'rows.parquet';"
        rest = "FROM 'rows.parquet' WHERE hash_fraction(n) < 0.9 ORDER BY random()"
        sql = f"{view} SELECT {item}, {late} AS late {rest}"
        return stats(sql, "--cache=cache", *flags)["cache_hit"]

    assert not is_hit()
    assert is_hit(flags=["--save-fitted=f", "--seed=1"]) and (tmp_path / "f/word.parquet").exists()
    assert is_hit(factor=2) and is_hit(late="negatives('v', 3, exclude => n)")
    assert is_hit(late="lookup(n, 'v') + lookup(n, 'v', missing => 'zero')")
    assert not is_hit("categorify(word, min_count => 2) AS word")
    early = "(SELECT max(lookup(n, 'v')) FROM v) AS largest"
    assert [is_hit(early), is_hit(early), is_hit(early, factor=2)] == [False, True, False]

    assert [is_hit(flags=["--fitted=f"]), is_hit(flags=["--fitted=f"])] == [False, True]
    reader.run("-c", "SELECT categorify('other') AS word", "--save-fitted=f")
    assert not is_hit(flags=["--fitted=f"])


def test_a_late_column_is_fresh_after_a_cache_hit(batches, tmp_path):
    sql = "SELECT lookup(value, 'e.npy') AS e FROM range(2) ORDER BY value"
    for table in np.float32([[[1, 2], [3, 4]], [[5, 6], [7, 8]]]):
        np.save(tmp_path / "e.npy", table)
        [found] = batches("-c", sql, "--cache=cache", "--stats=stats")
        assert (found["e"] == table).all()
    assert json.loads((tmp_path / "stats").read_text())["cache_hit"]


def test_what_is_learned_from_a_late_column_is_fresh_too(batches):
    for sign, expected in [(1, [0, 1, 2]), (-1, [2, 1, 0])]:
        sql = f"""CREATE VIEW v AS SELECT value, {sign} * value FROM range(3);
            SELECT label_encode(lookup(value, 'v')) AS x FROM range(3)"""
        assert batches("-c", sql, "--cache=cache")[0]["x"].tolist() == expected


def test_a_run_does_not_resume_with_other_fitted_state(reader, rows):
    sql = "SELECT categorify(word) AS word FROM 'rows.parquet' ORDER BY random()"
    reader.run("-c", sql, "--save-fitted=f")
    reader.run("-c", sql, "--fitted=f", "--steps=1", "--save-state=state")
    reader.run("-c", "SELECT categorify('other') AS word", "--save-fitted=f")
    assert "fitted state" in reader.error(sql, "--fitted=f", "--resume=state")


# A child's peak starts at its parent's size, so a small process stands in between.
@pytest.fixture
def within_128_mib(program, tmp_path):
    def run(sql, *flags):
        command = [program, "-c", sql, "--memory=128MiB", "--threads=8", "--out=-", *flags]
        done = subprocess.run(
            [sys.executable, "-c", PRINT_PEAK, *command], cwd=tmp_path, capture_output=True
        )
        assert done.returncode == 0, done.stderr.decode()
        assert float(done.stderr.split()[-1]) <= 128
        return joined(list(batches_in(done.stdout)))

    return run


def test_a_vocabulary_of_long_values_larger_than_memory(within_128_mib):
    # 160 MB of distinct text. The last 1,000 values come twice, and so get the first ids.
    sql = """SELECT categorify(lpad(least(value, 319999 - value)::TEXT, 6, '0')
        || repeat('x', 1000)) AS id FROM range(161000)"""
    values = np.minimum(np.arange(161000), 319999 - np.arange(161000))
    expected = np.where(values >= 159000, values - 159000, values + 1000) + 3
    for flag in ["--save-fitted=f", "--fitted=f"]:
        assert (within_128_mib(sql, flag)["id"] == expected).all()


def test_a_vocabulary_whose_index_is_larger_than_memory(within_128_mib):
    # At 36 bytes for each value, the index would take 144 MB.
    sql = """SELECT * FROM (SELECT value, label_encode(-9 * value) AS id FROM range(4000000))
        WHERE value % 40 = 0"""
    found = within_128_mib(sql)
    assert len(found["id"]) == 100000 and (found["id"] == 3999999 - found["value"]).all()


def test_lookup_tables_larger_than_memory(within_128_mib, tmp_path):
    # Each has 164 MB.
    np.save(tmp_path / "e.npy", np.arange(40000 * 512).reshape(40000, 512))
    sql = """CREATE VIEW v AS SELECT 'key ' || value, range(value, value + 512) FROM range(40000);
        SELECT value, lookup(value, 'e.npy') AS by_row, lookup('key ' || value, 'v') AS by_key
        FROM range(0, 40000, 13) ORDER BY random()"""
    found = within_128_mib(sql, "--batch=64")
    assert sorted(found["value"]) == list(range(0, 40000, 13))
    assert (found["by_row"] == found["value"][:, None] * 512 + np.arange(512)).all()
    assert (found["by_key"] == found["value"][:, None] + np.arange(512)).all()
