"""The memory limit holds whatever the shape of the files, with 64 descriptors.

By default each table is just large enough to break the limit if it were held whole.
FULL_SIZE=1 runs them at full size, and `pytest -s` shows the peaks.
"""

import json
import os
import subprocess
import sys
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from common import PRINT_PEAK
from reading import batches_in

FULL = os.environ.get("FULL_SIZE") == "1"
LIMIT_MIB = 256 if FULL else 128
# A child's peak starts at its parent's size, so a small process stands in between.
MEASURE = f"import resource as r; r.setrlimit(r.RLIMIT_NOFILE, (64, 64))\n{PRINT_PEAK}"


@pytest.fixture
def measured(program, tmp_path, request):
    """Runs a query within the limit, and gives its one row or its error."""

    def run(sql, limit_mib=LIMIT_MIB):
        flags = ["--memory", f"{limit_mib}MiB", "--threads", "64", "--out", "-"]
        command = [sys.executable, "-c", MEASURE, os.path.abspath(program), "-c", sql, *flags]
        start = time.monotonic()
        done = subprocess.run(command, capture_output=True, cwd=tmp_path)
        *messages, peak = done.stderr.decode().splitlines()
        print(f"\n{request.node.name}: {peak} of {limit_mib} MiB, {time.monotonic() - start:.1f} s")
        assert float(peak) <= limit_mib
        if done.returncode != 0:
            return "\n".join(messages)
        [batch] = batches_in(done.stdout)
        return {name: values.item() for name, values in batch.items()}

    yield run
    for path in tmp_path.glob("t.*"):
        path.unlink()


def test_one_huge_row_group(measured, tmp_path):
    rows = 64_000_000 if FULL else 10_000_000
    table = pa.table({"a": np.arange(rows), "b": np.arange(rows) * 2})
    pq.write_table(table, tmp_path / "t.parquet", row_group_size=rows, compression="none")
    assert pq.read_metadata(tmp_path / "t.parquet").num_row_groups == 1
    assert measured("SELECT sum(b - a) AS n FROM 't.parquet'") == {"n": rows * (rows - 1) // 2}


@pytest.mark.parametrize("form", ["plain", "dictionary", "prefixes", "skewed", "lists"])
def test_values_of_a_megabyte(measured, tmp_path, form):
    count, size = 2300 if FULL else 200, 1_000_000
    chunk = pa.array(["x" * (size - 1) + str(n % 3) for n in range(10)])
    options = {"write_batch_size": 1, "use_dictionary": False}
    if form == "dictionary":
        chunk, options = (
            chunk.dictionary_encode(),
            {"store_schema": False, "dictionary_pagesize_limit": 8 * size},
        )
    elif form == "prefixes":
        options |= {"column_encoding": "DELTA_BYTE_ARRAY"}
    elif form == "lists":
        chunk, options = pa.array([np.zeros(size // 8, "i8")] * 10), {}
    small = [pa.array([""] * 1_000_000)] if form == "skewed" else []
    table = pa.table({"x": pa.chunked_array(small + [chunk] * (count // 10) + small)})
    pq.write_table(table, tmp_path / "t.parquet", row_group_size=len(table), **options)
    length = "8 * cardinality(x)" if form == "lists" else "octet_length(x)"
    assert measured(f"SELECT sum({length}) AS n FROM 't.parquet'") == {"n": count * size}


def test_two_thousand_columns(measured, tmp_path):
    rows = 100_000 if FULL else 8000
    table = pa.table({f"c{n}": np.arange(rows) + n for n in range(2000)})
    pq.write_table(table, tmp_path / "t.parquet")
    sql = f"SELECT sum(greatest({', '.join(table.column_names)})) AS n FROM 't.parquet'"
    assert measured(sql) == {"n": rows * (rows - 1) // 2 + rows * 1999}


def test_five_thousand_files(measured, tmp_path):
    columns = {f"c{n}": np.arange(10) for n in range(200 if FULL else 20)}
    pq.write_table(pa.table(columns), tmp_path / "one")
    for n in range(5000):
        os.link(tmp_path / "one", tmp_path / f"t.{n}.parquet")
    assert measured("SELECT sum(c0 + c19) AS n FROM '*.parquet'") == {"n": 5000 * 90}


def test_a_page_that_cannot_fit_is_refused_with_a_limit_that_would_do(measured, tmp_path):
    size = (300 if FULL else 90) * 1_000_000
    pq.write_table(pa.table({"body": ["x" * size]}), tmp_path / "t.parquet", write_statistics=False)
    sql = "SELECT sum(octet_length(body)) AS n FROM 't.parquet'"
    message = measured(sql)
    assert 'a page of column "body" of t.parquet needs' in message
    assert measured(sql, int(message.split("--memory ")[1].split("MiB")[0])) == {"n": size}


def test_a_json_document_larger_than_memory(measured, tmp_path):
    count = 1_000_000 if FULL else 100_000
    records = ",".join([json.dumps({"text": "x" * 1000})] * count)
    (tmp_path / "t.json").write_text(f'{{"other": [{records}], "rows": [{records}]}}')
    assert "records =>" in measured("SELECT count(*) AS n FROM 't.json'")
    sql = "SELECT sum(octet_length(text)) AS n FROM read_json('t.json', records => 'rows')"
    assert measured(sql) == {"n": count * 1000}


DOCUMENTS = "SELECT array_repeat(value::INT, 100 + value % 400) AS x FROM range({})"
LONG_RUNS = {
    "lanes": f"SET loader.global_batch = 256; {DOCUMENTS.format(100_000)} ORDER BY random()",
    "a long row": "SET loader.batch = 256; SET loader.pack = 512; SET loader.pack_mode = 'concat';"
    " SELECT array_repeat(value::INT, 1500000) AS x FROM range(12) ORDER BY random()",
    "rows of one token": "SET loader.pack = 512; SELECT [value::INT] AS x FROM range(700000)"
    " ORDER BY random()",
    "many copies": "SET loader.sample_by = 'w';"
    " SELECT 1e4 AS w, array_repeat(value, 500) AS x FROM range(4)",
}


@pytest.mark.parametrize("name", LONG_RUNS)
def test_the_settings_of_a_long_run_fit_the_least_limit(program, tmp_path, name):
    flags = ["-c", LONG_RUNS[name], "--memory", "128MiB", "--stats", tmp_path / "stats"]
    done = subprocess.run([sys.executable, "-c", MEASURE, program, *flags], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert float(done.stderr.split()[-1]) <= 128
    rows = {"lanes": [100_000], "a long row": [35157], "many copies": [40_000]}
    assert json.loads((tmp_path / "stats").read_text())["rows"] in rows.get(name, range(1368, 1372))
