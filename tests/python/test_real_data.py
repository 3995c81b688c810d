"""Real files through the real program, against pyarrow and Python's csv module."""

import csv
import subprocess
import sys
from itertools import pairwise

import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.numpy


def split(items, offsets):
    return [items[start:end] for start, end in pairwise(offsets)]


def texts(batch, name):
    parts = split(batch[f"{name}__values"].tobytes(), batch[f"{name}__offsets"])
    return [part.decode() for part in parts]


def test_a_shuffle_in_the_least_memory_gives_every_row_once(reader, shared):
    folder = shared / "data/spark-covid-nyt"
    columns = ["cases", "county", "date", "state"]
    sql = f"SELECT {', '.join(columns)} FROM read_parquet($path) ORDER BY random()"
    found = reader.table(sql, "--param", f"path={folder}", "--memory", "128MiB")
    expected = pq.read_table(sorted(map(str, folder.glob("*.parquet"))), columns=columns)
    order = [(name, "ascending") for name in columns]
    assert len(found) == 1_111_930
    assert found.sort_by(order).equals(expected.sort_by(order))
    assert len(found["date"][:1024].unique()) > 250


def test_texts_are_what_the_csv_module_reads(batches, shared):
    path = shared / "data/banking77/train.csv"
    found = batches("-c", "SELECT text FROM read_csv($path)", "--param", f"path={path}")
    with path.open(newline="", encoding="utf-8") as file:
        expected = [row["text"] for row in csv.DictReader(file)]
    assert [text for batch in found for text in texts(batch, "text")] == expected


def test_nested_lists_are_what_pyarrow_reads(batches, shared):
    def emptied(value):
        return value if isinstance(value, str) else [emptied(item) for item in value or []]

    path = shared / "data/parquet-testing/nested_lists.snappy.parquet"
    [batch] = batches("-c", "SELECT a FROM read_parquet($path)", "--param", f"path={path}")
    found = [part.decode() for part in split(batch["a__values"].tobytes(), batch["a__offsets4"])]
    for level in ["3", "2", ""]:
        found = split(found, batch[f"a__offsets{level}"])
    assert found == emptied(pq.read_table(path)["a"].to_pylist())


@pytest.mark.parametrize(
    ("file", "column"),
    [("list_columns.parquet", "int64_list"), ("nullable.impala.parquet", "int_array")],
)
def test_lists_with_nulls_are_what_pyarrow_reads(batches, shared, file, column):
    path = shared / "data/parquet-testing" / file
    sql = f"SELECT {column} AS x FROM read_parquet($path)"
    [batch] = batches("-c", sql, "--param", f"path={path}", "--nulls", "mask")
    padded = np.where(batch["x__valid"], batch["x"], None).tolist()
    found = [row[:length] for row, length in zip(padded, batch["x__lengths"], strict=True)]
    assert found == [row or [] for row in pq.read_table(path)[column].to_pylist()]


@pytest.mark.parametrize(
    ("form", "load"), [("safetensors", safetensors.numpy.load_file), ("npz", np.load)]
)
def test_python_opens_the_files_that_out_writes(program, tmp_path, form, load):
    sql = """SELECT value % 2 = 0 AS even, CAST(value AS FLOAT) / 2 AS "ha""lf", range(value) AS xs,
             CAST(value AS TINYINT UNSIGNED) AS byte FROM range(3)"""
    command = [program, "-c", sql, "--batch", "2", "--out", tmp_path, "--format", form]
    subprocess.run(command, check=True)
    names = sorted(path.name for path in tmp_path.iterdir())
    assert names == [f"batch-000000.{form}", f"batch-000001.{form}"]
    first = load(tmp_path / names[0])
    assert {name: (str(first[name].dtype), first[name].tolist()) for name in first} == {
        "even": ("bool", [True, False]),
        'ha"lf': ("float32", [0.0, 0.5]),
        "xs": ("int64", [[0], [0]]),
        "xs__mask": ("bool", [[False], [True]]),
        "xs__lengths": ("int64", [0, 1]),
        "byte": ("uint8", [0, 1]),
    }


@pytest.mark.parametrize(
    ("batch", "rows", "sizes"),
    [
        (1024, 1_000_000, "run_bytes=1048576,block_bytes=4096"),
        # 96 runs, and 32 blocks in a window.
        (1024, 2_000_000, "run_bytes=524288,block_bytes=16384"),
        (16384, 4_000_000, "run_bytes=1048576,block_bytes=32768"),
    ],
)
def test_the_shuffle_scores_as_uniform(program, shared, batch, rows, sizes):
    sql = f"SELECT value AS id FROM range({rows}) ORDER BY random()"
    flags = ["--batch", str(batch), "--epochs", "2", "--tuning", sizes, "--out", "-"]
    with subprocess.Popen([program, "-c", sql, *flags], stdout=subprocess.PIPE) as loader:
        score = [sys.executable, shared / "workloads/score.py", str(rows)]
        scored = subprocess.run(score, stdin=loader.stdout, capture_output=True, text=True)
    assert (loader.returncode, scored.returncode) == (0, 0), scored.stdout
