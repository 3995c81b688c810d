"""`--format parquet` and `--format arrow`, as pyarrow reads them."""

import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reference import joined

ROWS = [
    {
        "id": n,
        "text": f"wörd {n}" if n % 3 else None,
        "items": [None if n % 5 == 1 else k for k in range(n % 4)] if n % 7 else None,
        "place": {"zip": n, "tags": ["a"] * (n % 2)},
        "day": datetime.date(2024, 1, 1) + datetime.timedelta(n),
    }
    for n in range(300)
]
SQL = "SELECT * FROM 'rows.parquet' ORDER BY random()"


@pytest.fixture(autouse=True)
def rows(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "rows.parquet")


def read(path):
    return pq.read_table(path) if path.suffix == ".parquet" else pa.ipc.open_file(path).read_all()


@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_each_epoch_has_the_rows_in_the_order_of_its_batches(reader, batches, tmp_path, format):
    flags = ["-c", SQL, "--batch=64", "--epochs=2"]
    order = joined(batches(*flags, "--nulls=mask", "--tensors=id"))["id"]
    reader.run(*flags, f"--format={format}", "--out=out")
    files = sorted((tmp_path / "out").iterdir())
    assert [file.name for file in files] == [f"epoch-00000{n}.{format}" for n in range(2)]
    reader.run(*flags, f"--format={format}", f"--out=all.{format}")
    for table in [pa.concat_tables(map(read, files)), read(tmp_path / f"all.{format}")]:
        assert table.to_pylist() == [ROWS[id] for id in order]


def test_a_pipe_gets_fitted_and_late_columns_unpadded(reader):
    sql = """SELECT label_encode(id % 2) AS y, pad(range(id), 9) AS xs, one_hot(id, 3) AS hot
        FROM 'rows.parquet' LIMIT 2"""
    table = pa.ipc.open_stream(reader.run("-c", sql, "--format=arrow", "--out=-")).read_all()
    assert table.to_pydict() == {"y": [0, 1], "xs": [[], [0]], "hot": [[1, 0, 0], [0, 1, 0]]}


def test_an_empty_result_gives_a_file_with_its_columns(reader, tmp_path):
    reader.run(
        "-c", "SELECT id FROM 'rows.parquet' WHERE id < 0", "--format=parquet", "--out=x.parquet"
    )
    assert read(tmp_path / "x.parquet").to_pydict() == {"id": []}


def test_ranks_write_disjoint_rows(reader, tmp_path):
    for rank in range(2):
        reader.run(
            "-c", SQL, "--format=parquet", f"--out={rank}.parquet", f"--rank={rank}", "--world=2"
        )
    found = [id for rank in range(2) for id in read(tmp_path / f"{rank}.parquet")["id"].to_pylist()]
    assert sorted(found) == list(range(300))


def test_no_file_is_overwritten_or_left_half_written(reader, tmp_path):
    assert "rows.parquet" in reader.error(SQL, "--format=parquet", "--out=rows.parquet")
    assert read(tmp_path / "rows.parquet").to_pylist() == ROWS
    reader.error(
        "SELECT one_hot(id, 200) AS x FROM 'rows.parquet'",
        "--batch=8",
        "--format=parquet",
        "--out=x.parquet",
    )
    assert [file.name for file in tmp_path.iterdir()] == ["rows.parquet"]
