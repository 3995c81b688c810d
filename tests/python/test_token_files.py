"""read_tokens against NumPy, and the columns that every reader can add."""

import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from sharding import loader, plain

SMALL = ("--tuning", "partition_bytes=2048")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_indexed(name, documents, dtype="uint16"):
    """As Megatron's IndexedDatasetBuilder does. A document is a list of sequences."""
    sequences = [np.array(it, dtype) for document in documents for it in document]
    Path(f"{name}.bin").write_bytes(b"".join(it.tobytes() for it in sequences))
    bounds = np.cumsum([0, *map(len, documents)])
    code = {"uint16": 8, "int32": 4}[dtype]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sequences), len(bounds))
    pointers = np.cumsum([0, *(it.nbytes for it in sequences)])[:-1]
    lengths = np.array([*map(len, sequences)], "i4")
    Path(f"{name}.idx").write_bytes(
        header + lengths.tobytes() + pointers.tobytes() + bounds.tobytes()
    )


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int32", "uint32"])
def test_a_flat_file_as_rows_of_a_length(reader, dtype):
    tokens = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, 5003, dtype)
    tokens.tofile("t.bin")
    rows = [tokens[start : start + 50].tolist() for start in range(0, 5003, 50)]
    for flags in [(), SMALL]:
        found = reader.columns(f"read_tokens('t.bin', dtype => '{dtype}', length => 50)", *flags)
        assert found == {"tokens": rows}


@pytest.mark.parametrize("dtype", ["uint16", "int32"])
def test_megatrons_documents(reader, dtype):
    random = np.random.default_rng(0)
    documents = [
        [random.integers(0, 60_000, n).tolist() for n in random.integers(0, 9, k)]
        for k in random.integers(0, 4, 9000)
    ]
    Path("data").mkdir()
    write_indexed("data/a", documents[:8900], dtype)
    write_indexed("data/b", documents[8900:], dtype)
    rows = [sum(document, []) for document in documents]
    for path, flags in [("data", ()), ("data/*", SMALL), ("data/*.bin", ())]:
        assert reader.columns(f"read_tokens('{path}')", *flags) == {"tokens": rows}
        assert "warning" not in reader.messages
    flat = reader.columns("read_tokens('data/b.bin', length => 7)")["tokens"]
    assert sum(flat, []) == sum(rows[8900:], [])


def test_a_cache_sees_a_new_index(reader):
    write_indexed("t", [[[1, 2]], [[3]]])
    write_indexed("other", [[[1]], [[2, 3]]])
    assert reader.columns("read_tokens('t.bin')", "--cache", "c") == {"tokens": [[1, 2], [3]]}
    Path("other.idx").replace("t.idx")
    assert reader.columns("read_tokens('t.bin')", "--cache", "c") == {"tokens": [[1], [2, 3]]}


def test_what_would_be_misread_is_refused(reader):
    np.arange(100_000, 100_100, dtype="uint32").tofile("wide.bin")
    assert "more than 16 bits" in reader.error("read_tokens('wide.bin', length => 4)")
    assert "no wide.idx" in reader.error("read_tokens('wide.bin', dtype => 'uint32')")
    reader.write("odd.bin", b"abc")
    assert "cut short" in reader.error("read_tokens('odd.bin', length => 4)")
    np.save("t.npy", np.arange(9))
    assert "read_npy" in reader.error("read_tokens('t.npy', length => 4)")
    write_indexed("t", [[[1, 2]], [[3]]])
    assert "holds UInt16" in reader.error("read_tokens('t.bin', dtype => 'int32')")
    reader.write("t.bin", b"\1\0\2\0")
    assert "not the index of all" in reader.error("read_tokens('t.bin')")

    header = np.array([20240520, 1, 3, *[0] * 253], "i4").tobytes()
    reader.write("llm.bin", header + np.array([5, 6, 7], "u2").tobytes())
    assert reader.columns("read_tokens('llm.bin', length => 2)") == {"tokens": [[5, 6], [7]]}


WRITERS = {
    "parquet": lambda ids, path: pq.write_table(pa.table({"id": ids}), path, row_group_size=300),
    "arrow": lambda ids, path: pyarrow.feather.write_feather(
        pa.table({"id": ids}), path, chunksize=300
    ),
    "npy": lambda ids, path: np.save(path, ids),
    "csv": lambda ids, path: Path(path).write_text(
        "id,x\n" + "".join(f'{n},"a\nb"\n' for n in ids)
    ),
    "json": lambda ids, path: Path(path).write_text("".join(f'{{"id": {n}}}\n\n' for n in ids)),
    "text": lambda ids, path: Path(path).write_text("".join(f"{n}\n" for n in ids)),
}


@pytest.mark.filterwarnings("ignore:.*late_start")
@pytest.mark.parametrize("format", WRITERS)
@pytest.mark.parametrize("shuffle", ["global", "progressive", "streaming"])
def test_the_file_and_the_number_of_each_row(format, shuffle):
    Path("data").mkdir()
    for file in range(2):
        WRITERS[format](np.arange(3000) + 3000 * file, f"data/{file}.{format}")
    id = {"npy": "value", "text": "text::BIGINT"}.get(format, "id")
    table = f"read_{format}('data/{{0..1}}.{format}', filename => true, file_row_number => true)"
    sql = f"SELECT {id} AS id, filename, file_row_number AS n FROM {table}"
    sql += f" WHERE {id} > 700 ORDER BY random()"
    batches = plain(
        loader(sql, shuffle=shuffle, tuning="partition_bytes=4096,run_bytes=8192,block_bytes=256")
    )
    rows = sorted(
        row for it in batches for row in zip(it["id"], it["filename"], it["n"], strict=True)
    )
    assert rows == [(n, f"data/{n // 3000}.{format}", n % 3000) for n in range(701, 6000)]


def test_a_cache_does_not_keep_the_name_of_a_file_that_was_renamed(reader):
    reader.write("data/a.csv", "id\n1\n")
    sql = "SELECT filename FROM read_csv('data', filename => true)"
    assert reader.columns(sql, "--cache", "c") == {"filename": ["data/a.csv"]}
    Path("data/a.csv").rename("data/b.csv")
    assert reader.columns(sql, "--cache", "c") == {"filename": ["data/b.csv"]}
    reader.write("data/b.csv", "filename\n1\n")
    assert "already" in reader.error(sql)
