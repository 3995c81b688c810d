"""The short ways that make common data quick give what pyarrow and NumPy give."""

import decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading import assert_same, batches_in, leaves

ROWS = 20_000


@pytest.mark.parametrize("seed", range(6))
def test_lists_with_and_without_a_late_gap(reader, seed):
    random = np.random.default_rng(seed)

    def lists(values, gap=()):
        rows = [list(values(n)) for n in random.integers(1, 5, ROWS)]
        for odd in gap:
            rows[random.integers(ROWS // 2, ROWS)] = odd
        return rows

    def few(n):
        return random.integers(0, 9, n).tolist()

    def many(n):
        return random.integers(-(2**62), 2**62, n).tolist()

    floats = pa.array(random.random(ROWS * 3, np.float32))
    table = pa.table(
        {
            "empty": lists(many, [[]]),
            "id": np.arange(ROWS),
            "few": pa.array(lists(few), pa.list_(pa.int32())),
            "pair": [{"a": 1, "b": [n]} for n in range(ROWS)],
            "holed": lists(few, [[1, None]]),
            "many": lists(many),
            "embedding": pa.FixedSizeListArray.from_arrays(floats, 3),
        }
    )
    options = {
        "data_page_version": ["1.0", "2.0"][seed % 2],
        "data_page_size": [300, 5000, 1 << 20][seed % 3],
        "use_dictionary": seed != 4,
        "dictionary_pagesize_limit": 20_000,
    }
    pq.write_table(table, reader.folder / "t.parquet", **options)
    assert_same(reader.columns("'t.parquet'"), leaves(table))


@pytest.mark.parametrize("shuffle", ["streaming", "progressive"])
@pytest.mark.parametrize("seed", range(6))
def test_slices_of_numbers_with_and_without_a_late_null(reader, seed, shuffle):
    random = np.random.default_rng(seed)
    columns = {"id": np.arange(ROWS), "word": random.integers(99, size=ROWS).astype(str)}
    for kind in ("int32", "int64", "float32", "float64", "uint32", "uint8", "int16"):
        late_null = np.arange(ROWS) == random.integers(ROWS // 2, ROWS)
        columns[f"few_{kind}"] = random.integers(9, size=ROWS).astype(kind)
        columns[f"many_{kind}"] = random.integers(2**15, size=ROWS).astype(kind)
        columns[f"holed_{kind}"] = pa.array(columns[f"many_{kind}"], mask=late_null)
    table = pa.table(columns)
    table = table.cast(table.schema.set(0, pa.field("id", "int64", nullable=False)))
    options = {
        "data_page_version": ["1.0", "2.0"][seed % 2],
        "data_page_size": [300, 5000, 1 << 20][seed % 3],
        "use_dictionary": seed < 4,
        "use_byte_stream_split": ["many_float32"] if seed == 5 else False,
        "dictionary_pagesize_limit": 20_000,
    }
    pq.write_table(table, reader.folder / "t.parquet", ROWS // 2, **options)
    flags = ["--shuffle", shuffle, "--tuning", "run_bytes=500000,partition_bytes=500000"]
    found = reader.columns("SELECT * FROM 't.parquet' ORDER BY random()", *flags)
    order = np.argsort(found["id"])
    assert_same({name: [it[at] for at in order] for name, it in found.items()}, leaves(table))


@pytest.mark.parametrize("seed", range(8))
def test_flat_columns_of_every_kind_with_nulls_in_runs_and_at_random(reader, seed):
    random, rows = np.random.default_rng(seed), np.arange(ROWS)
    numbers = random.integers(-(2**17), 2**17, ROWS) >> random.integers(18, size=ROWS)
    cents = [decimal.Decimal(int(it)).scaleb(-2) for it in numbers]
    words = ["", "é", "a" * 31, "b" * 32, "c" * 33, "日本語" * 40]
    kinds = {
        "int32": pa.array(numbers, "int32"),
        "uint32": pa.array(numbers.astype("uint32")),
        "uint64": pa.array(numbers.astype("uint64")),
        "float32": pa.array(numbers / 8, "float32"),
        "date": pa.array(numbers.astype("int32"), pa.date32()),
        "time": pa.array(numbers, pa.timestamp("ms", "UTC")),
        "short_decimal": pa.array(cents, pa.decimal128(9, 2)),
        "long_decimal": pa.array(cents, pa.decimal128(18, 2)),
        "few_texts": pa.array([words[it % len(words)] for it in numbers]),
        "many_texts": pa.array([f"{it}{words[it % len(words)]}" for it in numbers]),
    }
    masks = [rows < 0, random.random(ROWS) < 0.3, rows // 3000 % 2 == 0, rows != ROWS // 2]
    columns = {"id": pa.array(rows)}
    for at, (name, values) in enumerate(kinds.items()):
        columns[name] = values.take(pa.array(rows, mask=masks[(seed + at) % len(masks)]))
    fields = [pa.field(name, it.type, it.null_count > 0) for name, it in columns.items()]
    table = pa.table(columns, pa.schema(fields))
    options = {
        "data_page_version": ["1.0", "2.0"][seed % 2],
        "data_page_size": [300, 5000, 1 << 20][seed % 3],
        "use_dictionary": seed not in (4, 7),
        "dictionary_pagesize_limit": [1 << 20, 10_000][seed // 2 % 2],
        "store_decimal_as_integer": True,
    }
    pq.write_table(table, reader.folder / "t.parquet", **options)
    # The streaming shuffle starts its reads inside pages.
    flags = ["--shuffle=streaming", "--tuning", "run_bytes=500000,partition_bytes=500000"]
    found = reader.columns("SELECT * FROM 't.parquet' ORDER BY random()", *flags[: seed // 4 * 3])
    order = np.argsort(found["id"])
    assert_same({name: [it[at] for at in order] for name, it in found.items()}, leaves(table))


@pytest.mark.parametrize("use_dictionary", [False, True])
def test_a_text_that_is_not_utf8_is_an_error(reader, use_dictionary):
    """The two texts together would be sound."""
    table = pa.table({"s": ["first", "second"] * 50})
    options = {"compression": "none", "use_dictionary": use_dictionary, "write_statistics": False}
    pq.write_table(table, path := reader.folder / "t.parquet", **options)
    path.write_bytes(path.read_bytes().replace(b"first", b"firs\xc3").replace(b"sec", b"\xa9ec"))
    assert "t.parquet" in reader.error("'t.parquet'")


@pytest.mark.parametrize("index", [3, 6])
def test_an_index_past_the_end_of_its_dictionary_is_an_error(reader, index):
    """The second is too wide for its two bits, and would pass if it were cut to them."""
    for values in ([10, 20, 30], ["a", "b", "c"]):
        table = pa.table({"x": values + values[2:] * 45})
        pq.write_table(table, path := reader.folder / "t.parquet", compression="none")
        # A run of 40 times the last of three entries.
        run = bytes([40 << 1, 2])
        assert path.read_bytes().count(run) == 1
        path.write_bytes(path.read_bytes().replace(run, bytes([40 << 1, index])))
        assert "t.parquet" in reader.error("'t.parquet'")


@pytest.mark.parametrize(
    ("values", "levels", "damaged"),
    [
        ([7] * 41, [41 << 1, 1], [41 << 1, 2]),
        ([[7]] * 41, [41 << 1, 3], [41 << 1, 255]),
        # One more value than the page says, for which its indices have padding.
        ([7, None, 8, None, 9, 7, None, 8], [3, 0b10110101], [3, 0b10110111]),
    ],
)
def test_damaged_levels_are_an_error(reader, values, levels, damaged):
    path = reader.folder / "t.parquet"
    pq.write_table(pa.table({"x": values}), path, compression="none", data_page_version="2.0")
    assert path.read_bytes().count(bytes(levels)) == 1
    path.write_bytes(path.read_bytes().replace(bytes(levels), bytes(damaged)))
    assert "t.parquet is damaged" in reader.error("'t.parquet'")


def test_whole_numbers_at_the_edge_of_each_width(reader):
    edges = [0, 255, 256, 65_535, 65_536, 2**32 - 1, 2**32, -1]
    columns = {f"n{at}": [1, edge, None] for at, edge in enumerate(edges)}
    columns |= {f"l{at}": [[1], [edge, 2], []] for at, edge in enumerate(edges)}
    first = pa.table(columns | {"short": pa.array([7, 255, None], pa.int32()), "late": [1, 2, 3]})
    second = first.slice(0, 1).set_column(17, "late", [[2**40]])
    for name, table in {"a": first, "b": second}.items():
        pq.write_table(table, reader.write(f"t/{name}.parquet", b""))
    # From a cache, so that the rows are stored, and opened again.
    for _ in range(2):
        found = reader.columns("'t'", "--cache", "cache")
        assert_same(found, leaves(pa.concat_tables([first, second])))


def test_narrow_numbers_make_a_smaller_snapshot(reader):
    table, sizes = pa.table({"x": np.arange(ROWS) % 200}), []
    for statistics in (True, False):
        pq.write_table(table, reader.folder / "t.parquet", write_statistics=statistics)
        assert reader.columns("'t.parquet'", "--cache", statistics) == table.to_pydict()
        sizes += [path.stat().st_size for path in reader.folder.glob(f"{statistics}/*/*.shard")]
    assert sizes[0] < 2.2 * ROWS and sizes[1] > 9 * ROWS


def test_statistics_that_lie_are_an_error(reader):
    path, big, small = reader.folder / "t.parquet", 0x0102030405, 0x05
    pq.write_table(pa.table({"x": [0, big]}), path)
    stored = path.read_bytes()
    footer = len(stored) - 8 - int.from_bytes(stored[-8:-4], "little")
    lie = stored[footer:].replace(big.to_bytes(8, "little"), small.to_bytes(8, "little"))
    path.write_bytes(stored[:footer] + lie)
    assert "statistics" in reader.error("SELECT x FROM 't.parquet' ORDER BY random()")
    cured = reader.columns("SELECT x + 0 AS x FROM 't.parquet' ORDER BY random()")
    assert sorted(cured["x"]) == [0, big]


def test_arithmetic_on_counts_that_are_small_large_negative_and_null(reader):
    random = np.random.default_rng(0)
    counts = random.lognormal(5, 2.5, ROWS).astype(np.int32) - 3
    missing = random.random(ROWS) < 0.2
    pq.write_table(pa.table({"n": pa.array(counts, mask=missing)}), reader.folder / "t.parquet")
    found = reader.columns(
        """SELECT sqrt(4 + coalesce(n, 5))::FLOAT AS a, sqrt(4 + n) AS b,
           CASE WHEN n <> 7 THEN sqrt(abs(1000 / (n - 7))) ELSE 0 END AS c,
           sqrt(abs(100000 / (n - 16001))) AS d FROM 't.parquet'"""
    )

    def unless_missing(values, otherwise=None):
        return [otherwise if gap else it for it, gap in zip(values.tolist(), missing, strict=True)]

    assert 16_001 not in counts and counts.max() > 100_000
    assert found["a"] == unless_missing(np.sqrt(4 + counts).astype(np.float32), 3)
    assert found["b"] == unless_missing(np.sqrt(4 + counts))
    gaps = np.where(counts == 7, 10**6, abs(counts - 7))
    assert found["c"] == unless_missing(np.sqrt(1000 // gaps), 0)
    assert found["d"] == unless_missing(np.sqrt(100_000 // abs(counts - 16_001)))


def test_arithmetic_on_counts_inside_other_functions(reader):
    counts = np.random.default_rng(0).lognormal(5, 2.5, ROWS).astype(np.int64)
    counts[::7] = 0
    table = pa.table({"n": counts, "id": np.arange(ROWS), "signed": -counts})
    pq.write_table(table, reader.folder / "t.parquet")
    found = reader.columns(
        """SELECT stack(sqrt(n), sqrt(id + 1), n) AS roots, stack(id % 2, n) AS mixed,
           stack(id, n) AS narrow, stack(id, signed) AS wide,
           coalesce(CASE WHEN n = 0 THEN id::DOUBLE END, sqrt(90 / n)) AS guarded
           FROM 't.parquet'""",
        *("--cache", "cache"),
    )
    ids = np.arange(ROWS)
    assert found["roots"] == np.c_[np.sqrt(counts), np.sqrt(ids + 1), counts].tolist()
    assert found["mixed"] == np.c_[ids % 2, counts].tolist()
    assert found["narrow"] == np.c_[ids, counts].tolist()
    assert found["wide"] == np.c_[ids, -counts].tolist()
    guarded = np.where(counts == 0, ids, np.sqrt(90 // np.maximum(counts, 1)))
    assert found["guarded"] == guarded.tolist()


def test_a_column_may_have_the_name_that_stands_for_a_look_up(reader):
    pq.write_table(pa.table({"n": [4, 9], "__tabled0": [1, 2]}), reader.folder / "t.parquet")
    found = reader.columns("SELECT sqrt(n) AS root, __tabled0 AS own FROM 't.parquet'")
    assert found == {"root": [2, 3], "own": [1, 2]}


# Each type with a bound on its values, which decides how narrow it is stored.
STORED = [("int64", 1 << bits) for bits in (8, 16, 32, 62)]
STORED += [("int32", 1 << bits) for bits in (8, 16, 31)]
STORED += [("int8", 100), ("uint16", 60_000), ("float32", 999), ("float64", 999), ("bool", 2)]


def padded_by_hand(rows, dtype, length, side, keep, value):
    rows = [row[:length] if keep == "first" else row[max(len(row) - length, 0) :] for row in rows]
    values, mask = np.full((len(rows), length), value, dtype), np.zeros((len(rows), length), bool)
    for at, row in enumerate(rows):
        place = slice(len(row)) if side == "right" else slice(length - len(row), length)
        values[at, place], mask[at, place] = row, True
    return {"": values, "__mask": mask, "__lengths": mask.sum(1)}


@pytest.mark.parametrize("seed", range(6))
def test_shuffled_numbers_and_flat_lists_in_every_layout(batches, tmp_path, seed):
    random, count = np.random.default_rng(seed), 700
    columns, selected, layouts = {"id": np.arange(count)}, ["id"], {}
    for at, (dtype, bound) in enumerate(STORED):
        lengths = random.integers(0, random.choice([2, 9, 400]), count)
        numbers = random.integers(0, bound, lengths.sum() + 3 * count).astype(dtype)
        offsets = np.r_[0, lengths.cumsum()].astype(np.int32)
        # The one batch with a null list goes the long way, between others that do not.
        nulls = pa.array(np.arange(count) == (5 if seed % 2 else -1))
        columns[f"l{at}"] = pa.ListArray.from_arrays(offsets, numbers, mask=nulls)
        columns[f"f{at}"] = pa.FixedSizeListArray.from_arrays(numbers[-3 * count :], 3)
        columns[f"n{at}"] = numbers[:count]
        layout = [*map(random.choice, ([1, 4, 50], ["left", "right"], ["first", "last"], [0, 1]))]
        padded = "pad(l{}, {}, side => '{}', keep => '{}', value => {})".format(at, *layout)
        selected += [f"l{at}, f{at}, n{at}, {padded} AS p{at}, ragged(l{at}) AS r{at}"]
        layouts[at] = layout
    table = pa.table(columns)
    pq.write_table(table, tmp_path / "t.parquet")
    sql = f"SELECT {', '.join(selected)} FROM 't.parquet' ORDER BY random()"
    flags = ["--batch", [33, 64, 150][seed % 3], "--last", "pad", "--tuning", "run_bytes=300000"]
    seen = []
    for batch in batches("-c", sql, *flags):
        rows = table.take(batch["id"]).to_pydict()
        seen += batch.pop("id")[batch.pop("__real")].tolist()
        expected = {}
        for at, (dtype, _) in enumerate(STORED):
            lists = [row or [] for row in rows[f"l{at}"]]
            plain = [max(map(len, lists)), "right", "first", 0]
            for name, layout in {f"l{at}": plain, f"p{at}": layouts[at]}.items():
                tensors = padded_by_hand(lists, dtype, *layout)
                expected |= {name + suffix: tensor for suffix, tensor in tensors.items()}
            expected |= {name: np.array(rows[name], dtype) for name in (f"f{at}", f"n{at}")}
            expected[f"r{at}__values"] = np.array([it for row in lists for it in row], dtype)
            expected[f"r{at}__offsets"] = np.cumsum([0, *map(len, lists)])
        assert sorted(batch) == sorted(expected)
        for name, tensor in expected.items():
            np.testing.assert_array_equal(batch[name], tensor, name, strict=True)
    assert sorted(seen) == list(range(count))


@pytest.mark.parametrize("odd", ["number", "item", "embedding"])
def test_a_null_among_stored_numbers_is_an_error_unless_its_tensor_is_left_out(reader, odd):
    columns = {"id": [0, 1], "number": [1, 2], "item": [[1], [2, 3]], "embedding": [[1], [2]]}
    columns[odd][1] = None if odd == "number" else [None]
    columns["embedding"] = pa.array(columns["embedding"], pa.list_(pa.int64(), 1))
    pq.write_table(pa.table(columns), reader.folder / "t.parquet")
    sql = "SELECT * FROM 't.parquet' ORDER BY random()"
    child = reader.start("-c", sql)
    reader.finish(child)
    assert child.returncode == 1 and f'"{odd}"' in reader.messages and "null" in reader.messages
    (batch,) = batches_in(reader.run("-c", sql, "--tensors", "id", "--out", "-"))
    assert sorted(batch["id"]) == [0, 1]


@pytest.mark.parametrize("compression", ["snappy", "none"])
def test_streaming_keeps_each_dictionary_with_its_own_column_and_row_group(reader, compression):
    """There are more dictionaries than the least limit keeps, so some are read again."""
    random, rows, groups = np.random.default_rng(0), 40_000, 8
    columns = {f"n{n}": random.integers(2**62, size=rows * groups) for n in range(12)}
    words = pa.array(random.integers(10**9, size=rows * groups)).cast("string")
    table = pa.table({"id": np.arange(rows * groups), "word": words, **columns})
    pq.write_table(table, reader.folder / "t.parquet", rows, compression=compression)
    flags = ["--shuffle", "streaming", "--memory", "128MiB", "--tuning", "run_bytes=8000000"]
    found = reader.table("SELECT * FROM 't.parquet' ORDER BY random()", *flags)
    assert found.select(table.column_names).sort_by("id").equals(table)


@pytest.mark.parametrize("seed", range(8))
def test_a_sort_whose_keys_share_most_of_their_bytes(reader, seed):
    random = np.random.default_rng(seed)
    start = "a common start " * random.integers(5)
    columns = {
        "constant": np.full(ROWS, -7),
        "few": random.integers(-2, 2, ROWS),
        "spread": random.integers(3, size=ROWS) * 0x0101_0101_0101_0101,
        "also_spread": random.integers(3, size=ROWS) * 0x0203_0405_0607_0809,
        "text": [f"{start}{'b' * (n % 40)}{n % 3}" for n in random.integers(120, size=ROWS)],
        "holed": pa.array(random.integers(300, size=ROWS), mask=random.random(ROWS) < 0.1),
    }
    table = pa.table({"id": np.arange(ROWS), **columns})
    pq.write_table(table, reader.folder / "t.parquet", 3000)
    names = random.permutation(list(columns))[: 1 + seed % 6].tolist()
    keys = [(name, ["ascending", "descending"][random.integers(2)]) for name in names]
    by = ", ".join(f"{name} {way.removesuffix('ending')} NULLS LAST" for name, way in keys)
    # pyarrow's sort is stable too.
    expected = table.sort_by(keys)["id"].to_pylist()
    for flags in [[], ["--tuning=run_bytes=60000,block_bytes=2000,partition_bytes=100000"]]:
        found = reader.table(f"SELECT id FROM 't.parquet' ORDER BY {by}", *flags)
        assert found["id"].to_pylist() == expected


@pytest.mark.parametrize("odd", [1e-50, np.nan, -np.inf, 1e39])
def test_shuffled_lists_of_doubles_as_float32(batches, reader, odd):
    values = np.random.default_rng(0).standard_normal((3000, 3))
    values[1234, 1] = odd
    table = {"id": np.arange(3000), "xs": values.tolist(), "a": values[:, 0], "b": values[:, 1]}
    pq.write_table(pa.table(table), reader.folder / "t.parquet")
    sql = "SET loader.float = 'f32'; SELECT id, xs, stack(a, b) AS ab FROM 't.parquet'"
    if odd == 1e39:
        reader.finish(child := reader.start("-c", f"{sql} ORDER BY random()"))
        assert child.returncode == 1 and "too large for float32" in reader.messages
        return
    for batch in batches("-c", f"{sql} ORDER BY random()"):
        expected = values[batch["id"]].astype(np.float32)
        assert batch["xs"].tobytes() == expected.tobytes()
        assert batch["ab"].tobytes() == expected[:, :2].tobytes()


@pytest.mark.parametrize(
    ("kind", "constant", "number"),
    [
        (pa.int8(), "-3", -3),
        (pa.uint64(), "7", 7),
        (pa.float32(), "0.5", 0.5),
        (pa.decimal128(9, 2), "2", 2),
        (pa.date32(), "DATE '1970-01-03'", 2),
        (pa.timestamp("ns", "UTC"), "TIMESTAMPTZ '1970-01-01 00:00:00Z'", 0),
    ],
)
def test_a_constant_in_place_of_nulls(reader, kind, constant, number):
    values = [None if n % 3 == 0 else n % 100 for n in range(ROWS)]
    pq.write_table(pa.table({"x": pa.array(values, kind)}), reader.folder / "t.parquet")
    # The offset makes the function see a slice.
    found = reader.columns(f"SELECT coalesce(x, {constant}) AS y FROM (FROM 't.parquet' OFFSET 5)")
    assert found["y"] == [number if it is None else it for it in values[5:]]
