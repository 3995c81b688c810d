"""JSON, text, Arrow, NumPy and Parquet, and many files as one table."""

import gzip
import io
import json
import os
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading import assert_same, leaves

RECORDS = [
    {"id": 1, "text": 'é "😀"\n', "turns": [{"n": [1, 2]}, {"n": []}]},
    {"id": 2, "score": 0.5, "turns": [{"who": "me"}]},
    {"score": 3, "id": None},
]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
JSON_FORMS = {
    "lines.jsonl": LINES,
    "lines.JSON": "\ufeff\n" + LINES.replace("\n", "\r\n\r\n").rstrip(),
    "no_extension": LINES,
    "array.json": json.dumps(RECORDS, ensure_ascii=False),
    "pretty.json": json.dumps(RECORDS, indent=2).encode("utf-16"),
    "values.jsonl": "".join(json.dumps(record, indent=1) for record in RECORDS),
    "packed.ndjson.gz": gzip.compress(LINES.encode()),
}


@pytest.mark.parametrize("name", JSON_FORMS)
def test_each_form_of_json(reader, name):
    reader.write(name, JSON_FORMS[name])
    assert_same(reader.columns(f"'{name}'"), leaves(pa.Table.from_struct_array(pa.array(RECORDS))))


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ('{"a":1}\n{"a":"x"}\n{"a":[1]}\n', "", {"a": ["1", "x", "[1]"]}),
        ('{"a":NaN}\n{"a":-Infinity}\n', "", {"a": [float("nan"), float("-inf")]}),
        ('{"a":"00501","b":18446744073709551615}', "", {"a": ["00501"], "b": [2**64 - 1]}),
        ("[1,2]\n[3]\n", "", {"value": [[1, 2], [3]]}),
        ("[1,2]", "", {"value": [1, 2]}),
        ('{"x":{"n":1},"y":{"n":2}}', "records => ''", {"key": ["x", "y"], "value__n": [1, 2]}),
        ('{"no":["]"],"a":{"b":[{"n":1}],"c":1}}', "records => 'a.b'", {"n": [1]}),
        (
            '{"d":"1970-01-03","v":[1,2]}',
            "types => {d: 'DATE', v: 'FLOAT[2]'}",
            {"d": [2], "v": [[1.0, 2.0]]},
        ),
        ('{"a":"7","b":1}', "types => {a: 'INT'}", {"a": [7], "b": [1]}),
    ],
)
def test_json_values(reader, text, options, expected):
    reader.write("t.json", text)
    assert_same(reader.columns(f"read_json('t.json'{options and ', '}{options})"), expected)


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        ('{"a":1}\n{"a":', "", ["t.json, line 2", "cut short"]),
        ('[{"a":1},\n{"a":2}', "", ["line 2", "cut short"]),
        ('[{"a":1},\n]', "", ["line 2", "comma"]),
        ('{"a":[1],"b":', "records => 'a'", ["cut short"]),
        ('{"rows":[1]}', "records => 'row'", ['did you mean "rows"']),
        ('{"a":1,"a":2}', "", ["line 1", "twice"]),
        ("{'a':1}", "", ["double quotes"]),
        ('```json\n{"a":1}\n```\n', "", ["line 1", "code fence"]),
        ('{"a":1.5}', "types => {a: 'INT'}", ["line 1", "1.5", "Int32"]),
        pytest.param("[" * 100_000, "", ["over 64 deep"], id="deep"),
    ],
)
def test_json_errors(reader, text, options, words):
    reader.write("t.json", text)
    message = reader.error(f"read_json('t.json'{options and ', '}{options})")
    assert all(word in message for word in words), message


def test_a_json_key_that_first_appears_after_a_million_rows_is_kept(reader):
    reader.write("t.jsonl", '{"a":1}\n' * 1_000_000 + '{"a":0.5,"new":{"b":7}}\n')
    found = reader.columns("SELECT sum(a) AS a, sum(new.b) AS b FROM 't.jsonl'")
    assert_same(found, {"a": [1_000_000.5], "b": [7]})


def test_an_object_with_data_for_keys_is_a_map(reader):
    reader.write("t.jsonl", "".join(f'{{"counts":{{"w{n}":{n}}}}}\n' for n in range(1500)))
    expected = {
        "counts__key": [[f"w{n}"] for n in range(1500)],
        "counts__value": [[n] for n in range(1500)],
    }
    assert reader.columns("'t.jsonl'") == expected


def test_text_by_line(reader):
    lines = [f'{n}, "and" more ' if n % 7 else "" for n in range(1, 3000)]
    reader.write("t.txt", "\r\n".join(lines))
    assert reader.columns("'t.txt'", "--tuning", "partition_bytes=1000") == {"text": lines}


TABLE = pa.table(
    {
        "id": range(20_000),
        "label": pa.array(["a", "b", None, "c"] * 5000).dictionary_encode(),
        "large": pa.array([["x"], [], None, ["y", "z"]] * 5000, pa.large_list(pa.large_string())),
        "view": pa.array(["a text that is not inlined", None] * 10_000, pa.string_view()),
    }
)


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize("compression", [None, "lz4", "zstd"])
def test_arrow(reader, new, compression):
    sink = io.BytesIO()
    with new(sink, TABLE.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(TABLE, max_chunksize=9000)
    reader.write("t", sink.getvalue())
    assert reader.columns("'t'", "--tuning", "partition_bytes=9000") == leaves(TABLE)
    reader.write("t", sink.getvalue()[:-100])
    assert "t is damaged or cut short" in reader.error("'t'")


@pytest.mark.parametrize(
    "array",
    [
        np.arange(5, dtype="u1"),
        np.arange(24, dtype=">f4").reshape(2, 3, 4),
        np.asfortranarray(np.arange(2400, dtype="i2").reshape(200, 3, 4)),
        np.array([[0.5, 1]], dtype="f2"),
        np.array([True, False]),
        np.array(["é", "long"]),
    ],
)
def test_npy(reader, array):
    np.save(reader.folder / "t.npy", array)
    assert_same(
        reader.columns("'t.npy'", "--tuning", "partition_bytes=1000"), {"value": array.tolist()}
    )
    os.truncate(reader.folder / "t.npy", (reader.folder / "t.npy").stat().st_size - 1)
    assert "t.npy is damaged or cut short" in reader.error("'t.npy'")


def parquet(columns, **options):
    sink = io.BytesIO()
    pq.write_table(pa.table(columns), sink, **options)
    return sink.getvalue()


def test_parquet_checksums_are_verified(reader):
    options = {"write_page_checksum": True, "compression": "none", "write_statistics": False}
    sound = parquet({"word": ["needle"]}, **options)
    reader.write("t.parquet", sound.replace(b"needle", b"noodle"))
    message = reader.error("'t.parquet'")
    assert all(word in message for word in ["t.parquet", '"word"', "checksum"]), message
    reader.write("t.parquet", sound[:-20])
    assert "t.parquet is damaged or cut short" in reader.error("'t.parquet'")


def test_only_the_columns_row_groups_and_partitions_that_count_are_read(reader):
    columns = {"id": range(4), "word": ["a", "b", "needle", "d"]}
    options = {"write_page_checksum": True, "compression": "none", "write_statistics": ["id"]}
    damaged = parquet(columns, row_group_size=2, **options).replace(b"needle", b"noodle")
    reader.write("t/k=1/a.parquet", damaged)
    reader.write("t/k=2/a.parquet", parquet({"id": [9], "word": ["z"]}))
    assert reader.columns("SELECT id FROM 't'") == {"id": [0, 1, 2, 3, 9]}
    assert reader.columns("SELECT word FROM 't' WHERE id < 2") == {"word": ["a", "b"]}
    assert reader.columns("SELECT word FROM 't' WHERE k = 2") == {"word": ["z"]}
    assert "checksum" in reader.error("SELECT word FROM 't' WHERE id < 3")


def test_statistics_never_lose_a_row(reader):
    reader.write(
        "t/a.parquet", parquet({"x": [1.0, float("nan")], "u": pa.array([1, 2**63], pa.uint64())})
    )
    reader.write("t/b.parquet", parquet({"x": [2.0]}))
    for condition in ["x > 5", "u > 5", "u IS NULL"]:
        assert reader.columns(f"SELECT count(*) AS n FROM 't' WHERE {condition}") == {"n": [1]}


def test_lists_that_span_pages_in_slices(reader):
    lists = [list(range(n % 300)) for n in range(3000)]
    options = {"data_page_size": 500, "write_batch_size": 64, "write_page_index": False}
    reader.write("t.parquet", parquet({"id": range(3000), "xs": lists}, **options))
    flags = [
        "--shuffle",
        "streaming",
        "--tuning",
        "run_bytes=200000,block_bytes=2000,partition_bytes=20000",
    ]
    found = reader.columns("SELECT * FROM 't.parquet' ORDER BY random()", *flags)
    assert found["id"] != sorted(found["id"])
    assert [xs for _, xs in sorted(zip(found["id"], found["xs"], strict=True))] == lists


def test_files_that_differ_are_one_table_whichever_is_first(reader):
    one = {
        "n": pa.array([1], pa.int32()),
        "x": pa.array([1], pa.int64()),
        "s": [{"a": 1}],
        "d": [Decimal("1.5")],
        "t": pa.array([1], pa.timestamp("ms")),
    }
    two = {
        "t": pa.array([1], pa.timestamp("us")),
        "d": [Decimal("10.25")],
        "s": [{"b": "x", "a": None}],
        "x": pa.array([0.5], pa.float32()),
        "N": pa.array([2**31], pa.uint32()),
        "new": [True],
    }
    reader.write("1.parquet", parquet(one))
    reader.write("2.parquet", parquet(two))
    expected = {
        "N": [1, 2**31],
        "x": [1.0, 0.5],
        "s__a": [1, None],
        "s__b": [None, "x"],
        "d": [1.5, 10.25],
        "t": [1000, 1],
        "new": [None, True],
    }
    tables = [
        "read_parquet(['1.parquet', '2.parquet'])",
        "read_parquet(['2.parquet', '1.parquet'])",
    ]
    assert_same(reader.columns(tables[0]), expected)
    assert_same(
        reader.columns(tables[1]), {name: values[::-1] for name, values in expected.items()}
    )
    assert len({reader.describe(table).split("Sources")[0] for table in tables}) == 1


def test_a_conflict_names_both_files(reader):
    reader.write("t/a.parquet", parquet({"x": [2**53 + 1]}))
    reader.write("t/b.parquet", parquet({"x": ["one"]}))
    message = reader.error("'t'")
    assert all(word in message for word in ['"x"', "Int64 in t/a.parquet", "Utf8 in t/b.parquet"])
    reader.write("t/b.parquet", parquet({"x": [0.5]}))
    assert "a float would round" in reader.error("'t'")


def test_csv_files_are_matched_by_name(reader):
    reader.write("t/a.csv", "id,x,code\n1,2,7\n")
    reader.write("t/b/b.tsv.gz", gzip.compress(b"code\tx\tid\nq\t0.5\t2\n"))
    reader.write("t/c.csv", "id\n")
    reader.write("t/d.csv", "")
    assert_same(reader.columns("'t'"), {"id": [1, 2], "x": [2.0, 0.5], "code": ["7", "q"]})
    reader.write("t/e.csv", "3,4,5\n6,7,8\n")
    assert "t/e.csv seems not to" in reader.error("'t'")


def test_what_lies_beside_the_data(reader):
    reader.write("t/deep/er/a.parquet", parquet({"x": [1]}))
    reader.write("t/empty.parquet", parquet({"x": pa.array([], pa.int64())}))
    for name in ["_SUCCESS", ".a.parquet.crc", "_temporary/b.parquet", ".hidden.csv", "README.md"]:
        reader.write(f"t/{name}", "not data")
    (reader.folder / "t/deep/loop").symlink_to("..")
    for path in ["t", "t/**/*.parquet", "t/d*", "t/{deep,none}/*/?.parquet"]:
        assert reader.columns(f"'{path}'") == {"x": [1]}
    reader.write("t/other.csv", "x\n2\n")
    assert "different formats" in reader.error("'t'")
    assert reader.columns("read_csv('t')") == {"x": [2]}


LOGS = {"Delta": "_delta_log/0.json", "Iceberg": "metadata/v1.metadata.json", "Hudi": ".hoodie/x"}


@pytest.mark.parametrize("name", LOGS)
def test_the_files_of_a_table_with_a_log_are_read_raw_only_if_that_is_asked_for(reader, name):
    reader.write("t/data/k=1/a.parquet", parquet({"x": [1]}))
    reader.write(f"t/{LOGS[name]}", "{}")
    for path in ["t", "t/data", "t/data/k=1/*.parquet"]:
        assert reader.columns(f"SELECT x FROM read_parquet('{path}')") == {"x": [1]}
        assert f"in {name} format" in reader.messages
        if name != "Delta":
            assert f"in {name} format" in reader.error(f"'{path}'")
        elif path != "t":
            assert reader.columns(f"SELECT x FROM '{path}'") == {"x": [1]}
            assert "read_delta" in reader.messages


def test_a_wrong_path_gives_the_nearest_name(reader):
    reader.write("data/train [1].csv", "x\n1\n")
    assert reader.columns("'data/train [1].csv'") == {"x": [1]}
    assert 'did you mean "data"' in reader.error("'dta/x.csv'")
    assert 'did you mean "data/train [1].csv"' in reader.error("'data/train*.tsv'")


def test_a_declared_type_keeps_one_kind_of_a_mixed_place(reader):
    rows = [{"crowd": 0, "area": [[1.5, 2]]}, {"crowd": 1, "area": {"counts": [3]}}]
    reader.write("t.json", json.dumps(rows))
    sql = "SELECT area FROM read_json('t.json', types => {{area: 'DOUBLE[][]'}}{}) WHERE crowd = 0"
    assert "other_kinds => 'null'" in reader.error(sql.format(""))
    assert reader.columns(sql.format(", other_kinds => 'null'")) == {"area": [[[1.5, 2.0]]]}


def test_a_value_of_the_declared_kind_must_still_fit(reader):
    table = "read_json('t.jsonl', types => {a: 'TINYINT'}, other_kinds => 'null')"
    reader.write("t.jsonl", '{"a":1}\n{"a":"many"}\n{"a":[1]}\n')
    assert reader.columns(table) == {"a": [1, None, None]}
    reader.write("t.jsonl", '{"a":300}\n')
    assert "300" in reader.error(table)


@pytest.mark.parametrize("values", [["x"], [[1, 2]], [True]])
def test_a_shard_of_nulls_takes_the_type_of_the_others(reader, values):
    nulls = pa.array([None], pa.float64())
    (reader.folder / "t").mkdir()
    pq.write_table(pa.table({"c": nulls, "none": nulls}), reader.folder / "t/a.parquet")
    pq.write_table(pa.table({"c": values, "none": nulls}), reader.folder / "t/b.parquet")
    expected = pa.table({"c": [None, *values], "none": pa.concat_arrays([nulls, nulls])})
    assert_same(reader.columns("'t'"), leaves(expected))
    pq.write_table(pa.table({"c": [0.5], "none": nulls}), reader.folder / "t/c.parquet")
    assert 'column "c" is' in reader.error("'t'")


@pytest.mark.parametrize(
    "item", ["a[1].s.n", "t.a[1].s.n", "a[1]['s'].n", "(a[1]).s.n", "a[-1].l[1].n", 'a[1]."s".n']
)
def test_a_field_after_an_index(reader, item):
    reader.write("t.jsonl", '{"n": 1, "a": [{"s": {"n": 5}, "l": [{"n": 5}]}]}')
    assert reader.columns(f"SELECT {item} AS x FROM 't.jsonl' t") == {"x": [5]}


def test_parquet_inside_gzip_is_named(reader):
    pq.write_table(pa.table({"a": [1]}), file := io.BytesIO())
    reader.write("t.parquet.gz", gzip.compress(file.getvalue()))
    assert "packed with gzip" in reader.error("'t.parquet.gz'")
