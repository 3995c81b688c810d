"""Each warning about a spec: when it comes, when it does not, and `allow` and `strict`."""

import re
import subprocess
import warnings
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sql_loader

ROOT = Path(__file__).parents[2]
RATE = "SELECT sum(value % 2) / count(*) AS rate FROM range(10)"


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def names(sql, epochs=1, **settings):
    """Of the warnings that a run gives."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with sql_loader.Loader(sql, epochs=epochs, progress=False, **settings) as loader:
            for _ in range(epochs):
                list(loader)
    return [re.search(r"\[(\w+)\]$", str(warning.message))[1] for warning in caught]


def write(name, **columns):
    Path(name).parent.mkdir(exist_ok=True)
    pq.write_table(pa.table(columns), name)


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        (RATE, ["integer_division"]),
        ("SELECT s / n AS r FROM (SELECT sum(1) AS s, count(*) AS n)", ["integer_division"]),
        ("SELECT value * (1 / 2) AS x FROM range(3)", ["integer_division"]),
        ("SELECT sum(value)::DOUBLE / count(*) AS rate FROM range(10)", []),
        ("SELECT value / 3600 AS hour FROM range(10)", []),
        ("SELECT value ^ 2 AS x FROM range(3)", ["xor"]),
        ("SELECT value ^ (value + 1) AS x FROM range(3)", []),
        (
            """CREATE VIEW a AS SELECT standardize(value) AS z FROM range(3);
               CREATE VIEW b AS SELECT standardize(value * 9) AS z FROM range(3);
               SELECT a.z AS x, b.z AS y FROM a, b""",
            ["shared_state"],
        ),
        (
            "SELECT standardize(value, name => 'z') a, standardize(1, name => 'z') b FROM range(3)",
            [],
        ),
    ],
)
def test_a_slip_is_told_and_what_is_meant_is_not(sql, expected):
    assert names(sql) == expected


def test_allow_silences_one_name_and_strict_refuses_the_rest():
    both = "SELECT 1 / 2 AS x, 3 ^ 2 AS y"
    assert names(both, allow="xor") == ["integer_division"]
    assert names(f"SET loader.allow = 'xor, integer_division'; {both}", strict=True) == []
    with pytest.raises(sql_loader.Error, match=r"(?s)\[integer_division\].*allow"):
        names(both, allow="xor", strict=True)
    with pytest.raises(sql_loader.Error, match="integer_division"):
        names(both, allow="integer_divison")


def test_strict_gives_no_batch_after_a_warning_from_the_rows():
    Path("latin.csv").write_bytes(b"name\n" + b"plain\n" * 10 + b"caf\xe9\n")
    for ending in ("", "ORDER BY random()"):
        with pytest.raises(sql_loader.Error, match=r"\[encoding\]"):
            next(iter(sql_loader.Loader(f"SELECT * FROM 'latin.csv' {ending}", strict=True)))


def test_a_draw_that_is_stored_is_told_once_there_is_a_second_epoch():
    sample = "SELECT value FROM range(100) WHERE random() < 0.5"
    assert names(sample) == []
    assert names(sample, epochs=3) == ["fixed_draw"]
    assert names(f"CREATE TABLE s AS {sample}; SELECT * FROM s", epochs=2) == []
    assert names("SELECT random() AS r FROM range(9) ORDER BY random()", epochs=2) == []


def test_a_time_from_the_cache_is_told():
    sql = "SELECT now() AS t ORDER BY random()"
    assert [names(sql, cache="cache") for _ in range(2)] == [[], ["cached_time"]]


def test_a_hash_that_a_new_file_moves_is_told():
    sql = "SELECT hash_bucket({}, 9) AS h FROM 'days'"
    write("days/1.parquet", id=[1, 2])
    assert names(sql.format("id")) == []
    write("days/2.parquet", id=[3.0])
    assert names(sql.format("id")) == ["hashed_type"]
    assert names(sql.format("id::BIGINT")) == []


def test_stacked_columns_that_a_new_file_moves_are_told():
    sql = "SELECT stack(COLUMNS('f.')) AS x FROM 'days'"
    write("days/1.parquet", f2=[2], f1=[1])
    assert names(sql) == []
    write("days/0.parquet", f1=[1], f2=[2])
    assert names(sql) == ["column_order"]


def test_the_example_specs_give_no_warning(program, shared):
    for spec in sorted((ROOT / "queries").glob("*.sql")):
        done = subprocess.run([program, spec, "--strict", "--epochs", "2"], capture_output=True)
        assert done.returncode == 0, (spec.name, done.stderr.decode())
